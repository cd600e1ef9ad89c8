#pragma once

#include "kernels/threads.h"

namespace onnxseq {

// The six factors of onnxseq/ops/optimizer.py, in their order.
struct AdamFactors {
  float gradient_scale, beta1, beta2, step_size, epsilon, decay;
};

struct AdamTensors {
  const float *weight, *gradient, *mean, *square;
  float *new_weight, *new_mean, *new_square;
};

void adam_update(Size size, const AdamFactors& factors, const AdamTensors& tensors, Threads& threads);

}  // namespace onnxseq
