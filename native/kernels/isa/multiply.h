// Matrix products on repacked float weights.
#pragma once

#include "kernels/isa/tiling.h"

namespace onnxseq {
namespace {

struct FloatTiles {
  static constexpr int kRows = 6;
  // Few rows take wider tiles, because hiding the latency of a multiply-add takes eight sums.
  static constexpr int widest(int rows) {
    return rows == 1 ? 8 : rows == 2 ? 4 : ONNXSEQ_REGISTERS * 3 / 4 / kRows;
  }

  template <int Rows, int Vectors>
  static void run(const Product& p, Size row, Size vector) {
    const Size depth = p.depth, panel = depth * kLanes;
    const float* b = p.b + vector * panel;
    const float* a[Rows];
    Vec sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      a[i] = p.a[row + i];
      const float* start = p.start + (row + i) * p.start_stride + vector * kLanes;
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] = load(start + j * kLanes);
    }
#pragma GCC unroll 2
    for (Size k = 0; k < depth; ++k, b += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = splat(a[i][k]);
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) sums[i][j] += factor * load(b + j * panel);
      }
    }
    float* const c = p.c + row * p.c_stride + vector * kLanes;
    const Size c_stride = p.c_stride;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) store(c + i * c_stride + j * kLanes, sums[i][j]);
    }
  }
};

inline void transpose(const float* rows, Size count, Size depth, float* panel) {
  if (count == kLanes) {  // A fixed count lets the compiler build each vector in a register.
    for (Size k = 0; k < depth; ++k) {
      Vec column{};
      for (Size lane = 0; lane < kLanes; ++lane) column[lane] = rows[lane * depth + k];
      store(panel + k * kLanes, column);
    }
    return;
  }
  for (Size lane = 0; lane < count; ++lane) {
    for (Size k = 0; k < depth; ++k) panel[k * kLanes + lane] = rows[lane * depth + k];
  }
}

inline void copy_panel(const float* columns, Size count, Size stride, Size depth, float* panel) {
  for (Size k = 0; k < depth; ++k) store(panel + k * kLanes, load(columns + k * stride, count));
}

}  // namespace
}  // namespace onnxseq
