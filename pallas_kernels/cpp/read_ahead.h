// Asking for mapped bytes before they are used, as page faults would read them one after another.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "kernels.h"

namespace flashjax {
namespace {  // Each instruction set has its own copy.

inline void request_from_disk(const uint8_t* bytes, int64_t size) {
  constexpr uintptr_t kMostInACall = 128 << 10;  // Linux drops what is beyond its read-ahead.
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(bytes), end = start + size;
  for (uintptr_t at = start / page * page; at < end; at += kMostInACall)
    madvise(reinterpret_cast<void*>(at), std::min(kMostInACall, end - at), MADV_WILLNEED);
}

// All of `expert(0)` to `expert(count - 1)`. It does not wait for them.
template <class F>
void request_from_disk(Threads& threads, int64_t count, F expert) {
  threads.run(3 * count, [&](int64_t task) {
    const Expert own = expert(task / 3);
    const Matrix& matrix = task % 3 == 0 ? own.gate : task % 3 == 1 ? own.up : own.down;
    request_from_disk(matrix.scale, matrix.rows * matrix.width / kBlock);
    request_from_disk(matrix.data, matrix.rows * matrix.width / 2);
  });
}

}  // namespace
}  // namespace flashjax
