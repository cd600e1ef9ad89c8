#include "kernels/optimizer/squares.h"

#include <numeric>
#include <vector>

#include "kernels/memory.h"

namespace onnxseq {

float sum_of_squares(const float* x, Size size, Threads& threads) {
  constexpr Size kRun = 1 << 13, kSums = 32;  // Few terms to a float, and enough sums to hide an addition's latency.
  std::vector<double> parts(round_up(size, kRun) / kRun);
  share_runs(threads, size, kRun, 8 * static_cast<double>(size), [&](Size first, Size end) {
    float sums[kSums] = {};
    Size i = first;
    for (; i + kSums <= end; i += kSums) {
#pragma GCC unroll 32
      for (Size j = 0; j < kSums; ++j) sums[j] += x[i + j] * x[i + j];
    }
    const double rest = std::inner_product(x + i, x + end, x + i, 0.0);
    parts[first / kRun] = std::accumulate(sums, sums + kSums, rest);
  });
  return static_cast<float>(std::accumulate(parts.begin(), parts.end(), 0.0));
}

}  // namespace onnxseq
