// Matrix products on repacked float weights.
#pragma once

#include "kernels/isa/panels.h"
#include "kernels/isa/tiling.h"

namespace onnxseq {
namespace {

// Clang would mix the unrolled steps, and spill a full tile's sums: that costs 40% of its speed.
#ifdef __clang__
#define ONNXSEQ_UNROLL_TILE(times) _Pragma("nounroll")
#else
#define ONNXSEQ_PRAGMA(text) _Pragma(#text)
#define ONNXSEQ_UNROLL_TILE(times) ONNXSEQ_PRAGMA(GCC unroll times)
#endif

template <bool Halves>
struct FloatTiles {
  static constexpr int kRows = 6;
  static constexpr Size kWeightBytes = sizeof(float), kFetchEvery = 4;
  // Few rows take wider tiles, because hiding the latency of a multiply-add takes eight sums.
  static constexpr int widest(int rows) {
    return rows == 1 && !Halves ? 8 : rows <= 2 ? 4 : ONNXSEQ_REGISTERS * 3 / 4 / kRows;
  }

  template <int Rows, int Vectors>
  static void run(const Product& p, Size row, Size vector, Lookahead ahead) {
    static_assert(!Halves || kSlabVectors % Vectors == 0);
    const Size panel = p.b_depth * kPanel;
    const float* const b = p.b + vector / 2 * panel;  // Tiles start on even vectors.
    const float* a[Rows];
    for (int i = 0; i < Rows; ++i) a[i] = p.a[row + i];

    Vec sums[Rows][Vectors];
    const auto each = [](auto visit) ONNXSEQ_INLINE { for_each_sum<Rows, Vectors>(visit); };
    const auto add = [&](Size k) ONNXSEQ_INLINE {
      each([&](int i, int j) {
        sums[i][j] += splat(a[i][k]) * load(b + j / 2 * panel + j % 2 * kLanes + k * kPanel);
      });
    };
    const auto add_depth = [&](Size k, Size end) ONNXSEQ_INLINE {
      for (; !Halves && ahead.lines && k + kFetchEvery <= end; k += kFetchEvery) {
        ahead.fetch();
        ONNXSEQ_UNROLL_TILE(4)
        for (Size step = 0; step < kFetchEvery; ++step) add(k + step);
      }
      ONNXSEQ_UNROLL_TILE(2)
      for (; k < end; ++k) add(k);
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
    add_depth(0, lesser(split, depth));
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

}  // namespace
}  // namespace onnxseq
