#include "kernels/gemm/matrix.h"

namespace onnxseq {

Matrix::Matrix(const Microkernels& micro, Size blocks, Size block_size, Size depth)
    : micro_(&micro),
      blocks_(blocks),
      block_size_(block_size),
      padded_(round_up(block_size, micro.lanes)),
      columns_(blocks * padded_),
      depth_(depth),
      bias_(columns_) {}

void Matrix::add_bias(Size block, const float* values) {
  for (Size j = 0; j < block_size_; ++j) bias_.data()[block * padded_ + j] += values[j];
}

Finish Matrix::finish_from_first(const Multiplication& how) {
  if (!how.finish) return {};
  Finish finish = *how.finish;
  if (finish.factor) finish.factor += how.first;
  if (finish.residual) finish.residual += how.first;
  finish.to += how.first;
  finish.columns -= how.first;
  return finish;
}

}  // namespace onnxseq
