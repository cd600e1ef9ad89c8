// Elementary functions on vectors. Each class holds the bounds that it clamps to: see `opaque`.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

constexpr float kLog2OfE = 1.44269504f;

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

// 2^x for x in [-127, 128], as 2^n times a minimax fit on [-0.5, 0.5], within 2e-7 of the result.
// It is exactly 0 at the one end, and infinite at the other.
inline Vec exp2_in_range(Vec x) {
  const Vec shifted = x + (kRounder + 127), r = x - (shifted - (kRounder + 127));
  const Vec fit = (((1.326474e-3f * r + 9.671517e-3f) * r + 5.5507338e-2f) * r + 0.24022242f) * r + 0.693146978f;
  return (fit * r + 1.f) * Vec(Words(shifted) << 23);
}

class Exponentials {
 public:
  Vec exp_of_negative(Vec x) const { return exp2_in_range(at_least(x * kLog2OfE, lowest_)); }
  Vec silu(Vec x) const { return times_sigmoid(x, x * -kLog2OfE); }
  Vec gelu_tanh(Vec x) const {
    constexpr float kSlope = -2 * 0.797884561f * kLog2OfE;
    return times_sigmoid(x, x * (x * x * (0.044715f * kSlope) + kSlope));
  }

 private:
  Vec times_sigmoid(Vec x, Vec power) const {
    return x / (1.f + exp2_in_range(at_most(at_least(power, lowest_), highest_)));
  }

  const Vec lowest_ = opaque(-127), highest_ = opaque(128);
};

class Rectifiers {
 public:
  Vec relu(Vec x) const { return at_least(x, zero_); }

  // relu(x) - |x| Phi(-|x|). The logarithm of that tail is nearly a parabola, and this fit to it
  // leaves the result within 2e-7.
  Vec gelu(Vec x) const {
    const Vec a = at_most(Vec(Words(x) & 0x7fffffff), far_);
    const Vec high = (2.798114645e-5f * a - 7.228869601e-4f) * a + 7.922359039e-3f;
    const Vec power = (((high * a - 5.315613707e-2f) * a - 0.4589710192f) * a - 1.151133803f) * a - 1.f;
    return relu(x) - a * exp2_in_range(power);
  }

 private:
  const Vec zero_ = opaque(0), far_ = opaque(7);
};

}  // namespace
}  // namespace onnxseq
