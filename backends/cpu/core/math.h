// Elementary functions of SIMD vectors, accurate to an ulp or two. float64 is not tuned for speed,
// and calls the standard library for each lane.
#pragma once

#include <cmath>

#include "common/core/logistic.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

class Math {
 public:
  template <typename V>
  CVOPS_INLINE static V divide(V a, V b) {
    return a / b;
  }
  template <typename V>
  CVOPS_INLINE static V multiply_add(V a, V b, V c) {
    return cpu::multiply_add(a, b, c);
  }

  CVOPS_INLINE static Floats abs(Floats x) { return Floats(Uint32s(x) & 0x7fffffff); }

  // The result is at most 1.7e38. It is flushed to zero where it would be subnormal, because
  // subnormal arithmetic is slow.
  CVOPS_INLINE static Floats exp(Floats x) {
    const RangeReduction reduced(x);
    return x < -87.f ? Floats{} : multiply_add(reduced.power, reduced.excess, reduced.power);
  }

  CVOPS_INLINE static Floats expm1(Floats x) {
    const RangeReduction reduced(x);
    return multiply_add(reduced.power, reduced.excess, reduced.power - 1);
  }

  // x must be from 0 to 1.
  CVOPS_INLINE static Floats log1p(Floats x) { return log1p_series<Math>(x); }

  // x must be at least 1, or NaN.
  CVOPS_INLINE static Floats log(Floats x) {
    const Floats mantissa = Floats((Uint32s(x) & 0x7fffff) | 0x3f800000);
    const Floats exponent = Floats(Uint32s(x) >> 23 | 0x4b000000) - (0x1p23f + 127);
    return exponent * 0.69314718f + log1p(mantissa - 1) + (x - x);
  }

  static Doubles abs(Doubles x) { return by_lane(x, std::fabs); }
  static Doubles exp(Doubles x) { return by_lane(x, std::exp); }
  static Doubles expm1(Doubles x) { return by_lane(x, std::expm1); }
  static Doubles log1p(Doubles x) { return by_lane(x, std::log1p); }
  static Doubles log(Doubles x) { return by_lane(x, std::log); }

 private:
  // Writes exp(x) as power * (1 + excess), where power is 2^n for the integer n nearest to x / ln
  // 2.
  struct RangeReduction {
    Floats power, excess;

    CVOPS_INLINE explicit RangeReduction(Floats x) {
#ifdef __aarch64__
      x = vminq_f32(vmaxq_f32(x, broadcast(-87.f)), broadcast(88.f));  // These also keep a NaN.
#else
      x = x < -87.f ? broadcast(-87.f) : x;
      x = x > 88.f ? broadcast(88.f) : x;
#endif
      // Near 1.5 * 2^23 one ulp is 1, so the addition rounds to an integer and leaves n in the low
      // bits.
      const Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(0x1.8p23f));
      const Floats n = shifted - 0x1.8p23f;
      power = Floats((Uint32s(shifted) + 127) << 23);
      // Cody-Waite reduction: ln 2 is split in two parts, and the first has so few bits that its
      // product with n is exact.
      const Floats rest = multiply_add(n, broadcast(-0x1.62e4p-1f), x);
      const Floats r = multiply_add(n, broadcast(-1.42860682e-6f), rest);
      Floats series = broadcast(1.f / 5040);
#pragma GCC unroll 6
      for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f}) {
        series = multiply_add(series, r, broadcast(term));
      }
      excess = series * r;
    }
  };

  static Doubles by_lane(Doubles x, double (*function)(double)) {
    for (int i = 0; i < kLanes<double>; ++i) x[i] = function(x[i]);
    return x;
  }
};

template <typename V>
CVOPS_INLINE auto horizontal_sum(V vector) {
  auto sum = vector[0];
  for (size_t i = 1; i < sizeof(V) / sizeof(sum); ++i) sum += vector[i];
  return sum;
}

// Returns the vector with its lanes from `count` on set to zero.
template <typename V>
CVOPS_INLINE V first_lanes(V vector, int count) {
  V numbers;
  for (size_t i = 0; i < sizeof(V) / sizeof(vector[0]); ++i) numbers[i] = i;
  return numbers < std::decay_t<decltype(vector[0])>(count) ? vector : V{};
}

}  // namespace cvops::cpu
