// The int8 arithmetic: MXFP4 or int8 weights, times activations that are rounded to int8 with a
// scale for each block. Compiled once for each instruction set, with INSTRUCTIONS as its name.
//
// A step takes kLanes blocks of a row, transposed so that each lane holds one whole block. So no
// sum crosses lanes before the row ends, and a token's result does not depend on the others.
#include "int8_simd.h"

namespace flashjax::INSTRUCTIONS {
namespace {

constexpr int kVectors = kBlock / 4;  // Of bytes, in a step.
constexpr int kStepWidth = kLanes * kBlock;
constexpr int kStreams =
    4;  // Rows that are read in turns. One alone does not keep the memory busy.
constexpr int kRows = kHas32Registers ? 2 : 1;  // Of those, how many are in registers at once.
constexpr int kTokens = 384 / kLanes;           // Their steps and their sums stay in L1.
constexpr int kPrefetchBytes = 1536;

constexpr int block_of(int lane) { return lane % 4 * kPieces + lane / 4; }

template <class Vector, class F, int... I>
constexpr Vector vector_of(F element, std::integer_sequence<int, I...>) {
  return Vector{element(I)...};
}

template <class F>
constexpr Bytes bytes_of(F element) {
  return vector_of<Bytes>([=](int i) { return uint8_t(element(i)); },
                          std::make_integer_sequence<int, 4 * kLanes>());
}

// Puts a byte for each block at the top of its lane.
INLINE Words to_top_of_lanes(const uint8_t* bytes) {
  constexpr Bytes kPlaces = bytes_of([](int i) { return i % 4 == 3 ? block_of(i / 4) : 128; });
  return (Words)lookup(repeat(bytes), kPlaces);
}

struct TokenStep {
  Bytes codes[kVectors];
  Floats scale;
  Ints offset;  // Cancels what was added to the weights to make them unsigned.
};

struct WeightStep {
  Bytes codes[kVectors];
  Floats scale;
};

// A format decodes a step to integers from -kMost to kMost, plus kZero. Byte b of a lane in vector
// v is element(v, b) of its block. kChain vectors are summed in 16 bits, where that is done.
struct Mxfp4 {
  static constexpr int kBlockBytes = kBlock / 2, kScaleBytes = 1;
  static constexpr int kMost = 12, kZero = kSignedWeights ? 0 : 12, kChain = kVectors;
  static constexpr float kUnit = 0.5;

  static constexpr int element(int v, int b) { return v / 2 * 8 + 2 * b + v % 2; }

  static INLINE void decode(const uint8_t* data, const uint8_t* scales, WeightStep& step) {
    constexpr Bytes kValues = bytes_of([](int i) {
      constexpr int kSizes[] = {0, 1, 2, 3, 4, 6, 8, 12};
      return kZero + (i & 8 ? -kSizes[i & 7] : kSizes[i & 7]);
    });
    Ints words[4];
    UNROLLED for (int i = 0; i < 4; ++i)
      words[i] = load<Ints>(data + i * sizeof(Ints));
    transpose_pieces(words);
    UNROLLED for (int i = 0; i < 4; ++i) {
      step.codes[2 * i] = lookup(kValues, (Bytes)words[i] & 15);
      step.codes[2 * i + 1] = lookup(kValues, (Bytes)(words[i] >> 4) & 15);
    }
    step.scale = (Floats)(to_top_of_lanes(scales) >> 1);
  }
};

struct Int8Rows {
  static constexpr int kBlockBytes = kBlock, kScaleBytes = 2;
  static constexpr int kMost = 127, kZero = kSignedWeights ? 0 : 128, kChain = 2;
  static constexpr float kUnit = 1;

  static constexpr int element(int v, int b) { return 4 * v + b; }

  static INLINE void decode(const uint8_t* data, const uint8_t* scales, WeightStep& step) {
    Ints words[kVectors];
    UNROLLED for (int i = 0; i < 4; ++i) {
      words[i] = every_other_piece<0>(data + 2 * i * sizeof(Ints));
      words[i + 4] = every_other_piece<1>(data + 2 * i * sizeof(Ints));
    }
    transpose_pieces(words), transpose_pieces(words + 4);
    UNROLLED for (int v = 0; v < kVectors; ++v)
      step.codes[v] = (Bytes)words[v] ^ uint8_t(128 - kZero);
    const Floats in_order = widen_bfloat16(scales);
    step.scale = shuffle<block_of>(in_order, in_order);
  }
};

template <class Weights>
INLINE Row skip(Row row, int64_t blocks) {
  return {row.data + blocks * Weights::kBlockBytes, row.scale + blocks * Weights::kScaleBytes};
}

// The scale that makes a step's integers fit a byte, and their products fit where they are summed.
template <class Weights>
INLINE Floats scale_of(const Floats (&x)[kBlock]) {
  constexpr int kChained = 2 * Weights::kChain;
  // Rounding adds up to a half to each. A whole number for each keeps equal values exact.
  constexpr int kRoom = 32767 / (Weights::kZero + Weights::kMost) - kChained / 2;
  constexpr float kMostSum = kRoom / kChained * kChained;
  Floats scale = Floats{} + 0x1p-126f;
  for (Floats each : x) scale = larger_magnitude(scale, each * (1 / 127.0f));
  if constexpr (kSumsIn16Bits) {
    UNROLLED for (int chain = 0; chain < kBlock / kChained; ++chain) {
      Floats total = {}, sizes = {};  // Together they give the larger of the two signs' sums.
      UNROLLED for (int i = 0; i < kChained; ++i) {
        const int v = chain / 2 * Weights::kChain + i / 2, b = chain % 2 * 2 + i % 2;
        const Floats share = x[Weights::element(v, b)] * (0.5f / kMostSum);
        total += share, sizes += abs(share);
      }
      scale = larger_magnitude(scale, abs(total) + sizes);
    }
  }
  return scale;
}

template <class Weights>
void quantize_token(const float* values, int64_t width, TokenStep* step) {
  for (int64_t at = 0; at < width; at += kStepWidth, ++step) {
    Floats x[kBlock];
    for (int part = 0; part < kBlock; part += kLanes) {
      Floats square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t first = at + block_of(lane) * kBlock;
        square[lane] = first < width ? load(values + first + part) : Floats{};
      }
      transpose(square);
      std::copy_n(square, kLanes, x + part);
    }
    const Floats scale = scale_of<Weights>(x), inverse = 1 / scale;
    Words total = {};
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Words word = {};
      UNROLLED for (int b = 0; b < 4; ++b) {
        const Words code = (Words)nearest(x[Weights::element(v, b)] * inverse);
        word |= (code & 255) << 8 * b, total += code;
      }
      step->codes[v] = (Bytes)word;
    }
    step->scale = scale * Weights::kUnit;
    step->offset = (Ints)(total * -Weights::kZero);
  }
}

template <class Weights>
INLINE Floats multiply_add(Floats sum, const WeightStep& weights, const TokenStep& x) {
  Ints total = x.offset;
  UNROLLED for (int v = 0; v < kVectors; v += Weights::kChain)
    total = dot<Weights::kChain>(total, weights.codes + v, x.codes + v);
  return sum + __builtin_convertvector(total, Floats) * x.scale * weights.scale;
}

// A row's last step may reach into the next rows, where the tokens are zeros. At the end of the
// matrix there are none, so those rows are read from a copy.
template <class Weights>
class Rows {
 public:
  explicit Rows(const Strip& strip) : strip_(strip), blocks_(strip.weight.width / kBlock) {
    const Matrix& weight = strip.weight;
    const int64_t excess = round_up(blocks_, kLanes) - blocks_;
    copied_from_ = std::max<int64_t>(weight.rows - ceil_div(excess, blocks_), 0);
    if (strip.first + strip.rows <= copied_from_) return;
    const auto copy = [&](const uint8_t* all, int64_t bytes, std::vector<uint8_t>& to) {
      to.assign(all + copied_from_ * blocks_ * bytes, all + weight.rows * blocks_ * bytes);
      to.resize(to.size() + excess * bytes);
    };
    copy(weight.data, Weights::kBlockBytes, data_);
    copy(weight.scale, Weights::kScaleBytes, scales_);
  }

  // Past the strip's end, its last row stands in.
  INLINE Row operator[](int index) const {
    const int64_t row = strip_.first + std::min(index, strip_.rows - 1);
    if (row < copied_from_)
      return skip<Weights>({strip_.weight.data, strip_.weight.scale}, row * blocks_);
    return skip<Weights>({data_.data(), scales_.data()}, (row - copied_from_) * blocks_);
  }

 private:
  const Strip& strip_;
  int64_t blocks_, copied_from_;
  std::vector<uint8_t> data_, scales_;
};

template <class Weights>
INLINE void read_step(Row at, WeightStep& step) {
  UNROLLED for (int byte = 0; byte < kLanes * Weights::kBlockBytes; byte += 64)
    __builtin_prefetch(at.data + kPrefetchBytes + byte);
  __builtin_prefetch(at.scale + 128);
  Weights::decode(at.data, at.scale, step);
}

// The sum of each of four vectors.
INLINE Four sum_each(const Floats (&vectors)[4]) {
  Ints words[4] = {(Ints)vectors[0], (Ints)vectors[1], (Ints)vectors[2], (Ints)vectors[3]};
  transpose_pieces(words);
  return sum_pieces(((Floats)words[0] + (Floats)words[1]) + ((Floats)words[2] + (Floats)words[3]));
}

template <class Weights>
void multiply_tokens(const Strip& strip, int first_token, int tokens) {
  const int64_t steps = ceil_div(strip.weight.width, kStepWidth);
  const int each = ceil_div(strip.rows, kStreams);  // A stream's rows follow one another.
  const Rows<Weights> rows(strip);
  const TokenStep* in[kTokens];
  for (int t = 0; t < tokens; ++t)
    in[t] = reinterpret_cast<const TokenStep*>(strip.in[first_token + t]);
  for (int i = 0; i < kStreams; ++i) {  // No step asks for the start of a stream.
    const Row start = rows[i * each];
    __builtin_prefetch(start.scale), __builtin_prefetch(start.scale + 64);
    for (int byte = 0; byte < kPrefetchBytes; byte += 64)
      __builtin_prefetch(start.data + byte, 0, 2);
  }
  Floats sums[kTokens][kStreams];
  std::memset(sums, 0, tokens * sizeof sums[0]);
  for (int r = 0; r < each; ++r) {
    Row starts[kStreams];
    UNROLLED for (int i = 0; i < kStreams; ++i)
      starts[i] = rows[i * each + r];
    for (int64_t step = 0; step < steps; ++step) {
      UNROLLED for (int i = 0; i < kStreams; i += kRows) {
        WeightStep weights[kRows];
        UNROLLED for (int j = 0; j < kRows; ++j)
          read_step<Weights>(skip<Weights>(starts[i + j], step * kLanes), weights[j]);
        for (int t = 0; t < tokens; ++t) {
          Floats next[kRows];
          UNROLLED for (int j = 0; j < kRows; ++j)
            next[j] = multiply_add<Weights>(sums[t][i + j], weights[j], in[t][step]);
          UNROLLED for (int j = 0; j < kRows; ++j)
            sums[t][i + j] = next[j];
        }
      }
    }
    for (int t = 0; t < tokens; ++t) {
      float* out = strip.out[first_token + t] + strip.column + r;
      const Four totals = sum_each(sums[t]);
      UNROLLED for (int i = 0; i < kStreams; ++i) {
        if (i * each + r < strip.rows) out[i * each] += totals[i];
        sums[t][i] = Floats{};
      }
    }
  }
}

template <class Weights>
void multiply_as(const Strip& strip) {
  const int each = even_share(strip.tokens, kTokens);
  for (int t = 0; t < strip.tokens; t += each)
    multiply_tokens<Weights>(strip, t, std::min(each, strip.tokens - t));
}

void multiply(const Strip& strip) {
  (strip.weight.format == Format::kMxfp4 ? multiply_as<Mxfp4> : multiply_as<Int8Rows>)(strip);
}

int64_t words(int64_t width) { return ceil_div(width, kStepWidth) * sizeof(TokenStep) / 4; }

void pack(const Matrix& weight, const float* const* values, int, float* packed) {
  const auto quantize =
      weight.format == Format::kMxfp4 ? quantize_token<Mxfp4> : quantize_token<Int8Rows>;
  quantize(*values, weight.width, reinterpret_cast<TokenStep*>(packed));
}

}  // namespace

extern const Arithmetic kInt8 = {1, words, pack, multiply};

}  // namespace flashjax::INSTRUCTIONS
