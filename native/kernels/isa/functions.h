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
  Vec gelu_tanh(Vec x) const { return times_sigmoid(x, gelu_power(x)); }

  Vec silu_slope(Vec x) const { return slope_of_gated(x, x * -kLog2OfE, splat(1)); }
  Vec gelu_tanh_slope(Vec x) const {
    x = at_most(at_least(x, lowest_), highest_);  // Its cube may not overflow.
    return slope_of_gated(x, gelu_power(x), x * x * (3 * 0.044715f * kGeluSteepness) + kGeluSteepness);
  }

 private:
  static constexpr float kGeluSteepness = 2 * 0.797884561f;

  static Vec gelu_power(Vec x) {
    constexpr float kSlope = -kGeluSteepness * kLog2OfE;
    return x * (x * x * (0.044715f * kSlope) + kSlope);
  }
  // Of x * sigmoid(u), where `power` is -u in base 2.
  Vec slope_of_gated(Vec x, Vec power, Vec slope_of_u) const {
    const Vec gate = times_sigmoid(splat(1), power);
    return gate + gate * (1.f - gate) * x * slope_of_u;
  }
  Vec times_sigmoid(Vec x, Vec power) const {
    return x / (1.f + exp2_in_range(at_most(at_least(power, lowest_), highest_)));
  }

  const Vec lowest_ = opaque(-127), highest_ = opaque(128);
};

class Rectifiers {
 public:
  Vec relu(Vec x) const { return at_least(x, zero_); }

  Vec relu_slope(Vec x) const { return x > zero_ ? splat(1) : zero_; }

  Vec gelu(Vec x) const {
    const Vec a = magnitude(x);
    return relu(x) - a * tail(a);
  }
  Vec gelu_slope(Vec x) const {
    const Vec a = magnitude(x);
    const Vec of_negative = tail(a) - a * 0.398942280f * exp2_in_range(a * a * (-0.5f * kLog2OfE));
    return x > zero_ ? 1.f - of_negative : of_negative;
  }

 private:
  Vec magnitude(Vec x) const { return at_most(Vec(Words(x) & 0x7fffffff), far_); }

  // Phi(-a). Its logarithm is nearly a parabola, and this fit to it leaves gelu within 2e-7.
  static Vec tail(Vec a) {
    const Vec high = (2.798114645e-5f * a - 7.228869601e-4f) * a + 7.922359039e-3f;
    return exp2_in_range((((high * a - 5.315613707e-2f) * a - 0.4589710192f) * a - 1.151133803f) * a - 1.f);
  }

  const Vec zero_ = opaque(0), far_ = opaque(7);
};

}  // namespace
}  // namespace onnxseq
