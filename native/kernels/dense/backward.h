// The gradients of products with weights, of activations and of norms.
#pragma once

#include "kernels/threads.h"

namespace onnxseq {

// to[i][j] = the sum over the rows of a[row][i] * b[row][j]
void multiply_columns(const Microkernels& micro, const float* a, Size a_width, const float* b, Size b_width,
                      Size rows, float* to, Threads& threads);

void sum_columns(const float* x, Size rows, Size width, float* sums);

// Adds row i of `x` to row indices[i] of `sums`, which start at zero. A negative index counts from the end.
void sum_by_index(const float* x, const int64_t* indices, Size count, Size width, float* sums, Size rows);

struct NormBackward {
  Normalisation norm;  // with a scale
  Size rows, width;
  const float *dy, *x, *residual;  // The last may be null.
  float *dx, *d_scale, *d_bias;
};

void normalise_backward(const Microkernels& micro, const NormBackward& call, Threads& threads);

}  // namespace onnxseq
