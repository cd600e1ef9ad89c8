// Matrix products on repacked float weights.
#pragma once

#include "kernels/isa/tiling.h"

namespace onnxseq {
namespace {

constexpr Size kPanel = 2 * kLanes;

template <bool Halves>
struct FloatTiles {
  static constexpr int kRows = 6;
  // Few rows take wider tiles, because hiding the latency of a multiply-add takes eight sums.
  static constexpr int widest(int rows) {
    return rows == 1 && !Halves ? 8 : rows <= 2 ? 4 : ONNXSEQ_REGISTERS * 3 / 4 / kRows;
  }

  template <int Rows, int Vectors>
  static void run(const Product& p, Size row, Size vector) {
    static_assert(!Halves || kSlabVectors % Vectors == 0);
    const Size panel = p.b_depth * kPanel;
    const float* const b = p.b + vector / 2 * panel;  // Tiles start on even vectors.
    const float* a[Rows];
    for (int i = 0; i < Rows; ++i) a[i] = p.a[row + i];

    Vec sums[Rows][Vectors];
    const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) visit(i, j);
      }
    };
    const auto add_depth = [&](Size first, Size end) __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (Size k = first; k < end; ++k) {
        each([&](int i, int j) {
          sums[i][j] += splat(a[i][k]) * load(b + j / 2 * panel + j % 2 * kLanes + k * kPanel);
        });
      }
    };
    const float* const start = p.start + row * p.start_stride + vector * kLanes;
    float* const c = p.c + row * p.c_stride + vector * kLanes;
    const Size start_stride = p.start_stride, c_stride = p.c_stride, depth = p.depth;

    Size split = depth;
    if constexpr (Halves) {
      const Size slab = unsigned(vector) % unsigned(p.block_stride / kLanes) / kSlabVectors;
      split = (slab + 1) * kSlabVectors * kLanes;
    }
    each([&](int i, int j) { sums[i][j] = load(start + i * start_stride + j * kLanes); });
    add_depth(0, split < depth ? split : depth);
    each([&](int i, int j) { store(c + i * c_stride + j * kLanes, sums[i][j]); });
    if (split >= depth) return;
    each([&](int i, int j) { sums[i][j] = Vec{}; });
    add_depth(split, depth);
    each([&](int i, int j) {
      float* const to = c + i * c_stride + j * kLanes;
      store(to, load(to) + sums[i][j]);
    });
  }
};

template <bool Halves>
inline void multiply(const Product& p) {
  cover<FloatTiles<Halves>>(p, p.blocks, p.block_stride);
}

inline void transpose(const float* rows, Size count, Size depth, float* panel) {
  if (count == kLanes) {  // A fixed count lets the compiler build each vector in a register.
    for (Size k = 0; k < depth; ++k) {
      Vec column{};
      for (Size lane = 0; lane < kLanes; ++lane) column[lane] = rows[lane * depth + k];
      store(panel + k * kPanel, column);
    }
    return;
  }
  for (Size lane = 0; lane < count; ++lane) {
    for (Size k = 0; k < depth; ++k) panel[k * kPanel + lane] = rows[lane * depth + k];
  }
}

inline void copy_panel(const float* columns, Size count, Size stride, Size depth, float* panel) {
  for (Size k = 0; k < depth; ++k) store(panel + k * kPanel, load(columns + k * stride, count));
}

}  // namespace
}  // namespace onnxseq
