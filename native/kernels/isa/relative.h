// DeBERTa's terms: a query, or a key, times the row of a table that their distance picks.
//
// Each is first multiplied by the rows that are in reach, as products[bucket][lane]. Where positions
// have no gaps, the scores' shares then lie on diagonals of those, and are moved a vector at a time.
#pragma once

#include "kernels/isa/scores.h"
#include "kernels/isa/strips.h"

namespace onnxseq {
namespace {

template <int Bit>
struct SecondWhere {
  static constexpr Size from(int lane) { return lane & Bit ? kLanes + lane : lane; }
};

// rows[r][lane] = rows[r + lane][lane], for the first `count` rows.
template <int Bit = kLanes / 2>
inline void skew(Vec* rows, Size count) {
  for (Size r = 0; r < count + Bit - 1; ++r) rows[r] = shuffle<SecondWhere<Bit>>(rows[r], rows[r + Bit]);
  if constexpr (Bit > 1) skew<Bit / 2>(rows, count);
}

class RelativeTerms {
 public:
  RelativeTerms(const AttentionSpan& span, float* scratch)
      : span_(span),
        table_size_(span.bucket_count * kPanel),
        of_queries_(scratch),
        of_keys_(of_queries_ + table_size_),
        panel_(of_keys_ + kKeys * span.bucket_count) {}

  // `rows` are the keys of a block, scaled.
  void take_keys(Range keys, const float* rows, Size stride) {
    block_ = keys;
    for (Size key = 0; span_.of_keys.table && key < keys.size(); key += kPanel) {
      const Size count = lesser(kPanel, keys.size() - key);
      for (Size lane = 0; lane < count; lane += kLanes) {
        transpose(rows + (key + lane) * stride, lesser(kLanes, count - lane), stride, span_.head_size, panel_ + lane);
      }
      const Range own{keys.first + key, keys.first + key + count};
      multiply(span_.of_keys, {0, span_.queries}, own, panel_, count, 1, products_of(own.first));
    }
  }

  void add(const Scores& scores, const float* queries) {
    const RelativeTerm &first = span_.of_queries, &second = span_.of_keys;
    const bool is_even = is_run(span_.query_positions, scores.queries) && is_run(span_.key_positions, block_);
    if (first.table) {
      multiply(first, scores.queries, scores.keys, queries, scores.queries.size(), span_.scale, of_queries_);
      is_even ? add_by_query(scores) : add_each(first.buckets, scores, 1, [&](Size) { return of_queries_; });
    }
    if (second.table) {
      is_even ? add_by_key(scores) : add_each(second.buckets, scores, 0, [&](Size key) { return products_of(key); });
    }
  }

 private:
  static constexpr Size kKeys = AttentionSpan::kKeys;

  static Range extent(const int64_t* numbers, Range places) {
    Range found{numbers[places.first], numbers[places.first] + 1};
    for (Size i = places.first; i < places.end; ++i) {
      found = {lesser(found.first, numbers[i]), greater(found.end, numbers[i] + 1)};
    }
    return found;
  }

  static Size row_of(const ByDistance<int64_t>& buckets, Size distance) {
    return buckets.entries[place_of(buckets, distance)] * kPanel;
  }

  float* products_of(Size key) const {
    return of_keys_ + (key - block_.first) / kPanel * table_size_ + (key - block_.first) % kPanel;
  }

  Size distance(Size query, Size key) const { return span_.query_positions[query] - span_.key_positions[key]; }

  void multiply(const RelativeTerm& term, Range queries, Range keys, const float* panel, Size lanes, float scale,
                float* products) const {
    const Range from = extent(span_.query_positions, queries), to = extent(span_.key_positions, keys);
    const Range buckets = extent(term.buckets.entries, {place_of(term.buckets, from.first - (to.end - 1)),
                                                        place_of(term.buckets, from.end - 1 - to.first) + 1});
    lanes > kLanes ? multiply<2>(term.table, buckets, panel, scale, products)
                   : multiply<1>(term.table, buckets, panel, scale, products);
  }

  template <int Vectors>
  void multiply(const float* table, Range buckets, const float* panel, float scale, float* products) const {
    for_each_strip(buckets.first, buckets.end, [&](auto rows, Size bucket) {
      constexpr int kHeight = decltype(rows)::value;
      Vec sums[kHeight][Vectors] = {};
      add_products(sums, table + bucket * span_.stride, span_.stride, 1, panel, span_.head_size);
      for_each_sum<kHeight, Vectors>(
          [&](int i, int j) { store(products + (bucket + i) * kPanel + j * kLanes, sums[i][j] * scale); });
    });
  }

  // Spare lanes get whatever the scratch held.
  void add_by_query(const Scores& scores) const {
    const ByDistance<int64_t> buckets = span_.of_queries.buckets;
    const Size count = scores.keys.size(), last = scores.keys.end - 1;
    Vec rows[kKeys + kLanes];
    for (Size lane = 0; lane < scores.queries.size(); lane += kLanes) {
      const Size least = distance(scores.queries.first + lane, last);
      for (Size r = 0; r < count + kLanes - 1; ++r) rows[r] = load(of_queries_ + row_of(buckets, least + r) + lane);
      skew(rows, count);
      for (Size r = 0; r < count; ++r) add_to(scores.of(last - r) + lane, rows[r]);
    }
  }

  void add_by_key(const Scores& scores) const {
    const ByDistance<int64_t> buckets = span_.of_keys.buckets;
    const Size width = scores.width(), first = scores.keys.first - (scores.keys.first - block_.first) % kLanes;
    Vec rows[kPanel + kLanes];
    for (Size key = first; key < scores.keys.end; key += kLanes) {
      const float* const products = products_of(key);
      const Size most = distance(scores.queries.first, key) + width - 1;
      for (Size r = 0; r < width + kLanes - 1; ++r) rows[r] = load(products + row_of(buckets, most - r));
      skew(rows, width);
      for (Size lane = 0; lane < width; lane += kLanes) {
        Vec square[kLanes];
        for (Size i = 0; i < kLanes; ++i) square[i] = rows[width - 1 - lane - i];
        transpose_square(square);
        for (Size own = greater(key, scores.keys.first); own < lesser(key + kLanes, scores.keys.end); ++own) {
          add_to(scores.of(own) + lane, square[own - key]);
        }
      }
    }
  }

  template <typename Products>
  void add_each(const ByDistance<int64_t>& buckets, const Scores& scores, Size lane_stride, Products products) const {
    for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
      for (Size i = 0; i < scores.queries.size(); ++i) {
        scores.of(key)[i] += products(key)[row_of(buckets, distance(scores.queries.first + i, key)) + i * lane_stride];
      }
    }
  }

  const AttentionSpan& span_;
  const Size table_size_;
  float *const of_queries_, *const of_keys_, *const panel_;
  Range block_{};
};

}  // namespace
}  // namespace onnxseq
