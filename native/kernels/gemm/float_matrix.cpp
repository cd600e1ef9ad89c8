#include "kernels/gemm/float_matrix.h"

#include <cstring>

namespace onnxseq {
namespace {

// Of equal slices, which start on a cache line of each row.
Size slice_depth(Size depth, Size deepest) {
  if (depth <= deepest) return std::max<Size>(depth, 1);
  const Size slices = round_up(depth, deepest) / deepest;
  return round_up(round_up(depth, slices) / slices, 16);
}

bool same_bits(const Buffer<float>& a, const Buffer<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

}  // namespace

FloatMatrix::FloatMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth, Size deepest)
    : Matrix(micro, blocks, block_size, depth), slice_(slice_depth(depth, deepest)) {
  // Training lays its weights out at every step. Whole panels have no gaps to clear.
  const Size panel = 2 * micro.lanes, size = round_up(columns_, panel) * depth;
  values_ = block_size % panel ? Buffer<float>(size) : Buffer<float>::unset(size);
}

FloatMatrix::FloatMatrix(const Microkernels& micro, const SourceRows<float>& source, Size deepest)
    : FloatMatrix(micro, source.blocks, source.block_size, source.depth, deepest) {
  for (Size block = 0; block < source.blocks; ++block) {
    for (Size row = 0; row < block_size_; row += micro.lanes) {
      const float* const rows = source.data + source.index(block, row) * depth_;
      for (Size k = 0; k < depth_; k += slice_) {
        micro.transpose(rows + k, std::min(micro.lanes, block_size_ - row), depth_, depth_of_slice(k),
                        values_.data() + offset(k, block * padded_ + row));
      }
    }
  }
}

FloatMatrix FloatMatrix::of_rows(const Microkernels& micro, const float* source, Size depth, Size columns) {
  FloatMatrix packed(micro, 1, columns, depth, kDeepestSlice);
  constexpr Size kRows = 16;  // at a time, so that the source is read nearly in order
  for (Size k = 0; k < depth; k += kRows) {
    const Size slice = k - k % packed.slice_;
    for (Size column = 0; column < columns; column += micro.lanes) {
      float* const panel = packed.values_.data() + packed.offset(slice, column);
      micro.copy_panel(source + k * columns + column, std::min(micro.lanes, columns - column), columns,
                       std::min(kRows, depth - k), panel + (k - slice) * 2 * micro.lanes);
    }
  }
  return packed;
}

// Vectors share a panel in twos, since the cache serves a few long streams faster than many short ones.
Size FloatMatrix::offset(Size k, Size column) const {
  const Size panel = 2 * micro_->lanes;
  return k * round_up(columns_, panel) + (column - column % panel) * depth_of_slice(k) + column % panel;
}

void FloatMatrix::multiply(Operand& a, const Multiplication& how) const {
  const Finish finish = finish_from_first(how);
  float* const c = how.out.data + how.first;
  Product product{a.count, depth_of_slice(0), how.end - how.first, a.rows,
                  values_.data() + offset(0, how.first), how.start + how.first, how.start_stride,
                  c, how.out.stride, how.backwards};
  product.streamed = how.streamed;
  for (Size k = slice_; k < depth_; k += slice_) {
    micro_->multiply(product);
    thread_local Buffer<const float*> scratch;
    const float** const rows = scratch.reserve(a.count);
    for (Size i = 0; i < a.count; ++i) rows[i] = a.rows[i] + k;
    product.a = rows;
    product.b = values_.data() + offset(k, how.first);
    product.depth = product.b_depth = depth_of_slice(k);
    product.start = c;
    product.start_stride = how.out.stride;
  }
  product.finish = how.finish ? &finish : nullptr;
  micro_->multiply(product);
}

bool FloatMatrix::operator==(const FloatMatrix& other) const {
  return micro_ == other.micro_ && blocks_ == other.blocks_ && block_size_ == other.block_size_ &&
         depth_ == other.depth_ && slice_ == other.slice_ && same_bits(values_, other.values_) &&
         same_bits(bias_, other.bias_);
}

}  // namespace onnxseq
