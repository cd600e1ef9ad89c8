// Multiply-adds with nothing to wait for: the most that a core can do. See peak.py.
typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));

extern "C" float multiply_adds(long count, float factor) {
  constexpr int kChains = 12;
  Vec sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = Vec{} + factor * float(i);
  for (; count > 0; count -= kChains * LANES) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  Vec total{};
  for (int i = 0; i < kChains; ++i) total += sums[i];
  float result = 0;
  for (int lane = 0; lane < LANES; ++lane) result += total[lane];
  return result;
}
