// Covers a product with tiles that fit the register file.
//
// `Tiles` has `kRows`, the tallest tile; `widest(rows)`, in vectors; `kWeightBytes`; `kFetchEvery`,
// the depth between its calls of Lookahead::fetch; and `run<Rows, Vectors>`.
#pragma once

#include "kernels/isa/finish.h"

namespace onnxseq {
namespace {

// Asks for the weights of the next band of columns, a few lines at a time, while this one is in use.
struct Lookahead {
  uintptr_t next = 0;  // It may run past the end of the weights, which a pointer may not.
  Size lines = 0;

  void fetch() {
#pragma GCC unroll 1
    for (Size line = lines; line > 0; --line, next += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }
};

template <typename Tiles, int Rows, int Vectors = Tiles::widest(Rows), typename P>
inline void strip(const P& p, Size row, Size vector, Size end, Lookahead ahead) {
  for (; vector + Vectors <= end; vector += Vectors) {
    Tiles::template run<Rows, Vectors>(p, row, vector, ahead);
  }
  if constexpr (Vectors > 1) strip<Tiles, Rows, Vectors / 2>(p, row, vector, end, ahead);
}

template <typename Tiles, int Rows = Tiles::kRows, typename P>
inline void strip_of(const P& p, Tile tile, Lookahead ahead) {
  if (tile.rows == Rows) return strip<Tiles, Rows>(p, tile.row, tile.vector, tile.end, ahead);
  if constexpr (Rows > 1) strip_of<Tiles, Rows - 1>(p, tile, ahead);
}

// Results and residuals lie outside the cache, and in rows too short for it to foresee.
inline void prefetch_tile(const float* rows, Size stride, const Tile& tile) {
  for (Size row = tile.row; rows && row < tile.row + tile.rows; ++row) {
    for (Size column = tile.vector * kLanes; column < tile.end * kLanes; column += kCacheLine / sizeof(float)) {
      prefetch(rows, row * stride + column);
    }
  }
}

// `blocks` runs of `p.columns` each, `block_stride` columns apart. No tile crosses from one to the next.
template <typename Tiles, typename P>
inline void cover(const P& p, Size blocks = 1, Size block_stride = 0) {
  if (p.rows == 0) return;
  // Rows are dealt evenly: 7 rows run as 4 and 3, not as 6 and a slow 1.
  const Size strips = in_wholes(p.rows, Tiles::kRows);
  const Size height = p.rows / strips, taller = p.rows % strips;
  const Size vectors = p.columns / kLanes;
  const Size width = Tiles::widest(static_cast<int>(height));
  const Size bands = in_wholes(vectors, width);

  const Size vector_bytes = p.depth * kLanes * Tiles::kWeightBytes;
  const Size fetches = p.streamed ? p.depth / Tiles::kFetchEvery : 0;  // in one tile
  const Size lines = fetches ? in_wholes(width * vector_bytes, kCacheLine * fetches * strips) : 0;
  for (Size block = 0; block < blocks; ++block) {
    const Size base = (p.backwards ? blocks - 1 - block : block) * block_stride / kLanes;
    for (Size band = 0; band < bands; ++band) {
      const Size first = (p.backwards ? bands - 1 - band : band) * width;
      Tile tile{0, 0, base + first, base + lesser(first + width, vectors)};
      const uintptr_t next_band = reinterpret_cast<uintptr_t>(p.b) + tile.end * vector_bytes;
      for (Size index = 0; index < strips; ++index, tile.row += tile.rows) {
        tile.rows = height + (index < taller);
        const Size fetched = index * fetches * lines * kCacheLine;
        if (p.streamed) prefetch_tile(p.c, p.c_stride, tile);
        if (p.finish) prefetch_tile(p.finish->residual, p.finish->stride, tile);
        strip_of<Tiles>(p, tile, {next_band + fetched, fetched < width * vector_bytes ? lines : 0});
        if (p.finish) finish_tile(*p.finish, p.c, p.c_stride, tile);
      }
    }
  }
}

}  // namespace
}  // namespace onnxseq
