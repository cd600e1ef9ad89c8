// Attention for one span of queries: see AttentionSpan.
//
// Scores are held as [key][query], with a group of queries along the lanes, so the softmax needs no
// step across a vector. Keys come in blocks, and what earlier blocks gave is scaled down when a later
// one has a higher score. Memory is therefore the same for any length.
#pragma once

#include "kernels/isa/relative.h"

namespace onnxseq {
namespace {

class Attender {
 public:
  explicit Attender(const AttentionSpan& span)
      : span_(span),
        size_(span.head_size),
        padded_(in_wholes(size_, kPanel) * kPanel),
        groups_(in_wholes(span.queries, kPanel)),
        queries_(span.scratch),
        mixed_(queries_ + groups_ * kPanel * padded_),
        tops_(mixed_ + groups_ * kPanel * padded_),
        totals_(tops_ + groups_ * kPanel),
        keys_(totals_ + groups_ * kPanel),
        values_(keys_ + kKeys * padded_),
        scores_(values_ + kKeys * padded_),
        relative_(span_, scores_ + kKeys * kPanel) {}

  float run() {
    for (Size query = 0; query < span_.queries; query += kLanes) {
      transpose(span_.q + query * span_.stride, lesser(kLanes, span_.queries - query), span_.stride,
                size_, queries_ + query / kPanel * kPanel * size_ + query % kPanel);
      store(tops_ + query, splat(-__FLT_MAX__));  // Not -inf, which less itself is NaN.
      store(totals_ + query, Vec{});
    }
    const Range wanted = find_reaches();
    for (Size first = wanted.first; first < wanted.end; first += kKeys) {
      block_ = {first, lesser(first + kKeys, wanted.end)};
      take_keys();
      for (Size group = 0; group < groups_; ++group) {
        const Range keys{greater(first, reaches_[group].first), lesser(block_.end, reaches_[group].end)};
        const Scores scores{queries_of(group), keys, scores_};
        if (keys.size() > 0) scores.width() > kLanes ? attend_group<2>(scores) : attend_group<1>(scores);
      }
    }
    return write_results();
  }

 private:
  static constexpr Size kKeys = AttentionSpan::kKeys;

  Range queries_of(Size group) const { return {group * kPanel, lesser((group + 1) * kPanel, span_.queries)}; }

  // The keys that each group needs, and then all of them.
  Range find_reaches() {
    const bool skips = span_.ranges && span_.skips;
    Range all{span_.keys, 0};
    for (Size group = 0; group < groups_; ++group) {
      const Range own = reaches_[group] = skips ? keys_in_range(span_, queries_of(group)) : Range{0, span_.keys};
      all = {lesser(all.first, own.first), greater(all.end, own.end)};
    }
    return all;
  }

  float write_results() const {
    float lowest = __FLT_MAX__;
    for (Size query = 0; query < span_.queries; ++query) {
      const float *const from = mixed_ + query * padded_, total = totals_[query];
      float* const to = span_.y + query * span_.stride;
      if (total == 0) {
        __builtin_memset(to, 0, size_ * sizeof(float));
      } else {
        for_each_vector(size_, [=, factor = 1 / total](Size d, Size n) { store(to + d, load(from + d) * factor, n); });
      }
      if (tops_[query] < lowest) lowest = tops_[query];
    }
    return lowest;
  }

  // The rows of one head lie far apart, and would crowd each other out of the cache.
  void take_keys() {
    const Size stride = span_.key_stride, size = size_, padded = padded_;
    const float scale = span_.scale;
    for (Size key = 0; key < block_.size(); ++key) {
      const float *const k = span_.k + (block_.first + key) * stride;
      const float *const v = span_.v + (block_.first + key) * stride;
      float *const keys = keys_ + key * padded, *const values = values_ + key * kPanel;
      for_each_vector(size, [=](Size d, Size n) {
        store(keys + d, load(k + d, n) * scale);
        store(values + d / kPanel * kPanel * kKeys + d % kPanel, load(v + d, n));
      });
      if (padded - size >= kLanes) store(values + (padded - kPanel) * kKeys + kLanes, Vec{});
    }
    relative_.take_keys(block_, keys_, padded);
  }

  // The same rows of the next head. Asking for a few at a time keeps the multiply-adds going.
  void prefetch_next(const float* head, Size stride, Size first, Size rows) const {
    for (Size row = first; row < first + rows; ++row) {
      for (Size d = 0; d < size_; d += kCacheLine / sizeof(float)) prefetch(head, row * stride + size_ + d);
    }
  }

  template <int Vectors>
  void attend_group(const Scores& scores) {
    const Size query = scores.queries.first;
    const float* const queries = queries_ + query * size_;
    Vec tops[Vectors];
    for (int j = 0; j < Vectors; ++j) tops[j] = load(tops_ + query + j * kLanes);
    for_each_strip(scores.keys.first, scores.keys.end, [&](auto rows, Size key) {
      constexpr int kHeight = decltype(rows)::value;
      if (query == 0) prefetch_next(span_.k, span_.key_stride, key, kHeight);
      if (query == (groups_ > 1 ? kPanel : 0)) prefetch_next(span_.v, span_.key_stride, key, kHeight);
      Vec sums[kHeight][Vectors] = {};
      add_products(sums, keys_ + (key - block_.first) * padded_, padded_, 1, queries, size_);
      float* const products = scores.of(key);
      for_each_sum<kHeight, Vectors>([&](int i, int j) {
        store(products + i * kPanel + j * kLanes, sums[i][j]);
        tops[j] = at_least(tops[j], sums[i][j]);
      });
    });
    const bool is_changed = adjust(scores, queries);
    float fades[kPanel];
    for (int j = 0; j < Vectors; ++j) {
      const Size first = query + j * kLanes, count = scores.keys.size();
      store(fades + j * kLanes, weigh(first, count, is_changed ? highest_score(first, count) : tops[j]));
    }
    if (span_.draws.least) drop_weights(scores, span_);
    mix(scores, fades);
  }

  // Returns whether the scores are now other than the products.
  bool adjust(const Scores& scores, const float* queries) {
    if (span_.bucket_count) relative_.add(scores, queries);
    if (span_.cap != 0) cap_scores(scores, span_.cap);
    const bool is_shut = bias_and_shut(scores, span_);
    return is_shut || span_.bucket_count || span_.cap != 0 || span_.bias || span_.distance_bias.entries;
  }

  Vec highest_score(Size query, Size count) const {
    const float* const scores = scores_ + query % kPanel;
    Vec even = load(tops_ + query), odd = at_least(even, load(scores + (count - 1) * kPanel));
    for (Size key = 0; key + 1 < count; key += 2) {
      even = at_least(even, load(scores + key * kPanel));
      odd = at_least(odd, load(scores + (key + 1) * kPanel));
    }
    return at_least(even, odd);
  }

  // Turns one vector's scores into weights, and returns the factor for what earlier blocks gave.
  Vec weigh(Size query, Size count, Vec top) {
    const Exponentials f;
    float* const scores = scores_ + query % kPanel;
    const Vec fade = f.exp_of_negative(load(tops_ + query) - top);
    Vec total{};
    for (Size key = 0; key < count; ++key) {
      const Vec weight = f.exp_of_negative(load(scores + key * kPanel) - top);
      store(scores + key * kPanel, weight);
      total += weight;
    }
    store(tops_ + query, top);
    store(totals_ + query, load(totals_ + query) * fade + total);
    return fade;
  }

  void mix(const Scores& scores, const float* fades) {
    const Size query = scores.queries.first, count = scores.keys.size();
    const Range reach = reaches_[query / kPanel];
    const bool is_first = scores.keys.first == reach.first, is_last = scores.keys.end == reach.end;
    const float* const values = values_ + (scores.keys.first - block_.first) * kPanel;
    for_each_strip(0, scores.queries.size(), [&](auto rows, Size row) {
      constexpr int kHeight = decltype(rows)::value;
      const Size padded = padded_;
      if (is_first) prefetch_next(span_.q, span_.stride, query + row, kHeight);
      if (is_last) prefetch_next(span_.y, span_.stride, query + row, kHeight);
      for (Size d = 0; d < padded; d += kPanel) {
        float* const mixed = mixed_ + (query + row) * padded + d;
        Vec sums[kHeight][2] = {};
        if (!is_first) {
          for_each_sum<kHeight, 2>([&](int i, int j) {
            sums[i][j] = load(mixed + i * padded + j * kLanes) * fades[row + i];
          });
        }
        add_products(sums, scores_ + row, 1, kPanel, values + d * kKeys, count);
        for_each_sum<kHeight, 2>([&](int i, int j) { store(mixed + i * padded + j * kLanes, sums[i][j]); });
      }
    });
  }

  const AttentionSpan span_;
  const Size size_, padded_;     // of a head
  const Size groups_;            // of kPanel queries
  float* const queries_;         // in panels
  float* const mixed_;           // [query][padded_], not yet divided by `totals_`
  float *const tops_, *const totals_;  // by query
  Range block_{};                // The keys in hand, and for them:
  float* const keys_;            // [key][padded_]
  float* const values_;          // in panels
  float* const scores_;          // of one group
  RelativeTerms relative_;
  Range reaches_[AttentionSpan::kMaxQueries / kPanel];
};

inline float attend(const AttentionSpan& span) { return Attender(span).run(); }

}  // namespace
}  // namespace onnxseq
