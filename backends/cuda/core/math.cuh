// Elementary functions, as accurate as data stored as T needs. cpu/core/math.h is the CPU's
// version.
#pragma once

#include "common/core/logistic.h"

namespace cvops::cuda {

template <typename T>
struct Math {
  using A = Working<T>;
  static constexpr bool kDouble = sizeof(T) == 8;

  // The divisor must be near 1. In float32 the result is accurate to two ulps.
  __device__ __forceinline__ static A divide(A a, A b) {
    if constexpr (kDouble) {
      return a / b;
    } else {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
      return a * b;
    }
  }

  // 16-bit data gets the hardware's approximate exp2. Its error, about |x| ulps of float32, is lost
  // when the result is rounded to 16 bits.
  __device__ __forceinline__ static A exp(A x) {
    if constexpr (sizeof(T) == 2) {
      x *= 1.44269504f;
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else {
      return ::exp(x);
    }
  }

  // x must be from 0 to 1.
  __device__ __forceinline__ static A log1p(A x) {
    if constexpr (kDouble) {
      return ::log1p(x);
    } else if constexpr (sizeof(T) == 2) {
      // This is the best polynomial of its degree. Its relative error is within 1e-5, a fiftieth of
      // float16's rounding error.
      const A rest = 0.32622604f + x * (-0.21240408f + x * (0.10359248f - 0.024734472f * x));
      return x * (1 + x * (-0.49953947f + x * rest));
    } else {
      return log1p_series<Math>(x);
    }
  }

  __device__ __forceinline__ static A expm1(A x) { return ::expm1(x); }
  __device__ __forceinline__ static A log(A x) { return ::log(x); }
  __device__ __forceinline__ static A abs(A x) { return fabs(x); }
  __device__ __forceinline__ static A multiply_add(A a, A b, A c) { return a * b + c; }
};

}  // namespace cvops::cuda
