// One thread's share of a matmul. Rows are passed as pointers, so gathering them is free, and
// every result is added to what is there.
#pragma once

#include "formats.h"

namespace flashjax::INSTRUCTIONS {

constexpr int kTileRows = 6;                           // Of a tile of sums that stays in registers,
constexpr int kTileVectors = kHas32Registers ? 4 : 2;  // and its width.
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kDotRows = kHas32Registers ? 4 : 2;  // Weight rows that meet the tokens at once.
constexpr int kDotTokens = kHas32Registers ? 6 : 4;
constexpr int kPanelTokens = 13;  // From here on it pays to decode the weights into memory.
constexpr int kPanelDepth = 512;  // Words. A panel stays in L2, and a tile's tokens in L1.
constexpr int kMostRows = 128;    // Of a weight, in one call of `multiply`.
constexpr int64_t kLargeWeight = 1 << 19;  // Below this, neither panels nor rounding pay.

// Calls f with n, from 1 to kMost, as a constant.
template <int kMost, class F>
INLINE void with_constant(int n, F f) {
  if (n == kMost) return f(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(n, f);
}

// The left factor of `outer_products`: word k of row i is rows[i][first + k * step].
struct Left {
  const float* const* rows;
  int64_t first = 0, step = 1;
};

// The right factor: word k of column j is words[k * stride + j]. It is read in pairs of vectors.
struct Right {
  const float* words;
  int64_t stride;
};

template <class Math, int kRows, int kVectors>
void tile(Left a, Right b, int depth, float* const* out, int64_t column, int columns) {
  Floats sums[kRows][kVectors] = {};
  const float* rows[kRows];
  UNROLLED for (int i = 0; i < kRows; ++i) {
    rows[i] = a.rows[i] + a.first;
    UNROLLED for (int j = 0; j < kVectors * kLanes; j += 16)
      __builtin_prefetch(out[i] + column + j);
  }
  for (int64_t k = 0, end = depth * a.step; k != end; k += a.step, b.words += b.stride) {
    Floats right[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v)
      right[v] = load(b.words + v * kLanes);
    UNROLLED for (int i = 0; i < kRows; ++i) {
      Floats left = broadcast(rows[i] + k);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Math::multiply_add(sums[i][v], left, right[v]);
      }
    }
  }
  UNROLLED for (int i = 0; i < kRows; ++i) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      float* to = out[i] + column + v * kLanes;
      const int left = columns - v * kLanes;
      const Floats total = sums[i][v];
      if (left >= kLanes) store(to, load(to) + total);
      else
        for (int lane = 0; lane < left; ++lane) to[lane] += total[lane];
    }
  }
}

// out[i][column + j] += the sum over k of a[i][k] * b[k][j], for up to kTileColumns columns.
template <class Math>
void outer_products(Left a, int rows, Right b, int depth, float* const* out, int64_t column,
                    int columns) {
  for (int i = 0; i < rows; i += kTileRows, a.rows += kTileRows) {
    with_constant<kTileRows>(std::min(kTileRows, rows - i), [&](auto count) {
      if (columns <= 2 * kLanes) tile<Math, count, 2>(a, b, depth, out + i, column, columns);
      else tile<Math, count, kTileVectors>(a, b, depth, out + i, column, columns);
    });
  }
}

// Some rows of a weight, the tokens that they multiply, and where the results go.
struct Strip {
  const Matrix& weight;
  int64_t first;  // A multiple of kDotRows, so that rows which are read together share a tile.
  int rows;
  const float* const* in;  // Each token's packed words.
  float* const* out;
  int tokens;
  int64_t column;  // Of `out`, for the first row.

  // Past the end, the last row stands in, and its results are dropped.
  template <class Reader>
  INLINE Row row(int index) const {
    return Reader::row(weight, first + std::min(index, rows - 1));
  }

  template <int kTokens>
  INLINE void add(int row, int token, const Floats (&sums)[kDotRows][kTokens]) const {
    UNROLLED for (int i = 0; i < kDotRows; ++i) {
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        if (row + i < rows) out[token + t][column + row + i] += sum(sums[i][t]);
      }
    }
  }
};

#ifdef __AVX512BF16__
// The MXFP4 matmul for a few tokens. In `dot_products`, a block at a time takes too many
// instructions to keep up with memory. Here one load has four blocks. Four shifts each take every
// fourth code, so the tokens are interleaved likewise; a lane sums within a block and scales once.
template <int kTokens>
void wide_dot_products(const Strip& strip, int token) {
  const int64_t steps = strip.weight.width / (4 * kBlock);
  thread_local Scratch scratch;
  Floats* shuffled = reinterpret_cast<Floats*>(scratch.take(steps * kTokens * 4 * kLanes));
  constexpr Ints kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto every_other = [&](Floats a, Floats b, int first) {
    const Ints words = kLane * 0x40004 + 0x20000 + first * 0x10001;
    return (Floats)_mm512_permutex2var_epi16((__m512i)a, (__m512i)words, (__m512i)b);
  };
  for (int64_t i = 0; i < steps * kTokens; ++i) {
    const float* x = strip.in[token + i % kTokens] + i / kTokens * 4 * kLanes;
    UNROLLED for (int code = 0; code < 4; ++code) {
      shuffled[4 * i + code] =
          every_other(every_other(load(x), load(x + 16), code % 2),
                      every_other(load(x + 32), load(x + 48), code % 2), code / 2);
    }
  }
  const __m512i values = load<__m512i>(kScaled.e2m1[127]);
  const __m512i to_top_byte = (__m512i)(kLane / 4 << 24 | 0x808080);
  for (int r = 0; r < strip.rows; r += kDotRows) {
    Row rows[kDotRows];
    UNROLLED for (int i = 0; i < kDotRows; ++i)
      rows[i] = strip.row<Mxfp4>(r + i);
    Floats sums[kDotRows][kTokens] = {};
    for (int64_t step = 0; step < steps; ++step) {
      const Floats* x = shuffled + step * kTokens * 4;
      __builtin_prefetch(rows[0].scale + (2 * steps + step) * kDotRows * 4);
      UNROLLED for (int i = 0; i < kDotRows; ++i) {
        __builtin_prefetch(rows[0].data + ((steps + step) * kDotRows + i) * 64);
        const __m512i codes = load<__m512i>(rows[i].data + step * 64);
        const __m512i scales =
            _mm512_shuffle_epi8((__m512i)broadcast(rows[i].scale + step * 4), to_top_byte);
        Floats parts[kTokens] = {};
        UNROLLED for (int code = 0; code < 4; ++code) {
          const Floats weights =
              (Floats)_mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 4 * code), values);
          UNROLLED for (int t = 0; t < kTokens; ++t) {
            parts[t] = Bfloat16::multiply_add(parts[t], weights, x[4 * t + code]);
          }
        }
        UNROLLED for (int t = 0; t < kTokens; ++t)
          sums[i][t] += parts[t] * (Floats)_mm512_srli_epi32(scales, 1);
      }
    }
    strip.add(r, token, sums);
  }
}
#endif

// For a few tokens: the weights go from memory through registers, and are never stored.
template <class Math, class Reader, int kTokens>
void dot_products(const Strip& strip, int token) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<Math, Bfloat16> && std::is_same_v<Reader, Mxfp4>) {
    if (strip.weight.width % (4 * kBlock) == 0) return wide_dot_products<kTokens>(strip, token);
  }
#endif
  constexpr int kStepBytes = kDotRows * Reader::kBlockBytes;
  const int64_t blocks = strip.weight.width / kBlock;
  const float* const* in = strip.in + token;
  for (int r = 0; r < strip.rows; r += kDotRows) {
    Row rows[kDotRows];
    UNROLLED for (int i = 0; i < kDotRows; ++i) {
      rows[i] = strip.row<Reader>(r + i);
      if (Reader::kRowsShareScales) rows[i].scale = rows[0].scale;
    }
    Floats sums[kDotRows][kTokens] = {};
    const uint8_t* next = rows[0].data + blocks * kStepBytes;
    for (int64_t block = 0; block < blocks; ++block, next += kStepBytes) {
      UNROLLED for (int at = 0; at < kStepBytes; at += 64)
        __builtin_prefetch(next + at);
      UNROLLED for (int part = 0; part < Math::kWords / kLanes; ++part) {
        Floats weights[kDotRows];
        UNROLLED for (int i = 0; i < kDotRows; ++i) {
          weights[i] = Reader::decode(Math{}, rows[i], block, part);
        }
        UNROLLED for (int t = 0; t < kTokens; ++t) {
          Floats x = load(in[t] + block * Math::kWords + part * kLanes);
          UNROLLED for (int i = 0; i < kDotRows; ++i) {
            sums[i][t] = Math::multiply_add(sums[i][t], weights[i], x);
          }
        }
      }
    }
    strip.add(r, token, sums);
  }
}

// Decodes some blocks of every row, as a [depth, kTileColumns] matrix for each tile of rows.
template <class Math, class Reader>
void fill_panel(const Strip& strip, int64_t first_block, int blocks, float* panel) {
  for (int r = 0; r < round_up(strip.rows, kTileColumns); r += kLanes) {
    Row rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = strip.row<Reader>(r + i);
    const int64_t to_next = kLanes * strip.weight.width / kBlock * Reader::kBlockBytes;
    float* to = panel + r / kTileColumns * kPanelDepth * kTileColumns + r % kTileColumns;
    for (int64_t block = first_block; block < first_block + blocks; ++block) {
      if (block * Reader::kBlockBytes % 64 == 0) {
        for (Row row : rows) __builtin_prefetch(Reader::at(row, block) + to_next, 0, 2);
      }
      for (int part = 0; part < Math::kWords / kLanes; ++part, to += kLanes * kTileColumns) {
        Floats square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          square[i] = Reader::decode(Math{}, rows[i], block, part);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i)
          store(to + i * kTileColumns, square[i]);
      }
    }
  }
}

inline float* panel_of_this_thread() {
  thread_local Scratch scratch;
  return scratch.take(kMostRows * kPanelDepth);
}

template <class Math, class Reader>
void multiply(const Strip& strip) {
  // Dot products sum in one order however many tokens there are, and suit a small weight well.
  if (strip.tokens < kPanelTokens || strip.weight.rows * strip.weight.width < kLargeWeight) {
    const int each = ceil_div(strip.tokens, std::max<int>(ceil_div(strip.tokens, kDotTokens), 1));
    for (int t = 0; t < strip.tokens; t += each) {
      with_constant<kDotTokens>(std::min(each, strip.tokens - t),
                                [&](auto count) { dot_products<Math, Reader, count>(strip, t); });
    }
    return;
  }
  float* panel = panel_of_this_thread();
  const int64_t all_blocks = strip.weight.width / kBlock;
  const int64_t each = ceil_div(all_blocks, ceil_div(all_blocks, kPanelDepth / Math::kWords));
  for (int64_t block = 0; block < all_blocks; block += each) {
    const int blocks = std::min(each, all_blocks - block);
    fill_panel<Math, Reader>(strip, block, blocks, panel);
    for (int t = 0; t < strip.tokens; t += kTileRows) {
      for (int r = 0; r < strip.rows; r += kTileColumns) {
        outer_products<Math>(
            {strip.in + t, block * Math::kWords}, std::min(kTileRows, strip.tokens - t),
            {panel + r * kPanelDepth, kTileColumns}, blocks * Math::kWords, strip.out + t,
            strip.column + r, std::min(kTileColumns, strip.rows - r));
      }
    }
  }
}

}  // namespace flashjax::INSTRUCTIONS
