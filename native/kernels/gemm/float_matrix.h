#pragma once

#include <algorithm>

#include "kernels/gemm/matrix.h"

namespace onnxseq {

// A deep matrix is held as slices of its depth, one after the other, each laid out like Product::b.
// One slice's part of the rows stays in the second cache, and one panel of it in the first.
class FloatMatrix : public Matrix {
 public:
  static constexpr Size kDeepestSlice = 512;

  FloatMatrix() = default;
  // The rows of `source` become columns.
  FloatMatrix(const Microkernels& micro, const SourceRows<float>& source, Size deepest = kDeepestSlice);

  // `source` is [depth, columns] as it stands.
  static FloatMatrix of_rows(const Microkernels& micro, const float* source, Size depth, Size columns);

  void multiply(Operand& a, const Multiplication& how) const override;
  bool operator==(const FloatMatrix& other) const;

 protected:
  Buffer<float> values_;

 private:
  FloatMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth, Size deepest);
  Size depth_of_slice(Size k) const { return std::min(slice_, depth_ - k); }
  // Where the vector at `column` begins, in the slice that starts at depth `k`.
  Size offset(Size k, Size column) const;

  Size slice_ = 1;
};

}  // namespace onnxseq
