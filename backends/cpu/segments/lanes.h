// How the CPU holds a pack of channels (see common/segments/lanes.h), and how it loads rows.
#pragma once

#include "cpu/core/portable.h"

// Some of these headers need the names that the header above defines.
#include "common/segments/lanes.h"
#include "cpu/core/math.h"
#include "cpu/core/memory.h"

namespace cvops::cpu {
namespace {

typedef int32_t Int32s __attribute__((vector_size(kVectorBytes)));

// T is float or one of the 16-bit floats.
template <typename T>
struct VectorLanes {
  using Stored = T;
  using Scalar = float;
  using Values = Floats;
  using Rows = Int32s;
  static constexpr int kChannels = kLanes<T>;

  CVOPS_INLINE static Floats load(const T* source, int count) {
    return count == kChannels ? cpu::load(source) : cpu::load(source, count);
  }
  CVOPS_INLINE static void store(T* target, Floats values, int count) {
    count == kChannels ? cpu::store(target, values) : cpu::store(target, values, count);
  }
  CVOPS_INLINE static void store_rows(int64_t* target, Int32s rows, int count) {
    int lanes[kChannels];
    std::memcpy(lanes, &rows, sizeof(rows));
    count == kChannels ? std::copy_n(lanes, kChannels, target) : std::copy_n(lanes, count, target);
  }
  CVOPS_INLINE static Floats exp(Floats values) { return Math::exp(values); }

  template <typename Mask, typename V>
  CVOPS_INLINE static V select(Mask condition, V chosen, V otherwise) {
    return condition ? chosen : otherwise;
  }
};

// A whole pack of several float32 vectors. It has only what a sum needs.
struct WideLanes {
  static constexpr int kVectors = 4, kChannels = kVectors * kLanes<float>;
  using Stored = float;
  using Scalar = float;
  struct Values {
    Floats vectors[kVectors];

    CVOPS_INLINE Values operator+(Values other) const {
      for (int i = 0; i < kVectors; ++i) other.vectors[i] += vectors[i];
      return other;
    }
    CVOPS_INLINE Values operator/(float divisor) const {
      Values result;
      for (int i = 0; i < kVectors; ++i) result.vectors[i] = vectors[i] / divisor;
      return result;
    }
  };

  CVOPS_INLINE static Values load(const float* source, int /*count*/) {
    Values values;
    for (int i = 0; i < kVectors; ++i) values.vectors[i] = cpu::load(source + i * kLanes<float>);
    return values;
  }
  CVOPS_INLINE static void store(float* target, Values values, int /*count*/) {
    for (int i = 0; i < kVectors; ++i) cpu::store(target + i * kLanes<float>, values.vectors[i]);
  }
};

template <typename Body>
void dispatch_lanes(Dtype dtype, int64_t, const Body& body) {
  dispatch_float_type(dtype, [&](auto stored) {
    using T = decltype(stored);
    body(std::conditional_t<std::is_same_v<T, double>, ScalarLanes<T>, VectorLanes<T>>{});
  });
}

// The processor runs ahead by itself. But it cannot foresee the rows of a sorted index, and it
// follows the passes over a chunk's packs less well than one pass through memory.
constexpr int kRowsInFlight = 1, kPrefetchDistance = 16, kRowsAhead = 64;

template <int Channels, typename T>
CVOPS_INLINE void prefetch_row(const T* first, int64_t stride, const int* order, int position) {
  const int row = order ? order[position + kPrefetchDistance] : position + kRowsAhead;
  for (int c = 0; c < Channels; c += kCacheLine / sizeof(T))
    __builtin_prefetch(first + row * stride + c);
}

}  // namespace
}  // namespace cvops::cpu
