// Products of int8 weights with rows that are quantised on the way in. The integer sums are exact.
#pragma once

#include "kernels/isa/tiling.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace onnxseq {
namespace {

// Views of one vector. A word holds four bytes that are neighbours along the depth.
typedef uint32_t UnalignedWords __attribute__((vector_size(sizeof(Vec)), may_alias, aligned(1)));
typedef uint16_t Halves __attribute__((vector_size(sizeof(Vec))));
typedef int16_t SignedHalves __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t Word __attribute__((may_alias));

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

// Adds the four products of each word. GCC copies the sums around the VNNI intrinsics, and spills.
inline Words add_dot(Words sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#elif defined(__ARM_FEATURE_DOTPROD)
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(a ^ 0x80808080u), int8x16_t(b)));
#else
  return sums + widen(pairs(a & 0x00ff00ffu, b)) + widen(pairs(a & 0xff00ff00u, b));
#endif
}

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kDotIsSigned = true;  // on both sides
#else
constexpr bool kDotIsSigned = false;
#endif

// Without this, GCC regroups a tile's integer sums and runs out of registers.
inline void keep_in_register([[maybe_unused]] Words& x) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && ONNXSEQ_LANES == 8)
  __asm__("" : "+v"(x));
#endif
}

// `HasDot` tiles are larger, since one instruction needs no registers for partial results.
template <Headroom Room, bool HasDot = false>
struct Int8Tiles {
  static constexpr int kRows = ONNXSEQ_REGISTERS == 32 || HasDot ? 6 : 4;
  static constexpr Size kWeightBytes = 1, kFetchEvery = 16;
  static constexpr int widest(int rows) {
    if (rows <= 2) return 8 / rows;
    if (ONNXSEQ_REGISTERS < 32) return 2;
    return Room == Headroom::kFours && kLanes == kInt8Panel ? 3 : 4;
  }

  template <int Rows, int Vectors>
  static void run(const Int8Product& p, Size row, Size vector, Lookahead ahead) {
    constexpr Size kInPanel = kInt8Panel / kLanes;  // vectors. A tile starts on a multiple of its width.
    const Size words = p.depth / 4, panel = words * kInPanel;
    const Word* a = reinterpret_cast<const Word*>(p.a) + row * words;
    const UnalignedWords* b = reinterpret_cast<const UnalignedWords*>(p.b);
    b += vector / kInPanel * panel + vector % kInPanel;
    const auto weights = [&](int j, Size word) ONNXSEQ_INLINE -> Words {
      return b[j / kInPanel * panel + j % kInPanel + word * kInPanel];
    };
    const auto each = [](auto visit) ONNXSEQ_INLINE { for_each_sum<Rows, Vectors>(visit); };

    Words sums[Rows][Vectors];
    constexpr bool kNeedsOffsets = Room != Headroom::kNone || !kDotIsSigned;
    const Words* const offsets = reinterpret_cast<const Words*>(p.b_offsets) + vector;
    each([&](int i, int j) { sums[i][j] = kNeedsOffsets ? offsets[j] : Words{}; });
    constexpr Size kWords = kFetchEvery / 4, kStep = Room == Headroom::kFours ? 2 : 1;
    for (const Word* const end = a + words; a != end; a += kWords, b += kWords * kInPanel) {
      ahead.fetch();
#pragma GCC unroll 4
      for (Size word = 0; word < kWords; word += kStep) {
        each([&](int i, int j) {
          const Words bytes = a[i * words + word] - Words{};
          Words& sum = sums[i][j];
          if constexpr (Room == Headroom::kFours) {
            const Words next = a[i * words + word + 1] - Words{};
            sum += widen(pairs(bytes, weights(j, word)) + pairs(next, weights(j, word + 1)));
          } else if constexpr (Room == Headroom::kPairs) {
            sum += widen(pairs(bytes, weights(j, word)));
          } else {
            sum = add_dot(sum, bytes, weights(j, word));
          }
          if constexpr (!HasDot) keep_in_register(sum);
        });
      }
    }
    const float *const a_scales = p.a_scales + row, *const b_scales = p.b_scales + vector * kLanes;
    const float* const start = p.start + row * p.start_stride + vector * kLanes;
    float* const c = p.c + row * p.c_stride + vector * kLanes;
    const Size start_stride = p.start_stride, c_stride = p.c_stride;
    each([&](int i, int j) {
      const Vec sum = __builtin_convertvector(SignedWords(sums[i][j]), Vec);
      const Vec scale = a_scales[i] * load(b_scales + j * kLanes);
      store(c + i * c_stride + j * kLanes, sum * scale + load(start + i * start_stride + j * kLanes));
    });
  }
};

inline void multiply_int8(const Int8Product& p) {
  if (p.headroom == Headroom::kFours) return cover<Int8Tiles<Headroom::kFours>>(p);
  if (p.headroom == Headroom::kPairs) return cover<Int8Tiles<Headroom::kPairs>>(p);
  cover<Int8Tiles<Headroom::kNone>>(p);
}

}  // namespace
}  // namespace onnxseq
