#include "kernels/attention/attention.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/memory.h"

namespace onnxseq {
namespace {

// Some queries of one sequence. Each of its heads is a job.
struct Queries {
  Size sequence, first_key;
  Size first, count;  // rows of q and y
  Size first_step;
  bool is_biased = true;
};

// A padding mask adds nothing at the positions that are left. Finding that out costs less than adding it.
bool is_unbiased(const AttentionCall& call, const Queries& queries) {
  const AttentionBias& bias = call.bias;
  if (!bias.values || bias.head_stride != 0) return !bias.values;
  const int64_t* const keys = bias.positions + queries.first_key;
  const auto [first, last] = std::minmax_element(keys, keys + call.lengths[queries.sequence]);
  for (Size i = 0; i < (bias.query_stride ? queries.count : 1); ++i) {
    const float* const row = bias.values + queries.sequence * bias.sequence_stride +
                             bias.positions[queries.first_step + i] * bias.query_stride;
    int others = 0;
    for (Size key = *first, end = *last; key <= end; ++key) others |= row[key] != 0;
    if (others) return false;
  }
  return true;
}

void attend_head(const Microkernels& micro, const AttentionCall& call, const Queries& queries, Size head) {
  const Size stride = call.heads * call.head_size, column = head * call.head_size;
  const Size query = queries.first * stride + column, key = queries.first_key * stride + column;
  AttentionSpan span{};
  span.queries = queries.count;
  span.keys = call.lengths[queries.sequence];
  span.head_size = call.head_size;
  span.stride = stride;
  span.scale = call.scale;
  span.q = call.q + query, span.k = call.k + key, span.v = call.v + key, span.y = call.y + query;
  if (const AttentionBias& bias = call.bias; queries.is_biased) {
    span.bias = bias.values + queries.sequence * bias.sequence_stride + head * bias.head_stride;
    span.key_positions = bias.positions + queries.first_key;
    span.query_positions = bias.positions + queries.first_step;
    span.query_stride = bias.query_stride;
  }
  constexpr Size kWidest = AttentionSpan::kWidest, kKeys = AttentionSpan::kKeys;
  const Size rows = 2 * round_up(span.queries, kWidest) + 2 * kKeys;
  span.scratch = thread_scratch(rows * (round_up(call.head_size, kWidest) + 1) + kKeys * kWidest);
  micro.attend(span);
}

std::vector<Queries> spans_of(const AttentionCall& call) {
  std::vector<Size> starts(call.batch + 1);
  std::partial_sum(call.lengths, call.lengths + call.batch, starts.begin() + 1);
  std::vector<Queries> spans;
  for (Size row = 0; row < call.queries;) {
    Size step = call.steps ? call.steps[row] : row;
    if (step < 0) step += starts.back();
    const auto end = std::upper_bound(starts.begin(), starts.end(), step);
    const Size count = call.steps ? 1 : std::min(*end - step, AttentionSpan::kMaxQueries);
    spans.push_back({end - starts.begin() - 1, end[-1], row, count, step});
    spans.back().is_biased = !is_unbiased(call, spans.back());
    row += count;
  }
  return spans;
}

}  // namespace

void attend(const Microkernels& micro, const AttentionCall& call, Threads& threads) {
  const std::vector<Queries> spans = spans_of(call);
  double pairs = 0;
  for (const Queries& span : spans) {
    pairs += static_cast<double>(round_up(span.count, micro.lanes) * call.lengths[span.sequence]);
  }
  // A thread takes all heads of a short span, whose rows it then reads whole.
  const Size count = static_cast<Size>(spans.size());
  const Size parts = count >= 8 * threads.width() ? 1 : call.heads;
  share_out(threads, count * parts, 2 * pairs * static_cast<double>(call.heads * call.head_size), [&](Size job) {
    const Size heads = call.heads / parts, first = job % parts * heads;
    for (Size head = first; head < first + heads; ++head) attend_head(micro, call, spans[job / parts], head);
  });
}

}  // namespace onnxseq
