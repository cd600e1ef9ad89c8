// What attention does to the products of a group of queries with some keys, before the softmax.
#pragma once

#include "kernels/dropout/draws.h"
#include "kernels/isa/functions.h"
#include "kernels/isa/panels.h"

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

inline bool is_run(const int64_t* positions, Range places) {
  bool holds = true;
  for (Size i = places.first + 1; i < places.end; ++i) holds &= positions[i] == positions[i - 1] + 1;
  return holds;
}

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
    const bool is_square = count == kLanes && is_run(keys, {key, key + count});
    for (Size lane = 0; lane < width; lane += kLanes) {
      float* const sums = scores.of(key) + lane;
      is_square ? add_square(rows + lane, keys[key], sums) : add_each(rows + lane, keys + key, count, sums);
    }
  }
}

inline void add_distance_bias(const Scores& scores, const AttentionSpan& span) {
  const ByDistance<float> bias = span.distance_bias;
  const int64_t* const positions = span.query_positions + scores.queries.first;
  const Size count = scores.queries.size(), width = scores.width();
  const bool is_even = is_run(positions, {0, count});
  for (Size key = scores.keys.first; key < scores.keys.end; ++key) {
    const Size position = span.key_positions[key], distance = positions[0] - position;
    float* const sums = scores.of(key);
    if (is_even && distance >= -bias.reach && distance + width - 1 <= bias.reach) {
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

// All that follows the products. Returns whether any key was shut.
inline bool bias_and_shut(const Scores& scores, const AttentionSpan& span) {
  if (span.distance_bias.entries) add_distance_bias(scores, span);
  if (span.bias) add_bias(scores, span);
  return (span.ranges || span.open_keys) && shut_keys(scores, span);
}

__attribute__((noinline)) void drop_weights(const Scores& weights, const AttentionSpan& span) {
  const Draws draws = span.draws;
  const uint64_t stride = span.draws_stride;
  for (Size key = weights.keys.first; key < weights.keys.end; ++key) {
    float* const row = weights.of(key);
    uint64_t index = weights.queries.first * stride + key;
    for (Size i = 0; i < weights.queries.size(); ++i, index += stride) row[i] = dropped(draws, index, row[i]);
  }
}

// From the first key that any of these queries has in its range, to the last.
inline Range keys_in_range(const AttentionSpan& span, Range queries) {
  Range reach{span.keys, 0};
  for (Size query = queries.first; query < queries.end; ++query) {
    const Size first = span.ranges[2 * query], end = span.ranges[2 * query + 1];
    if (first < end) reach = {lesser(reach.first, first), greater(reach.end, end)};
  }
  return reach;
}

}  // namespace
}  // namespace onnxseq
