#include "kernels/attention/attention.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "kernels/memory.h"

namespace onnxseq {
namespace {

constexpr Size kWidest = AttentionSpan::kWidest, kKeys = AttentionSpan::kKeys;

template <typename T>
void advance(T*& pointer, Size offset) {
  if (pointer) pointer += offset;
}

// A padding mask adds nothing at the positions that are left. Finding that out costs less than adding it.
bool is_unbiased(const AttentionSpan& span) {
  const auto [first, last] = std::minmax_element(span.key_positions, span.key_positions + span.keys);
  for (Size i = 0; span.keys && i < (span.query_stride ? span.queries : 1); ++i) {
    const float* const row = span.bias + span.query_positions[i] * span.query_stride;
    int others = 0;
    for (Size key = *first, end = *last; key <= end; ++key) others |= row[key] != 0;
    if (others) return false;
  }
  return true;
}

// The first head of some queries of one sequence.
AttentionSpan span_of(const AttentionCall& call, Size sequence, Size first_key, Size first, Size count) {
  AttentionSpan span = call.whole;
  span.queries = count, span.keys = call.lengths[sequence];
  advance(span.q, first * span.stride), advance(span.y, first * span.stride);
  advance(span.k, first_key * span.key_stride), advance(span.v, first_key * span.key_stride);
  advance(span.query_positions, first), advance(span.ranges, 2 * first);
  advance(span.key_positions, first_key), advance(span.open_keys, first_key);
  span.bias = call.bias.values, span.query_stride = call.bias.query_stride;
  advance(span.bias, sequence * call.bias.sequence_stride);
  span.draws_stride = static_cast<uint64_t>(call.heads) << 32;
  span.draws.stream += first * span.draws_stride + first_key;
  AttentionGradients& to = span.gradients;
  advance(to.dy, first * span.stride), advance(to.dq, first * span.stride);
  advance(to.dk, first_key * span.key_stride), advance(to.dv, first_key * span.key_stride);
  advance(to.d_bias, sequence * call.bias.sequence_stride);
  if (span.bias && call.bias.head_stride == 0 && is_unbiased(span)) span.bias = nullptr;
  return span;
}

std::vector<AttentionSpan> spans_of(const AttentionCall& call) {
  std::vector<Size> starts(call.batch + 1);
  std::partial_sum(call.lengths, call.lengths + call.batch, starts.begin() + 1);
  std::vector<AttentionSpan> spans;
  for (Size row = 0, sequence = 0; row < call.whole.queries; row += spans.back().queries) {
    Size end = row + 1;
    const Size limit = std::min(call.whole.queries, row + AttentionSpan::kMaxQueries);
    if (call.owners) {
      for (sequence = call.owners[row]; end < limit && call.owners[end] == sequence;) ++end;
    } else {
      while (starts[sequence + 1] <= row) ++sequence;
      end = std::min(limit, starts[sequence + 1]);
    }
    spans.push_back(span_of(call, sequence, starts[sequence], row, end - row));
  }
  return spans;
}

AttentionSpan at_head(const AttentionCall& call, AttentionSpan span, Size head) {
  const Size column = head * span.head_size, key_column = head / (call.heads / call.key_heads) * span.head_size;
  advance(span.q, column), advance(span.y, column), advance(span.k, key_column), advance(span.v, key_column);
  advance(span.of_queries.table, column), advance(span.of_keys.table, column);
  advance(span.bias, head * call.bias.head_stride);
  advance(span.distance_bias.entries, head * call.distance_stride);
  span.draws.stream += static_cast<uint64_t>(head) << 32;
  AttentionGradients& to = span.gradients;
  advance(to.dy, column), advance(to.dq, column), advance(to.dk, key_column), advance(to.dv, key_column);
  advance(to.d_bias, head * call.bias.head_stride), advance(to.d_distance_bias, head * call.distance_stride);
  return span;
}

void attend_head(const Microkernels& micro, AttentionSpan span) {
  const Size rows = 2 * round_up(span.queries, kWidest) + 2 * kKeys + kWidest;
  span.scratch = thread_scratch(rows * (round_up(span.head_size, kWidest) + 1) +
                                (kKeys + kWidest) * (span.bucket_count + kWidest));
  span.skips = true;
  // Shut keys have weight only for a query that has nothing better.
  if (micro.attend(span) <= span.fill / 2 && span.ranges) {
    span.skips = false;
    micro.attend(span);
  }
}

// Of one product of the queries with their keys.
double multiply_adds(const Microkernels& micro, const AttentionCall& call, const std::vector<AttentionSpan>& spans) {
  double pairs = 0;
  for (const AttentionSpan& span : spans) pairs += static_cast<double>(round_up(span.queries, micro.lanes) * span.keys);
  return pairs * static_cast<double>(call.whole.stride);
}

}  // namespace

void attend(const Microkernels& micro, const AttentionCall& call, Threads& threads) {
  const std::vector<AttentionSpan> spans = spans_of(call);
  // A thread takes all heads of a short span, whose rows it then reads whole.
  const Size count = static_cast<Size>(spans.size());
  const Size parts = count >= 8 * threads.width() ? 1 : call.heads;
  share_out(threads, count * parts, 2 * multiply_adds(micro, call, spans), [&](Size job) {
    const Size heads = call.heads / parts, first = job % parts * heads;
    for (Size head = first; head < first + heads; ++head) attend_head(micro, at_head(call, spans[job / parts], head));
  });
}

void attend_backward(const Microkernels& micro, const AttentionCall& call, Threads& threads) {
  const std::vector<AttentionSpan> spans = spans_of(call);
  // Whatever adds to one sum is one job, so that the order is the same on any number of threads.
  const AttentionGradients& to = call.whole.gradients;
  std::map<const float*, std::vector<const AttentionSpan*>> by_sums;
  for (const AttentionSpan& span : spans) {
    if (span.keys > 0) by_sums[to.d_bias || to.d_distance_bias ? nullptr : span.k].push_back(&span);
  }
  std::vector<const std::vector<const AttentionSpan*>*> groups;
  for (const auto& entry : by_sums) groups.push_back(&entry.second);
  const bool heads_share = (to.d_bias && !call.bias.head_stride) || (to.d_distance_bias && !call.distance_stride);
  const Size count = static_cast<Size>(groups.size());
  const Size parts = heads_share || count >= 8 * threads.width() ? 1 : call.key_heads;
  share_out(threads, count * parts, 5 * multiply_adds(micro, call, spans), [&](Size job) {
    const Size heads = call.heads / parts, first = job % parts * heads;
    for (const AttentionSpan* whole : *groups[job / parts]) {
      for (Size head = first; head < first + heads; ++head) {
        AttentionSpan span = at_head(call, *whole, head);
        span.scratch = thread_scratch((span.keys + kWidest) * (span.head_size + 5 * kWidest));
        micro.attend_backward(span);
      }
    }
  });
}

}  // namespace onnxseq
