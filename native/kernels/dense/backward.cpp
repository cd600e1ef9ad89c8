#include "kernels/dense/backward.h"

#include "kernels/gemm/float_matrix.h"

namespace onnxseq {
namespace {

constexpr Size kChunkColumns = 96;  // of `a`. They become the rows of a product, as in dense.cpp.
constexpr Size kSummedRows = 64;    // Sums of these few are added up in turn, which keeps rounding small.

void add_row(const float* row, Size width, float* sums) {
#pragma omp simd
  for (Size j = 0; j < width; ++j) sums[j] += row[j];
}

}  // namespace

void multiply_columns(const Microkernels& micro, const float* a, Size a_width, const float* b, Size b_width,
                      Size rows, float* to, Threads& threads) {
  if (rows == 0) return void(std::fill_n(to, a_width * b_width, 0.f));
  const Size padded = round_up(b_width, micro.lanes);
  Buffer<float> spare(padded == b_width ? 0 : a_width * padded);
  const Rows sums{padded == b_width ? to : spare.data(), padded};
  const Size slices = round_up(rows, FloatMatrix::kDeepestSlice) / FloatMatrix::kDeepestSlice;
  for (Size slice = 0; slice < slices; ++slice) {
    const Size row = rows * slice / slices, depth = rows * (slice + 1) / slices - row;
    const FloatMatrix matrix = FloatMatrix::of_rows(micro, b + row * b_width, depth, b_width);
    const double work = static_cast<double>(depth) * static_cast<double>(a_width * b_width);
    share_runs(threads, a_width, kChunkColumns, work, [&](Size first, Size end) {
      const Size count = end - first, stride = round_up(depth, 32) + 16;  // an odd number of cache lines
      const Rows turned{thread_scratch(count * stride), stride}, own{sums[first], padded};
      micro.transpose_rows(a + row * a_width + first, depth, a_width, count, turned.data, stride);
      const float* columns[kChunkColumns];
      for (Size i = 0; i < count; ++i) columns[i] = turned[i];
      Operand operand{columns, count};
      matrix.multiply(operand, {slice ? own.data : matrix.bias(), slice ? padded : 0, own, 0, padded, false, true});
    });
  }
  for (Size i = 0; padded != b_width && i < a_width; ++i) std::copy_n(sums[i], b_width, to + i * b_width);
}

void sum_columns(const float* x, Size rows, Size width, float* sums) {
  float* const part = thread_scratch(width);
  std::fill_n(sums, width, 0.f);
  for (Size first = 0; first < rows; first += kSummedRows) {
    std::fill_n(part, width, 0.f);
    for (Size row = first; row < std::min(rows, first + kSummedRows); ++row) add_row(x + row * width, width, part);
    add_row(part, width, sums);
  }
}

void sum_by_index(const float* x, const int64_t* indices, Size count, Size width, float* sums, Size rows) {
  std::fill_n(sums, rows * width, 0.f);
  for (Size i = 0; i < count; ++i) add_row(x + i * width, width, sums + (indices[i] + (indices[i] < 0) * rows) * width);
}

void normalise_backward(const Microkernels& micro, const NormBackward& call, Threads& threads) {
  const Size width = call.width, parts = round_up(call.rows, kSummedRows) / kSummedRows;
  Buffer<float> d_scales(parts * width), d_biases(parts * width);
  const double work = 16 * static_cast<double>(call.rows) * static_cast<double>(width);
  share_runs(threads, call.rows, kSummedRows, work, [&](Size first, Size end) {
    const Size part = first / kSummedRows * width;
    for (Size at = first * width; at < end * width; at += width) {
      micro.normalise_backward(call.norm, call.dy + at, call.x + at, call.residual ? call.residual + at : nullptr,
                               width, call.dx + at, d_scales.data() + part, d_biases.data() + part);
    }
  });
  sum_columns(d_scales.data(), parts, width, call.d_scale);
  sum_columns(d_biases.data(), parts, width, call.d_bias);
}

}  // namespace onnxseq
