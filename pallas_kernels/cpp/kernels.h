// What the bindings see of the kernels, which are compiled once for each instruction set.
// Operands are row-major, and the bindings have checked their shapes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace flashjax {

constexpr int kBlock = 32;  // Elements under one E8M0 scale. Every width is a multiple of it.

// kInt8Rows is what dense weights are repacked to: bytes that are 128 too high, and a bfloat16
// scale for each block of a row.
enum class Format { kFloat32, kBfloat16, kFp8Tiles, kFp8Rows, kMxfp4, kFp4By16, kInt8Rows };

struct Matrix {
  Format format;
  const uint8_t* data;
  const uint8_t* scale;
  int64_t rows, width;
};

struct Row {
  const uint8_t* data;
  const uint8_t* scale;
};

class Threads {
 public:
  virtual int count() const = 0;
  virtual int nodes() const { return 1; }  // NUMA nodes.
  // Returns once task(i) has run for every i below `tasks`. Each node starts on its own equal run.
  virtual void run(int64_t tasks, const std::function<void(int64_t)>& task) = 0;

 protected:
  ~Threads() = default;
};

constexpr int kStripUnit = 64;  // Rows. Every arithmetic's tiles divide it.

// Each NUMA node holds and multiplies a run of every expert's rows, so all are busy for any token.
static inline int64_t first_row_of(int node, int nodes, int64_t rows) {
  return std::min(rows, (rows + kStripUnit - 1) / kStripUnit * node / nodes * kStripUnit);
}

// Some rows of a weight, the tokens that they multiply, and where the results are added.
struct Strip {
  const Matrix& weight;
  int64_t first;  // With FP8 tiles, a multiple of kBlock.
  int rows;
  const float* const* in;  // Each token's packed words.
  float* const* out;
  int tokens;
  int64_t column;  // Of `out`, for the first row.
};

// One thread's share of a matmul, in some precision.
struct Arithmetic {
  int tile;  // Tokens that are packed together. `in` has only the first.
  int64_t (*words)(
      int64_t width);  // The room for one, in 32-bit words. With 0, it is read as it is.
  void (*pack)(const Matrix& weight, const float* const* values, int tokens, float* packed);
  void (*multiply)(const Strip&);
};

// The arithmetic for a weight of this format and this many tokens.
using Choice = std::function<const Arithmetic&(Format, int tokens)>;

struct Dense {
  const float* x;  // [tokens, groups, weight.width]
  int64_t tokens, groups;
  Matrix weight;
  float* out;  // [tokens, weight.rows]
};

struct Repack {
  Matrix weight;
  uint8_t* data;  // As kInt8Rows.
  uint16_t* scale;
};

struct Expert {
  Matrix gate, up, down;
};

struct Experts {
  const float* x;             // [tokens, hidden]
  const int32_t* topk_ids;    // [tokens, top_k]; -1 is skipped.
  const float* topk_weights;  // [tokens, top_k]
  int64_t tokens, top_k;
  std::function<Expert(int)> expert;
  float limit;
  bool read_ahead;  // The weights are mapped from files, and may not be in memory.
  float* out;       // [tokens, hidden]
};

struct Attention {
  const float* queries;    // [tokens, heads, width]
  const float *cos, *sin;  // [tokens, pairs]: RoPE for the last channels.
  const float* sink;       // [heads]
  int64_t tokens, heads, pairs;
  Matrix ring, own, pool;
  const int32_t* recent;    // [tokens, window]: rows of the ring, then of `own`; -1 for none.
  const int32_t* selected;  // [tokens, topk]: rows of the pool; -1 for none.
  int64_t window, topk;
  float* out;  // Like the queries, which it may overwrite.
};

struct IndexScores {
  const float* queries;  // [rows, heads, width]
  const float* weights;  // [rows, heads]
  int64_t rows, heads, span;
  Matrix keys;
  const int32_t* visible;  // [rows]: how many groups each sees.
  // Whether two rows' columns stand for the same keys.
  std::function<bool(int64_t, int64_t)> same_keys;
  // For each column of a range that a row sees, writes its row of `keys` and its group.
  std::function<void(int64_t row, int64_t first, int count, int64_t* ids, int32_t* groups)> locate;
  float* out;  // [rows, span]
};

struct TopK {
  const float* scores;  // [rows, count]
  int64_t rows, count, k;
  float* best;  // [rows, k]
  int32_t* columns;
};

struct HyperConnection {
  const float* residual;  // [tokens, copies, hidden]
  const float* output;    // [tokens, hidden]
  Matrix fn;
  const float *base, *scale;
  const float* norm;  // [hidden]: the weight of the next sublayer's input norm.
  const bool* valid;  // [tokens]
  int64_t tokens, copies, sinkhorn_iters;
  float norm_eps, eps, input_eps;
  float* written;  // Like the residual stream, which it may overwrite.
  float* pre;      // [tokens, copies]
  float* input;    // [tokens, hidden]: the next sublayer's, which is zeros in padding.
};

struct Kernels {
  const Arithmetic* float32;
  void (*dense)(Threads&, const Choice&, const Dense&);
  void (*experts)(Threads&, const Choice&, const Experts&);
  void (*repack)(Threads&, const Repack&);
  void (*attention)(Threads&, const Attention&);
  void (*index_scores)(Threads&, const IndexScores&);
  void (*top_k)(Threads&, const TopK&);
  void (*hyper_connection)(Threads&, const HyperConnection&);
};

}  // namespace flashjax
