#include "kernels/dense/dense.h"

#include <utility>

namespace onnxseq {
namespace {

// Each chunk reads all of the weights, so a smaller one waits for memory. A larger one leaves the cache.
constexpr Size kChunkRows = 96;
// With fewer rows than this for each thread, threads share the columns, and so each read a part.
constexpr Size kFewRows = 48;

// The extra cache line keeps rows of a power-of-two size out of each other's cache sets.
Size scratch_stride(const Matrix& matrix) { return round_up(matrix.padded_columns(), 16) + 16; }

// Its steps may each be cut into parts by columns, for threads that run them at once.
class Chunk {
 public:
  Chunk(const Microkernels& micro, const DenseCall& call, Size first, Size rows, Size parts)
      : micro_(micro), call_(call), first_(first), rows_(rows), parts_(parts) {
    const Size hidden = call.up ? scratch_stride(*call.up) : 0;
    Size width = call.gate ? 2 * hidden : hidden;
    for (Size i = 0; i < call.outputs; ++i) width += is_whole(i) ? 0 : scratch_stride(*call.matrices[i]);
    float* scratch = thread_scratch(rows * width);
    const auto take = [&](Size stride) { return Rows{std::exchange(scratch, scratch + rows * stride), stride}; };
    hidden_ = take(hidden);
    gated_ = take(call.gate ? hidden : 0);
    for (Size i = 0; i < call.outputs; ++i) sums_[i] = is_whole(i) ? y(i) : take(scratch_stride(*call.matrices[i]));

    const Size depth = (call.up ? call.up : call.matrices[0])->depth();
    for (Size i = 0; i < rows; ++i) {
      x_rows_[i] = call.x + (first + i) * depth;
      hidden_rows_[i] = hidden_[i];
    }
  }

  void compute_hidden(Size part) const {
    Operand x{x_rows_, rows_};
    const Size columns = call_.up->padded_columns();
    const Finish activate{call_.activation, nullptr, nullptr, hidden_.data, hidden_.stride, columns};
    multiply(call_.gate ? *call_.gate : *call_.up, x, hidden_, activate, part);
    if (!call_.gate) return;
    const Finish gate{Activation::kNone, hidden_.data, nullptr, hidden_.data, hidden_.stride, columns};
    multiply(*call_.up, x, gated_, gate, part);
  }

  void compute_outputs(Size part) const {
    Operand a{call_.up ? hidden_rows_ : x_rows_, rows_};
    const Activation activation = call_.up ? Activation::kNone : call_.activation;
    for (Size i = 0; i < call_.outputs; ++i) {
      const Rows to = y(i);
      const float* const residual = call_.residual ? call_.residual + first_ * to.stride : nullptr;
      multiply(*call_.matrices[i], a, sums_[i], {activation, nullptr, residual, to.data, to.stride, to.stride}, part);
    }
  }

  void normalise() const {
    const Rows to = y(0);
    for (Size i = 0; call_.norm && i < rows_; ++i) micro_.normalise(*call_.norm, to[i], nullptr, to.stride, to[i]);
  }

 private:
  // Whether the output is of whole vectors, so that it can hold its own sums.
  bool is_whole(Size output) const {
    return call_.matrices[output]->block_size() == call_.matrices[output]->padded_columns();
  }

  Rows y(Size output) const {
    const Size width = call_.matrices[output]->block_size();
    return {call_.y[output] + first_ * width, width};
  }

  void multiply(const Matrix& matrix, Operand& a, Rows sums, const Finish& finish, Size part) const {
    constexpr Size kStep = Multiplication::kColumnStep;
    const Size columns = matrix.padded_columns(), steps = round_up(columns, kStep) / kStep;
    const Size first = steps * part / parts_ * kStep;
    const Size end = std::min(steps * (part + 1) / parts_ * kStep, columns);
    if (first >= end) return;
    const bool is_plain = finish.activation == Activation::kNone && !finish.residual && finish.to == sums.data;
    matrix.multiply(a, {matrix.bias(), 0, sums, first, end, false, true, is_plain ? nullptr : &finish});
  }

  const Microkernels& micro_;
  const DenseCall& call_;
  const Size first_, rows_, parts_;
  Rows hidden_, gated_, sums_[DenseCall::kMaxOutputs];
  const float *x_rows_[kChunkRows], *hidden_rows_[kChunkRows];
};

double multiply_adds(const DenseCall& call) {
  const auto size = [](const Matrix* matrix) {
    return matrix ? static_cast<double>(matrix->depth()) * static_cast<double>(matrix->block_size()) : 0;
  };
  double weights = size(call.up) + size(call.gate);
  for (Size i = 0; i < call.outputs; ++i) weights += size(call.matrices[i]);
  return weights * static_cast<double>(std::max<Size>(call.rows, 4));  // Reading them takes that long.
}

}  // namespace

void run_dense(const Microkernels& micro, const DenseCall& call, Threads& threads) {
  if (call.rows == 0) return;
  const double work = multiply_adds(call);
  const Size width = threads_for(threads, work);
  const bool by_columns = width > 1 && call.rows < kFewRows * width;

  // Chunks are of whole tiles, and as even as that allows. Each thread gets as many.
  const Size tile = micro.tile_rows, tiles = round_up(call.rows, tile) / tile;
  const Size chunks = round_up(round_up(call.rows, kChunkRows) / kChunkRows, by_columns ? 1 : width);
  const auto chunk_at = [&](Size index, Size parts) {
    const Size first = tiles * index / chunks * tile;
    const Size end = std::min(tiles * (index + 1) / chunks * tile, call.rows);
    return Chunk(micro, call, first, end - first, parts);
  };
  if (!by_columns) {
    return share_out(threads, chunks, work, [&](Size index) {
      const Chunk chunk = chunk_at(index, 1);
      if (call.up) chunk.compute_hidden(0);
      chunk.compute_outputs(0);
      chunk.normalise();
    });
  }
  [[maybe_unused]] const FlushSubnormals flush;
  for (Size index = 0; index < chunks; ++index) {
    const Chunk chunk = chunk_at(index, width);
    if (call.up) share_out(threads, width, work, [&](Size part) { chunk.compute_hidden(part); });
    share_out(threads, width, work, [&](Size part) { chunk.compute_outputs(part); });
    chunk.normalise();
  }
}

void normalise_rows(const Microkernels& micro, const Normalisation& norm, const float* x,
                    const float* residual, Size rows, Size width, float* y, Threads& threads) {
  constexpr Size kRows = 16;
  const double work = 8 * static_cast<double>(rows) * static_cast<double>(width);
  share_runs(threads, rows, kRows, work, [&](Size first, Size end) {
    for (Size row = first; row < end; ++row) {
      const Size at = row * width;
      micro.normalise(norm, x + at, residual ? residual + at : nullptr, width, y + at);
    }
  });
}

}  // namespace onnxseq
