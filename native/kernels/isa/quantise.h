// Rounds a row to bytes that are 128 above their meaning, by a scale of its own.
#pragma once

#include "kernels/isa/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace onnxseq {
namespace {

// `x` is within 127 of zero.
inline void store_rounded(uint8_t* to, Vec x) {
  const Words whole = Words(x + (kRounder + 128));
#if defined(__AVX512F__)
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, __m512i(whole));
#elif defined(__AVX2__) && ONNXSEQ_LANES == 8
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(whole), _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(4LL << 32));
  _mm_storeu_si64(to, _mm256_castsi256_si128(joined));
#else
  typedef uint8_t LaneBytes __attribute__((vector_size(kLanes), aligned(1)));
  *reinterpret_cast<LaneBytes*>(to) = __builtin_convertvector(whole, LaneBytes);
#endif
}

// Magnitudes order like their bits, and so a NaN comes out on top and spoils the row's result.
class Peak {
 public:
  void add(Vec x) { tops_ = higher(tops_, Vec(Words(x) & 0x7fffffff)); }
  float scale() const { return fold_lanes(tops_, higher)[0] / 127; }

 private:
  static Vec higher(Vec a, Vec b) {
    const SignedWords first = SignedWords(a), second = SignedWords(b);
    return Vec(first > second ? first : second);
  }

  Vec tops_ = splat(kLeastPeak);
};

inline float quantise(const float* row, Size size, uint8_t* bytes) {
  Peak peak;
  for_each_vector(size, [&](Size k, Size available) { peak.add(load(row + k, available)); });
  const float scale = peak.scale();
  for_each_vector(size, [=](Size k, Size available) {
    store_rounded(bytes + k, load(row + k, available) / scale);
  });
  return scale;
}

// The butterflies of a Hadamard transform that stay within a vector, nearest lanes first.
template <int Distance = 1>
inline Vec mix_lanes(Vec x) {
  struct Signs {
    static constexpr Size from(int lane) { return lane & Distance ? kLanes : 0; }
  };
  x = x * shuffle<Signs>(splat(1), splat(-1)) + shuffle<Opposite<Distance>>(x, x);
  if constexpr (2 * Distance < kLanes) x = mix_lanes<2 * Distance>(x);
  return x;
}

template <int Vectors, typename Read>
ONNXSEQ_INLINE inline void rotate_block(Read read, float* to, Peak& peak) {
  Vec block[Vectors];
#pragma GCC unroll 32
  for (int j = 0; j < Vectors; ++j) block[j] = mix_lanes(read(j * kLanes));
#pragma GCC unroll 8
  for (int distance = 1; distance < Vectors; distance *= 2) {
#pragma GCC unroll 32
    for (int j = 0; j < Vectors; ++j) {
      if (j & distance) continue;
      const Vec a = block[j], b = block[j | distance];
      block[j] = a + b, block[j | distance] = a - b;
    }
  }
#pragma GCC unroll 32
  for (int j = 0; j < Vectors; ++j) {
    store(to + j * kLanes, block[j]);
    peak.add(block[j]);
  }
}

// Returns the scale.
template <int Block>
inline float rotate(const float* row, Size size, const float* signs, float* to) {
  Peak peak;
  for (Size first = 0; first < size; first += Block) {
    const float* from = row + first;
    if (size - first < Block) {
      __builtin_memset(to + first, 0, Block * sizeof(float));
      __builtin_memcpy(to + first, from, (size - first) * sizeof(float));
      from = to + first;
    }
    const auto read = [=](Size k) { return load(from + k) * load(signs + first + k); };
    rotate_block<Block / kLanes>(read, to + first, peak);
  }
  return peak.scale();
}

inline float quantise_rotated(const float* row, Size size, Rotation rotation, float* scratch,
                              uint8_t* bytes) {
  const Size block = rotation.block;
  const auto turn = block == 128 ? rotate<128> : block == 64 ? rotate<64> : block == 32 ? rotate<32> : rotate<16>;
  const float scale = turn(row, size, rotation.signs, scratch), inverse = 1 / scale;
  const Size padded = in_wholes(size, block) * block;
  for (Size k = 0; k < padded; k += kLanes) store_rounded(bytes + k, load(scratch + k) * inverse);
  return scale;
}

}  // namespace
}  // namespace onnxseq
