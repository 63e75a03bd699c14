// Vectors as wide as the instruction set that is being compiled for, and the two arithmetics.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

namespace flashjax::INSTRUCTIONS {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr bool kHas32Registers = kLanes == 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Copies bits, so the word may as well be a pair of bfloat16.
INLINE Floats broadcast(const void* word) {
  return (Floats)(Ints{} + load<int32_t>(word));
}

INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }  // NaN in `a` stays.
INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }

INLINE float sum(Floats v) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(v);
#else
  using Four = float __attribute__((vector_size(16)));
  Four total = load<Four>(&v);
  if (kLanes == 8) total += load<Four>(reinterpret_cast<const char*>(&v) + sizeof v / 2);
  return (total[0] + total[2]) + (total[1] + total[3]);
#endif
}

// 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision.
INLINE Floats exp(Floats x) {
  x = min(max(x, Floats{} - 87.0f), Floats{} + 88.0f);
  Ints n = __builtin_convertvector(x * 1.44269504f + 128.5f, Ints) - 128;
  Floats whole = __builtin_convertvector(n, Floats);
  Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f, series = Floats{} + 1.0f;
  UNROLLED for (int term = 7; term > 0; --term)
    series = 1.0f + series * (r * (1.0f / term));
  return series * (Floats)((n + 127) << 23);
}

template <int kFirst, int... I>
INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + I / 2 + I % 2 * kLanes)...});
#endif
}

// Each perfect shuffle moves one bit of an element's row into its column.
INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLLED for (int bit = 1; bit < kLanes; bit *= 2) {
    Floats next[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i)
      rows[i] = next[i];
  }
}

// An arithmetic says how elements are packed into 32-bit words, and multiplies vectors of those.
struct Float32 {
  static constexpr int kWords = kBlock;  // For a block.
  static INLINE void pack(const float* block, float* words) {
    std::memcpy(words, block, 4 * kBlock);
  }
  static INLINE Floats multiply_add(Floats total, Floats a, Floats b) { return total + a * b; }
};

#ifdef __AVX512BF16__
struct Bfloat16 {
  static constexpr int kWords = kBlock / 2;
  static INLINE void pack(const float* block, float* words) {
    store(words, _mm512_cvtne2ps_pbh(load(block + kLanes), load(block)));
  }
  static INLINE Floats multiply_add(Floats total, Floats a, Floats b) {
    return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b);
  }
};
#endif

// Aligned memory that is not initialised. A `thread_local` one is allocated once for each thread.
class Scratch {
 public:
  float* take(int64_t floats) {
    if (floats > capacity_) {
      vectors_.reset(new Floats[ceil_div(floats, kLanes)]);
      capacity_ = floats;
    }
    return reinterpret_cast<float*>(vectors_.get());
  }

  float* zeros(int64_t floats) { return std::fill_n(take(floats), floats, 0.0f) - floats; }

 private:
  std::unique_ptr<Floats[]> vectors_;
  int64_t capacity_ = 0;
};

}  // namespace flashjax::INSTRUCTIONS
