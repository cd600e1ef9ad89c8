// Products of int8 weights with rows that are quantised on the way in. The integer sums are exact.
#pragma once

#include "kernels/isa/tiling.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace onnxseq {
namespace {

// Views of one vector. A word holds four bytes that are neighbours along the depth.
typedef uint32_t Words __attribute__((vector_size(sizeof(Vec)), may_alias));
typedef int32_t SignedWords __attribute__((vector_size(sizeof(Vec))));
typedef uint16_t Halves __attribute__((vector_size(sizeof(Vec))));
typedef int16_t SignedHalves __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t Word __attribute__((may_alias));
typedef uint8_t LaneBytes __attribute__((vector_size(kLanes), aligned(1)));

// `pairs` multiplies unsigned bytes by signed ones and adds neighbours, which must fit 16 bits.
// `widen` adds neighbouring halves.
#if defined(__AVX512BW__)
inline Halves pairs(Words a, Words b) { return Halves(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
inline Words widen(Halves x) { return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
#elif defined(__AVX2__) && ONNXSEQ_LANES == 8
inline Halves pairs(Words a, Words b) { return Halves(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
inline Words widen(Halves x) { return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
#else
inline Halves pairs(Words a, Words b) {
  const Halves even = Halves(SignedHalves(Halves(b) << 8) >> 8), odd = Halves(SignedHalves(b) >> 8);
  return (Halves(a) & 0xff) * even + (Halves(a) >> 8) * odd;
}
inline Words widen(Halves x) {
  return Words(SignedWords(Words(x) << 16) >> 16) + Words(SignedWords(x) >> 16);
}
#endif

#ifdef __AVX512VNNI__
constexpr bool kHasDot = true;
inline Words add_dot(Words sums, Words a, Words b) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
constexpr bool kHasDot = false;
inline Words add_dot(Words sums, Words a, Words b) {
  return sums + widen(pairs(a & 0x00ff00ffu, b)) + widen(pairs(a & 0xff00ff00u, b));
}
#endif

// Without this, GCC regroups a tile's integer sums and runs out of registers.
inline void keep_in_register([[maybe_unused]] Words& x) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && ONNXSEQ_LANES == 8)
  __asm__("" : "+v"(x));
#endif
}

template <bool Headroom>
struct Int8Tiles {
  static constexpr int kRows = ONNXSEQ_REGISTERS == 32 ? 6 : 3;
  static constexpr int widest(int rows) {
    return rows == 1 ? 8 : rows == 2 ? 4 : ONNXSEQ_REGISTERS == 32 ? 4 - Headroom : 3;
  }

  template <int Rows, int Vectors>
  static void run(const Int8Product& p, Size row, Size vector) {
    const Size words = p.depth / 4;
    const Word* a = reinterpret_cast<const Word*>(p.a) + row * words;
    const Words* b = reinterpret_cast<const Words*>(p.b) + vector * words;
    Words sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      const Words offset = reinterpret_cast<const Words*>(p.b_offsets)[vector + j];
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) sums[i][j] = offset;
    }
    constexpr int kStep = Headroom ? 2 : 1;
    for (const Word* const end = a + words; a != end; a += kStep, b += kStep) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Words first = a[i * words] - Words{}, last = a[i * words + kStep - 1] - Words{};
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) {
          const Words* w = b + j * words;
          Words& sum = sums[i][j];
          if constexpr (Headroom) {
            sum += widen(pairs(first, w[0]) + pairs(last, w[1]));
          } else {
            sum = add_dot(sum, first, w[0]);
          }
          keep_in_register(sum);
        }
      }
    }
    const float* const b_scales = p.b_scales + vector * kLanes;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float* start = p.start + (row + i) * p.start_stride + vector * kLanes;
      float* c = p.c + (row + i) * p.c_stride + vector * kLanes;
      const Vec a_scale = splat(p.a_scales[row + i]);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) {
        const Vec sum = __builtin_convertvector(SignedWords(sums[i][j]), Vec);
        store(c + j * kLanes, sum * (a_scale * load(b_scales + j * kLanes)) + load(start + j * kLanes));
      }
    }
  }
};

inline void multiply_int8(const Int8Product& p) {
  if constexpr (!kHasDot) {
    if (p.headroom) return cover<Int8Tiles<true>>(p);
  }
  cover<Int8Tiles<false>>(p);
}

inline void store_low_bytes(uint8_t* to, Words x) {
#if defined(__AVX2__) && ONNXSEQ_LANES == 8
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(4LL << 32));
  _mm_storeu_si64(to, _mm256_castsi256_si128(joined));
#else
  *reinterpret_cast<LaneBytes*>(to) = __builtin_convertvector(x, LaneBytes);
#endif
}

template <typename Visit>
inline void for_each_vector(const float* row, Size size, Visit visit) {
  Size k = 0;
  for (; k + kLanes <= size; k += kLanes) visit(k, load(row + k));
  if (k < size) visit(k, load(row + k, size - k));
}

inline float quantise(const float* row, Size size, uint8_t* bytes) {
  // Magnitudes order like their bits, and so a NaN comes out on top and spoils the row's result.
  SignedWords tops = SignedWords(splat(kLeastPeak));
  for_each_vector(row, size, [&](Size, Vec x) {
    const SignedWords magnitude = SignedWords(x) & 0x7fffffff, so_far = tops;
    tops = magnitude > so_far ? magnitude : so_far;
  });
  int32_t top = 0;
  for (Size lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  float peak;
  __builtin_memcpy(&peak, &top, sizeof peak);

  const float scale = peak / 127;
  const Vec rounder = splat(12582912.f + 128);  // 1.5 * 2^23 leaves the integer in the low bits.
  for_each_vector(row, size, [=](Size k, Vec x) {
    store_low_bytes(bytes + k, Words(x / scale + rounder));
  });
  return scale;
}

}  // namespace
}  // namespace onnxseq
