// Which elements dropout keeps: see onnxseq/ops/dropout.py.
//
// The microkernels use these too, so each file gets a copy of its own: see kernels/isa/simd.h.
#pragma once

#include "kernels/microkernels.h"

namespace onnxseq {
namespace {

// SplitMix64, less its last shift, which does not touch the high bits.
constexpr uint64_t scrambled(uint64_t z) {
  z *= 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  return (z ^ z >> 27) * 0x94D049BB133111EB;
}

// x times `scale`, or 0. It takes no branch, since no processor could foresee one.
inline float dropped(const Draws& draws, uint64_t index, float x) {
  uint32_t bits;
  x *= draws.scale;
  __builtin_memcpy(&bits, &x, sizeof bits);
  bits &= 0u - static_cast<uint32_t>(scrambled(draws.stream + index) >> 40 >= draws.least);
  __builtin_memcpy(&x, &bits, sizeof bits);
  return x;
}

}  // namespace
}  // namespace onnxseq
