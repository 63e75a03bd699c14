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
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr bool kHas32Registers = true;
#else
constexpr bool kHas32Registers = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Four = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The size of the fewest equal parts of at most `most` that hold `count`.
constexpr int64_t even_share(int64_t count, int64_t most) {
  return ceil_div(count, std::max<int64_t>(ceil_div(count, most), 1));
}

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

INLINE Floats abs(Floats v) { return (Floats)((Ints)v & 0x7FFFFFFF); }

// Of a magnitude and a number. Compared as integers, a NaN in either wins.
INLINE Floats larger_magnitude(Floats size, Floats v) {
  const Ints a = (Ints)size, b = (Ints)abs(v);
  return (Floats)(b > a ? b : a);
}

// Rounds to even, below 2^22: at 1.5 * 2^23, a float's last place is worth one.
INLINE Ints nearest(Floats v) {
  return (Ints)(v + 0x1.8p23f) - 0x4B400000;
}

INLINE Floats widen_bfloat16(const uint8_t* codes) {
#if defined(__AVX512F__)
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(codes)), 16);
#elif defined(__AVX2__)
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(codes)), 16);
#else
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  return (Floats)(__builtin_convertvector(load<Halves>(codes), Ints) * 65536);
#endif
}

// Adds the runs of four lanes to one another.
INLINE Four sum_pieces(Floats v) {
  Four pieces[kLanes / 4];
  store(pieces, v);
  UNROLLED for (int half = kLanes / 8; half; half /= 2) {
    UNROLLED for (int i = 0; i < half; ++i)
      pieces[i] += pieces[i + half];
  }
  return pieces[0];
}

INLINE float sum(Floats v) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(v);
#else
  const Four total = sum_pieces(v);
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

template <int (*kSource)(int), class Vector, int... I>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(I)...);
#else
  return __builtin_shuffle(a, b, Ints{kSource(I)...});
#endif
}

// Element i of the result is element kSource(i) of the two vectors, end to end.
template <int (*kSource)(int), class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kFirst>
constexpr int interleaved(int i) {
  return kFirst + i / 2 + i % 2 * kLanes;
}

// Each perfect shuffle moves one bit of an element's row into its column.
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED for (int bit = 1; bit < kLanes; bit *= 2) {
    Floats next[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<interleaved<0>>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<interleaved<kLanes / 2>>(rows[i], rows[i + kLanes / 2]);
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
