// What follows a product, tile by tile: see Finish.
#pragma once

#include "kernels/isa/functions.h"

namespace onnxseq {
namespace {

struct Tile {
  Size row, rows;
  Size vector, end;
};

template <typename Activate>
inline void finish_with(const Finish& finish, const float* c, Size c_stride, Tile tile,
                        Activate activate) {
  const Size column = tile.vector * kLanes;
  const Size columns = lesser(tile.end * kLanes, finish.columns) - column, stride = finish.stride;
  const float *const factor = finish.factor, *const residual = finish.residual;
  float* const to = finish.to;
  for_each_vector(columns, [&](Size first, Size available) ONNXSEQ_INLINE {
    for (Size row = tile.row; row < tile.row + tile.rows; ++row) {
      const Size at = row * stride + column + first;
      Vec y = activate(load(c + row * c_stride + column + first));
      if (factor) y *= load(factor + at, available);
      if (residual) y += load(residual + at, available);
      store(to + at, y, available);
    }
  });
}

// One copy serves every shape of tile, and leaves the multiply loop all of the registers.
__attribute__((noinline)) void finish_tile(const Finish& finish, const float* c, Size c_stride,
                                           const Tile& tile) {
  const auto with = [&](auto activate) ONNXSEQ_INLINE {
    finish_with(finish, c, c_stride, tile, activate);
  };
  switch (finish.activation) {
    case Activation::kNone:
      return with([](Vec x) { return x; });
    case Activation::kRelu:
      return with([f = Rectifiers()](Vec x) { return f.relu(x); });
    case Activation::kGelu:
      return with([f = Rectifiers()](Vec x) { return f.gelu(x); });
    case Activation::kGeluTanh:
      return with([f = Exponentials()](Vec x) { return f.gelu_tanh(x); });
    case Activation::kSilu:
      return with([f = Exponentials()](Vec x) { return f.silu(x); });
  }
}

}  // namespace
}  // namespace onnxseq
