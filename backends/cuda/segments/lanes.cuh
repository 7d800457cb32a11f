// How a CUDA thread holds a pack of channels (see common/segments/lanes.h), and how it loads rows.
#pragma once

#include "cuda/core/portable.cuh"

// Some of these headers need the names that the header above defines.
#include "common/segments/lanes.h"
#include "cuda/core/math.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace {

// Four values with elementwise operators. A scalar converts to four copies of itself.
template <typename A>
struct alignas(4 * sizeof(A)) Quad {
  A lanes[4];

  Quad() = default;
  __device__ __forceinline__ Quad(A value) : lanes{value, value, value, value} {}

#define CVOPS_QUAD_OPERATOR(Result, symbol)                                                 \
  [[maybe_unused]] __device__ __forceinline__ friend Quad<Result> operator symbol(Quad a,   \
                                                                                  Quad b) { \
    Quad<Result> result;                                                                    \
    for (int i = 0; i < 4; ++i) result.lanes[i] = a.lanes[i] symbol b.lanes[i];             \
    return result;                                                                          \
  }
  CVOPS_QUAD_OPERATOR(A, +)
  CVOPS_QUAD_OPERATOR(A, -)
  CVOPS_QUAD_OPERATOR(A, *)
  CVOPS_QUAD_OPERATOR(A, /)
  CVOPS_QUAD_OPERATOR(int, <)
  CVOPS_QUAD_OPERATOR(int, <=)
  CVOPS_QUAD_OPERATOR(int, ==)
#undef CVOPS_QUAD_OPERATOR
};

// T is float or one of the 16-bit floats. Every pack is whole and aligned.
template <typename T>
struct QuadLanes {
  using Stored = T;
  using Scalar = float;
  using Values = Quad<float>;
  using Rows = Quad<int>;
  static constexpr int kChannels = 4;

  __device__ __forceinline__ static Values load(const T* source, int) {
    const auto pack = Pack<T, 4>::load(source);
    Values values;
    for (int i = 0; i < 4; ++i) values.lanes[i] = pack[i];
    return values;
  }
  __device__ __forceinline__ static void store(T* target, Values values, int) {
    Pack<T, 4>::store(target, values.lanes);
  }
  __device__ __forceinline__ static void store_rows(int64_t* target, Rows rows, int) {
    for (int i = 0; i < 4; i += 2)
      *reinterpret_cast<longlong2*>(target + i) = make_longlong2(rows.lanes[i], rows.lanes[i + 1]);
  }
  __device__ __forceinline__ static Values exp(Values values) {
    for (int i = 0; i < 4; ++i) values.lanes[i] = Math<T>::exp(values.lanes[i]);
    return values;
  }

  template <typename V>
  __device__ __forceinline__ static V select(Quad<int> condition, V chosen, V otherwise) {
    for (int i = 0; i < 4; ++i)
      chosen.lanes[i] = condition.lanes[i] ? chosen.lanes[i] : otherwise.lanes[i];
    return chosen;
  }
};

// The plan aligns every tensor to 16 bytes.
template <typename Body>
void dispatch_lanes(Dtype dtype, int64_t channels, const Body& body) {
  if (dtype == Dtype::float64) return body(ScalarLanes<double>{});
  if (channels % 4 == 0) {
    return dispatch_stored_type<float>(dtype,
                                       [&](auto stored) { body(QuadLanes<decltype(stored)>{}); });
  }
  if (dtype != Dtype::float32) reject("16-bit rows need a multiple of 4 channels; pass float32");
  body(ScalarLanes<float>{});
}

// A thread issues the loads of this many rows before it uses the first.
constexpr int kRowsInFlight = 4;

template <int>
__device__ __forceinline__ void prefetch_row(const void*, int64_t, const int*, int) {}

}  // namespace
}  // namespace cvops::cuda
