// Covers a product with tiles that fit the register file.
//
// `Tiles` has `kRows`, the tallest tile; `widest(rows)`, in vectors; and `run<Rows, Vectors>`.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

template <typename Tiles, int Rows, int Vectors = Tiles::widest(Rows), typename P>
inline void strip(const P& p, Size row, Size vector, Size end) {
  for (; vector + Vectors <= end; vector += Vectors) {
    Tiles::template run<Rows, Vectors>(p, row, vector);
  }
  if constexpr (Vectors > 1) strip<Tiles, Rows, Vectors / 2>(p, row, vector, end);
}

template <typename Tiles, int Rows = Tiles::kRows, typename P>
inline void strip_of(Size rows, const P& p, Size row, Size vector, Size end) {
  if (rows == Rows) return strip<Tiles, Rows>(p, row, vector, end);
  if constexpr (Rows > 1) strip_of<Tiles, Rows - 1>(rows, p, row, vector, end);
}

// `blocks` runs of `p.columns` each, `block_stride` columns apart. No tile crosses from one to the next.
template <typename Tiles, typename P>
inline void cover(const P& p, Size blocks = 1, Size block_stride = 0) {
  if (p.rows == 0) return;
  // Rows are dealt evenly: 7 rows run as 4 and 3, not as 6 and a slow 1.
  const Size strips = (p.rows + Tiles::kRows - 1) / Tiles::kRows;
  const Size height = p.rows / strips, taller = p.rows % strips;
  const Size vectors = p.columns / kLanes;
  const Size width = Tiles::widest(static_cast<int>(height));
  const Size bands = (vectors + width - 1) / width;
  for (Size block = 0; block < blocks; ++block) {
    const Size base = (p.backwards ? blocks - 1 - block : block) * block_stride / kLanes;
    for (Size band = 0; band < bands; ++band) {
      const Size first = (p.backwards ? bands - 1 - band : band) * width;
      const Size end = first + width < vectors ? first + width : vectors;
      for (Size index = 0, row = 0; index < strips; ++index) {
        const Size rows = height + (index < taller);
        strip_of<Tiles>(rows, p, row, base + first, base + end);
        row += rows;
      }
    }
  }
}

}  // namespace
}  // namespace onnxseq
