// Small products of rows with one panel, a strip of rows at a time.
#pragma once

#include "kernels/isa/panels.h"

namespace onnxseq {
namespace {

constexpr int kStripRows = ONNXSEQ_REGISTERS == 32 ? 8 : 6;

// sums[i][j] += a[k * a_step + i * a_stride] * panel[k][j]
template <int Rows, int Vectors>
ONNXSEQ_INLINE inline void add_products(Vec (&sums)[Rows][Vectors], const float* a, Size a_stride, Size a_step,
                                        const float* panel, Size depth) {
#pragma GCC unroll 2
  for (Size k = 0; k < depth; ++k) {
    for_each_sum<Rows, Vectors>([&](int i, int j) {
      sums[i][j] += splat(a[k * a_step + i * a_stride]) * load(panel + k * kPanel + j * kLanes);
    });
  }
}

template <int Rows = kStripRows, typename Visit>
ONNXSEQ_INLINE inline void with_strip_height(Size height, Size row, Visit visit) {
  if (height == Rows) return visit(std::integral_constant<int, Rows>{}, row);
  if constexpr (Rows > 1) with_strip_height<Rows - 1>(height, row, visit);
}

// Calls visit(a constant that holds the height, first row) on even strips.
template <typename Visit>
ONNXSEQ_INLINE inline void for_each_strip(Size first, Size end, Visit visit) {
  for (Size row = first, strips = in_wholes(end - first, kStripRows); strips > 0; --strips) {
    const Size height = static_cast<int>(end - row) / static_cast<int>(strips);
    with_strip_height(height, row, visit);
    row += height;
  }
}

}  // namespace
}  // namespace onnxseq
