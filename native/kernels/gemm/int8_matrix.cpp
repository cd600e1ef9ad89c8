#include "kernels/gemm/int8_matrix.h"

#include <algorithm>

namespace onnxseq {

Int8Matrix::Int8Matrix(const Microkernels& micro, const SourceRows<int8_t>& source, const float* scales)
    : Matrix(micro, source.blocks, source.block_size, source.depth),
      padded_depth_(round_up(depth_, 16)),
      own_panels_(round_up(columns_, kInt8Panel) * padded_depth_),
      panels_(own_panels_.data()),
      scales_(columns_) {
  const Size depth = depth_;
  for (Size block = 0; block < source.blocks; ++block) {
    for (Size row = 0; row < block_size_; ++row) {
      const Size column = block * padded_ + row, lane = column % kInt8Panel;
      const int8_t* weights = source.data + source.index(block, row) * depth;
      int8_t* panel = own_panels_.data() + (column - lane) * padded_depth_;
      for (Size k = 0; k < depth; ++k) panel[(k / 4 * kInt8Panel + lane) * 4 + k % 4] = weights[k];
      scales_.data()[column] = scales[source.index(block, row)];
    }
  }
  survey_weights();
}

Int8Matrix::Int8Matrix(const Microkernels& micro, const int8_t* panels, const float* scales, Size depth,
                       Size columns, const float* signs, Size block)
    : Matrix(micro, 1, columns, depth),
      padded_depth_(round_up(depth, block)),
      panels_(panels),
      scales_(columns_),
      signs_(padded_depth_),
      block_(block) {
  std::copy_n(scales, columns, scales_.data());
  std::copy_n(signs, depth, signs_.data());
  survey_weights();
}

// A file is not trusted to have the headroom that its writer should have left.
void Int8Matrix::survey_weights() {
  constexpr Size kWord = 4 * kInt8Panel;  // bytes of a panel, for four steps of the depth
  offsets_ = Buffer<int32_t>(round_up(columns_, kInt8Panel));
  int pair = 0, four = 0;
  for (Size column = 0; column < columns_; column += kInt8Panel) {
    const int8_t* const panel = panels_ + column * padded_depth_;
    int32_t sums[kWord / 2] = {};
    for (const int8_t* w = panel; w != panel + kInt8Panel * padded_depth_; w += 2 * kWord) {
#pragma omp simd reduction(max : pair, four)
      for (Size i = 0; i < kWord / 2; ++i) {
        const int a = w[2 * i], b = w[2 * i + 1], c = w[kWord + 2 * i], d = w[kWord + 2 * i + 1];
        // The larger of the sums of each sign is half of |sum| + the sum of magnitudes.
        const int first = std::abs(a) + std::abs(b), second = std::abs(c) + std::abs(d);
        pair = std::max(pair, std::max(first + std::abs(a + b), second + std::abs(c + d)));
        four = std::max(four, first + second + std::abs(a + b + c + d));
        sums[i] += a + b + c + d;
      }
    }
    for (Size j = 0; j < kInt8Panel; ++j) offsets_.data()[column + j] = -128 * (sums[2 * j] + sums[2 * j + 1]);
  }
  headroom_ = four <= 2 * 128 ? Headroom::kFours : pair <= 2 * 128 ? Headroom::kPairs : Headroom::kNone;
}

void Int8Matrix::round(Operand& a) const {
  thread_local Buffer<uint8_t> byte_scratch;
  thread_local Buffer<float> float_scratch;
  uint8_t* const bytes = byte_scratch.reserve(a.count * padded_depth_);
  float* const rotated = float_scratch.reserve(padded_depth_ + a.count);
  float* const scales = rotated + padded_depth_;
  for (Size i = 0; i < a.count; ++i) {
    uint8_t* const to = bytes + i * padded_depth_;
    scales[i] = block_ ? micro_->quantise_rotated(a.rows[i], depth_, {signs_.data(), block_}, rotated, to)
                       : micro_->quantise(a.rows[i], depth_, to);
  }
  a.bytes = bytes;
  a.scales = scales;
}

void Int8Matrix::multiply(Operand& a, const Multiplication& how) const {
  if (!a.bytes) round(a);
  const Finish finish = finish_from_first(how);
  const Size first = how.first;
  micro_->multiply_int8({a.count, padded_depth_, how.end - first, a.bytes, a.scales,
                         panels_ + first * padded_depth_, offsets_.data() + first, scales_.data() + first,
                         headroom_, how.start + first, how.start_stride, how.out.data + first,
                         how.out.stride, how.backwards, how.finish ? &finish : nullptr, how.streamed});
}

}  // namespace onnxseq
