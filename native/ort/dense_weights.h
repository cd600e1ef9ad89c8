// Checks the weights of one product, and packs them.
#pragma once

#include "kernels/gemm/matrix.h"
#include "ort/boundary.h"

namespace onnxseq {

struct ProductTensors {
  Tensor weights, bias;
  Tensor scale, signs;  // of int8 weights
};

struct WeightFormat {
  const char* layer;  // for errors
  bool int8, transposed;
  int64_t block;
};

// `tied` shares the result with other nodes that have the same weights, for as long as one lives.
std::shared_ptr<const Matrix> read_matrix(const Microkernels& micro, const WeightFormat& format,
                                          const ProductTensors& tensors, bool tied);

}  // namespace onnxseq
