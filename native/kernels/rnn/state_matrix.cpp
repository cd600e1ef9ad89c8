#include "kernels/rnn/state_matrix.h"

#include <algorithm>

namespace onnxseq {

StateMatrix::Slab StateMatrix::slab(Size index) const {
  return {index * slab_size(), std::min((index + 1) * slab_size(), block_size_)};
}

void StateMatrix::add_lower(Slab slab, const float* const* states, Size count, Rows gates) const {
  part(slab, {0, slab.first}, states, count, gates.data, gates.stride, gates);
}

void StateMatrix::add_own(Slab slab, const float* state, float* gates) const {
  part(slab, slab, &state, 1, gates, 0, {gates, 0});
}

void StateMatrix::set_upper(Slab slab, const float* const* states, Size count, Rows upper) const {
  part(slab, {slab.end, depth_}, states, count, zeros_.data(), 0, upper);
}

void StateMatrix::join(Slab slab, const float* upper, float* gates) const {
  if (slab.end == depth_) return;
  for (Size block = 0; block < columns_; block += padded_) {
#pragma omp simd
    for (Size j = block + slab.first; j < block + slab.end; ++j) gates[j] += upper[j];
  }
}

void StateMatrix::part(Slab slab, Slab depth, const float* const* states, Size count,
                       const float* start, Size start_stride, Rows out) const {
  if (depth.first == depth.end) return;
  const float* a[2] = {states[0] + depth.first, states[count - 1] + depth.first};
  const float* b = values_.data() + slab.first * depth_ + depth.first * 2 * micro_->lanes;
  micro_->multiply({count, depth.end - depth.first, std::min(slab_size(), padded_ - slab.first), a, b,
                    start + slab.first, start_stride, out.data + slab.first, out.stride, false,
                    depth_, blocks_, padded_});
}

void StateMatrix::multiply(Operand& a, const Multiplication& how) const {
  micro_->multiply_halves({a.count, depth_, padded_, a.rows, values_.data(), how.start, how.start_stride,
                           how.out.data, how.out.stride, how.backwards, depth_, blocks_, padded_});
}

}  // namespace onnxseq
