// Layer and RMS normalisation of one row, and their gradients.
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

// Returns one over the deviation.
inline float normalise(const Normalisation& norm, const float* x, const float* residual, Size size,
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
  return factor;
}

inline void normalise_backward(const Normalisation& norm, const float* dy, const float* x, const float* residual,
                               Size size, float* dx, float* d_scale, float* d_bias) {
  float* const standard = dx;  // until each entry's gradient takes its place
  const float factor = normalise({norm.centred, norm.epsilon, nullptr, nullptr}, x, residual, size, standard);
  const float* const scale = norm.scale;
  Vec sum{}, along{};
  for_each_vector(size, [&](Size k, Size n) {
    const Vec given = load(dy + k, n), weighed = given * load(standard + k, n), own = load(scale + k, n);
    store(d_scale + k, load(d_scale + k, n) + weighed, n);
    store(d_bias + k, load(d_bias + k, n) + given, n);
    sum += given * own, along += weighed * own;
  });
  const float count = static_cast<float>(size);
  const float shift = norm.centred ? sum_of_lanes(sum) / count : 0, stretch = sum_of_lanes(along) / count;
  for_each_vector(size, [=](Size k, Size n) {
    store(dx + k, (load(dy + k, n) * load(scale + k, n) - shift - load(standard + k, n) * stretch) * factor, n);
  });
}

}  // namespace
}  // namespace onnxseq
