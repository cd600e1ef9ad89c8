// A recurrent matrix that one sequence can apply with half the memory traffic.
//
// A lone sequence uses each weight once per step, so it runs at the speed of the cache. But cut
// the state into slabs. A slab's gates need the `lower` slabs of the state, its `own`, and the
// `upper` ones. While a step's slabs are finished in rising order, the lower ones of the next state
// are already known, so one pass over those weights serves two steps. The next step is finished in
// falling order, and does the same with the upper ones.
//
// A whole product sums the same two parts apart, so both ways give the same bits.
#pragma once

#include "kernels/gemm/float_matrix.h"

namespace onnxseq {

class StateMatrix final : public FloatMatrix {
 public:
  // Small matrices gain nothing, and each gate has to start a panel.
  static bool suits(Size hidden, Size lanes) {
    return hidden >= 96 && round_up(hidden, lanes) % (2 * lanes) == 0;
  }

  struct Slab {
    Size first, end;  // units of the state
  };

  StateMatrix(const Microkernels& micro, const SourceRows<float>& source)
      : FloatMatrix(micro, source, source.depth) {}

  // Takes all of the columns, and no finish.
  void multiply(Operand& a, const Multiplication& how) const override;

  Size slabs() const { return (block_size_ + slab_size() - 1) / slab_size(); }
  Slab slab(Size index) const;

  // Each takes one or two states, and touches only the slab's columns of their gates. For the same
  // bits as `accumulate`, a step takes `add_lower`, `add_own`, and last `join`.
  void add_lower(Slab slab, const float* const* states, Size count, Rows gates) const;
  void add_own(Slab slab, const float* state, float* gates) const;
  void set_upper(Slab slab, const float* const* states, Size count, Rows upper) const;
  void join(Slab slab, const float* upper, float* gates) const;

 private:
  Size slab_size() const { return kSlabVectors * micro_->lanes; }
  void part(Slab slab, Slab depth, const float* const* states, Size count, const float* start,
            Size start_stride, Rows out) const;

  Buffer<float> zeros_{columns_};
};

}  // namespace onnxseq
