#include "kernels/gemm/matrix.h"

#include <algorithm>
#include <numeric>

namespace onnxseq {
namespace {

// See Int8Product::headroom.
bool has_headroom(const int8_t* weights, Size depth) {
  for (Size eight = 0; eight < depth; eight += 8) {
    int up[2] = {}, down[2] = {};
    for (Size k = eight; k < std::min(eight + 8, depth); ++k) {
      (weights[k] > 0 ? up : down)[k / 2 % 2] += std::abs(weights[k]);
    }
    if (std::max({up[0], up[1], down[0], down[1]}) > 128) return false;
  }
  return true;
}

}  // namespace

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

PackedMatrix::PackedMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth)
    : Matrix(micro, blocks, block_size, depth), values_(round_up(columns_, 2 * micro.lanes) * depth) {}

PackedMatrix::PackedMatrix(const Microkernels& micro, const SourceRows<float>& source)
    : PackedMatrix(micro, source.blocks, source.block_size, source.depth) {
  for (Size block = 0; block < source.blocks; ++block) {
    for (Size row = 0; row < block_size_; row += micro.lanes) {
      micro.transpose(source.data + source.index(block, row) * depth_,
                      std::min(micro.lanes, block_size_ - row), depth_,
                      values_.data() + panel_start(block * padded_ + row, depth_, micro.lanes));
    }
  }
}

PackedMatrix PackedMatrix::of_rows(const Microkernels& micro, const float* source, Size depth,
                                   Size columns) {
  PackedMatrix packed(micro, 1, columns, depth);
  for (Size column = 0; column < columns; column += micro.lanes) {
    micro.copy_panel(source + column, std::min(micro.lanes, columns - column), columns, depth,
                     packed.values_.data() + panel_start(column, depth, micro.lanes));
  }
  return packed;
}

void PackedMatrix::multiply(const float* const* a, Size rows, const float* start, Size start_stride,
                            Rows out, bool backwards) const {
  micro_->multiply({rows, depth_, columns_, a, values_.data(), start, start_stride, out.data,
                    out.stride, backwards});
}

Int8Matrix::Int8Matrix(const Microkernels& micro, const SourceRows<int8_t>& source,
                       const float* scales)
    : Matrix(micro, source.blocks, source.block_size, source.depth),
      padded_depth_(round_up(depth_, std::max<Size>(8, micro.lanes))),
      values_(columns_ * padded_depth_),
      offsets_(columns_),
      scales_(columns_) {
  const Size lanes = micro.lanes, depth = depth_;
  for (Size block = 0; block < source.blocks; ++block) {
    for (Size row = 0; row < block_size_; ++row) {
      const Size column = block * padded_ + row, lane = row % lanes;
      const int8_t* weights = source.data + source.index(block, row) * depth;
      int8_t* panel = values_.data() + (column - lane) * padded_depth_;
      for (Size k = 0; k < depth; ++k) panel[(k / 4 * lanes + lane) * 4 + k % 4] = weights[k];
      offsets_.data()[column] = -128 * std::accumulate(weights, weights + depth, 0);
      scales_.data()[column] = scales[source.index(block, row)];
      headroom_ = headroom_ && has_headroom(weights, depth);
    }
  }
}

void Int8Matrix::multiply(const float* const* a, Size rows, const float* start, Size start_stride,
                          Rows out, bool backwards) const {
  thread_local Buffer<uint8_t> byte_scratch;
  thread_local Buffer<float> scale_scratch;
  uint8_t* bytes = byte_scratch.reserve(rows * padded_depth_);
  float* row_scales = scale_scratch.reserve(rows);
  for (Size i = 0; i < rows; ++i) {
    row_scales[i] = micro_->quantise(a[i], depth_, bytes + i * padded_depth_);
  }
  micro_->multiply_int8({rows, padded_depth_, columns_, bytes, row_scales, values_.data(),
                         offsets_.data(), scales_.data(), headroom_, start, start_stride, out.data,
                         out.stride, backwards});
}

}  // namespace onnxseq
