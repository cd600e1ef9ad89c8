#include "kernels/rnn/schedule.h"

#include <algorithm>

namespace onnxseq {
namespace {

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

}  // namespace

void for_each_group(Threads& threads, Size directions, const int64_t* lengths, Size batch,
                    double work, const std::function<void(Size direction, const Group&)>& run) {
  const double affordable = work / kWorkPerTask;
  const Size wanted = (threads.width() + directions - 1) / directions;
  const auto groups = deal_groups(lengths, batch, Size(std::clamp(affordable, 1.0, double(wanted))));
  const auto task = [&](Size index) {
    [[maybe_unused]] const FlushSubnormals flush;
    run(index % directions, groups[index / directions]);
  };
  const Size tasks = directions * groups.size();
  if (affordable >= 1 && directions * batch > 1) return threads.run(tasks, task);
  for (Size index = 0; index < tasks; ++index) task(index);
}

void pass_state_through(const float* given, float* result, Size size) {
  if (!result) return;
  if (given) {
    std::copy_n(given, size, result);
  } else {
    std::fill_n(result, size, 0.f);
  }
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
