// One frame of CTC's forward or backward algorithm: see CtcStep.
#pragma once

#include "kernels/isa/functions.h"

namespace onnxseq {
namespace {

// Unlike `at_least`, it turns a NaN into the bound. The difference of two -inf is one.
inline Vec larger_of(Vec x, Vec bound) { return x > bound ? x : bound; }

class WideArithmetic {
 public:
  // For a whole number up to 0. It is exactly 0 from -127 down.
  Vec power_of_two(Vec exponent) const {
    return Vec(Words(larger_of(exponent, lowest_) + (kRounder + 127)) << 23);
  }

  // Stores `mantissa * 2^exponent * e^score`.
  void store_times_exp(Vec mantissa, Vec exponent, Vec score, float* to, Size stride) const {
    constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // The first has nine bits.
    const Vec whole = (score * kLog2OfE + kRounder) - kRounder;
    const Vec rest = (score - whole * kLn2High - whole * kLn2Low) * kLog2OfE;
    const Words bits = Words(mantissa * exp2_in_range(at_most(larger_of(rest, minus_one_), one_)));
    store(to, Vec((bits & 0x7fffff) | 0x3f800000));
    store(to + stride, exponent + (whole + __builtin_convertvector(SignedWords(bits >> 23) - 127, Vec)));
  }

 private:
  const Vec lowest_ = opaque(-127), minus_one_ = opaque(-1), one_ = opaque(1);
};

inline float ctc_step(const CtcStep& given) {
  const CtcStep step = given;  // A copy, which no store can change.
  const WideArithmetic wide;
  const Size stride = step.stride, back = -step.direction;
  Vec peak = splat(-__builtin_inff());
  for (Size s = 0; s < step.states; s += kLanes) {
    const float *const mantissas = step.from + s, *const exponents = mantissas + stride;
    const Vec stay = load(exponents), move = load(exponents + back);
    const Vec skip = load(exponents + 2 * back) + load(step.skips + s);
    const Vec top = larger_of(larger_of(stay, move), skip);
    const Vec sum = load(mantissas) * wide.power_of_two(stay - top) +
                    load(mantissas + back) * wide.power_of_two(move - top) +
                    load(mantissas + 2 * back) * wide.power_of_two(skip - top);
    wide.store_times_exp(sum, top, load(step.scores + s), step.to + s, stride);
    if (step.other) {
      const Vec exponent = top + load(step.other + stride + s);
      store(step.shares + s, sum * load(step.other + s));
      store(step.shares + stride + s, exponent);
      peak = larger_of(exponent, peak);
    }
  }
  if (!step.other) return 0;
  peak = fold_lanes(peak, larger_of);
  Vec total = {};
  for (Size s = 0; s < step.states; s += kLanes) {
    const Vec share = load(step.shares + s) * wide.power_of_two(load(step.shares + stride + s) - peak);
    store(step.shares + s, share);
    total += share;
  }
  return sum_of_lanes(total);
}

}  // namespace
}  // namespace onnxseq
