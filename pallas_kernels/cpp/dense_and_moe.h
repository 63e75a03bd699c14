// The multi-threaded matmuls: the dense one, and the routed experts' grouped MXFP4 matmul.
#pragma once

#include <utility>

#include "parallel.h"
#include "read_ahead.h"
#include "simd.h"

namespace flashjax::INSTRUCTIONS {

constexpr int kExpertsFromDisk = 48;  // At a time. As many again are being read meanwhile.
constexpr int kPairsForAThread = 64;  // Of a token and an expert, at a time. Their rows stay in L2.
constexpr int kZeroedAtOnce = 1 << 15;  // Results. More are left to the threads that compute them.
constexpr int kMostRows = 256;          // Of a weight, in one task.

// The most weight rows per task that still leave each thread several tasks.
inline int rows_in_a_strip(const Threads& threads, int64_t rows) {
  return std::clamp<int64_t>(rows / (8 * threads.count()) / kStripUnit * kStripUnit, kStripUnit,
                             kMostRows);
}

// The inputs of several matmuls whose weights have one format and width, each packed for the
// arithmetic that suits it. Matmul i takes counts[i] of the rows, after those of the one before.
class PackedInputs {
 public:
  PackedInputs(Threads& threads, const Choice& choose, const Matrix& like,
               const std::vector<const float*>& rows, const std::vector<int>& counts)
      : packed_(rows) {
    struct Tile {
      const Arithmetic* math;
      int64_t first, tokens, offset;
    };
    std::vector<Tile> tiles;
    int64_t first = 0, size = 0;
    for (int count : counts) {
      const Arithmetic& math = choose(like.format, count);
      matmuls_.push_back({&math, first});
      const int64_t words = math.words(like.width);
      for (int t = 0; words && t < count; t += math.tile) {
        tiles.push_back({&math, first + t, std::min(math.tile, count - t), size});
        // The gap keeps rows from falling on the same sets of the CPU's cache.
        size += round_up(math.tile * words, 16) + 16;
      }
      first += count;
    }
    float* room = scratch_.take(size);
    parallel_for(threads, tiles.size(), kToRead * rows.size() * like.width, [&](int64_t task) {
      const auto [math, first, tokens, offset] = tiles[task];
      packed_[first] = room + offset;
      math->pack(like, &rows[first], tokens, room + offset);
    });
  }

  // Multiplies by some tokens of one matmul, starting at a multiple of kTokenUnit.
  void multiply(int64_t matmul, int token, Strip strip) const {
    const auto [math, first] = matmuls_[matmul];
    strip.in = &packed_[first + token];
    math->multiply(strip);
  }

  static constexpr int kTokenUnit = 16;  // Every arithmetic's tile divides it.

 private:
  Scratch scratch_;
  std::vector<const float*> packed_;
  std::vector<std::pair<const Arithmetic*, int64_t>> matmuls_;
};

inline void dense(Threads& threads, const Choice& choose, const Dense& op) {
  const int64_t width = op.weight.width, rows = op.weight.rows, group_rows = rows / op.groups;
  const bool is_zeroed = op.tokens * rows <= kZeroedAtOnce;
  if (is_zeroed) std::fill_n(op.out, op.tokens * rows, 0.0f);
  // A step's padding is rows of zeros, and costs nothing here.
  std::vector<int64_t> tokens;
  std::vector<float*> out;
  for (int64_t t = 0; t < op.tokens; ++t) {
    const float* x = op.x + t * op.groups * width;
    if (std::any_of(x, x + op.groups * width, [](float value) { return value != 0; })) {
      tokens.push_back(t);
      out.push_back(op.out + t * rows);
    } else if (!is_zeroed) {
      std::fill_n(op.out + t * rows, rows, 0.0f);
    }
  }
  const int count = tokens.size();
  std::vector<const float*> in;
  for (int64_t group = 0; group < op.groups; ++group) {
    for (int64_t t : tokens) in.push_back(op.x + (t * op.groups + group) * width);
  }
  const PackedInputs packed(threads, choose, op.weight, in, std::vector<int>(op.groups, count));

  // A weight of few rows is split between threads by tokens too.
  const int height = rows_in_a_strip(threads, rows);
  const int64_t strips = ceil_div(group_rows, height), all_strips = op.groups * strips;
  const int64_t share =
      std::max<int64_t>(ceil_div(count, ceil_div(2 * threads.count(), all_strips)), 48);
  const int run = round_up(share, PackedInputs::kTokenUnit);
  const int64_t tasks = all_strips * ceil_div(count, run);
  parallel_for(threads, tasks, (count + kToRead) * rows * width, [&](int64_t task) {
    const int64_t t = task / all_strips * run, group = task % all_strips / strips;
    const int64_t row = task % strips * height, first = group * group_rows + row;
    const int own_rows = std::min<int64_t>(height, group_rows - row);
    const int own_tokens = std::min<int64_t>(run, count - t);
    for (int i = 0; !is_zeroed && i < own_tokens; ++i)
      std::fill_n(out[t + i] + first, own_rows, 0.0f);
    packed.multiply(group, t, {op.weight, first, own_rows, nullptr, &out[t], own_tokens, first});
  });
}

// The strips of an expert's matrix. Every node has as many, so some at its end may be empty.
struct Strips {
  Strips(const Threads& threads, int64_t rows, int64_t matrices)
      : rows(rows),
        nodes(threads.nodes()),
        height(rows_in_a_strip(threads, matrices * rows)),
        per_node(ceil_div(ceil_div(ceil_div(rows, kStripUnit), nodes) * kStripUnit, height)) {}

  // Its first row, and how many it has.
  std::pair<int64_t, int> at(int node, int64_t index) const {
    const int64_t row = first_row_of(node, nodes, rows) + index * height;
    return {row, std::clamp<int64_t>(first_row_of(node + 1, nodes, rows) - row, 0, height)};
  }

  const int64_t rows, nodes, height, per_node;
};

// An expert, and its part of the pairs of a token and an expert.
struct Run {
  Expert expert;
  const int64_t* pairs;  // Indices of `topk_ids`.
  int count;
};

// Adds the outputs of runs[begin] to runs[end - 1], whose pairs follow one another.
inline void add_experts(Threads& threads, const Choice& choose, const Experts& op,
                        const std::vector<Run>& runs, int64_t begin, int64_t end) {
  const Expert& like = runs[begin].expert;
  const int64_t width = like.gate.rows, hidden = like.gate.width, used = end - begin;
  const int64_t* pairs = runs[begin].pairs;
  const int64_t rows = runs[end - 1].pairs + runs[end - 1].count - pairs,
                work = (rows + kToRead * used) * hidden * width;
  Scratch scratch;
  float* inner = scratch.take(rows * width);
  std::vector<const float*> x_rows, inner_rows;
  std::vector<float*> out_rows;
  for (int64_t i = 0; i < rows; ++i) {
    x_rows.push_back(op.x + pairs[i] / op.top_k * hidden);
    inner_rows.push_back(inner + i * width);
    out_rows.push_back(op.out + pairs[i] / op.top_k * hidden);
  }
  std::vector<int> counts;
  for (int64_t i = begin; i < end; ++i) counts.push_back(runs[i].count);

  const PackedInputs x(threads, choose, like.gate, x_rows, counts);
  const Strips inward(threads, width, used);
  parallel_for(threads, inward.nodes * used * inward.per_node, work, [&](int64_t task) {
    const int64_t index = task / inward.per_node % used;
    const auto [row, own] = inward.at(task / inward.per_node / used, task % inward.per_node);
    if (own == 0) return;
    const Run& run = runs[begin + index];
    thread_local Scratch scratch;
    float* both = scratch.zeros(2 * own * run.count);
    std::vector<float*> sums(run.count);
    for (int i = 0; i < run.count; ++i) sums[i] = both + 2 * own * i;
    x.multiply(index, 0, {run.expert.gate, row, own, nullptr, sums.data(), run.count, 0});
    x.multiply(index, 0, {run.expert.up, row, own, nullptr, sums.data(), run.count, own});
    const Floats limit = Floats{} + op.limit;
    for (int i = 0; i < run.count; ++i) {
      float* to = inner + (run.pairs - pairs + i) * width + row;
      for (int at = 0; at < own; at += kLanes) {
        const Floats gate = min(load(sums[i] + at), limit);
        const Floats up = max(min(load(sums[i] + own + at), limit), -limit);
        store(to + at, gate / (1.0f + exp(-gate)) * up * op.topk_weights[run.pairs[i]]);
      }
    }
  });

  // A task owns some columns of the result, so the experts add up in a fixed order.
  const PackedInputs gated(threads, choose, like.down, inner_rows, counts);
  const Strips outward(threads, hidden, 1);
  parallel_for(threads, outward.nodes * outward.per_node, work, [&](int64_t task) {
    const auto [row, own] = outward.at(task / outward.per_node, task % outward.per_node);
    for (int64_t index = 0; own && index < used; ++index) {
      const Run& run = runs[begin + index];
      float* const* out = &out_rows[run.pairs - pairs];
      gated.multiply(index, 0, {run.expert.down, row, own, nullptr, out, run.count, row});
    }
  });
}

inline void experts(Threads& threads, const Choice& choose, const Experts& op) {
  std::vector<int64_t> pairs;  // Sorted by expert.
  for (int64_t i = 0; i < op.tokens * op.top_k; ++i) {
    if (op.topk_ids[i] >= 0) pairs.push_back(i);
  }
  std::stable_sort(pairs.begin(), pairs.end(),
                   [&](int64_t a, int64_t b) { return op.topk_ids[a] < op.topk_ids[b]; });
  std::vector<Run> runs;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const int id = op.topk_ids[pairs[i]];
    if (i == 0 || id != op.topk_ids[pairs[i - 1]]) runs.push_back({op.expert(id), &pairs[i], 0});
    ++runs.back().count;
  }
  std::fill_n(op.out, op.tokens * op.expert(0).gate.width, 0.0f);
  const size_t most = op.read_ahead ? kExpertsFromDisk : runs.size();
  for (size_t begin = 0, end = 0, requested = 0; begin < runs.size(); begin = end) {
    while (end < std::min(begin + most, runs.size()) &&
           runs[end].pairs - runs[begin].pairs < kPairsForAThread * threads.count())
      ++end;
    if (op.read_ahead) {
      const size_t first = std::exchange(requested, std::min(end + most, runs.size()));
      request_from_disk(threads, requested - first,
                        [&](int64_t i) { return runs[first + i].expert; });
    }
    add_experts(threads, choose, op, runs, begin, end);
  }
}

}  // namespace flashjax::INSTRUCTIONS
