// Arithmetic whose rounding is the same on every backend.
#pragma once

#include <cmath>
#include <cstring>

#include "common/core/tensor.h"

namespace cvops {

// Returns a * b, rounded, so that the compiler cannot fuse it with a later addition (FMA). A
// difference of one ulp can move a coordinate into the next pixel, where the gradient is different.
// The host compiler needs no help, because it is run with -ffp-contract=off.
template <typename A>
CVOPS_INLINE A rounded_product(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

// min_of and max_of compile to one instruction on either device. Neither argument may be NaN.
template <typename A>
CVOPS_INLINE A min_of(A a, A b) {
#ifdef __CUDA_ARCH__
  return min(a, b);
#else
  return a < b ? a : b;
#endif
}

template <typename A>
CVOPS_INLINE A max_of(A a, A b) {
#ifdef __CUDA_ARCH__
  return max(a, b);
#else
  return a > b ? a : b;
#endif
}

// Returns the greater of two values, or NaN if either is NaN. On the CPU they may be SIMD vectors.
template <typename A>
CVOPS_INLINE A max_or_nan(A a, A b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<A, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  // These are two selects because GCC makes slow AVX-512 code from two comparisons in one
  // condition.
  const A unless_a_is_nan = a > b ? a : b;
  return a != a ? a : unless_a_is_nan;
}

// Returns max(0, 1 - |distance|): the bilinear weight of a pixel at this distance from a sample.
template <typename A>
CVOPS_INLINE A linear_weight(A distance) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return __saturatef(1 - fabsf(distance));
#endif
  return max_of(A(0), 1 - std::fabs(distance));
}

// Returns keep ? value : 0. The CPU uses a bit mask, because GCC turns a series of selects into a
// branch.
template <typename A>
CVOPS_INLINE A zero_unless(bool keep, A value) {
#ifdef __CUDA_ARCH__
  return keep ? value : 0;
#else
  std::conditional_t<sizeof(A) == 4, int32_t, int64_t> bits;
  std::memcpy(&bits, &value, sizeof(A));
  bits &= -decltype(bits)(keep);
  std::memcpy(&value, &bits, sizeof(A));
  return value;
#endif
}

// Returns floor(value), which must fit in an int. SSE2 has no floor instruction, and a library call
// would not vectorise, so the baseline build truncates and corrects.
template <typename A>
CVOPS_INLINE int floor_to_int(A value) {
#if defined(__CUDA_ARCH__) || defined(__AVX2__) || defined(__aarch64__)
  return static_cast<int>(std::floor(value));
#else
  const int truncated = static_cast<int>(value);
  return truncated - (value < static_cast<A>(truncated));
#endif
}

}  // namespace cvops
