// The indexer's scores, in float32. Keys lie across the lanes, and adjacent rows that scan the same
// keys, as a prompt's do, decode them once.
#pragma once

#include <cmath>

#include "matmul.h"
#include "parallel.h"

namespace flashjax::INSTRUCTIONS {

constexpr int kColumnsInATask = 512, kRowsInATask = 64;

// Dequantises kTileColumns keys, as a [width, kTileColumns] matrix. An id of -1 gives zeros.
inline void fill_key_panel(const Matrix& keys, const int64_t* ids, float* panel) {
  thread_local Scratch scratch;
  float* rows = scratch.take(kLanes * keys.width);
  for (int first = 0; first < kTileColumns; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      if (ids[first + i] < 0) std::fill_n(rows + i * keys.width, keys.width, 0.0f);
      else dequantize_row(keys, ids[first + i], rows + i * keys.width);
    }
    for (int64_t k = 0; k < keys.width; k += kLanes) {
      Floats square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i)
        square[i] = load(rows + i * keys.width + k);
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i)
        store(panel + (k + i) * kTileColumns + first, square[i]);
    }
  }
}

template <int kHeads>
INLINE void add_heads(const float* queries, const float* weights, int64_t width, const float* panel,
                      Floats (&scores)[kTileVectors]) {
  const float* heads[kHeads];
  UNROLLED for (int h = 0; h < kHeads; ++h)
    heads[h] = queries + h * width;
  Floats sums[kHeads][kTileVectors] = {};
  accumulate<Float32>(sums, heads, 1, {panel, kTileColumns}, width);
  UNROLLED for (int h = 0; h < kHeads; ++h) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v)
      scores[v] += max(sums[h][v], Floats{}) * weights[h];
  }
}

// Scores up to kTileColumns columns, for rows that scan the same keys.
inline void score_columns(const IndexScores& op, int64_t begin, int64_t end, int64_t first,
                          int columns) {
  const int64_t width = op.keys.width;
  int64_t ids[kTileColumns];
  int32_t groups[kTileColumns];
  std::fill_n(ids, kTileColumns, -1), std::fill_n(groups, kTileColumns, INT32_MAX);
  op.locate(std::max_element(op.visible + begin, op.visible + end) - op.visible, first, columns,
            ids, groups);
  const int32_t earliest = *std::min_element(groups, groups + columns);
  thread_local Scratch scratch;
  float* panel = scratch.take(width * kTileColumns);
  if (earliest < INT32_MAX) fill_key_panel(op.keys, ids, panel);
  for (int64_t row = begin; row < end; ++row) {
    Floats scores[kTileVectors] = {};
    for (int64_t head = 0; earliest < op.visible[row] && head < op.heads; head += kTileRows) {
      const int64_t at = row * op.heads + head;
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, op.heads - head), [&](auto count) {
        add_heads<count>(op.queries + at * width, op.weights + at, width, panel, scores);
      });
    }
    UNROLLED for (int v = 0; v < kTileVectors; ++v)
      scores[v] =
          load<Ints>(groups + v * kLanes) < op.visible[row] ? scores[v] : Floats{} - INFINITY;
    if (columns == kTileColumns) std::memcpy(op.out + row * op.span + first, scores, sizeof scores);
    else std::memcpy(op.out + row * op.span + first, scores, 4 * columns);
  }
}

inline void index_scores(Threads& threads, const IndexScores& op) {
  std::vector<int64_t> starts;  // Of the runs of rows that share their keys.
  for (int64_t row = 0; row < op.rows; ++row) {
    if (!row || row - starts.back() == kRowsInATask || !op.same_keys(row - 1, row))
      starts.push_back(row);
  }
  const int64_t parts = ceil_div(op.span, kColumnsInATask), tasks = starts.size() * parts;
  starts.push_back(op.rows);
  const int64_t work =
      (op.rows * op.heads + (starts.size() - 1) * kToRead) * op.span * op.keys.width;
  parallel_for(threads, tasks, work, [&](int64_t task) {
    const int64_t run = task / parts, first = task % parts * kColumnsInATask;
    for (int64_t at = first; at < std::min(first + kColumnsInATask, op.span); at += kTileColumns)
      score_columns(op, starts[run], starts[run + 1], at,
                    std::min<int64_t>(kTileColumns, op.span - at));
  });
}

}  // namespace flashjax::INSTRUCTIONS
