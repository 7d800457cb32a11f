// The sigmoid and softplus functions, for a scalar on CUDA or a SIMD vector on the CPU. The `Math`
// parameter supplies the backend's elementary functions: cpu/core/math.h or cuda/core/math.cuh.
#pragma once

#include "common/core/tensor.h"

namespace cvops {

// Returns ln(1 + x) for x from 0 to 1, to float32's precision. It sums the series of 2 artanh(s),
// where s = x / (2 + x) <= 1/3.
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

// The sigmoid and softplus of x and of -x. All four come from exp(-|x|), which cannot overflow, and
// no step subtracts nearly equal numbers.
template <typename Math, typename V>
struct Logistic {
  V p, q;                         // sigmoid(x) and sigmoid(-x)
  V softplus, mirrored_softplus;  // softplus(x) = -ln q, and softplus(-x) = -ln p

  CVOPS_INLINE static V decay(V x) { return Math::exp(-Math::abs(x)); }

  CVOPS_INLINE explicit Logistic(V x) : Logistic(x, decay(x), Math::log1p(decay(x))) {}

  // This form is for a caller that has computed small = decay(x) and logarithm = log1p(small) in
  // loops of its own.
  CVOPS_INLINE Logistic(V x, V small, V logarithm) {
    const V larger = Math::divide(V{} + 1, small + 1), smaller = small * larger;
    p = x < 0 ? smaller : larger, q = x < 0 ? larger : smaller;
    softplus = (x < 0 ? V{} : x) + logarithm, mirrored_softplus = logarithm - (x < 0 ? x : V{});
  }
};

}  // namespace cvops
