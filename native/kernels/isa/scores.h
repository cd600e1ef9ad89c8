// What attention does to the products of a group of queries with some keys, before the softmax.
#pragma once

#include "kernels/isa/functions.h"
#include "kernels/isa/strips.h"

namespace onnxseq {
namespace {

struct Range {
  Size first, end;
  Size size() const { return end - first; }
};

// A key's scores are `kPanel` floats, with the queries along the lanes.
struct Scores {
  Range queries, keys;
  float* values;

  float* of(Size key) const { return values + (key - keys.first) * kPanel; }
  Size width() const { return queries.size() > kLanes ? kPanel : kLanes; }
  // Spare lanes repeat the last query.
  Size query_at(Size lane) const { return lesser(queries.first + lane, queries.end - 1); }
};

template <typename T>
Size place_of(const ByDistance<T>& table, Size distance) {
  return lesser(greater(distance, -table.reach), table.reach) + table.reach;
}

inline void add_to(float* sums, Vec x) { store(sums, load(sums) + x); }

// DeBERTa's terms. Only the buckets that are in reach get a product.
class RelativeTerms {
 public:
  RelativeTerms(const AttentionSpan& span, float* scratch)
      : span_(span),
        table_size_(span.bucket_count * kPanel),
        of_queries_(scratch),
        of_keys_(of_queries_ + table_size_),
        panel_(of_keys_ + AttentionSpan::kKeys * span.bucket_count) {}

  // `rows` are the keys of a block, scaled.
  void take_keys(Range keys, const float* rows, Size stride) {
    first_key_ = keys.first;
    for (Size key = 0; span_.of_keys.table && key < keys.size(); key += kPanel) {
      const Size count = lesser(kPanel, keys.size() - key);
      for (Size lane = 0; lane < count; lane += kLanes) {
        transpose(rows + (key + lane) * stride, lesser(kLanes, count - lane), stride, span_.head_size, panel_ + lane);
      }
      const Range own{keys.first + key, keys.first + key + count};
      multiply(span_.of_keys, {0, span_.queries}, own, panel_, count, 1, of_keys_ + key / kPanel * table_size_);
    }
  }

  void add(const Scores& scores, const float* queries) {
    const RelativeTerm &first = span_.of_queries, &second = span_.of_keys;
    if (first.table) {
      multiply(first, scores.queries, scores.keys, queries, scores.queries.size(), span_.scale, of_queries_);
      gather(first.buckets, scores, 1, [&](Size) { return of_queries_; });
    }
    if (second.table) {
      gather(second.buckets, scores, 0, [&](Size key) {
        return of_keys_ + (key - first_key_) / kPanel * table_size_ + (key - first_key_) % kPanel;
      });
    }
  }

 private:
  static Range extent(const int64_t* numbers, Range places) {
    Range found{numbers[places.first], numbers[places.first] + 1};
    for (Size i = places.first; i < places.end; ++i) {
      found = {lesser(found.first, numbers[i]), greater(found.end, numbers[i] + 1)};
    }
    return found;
  }

  // products[bucket][lane]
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

  template <typename Products>
  ONNXSEQ_INLINE void gather(const ByDistance<int64_t> buckets, const Scores& scores, Size lane_stride,
                             Products products_of) const {
    const int64_t* const positions = span_.query_positions + scores.queries.first;
    const Size count = scores.queries.size();
    const Range from = extent(span_.query_positions, scores.queries);
    for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
      const Size position = span_.key_positions[key];
      const float* const products = products_of(key);
      float* const sums = scores.of(key);
      const auto add_each = [&](auto place) {
#pragma GCC unroll 4
        for (Size i = 0; i < count; ++i) {
          sums[i] += products[buckets.entries[place(positions[i] - position)] * kPanel + i * lane_stride];
        }
      };
      if (from.first - position >= -buckets.reach && from.end - 1 - position <= buckets.reach) {
        add_each([&](Size distance) { return distance + buckets.reach; });
      } else {
        add_each([&](Size distance) { return place_of(buckets, distance); });
      }
    }
  }

  const AttentionSpan& span_;
  const Size table_size_;
  float *const of_queries_, *const of_keys_, *const panel_;
  Size first_key_ = 0;
};

inline void cap_scores(const Scores& scores, float cap) {
  const Activations f;
  for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
    float* const row = scores.of(key);
    for (Size lane = 0; lane < scores.width(); lane += kLanes) store(row + lane, cap * f.tanh(load(row + lane)));
  }
}

inline void add_square(const float* const* rows, Size position, float* scores) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (Size i = 0; i < kLanes; ++i) square[i] = load(rows[i] + position);
  transpose_square(square);
#pragma GCC unroll 16
  for (Size i = 0; i < kLanes; ++i) add_to(scores + i * kPanel, square[i]);
}

inline void add_each(const float* const* rows, const int64_t* positions, Size count, float* scores) {
  for (Size key = 0; key < count; ++key) {
    for (Size i = 0; i < kLanes; ++i) scores[key * kPanel + i] += rows[i][positions[key]];
  }
}

inline void add_bias(const Scores& scores, const AttentionSpan& span) {
  const int64_t* const keys = span.key_positions;
  const Size width = scores.width();
  if (span.query_stride == 0) {
    for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
      for (Size lane = 0; lane < width; lane += kLanes) add_to(scores.of(key) + lane, splat(span.bias[keys[key]]));
    }
    return;
  }
  const float* rows[kPanel];
  for (Size i = 0; i < width; ++i) rows[i] = span.bias + span.query_positions[scores.query_at(i)] * span.query_stride;
  for (Size key = scores.keys.first; key < scores.keys.end; key += kLanes) {
    const Size count = lesser(kLanes, scores.keys.end - key);
    bool is_run = count == kLanes;
    for (Size i = 1; is_run && i < kLanes; ++i) is_run = keys[key + i] == keys[key] + i;
    for (Size lane = 0; lane < width; lane += kLanes) {
      float* const sums = scores.of(key) + lane;
      is_run ? add_square(rows + lane, keys[key], sums) : add_each(rows + lane, keys + key, count, sums);
    }
  }
}

inline void add_distance_bias(const Scores& scores, const AttentionSpan& span) {
  const ByDistance<float> bias = span.distance_bias;
  const int64_t* const positions = span.query_positions + scores.queries.first;
  const Size count = scores.queries.size(), width = scores.width();
  bool is_run = true;
  for (Size i = 1; i < count; ++i) is_run &= positions[i] == positions[0] + i;
  for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
    const Size position = span.key_positions[key], distance = positions[0] - position;
    float* const sums = scores.of(key);
    if (is_run && distance >= -bias.reach && distance + width - 1 <= bias.reach) {
      const float* const entries = bias.entries + bias.reach + distance;
      for (Size lane = 0; lane < width; lane += kLanes) add_to(sums + lane, load(entries + lane));
    } else {
      for (Size i = 0; i < count; ++i) sums[i] += bias.entries[place_of(bias, positions[i] - position)];
    }
  }
}

// Returns whether any key was shut.
inline bool shut_keys(const Scores& scores, const AttentionSpan& span) {
  SignedWords firsts[2] = {}, ends[2] = {};  // from the first of these keys
  Range open_to_all = scores.keys;
  for (Size lane = 0; lane < scores.width(); ++lane) {
    const int64_t* const own = span.ranges ? span.ranges + 2 * scores.query_at(lane) : nullptr;
    const Range range = own ? Range{own[0], own[1]} : scores.keys;
    const auto here = [&](Size key) { return lesser(greater(key - scores.keys.first, 0), scores.keys.size()); };
    firsts[lane / kLanes][lane % kLanes] = static_cast<int32_t>(here(range.first));
    ends[lane / kLanes][lane % kLanes] = static_cast<int32_t>(here(range.end));
    open_to_all = {greater(open_to_all.first, range.first), lesser(open_to_all.end, range.end)};
  }
  bool is_any_shut = false;
  for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
    const bool is_open = !span.open_keys || span.open_keys[key];
    if (is_open && key >= open_to_all.first && key < open_to_all.end) continue;
    is_any_shut = true;
    const int32_t number = is_open ? static_cast<int32_t>(key - scores.keys.first) : -1;
    for (Size j = 0; j * kLanes < scores.width(); ++j) {
      const Vec score = load(scores.of(key) + j * kLanes);
      const Vec shut = span.replaces ? splat(span.fill) : score + span.fill;
      store(scores.of(key) + j * kLanes, ((number >= firsts[j]) & (number < ends[j])) ? score : shut);
    }
  }
  return is_any_shut;
}

}  // namespace
}  // namespace onnxseq
