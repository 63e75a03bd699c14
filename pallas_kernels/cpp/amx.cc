// The bfloat16 arithmetic on Intel's matrix unit. The weights are its left factor, so they need no
// transposing, and a tile of sums has a row for each of theirs and a column for each token.
#include "formats.h"

namespace flashjax::INSTRUCTIONS {
namespace {

constexpr int kTile = 16;  // Rows of a tile register, each of one vector.
constexpr int kPanelRows = 2 * kTile;
constexpr int kPanelBlocks = 16;  // A panel of decoded weights stays in L1.
constexpr int kTilesInL2 = 1024;
using Tile = Floats[kTile];

int64_t words(int64_t width) { return width / 2; }

// One tile for each block, with a row for each pair of elements.
void pack(const Matrix& weight, const float* const* values, int tokens, float* packed) {
  Tile* tiles = reinterpret_cast<Tile*>(packed);
  for (int64_t block = 0; block < weight.width / kBlock; ++block) {
    Tile square = {};
    for (int t = 0; t < tokens; ++t)
      Bfloat16::pack(values[t] + block * kBlock, reinterpret_cast<float*>(square + t));
    transpose(square);
    std::copy_n(square, kTile, tiles[block]);
  }
}

struct alignas(64) TileConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kTile, kTile, kTile, kTile, kTile, kTile, kTile, kTile};
};
constexpr TileConfig kConfig;

template <class Reader>
void fill_panel(const Strip& strip, int first_row, int64_t first_block, int blocks, Tile* panel) {
  for (int i = 0; i < kPanelRows; ++i) {
    const Row row = row_of<Reader>(strip, first_row + i);
    Tile* to = panel + i / kTile;
    for (int b = 0; b < blocks; ++b)
      to[2 * b][i % kTile] = Reader::decode(Bfloat16{}, row, first_block + b, 0);
  }
}

// Asks for a panel's weights a few rows at a time, so that they arrive while the unit is busy.
template <class Reader>
struct Prefetcher {
  const Strip& strip;
  int row, end;
  int64_t block;

  INLINE void rows(int count) {
    for (; count && row < end; --count, ++row) {
      const Row at = row_of<Reader>(strip, row);
      UNROLLED for (int byte = 0; byte < kPanelBlocks * Reader::kBlockBytes; byte += 64)
        __builtin_prefetch(Reader::at(at, block) + byte, 0, 2);
      __builtin_prefetch(Reader::scale_at(at, block), 0, 2);
    }
  }
};

// Adds the panel times one or two tiles of tokens to `sums`, which has two tiles for each.
template <bool kBoth, class Ahead>
INLINE void multiply_tiles(const Tile* panel, const Tile* x, const Tile* y, int blocks, Tile* sums,
                           Ahead ahead) {
  asm volatile("" ::: "memory");  // GCC does not know that a tile load reads memory.
  _tile_loadd(0, sums, 64);
  _tile_loadd(1, sums + 1, 64);
  if (kBoth) {
    _tile_loadd(2, sums + 2, 64);
    _tile_loadd(3, sums + 3, 64);
  }
  for (int b = 0; b < blocks; ++b) {
    _tile_loadd(4, panel + 2 * b, 64);
    _tile_stream_loadd(6, x + b, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, panel + 2 * b + 1, 64);
    _tile_dpbf16ps(1, 5, 6);
    if (kBoth) {
      _tile_stream_loadd(7, y + b, 64);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    ahead();
  }
  _tile_stored(0, sums, 64);
  _tile_stored(1, sums + 1, 64);
  if (kBoth) {
    _tile_stored(2, sums + 2, 64);
    _tile_stored(3, sums + 3, 64);
  }
}

void add_to_results(const Strip& strip, int row, int token, Tile& sums) {
  if (row >= strip.rows) return;
  transpose(sums);
  const __mmask16 rows = (1 << std::min(kTile, strip.rows - row)) - 1;
  for (int t = 0; t < std::min(kTile, strip.tokens - token); ++t) {
    float* out = strip.out[token + t] + strip.column + row;
    _mm512_mask_storeu_ps(out, rows, _mm512_maskz_loadu_ps(rows, out) + sums[t]);
  }
}

template <class Reader>
void multiply_as(const Strip& strip) {
  const int64_t all_blocks = strip.weight.width / kBlock,
                each = even_share(all_blocks, kPanelBlocks);
  const int tiles = ceil_div(strip.tokens, kTile), panels = ceil_div(strip.rows, kPanelRows);
  thread_local Scratch scratch;
  Tile* sums = reinterpret_cast<Tile*>(scratch.zeros(panels * tiles * 2 * kTile * kLanes));
  Tile panel[2 * kPanelBlocks];
  const auto tokens = [&](int tile) {
    return reinterpret_cast<const Tile*>(strip.in[tile * kTile]);
  };
  const int rate = ceil_div(kPanelRows, each * ceil_div(tiles, 2));
  const int lines = tiles * all_blocks > kTilesInL2 ? ceil_div(kTile, panels) : 0;
  _tile_loadconfig(&kConfig);
  for (int64_t block = 0; block < all_blocks; block += each) {
    const int blocks = std::min(each, all_blocks - block);
    for (int p = 0; p < panels; ++p) {
      fill_panel<Reader>(strip, p * kPanelRows, block, blocks, panel);
      const int next = (p + 1) % panels * kPanelRows;
      Prefetcher<Reader> prefetcher = {strip, next, next + kPanelRows, next ? block : block + each};
      for (int t = 0; t < tiles; t += 2) {
        // Each panel asks for its share of the next blocks of these tokens, which may be in L3.
        const Floats* next_tokens[] = {*tokens(t), *tokens(std::min(t + 1, tiles - 1))};
        int64_t line = (block + each < all_blocks ? block + each : 0) * kTile + p * lines * blocks;
        const auto ahead = [&] {
          prefetcher.rows(rate);
          for (int i = 0; i < lines; ++i, ++line) {
            for (const Floats* tile : next_tokens) __builtin_prefetch(tile + line, 0, 2);
          }
        };
        Tile* own = sums + 2 * (p * tiles + t);
        if (t + 1 == tiles)
          multiply_tiles<false>(panel, tokens(t) + block, nullptr, blocks, own, ahead);
        else
          multiply_tiles<true>(panel, tokens(t) + block, tokens(t + 1) + block, blocks, own, ahead);
      }
    }
  }
  _tile_release();
  asm volatile("" ::: "memory");
  for (int t = 0; t < tiles; ++t) {
    for (int i = 0; i < 2 * panels; ++i)
      add_to_results(strip, i * kTile, t * kTile, sums[2 * (i / 2 * tiles + t) + i % 2]);
  }
}

void multiply(const Strip& strip) {
  switch (strip.weight.format) {
    case Format::kMxfp4: return multiply_as<Mxfp4>(strip);
    case Format::kInt8Rows: return multiply_as<Int8Rows>(strip);
    case Format::kFp8Tiles: return multiply_as<Fp8Tiles>(strip);
    default: return multiply_as<Bfloat16Rows>(strip);
  }
}

}  // namespace

extern const Arithmetic kBfloat16 = {kTile, words, pack, multiply};

}  // namespace flashjax::INSTRUCTIONS
