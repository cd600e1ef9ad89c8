// A vector of ONNXSEQ_LANES floats, on the compiler's generic vector types.
//
// The files in this folder are compiled with different flags for each instruction set.
// They stay in an unnamed namespace and use no library templates, or the linker could hand an
// AVX-512 copy of a shared function to a processor that lacks it.
#pragma once

#include "kernels/microkernels.h"

namespace onnxseq {
namespace {

constexpr Size kLanes = ONNXSEQ_LANES;
typedef float Vec __attribute__((vector_size(kLanes * sizeof(float))));
typedef float UnalignedVec
    __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float))));

inline Vec splat(float x) { return x - Vec{}; }
inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

// These two touch no more than `available` floats.
inline Vec load(const float* from, Size available) {
  if (available >= kLanes) return load(from);
  float lanes[kLanes] = {};
  __builtin_memcpy(lanes, from, available * sizeof(float));
  return load(lanes);
}

inline void store(float* to, Vec x, Size available) {
  if (available >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  __builtin_memcpy(to, lanes, available * sizeof(float));
}

// Written so that a NaN in x comes through.
inline Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
inline Vec at_most(Vec x, Vec high) { return high < x ? high : x; }

// Hides a constant from GCC, which otherwise compiles the two above to a compare and a blend
// instead of one min or max instruction.
inline Vec opaque(float x) {
  volatile float hidden = x;
  return splat(hidden);
}

// tanh is x P(x^2) / Q(x^2), a minimax fit on [0, 9] that float rounding leaves within 4e-7.
// The fit passes 1 before x reaches 11, so a saturated gate is exactly open or exactly shut.
class Activations {
 public:
  Vec tanh(Vec x) const {
    x = at_most(at_least(x, lowest_), highest_);
    const Vec s = x * x;
    const Vec p = (((1.3354681e-8f * s + 2.0609098e-5f) * s + 3.4955891e-3f) * s + 0.13381026f) * s + 1.f;
    const Vec q = (((7.7765667e-7f * s + 3.2856364e-4f) * s + 2.5876986e-2f) * s + 0.46714342f) * s + 1.f;
    return at_most(at_least(x * p / q, minus_one_), one_);
  }
  Vec sigmoid(Vec x) const { return 0.5f * tanh(0.5f * x) + 0.5f; }

 private:
  const Vec lowest_ = opaque(-11), highest_ = opaque(11), minus_one_ = opaque(-1), one_ = opaque(1);
};

}  // namespace
}  // namespace onnxseq
