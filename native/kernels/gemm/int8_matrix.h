#pragma once

#include "kernels/gemm/matrix.h"

namespace onnxseq {

// Rounds each row that it is applied to by that row's own largest magnitude.
class Int8Matrix final : public Matrix {
 public:
  static constexpr Size kMaxDepth = 65536;  // No sum can overflow 32 bits.

  // The rows of `source` become columns, and `scales` has an entry for each.
  Int8Matrix(const Microkernels& micro, const SourceRows<int8_t>& source, const float* scales);

  // For rows that are rotated first. `panels` is laid out like Int8Product::b, with the depth
  // rounded up to whole blocks. It is read where it is, so it has to outlive this.
  Int8Matrix(const Microkernels& micro, const int8_t* panels, const float* scales, Size depth,
             Size columns, const float* signs, Size block);

  void multiply(Operand& a, const Multiplication& how) const override;

 private:
  void survey_weights();
  void round(Operand& a) const;

  Size padded_depth_;
  Buffer<int8_t> own_panels_;
  const int8_t* panels_;
  Buffer<float> scales_, signs_;
  Size block_ = 0;  // of the rotation, if there is one
  Buffer<int32_t> offsets_;
  Headroom headroom_ = Headroom::kNone;
};

}  // namespace onnxseq
