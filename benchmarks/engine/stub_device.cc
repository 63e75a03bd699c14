// The stub device's operations. Their results alias their operands, so they move no data.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "xla/ffi/api/ffi.h"

#ifdef __linux__
#include <sys/prctl.h>
#endif

// It needs no GIL, and is null on a thread that Python does not know.
extern "C" void* PyGILState_GetThisThreadState();

namespace {

namespace ffi = xla::ffi;

// As `Step` in stub_device.py.
struct Step {
  int64_t start, end, sequences, rows, context;
};

constexpr int64_t kKept = 1 << 16, kMostEmbeddingNs = 2'000'000;
Step steps[kKept];
int64_t launch_times[kKept];
std::atomic<int64_t> launched, started, embedded, inline_calls;

Step& latest() { return steps[(started + kKept - 1) % kKept]; }

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

ffi::Error touch(ffi::RemainingArgs, ffi::RemainingRets) {
  if (PyGILState_GetThisThreadState()) ++inline_calls;
  return ffi::Error::Success();
}

ffi::Error embed(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  embedded = now();
  return touch(arguments, results);
}

// The first stage. A longer time since the embedding may have been a wait for the host.
ffi::Error start(ffi::Buffer<ffi::S32> positions, ffi::Buffer<ffi::S32> chunk_starts,
                 ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Step step{std::max({embedded.load(), now() - kMostEmbeddingNs, latest().end})};
  // A step that is already queued follows at once, however long this thread waited for a core.
  if (launched > started) {
    step.start = std::min(step.start, std::max(launch_times[started % kKept], latest().end));
  }
  for (size_t row = 0; row < positions.element_count(); ++row) {
    const int32_t position = positions.typed_data()[row];
    if (position < 0) continue;
    ++step.rows;
    if (position == chunk_starts.typed_data()[row]) ++step.sequences, step.context += position;
  }
  steps[started % kKept] = step;
  ++started;
  return touch(arguments, results);
}

// Sleeps for `least` nanoseconds, and until `until` after the step's start, which ends the step.
ffi::Error hold(ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t least,
                int64_t until) {
#ifdef __linux__
  prctl(PR_SET_TIMERSLACK, 1);  // By default, a sleep may last 50 microseconds too long.
#endif
  Step& step = latest();
  const int64_t end = std::max(now() + least, step.start + until);
  std::this_thread::sleep_for(std::chrono::nanoseconds(end - now()));
  if (until) step.end = end;
  return touch(arguments, results);
}

}  // namespace

extern "C" void stub_launched() {
  launch_times[launched % kKept] = now();
  ++launched;
}
extern "C" int64_t stub_started() { return started; }
extern "C" int64_t stub_inline_calls() { return inline_calls; }
extern "C" const Step* stub_step(int64_t index) { return &steps[(index + kKept) % kKept]; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(stub_touch, touch, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(stub_embed, embed, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(stub_start, start,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    stub_hold, hold,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int64_t>("least").Attr<int64_t>("until"));
