// A ragged batch with a score for each class at each step, which CTC and the CRF both take.
#pragma once

#include <limits>
#include <vector>

#include "kernels/microkernels.h"

namespace onnxseq {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr int64_t kNothing = -1;  // in place of a label or a tag

// Where each of a ragged batch's sequences lies.
class Extents {
 public:
  Extents(const int64_t* lengths, Size count) : starts_(count + 1) {
    for (Size i = 0; i < count; ++i) starts_[i + 1] = starts_[i] + lengths[i];
  }
  Size count() const { return static_cast<Size>(starts_.size()) - 1; }
  Size total() const { return starts_.back(); }
  Size start(Size i) const { return starts_[i]; }
  Size length(Size i) const { return starts_[i + 1] - starts_[i]; }

 private:
  std::vector<Size> starts_;
};

struct ScoredBatch : Extents {
  Size classes;
  const float* x;

  const float* scores(Size i) const { return x + start(i) * classes; }
  double elements() const { return static_cast<double>(total() * classes); }
};

// A score may be -inf, which rules something out, but neither NaN nor +inf.
inline bool is_usable(const float* scores, Size count) {
  int faults = 0;
  for (Size i = 0; i < count; ++i) faults |= !(scores[i] < kInfinity);
  return !faults;
}

// The index of the first of the highest scores. A NaN counts as +inf.
inline Size best_of(const float* scores, Size count) {
  const auto raise = [](float& top, float score) {
    score = score < kInfinity ? score : kInfinity;
    top = score > top ? score : top;
  };
  // A maximum for each lane, since Clang will not reorder a single one.
  constexpr Size kRuns = 8;
  float top = -kInfinity, tops[kRuns] = {top, top, top, top, top, top, top, top};
  Size i = 0;
  for (; i + kRuns <= count; i += kRuns) {
#pragma omp simd
    for (Size j = 0; j < kRuns; ++j) raise(tops[j], scores[i + j]);
  }
  for (; i < count; ++i) raise(top, scores[i]);
  for (const float score : tops) raise(top, score);
  Size best = 0;
  while (scores[best] < top) ++best;
  return best;
}

}  // namespace onnxseq
