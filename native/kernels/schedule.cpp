#include "kernels/schedule.h"

#include <algorithm>

namespace onnxseq {

std::vector<Group> deal_groups(const int64_t* lengths, Size batch, Size count) {
  Group all;
  all.reserve(batch);
  for (Size i = 0, start = 0; i < batch; start += lengths[i++]) {
    if (lengths[i] > 0) all.push_back({i, start, lengths[i]});
  }
  std::sort(all.begin(), all.end(), [](const Sequence& a, const Sequence& b) {
    return a.length != b.length ? a.length > b.length : a.index < b.index;
  });

  std::vector<Group> groups(std::min<Size>(count, all.size()));
  std::vector<Size> work(groups.size());
  for (const Sequence& sequence : all) {
    const Size lightest = std::min_element(work.begin(), work.end()) - work.begin();
    groups[lightest].push_back(sequence);
    work[lightest] += sequence.length;
  }
  return groups;
}

Schedule::Schedule(const Group& group, Size tile_rows, bool reverse)
    : next_(group.begin()), end_(group.end()), reverse_(reverse) {
  Size total = 0;
  for (const Sequence& sequence : group) total += sequence.length;
  // More lanes than this would run dry while the longest sequence goes on.
  const Size longest = group.front().length;
  lanes_ = std::min((total + longest - 1) / longest, kMaxLanes);
  if (lanes_ > tile_rows && lanes_ < static_cast<Size>(group.size())) lanes_ -= lanes_ % tile_rows;
}

Step Schedule::advance(Size lane) {
  const Sequence& sequence = *state_[lane].sequence;
  const Size done = state_[lane].done++;
  const Size position = reverse_ ? sequence.length - 1 - done : done;
  return {sequence.index, lane, sequence.start + position, done == 0, done + 1 == sequence.length};
}

Size Schedule::next_round(Step* steps) {
  Size count = 0, idle[kMaxLanes], idle_count = 0;
  for (Size lane = 0; lane < lanes_; ++lane) {
    const Lane& state = state_[lane];
    if (state.sequence && state.done < state.sequence->length) {
      steps[count++] = advance(lane);
    } else {
      idle[idle_count++] = lane;
    }
  }
  for (Size i = 0; i < idle_count && next_ != end_; ++i) {
    state_[idle[i]] = {&*next_++, 0};
    steps[count++] = advance(idle[i]);
  }
  return count;
}

}  // namespace onnxseq
