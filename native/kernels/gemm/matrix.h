// The right-hand side of a product, in a layout that the microkernels read.
#pragma once

#include "kernels/memory.h"

namespace onnxseq {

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

// The left-hand side. The first int8 matrix to meet it rounds it, for the others too, into memory
// that the thread's next operand takes over.
struct Operand {
  const float* const* rows;
  Size count;
  const uint8_t* bytes = nullptr;
  const float* scales = nullptr;
};

// out[i] = start[i] + a[i] * matrix. Every pointer is to column 0.
struct Multiplication {
  static constexpr Size kColumnStep = 64;

  const float* start;
  Size start_stride;
  Rows out;
  Size first, end;  // The columns to compute: from a multiple of kColumnStep, in whole vectors.
  bool backwards = false, streamed = false;  // as in Product
  const Finish* finish = nullptr;
};

// Its columns come in blocks, each padded to whole vectors, and have a bias.
class Matrix {
 public:
  virtual ~Matrix() = default;
  void add_bias(Size block, const float* values);
  const float* bias() const { return bias_.data(); }
  Size depth() const { return depth_; }
  Size block_size() const { return block_size_; }
  Size padded_columns() const { return columns_; }

  virtual void multiply(Operand& a, const Multiplication& how) const = 0;

  // out[i] = bias + a[i] * this
  void apply(const float* const* a, Size rows, Rows out, bool backwards = false) const {
    Operand operand{a, rows};
    multiply(operand, {bias_.data(), 0, out, 0, columns_, backwards});
  }
  // out[i] += a[i] * this
  void accumulate(const float* const* a, Size rows, Rows out, bool backwards = false) const {
    Operand operand{a, rows};
    multiply(operand, {out.data, out.stride, out, 0, columns_, backwards});
  }

 protected:
  Matrix() = default;
  Matrix(const Microkernels& micro, Size blocks, Size block_size, Size depth);
  Matrix(Matrix&&) = default;
  Matrix& operator=(Matrix&&) = default;

  // `how.finish`, for a product that starts at column `how.first`.
  static Finish finish_from_first(const Multiplication& how);

  const Microkernels* micro_ = nullptr;
  Size blocks_ = 0, block_size_ = 0, padded_ = 0, columns_ = 0, depth_ = 0;
  Buffer<float> bias_;
};

}  // namespace onnxseq
