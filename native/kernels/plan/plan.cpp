#include "kernels/plan/plan.h"

#include <iterator>
#include <set>
#include <utility>

namespace onnxseq {

void plan_rows(const int64_t* lengths, Size batch, int64_t gap, int64_t* rows, int64_t* offsets) {
  std::set<std::pair<int64_t, Size>> waiting;
  for (Size i = 0; i < batch; ++i) {
    rows[i] = -1;
    offsets[i] = 0;
    if (lengths[i] > 0) waiting.emplace(lengths[i], i);
  }
  if (waiting.empty()) return;

  // Filling one row at a time with the longest that fits gives the same rows as first-fit.
  const int64_t longest = waiting.rbegin()->first;
  for (int64_t row = 0; !waiting.empty(); ++row) {
    for (int64_t offset = 0;;) {
      const auto too_long = waiting.upper_bound({longest - offset, batch});
      if (too_long == waiting.begin()) break;
      const auto next = std::prev(too_long);
      rows[next->second] = row;
      offsets[next->second] = offset;
      offset += next->first + gap;
      waiting.erase(next);
    }
  }
}

}  // namespace onnxseq
