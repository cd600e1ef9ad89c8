// Weights in the layouts that the microkernels read.
#pragma once

#include "kernels/memory.h"

namespace onnxseq {

// Where the vector that starts at `column` begins in Product::b. Vectors share a panel in twos,
// since the cache serves a few long streams faster than many short ones.
constexpr Size panel_start(Size column, Size depth, Size lanes) {
  return column / (2 * lanes) * (2 * lanes) * depth + column % (2 * lanes);
}

struct Rows {
  float* data;
  Size stride;
  float* operator[](Size row) const { return data + row * stride; }
};

// Rows of `depth` weights, in blocks of `block_size` (the gates). Block `first` is put first, and
// the others follow it in a circle.
template <typename T>
struct SourceRows {
  const T* data;
  Size blocks, block_size, depth, first = 0;

  Size index(Size block, Size row) const { return (block + first) % blocks * block_size + row; }
};

// The right-hand side of a product, with a bias. Its columns come in blocks, each padded to whole
// vectors.
class Matrix {
 public:
  virtual ~Matrix() = default;
  void add_bias(Size block, const float* values);
  const float* bias() const { return bias_.data(); }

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
  Size blocks_ = 0, block_size_ = 0, padded_ = 0, columns_ = 0, depth_ = 0;

 private:
  virtual void multiply(const float* const* a, Size rows, const float* start, Size start_stride,
                        Rows out, bool backwards) const = 0;
  Buffer<float> bias_;
};

class PackedMatrix : public Matrix {
 public:
  PackedMatrix() = default;
  // The rows of `source` become columns.
  PackedMatrix(const Microkernels& micro, const SourceRows<float>& source);

  // `source` is [depth, columns] as it stands.
  static PackedMatrix of_rows(const Microkernels& micro, const float* source, Size depth,
                              Size columns);

 protected:
  Buffer<float> values_;

 private:
  PackedMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth);
  void multiply(const float* const* a, Size rows, const float* start, Size start_stride, Rows out,
                bool backwards) const override;
};

// Quantises each row that it is applied to by that row's own largest magnitude.
class Int8Matrix final : public Matrix {
 public:
  static constexpr Size kMaxDepth = 65536;  // No sum can overflow 32 bits.

  // The rows of `source` become columns, and `scales` has an entry for each.
  Int8Matrix(const Microkernels& micro, const SourceRows<int8_t>& source, const float* scales);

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
