// Repacking a dense weight as int8, with a bfloat16 scale for each block of a row.
#pragma once

#include "formats.h"
#include "parallel.h"

namespace flashjax::INSTRUCTIONS {

// Returns the scale, which is rounded up so that the largest element fits. A NaN stays in it.
inline uint16_t repack_block(const float* values, uint8_t* codes) {
  int32_t peak = 0;
  for (int i = 0; i < kBlock; ++i) peak = std::max(peak, load<int32_t>(values + i) & 0x7FFFFFFF);
  const float least = std::max(load<float>(&peak) / 127, 0x1p-126f);
  const uint32_t bits = std::min(load<uint32_t>(&least) + 0xFFFF, 0x7FFFFFFFu) & 0xFFFF0000;
  const float inverse = 1 / load<float>(&bits);
  int32_t wide[kBlock];
  for (int i = 0; i < kBlock; i += kLanes)
    store(wide + i, nearest(load(values + i) * inverse) + 128);
  std::copy_n(wide, kBlock, codes);
  return bits >> 16;
}

inline void repack(Threads& threads, const Repack& op) {
  const int64_t rows = op.weight.rows, width = op.weight.width;
  parallel_for(threads, ceil_div(rows, kBlock), kToRead * rows * width, [&](int64_t task) {
    std::vector<float> values(width);
    for (int64_t row = task * kBlock; row < std::min(rows, (task + 1) * kBlock); ++row) {
      dequantize_row(op.weight, row, values.data());
      for (int64_t at = 0; at < width; at += kBlock)
        op.scale[(row * width + at) / kBlock] =
            repack_block(&values[at], op.data + row * width + at);
    }
  });
}

}  // namespace flashjax::INSTRUCTIONS
