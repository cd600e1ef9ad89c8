#include "kernels/matrix.h"

#include <algorithm>
#include <new>

namespace onnxseq {

constexpr std::align_val_t kCacheLine{64};

Floats::Floats(Size size) : data_(new (kCacheLine) float[size]()), size_(size) {}

void Floats::Free::operator()(float* data) const { ::operator delete[](data, kCacheLine); }

float* thread_scratch(Size size) {
  thread_local Floats scratch;
  if (scratch.size() < size) scratch = Floats(size);
  return scratch.data();
}

PackedMatrix::PackedMatrix(const Microkernels& micro, Size blocks, Size block_size, Size depth)
    : micro_(&micro),
      block_size_(block_size),
      padded_(round_up(block_size, micro.lanes)),
      columns_(blocks * padded_),
      depth_(depth),
      values_(columns_ * depth),
      bias_(columns_) {}

PackedMatrix::PackedMatrix(const Microkernels& micro, const float* source, Size blocks,
                           Size block_size, Size depth)
    : PackedMatrix(micro, blocks, block_size, depth) {
  const Size lanes = micro.lanes;
  for (Size block = 0; block < blocks; ++block) {
    for (Size index = 0; index < block_size; index += lanes) {
      micro.transpose(source + (block * block_size + index) * depth,
                      std::min(lanes, block_size - index), depth,
                      values_.data() + (block * padded_ + index) * depth);
    }
  }
}

PackedMatrix PackedMatrix::of_rows(const Microkernels& micro, const float* source, Size depth,
                                   Size columns) {
  PackedMatrix packed(micro, 1, columns, depth);
  for (Size column = 0; column < columns; column += micro.lanes) {
    micro.copy_panel(source + column, std::min(micro.lanes, columns - column), columns, depth,
                     packed.values_.data() + column * depth);
  }
  return packed;
}

void PackedMatrix::add_bias(Size block, const float* values) {
  for (Size j = 0; j < block_size_; ++j) bias_.data()[block * padded_ + j] += values[j];
}

void PackedMatrix::apply(const float* const* a, Size rows, Rows out, bool backwards) const {
  micro_->multiply(
      {rows, depth_, columns_, a, values_.data(), bias_.data(), 0, out.data, out.stride, backwards});
}

void PackedMatrix::accumulate(const float* const* a, Size rows, Rows out, bool backwards) const {
  micro_->multiply({rows, depth_, columns_, a, values_.data(), out.data, out.stride, out.data,
                    out.stride, backwards});
}

}  // namespace onnxseq
