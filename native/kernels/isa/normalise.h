// Layer and RMS normalisation of one row.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

// Four sums at a time hide the latency of adding. `term` gives zeros in the lanes not available.
template <typename Term>
ONNXSEQ_INLINE inline float mean_of(Size size, Term term) {
  Vec sums[4] = {};
  Size k = 0;
  for (; k + 4 * kLanes <= size; k += 4 * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) sums[j] += term(k + j * kLanes, kLanes);
  }
  for_each_vector(size - k, [&](Size first, Size available) { sums[0] += term(k + first, available); });
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(size);
}

inline void normalise(const Normalisation& norm, const float* x, const float* residual, Size size,
                      float* y) {
  if (residual) {
    for_each_vector(size, [=](Size k, Size n) { store(y + k, load(x + k, n) + load(residual + k, n), n); });
    x = y;
  }
  const float mean = norm.centred ? mean_of(size, [=](Size k, Size n) { return load(x + k, n); }) : 0;
  // A pass of its own, since the mean square less the squared mean cancels when the mean is large.
  float means[kLanes];
  store(means, splat(mean));
  const float variance = mean_of(size, [&](Size k, Size n) {
    const Vec deviation = load(x + k, n) - load(means, n);
    return deviation * deviation;
  });
  const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
  const float *const scale = norm.scale, *const bias = norm.bias;
  for_each_vector(size, [=](Size k, Size n) {
    Vec result = (load(x + k, n) - mean) * factor;
    if (scale) result *= load(scale + k, n);
    if (bias) result += load(bias + k, n);
    store(y + k, result, n);
  });
}

}  // namespace
}  // namespace onnxseq
