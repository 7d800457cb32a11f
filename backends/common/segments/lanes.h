// The passes of passes.h are written once, over a type `Lanes` that says how a pack of channels is
// held. ScalarLanes is the simplest such type, and each backend adds a wider one.
#pragma once

#include <cmath>

#include "common/core/portable.h"

#ifdef __CUDACC__
#define CVOPS_DEVICE_INLINE __device__ __forceinline__
#else
#define CVOPS_DEVICE_INLINE CVOPS_INLINE
#endif

namespace CVOPS_BACKEND {
namespace {

// T is float, double or int64_t. `count` is the number of channels that the pack really has.
template <typename T>
struct ScalarLanes {
  using Stored = T;
  using Scalar = T;
  using Values = T;  // has arithmetic and comparisons, also with a Scalar
  using Rows = int;  // the same for the number of a row in each channel
  static constexpr int kChannels = 1;

  CVOPS_DEVICE_INLINE static T load(const T* source, int /*count*/) { return *source; }
  CVOPS_DEVICE_INLINE static void store(T* target, T values, int /*count*/) { *target = values; }
  CVOPS_DEVICE_INLINE static void store_rows(int64_t* target, int rows, int /*count*/) {
    *target = rows;
  }
  CVOPS_DEVICE_INLINE static T exp(T values) { return std::exp(values); }

  template <typename V>
  CVOPS_DEVICE_INLINE static V select(bool condition, V chosen, V otherwise) {
    return condition ? chosen : otherwise;
  }
};

}  // namespace
}  // namespace CVOPS_BACKEND
