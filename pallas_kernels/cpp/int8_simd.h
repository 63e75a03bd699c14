// The few operations on vectors of bytes that the int8 matmul needs, for each processor.
// A piece is 16 bytes of a vector, and x86's shuffles work within one.
#pragma once

#include "simd.h"

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
#endif

namespace flashjax::INSTRUCTIONS {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Register = long long __attribute__((vector_size(4 * kLanes)));  // What intrinsics take.
constexpr int kPieces = kLanes / 4;

// Repeats kLanes bytes all over a vector.
INLINE Bytes repeat(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_broadcast_i32x4(load<__m128i>(bytes));
#elif defined(__AVX2__)
  return (Bytes)_mm256_set1_epi64x(load<int64_t>(bytes));
#else
  return (Bytes)broadcast(bytes);
#endif
}

// Piece `first` of some memory, and every second piece after it.
template <int kFirst>
INLINE Ints every_other_piece(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_shuffle_i32x4(load<__m512i>(from), load<__m512i>(from + 64),
                                    kFirst ? 0xDD : 0x88);
#elif defined(__AVX2__)
  return (Ints)_mm256_set_m128i(load<__m128i>(from + 16 * kFirst + 32),
                                load<__m128i>(from + 16 * kFirst));
#else
  return load<Ints>(from + 16 * kFirst);
#endif
}

// For each index below 16, that byte of the same piece of the table. An index of 128 gives zero.
INLINE Bytes lookup(Bytes table, Bytes indices) {
#if defined(X86)
  return (Bytes)X86(shuffle_epi8)((Register)table, (Register)indices);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  for (int i = 0; i < 16; ++i) indices[i] = indices[i] < 16 ? table[indices[i]] : 0;
  return indices;
#endif
}

// Element i of the result of interleaving runs of kRun elements, from one half of each piece.
template <int kRun, int kHalf>
constexpr int unpacked(int i) {
  return i / 4 * 4 + 2 * kHalf + i % 4 / (2 * kRun) + i % kRun + i / kRun % 2 * kLanes;
}

// Transposes the 4x4 words that lie in the same piece of four vectors.
INLINE void transpose_pieces(Ints* v) {
  const Ints a = shuffle<unpacked<1, 0>>(v[0], v[1]), b = shuffle<unpacked<1, 1>>(v[0], v[1]);
  const Ints c = shuffle<unpacked<1, 0>>(v[2], v[3]), d = shuffle<unpacked<1, 1>>(v[2], v[3]);
  v[0] = shuffle<unpacked<2, 0>>(a, c), v[1] = shuffle<unpacked<2, 1>>(a, c);
  v[2] = shuffle<unpacked<2, 0>>(b, d), v[3] = shuffle<unpacked<2, 1>>(b, d);
}

#if defined(X86) && !defined(__AVXVNNI__) && !defined(__AVX512VNNI__)
constexpr bool kSumsIn16Bits = true;
#else
constexpr bool kSumsIn16Bits = false;
#endif

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kSignedWeights = true;
#else
constexpr bool kSignedWeights = false;
#endif

// Adds to each lane of `total` the products of its bytes, in kCount vectors of weights and of
// signed activations. With kSumsIn16Bits, each half of a lane must hold its own sum.
template <int kCount>
INLINE Ints dot(Ints total, const Bytes* weights, const Bytes* x) {
#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
  UNROLLED for (int i = 0; i < kCount; ++i)
    total = (Ints)X86(dpbusd_epi32)((Register)total, (Register)weights[i], (Register)x[i]);
#elif defined(X86)
  Register halves = {};
  UNROLLED for (int i = 0; i < kCount; ++i)
    halves = X86(add_epi16)(halves, X86(maddubs_epi16)((Register)weights[i], (Register)x[i]));
  total += (Ints)X86(madd_epi16)(halves, X86(set1_epi16)(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  UNROLLED for (int i = 0; i < kCount; ++i)
    total = (Ints)vdotq_s32((int32x4_t)total, (int8x16_t)weights[i], (int8x16_t)x[i]);
#else
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
  UNROLLED for (int i = 0; i < kCount; ++i) {
    const Shorts low = (Shorts)((Unsigned)weights[i] & 255) * ((Shorts)((Unsigned)x[i] << 8) >> 8);
    const Shorts high = (Shorts)((Unsigned)weights[i] >> 8) * ((Shorts)x[i] >> 8);
    for (Words pairs : {(Words)low, (Words)high})
      total += ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
  }
#endif
  return total;
}

}  // namespace flashjax::INSTRUCTIONS
