// The weights of one query's keys.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

typedef unsigned Bits __attribute__((vector_size(sizeof(Vec))));

// e^x for x <= 0, as 2^n times a Taylor series on |r| <= ln(2) / 2. Exactly 0 below -87.
inline Vec exp_of_negative(Vec x) {
  const Vec rounder = splat(12582912.f);  // 1.5 * 2^23: adding it leaves n in the low bits.
  const Vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  const Vec power = reinterpret_cast<Vec>((reinterpret_cast<Bits>(shifted) + 127u) << 23);
  return x < splat(-87.f) ? Vec{} : series * power;
}

inline float softmax(float* scores, const float* bias, float scale, Size count) {
  const float shut = -__builtin_inff();
  Vec tops = splat(shut);
  for (Size i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i) * scale + load(bias + i);
    store(scores + i, score);
    tops = at_least(tops, score);
  }
  float top = shut;
  for (Size lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  if (top == shut) top = 0;

  Vec sums{};
  for (Size i = 0; i < count; i += kLanes) {
    const Vec weight = exp_of_negative(load(scores + i) - top);
    store(scores + i, weight);
    sums += weight;
  }
  float sum = 0;
  for (Size lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum == 0 ? 0 : 1 / sum;
}

}  // namespace
}  // namespace onnxseq
