// Hyper-connections: a few tokens' mixes, then their new residual while it is in the CPU's cache.
#pragma once

#include <cmath>

#include "dense_and_moe.h"

namespace flashjax::INSTRUCTIONS {

// Normalises `comb`, of [source, target] logits, to a matrix whose rows and columns sum to one.
inline void sinkhorn(const MixResidual& op, float* comb) {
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

// `mixes` holds the token's residual projected by `fn`.
inline void mix_token(const MixResidual& op, int64_t token, float* mixes) {
  const int64_t n = op.copies, width = op.fn.width, hidden = width / n;
  const float* residual = op.residual + token * width;
  Floats squares = {};
  for (int64_t k = 0; k < width; k += kLanes) squares += load(residual + k) * load(residual + k);
  const float inverse_rms = 1 / std::sqrt(sum(squares) / width + op.norm_eps);
  for (int64_t i = 0; i < op.fn.rows; ++i) {
    mixes[i] = mixes[i] * inverse_rms * op.scale[std::min<int64_t>(i / n, 2)] + op.base[i];
  }
  float *post = mixes + n, *comb = post + n;
  for (int64_t i = 0; i < n; ++i) {
    op.pre[token * n + i] = 1 / (1 + std::exp(-mixes[i])) + op.eps;
    post[i] = 2 / (1 + std::exp(-post[i]));
  }
  sinkhorn(op, comb);

  thread_local Scratch scratch;
  float* sources = scratch.take(n * kLanes);  // Set aside, as the result may overwrite them.
  for (int64_t k = 0; k < hidden; k += kLanes) {
    for (int64_t i = 0; i < n; ++i) store(sources + i * kLanes, load(residual + i * hidden + k));
    for (int64_t target = 0; target < n; ++target) {
      Floats total = load(op.output + token * hidden + k) * post[target];
      for (int64_t i = 0; i < n; ++i) total += load(sources + i * kLanes) * comb[i * n + target];
      store(op.written + token * width + target * hidden + k, total);
    }
  }
}

inline void mix_residual(Threads& threads, const MixResidual& op) {
  if (!op.tokens) return;
  const int64_t count = op.fn.rows, work = op.tokens * count * op.fn.width;
  const int64_t each = std::min<int64_t>(kDotTokens, ceil_div(op.tokens, threads.count()));
  parallel_for(threads, ceil_div(op.tokens, each), work, [&](int64_t task) {
    const int tokens = std::min(each, op.tokens - task * each);
    std::vector<float> mixes(tokens * count);
    const float* in[kDotTokens];
    float* out[kDotTokens];
    for (int t = 0; t < tokens; ++t) {
      in[t] = op.residual + (task * each + t) * op.fn.width;
      out[t] = &mixes[t * count];
    }
    multiply<Float32, Float32Rows>({op.fn, 0, int(count), in, out, tokens, 0});
    for (int t = 0; t < tokens; ++t) mix_token(op, task * each + t, out[t]);
  });
}

}  // namespace flashjax::INSTRUCTIONS
