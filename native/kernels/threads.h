#pragma once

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

}  // namespace onnxseq
