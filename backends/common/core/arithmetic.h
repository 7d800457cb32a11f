// Arithmetic whose rounding is the same on every backend.
#pragma once

#include <cmath>
#include <cstring>

#include "common/core/tensor.h"

namespace cvops {

// A product that is rounded before anything is added to it. One ulp can move a coordinate into the
// next cell, where the slope is another. (The host compiler is told never to fuse.)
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

// One instruction on either device. Neither argument may be NaN.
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

// The greater of two values, or NaN if either is. On the CPU they may be vectors.
template <typename A>
CVOPS_INLINE A max_or_nan(A a, A b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<A, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  // GCC makes slow AVX-512 code of two comparisons joined in one condition.
  const A unless_a_is_nan = a > b ? a : b;
  return a != a ? a : unless_a_is_nan;
}

// The bilinear weight of a pixel at this distance from a sample.
template <typename A>
CVOPS_INLINE A tent(A distance) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return __saturatef(1 - fabsf(distance));
#endif
  return max_of(A(0), 1 - std::fabs(distance));
}

// keep ? value : 0. As a mask on the CPU, where GCC turns a run of selections into a branch.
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

// For a value within int's range. SSE2 has no floor, and a library call would not vectorise.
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
