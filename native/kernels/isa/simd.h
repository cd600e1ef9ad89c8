// A vector of ONNXSEQ_LANES floats, on the compiler's generic vector types.
//
// The files in this folder are compiled with different flags for each instruction set.
// They stay in an unnamed namespace and call no library templates, or the linker could hand an
// AVX-512 copy of a shared function to a processor that lacks it.
#pragma once

#include <utility>

#include "kernels/microkernels.h"

namespace onnxseq {
namespace {

constexpr Size kLanes = ONNXSEQ_LANES;
typedef float Vec __attribute__((vector_size(kLanes * sizeof(float))));
typedef float UnalignedVec
    __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float))));
typedef uint32_t Words __attribute__((vector_size(sizeof(Vec)), may_alias));
typedef int32_t SignedWords __attribute__((vector_size(sizeof(Vec))));

#define ONNXSEQ_INLINE __attribute__((always_inline))

constexpr Size lesser(Size a, Size b) { return a < b ? a : b; }
constexpr Size greater(Size a, Size b) { return a > b ? a : b; }
constexpr Size in_wholes(Size size, Size whole) { return (size + whole - 1) / whole; }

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

// It may reach past the end of an array, which a pointer may not.
inline void prefetch(const float* base, Size offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(float)));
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

// 1.5 * 2^23. Adding it rounds a small float to an integer, and leaves that in the low bits.
constexpr float kRounder = 12582912.f;

// Lane i of the result is lane Pick::from(i) of `a` and then `b`.
template <typename Pick, int... Lane>
inline Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(Lane)...);
#else
  return __builtin_shuffle(a, b, SignedWords{static_cast<int>(Pick::from(Lane))...});
#endif
}

template <typename Pick>
inline Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Distance>
struct Opposite {
  static constexpr Size from(int lane) { return lane ^ Distance; }
};

// Leaves the result in every lane.
template <int Distance = kLanes / 2, typename Join>
inline Vec fold_lanes(Vec x, Join join) {
  x = join(x, shuffle<Opposite<Distance>>(x, x));
  if constexpr (Distance > 1) x = fold_lanes<Distance / 2>(x, join);
  return x;
}

inline float sum_of_lanes(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return a + b; })[0];
}

// Calls visit(first, available) for each vector of a row. For a whole one, the compiler knows that
// it is.
template <typename Visit>
ONNXSEQ_INLINE inline void for_each_vector(Size size, Visit visit) {
  Size k = 0;
  for (; k + kLanes <= size; k += kLanes) visit(k, kLanes);
  if (k < size) visit(k, size - k);
}

// Calls visit(i, j) for each sum of a tile, unrolled, so that the sums stay in registers.
template <int Rows, int Vectors, typename Visit>
ONNXSEQ_INLINE inline void for_each_sum(Visit visit) {
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) visit(i, j);
  }
}

}  // namespace
}  // namespace onnxseq
