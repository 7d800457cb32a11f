// Elementary functions for data stored as T; cpu/math.h is the counterpart.
#pragma once

#include "common/core/logistic.h"

namespace cvops::cuda {

template <typename T>
struct Math {
  using A = Working<T>;
  static constexpr bool kDouble = sizeof(T) == 8;

  // For a divisor near 1, where two ulps are good enough.
  __device__ __forceinline__ static A divide(A a, A b) {
    if constexpr (kDouble) {
      return a / b;
    } else {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
      return a * b;
    }
  }

  // For 16 bits, one instruction, whose error of |x| ulps of float32 does not show.
  __device__ __forceinline__ static A exp(A x) {
    if constexpr (sizeof(T) == 2) {
      x *= 1.44269504f;
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    } else {
      return ::exp(x);
    }
  }

  // For x from 0 to 1.
  __device__ __forceinline__ static A log1p(A x) {
    if constexpr (kDouble) {
      return ::log1p(x);
    } else if constexpr (sizeof(T) == 2) {
      // The best of its degree: within 1e-5 of the value, a fiftieth of a float16's rounding.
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
