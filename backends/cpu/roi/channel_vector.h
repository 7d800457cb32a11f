// The SIMD unit of the CPU's RoI kernels. They vectorise along channels, because all channels of a
// bin read the same pixels with the same weights.
#pragma once

#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

// Consecutive channels of one pixel or bin, in the working type. By default they fill one cache
// line, which is one or more SIMD registers.
template <typename A, int Bytes = kCacheLine>
struct ChannelVector {
  using Element = A;
  using Register = std::conditional_t<Bytes == sizeof(FourFloats), FourFloats, Vector<A>>;
  static constexpr int kChannels = Bytes / sizeof(A), kVectors = Bytes / sizeof(Register);
  Register of[kVectors];

  template <typename T>
  CVOPS_INLINE static ChannelVector from(const T* source) {
    ChannelVector block;
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (std::is_same_v<T, A>) {
        block.of[i] = read_as<Register>(source + i * kLanes<A>);
      } else {
        block.of[i] = load(source + i * kLanes<A>);
      }
    }
    return block;
  }

  CVOPS_INLINE static ChannelVector filled(A value) {
    ChannelVector block;
    for (auto& vector : block.of) vector = value - Register{};
    return block;
  }

  CVOPS_INLINE void write_to(A* target) const {
    for (int i = 0; i < kVectors; ++i)
      std::memcpy(target + i * kLanes<A>, &of[i], sizeof(Register));
  }

  CVOPS_INLINE void add(const ChannelVector& other, A weight) {
    for (int i = 0; i < kVectors; ++i)
      of[i] = multiply_add(other.of[i], weight - Register{}, of[i]);
  }

  // Returns a register whose lanes add up to the dot product.
  CVOPS_INLINE Register partial_dot(const ChannelVector& other) const {
    Register sums = of[0] * other.of[0];
    for (int i = 1; i < kVectors; ++i) sums = multiply_add(of[i], other.of[i], sums);
    return sums;
  }

  CVOPS_INLINE friend ChannelVector operator+(const ChannelVector& a, const ChannelVector& b) {
    ChannelVector sum;
    for (int i = 0; i < kVectors; ++i) sum.of[i] = a.of[i] + b.of[i];
    return sum;
  }

  CVOPS_INLINE friend ChannelVector rounded_product(const ChannelVector& a, A factor) {
    ChannelVector product;
    for (int i = 0; i < kVectors; ++i) product.of[i] = a.of[i] * factor;
    return product;
  }
};

// For float32 maps with so few channels that a whole cache line would be mostly padding.
using FourChannels = ChannelVector<float, sizeof(FourFloats)>;

// Loads the channel vectors of pixels that lie `stride` elements apart, either in a PackedSlice or
// in a channels-last map.
template <typename Channels, typename T = typename Channels::Element>
struct Pixels {
  const T* first;
  int64_t stride;
  int width;

  CVOPS_INLINE Channels operator[](int pixel) const {
    return Channels::from(first + pixel * stride);
  }
  CVOPS_INLINE Channels operator()(int y, int x) const { return (*this)[y * width + x]; }
};

}  // namespace cvops::cpu
