// Hyper-connections: a few tokens' mixes, then their new residual while it is in the CPU's cache.
#pragma once

#include <cmath>

#include "matmul.h"
#include "parallel.h"

namespace flashjax::INSTRUCTIONS {

constexpr int kMixedTokens = 4 * kTileRows;  // In a task, which reads all of `fn`.

// Normalises `comb`, of [source, target] logits, to a matrix whose rows and columns sum to one.
inline void sinkhorn(const HyperConnection& op, float* comb) {
  const int64_t n = op.copies;
  const auto normalize = [&](int64_t across, int64_t along, float eps) {
    for (float* line = comb; line != comb + n * across; line += across) {
      float total = eps;
      for (int64_t i = 0; i < n; ++i) total += line[i * along];
      for (int64_t i = 0; i < n; ++i) line[i * along] /= total;
    }
  };
  for (float* row = comb; row != comb + n * n; row += n) {
    const float peak = *std::max_element(row, row + n);
    for (int64_t i = 0; i < n; ++i) row[i] = std::exp(row[i] - peak);
  }
  normalize(n, 1, 0);
  for (int64_t i = 0; i < n * n; ++i) comb[i] += op.eps;
  for (int64_t round = 0; round < std::max<int64_t>(op.sinkhorn_iters, 1); ++round) {
    if (round) normalize(n, 1, op.eps);
    normalize(1, n, op.eps);
  }
}

inline float inverse_rms(const float* values, int64_t count, float eps) {
  Floats squares[2] = {};
  for (int64_t k = 0; k < count; k += 2 * kLanes) {
    UNROLLED for (int i = 0; i < 2; ++i)
      squares[i] += load(values + k + i * kLanes) * load(values + k + i * kLanes);
  }
  return 1 / std::sqrt(sum(squares[0] + squares[1]) / count + eps);
}

// `mixes` holds the token's residual projected by `fn`.
inline void mix_token(const HyperConnection& op, int64_t token, float* mixes) {
  const int64_t n = op.copies, width = op.fn.width, hidden = width / n;
  const float* residual = op.residual + token * width;
  const float inverse = inverse_rms(residual, width, op.norm_eps);
  for (int64_t i = 0; i < op.fn.rows; ++i) {
    mixes[i] = mixes[i] * inverse * op.scale[std::min<int64_t>(i / n, 2)] + op.base[i];
  }
  float *post = mixes + n, *comb = post + n;
  for (int64_t i = 0; i < n; ++i) {
    op.pre[token * n + i] = 1 / (1 + std::exp(-mixes[i])) + op.eps;
    post[i] = 2 / (1 + std::exp(-post[i]));
  }
  sinkhorn(op, comb);

  thread_local Scratch scratch;
  float* sources = scratch.take(n * kLanes);  // Set aside, as the result may overwrite them.
  float* input = op.input + token * hidden;
  for (int64_t k = 0; k < hidden; k += kLanes) {
    Floats collapsed = {};
    for (int64_t i = 0; i < n; ++i) store(sources + i * kLanes, load(residual + i * hidden + k));
    for (int64_t target = 0; target < n; ++target) {
      Floats total = load(op.output + token * hidden + k) * post[target];
      for (int64_t i = 0; i < n; ++i) total += load(sources + i * kLanes) * comb[i * n + target];
      store(op.written + token * width + target * hidden + k, total);
      collapsed += total * op.pre[token * n + target];
    }
    store(input + k, collapsed);
  }
  if (!op.valid[token]) return void(std::fill_n(input, hidden, 0.0f));
  const float factor = inverse_rms(input, hidden, op.input_eps);
  for (int64_t k = 0; k < hidden; k += kLanes)
    store(input + k, load(input + k) * factor * load(op.norm + k));
}

inline void hyper_connection(Threads& threads, const HyperConnection& op) {
  if (!op.tokens) return;
  constexpr int64_t kScalarWork = 1 << 14;  // A token's sigmoids and Sinkhorn rounds, at least.
  const int64_t count = op.fn.rows, each_token = (count + 4 * kToRead) * op.fn.width + kScalarWork;
  const int64_t work = op.tokens * each_token + count * op.fn.width * kToRead;
  std::vector<float> mixes(op.tokens * count);
  const auto project = [&](int64_t first, int tokens, int row, int rows) {
    const float* in[kMixedTokens];
    float* out[kMixedTokens];
    for (int t = 0; t < tokens; ++t) {
      in[t] = op.residual + (first + t) * op.fn.width;
      out[t] = &mixes[(first + t) * count];
    }
    multiply<Float32, Float32Rows>({op.fn, row, rows, in, out, tokens, row});
  };
  if (op.tokens == 1 &&
      count * op.fn.width >= kSmallWeight) {  // Reading `fn` is then most of the work.
    parallel_for(threads, ceil_div(count, kDotRows), work, [&](int64_t task) {
      project(0, 1, task * kDotRows, std::min<int64_t>(kDotRows, count - task * kDotRows));
    });
    return mix_token(op, 0, mixes.data());
  }
  const int64_t each = std::min<int64_t>(kMixedTokens, ceil_div(op.tokens, threads.count()));
  parallel_for(threads, ceil_div(op.tokens, each), work, [&](int64_t task) {
    const int64_t first = task * each, tokens = std::min(each, op.tokens - first);
    project(first, tokens, 0, count);
    for (int64_t t = first; t < first + tokens; ++t) mix_token(op, t, &mixes[t * count]);
  });
}

}  // namespace flashjax::INSTRUCTIONS
