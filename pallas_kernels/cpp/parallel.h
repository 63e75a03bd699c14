// Sharing work between threads, where there is enough of it.
#pragma once

#include "kernels.h"

namespace flashjax::INSTRUCTIONS {

// Work is counted in multiplications.
constexpr int64_t kWorthAThread = 1 << 22;  // Waking one takes about as long.
constexpr int64_t kToRead = 16;             // What it costs to fetch and decode one element.

template <class F>
void parallel_for(Threads& threads, int64_t tasks, int64_t work, F task) {
  if (work >= kWorthAThread) return threads.run(tasks, task);
  for (int64_t i = 0; i < tasks; ++i) task(i);
}

}  // namespace flashjax::INSTRUCTIONS
