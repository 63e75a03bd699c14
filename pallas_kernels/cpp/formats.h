// Reading each number format into registers. `decode(arithmetic, row, block, part)` gives one
// vector of a block of 32 elements, scaled and in order. A checkpoint's are exact in bfloat16.
#pragma once

#include <array>

#include "simd.h"

namespace flashjax::INSTRUCTIONS {

alignas(64) constexpr float kE2m1[16] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                         -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};

constexpr std::array<float, 256> kE4m3 = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) {
    int exponent = code >> 3 & 15, mantissa = code & 7;
    float size = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
    values[code] = code & 128 ? -size : size;
  }
  return values;
}();

INLINE float e8m0(uint8_t code) {
  uint32_t bits = uint32_t{code} << 23;
  return load<float>(&bits);
}

// Moved into a float16, whose exponent has one more bit, a value comes out 256 times too small.
// The NaN code would be read as 480, so loading refuses a weight that has one.
INLINE Floats e4m3(const uint8_t* codes, float scale) {
#if defined(__AVX512F__)
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), 7);
  return _mm512_cvtph_ps(halves & _mm256_set1_epi16(~0x4000)) * (scale * 256);
#elif defined(__AVX2__)
  __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(codes)), 7);
  return _mm256_cvtph_ps(halves & _mm_set1_epi16(~0x4000)) * (scale * 256);
#else
  return Floats{kE4m3[codes[0]], kE4m3[codes[1]], kE4m3[codes[2]], kE4m3[codes[3]]} * scale;
#endif
}

INLINE Floats e2m1(const uint8_t* codes, float scale) {
#if defined(__AVX512F__)
  Ints words = (Ints)_mm512_mask_blend_ps(0xFF00, broadcast(codes), broadcast(codes + 4));
  words >>= Ints{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  return _mm512_permutexvar_ps((__m512i)words, load(kE2m1) * scale);
#elif defined(__AVX2__)
  // A code's sign is xored in along with its other bits, which the table then cancels.
  Ints sizes = (Ints)(load(kE2m1) * scale) ^ (Ints{0, 1, 2, 3, 4, 5, 6, 7} << 28);
  __m256i words = (__m256i)((Ints)broadcast(codes) >> Ints{0, 4, 8, 12, 16, 20, 24, 28});
  return (Floats)(_mm256_permutevar8x32_epi32((__m256i)sizes, words) ^
                  _mm256_slli_epi32(words, 28));
#else
  int word = load<uint16_t>(codes);
  return Floats{kE2m1[word & 15], kE2m1[word >> 4 & 15], kE2m1[word >> 8 & 15], kE2m1[word >> 12]} *
         scale;
#endif
}

#ifdef __AVX512BF16__
// For each scale, the tables that convert a block's codes to bfloat16 with one permutation.
struct alignas(64) ScaledTables {
  uint16_t e2m1[256][32] = {};
  // What to add to an E4M3 code that has been shifted into place: first for the 8 subnormal
  // codes, and then for any other. Scales beyond 2^±117 are clamped, to keep the sum in range.
  uint16_t e4m3[256][32] = {};

  constexpr ScaledTables() {
    constexpr int kE2m1Bits[] = {0, -128, 0, 64, 128, 192, 256, 320};  // Less those of 1.
    constexpr int kSubnormalBits[] = {0, -1152, -1024, -960, -896, -864, -832, -800};
    for (int scale = 0; scale < 256; ++scale) {
      int one = std::clamp(scale, 10, 244) << 7;
      for (int i = 0; i < 32; ++i) {
        e2m1[scale][i] = (i & 7 ? one + kE2m1Bits[i & 7] : 0) | (i & 8) << 12;
        e4m3[scale][i] = i >= 8 ? one - (7 << 7) : i ? one + kSubnormalBits[i] - (i << 4) : 0;
      }
    }
  }
};
constexpr ScaledTables kScaled;
#endif

// `kBits` is an element's size. A byte of scales covers `kScaleWidth` of them in `kScaleRows` rows.
template <int kBits, int kScaleWidth = 0, int kScaleRows = 1>
struct Layout {
  static constexpr int kBlockBytes = kBlock * kBits / 8;
  static constexpr bool kRowsShareScales = kScaleRows > 1;

  static INLINE Row row(const Matrix& matrix, int64_t index) {
    const uint8_t* data = matrix.data + index * (matrix.width / kBlock * kBlockBytes);
    if constexpr (kScaleWidth == 0) return {data, nullptr};
    else return {data, matrix.scale + index / kScaleRows * (matrix.width / kScaleWidth)};
  }

  static INLINE const uint8_t* at(Row row, int64_t block, int part = 0) {
    return row.data + block * kBlockBytes + part * kLanes * kBits / 8;
  }

  static INLINE const uint8_t* scale_at(Row row, int64_t block) {
    if constexpr (kScaleWidth == 0) return row.data;
    else return row.scale + block * (kBlock / kScaleWidth);
  }
};

// Past a strip's end, its last row stands in, and the results are dropped.
template <class Reader>
INLINE Row row_of(const Strip& strip, int index) {
  return Reader::row(strip.weight, strip.first + std::min(index, strip.rows - 1));
}

// A block of E4M3 codes, 256 times too small. Taking the even codes and then the odd
// ones needs fewer instructions than taking them in order.
#ifdef __AVX2__
INLINE void e4m3_dealt(const uint8_t* codes, Floats* out) {
  const __m256i both = load<__m256i>(codes), mask = _mm256_set1_epi16(0xBF80);
  for (__m256i top : {_mm256_slli_epi16(both, 8), both}) {
    const __m256i halves = _mm256_srai_epi16(top, 1) & mask;
#ifdef __AVX512F__
    *out++ = _mm512_cvtph_ps(halves);
#else
    *out++ = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    *out++ = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
#endif
  }
}
#endif

struct Float32Rows : Layout<32> {
  static INLINE Floats decode(Float32, Row row, int64_t block, int part) {
    return load(at(row, block, part));
  }
};

struct Bfloat16Rows : Layout<16> {
  static INLINE Floats decode(Float32, Row row, int64_t block, int part) {
    return widen_bfloat16(at(row, block, part));
  }
#ifdef __AVX512BF16__
  static INLINE Floats decode(Bfloat16, Row row, int64_t block, int) { return load(at(row, block)); }
#endif
};

template <int kScaleRows>
struct Fp8 : Layout<8, kBlock, kScaleRows> {
  static INLINE Floats decode(Float32, Row row, int64_t block, int part) {
    return e4m3(Fp8::at(row, block, part), e8m0(row.scale[block]));
  }
#ifdef __AVX512BF16__
  static INLINE Floats decode(Bfloat16, Row row, int64_t block, int) {
    const uint16_t* table = kScaled.e4m3[row.scale[block]];
    __m512i codes = _mm512_cvtepi8_epi16(load<__m256i>(Fp8::at(row, block)));
    __mmask32 subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
    __m512i bias = _mm512_mask_permutexvar_epi16((__m512i)broadcast(table + 8), subnormal, codes,
                                                 load<__m512i>(table));
    return (Floats)_mm512_add_epi16(_mm512_slli_epi16(codes, 4) & _mm512_set1_epi16(~0x780F), bias);
  }
#endif
};
using Fp8Tiles = Fp8<kBlock>;
using Fp8Rows = Fp8<1>;

struct Mxfp4 : Layout<4, kBlock> {
  static INLINE Floats decode(Float32, Row row, int64_t block, int part) {
    return e2m1(at(row, block, part), e8m0(row.scale[block]));
  }
#ifdef __AVX512BF16__
  static INLINE Floats decode(Bfloat16, Row row, int64_t block, int) {
    // Each byte goes to both halves of a word, and the upper half is shifted to its upper code.
    constexpr Ints kSpread =
        Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101;
    __m512i bytes = _mm512_broadcast_i32x4(load<__m128i>(at(row, block)));
    __m512i codes =
        _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, (__m512i)kSpread), _mm512_set1_epi32(4 << 16));
    return (Floats)_mm512_permutexvar_epi16(codes, load<__m512i>(kScaled.e2m1[row.scale[block]]));
  }
#endif
};

#ifdef __AVX512BF16__
struct Int8Rows : Layout<8, kBlock / 2> {
  static INLINE Floats decode(Bfloat16, Row row, int64_t block, int) {
    const Floats scale =
        (Floats)_mm512_maskz_set1_epi16(0xAAAAAAAA, load<int16_t>(scale_at(row, block)));
    const auto part = [&](int index) {
      const __m512i codes = _mm512_cvtepu8_epi32(load<__m128i>(at(row, block, index)));
      return __builtin_convertvector((Ints)codes - 128, Floats) * scale;
    };
    return (Floats)_mm512_cvtne2ps_pbh(part(1), part(0));
  }
};
#endif

struct Fp4By16 : Layout<4, 16> {
  static INLINE Floats decode(Float32, Row row, int64_t block, int part) {
    return e2m1(at(row, block, part), kE4m3[row.scale[2 * block + part * kLanes / 16]]);
  }
};

template <class Reader>
void dequantize_row(const Matrix& matrix, int64_t index, float* out) {
  const Row row = Reader::row(matrix, index);
  for (int64_t block = 0, blocks = matrix.width / kBlock; block < blocks; ++block) {
    UNROLLED for (int part = 0; part < kBlock / kLanes; ++part) {
      store(out + block * kBlock + part * kLanes, Reader::decode(Float32{}, row, block, part));
    }
  }
}

// Dequantises one row of a checkpoint's weight or of the KV cache.
inline void dequantize_row(const Matrix& matrix, int64_t index, float* out) {
  switch (matrix.format) {
    case Format::kBfloat16: return dequantize_row<Bfloat16Rows>(matrix, index, out);
    case Format::kFp8Tiles: return dequantize_row<Fp8Tiles>(matrix, index, out);
    case Format::kFp8Rows: return dequantize_row<Fp8Rows>(matrix, index, out);
    case Format::kFp4By16: return dequantize_row<Fp4By16>(matrix, index, out);
    case Format::kMxfp4: return dequantize_row<Mxfp4>(matrix, index, out);
    default: return dequantize_row<Float32Rows>(matrix, index, out);
  }
}

}  // namespace flashjax::INSTRUCTIONS
