// The gradients of attention for one span of queries: see AttentionSpan.
//
// The weights are worked out again, for a group of queries at a time, so memory follows the length.
// As in attend.h, they are held as [key][query].
#pragma once

#include "kernels/isa/scores.h"
#include "kernels/isa/strips.h"

namespace onnxseq {
namespace {

// to[i] = the sum over k of a[i * stride + k * step] * panel[k], in rows of kPanel
__attribute__((noinline)) void multiply_panel(const float* a, Size stride, Size step, Size rows, const float* panel,
                                              Size depth, float* to) {
  for_each_strip(0, rows, [&](auto height, Size row) {
    constexpr int kHeight = decltype(height)::value;
    Vec sums[kHeight][2] = {};
    add_products(sums, a + row * stride, stride, step, panel, depth);
    for_each_sum<kHeight, 2>([&](int i, int j) { store(to + (row + i) * kPanel + j * kLanes, sums[i][j]); });
  });
}

class BackwardAttender {
 public:
  explicit BackwardAttender(const AttentionSpan& span)
      : span_(span),
        to_(span.gradients),
        size_(span.head_size),
        padded_(in_wholes(size_, kPanel) * kPanel),
        area_(greater(span.keys, kPanel) * kPanel),
        weights_(span.scratch),
        slopes_(weights_ + area_),
        capped_(slopes_ + area_),
        products_(capped_ + area_),
        group_(products_ + area_),
        keys_(group_ + kPanel * padded_) {}

  void run() {
    take_rows(span_.k, span_.keys, span_.key_stride, keys_);
    for (Size first = 0; first < span_.queries; first += kPanel) {
      queries_ = {first, lesser(first + kPanel, span_.queries)};
      // Shut keys have weight only for a query that has nothing better.
      if (!span_.ranges || weigh(keys_in_range(span_, queries_)) <= span_.fill / 2) weigh({0, span_.keys});
      if (reach_.size() > 0) go_back();
    }
  }

 private:
  Scores held_in(float* values) const { return {queries_, reach_, values}; }

  // Calls visit(its offset) for the vector of each key, among those at `lane`.
  template <typename Visit>
  ONNXSEQ_INLINE void for_each_key(Size lane, Visit visit) const {
    for (Size at = lane, end = reach_.size() * kPanel; at < end; at += kPanel) visit(at);
  }

  // As panels, with zeros beyond the head.
  __attribute__((noinline)) void take_rows(const float* rows, Size count, Size stride, float* to) const {
    for (Size row = 0; row < count; ++row) {
      for (Size d = 0; d < padded_; d += kLanes) {
        const Vec part = d < size_ ? load(rows + row * stride + d, size_ - d) : Vec{};
        store(to + (d / kPanel * count + row) * kPanel + d % kPanel, part);
      }
    }
  }

  // Each key's row of `of_keys` times each query's of `of_queries`.
  void multiply_pairs(const float* of_keys, const float* of_queries, float* to) const {
    if (queries_.size() <= kLanes) __builtin_memset(group_, 0, size_ * kPanel * sizeof(float));
    transpose_rows(of_queries + queries_.first * span_.stride, queries_.size(), span_.stride, size_, group_, kPanel);
    multiply_panel(of_keys + reach_.first * span_.key_stride, span_.key_stride, 1, reach_.size(), group_, size_, to);
  }

  // Fills `weights_`, and returns the lowest of the queries' best scores.
  __attribute__((noinline)) float weigh(Range keys) {
    reach_ = keys;
    if (keys.size() <= 0) return -__FLT_MAX__;
    const Scores scores = held_in(weights_);
    const Size width = scores.width();
    multiply_pairs(span_.k, span_.q, weights_);
    for (Size lane = 0; lane < width; lane += kLanes) {
      for_each_key(lane, [&](Size at) { store(weights_ + at, load(weights_ + at) * span_.scale); });
    }
    if (span_.cap != 0) {
      cap_scores(scores, span_.cap);
      __builtin_memcpy(capped_, weights_, keys.size() * kPanel * sizeof(float));
    }
    bias_and_shut(scores, span_);
    const Exponentials f;
    Vec lowest = splat(__FLT_MAX__);
    for (Size lane = 0; lane < width; lane += kLanes) {
      Vec top = splat(-__FLT_MAX__), total{};
      for_each_key(lane, [&](Size at) { top = at_least(top, load(weights_ + at)); });
      for_each_key(lane, [&](Size at) {
        const Vec weight = f.exp_of_negative(load(weights_ + at) - top);
        store(weights_ + at, weight);
        total += weight;
      });
      const Vec factor = 1.f / (total == 0 ? splat(1) : total);
      for_each_key(lane, [&](Size at) { store(weights_ + at, load(weights_ + at) * factor); });
      lowest = at_most(lowest, top);
    }
    return fold_lanes(lowest, [](Vec a, Vec b) { return at_most(a, b); })[0];
  }

  void go_back() const {
    const Scores slopes = held_in(slopes_);
    multiply_pairs(span_.v, to_.dy, slopes_);
    if (span_.draws.least) drop_weights(slopes, span_);
    for (Size lane = 0; lane < slopes.width(); lane += kLanes) {
      Vec mean{};
      for_each_key(lane, [&](Size at) { mean += load(weights_ + at) * load(slopes_ + at); });
      for_each_key(lane, [&](Size at) { store(slopes_ + at, load(weights_ + at) * (load(slopes_ + at) - mean)); });
    }
    if (span_.draws.least) drop_weights(held_in(weights_), span_);
    add_to_keys(weights_, to_.dy, 1, to_.dv);

    if (span_.replaces && (span_.ranges || span_.open_keys)) {
      AttentionSpan zeroing = span_;
      zeroing.fill = 0;
      shut_keys(slopes, zeroing);
    }
    if (to_.d_bias || to_.d_distance_bias) add_to_biases(slopes);
    for (Size lane = 0; span_.cap != 0 && lane < slopes.width(); lane += kLanes) {
      for_each_key(lane, [&, cap = span_.cap](Size at) {
        store(slopes_ + at, load(slopes_ + at) * (cap - load(capped_ + at) * load(capped_ + at) / cap));
      });
    }
    add_to_keys(slopes_, span_.q, span_.scale, to_.dk);
    for (Size d = 0; d < size_; d += kPanel) {
      const float* const keys = keys_ + d * span_.keys + reach_.first * kPanel;
      multiply_panel(slopes_, 1, kPanel, queries_.size(), keys, reach_.size(), products_);
      add_products_to(to_.dq + d, queries_, span_.stride, size_ - d, span_.scale);
    }
  }

  // Each key's row gets the queries' rows, by its `shares` of them.
  void add_to_keys(const float* shares, const float* of_queries, float factor, float* to) const {
    const Size count = queries_.size();
    take_rows(of_queries + queries_.first * span_.stride, count, span_.stride, group_);
    for (Size d = 0; d < size_; d += kPanel) {
      multiply_panel(shares, kPanel, 1, reach_.size(), group_ + d * count, count, products_);
      add_products_to(to + d, reach_, span_.key_stride, size_ - d, factor);
    }
  }

  __attribute__((noinline)) void add_products_to(float* to, Range rows, Size stride, Size columns, float factor) const {
    for (Size i = 0; i < rows.size(); ++i) {
      float* const row = to + (rows.first + i) * stride;
      for (Size d = 0; d < lesser(columns, kPanel); d += kLanes) {
        store(row + d, load(row + d, columns - d) + load(products_ + i * kPanel + d) * factor, columns - d);
      }
    }
  }

  void add_to_biases(const Scores& slopes) const {
    for (Size key = reach_.first; key < reach_.end; ++key) {
      const Size column = span_.key_positions[key];
      for (Size i = 0; i < queries_.size(); ++i) {
        const Size row = span_.query_positions[queries_.first + i];
        const float slope = slopes.of(key)[i];
        if (to_.d_bias) to_.d_bias[row * span_.query_stride + column] += slope;
        if (to_.d_distance_bias) to_.d_distance_bias[place_of(span_.distance_bias, row - column)] += slope;
      }
    }
  }

  const AttentionSpan span_;
  const AttentionGradients to_;
  const Size size_, padded_;  // of a head
  const Size area_;
  Range queries_{}, reach_{};  // The group in hand, its keys, and for each pair of them:
  float *const weights_, *const slopes_, *const capped_;
  float* const products_;  // rows of kPanel
  float* const group_;     // The group's rows of q or dy, in panels.
  float* const keys_;      // in panels
};

inline void attend_backward(const AttentionSpan& span) { BackwardAttender(span).run(); }

}  // namespace
}  // namespace onnxseq
