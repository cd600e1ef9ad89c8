// Weights in the layouts that the microkernels read.
#pragma once

#include "kernels/memory.h"

namespace onnxseq {

struct Rows {
  float* data;
  Size stride;
  float* operator[](Size row) const { return data + row * stride; }
};

// The right-hand side of a product, with a bias. Its columns come in blocks (the gates), each
// padded to whole vectors.
class Matrix {
 public:
  virtual ~Matrix() = default;
  void add_bias(Size block, const float* values);

  // out[i] = bias + a[i] * this
  void apply(const float* const* a, Size rows, Rows out, bool backwards = false) const {
    multiply(a, rows, bias_.data(), 0, out, backwards);
  }
  // out[i] += a[i] * this
  void accumulate(const float* const* a, Size rows, Rows out, bool backwards = false) const {
    multiply(a, rows, out.data, out.stride, out, backwards);
  }

 protected:
  Matrix() = default;
  Matrix(const Microkernels& micro, Size blocks, Size block_size, Size depth);
  Matrix(Matrix&&) = default;
  Matrix& operator=(Matrix&&) = default;

  const Microkernels* micro_ = nullptr;
  Size block_size_ = 0, padded_ = 0, columns_ = 0, depth_ = 0;

 private:
  virtual void multiply(const float* const* a, Size rows, const float* start, Size start_stride,
                        Rows out, bool backwards) const = 0;
  Buffer<float> bias_;
};

class PackedMatrix final : public Matrix {
 public:
  PackedMatrix() = default;
  // `source` is [blocks * block_size, depth], and its rows become columns.
  PackedMatrix(const Microkernels& micro, const float* source, Size blocks, Size block_size,
               Size depth);

  // `source` is [depth, columns] as it stands.
  static PackedMatrix of_rows(const Microkernels& micro, const float* source, Size depth,
                              Size columns);

 private:
  PackedMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth);
  void multiply(const float* const* a, Size rows, const float* start, Size start_stride, Rows out,
                bool backwards) const override;

  Buffer<float> values_;
};

// Quantises each row that it is applied to by that row's own largest magnitude.
class Int8Matrix final : public Matrix {
 public:
  static constexpr Size kMaxDepth = 65536;  // No sum can overflow 32 bits.

  // `source` is as for PackedMatrix, and `scales` has an entry for each of its rows.
  Int8Matrix(const Microkernels& micro, const int8_t* source, const float* scales, Size blocks,
             Size block_size, Size depth);

 private:
  void multiply(const float* const* a, Size rows, const float* start, Size start_stride, Rows out,
                bool backwards) const override;

  Size padded_depth_;
  Buffer<int8_t> values_;
  Buffer<int32_t> offsets_;
  Buffer<float> scales_;
  bool headroom_ = true;
};

}  // namespace onnxseq
