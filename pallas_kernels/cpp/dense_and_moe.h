// The multi-threaded matmuls: the dense one, and the routed experts' grouped MXFP4 matmul.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "matmul.h"

namespace flashjax::INSTRUCTIONS {

constexpr int64_t kWorthAThread = 1 << 19;  // Multiplications. Waking one takes about as long.
constexpr int kExpertsAhead = 6;            // How many experts are prefetched from the disk.

template <class F>
void parallel_for(Threads& threads, int64_t tasks, int64_t multiplications, F task) {
  if (multiplications >= kWorthAThread) return threads.run(tasks, task);
  for (int64_t i = 0; i < tasks; ++i) task(i);
}

// The most weight rows per task that still leave each thread several tasks.
inline int rows_in_a_strip(const Threads& threads, int64_t rows) {
  constexpr int kUnit = std::max(kBlock, kTileColumns);  // The SwiGLU is packed in whole blocks.
  return std::clamp<int64_t>(rows / (8 * threads.count()) / kUnit * kUnit, kUnit, kMostRows);
}

// Rows of activations in an arithmetic's words.
template <class Math>
class PackedRows {
 public:
  // The gap keeps rows from falling on the same sets of the CPU's cache.
  PackedRows(int64_t rows, int64_t width)
      : stride_(width / kBlock * Math::kWords + 16), words_(scratch_.take(rows * stride_)) {}

  const float* operator[](int64_t row) const { return words_ + row * stride_; }

  void write(int64_t row, int64_t column, const float* values, int64_t count) {
    float* to = words_ + row * stride_ + column / kBlock * Math::kWords;
    for (int64_t i = 0; i < count; i += kBlock, to += Math::kWords) Math::pack(values + i, to);
  }

 private:
  Scratch scratch_;
  int64_t stride_;
  float* words_;
};

template <class Math, class Reader>
void dense_as(Threads& threads, const Dense& op) {
  const int64_t width = op.weight.width, rows = op.weight.rows, group_rows = rows / op.groups;
  // A step's padding is rows of zeros, and costs nothing here.
  std::vector<int64_t> tokens;
  std::vector<float*> out;
  for (int64_t t = 0; t < op.tokens; ++t) {
    const float* x = op.x + t * op.groups * width;
    if (std::any_of(x, x + op.groups * width, [](float value) { return value != 0; })) {
      tokens.push_back(t);
      out.push_back(op.out + t * rows);
    } else {
      std::fill_n(op.out + t * rows, rows, 0.0f);
    }
  }
  const int count = tokens.size();
  PackedRows<Math> packed(op.groups * count, width);
  std::vector<const float*> in(op.groups * count);
  parallel_for(threads, count, count * op.groups * width, [&](int64_t t) {
    for (int64_t group = 0; group < op.groups; ++group) {
      packed.write(group * count + t, 0, op.x + (tokens[t] * op.groups + group) * width, width);
      in[group * count + t] = packed[group * count + t];
    }
  });

  // A weight of few rows is split between threads by tokens too.
  const int height = rows_in_a_strip(threads, rows);
  const int64_t strips = ceil_div(group_rows, height), all_strips = op.groups * strips;
  const int run = std::max<int64_t>(ceil_div(count, ceil_div(2 * threads.count(), all_strips)), 48);
  const int64_t tasks = all_strips * ceil_div(count, run);
  parallel_for(threads, tasks, count * rows * width, [&](int64_t task) {
    const int64_t t = task / all_strips * run, group = task % all_strips / strips;
    const int64_t row = task % strips * height, first = group * group_rows + row;
    const int own_rows = std::min<int64_t>(height, group_rows - row);
    const int own_tokens = std::min<int64_t>(run, count - t);
    for (int i = 0; i < own_tokens; ++i) std::fill_n(out[t + i] + first, own_rows, 0.0f);
    multiply<Math, Reader>(
        {op.weight, first, own_rows, &in[group * count + t], &out[t], own_tokens, first});
  });
}

template <class Math>
void dense(Threads& threads, const Dense& op) {
  const bool small = op.weight.rows * op.weight.width < kLargeWeight;
  if (op.weight.format == Format::kFloat32) return dense_as<Float32, Float32Rows>(threads, op);
  if (op.weight.format == Format::kBfloat16) {
    return (small ? dense_as<Float32, Bfloat16Rows> : dense_as<Math, Bfloat16Rows>)(threads, op);
  }
  (small ? dense_as<Float32, Fp8Tiles> : dense_as<Math, Fp8Tiles>)(threads, op);
}

inline void request_from_disk(const Expert& expert) {
  constexpr uintptr_t kMostInACall = 128 << 10;  // Linux drops what is beyond its read-ahead.
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (const Matrix& matrix : {expert.gate, expert.up, expert.down}) {
    const int64_t elements = matrix.rows * matrix.width;
    for (auto [bytes, size] :
         {std::pair{matrix.scale, elements / kBlock}, {matrix.data, elements / 2}}) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(bytes), end = start + size;
      for (uintptr_t at = start / page * page; at < end; at += kMostInACall) {
        madvise(reinterpret_cast<void*>(at), std::min(kMostInACall, end - at), MADV_WILLNEED);
      }
    }
  }
}

template <class Math>
void experts_as(Threads& threads, const Experts& op) {
  const int64_t width = op.expert(0).gate.rows, hidden = op.expert(0).gate.width;
  std::vector<int64_t> pairs;  // Of a token and an expert, sorted by expert.
  for (int64_t i = 0; i < op.tokens * op.top_k; ++i) {
    if (op.topk_ids[i] >= 0) pairs.push_back(i);
  }
  std::stable_sort(pairs.begin(), pairs.end(),
                   [&](int64_t a, int64_t b) { return op.topk_ids[a] < op.topk_ids[b]; });

  struct Run {
    Expert expert;
    int64_t first;  // Of its pairs.
    int count;
  };
  std::vector<Run> runs;
  PackedRows<Math> x(op.tokens, hidden), inner(pairs.size(), width);
  std::vector<const float*> x_rows, inner_rows;
  std::vector<float*> out_rows;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const int id = op.topk_ids[pairs[i]];
    if (i == 0 || id != op.topk_ids[pairs[i - 1]]) runs.push_back({op.expert(id), int64_t(i), 0});
    ++runs.back().count;
    x_rows.push_back(x[pairs[i] / op.top_k]);
    inner_rows.push_back(inner[i]);
    out_rows.push_back(op.out + pairs[i] / op.top_k * hidden);
  }
  parallel_for(threads, op.tokens, op.tokens * hidden, [&](int64_t t) {
    x.write(t, 0, op.x + t * hidden, hidden);
    std::fill_n(op.out + t * hidden, hidden, 0.0f);
  });

  const int64_t work = pairs.size() * hidden * width, used = runs.size();
  for (int i = 0; op.read_ahead && i < std::min<int64_t>(kExpertsAhead, used); ++i) {
    request_from_disk(runs[i].expert);
  }
  int height = rows_in_a_strip(threads, used * width);
  const int64_t strips = ceil_div(width, height);
  parallel_for(threads, used * strips, work, [&](int64_t task) {
    const auto& [expert, first, count] = runs[task / strips];
    const int64_t row = task % strips * height, ahead = task / strips + kExpertsAhead;
    if (op.read_ahead && row == 0 && ahead < used) request_from_disk(runs[ahead].expert);
    const int rows = std::min<int64_t>(height, width - row);
    thread_local Scratch scratch;
    float* both = scratch.zeros(2 * rows * count);
    std::vector<float*> sums(count);
    for (int i = 0; i < count; ++i) sums[i] = both + 2 * rows * i;
    multiply<Math, Mxfp4>({expert.gate, row, rows, &x_rows[first], sums.data(), count, 0});
    multiply<Math, Mxfp4>({expert.up, row, rows, &x_rows[first], sums.data(), count, rows});
    const Floats limit = Floats{} + op.limit;
    for (int i = 0; i < count; ++i) {
      for (float* at = sums[i]; at < sums[i] + rows; at += kLanes) {
        Floats gate = min(load(at), limit), up = max(min(load(at + rows), limit), -limit);
        store(at, gate / (1.0f + exp(-gate)) * up * op.topk_weights[pairs[first + i]]);
      }
      inner.write(first + i, row, sums[i], rows);
    }
  });

  // A task owns some columns of the result, so the experts add up in a fixed order.
  height = rows_in_a_strip(threads, hidden);
  parallel_for(threads, ceil_div(hidden, height), work, [&](int64_t task) {
    const int64_t row = task * height;
    const int rows = std::min<int64_t>(height, hidden - row);
    for (const auto& [expert, first, count] : runs) {
      multiply<Math, Mxfp4>(
          {expert.down, row, rows, &inner_rows[first], &out_rows[first], count, row});
    }
  });
}

template <class Math>
void experts(Threads& threads, const Experts& op) {
  const Matrix gate = op.expert(0).gate;
  (gate.rows * gate.width < kLargeWeight ? experts_as<Float32> : experts_as<Math>)(threads, op);
}

}  // namespace flashjax::INSTRUCTIONS
