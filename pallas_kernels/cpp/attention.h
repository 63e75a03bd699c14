// Attention, in float32. It dequantises a few rows of the KV cache at a time, and multiplies them
// by a token's heads, which lie across the lanes.
#pragma once

#include <cmath>

#include "matmul.h"
#include "parallel.h"

namespace flashjax::INSTRUCTIONS {

constexpr int kCacheRows = 96;  // KV cache rows that are dequantised at a time.

// Up to kTileColumns of a token's heads, and their scores against rows of the KV cache.
class Heads {
 public:
  static constexpr int kStride = kTileColumns;  // Between rows of `scores`.

  void begin(const float* queries, int count, int64_t width) {
    width_ = width;
    columns_ = count <= 2 * kLanes ? 2 * kLanes : kTileColumns;
    transposed_ = scratch_[0].take(width * columns_);
    for (int head = 0; head < columns_; head += kLanes) {
      for (int64_t k = 0; k < width; k += kLanes) {
        Floats square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          square[i] = head + i < count ? load(queries + (head + i) * width + k) : Floats{};
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          store(transposed_ + (k + i) * columns_ + head, square[i]);
        }
      }
    }
    float* buffer = scratch_[1].take(kCacheRows * (row_stride() + kStride));
    for (int i = 0; i < kCacheRows; ++i) {
      rows[i] = buffer + i * row_stride();
      scores[i] = buffer + kCacheRows * row_stride() + i * kStride;
    }
  }

  void apply_rope(const float* cos, const float* sin, int64_t pairs) {
    float* even = transposed_ + (width_ - 2 * pairs) * columns_;
    for (int64_t i = 0; i < pairs; ++i, even += 2 * columns_) {
      for (float* at = even; at < even + columns_; at += kLanes) {
        const Floats a = load(at), b = load(at + columns_);
        store(at, a * cos[i] - b * sin[i]);
        store(at + columns_, a * sin[i] + b * cos[i]);
      }
    }
  }

  // Fills `scores` for this many of `rows`.
  void score(int count) {
    std::fill_n(scores[0], count * kStride, 0.0f);
    outer_products<Float32>({rows}, count, {transposed_, columns_}, width_, scores, 0, columns_);
  }

  int64_t row_stride() const { return width_ + 16; }

  float* rows[kCacheRows];
  float* scores[kCacheRows];

 private:
  Scratch scratch_[2];
  float* transposed_;
  int columns_;
  int64_t width_;
};

// The softmax is taken online: `out` is rescaled whenever a head's peak rises.
inline void attend(const Attention& op, int64_t token, int64_t first_head, int count) {
  const int64_t width = op.own.width, offset = (token * op.heads + first_head) * width;
  std::vector<std::pair<const Matrix*, int64_t>> seen;
  for (int64_t i = 0; i < op.window; ++i) {
    const int64_t id = op.recent[token * op.window + i];
    if (id >= op.ring.rows) seen.push_back({&op.own, id - op.ring.rows});
    else if (id >= 0) seen.push_back({&op.ring, id});
  }
  for (int64_t i = 0; i < op.topk; ++i) {
    const int64_t id = op.selected[token * op.topk + i];
    if (id >= 0) seen.push_back({&op.pool, id});
  }
  if (seen.empty()) return void(std::fill_n(op.out + offset, count * width, 0.0f));

  const float *cos = op.cos + token * op.pairs, *sin = op.sin + token * op.pairs;
  thread_local Heads heads;
  heads.begin(op.queries + offset, count, width);
  heads.apply_rope(cos, sin, op.pairs);
  std::fill_n(op.out + offset, count * width, 0.0f);
  float peak[kTileColumns] = {}, total[kTileColumns], factor[kTileColumns];
  float* out[kTileColumns];
  const float* weights[kTileColumns];
  for (int h = 0; h < count; ++h) {
    peak[h] = op.sink[first_head + h];
    out[h] = op.out + offset + h * width;
    weights[h] = heads.scores[0] + h;
  }
  std::fill_n(total, kTileColumns, 1.0f);  // The sink's weight.
  const auto rescale = [&](int h, float by) {
    for (int64_t k = 0; by != 1 && k < width; k += kLanes) store(out[h] + k, load(out[h] + k) * by);
  };

  const float scale = 1 / std::sqrt(float(width));
  for (size_t done = 0; done < seen.size(); done += kCacheRows) {
    const int rows = std::min<size_t>(kCacheRows, seen.size() - done);
    for (int i = 0; i < rows; ++i)
      dequantize_row(*seen[done + i].first, seen[done + i].second, heads.rows[i]);
    heads.score(rows);
    for (int h = 0; h < count; h += kLanes) {
      Floats top = load(peak + h);
      for (int i = 0; i < rows; ++i) top = max(top, load(heads.scores[i] + h) * scale);
      Floats kept = exp(load(peak + h) - top), weight = load(total + h) * kept;
      for (int i = 0; i < rows; ++i) {
        Floats numerator = exp(load(heads.scores[i] + h) * scale - top);
        store(heads.scores[i] + h, numerator);
        weight += numerator;
      }
      store(peak + h, top), store(total + h, weight), store(factor + h, kept);
    }
    for (int h = 0; done && h < count; ++h) rescale(h, factor[h]);
    for (int64_t k = 0; k < width; k += kTileColumns) {
      outer_products<Float32>({weights, 0, Heads::kStride}, count,
                              {heads.rows[0] + k, heads.row_stride()}, rows, out, k,
                              std::min<int64_t>(kTileColumns, width - k));
    }
  }
  for (int h = 0; h < count; ++h) {
    rescale(h, 1 / total[h]);
    float* pair = out[h] + width - 2 * op.pairs;
    for (int64_t i = 0; i < op.pairs; ++i, pair += 2) {
      const float a = pair[0], b = pair[1];
      pair[0] = a * cos[i] + b * sin[i];
      pair[1] = b * cos[i] - a * sin[i];
    }
  }
}

inline void attention(Threads& threads, const Attention& op) {
  const int each = op.tokens < 2 * threads.count() ? 2 * kLanes : kTileColumns;
  const int64_t parts = ceil_div(op.heads, each);
  const int64_t work = op.tokens * (2 * op.heads + kToRead) * op.own.width * (op.window + op.topk);
  parallel_for(threads, op.tokens * parts, work, [&](int64_t task) {
    const int64_t first = task % parts * each;
    attend(op, task / parts, first, std::min<int64_t>(each, op.heads - first));
  });
}

}  // namespace flashjax::INSTRUCTIONS
