#include "kernels/rnn/backward.h"

#include <algorithm>
#include <utility>

#include "kernels/rnn/schedule.h"

namespace onnxseq {
namespace {

// The matrices of PackedDirection, to be multiplied from the other side.
struct Transposed {
  FloatMatrix recurrent, candidate, projection;
};

Transposed pack(const Microkernels& micro, const RnnOptions& options, const RnnBackward& call,
                Size direction) {
  const Size hidden = call.hidden, output = call.output;
  const float* r = call.r + direction * options.gates() * hidden * output;
  const bool gru = options.cell == Cell::kGru;
  Transposed packed;
  packed.recurrent = FloatMatrix::of_rows(micro, r, (gru ? 2 : options.gates()) * hidden, output);
  if (gru) packed.candidate = FloatMatrix::of_rows(micro, r + 2 * hidden * output, hidden, output);
  if (call.p) {
    packed.projection =
        FloatMatrix::of_rows(micro, call.p + direction * output * hidden, output, hidden);
  }
  return packed;
}

// One direction over one group of sequences, each from its last step to its first.
class Backward {
 public:
  Backward(const Microkernels& micro, const RnnOptions& options, const RnnBackward& call,
           const Transposed& packed, Size direction, const Group& group)
      : micro_(micro),
        options_(options),
        call_(call),
        packed_(packed),
        direction_(direction),
        width_{call.hidden, round_up(call.hidden, micro.lanes)},
        schedule_(group, micro.tile_rows, !options.is_reverse(direction)) {
    const Size stride = std::max(width_.padded, round_up(call.output, micro.lanes));
    const Size each = schedule_.lanes() * stride;
    float* scratch = thread_scratch(5 * each);
    std::fill_n(scratch, 5 * each, 0.f);
    Rows* const parts[] = {&cells_, &carried_, &dh_, &operands_, &products_};
    for (Rows* part : parts) *part = {std::exchange(scratch, scratch + each), stride};
  }

  void run() {
    Step steps[Schedule::kMaxLanes];
    while (const Size count = schedule_.next_round(steps)) {
      for (Size i = 0; i < count; ++i) gather(steps[i], dh_[i]);
      backwards_ = !backwards_;
      if (options_.cell == Cell::kLstm) {
        lstm(steps, count);
      } else if (options_.cell == Cell::kGru) {
        gru(steps, count);
      } else {
        for (Size i = 0; i < count; ++i) {
          micro_.rnn_backward(width_, saved(steps[i]), options_.relu, dh_[i], dgates(steps[i]));
        }
      }
      carry(steps, count);
    }
  }

 private:
  Size step_index(const Step& step) const { return direction_ * call_.total + step.row; }
  Size state_index(const Step& step) const { return direction_ * call_.batch + step.sequence; }
  const float* saved(const Step& step) const {
    return call_.saved + step_index(step) * options_.saved_blocks() * call_.hidden;
  }
  float* dgates(const Step& step) const {
    return call_.dgates + step_index(step) * options_.gates() * call_.hidden;
  }

  // The gradient of a step's output: its own, plus what the step after it sent back.
  void gather(const Step& step, float* dh) {
    const Size output = call_.output;
    float* carried = carried_[step.lane];
    if (step.first) {
      const float* given = call_.d_final_h;
      pass_state_through(given ? given + state_index(step) * output : nullptr, carried, output);
    }
    const float* dy = call_.dy + (step.row * options_.directions() + direction_) * output;
    for (Size j = 0; j < output; ++j) dh[j] = dy[j] + carried[j];
  }

  void lstm(const Step* steps, Size count) {
    const Size hidden = call_.hidden;
    if (call_.p) {
      for (Size i = 0; i < count; ++i) {
        std::copy_n(dh_[i], call_.output, call_.dh + step_index(steps[i]) * call_.output);
        rows_[i] = dh_[i];
      }
      packed_.projection.apply(rows_, count, products_);
    }
    for (Size i = 0; i < count; ++i) {
      const Step& step = steps[i];
      const Size state = state_index(step) * hidden;
      float* dc = cells_[step.lane];
      if (step.first) pass_state_through(call_.d_final_c ? call_.d_final_c + state : nullptr, dc, hidden);
      micro_.lstm_backward(width_, saved(step), call_.p ? products_[i] : dh_[i], dc, dgates(step));
      if (step.last) std::copy_n(dc, hidden, call_.d_initial_c + state);
    }
  }

  void gru(const Step* steps, Size count) {
    const auto previous = [&](Size i) { return call_.previous + step_index(steps[i]) * call_.output; };
    for (Size i = 0; i < count; ++i) {
      micro_.gru_backward_update(width_, saved(steps[i]), previous(i), options_.reset_after, dh_[i],
                                 dgates(steps[i]), operands_[i]);
      rows_[i] = operands_[i];
    }
    packed_.candidate.apply(rows_, count, products_, backwards_);
    for (Size i = 0; i < count; ++i) {
      micro_.gru_backward_reset(width_, saved(steps[i]), previous(i), options_.reset_after,
                                products_[i], dh_[i], dgates(steps[i]));
    }
  }

  // Sends the gates' gradient back through R. A GRU's state also gets what `dh_` holds by now.
  void carry(const Step* steps, Size count) {
    for (Size i = 0; i < count; ++i) rows_[i] = dgates(steps[i]);
    if (options_.cell == Cell::kGru) {
      packed_.recurrent.accumulate(rows_, count, dh_, backwards_);
    } else {
      packed_.recurrent.apply(rows_, count, dh_, backwards_);
    }
    for (Size i = 0; i < count; ++i) {
      const Step& step = steps[i];
      float* initial = call_.d_initial_h + state_index(step) * call_.output;
      std::copy_n(dh_[i], call_.output, step.last ? initial : carried_[step.lane]);
    }
  }

  const Microkernels& micro_;
  const RnnOptions& options_;
  const RnnBackward& call_;
  const Transposed& packed_;
  const Size direction_;
  const Width width_;
  Schedule schedule_;
  bool backwards_ = false;

  Rows cells_, carried_;           // by lane
  Rows dh_, operands_, products_;  // by place in the round
  const float* rows_[Schedule::kMaxLanes];
};

}  // namespace

void rnn_backward(const Microkernels& micro, const RnnOptions& options, const RnnBackward& call,
                  Threads& threads) {
  const Size directions = options.directions(), states = directions * call.batch;
  pass_state_through(call.d_final_h, call.d_initial_h, states * call.output);
  pass_state_through(call.d_final_c, call.d_initial_c, states * call.hidden);
  std::vector<Transposed> packed;
  for (Size d = 0; d < directions; ++d) packed.push_back(pack(micro, options, call, d));
  const double work = double(call.total) * double(options.gates() * call.hidden * call.output);
  for_each_group(threads, directions, call.lengths, call.batch, work,
                 [&](Size direction, const Group& group) {
                   Backward(micro, options, call, packed[direction], direction, group).run();
                 });
}

}  // namespace onnxseq
