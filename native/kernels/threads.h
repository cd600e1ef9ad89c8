#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "kernels/microkernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace onnxseq {

// The caller's threads. Kernels give the same bits however their work is split.
class Threads {
 public:
  // How many tasks are likely to run at once.
  virtual Size width() const = 0;
  // Runs task(0) to task(count - 1), and rethrows if one throws.
  virtual void run(Size count, const std::function<void(Size)>& task) = 0;

 protected:
  ~Threads() = default;
};

// Work below this many multiply-adds is done before another thread would have woken up.
constexpr double kWorkPerTask = 250e3;

// Treats subnormal numbers as zero on this thread while it lives. A state that decays over a long
// sequence reaches them, and some x86 processors then run a hundred times slower.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 1u << 15, kFlushOperands = 1u << 6;
  const unsigned saved_ = _mm_getcsr();
#endif
};

// How many threads that many multiply-adds are worth.
inline Size threads_for(const Threads& threads, double work) {
  return static_cast<Size>(std::clamp(work / kWorkPerTask, 1.0, static_cast<double>(threads.width())));
}

// Runs job(0) to job(count - 1), which are `work` multiply-adds in all. Whoever is free takes the next.
template <typename Job>
void share_out(Threads& threads, Size count, double work, const Job& job) {
  std::atomic<Size> next{0};
  threads.run(std::min(count, threads_for(threads, work)), [&](Size) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (Size index = next++; index < count; index = next++) job(index);
  });
}

// Runs job(first, end) on each run of `step` among `size` items.
template <typename Job>
void share_runs(Threads& threads, Size size, Size step, double work, const Job& job) {
  share_out(threads, (size + step - 1) / step, work,
            [&](Size index) { job(index * step, std::min(size, (index + 1) * step)); });
}

}  // namespace onnxseq
