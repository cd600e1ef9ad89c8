// Lays a matrix out in panels, `[depth][2][lanes]`, which a product reads in order.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

constexpr Size kPanel = 2 * kLanes;

// Within every four lanes, interleaves the lower two of two vectors, or the upper two.
template <bool Upper>
struct Zip {
  static constexpr Size from(int lane) { return lane % 2 * kLanes + lane / 4 * 4 + lane % 4 / 2 + 2 * Upper; }
};

// Takes the even blocks of `Block` lanes from two vectors in turn, or the odd ones.
template <int Block, bool Odd>
struct Alternate {
  static constexpr Size from(int lane) { return (lane & Block ? kLanes + lane - Block : lane) + Odd * Block; }
};

template <typename Low, typename High>
ONNXSEQ_INLINE inline void exchange(Vec (&square)[kLanes], int distance) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & distance) continue;
    const Vec a = square[i], b = square[i + distance];
    square[i] = shuffle<Low>(a, b), square[i + distance] = shuffle<High>(a, b);
  }
}

ONNXSEQ_INLINE inline void transpose_square(Vec (&square)[kLanes]) {
  exchange<Zip<false>, Zip<true>>(square, 2);
  exchange<Zip<false>, Zip<true>>(square, 1);
  if constexpr (kLanes > 4) exchange<Alternate<4 % kLanes, false>, Alternate<4 % kLanes, true>>(square, 4);
  if constexpr (kLanes > 8) exchange<Alternate<8 % kLanes, false>, Alternate<8 % kLanes, true>>(square, 8);
}

// Lanes from `count` on repeat the last row.
ONNXSEQ_INLINE inline void transpose_lanes(const float* rows, Size count, Size stride, Size depth, float* to,
                                           Size to_stride) {
  Size k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (Size i = 0; i < kLanes; ++i) square[i] = load(rows + lesser(i, count - 1) * stride + k);
    transpose_square(square);
#pragma GCC unroll 16
    for (Size i = 0; i < kLanes; ++i) store(to + (k + i) * to_stride, square[i]);
  }
  for (; k < depth; ++k) {
    for (Size i = 0; i < kLanes; ++i) to[k * to_stride + i] = rows[lesser(i, count - 1) * stride + k];
  }
}

inline void transpose(const float* rows, Size count, Size stride, Size depth, float* panel) {
  transpose_lanes(rows, count, stride, depth, panel, kPanel);
}

__attribute__((noinline)) void transpose_rows(const float* from, Size rows, Size stride, Size columns, float* to,
                                              Size to_stride) {
  for (Size row = 0; row < rows; row += kLanes) {
    transpose_lanes(from + row * stride, lesser(kLanes, rows - row), stride, columns, to + row, to_stride);
  }
}

inline void copy_panel(const float* columns, Size count, Size stride, Size depth, float* panel) {
  for (Size k = 0; k < depth; ++k) store(panel + k * kPanel, load(columns + k * stride, count));
}

}  // namespace
}  // namespace onnxseq
