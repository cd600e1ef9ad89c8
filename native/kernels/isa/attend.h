// Attention for one span of queries: see AttentionSpan.
//
// Scores are held as [key][query], with a group of queries along the lanes, so the softmax needs no
// step across a vector. Keys come in blocks, and what earlier blocks gave is scaled down when a later
// one has a higher score. Memory is therefore the same for any length.
#pragma once

#include "kernels/isa/functions.h"
#include "kernels/isa/panels.h"

namespace onnxseq {
namespace {

class Attender {
 public:
  explicit Attender(const AttentionSpan& span)
      : span_(span), size_(span.head_size), padded_(in_wholes(size_, kPanel) * kPanel) {
    const Size queries = in_wholes(span.queries, kPanel) * kPanel;
    queries_ = span.scratch;
    mixed_ = queries_ + queries * padded_;
    tops_ = mixed_ + queries * padded_;
    totals_ = tops_ + queries;
    keys_ = totals_ + queries;
    values_ = keys_ + kKeys * padded_;
    scores_ = values_ + kKeys * padded_;
  }

  void run() {
    for (Size query = 0; query < span_.queries; query += kLanes) {
      transpose(span_.q + query * span_.stride, lesser(kLanes, span_.queries - query), span_.stride,
                size_, queries_ + query / kPanel * kPanel * size_ + query % kPanel);
      store(tops_ + query, splat(-__FLT_MAX__));  // Not -inf, which less itself is NaN.
      store(totals_ + query, Vec{});
    }
    for (first_key_ = 0; first_key_ < span_.keys; first_key_ += kKeys) {
      count_ = lesser(kKeys, span_.keys - first_key_);
      take_keys();
      for (Size query = 0; query < span_.queries; query += kPanel) {
        span_.queries - query > kLanes ? attend_group<2>(query) : attend_group<1>(query);
      }
    }
    for (Size query = 0; query < span_.queries; ++query) {
      const float factor = totals_[query] == 0 ? 0 : 1 / totals_[query];
      const float* const from = mixed_ + query * padded_;
      float* const to = span_.y + query * span_.stride;
      for_each_vector(size_, [=](Size d, Size n) { store(to + d, load(from + d) * factor, n); });
    }
  }

 private:
  static constexpr Size kKeys = AttentionSpan::kKeys;
  static constexpr int kRows = ONNXSEQ_REGISTERS == 32 ? 8 : 6;

  // sums[i][j] += a[k * a_step + i * a_stride] * panel[k][j]
  template <int Rows, int Vectors>
  ONNXSEQ_INLINE static void add_products(Vec (&sums)[Rows][Vectors], const float* a, Size a_stride,
                                          Size a_step, const float* panel, Size depth) {
#pragma GCC unroll 2
    for (Size k = 0; k < depth; ++k) {
      for_each_sum<Rows, Vectors>([&](int i, int j) {
        sums[i][j] += splat(a[k * a_step + i * a_stride]) * load(panel + k * kPanel + j * kLanes);
      });
    }
  }

  // Calls visit(a constant that holds the height, first row) on even strips.
  template <typename Visit>
  ONNXSEQ_INLINE static void for_each_strip(Size rows, Visit visit) {
    for (Size row = 0, strips = in_wholes(rows, kRows); strips > 0; --strips) {
      const Size height = static_cast<int>(rows - row) / static_cast<int>(strips);
      with_height(height, row, visit);
      row += height;
    }
  }

  template <int Rows = kRows, typename Visit>
  ONNXSEQ_INLINE static void with_height(Size height, Size row, Visit visit) {
    if (height == Rows) return visit(std::integral_constant<int, Rows>{}, row);
    if constexpr (Rows > 1) with_height<Rows - 1>(height, row, visit);
  }

  // The rows of one head lie far apart, and would crowd each other out of the cache.
  void take_keys() {
    const Size origin = first_key_ * span_.stride, size = size_, padded = padded_;
    const float scale = span_.scale;
    for (Size key = 0; key < count_; ++key) {
      const float *const k = span_.k + origin + key * span_.stride;
      const float *const v = span_.v + origin + key * span_.stride;
      float *const keys = keys_ + key * padded, *const values = values_ + key * kPanel;
      for_each_vector(size, [=](Size d, Size n) {
        store(keys + d, load(k + d, n) * scale);
        store(values + d / kPanel * kPanel * kKeys + d % kPanel, load(v + d, n));
      });
      if (padded - size >= kLanes) store(values + (padded - kPanel) * kKeys + kLanes, Vec{});
    }
  }

  // The same rows of the next head. Asking for a few at a time keeps the multiply-adds going.
  void prefetch_next(const float* head, Size first, Size rows) const {
    for (Size row = first; row < first + rows; ++row) {
      for (Size d = 0; d < size_; d += kCacheLine / sizeof(float)) prefetch(head, row * span_.stride + size_ + d);
    }
  }

  template <int Vectors>
  void attend_group(Size query) {
    const float* const queries = queries_ + query * size_;
    Vec tops[Vectors];
    for (int j = 0; j < Vectors; ++j) tops[j] = load(tops_ + query + j * kLanes);
    for_each_strip(count_, [&](auto rows, Size key) {
      constexpr int kHeight = decltype(rows)::value;
      if (query == 0) prefetch_next(span_.k, first_key_ + key, kHeight);
      if (query == (span_.queries > kPanel ? kPanel : 0)) prefetch_next(span_.v, first_key_ + key, kHeight);
      Vec sums[kHeight][Vectors] = {};
      add_products(sums, keys_ + key * padded_, padded_, 1, queries, size_);
      float* const scores = scores_ + key * kPanel;
      for_each_sum<kHeight, Vectors>([&](int i, int j) {
        store(scores + i * kPanel + j * kLanes, sums[i][j]);
        tops[j] = at_least(tops[j], sums[i][j]);
      });
    });
    if (span_.bias) add_bias(query, Vectors);
    float fades[kPanel];
    for (int j = 0; j < Vectors; ++j) {
      const Size first = query + j * kLanes;
      store(fades + j * kLanes, weigh(first, span_.bias ? highest_score(first) : tops[j]));
    }
    mix(query, fades);
  }

  void add_bias(Size first_query, Size vectors) {
    const int64_t* const keys = span_.key_positions + first_key_;
    if (span_.query_stride == 0) {
      for (Size key = 0; key < count_; ++key) {
        const float bias = span_.bias[keys[key]];
        for (Size j = 0; j < vectors; ++j) add_to(scores_ + key * kPanel + j * kLanes, splat(bias));
      }
      return;
    }
    const float* rows[kPanel];
    for (Size i = 0; i < vectors * kLanes; ++i) {
      const Size query = lesser(first_query + i, span_.queries - 1);
      rows[i] = span_.bias + span_.query_positions[query] * span_.query_stride;
    }
    for (Size key = 0; key < count_; key += kLanes) {
      const Size count = lesser(kLanes, count_ - key);
      bool is_run = count == kLanes;
      for (Size i = 1; is_run && i < kLanes; ++i) is_run = keys[key + i] == keys[key] + i;
      for (Size lane = 0; lane < vectors * kLanes; lane += kLanes) {
        float* const scores = scores_ + key * kPanel + lane;
        is_run ? add_square(rows + lane, keys[key], scores) : add_each(rows + lane, keys + key, count, scores);
      }
    }
  }

  static void add_to(float* sums, Vec x) { store(sums, load(sums) + x); }

  static void add_square(const float* const* rows, Size position, float* scores) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (Size i = 0; i < kLanes; ++i) square[i] = load(rows[i] + position);
    transpose_square(square);
#pragma GCC unroll 16
    for (Size i = 0; i < kLanes; ++i) add_to(scores + i * kPanel, square[i]);
  }

  static void add_each(const float* const* rows, const int64_t* positions, Size count, float* scores) {
    for (Size key = 0; key < count; ++key) {
      for (Size i = 0; i < kLanes; ++i) scores[key * kPanel + i] += rows[i][positions[key]];
    }
  }

  Vec highest_score(Size query) const {
    Vec top = load(tops_ + query);
    for (Size key = 0; key < count_; ++key) top = at_least(top, load(scores_ + key * kPanel + query % kPanel));
    return top;
  }

  // Turns one vector's scores into weights, and returns the factor for what earlier blocks gave.
  Vec weigh(Size query, Vec top) {
    const Exponentials f;
    float* const scores = scores_ + query % kPanel;
    const Size count = count_;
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

  void mix(Size query, const float* fades) {
    for_each_strip(lesser(kPanel, span_.queries - query), [&](auto rows, Size row) {
      constexpr int kHeight = decltype(rows)::value;
      const Size padded = padded_;
      if (first_key_ == 0) prefetch_next(span_.q, query + row, kHeight);
      if (first_key_ + count_ == span_.keys) prefetch_next(span_.y, query + row, kHeight);
      for (Size d = 0; d < padded; d += kPanel) {
        float* const mixed = mixed_ + (query + row) * padded + d;
        Vec sums[kHeight][2] = {};
        if (first_key_ > 0) {
          for_each_sum<kHeight, 2>([&](int i, int j) {
            sums[i][j] = load(mixed + i * padded + j * kLanes) * fades[row + i];
          });
        }
        add_products(sums, scores_ + row, 1, kPanel, values_ + d * kKeys, count_);
        for_each_sum<kHeight, 2>([&](int i, int j) { store(mixed + i * padded + j * kLanes, sums[i][j]); });
      }
    });
  }

  const AttentionSpan span_;
  const Size size_, padded_;  // of a head
  float* queries_;            // in panels
  float* mixed_;              // [query][padded_], not yet divided by `totals_`
  float *tops_, *totals_;     // by query
  Size first_key_ = 0, count_ = 0;  // The block in hand, and for it:
  float* keys_;                     // [key][padded_]
  float* values_;                   // in panels
  float* scores_;                   // of one group
};

inline void attend(const AttentionSpan& span) { Attender(span).run(); }

}  // namespace
}  // namespace onnxseq
