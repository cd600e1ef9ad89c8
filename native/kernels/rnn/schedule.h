// The order in which a recurrence visits the steps of a ragged batch.
//
// Sequences run side by side in lanes, longest first, and a lane that finishes takes the next
// sequence at once. Every round then multiplies about the same number of rows, where a shrinking
// batch would end in a long tail of single rows, each paying for a whole pass over the weights.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/threads.h"

namespace onnxseq {

struct Sequence {
  Size index, start, length;  // `start` is its first row in the ragged batch
};
using Group = std::vector<Sequence>;

// Deals the sequences that have steps into groups of about equal work, and runs each group in each
// direction. These share nothing, so threads never wait for each other. `work` counts one
// direction's multiply-adds.
void for_each_group(Threads& threads, Size directions, const int64_t* lengths, Size batch,
                    double work, const std::function<void(Size direction, const Group&)>& run);

// What a sequence without steps is left with: the state that it was given, or zeros.
void pass_state_through(const float* given, float* result, Size size);

struct Step {
  Size sequence, lane, row;
  bool first, last;  // in the order of the visit
};

class Schedule {
 public:
  static constexpr Size kMaxLanes = 48;

  // `group` is sorted longest first and outlives the schedule.
  Schedule(const Group& group, Size tile_rows, bool reverse);

  Size lanes() const { return lanes_; }

  // Writes the next step of each busy lane, first steps after all others, and returns how many.
  Size next_round(Step* steps);

 private:
  struct Lane {
    const Sequence* sequence = nullptr;
    Size done = 0;
  };
  Step advance(Size lane);

  Group::const_iterator next_, end_;
  bool reverse_;
  Size lanes_;
  Lane state_[kMaxLanes];
};

}  // namespace onnxseq
