#include "kernels/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/gemm/matrix.h"

namespace onnxseq {
namespace {

// Queries are taken this many at a time, so scratch memory is linear in a sequence's length.
constexpr Size kQueries = 24;

// One thread's scratch, and the work on one head of one sequence.
class Worker {
 public:
  Worker(const Microkernels& micro, const AttentionCall& call, Size longest)
      : micro_(micro),
        call_(call),
        stride_(call.heads * call.head_size),
        width_(round_up(call.head_size, micro.lanes)),
        most_keys_(round_up(longest, micro.lanes)),
        keys_(round_up(longest, 2 * micro.lanes) * call.head_size),
        values_(longest * round_up(width_, 2 * micro.lanes)),
        scores_(kQueries * most_keys_),
        mixed_(kQueries * width_),
        bias_(most_keys_),
        zeros_(std::max(most_keys_, width_)) {}

  void run(Size sequence, Size first_step, Size head) {
    const Size length = call_.lengths[sequence], columns = round_up(length, micro_.lanes);
    const Size origin = first_step * stride_ + head * call_.head_size;
    repack(call_.k + origin, call_.v + origin, length, columns);
    std::fill_n(bias_.data(), length, 0.f);
    std::fill_n(bias_.data() + length, columns - length, -std::numeric_limits<float>::infinity());

    for (Size first = 0; first < length; first += kQueries) {
      const Size count = std::min(kQueries, length - first);
      const float* rows[kQueries];
      float factors[kQueries];
      for (Size i = 0; i < count; ++i) rows[i] = call_.q + origin + (first + i) * stride_;
      micro_.multiply({count, call_.head_size, columns, rows, keys_.data(), zeros_.data(), 0,
                       scores_.data(), columns, false});
      for (Size i = 0; i < count; ++i) {
        if (call_.bias.values && (first + i == 0 || call_.bias.query_stride)) {
          gather_bias(sequence, first_step, head, first + i);
        }
        float* scores = scores_.data() + i * columns;
        factors[i] = micro_.softmax(scores, bias_.data(), call_.scale, columns);
        rows[i] = scores;
      }
      micro_.multiply({count, length, width_, rows, values_.data(), zeros_.data(), 0,
                       mixed_.data(), width_, false});
      for (Size i = 0; i < count; ++i) {
        float* y = call_.y + origin + (first + i) * stride_;
        for (Size d = 0; d < call_.head_size; ++d) y[d] = mixed_[i * width_ + d] * factors[i];
      }
    }
  }

 private:
  // Lays k transposed, and v, out in the panels that Microkernels::multiply reads.
  void repack(const float* k, const float* v, Size length, Size columns) {
    const Size lanes = micro_.lanes, size = call_.head_size;
    const Size pair = 2 * lanes, last = (length - 1) / pair * pair;
    if (columns > length) std::fill_n(keys_.data() + last * size, pair * size, 0.f);
    for (Size first = 0; first < length; first += lanes) {
      float* key = keys_.data() + panel_start(first, size, lanes);
      for (Size lane = 0; lane < std::min(lanes, length - first); ++lane, ++key, k += stride_) {
        for (Size d = 0; d < size; ++d) key[d * pair] = k[d];
      }
    }
    // Lanes beyond the head's size keep whatever they held: their results are never read.
    for (Size d = 0; d < size; d += lanes) {
      const Size count = std::min(lanes, size - d);
      float* const panel = values_.data() + panel_start(d, length, lanes);
      for (Size step = 0; step < length; ++step) {
        const float* from = v + step * stride_ + d;
        float* to = panel + step * pair;
        Size i = 0;  // Copies of a fixed size are inlined, where one of `count` would be a call.
        for (; i + 4 <= count; i += 4) std::memcpy(to + i, from + i, 4 * sizeof(float));
        for (; i < count; ++i) to[i] = from[i];
      }
    }
  }

  void gather_bias(Size sequence, Size first_step, Size head, Size query) {
    const AttentionBias& bias = call_.bias;
    const int64_t* positions = bias.positions + first_step;
    const float* row = bias.values + sequence * bias.sequence_stride + head * bias.head_stride +
                       positions[query] * bias.query_stride;
    for (Size key = 0; key < call_.lengths[sequence]; ++key) bias_[key] = row[positions[key]];
  }

  const Microkernels& micro_;
  const AttentionCall& call_;
  const Size stride_, width_, most_keys_;
  std::vector<float> keys_, values_, scores_, mixed_, bias_, zeros_;
};

}  // namespace

void attend(const Microkernels& micro, const AttentionCall& call, Threads& threads) {
  std::vector<Size> starts(call.batch);
  Size total = 0, longest = 0;
  double pairs = 0;
  for (Size i = 0; i < call.batch; ++i) {
    starts[i] = total;
    total += call.lengths[i];
    longest = std::max<Size>(longest, call.lengths[i]);
    pairs += static_cast<double>(call.lengths[i]) * static_cast<double>(call.lengths[i]);
  }
  if (total == 0) return;

  const Size jobs = call.batch * call.heads;
  const double worth = 2 * pairs * static_cast<double>(call.heads * call.head_size) / kWorkPerTask;
  const double most = static_cast<double>(std::min(jobs, threads.width()));
  std::atomic<Size> next{0};
  threads.run(static_cast<Size>(std::max(1.0, std::min(worth, most))), [&](Size) {
    [[maybe_unused]] const FlushSubnormals flush;
    Worker worker(micro, call, longest);
    for (Size job = next++; job < jobs; job = next++) {
      const Size sequence = job / call.heads;
      if (call.lengths[sequence] > 0) worker.run(sequence, starts[sequence], job % call.heads);
    }
  });
}

}  // namespace onnxseq
