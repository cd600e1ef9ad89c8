#include "kernels/rnn/forward.h"

#include <algorithm>

#include "kernels/rnn/schedule.h"

namespace onnxseq {
namespace {

// Inputs are multiplied this many steps ahead: enough to reuse W, few enough that the gates are
// still cached when their round comes. Scratch memory therefore does not grow with the batch.
constexpr Size kBlockSteps = 96;
static_assert(kBlockSteps >= Schedule::kMaxLanes);

// One direction over one group of sequences, on one thread.
class Forward {
 public:
  Forward(const RnnCall& call, const PackedDirection& packed, const RnnResults& results,
          Size direction, const Group& group)
      : micro_(call.micro),
        options_(call.options),
        weights_(call.weights),
        batch_(call.batch),
        packed_(packed),
        results_(results),
        direction_(direction),
        width_{weights_.hidden, round_up(weights_.hidden, micro_.lanes)},
        schedule_(group, micro_.tile_rows, options_.is_reverse(direction)) {
    const Size lead = options_.cell == Cell::kGru ? width_.padded : 0;
    // The extra cache line keeps rows of a power-of-two size out of each other's cache sets.
    const Size gate_stride = lead + options_.gates() * width_.padded + 16;
    const Size stride = std::max(width_.padded, round_up(weights_.output, micro_.lanes));
    const Size per_lanes = schedule_.lanes() * stride;
    float* scratch = thread_scratch(3 * per_lanes + stride + (2 + kBlockSteps) * gate_stride);
    cells_ = {scratch, stride};
    operands_ = {scratch + per_lanes, stride};
    products_ = {scratch + 2 * per_lanes, stride};
    zeros_ = scratch + 3 * per_lanes;
    upper_ = {zeros_ + stride, gate_stride};
    gates_ = {upper_[2] + lead, gate_stride};
    recurrent_shift_ = options_.reset_after ? -lead : 0;
    std::fill_n(zeros_, stride, 0.f);
    for (Size i = 0; i < schedule_.lanes(); ++i) operand_rows_[i] = operands_[i];
  }

  void run() {
    Step steps[kBlockSteps];
    Size round_sizes[kBlockSteps];
    const float* inputs[kBlockSteps];
    for (;;) {
      Size count = 0, rounds = 0;
      while (count + schedule_.lanes() <= kBlockSteps) {
        const Size size = schedule_.next_round(steps + count);
        if (size == 0) break;
        count += round_sizes[rounds++] = size;
      }
      if (count == 0) return;
      for (Size i = 0; i < count; ++i) inputs[i] = batch_.x + steps[i].row * weights_.input;
      packed_.input->apply(inputs, count, gates_);
      for (Size i = 0; recurrent_shift_ && i < count; ++i) {
        std::copy_n(packed_.recurrent->bias(), width_.padded, term(gates_[i]));
      }
      for (Size round = 0, done = 0; round < rounds; done += round_sizes[round++]) {
        const Rows gates{gates_[done], gates_.stride};
        const bool alone = round_sizes[round] == 1 && rounds - round == count - done;
        if (alone && can_sweep(steps + done, count - done)) {
          sweep(steps + done, count - done, gates);
          break;
        }
        run_round(steps + done, round_sizes[round], gates);
      }
    }
  }

 private:
  float* output(Size row) const {
    return results_.y + (row * options_.directions() + direction_) * weights_.output;
  }

  Size state_index(const Step& step) const { return direction_ * batch_.size + step.sequence; }

  const float* previous(const Step& step) const {
    if (!step.first) return output(step.row + (options_.is_reverse(direction_) ? 1 : -1));
    return batch_.initial_h ? batch_.initial_h + state_index(step) * weights_.output : zeros_;
  }

  // A GRU's candidate's recurrent term.
  float* term(float* gates) const { return gates - width_.padded; }

  void run_round(const Step* steps, Size count, Rows gates) {
    const float* states[Schedule::kMaxLanes];
    Size with_state = 0;  // The others start from zeros, come last, and need no product.
    for (Size i = 0; i < count; ++i) {
      states[i] = previous(steps[i]);
      with_state += states[i] != zeros_;
      if (options_.cell == Cell::kLstm) prepare_cell(steps[i]);
    }
    backwards_ = !backwards_;
    packed_.recurrent->accumulate(states, with_state, {gates.data + recurrent_shift_, gates.stride},
                                  backwards_);
    if (packed_.candidate) {
      for (Size i = 0; i < count; ++i) {
        micro_.gru_gates(width_, gates[i], width_.padded, states[i], operands_[i]);
      }
      packed_.candidate->apply(operand_rows_, count, {term(gates.data), gates.stride}, backwards_);
    }
    for (Size i = 0; i < count; ++i) {
      float* h = weights_.p ? operands_[i] : output(steps[i].row);
      activate(steps[i], {0, width_.hidden}, width_.padded, gates[i], states[i], h);
    }
    if (weights_.p) packed_.projection.apply(operand_rows_, count, products_);
    for (Size i = 0; i < count; ++i) {
      if (weights_.p) std::copy_n(products_[i], weights_.output, output(steps[i].row));
      if (results_.saved) save(steps[i], gates[i], states[i]);
      if (steps[i].last) keep_final_state(steps[i]);
    }
  }

  // Whether these steps, one to a round, carry on one sequence.
  bool can_sweep(const Step* steps, Size count) const {
    return packed_.in_halves && !results_.saved && count > 1 && !steps[0].first &&
           steps[0].sequence == steps[count - 1].sequence;
  }

  // See state_matrix.h.
  void sweep(const Step* steps, Size count, Rows gates) {
    const StateMatrix& matrix = *packed_.in_halves;
    const Size slabs = matrix.slabs();
    const float* given = previous(steps[0]);
    for (Size i = 0; i < slabs; ++i) matrix.set_upper(matrix.slab(i), &given, 1, {upper_[1], 0});
    for (Size t = 0; t < count; ++t) {
      const bool rising = t % 2 == 0;
      const Size served = t + 1 < count ? 2 : 1;
      float* const h = output(steps[t].row);
      const float* const states[] = {previous(steps[t]), h};
      const Rows sums{gates[t] + recurrent_shift_, gates.stride};
      for (Size i = 0; i < slabs; ++i) {
        const StateMatrix::Slab slab = matrix.slab(rising ? i : slabs - 1 - i);
        if (rising) {
          matrix.add_lower(slab, states, served, sums);
          matrix.add_own(slab, states[0], sums[0]);
        } else {
          matrix.set_upper(slab, states, served, upper_);
        }
        matrix.join(slab, upper_[rising], sums[0]);
        const Size padded = round_up(slab.end - slab.first, micro_.lanes);
        activate(steps[t], slab, padded, gates[t], states[0], h);
        if (rising && served == 2) matrix.add_own(slab, h, sums[1]);
      }
    }
    if (steps[count - 1].last) keep_final_state(steps[count - 1]);
  }

  void prepare_cell(const Step& step) {
    const Size hidden = width_.hidden;
    float* cell = cells_[step.lane];
    if (step.first) {
      std::fill_n(cell, width_.padded, 0.f);
      if (batch_.initial_c) std::copy_n(batch_.initial_c + state_index(step) * hidden, hidden, cell);
    }
    if (results_.saved) std::copy_n(cell, hidden, saved(step) + 4 * hidden);
  }

  // From the summed gates of some units to their new state.
  void activate(const Step& step, StateMatrix::Slab units, Size padded, float* gates,
                const float* state, float* h) {
    const Width width{units.end - units.first, padded};
    const Size stride = width_.padded, first = units.first;
    gates += first;
    if (options_.cell == Cell::kLstm) {
      micro_.lstm_cell(width, gates, stride, cells_[step.lane] + first, h + first);
    } else if (options_.cell == Cell::kRnn) {
      micro_.rnn_cell(width, gates, options_.relu, h + first);
    } else {
      if (options_.reset_after) micro_.gru_gates(width, gates, stride, nullptr, nullptr);
      micro_.gru_cell(width, gates, stride, term(gates), options_.reset_after, state + first, h + first);
    }
  }

  void keep_final_state(const Step& step) {
    const Size index = state_index(step), size = weights_.output, hidden = width_.hidden;
    if (results_.final_h) std::copy_n(output(step.row), size, results_.final_h + index * size);
    if (results_.final_c) std::copy_n(cells_[step.lane], hidden, results_.final_c + index * hidden);
  }

  float* saved(const Step& step) const {
    const Size index = direction_ * batch_.total + step.row;
    return results_.saved + index * options_.saved_blocks() * width_.hidden;
  }

  void save(const Step& step, float* gates, const float* state) {
    const Size hidden = width_.hidden, index = direction_ * batch_.total + step.row;
    std::copy_n(state, weights_.output, results_.previous + index * weights_.output);
    if (options_.cell == Cell::kGru) std::copy_n(term(gates), hidden, saved(step) + 3 * hidden);
    if (options_.cell == Cell::kRnn) gates = output(step.row);
    for (Size gate = 0; gate < options_.gates(); ++gate) {
      std::copy_n(gates + gate * width_.padded, hidden, saved(step) + gate * hidden);
    }
  }

  const Microkernels& micro_;
  const RnnOptions& options_;
  const RnnWeights& weights_;
  const RnnBatch& batch_;
  const PackedDirection& packed_;
  const RnnResults& results_;
  const Size direction_;
  const Width width_;
  Schedule schedule_;
  bool backwards_ = false;

  Rows gates_;
  Size recurrent_shift_;      // from a step's gates to where the recurrent product goes
  Rows upper_;                // of two steps in a sweep
  Rows cells_;                // by lane
  Rows operands_, products_;  // of a round's second product: a projection, or a GRU's candidate
  const float* operand_rows_[Schedule::kMaxLanes];
  float* zeros_;
};

}  // namespace

void rnn_forward(const RnnCall& call, const std::vector<PackedDirection>& packed,
                 const RnnResults& results, Threads& threads) {
  const RnnBatch& batch = call.batch;
  const RnnWeights& weights = call.weights;
  const Size directions = call.options.directions();
  pass_state_through(batch.initial_h, results.final_h, directions * batch.size * weights.output);
  pass_state_through(batch.initial_c, results.final_c, directions * batch.size * weights.hidden);

  const Size per_step = call.options.gates() * weights.hidden * (weights.input + weights.output);
  for_each_group(threads, directions, batch.lengths, batch.size, double(batch.total) * double(per_step),
                 [&](Size direction, const Group& group) {
                   Forward(call, packed[direction], results, direction, group).run();
                 });
}

}  // namespace onnxseq
