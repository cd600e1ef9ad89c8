#include "kernels/optimizer/adam.h"

#include <algorithm>
#include <cmath>

namespace onnxseq {
namespace {

constexpr Size kChunk = 1 << 16;

// Memory bounds this loop, so the compiler's baseline vectors are enough.
void update(Size first, Size end, const AdamFactors f, const AdamTensors& t) {
  const float *weight = t.weight, *gradient = t.gradient, *mean = t.mean, *square = t.square;
  float *new_weight = t.new_weight, *new_mean = t.new_mean, *new_square = t.new_square;
  // An output may be its own input, but elements never overlap otherwise.
#pragma omp simd
  for (Size i = first; i < end; ++i) {
    const float g = gradient[i] * f.gradient_scale;
    const float m = f.beta1 * mean[i] + (1 - f.beta1) * g;
    const float v = f.beta2 * square[i] + (1 - f.beta2) * g * g;
    new_mean[i] = m;
    new_square[i] = v;
    new_weight[i] = weight[i] * f.decay - f.step_size * m / (std::sqrt(v) + f.epsilon);
  }
}

}  // namespace

void adam_update(Size size, const AdamFactors& factors, const AdamTensors& tensors, Threads& threads) {
  const auto task = [&](Size chunk) {
    // The moments of a word that has stopped occurring decay into subnormal numbers.
    [[maybe_unused]] const FlushSubnormals flush;
    update(chunk * kChunk, std::min(size, (chunk + 1) * kChunk), factors, tensors);
  };
  if (size <= kChunk) return task(0);
  threads.run((size + kChunk - 1) / kChunk, task);
}

}  // namespace onnxseq
