#include "kernels/rnn.h"

#include <algorithm>

#include "kernels/schedule.h"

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
    // The extra cache line keeps rows of a power-of-two size out of each other's cache sets.
    const Size gate_stride = options_.gates() * width_.padded + 16;
    const Size stride = std::max(width_.padded, round_up(weights_.output, micro_.lanes));
    const Size per_lanes = schedule_.lanes() * stride;
    float* scratch = thread_scratch(3 * per_lanes + stride + kBlockSteps * gate_stride);
    cells_ = {scratch, stride};
    operands_ = {scratch + per_lanes, stride};
    products_ = {scratch + 2 * per_lanes, stride};
    zeros_ = scratch + 3 * per_lanes;
    gates_ = {zeros_ + stride, gate_stride};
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
      for (Size round = 0, done = 0; round < rounds; done += round_sizes[round++]) {
        run_round(steps + done, round_sizes[round], {gates_[done], gates_.stride});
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

  void run_round(const Step* steps, Size count, Rows gates) {
    const float* states[Schedule::kMaxLanes];
    Size with_state = 0;  // The others start from zeros, come last, and need no product.
    for (Size i = 0; i < count; ++i) {
      states[i] = previous(steps[i]);
      with_state += states[i] != zeros_;
    }
    backwards_ = !backwards_;
    packed_.recurrent->accumulate(states, with_state, gates, backwards_);

    if (options_.cell == Cell::kLstm) {
      finish_lstm(steps, count, gates);
    } else if (options_.cell == Cell::kGru) {
      finish_gru(steps, count, gates, states);
    } else {
      for (Size i = 0; i < count; ++i) {
        micro_.rnn_cell(width_, gates[i], options_.relu, output(steps[i].row));
      }
    }
    for (Size i = 0; results_.saved && i < count; ++i) save(steps[i], gates[i], states[i], products_[i]);
    for (Size i = 0; results_.final_h && i < count; ++i) {
      if (!steps[i].last) continue;
      std::copy_n(output(steps[i].row), weights_.output,
                  results_.final_h + state_index(steps[i]) * weights_.output);
    }
  }

  float* saved(const Step& step) const {
    const Size index = direction_ * batch_.total + step.row;
    return results_.saved + index * options_.saved_blocks() * width_.hidden;
  }

  void save(const Step& step, const float* gates, const float* state, const float* product) {
    const Size hidden = width_.hidden, index = direction_ * batch_.total + step.row;
    std::copy_n(state, weights_.output, results_.previous + index * weights_.output);
    if (options_.cell == Cell::kRnn) gates = output(step.row);
    for (Size gate = 0; gate < options_.gates(); ++gate) {
      std::copy_n(gates + gate * width_.padded, hidden, saved(step) + gate * hidden);
    }
    if (options_.cell == Cell::kGru) std::copy_n(product, hidden, saved(step) + 3 * hidden);
  }

  void finish_lstm(const Step* steps, Size count, Rows gates) {
    const Size hidden = width_.hidden;
    for (Size i = 0; i < count; ++i) {
      const Step& step = steps[i];
      float* cell = cells_[step.lane];
      const Size state = state_index(step) * hidden;
      if (step.first) {
        std::fill_n(cell, width_.padded, 0.f);
        if (batch_.initial_c) std::copy_n(batch_.initial_c + state, hidden, cell);
      }
      if (results_.saved) std::copy_n(cell, hidden, saved(step) + 4 * hidden);
      micro_.lstm_cell(width_, gates[i], cell, weights_.p ? operands_[i] : output(step.row));
      if (step.last && results_.final_c) std::copy_n(cell, hidden, results_.final_c + state);
    }
    if (!weights_.p) return;
    packed_.projection.apply(operand_rows_, count, products_);
    for (Size i = 0; i < count; ++i) std::copy_n(products_[i], weights_.output, output(steps[i].row));
  }

  void finish_gru(const Step* steps, Size count, Rows gates, const float* const* states) {
    const bool reset_after = options_.reset_after;
    for (Size i = 0; i < count; ++i) micro_.gru_gates(width_, gates[i], states[i], operands_[i]);
    packed_.candidate->apply(reset_after ? states : operand_rows_, count, products_, backwards_);
    for (Size i = 0; i < count; ++i) {
      micro_.gru_cell(width_, gates[i], products_[i], reset_after, states[i], output(steps[i].row));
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
  Rows cells_;                // by lane
  Rows operands_, products_;  // of a round's second product: the projection, or a GRU's candidate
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
