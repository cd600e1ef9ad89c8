#include <cmath>

#include "kernels/ctc/ctc.h"

namespace onnxseq {
namespace {

constexpr Size kNone = -1;

double log_add(double a, double b) {
  const double top = std::max(a, b);
  return top == -kInfinity ? top : top + std::log(1 + std::exp(std::min(a, b) - top));
}

struct Candidate {
  double score;
  Size index;
  bool operator<(const Candidate& other) const { return score != other.score ? score > other.score : index < other.index; }
};

void keep_best(std::vector<Candidate>& candidates, Size count) {
  const auto end = candidates.begin() + std::min<Size>(count, candidates.size());
  std::partial_sort(candidates.begin(), end, candidates.end());
  candidates.erase(end, candidates.end());
}

class BeamSearch {
 public:
  BeamSearch(Size classes, Size blank, Size width)
      : classes_(classes), blank_(blank), width_(width), prefixes_{{blank, kNone}}, beam_{{0, -kInfinity, 0, 0, kNone}} {}

  void advance(const float* frame, Size t) {
    candidates_.clear();
    joined_.clear();
    next_.clear();
    for (Size i = 0; i < size(); ++i) prefixes_[beam_[i].prefix].place = i;
    for (Size i = 0; i < size(); ++i) stay(frame, t, i);
    for (const Hypothesis& old : beam_) prefixes_[old.prefix].place = kNone;
    propose_longer(frame);
    keep_best(candidates_, width_);
    std::vector<Hypothesis> chosen;
    chosen.reserve(candidates_.size());
    for (const auto& [score, index] : candidates_) {
      chosen.push_back(index < width_ ? next_[index] : longer(index - width_, score, t));
    }
    beam_.swap(chosen);
  }

  void write(int64_t* emitted) const {
    for (Size at = beam_.empty() ? kNone : beam_[0].emission; at != kNone; at = emissions_[at].earlier) {
      emitted[emissions_[at].frame] = emissions_[at].token;
    }
  }

 private:
  struct Prefix {  // a node of their tree
    Size token, parent, first_child = kNone, sibling = kNone, place = kNone;  // the last in the beam
  };
  struct Emission {
    Size token, frame, earlier;
  };
  struct Hypothesis {
    double blank, label, total;  // of its paths that end in a blank, in its last token, and in either
    Size prefix, emission;
  };

  Size size() const { return static_cast<Size>(beam_.size()); }

  double score_with(const Hypothesis& old, Size token, const float* frame) const {
    return (prefixes_[old.prefix].token == token ? old.blank : old.total) + frame[token];
  }

  Size emit(Size token, Size t, Size earlier) {
    emissions_.push_back({token, t, earlier});
    return static_cast<Size>(emissions_.size()) - 1;
  }

  // If its parent is in the beam too, what that would become joins it.
  void stay(const float* frame, Size t, Size index) {
    Hypothesis own = beam_[index];
    const Prefix& prefix = prefixes_[own.prefix];
    own.blank = own.total + frame[blank_];
    own.label += frame[prefix.token];
    own.total = log_add(own.blank, own.label);
    if (const Size place = prefix.parent == kNone ? kNone : prefixes_[prefix.parent].place; place != kNone) {
      const double joining = score_with(beam_[place], prefix.token, frame);
      if (joining > own.total) own.emission = emit(prefix.token, t, beam_[place].emission);
      own.label = log_add(own.label, joining);
      own.total = log_add(own.blank, own.label);
      joined_.push_back(place * classes_ + prefix.token);
    }
    next_.push_back(own);
    if (own.total > -kInfinity) candidates_.push_back({own.total, index});
  }

  // Only what beats the worst of a full beam can enter it, and only with one of the best classes:
  // each of those but a repeat gives a better candidate, or joins one.
  void propose_longer(const float* frame) {
    double bar = static_cast<Size>(candidates_.size()) < width_ ? -kInfinity : kInfinity;
    for (const Candidate& candidate : candidates_) bar = std::min(bar, candidate.score);
    tokens_.clear();
    for (Size c = 0; c < classes_ && size() > 0; ++c) {
      if (c != blank_ && beam_[0].total + frame[c] > bar) tokens_.push_back({frame[c], c});
    }
    keep_best(tokens_, width_ + 1);
    for (Size i = 0; i < size(); ++i) {
      for (const auto& [own, token] : tokens_) {
        if (beam_[i].total + own <= bar) break;
        const double score = score_with(beam_[i], token, frame);
        const Size index = i * classes_ + token;
        if (score > bar && std::find(joined_.begin(), joined_.end(), index) == joined_.end()) {
          candidates_.push_back({score, width_ + index});
        }
      }
    }
  }

  Hypothesis longer(Size index, double score, Size t) {
    const Hypothesis& old = beam_[index / classes_];
    const Size token = index % classes_;
    Size child = prefixes_[old.prefix].first_child;
    while (child != kNone && prefixes_[child].token != token) child = prefixes_[child].sibling;
    if (child == kNone) {
      child = static_cast<Size>(prefixes_.size());
      prefixes_.push_back({token, old.prefix, kNone, prefixes_[old.prefix].first_child});
      prefixes_[old.prefix].first_child = child;
    }
    return {-kInfinity, score, score, child, emit(token, t, old.emission)};
  }

  Size classes_, blank_, width_;
  std::vector<Prefix> prefixes_;
  std::vector<Emission> emissions_;
  std::vector<Hypothesis> beam_, next_;  // best first
  std::vector<Candidate> candidates_, tokens_;
  std::vector<Size> joined_;
};

}  // namespace

void ctc_greedy(const CtcBatch& batch, int64_t* emitted, Threads& threads) {
  share_out(threads, batch.count(), 16 * batch.elements(), [&](Size i) {
    Size previous = batch.blank;
    for (Size t = 0; t < batch.length(i); ++t) {
      const Size best = best_of(batch.scores(i) + t * batch.classes, batch.classes);
      if (best != previous && best != batch.blank) emitted[batch.start(i) + t] = best;
      previous = best;
    }
  });
}

void ctc_beam_search(const CtcBatch& batch, Size width, int64_t* emitted, Threads& threads) {
  const double work = 32 * batch.elements() + 2000 * static_cast<double>(batch.total() * width);
  share_out(threads, batch.count(), work, [&](Size i) {
    if (!is_usable(batch.scores(i), batch.length(i) * batch.classes)) return;
    BeamSearch search(batch.classes, batch.blank, width);
    for (Size t = 0; t < batch.length(i); ++t) search.advance(batch.scores(i) + t * batch.classes, t);
    search.write(emitted + batch.start(i));
  });
}

}  // namespace onnxseq
