// Products with weights, and what follows them, on chunks of rows that stay in cache throughout.
#pragma once

#include <optional>

#include "kernels/gemm/matrix.h"
#include "kernels/threads.h"

namespace onnxseq {

struct DenseCall {
  static constexpr Size kMaxOutputs = 3;

  Size rows;
  const float* x;
  // With `up`, the outputs are products of activation(x * up), or of activation(x * gate) * (x * up).
  // Without, they are activation(x * matrix).
  const Matrix *up, *gate;
  Activation activation;
  Size outputs;
  const Matrix* matrices[kMaxOutputs];
  float* y[kMaxOutputs];
  const float* residual;  // for a single output, like `norm`
  std::optional<Normalisation> norm;
};

void run_dense(const Microkernels& micro, const DenseCall& call, Threads& threads);

// Of `x + residual`, where that may be null.
void normalise_rows(const Microkernels& micro, const Normalisation& norm, const float* x,
                    const float* residual, Size rows, Size width, float* y, Threads& threads);

}  // namespace onnxseq
