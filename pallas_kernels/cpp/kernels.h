// What the bindings see of the kernels, which are compiled once for each instruction set.
// Operands are row-major, and the bindings have checked their shapes.
#pragma once

#include <cstdint>
#include <functional>

namespace flashjax {

constexpr int kBlock = 32;  // Elements under one E8M0 scale. Every width is a multiple of it.

enum class Format { kFloat32, kBfloat16, kFp8Tiles, kFp8Rows, kMxfp4, kFp4By16 };

struct Matrix {
  Format format;
  const uint8_t* data;
  const uint8_t* scale;
  int64_t rows, width;
};

class Threads {
 public:
  virtual int count() const = 0;
  // Returns once task(i) has run for every i below `tasks`.
  virtual void run(int64_t tasks, const std::function<void(int64_t)>& task) = 0;

 protected:
  ~Threads() = default;
};

struct Dense {
  const float* x;  // [tokens, groups, weight.width]
  int64_t tokens, groups;
  Matrix weight;
  float* out;  // [tokens, weight.rows]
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
  // For one row, writes the key of each column of a range; -1 where it sees none.
  std::function<void(int64_t row, int64_t first, int count, int64_t* keys)> locate;
  float* out;  // [rows, span]
};

struct MixResidual {
  const float* residual;  // [tokens, copies, hidden]
  const float* output;    // [tokens, hidden]
  Matrix fn;
  const float *base, *scale;
  int64_t tokens, copies, sinkhorn_iters;
  float norm_eps, eps;
  float* written;  // Like the residual stream, which it may overwrite.
  float* pre;      // [tokens, copies]
};

struct Kernels {
  void (*dense)(Threads&, const Dense&);
  void (*experts)(Threads&, const Experts&);
  void (*attention)(Threads&, const Attention&);
  void (*index_scores)(Threads&, const IndexScores&);
  void (*mix_residual)(Threads&, const MixResidual&);
};

namespace portable {
extern const Kernels kFloat32;
}
namespace avx2 {
extern const Kernels kFloat32;
}
namespace avx512 {
extern const Kernels kFloat32;
extern const Kernels kBfloat16;  // Rounds the inputs of large matmuls, and takes half the time.
}  // namespace avx512

}  // namespace flashjax
