// A cache line of channels in the working type: what the RoI kernels hold of a pixel or a bin.
#pragma once

#include <array>
#include <cmath>

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace cvops::cpu {

template <typename A>
struct Line {
  static constexpr int kChannels = kCacheLine / sizeof(A), kVectors = kCacheLine / kVectorBytes;
  Vector<A> of[kVectors];

  template <typename T>
  CVOPS_INLINE static Line from(const T* source) {
    Line line;
    for (int i = 0; i < kVectors; ++i) line.of[i] = load(source + i * kLanes<A>);
    return line;
  }

  CVOPS_INLINE static Line filled(A value) {
    Line line;
    for (auto& vector : line.of) vector = broadcast(value);
    return line;
  }

  template <typename T>
  CVOPS_INLINE void write_to(T* target) const {
    for (int i = 0; i < kVectors; ++i) store(target + i * kLanes<A>, of[i]);
  }

  CVOPS_INLINE void add(const Line& other, A weight) {
    for (int i = 0; i < kVectors; ++i) of[i] = multiply_add(other.of[i], broadcast(weight), of[i]);
  }

  // The lanes of the result add up to the dot product.
  CVOPS_INLINE Vector<A> times(const Line& other) const {
    Vector<A> sums = of[0] * other.of[0];
    for (int i = 1; i < kVectors; ++i) sums = multiply_add(of[i], other.of[i], sums);
    return sums;
  }

  CVOPS_INLINE friend Line operator+(const Line& a, const Line& b) {
    Line sum;
    for (int i = 0; i < kVectors; ++i) sum.of[i] = a.of[i] + b.of[i];
    return sum;
  }

  CVOPS_INLINE friend Line rounded_product(const Line& a, A factor) {
    Line product;
    for (int i = 0; i < kVectors; ++i) product.of[i] = a.of[i] * factor;
    return product;
  }
};

// For each channel, the largest of the lines offered and its number. Of equals, the last offered.
template <typename A>
struct Largest {
  using Numbers = decltype(Vector<A>{} < Vector<A>{});
  Line<A> best = Line<A>::filled(-INFINITY);
  Numbers numbers[Line<A>::kVectors];

  CVOPS_INLINE explicit Largest(int none) {
    for (auto& vector : numbers) vector = Numbers{} + none;
  }

  CVOPS_INLINE void offer(const Line<A>& line, int number) {
    for (int i = 0; i < Line<A>::kVectors; ++i) {
      numbers[i] = line.of[i] >= best.of[i] ? Numbers{} + number : numbers[i];
      best.of[i] = line.of[i] > best.of[i] ? line.of[i] : best.of[i];
    }
  }

  CVOPS_INLINE auto winners() const {
    using Number = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
    return read_as<std::array<Number, Line<A>::kChannels>>(numbers);
  }
};

}  // namespace cvops::cpu
