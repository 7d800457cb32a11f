// Double-word (float-float) arithmetic, which gives about 43 bits from float32 instructions. An
// addition takes 8 of them and a product 4, where GeForce cards take as long as 64 for one in
// float64. This is plain C++, so that the error bounds built on it can be tested on a CPU.
//
// With u = 2^-24, an operation errs by a few u^2 of the size of its operands, plus a few u of their
// low words. Results are not normalised, so the low words grow by about u of the operands with each
// operation. Callers normalise after a cancellation, and often enough to keep them below 8u. Then
// no operation errs by more than 32u^2 = 2^-43, unless it underflows, which callers rule out.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops::float32 {

// The number high + low.
struct DoubleWord {
  float high, low;

  // This is no aggregate, because nvcc 13.0 can leave `low` undefined in DoubleWord{x} if it is.
  DoubleWord() = default;
  CVOPS_INLINE explicit DoubleWord(float value) : high(value), low(0) {}
  CVOPS_INLINE DoubleWord(float high, float low) : high(high), low(low) {}
};

// The error of one operation on a number type, relative to the size of its operands.
template <typename Number>
constexpr float kEpsilon = std::is_same_v<Number, float> ? 0x1p-24f : 0x1p-43f;

// This is Knuth's TwoSum.
CVOPS_INLINE DoubleWord exact_sum(float a, float b) {
  const float sum = a + b, from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

CVOPS_INLINE DoubleWord exact_product(float a, float b) {
  const float product = rounded_product(a, b);
  return {product, std::fma(a, b, -product)};
}

CVOPS_INLINE DoubleWord operator-(DoubleWord a) { return {-a.high, -a.low}; }
CVOPS_INLINE DoubleWord operator+(DoubleWord a, DoubleWord b) {
  const DoubleWord sum = exact_sum(a.high, b.high);
  return {sum.high, sum.low + (a.low + b.low)};
}
CVOPS_INLINE DoubleWord operator+(DoubleWord a, float b) {
  const DoubleWord sum = exact_sum(a.high, b);
  return {sum.high, sum.low + a.low};
}
CVOPS_INLINE DoubleWord operator-(DoubleWord a, DoubleWord b) { return a + -b; }
CVOPS_INLINE DoubleWord operator*(DoubleWord a, DoubleWord b) {
  const DoubleWord product = exact_product(a.high, b.high);
  return {product.high, std::fma(a.high, b.low, std::fma(a.low, b.high, product.low))};
}
CVOPS_INLINE DoubleWord operator*(DoubleWord a, float b) {
  const DoubleWord product = exact_product(a.high, b);
  return {product.high, std::fma(a.low, b, product.low)};
}
CVOPS_INLINE bool operator<(DoubleWord a, DoubleWord b) { return a.high - b.high < b.low - a.low; }

// These have float32 forms too, for code that is a template over the two number types.

CVOPS_INLINE float rounded(float a) { return a; }
CVOPS_INLINE float rounded(DoubleWord a) { return a.high + a.low; }

// Returns the same number with a low word of at most half an ulp of the high word.
CVOPS_INLINE float normalised(float a) { return a; }
CVOPS_INLINE DoubleWord normalised(DoubleWord a) {
  const float high = a.high + a.low;
  return {high, a.low - (high - a.high)};
}

// Multiplies by a power of two, or by its negative, which is exact.
CVOPS_INLINE float scaled(float a, float factor) { return a * factor; }
CVOPS_INLINE DoubleWord scaled(DoubleWord a, float factor) {
  return {a.high * factor, a.low * factor};
}

// The GPU's reciprocal is within one ulp, or 2u.
CVOPS_INLINE float reciprocal(float a) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
#else
  return 1 / a;
#endif
}
CVOPS_INLINE DoubleWord reciprocal(DoubleWord a) {
  a = normalised(a);
  const float guess = reciprocal(a.high);
  const float residual = std::fma(-guess, a.low, std::fma(-guess, a.high, 1.0f));
  return normalised({guess, guess * residual});
}

CVOPS_INLINE float lesser(float a, float b) { return min_of(a, b); }
CVOPS_INLINE float greater(float a, float b) { return max_of(a, b); }
CVOPS_INLINE DoubleWord lesser(DoubleWord a, DoubleWord b) {
  const bool is_first = a < b;
  return {is_first ? a.high : b.high, is_first ? a.low : b.low};
}
CVOPS_INLINE DoubleWord greater(DoubleWord a, DoubleWord b) { return -lesser(-a, -b); }

// Converts a normalised number to either type.
template <typename Number>
CVOPS_INLINE Number as(DoubleWord a) {
  if constexpr (std::is_same_v<Number, float>) {
    return a.high;
  } else {
    return a;
  }
}

template <typename Number>
CVOPS_INLINE Number as(float a) {
  return Number{a};
}

template <typename Number>
struct Vector {
  Number x, y;

  CVOPS_INLINE Vector operator+(Vector other) const { return {x + other.x, y + other.y}; }
  CVOPS_INLINE Vector operator-(Vector other) const { return {x - other.x, y - other.y}; }
  template <typename Factor>
  CVOPS_INLINE Vector operator*(Factor factor) const {
    return {x * factor, y * factor};
  }
  CVOPS_INLINE Number dot(Vector other) const { return x * other.x + y * other.y; }
  CVOPS_INLINE Number cross(Vector other) const { return x * other.y - y * other.x; }
  // A quarter turn from +x toward +y.
  CVOPS_INLINE Vector turned() const { return {-y, x}; }
  // Returns `other` in the frame whose x axis is this unit vector, and the reverse.
  CVOPS_INLINE Vector to_frame(Vector other) const { return {dot(other), cross(other)}; }
  CVOPS_INLINE Vector from_frame(Vector other) const {
    return *this * other.x + turned() * other.y;
  }
};

using Corner = Vector<float>;
using WideVector = Vector<DoubleWord>;

CVOPS_INLINE WideVector exact_difference(Corner a, Corner b) {
  return {exact_sum(a.x, -b.x), exact_sum(a.y, -b.y)};
}

template <typename Number>
CVOPS_INLINE Vector<Number> as(WideVector a) {
  return {as<Number>(a.x), as<Number>(a.y)};
}

// Returns |x| + |y|, which the error bounds use as the size of a vector.
CVOPS_INLINE float size_of(Corner a) { return std::fabs(a.x) + std::fabs(a.y); }
CVOPS_INLINE float size_of(WideVector a) { return size_of(as<float>(a)); }

constexpr float kMaxAngle = 0x1p12f;

// Returns (cos, sin), each within 2^-43, for an angle within kMaxAngle. The angle is reduced by
// quarter turns to within pi / 4, where the Taylor series are summed, their small terms in float32.
CVOPS_INLINE WideVector unit_vector(float angle) {
  const float turns = std::rint(angle * 0.636619772f);
  // The three constants add up to pi / 2. The first subtraction is exact.
  DoubleWord rest = exact_product(turns, 0x1.777a5cp-25f) + std::fma(turns, -0x1.921fb6p0f, angle);
  rest = normalised({rest.high, std::fma(turns, 0x1.ee59dap-50f, rest.low)});
  const DoubleWord square = rest * rest;
  const float z = square.high;
  // This is a step of Horner's rule. Each coefficient is larger than what is added to it.
  const auto step = [&](DoubleWord sum, float high, float low) {
    const DoubleWord product = sum * square, total = normalised({high, product.high});
    return DoubleWord{total.high, total.low + (product.low + low)};
  };
  DoubleWord sin{z * (1 / 362880.f + z * (-1 / 39916800.f + z * (1 / 6227020800.f)))};
  sin = normalised({-0x1.a01a02p-13f, sin.high + 0x1.7f97fap-39f});  // -1 / 7!
  sin = step(sin, 0x1.111112p-7f, -0x1.dddddep-32f);                 // 1 / 5!
  sin = step(sin, -0x1.555556p-3f, 0x1.555556p-28f);                 // -1 / 3!
  sin = normalised(step(sin, 1, 0) * rest);
  DoubleWord cos{z * (-1 / 3628800.f + z * (1 / 479001600.f + z * (-1 / 87178291200.f)))};
  cos = normalised({0x1.a01a02p-16f, cos.high - 0x1.7f97fap-42f});  // 1 / 8!
  cos = step(cos, -0x1.6c16c2p-10f, 0x1.27d27ep-35f);               // -1 / 6!
  cos = step(cos, 0x1.555556p-5f, -0x1.555556p-30f);                // 1 / 4!
  cos = normalised(step(step(cos, -0.5f, 0), 1, 0));
  const int quadrant = int(turns);
  const WideVector unit = quadrant & 1 ? WideVector{-sin, cos} : WideVector{cos, sin};
  return quadrant & 2 ? WideVector{-unit.x, -unit.y} : unit;
}

}  // namespace cvops::float32
