// Matrix products on repacked weights, in tiles sized to the register file.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

constexpr int kTileRows = 6;
constexpr int kAccumulators = ONNXSEQ_REGISTERS * 3 / 4;
constexpr int kTileVectors = kAccumulators / kTileRows;

template <int Rows, int Vectors>
inline void tile(const Product& p, Size row, Size vector) {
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

// Few rows take wider tiles, because hiding the latency of a multiply-add takes eight sums.
constexpr int widest_tile(int rows) { return rows == 1 ? 8 : rows == 2 ? 4 : kTileVectors; }

template <int Rows, int Vectors = widest_tile(Rows)>
inline void strip(const Product& p, Size row, Size vector, Size end) {
  for (; vector + Vectors <= end; vector += Vectors) tile<Rows, Vectors>(p, row, vector);
  if constexpr (Vectors > 1) strip<Rows, Vectors / 2>(p, row, vector, end);
}

template <int Rows = kTileRows>
inline void strip_of(Size rows, const Product& p, Size row, Size vector, Size end) {
  if (rows == Rows) return strip<Rows>(p, row, vector, end);
  if constexpr (Rows > 1) strip_of<Rows - 1>(rows, p, row, vector, end);
}

inline void multiply(const Product& p) {
  if (p.rows == 0) return;
  // Rows are dealt evenly: 7 rows run as 4 and 3, not as 6 and a slow 1.
  const Size strips = (p.rows + kTileRows - 1) / kTileRows;
  const Size height = p.rows / strips, taller = p.rows % strips;
  const Size vectors = p.columns / kLanes;
  const Size width = widest_tile(static_cast<int>(height));
  const Size blocks = (vectors + width - 1) / width;
  for (Size block = 0; block < blocks; ++block) {
    const Size first = (p.backwards ? blocks - 1 - block : block) * width;
    const Size end = first + width < vectors ? first + width : vectors;
    for (Size index = 0, row = 0; index < strips; ++index) {
      const Size rows = height + (index < taller);
      strip_of(rows, p, row, first, end);
      row += rows;
    }
  }
}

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
