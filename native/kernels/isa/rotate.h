// Rotary positions for one head: see Microkernels::rotate.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

inline void rotate(const float* x, const float* cosines, const float* sines, Size size, bool interleaved, float* y) {
  const auto turn = [=](Size d, Size n, Vec own, Vec partner) {
    store(y + d, own * load(cosines + d, n) + partner * load(sines + d, n), n);
  };
  if (interleaved) {
    for_each_vector(size, [=](Size d, Size n) {
      const Vec own = load(x + d, n);
      turn(d, n, own, shuffle<Opposite<1>>(own, own));
    });
    return;
  }
  for_each_vector(size / 2, [=, half = size / 2](Size d, Size n) {
    const Vec first = load(x + d, n), second = load(x + half + d, n);
    turn(d, n, first, second);
    turn(half + d, n, second, first);
  });
}

}  // namespace
}  // namespace onnxseq
