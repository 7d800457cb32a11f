// The logistic function and its relatives, for a number on CUDA or a vector on the CPU. `Math` is
// the backend's elementary functions: cpu/math.h or cuda/math.cuh.
#pragma once

#include "common/core/tensor.h"

namespace cvops {

// ln(1 + x) for x from 0 to 1, to float32's precision: 2 artanh(s), with s = x / (2 + x) <= 1/3.
template <typename Math, typename V>
CVOPS_INLINE V log1p_series(V x) {
  const V s = Math::divide(x, x + 2), square = s * s;
  V sum = Math::multiply_add(square, V{} + 2.f / 13, V{} + 2.f / 11);
  sum = Math::multiply_add(sum, square, V{} + 2.f / 9);
  sum = Math::multiply_add(sum, square, V{} + 2.f / 7);
  sum = Math::multiply_add(sum, square, V{} + 2.f / 5);
  sum = Math::multiply_add(sum, square, V{} + 2.f / 3);
  return s * Math::multiply_add(sum, square, V{} + 2);
}

// All from one exponential that cannot overflow, and with no difference that could cancel.
template <typename Math, typename V>
struct Logistic {
  V p, q;                         // the sigmoid of x, and of -x
  V softplus, mirrored_softplus;  // -ln q and -ln p

  CVOPS_INLINE static V decay(V x) { return Math::exp(-Math::abs(x)); }

  CVOPS_INLINE explicit Logistic(V x) : Logistic(x, decay(x), Math::log1p(decay(x))) {}

  // With the decay and its log1p, for a caller that has worked them out in loops of their own.
  CVOPS_INLINE Logistic(V x, V small, V logarithm) {
    const V larger = Math::divide(V{} + 1, small + 1), smaller = small * larger;
    p = x < 0 ? smaller : larger, q = x < 0 ? larger : smaller;
    softplus = (x < 0 ? V{} : x) + logarithm, mirrored_softplus = logarithm - (x < 0 ? x : V{});
  }
};

}  // namespace cvops
