// One thread's share of a matmul, in floating-point vectors. Rows are passed as pointers, so
// gathering them is free, and every result is added to what is there.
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
constexpr int64_t kSmallWeight = 1 << 18;  // Below this, a panel costs next to nothing.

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
INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* (&rows)[kRows], int64_t step,
                       Right b, int depth) {
  for (int64_t k = 0, end = depth * step; k != end; k += step, b.words += b.stride) {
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
}

template <class Math, int kRows, int kVectors>
void tile(Left a, Right b, int depth, float* const* out, int64_t column, int columns) {
  Floats sums[kRows][kVectors] = {};
  const float* rows[kRows];
  UNROLLED for (int i = 0; i < kRows; ++i) {
    rows[i] = a.rows[i] + a.first;
    UNROLLED for (int j = 0; j < kVectors * kLanes; j += 16)
      __builtin_prefetch(out[i] + column + j);
  }
  accumulate<Math>(sums, rows, a.step, b, depth);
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

template <int kRows, int kTokens>
INLINE void add_sums(const Strip& strip, int row, int token, const Floats (&sums)[kRows][kTokens]) {
  UNROLLED for (int i = 0; i < kRows; ++i) {
    UNROLLED for (int t = 0; t < kTokens; ++t) {
      if (row + i < strip.rows) strip.out[token + t][strip.column + row + i] += sum(sums[i][t]);
    }
  }
}

#ifdef __AVX2__
template <int kOdd>
constexpr int every_other(int i) {
  return 2 * i + kOdd;
}

// The FP8 matmul for a few tokens. The rows of a tile share their scales, so those go into the
// tokens, once. They are powers of two, and nothing is rounded.
template <int kTokens>
void fp8_dot_products(const Strip& strip, int token) {
  constexpr int kParts = kBlock / kLanes, kStepBytes = kDotRows * kBlock;
  const int64_t blocks = strip.weight.width / kBlock;
  thread_local Scratch scratch;
  const auto scaled =
      reinterpret_cast<Floats(*)[kTokens][kParts]>(scratch.take(strip.weight.width * kTokens));
  for (int r = 0; r < strip.rows; r += kDotRows) {
    const uint8_t* rows[kDotRows];
    UNROLLED for (int i = 0; i < kDotRows; ++i)
      rows[i] = row_of<Fp8Tiles>(strip, r + i).data;
    for (int64_t block = 0; r % kBlock == 0 && block < blocks; ++block) {
      const float scale = e8m0(row_of<Fp8Tiles>(strip, r).scale[block]) * 256;
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        UNROLLED for (int part = 0; part < kParts / 2; ++part) {
          const float* x = strip.in[token + t] + block * kBlock + 2 * part * kLanes;
          const Floats a = load(x) * scale, b = load(x + kLanes) * scale;
          scaled[block][t][part] = shuffle<every_other<0>>(a, b);
          scaled[block][t][part + kParts / 2] = shuffle<every_other<1>>(a, b);
        }
      }
    }
    Floats sums[kDotRows][kTokens] = {};
    const uint8_t* next = rows[0] + blocks * kStepBytes;
    for (int64_t block = 0; block < blocks; ++block, next += kStepBytes) {
      UNROLLED for (int at = 0; at < kStepBytes; at += 64)
        __builtin_prefetch(next + at, 0, 2);
      UNROLLED for (int i = 0; i < kDotRows; ++i) {
        Floats weights[kParts];
        e4m3_dealt(rows[i] + block * kBlock, weights);
        UNROLLED for (int t = 0; t < kTokens; ++t) {
          UNROLLED for (int part = 0; part < kParts; ++part)
            sums[i][t] += weights[part] * scaled[block][t][part];
        }
      }
    }
    add_sums(strip, r, token, sums);
  }
}
#endif

// For a few tokens: the weights go from memory through registers, and are never stored.
template <class Math, class Reader, int kTokens>
void dot_products(const Strip& strip, int token) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<Math, Float32> && std::is_same_v<Reader, Fp8Tiles>) {
    return fp8_dot_products<kTokens>(strip, token);
  }
#endif
  constexpr int kStepBytes = kDotRows * Reader::kBlockBytes;
  const int64_t blocks = strip.weight.width / kBlock;
  const float* const* in = strip.in + token;
  for (int r = 0; r < strip.rows; r += kDotRows) {
    Row rows[kDotRows];
    UNROLLED for (int i = 0; i < kDotRows; ++i) {
      rows[i] = row_of<Reader>(strip, r + i);
      if (Reader::kRowsShareScales) rows[i].scale = rows[0].scale;
    }
    Floats sums[kDotRows][kTokens] = {};
    const uint8_t* next = rows[0].data + blocks * kStepBytes;
    const int ahead = r + kDotRows < strip.rows ? kStepBytes : 0;  // Or they are another thread's.
    for (int64_t block = 0; block < blocks; ++block, next += ahead) {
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
    add_sums(strip, r, token, sums);
  }
}

// Decodes some blocks of every row, as a [depth, kTileColumns] matrix for each tile of rows.
template <class Math, class Reader>
void fill_panel(const Strip& strip, int64_t first_block, int blocks, float* panel) {
  for (int r = 0; r < round_up(strip.rows, 2 * kLanes); r += kLanes) {
    Row rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = row_of<Reader>(strip, r + i);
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

inline float* panel_of_this_thread(int rows) {
  thread_local Scratch scratch;
  return scratch.take(round_up(rows, kTileColumns) * kPanelDepth);
}

template <class Math, class Reader>
void multiply(const Strip& strip) {
  // With panels alone, a token's sums have one order however many tokens there are.
  if (strip.tokens < kPanelTokens && strip.weight.rows * strip.weight.width >= kSmallWeight) {
    const int each = even_share(strip.tokens, kDotTokens);
    for (int t = 0; t < strip.tokens; t += each) {
      with_constant<kDotTokens>(std::min(each, strip.tokens - t),
                                [&](auto count) { dot_products<Math, Reader, count>(strip, t); });
    }
    return;
  }
  float* panel = panel_of_this_thread(strip.rows);
  const int64_t all_blocks = strip.weight.width / kBlock;
  const int64_t each = even_share(all_blocks, kPanelDepth / Math::kWords);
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

template <class Math>
void multiply_any(const Strip& strip) {
  if (strip.weight.format == Format::kFp8Tiles) return multiply<Math, Fp8Tiles>(strip);
  if (strip.weight.format == Format::kBfloat16) return multiply<Math, Bfloat16Rows>(strip);
  if constexpr (std::is_same_v<Math, Float32>) {
    if (strip.weight.format == Format::kMxfp4) return multiply<Math, Mxfp4>(strip);
    multiply<Math, Float32Rows>(strip);
  }
}

template <class Math>
void pack(const Matrix& weight, const float* const* values, int, float* packed) {
  for (int64_t block = 0; block < weight.width / kBlock; ++block)
    Math::pack(*values + block * kBlock, packed + block * Math::kWords);
}

template <class Math>
constexpr Arithmetic arithmetic_of() {
  const auto words = [](int64_t width) {
    // Only wide rows need moving apart, to keep them off the same sets of the CPU's cache.
    return Math::kWords == kBlock && width < 1024 ? 0 : width / kBlock * Math::kWords;
  };
  return {1, words, pack<Math>, multiply_any<Math>};
}

}  // namespace flashjax::INSTRUCTIONS
