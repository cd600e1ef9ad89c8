#include "kernels/dropout/dropout.h"

#include <cmath>

#include "kernels/dropout/draws.h"

namespace onnxseq {

Draws draws_for(int64_t seed, float ratio) {
  const auto least = static_cast<uint64_t>(std::ceil(ratio * 0x1p24f));
  return {scrambled(static_cast<uint64_t>(seed)), least, ratio < 1 ? 1 / (1 - ratio) : 0};
}

void drop(const Draws& draws, const float* x, Size size, float* y, Threads& threads) {
  share_runs(threads, size, 1 << 14, 32 * static_cast<double>(size), [=](Size first, Size end) {
    const Draws own = draws;  // A store to y cannot change this one.
    for (Size i = first; i < end; ++i) y[i] = dropped(own, i, x[i]);
  });
}

}  // namespace onnxseq
