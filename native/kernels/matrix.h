// Aligned memory, and weights in the layout that Microkernels::multiply reads.
#pragma once

#include <memory>

#include "kernels/microkernels.h"

namespace onnxseq {

constexpr Size round_up(Size size, Size multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Zero-initialised floats that start on a cache line.
class Floats {
 public:
  Floats() = default;
  explicit Floats(Size size);
  float* data() { return data_.get(); }
  const float* data() const { return data_.get(); }
  Size size() const { return size_; }

 private:
  struct Free {
    void operator()(float* data) const;
  };
  std::unique_ptr<float[], Free> data_;
  Size size_ = 0;
};

// At least `size` floats of stale content that belong to the calling thread, until its next call.
// They are kept between runs, since fresh pages cost more than a small batch does.
float* thread_scratch(Size size);

struct Rows {
  float* data;
  Size stride;
  float* operator[](Size row) const { return data + row * stride; }
};

// The right-hand side of a product, with a bias.
class PackedMatrix {
 public:
  PackedMatrix() = default;
  // `source` is [blocks * block_size, depth]. Its rows become columns, and each block of them
  // (a gate) is padded to whole vectors.
  PackedMatrix(const Microkernels& micro, const float* source, Size blocks, Size block_size,
               Size depth);

  // `source` is [depth, columns] as it stands.
  static PackedMatrix of_rows(const Microkernels& micro, const float* source, Size depth,
                              Size columns);

  void add_bias(Size block, const float* values);

  // out[i] = bias + a[i] * this
  void apply(const float* const* a, Size rows, Rows out, bool backwards = false) const;
  // out[i] += a[i] * this
  void accumulate(const float* const* a, Size rows, Rows out, bool backwards = false) const;

 private:
  PackedMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth);

  const Microkernels* micro_ = nullptr;
  Size block_size_ = 0, padded_ = 0, columns_ = 0, depth_ = 0;
  Floats values_, bias_;
};

}  // namespace onnxseq
