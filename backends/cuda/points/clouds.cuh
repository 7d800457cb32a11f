// Batches of point clouds, and the points, boxes and distances that the CUDA searches and samplers
// share. common/points/README.md gives an overview.
#pragma once

#include <algorithm>

#include "common/core/arithmetic.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {

// The half-open range [first, last).
struct Range {
  int64_t first, last;
};

// Says which rows belong to which cloud. `count` clouds lie one after another in `rows` rows, and
// none has more than `max_points`.
struct Clouds {
  int64_t count, rows, max_points;
  const int64_t* ends;  // each stacked cloud's end row; null if all clouds have one size
  FastDivisor by_max_points;

  // Describes a batch (B, N, C), or stacked clouds (N, C) with their `ends`.
  static Clouds of(const Tensor& points, const Tensor& ends = {}) {
    const int64_t first = points.sizes[0], second = points.sizes[1];
    if (ends) return {ends.sizes[0], first, first, ends.data<int64_t>()};
    return {first, first * second, second, nullptr,
            FastDivisor(std::min<int64_t>(second, INT_MAX))};
  }

  // Returns the cloud that has this row. If the user's counts are too small, the rows left over get
  // cloud `count`, whose range is empty.
  __device__ __forceinline__ int64_t cloud_of(int64_t row) const {
    if (!ends) return row < INT_MAX ? unsigned(row) / by_max_points : row / max_points;
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      ends[middle] > row ? high = middle : low = middle + 1;
    }
    return low;
  }

  __device__ Range range(int64_t cloud) const {
    if (cloud >= count) return {0, 0};
    if (!ends) return {cloud * max_points, (cloud + 1) * max_points};
    return {cloud ? min(ends[cloud - 1], rows) : 0, min(ends[cloud], rows)};
  }
};

// A point of up to three dimensions. Missing coordinates are zeros.
template <typename A>
struct Point {
  A coords[3];

  __device__ __forceinline__ static Point read(const A* rows, int64_t row, int num_dims) {
    Point point;
    for (int c = 0; c < 3; ++c)
      point.coords[c] = c < num_dims ? __ldg(rows + row * num_dims + c) : 0;
    return point;
  }
  __device__ __forceinline__ bool is_finite() const {
    return isfinite(coords[0]) && isfinite(coords[1]) && isfinite(coords[2]);
  }
  __device__ __forceinline__ Point from_lane(int lane) const {
    return {{shuffle(coords[0], lane), shuffle(coords[1], lane), shuffle(coords[2], lane)}};
  }
};

template <typename A>
__device__ __forceinline__ A squared(A value) {
  return rounded_product(value, value);
}

template <typename A>
__device__ __forceinline__ A squared_distance(const Point<A>& a, const Point<A>& b) {
  return squared(a.coords[0] - b.coords[0]) + squared(a.coords[1] - b.coords[1]) +
         squared(a.coords[2] - b.coords[2]);
}

// An axis-aligned bounding box, which starts empty.
template <typename A>
struct Bounds {
  Point<A> low = {{INFINITY, INFINITY, INFINITY}}, high = {{-INFINITY, -INFINITY, -INFINITY}};

  // Grows the box to cover another. NaN coordinates are ignored.
  __device__ __forceinline__ void extend(const Point<A>& lowest, const Point<A>& highest) {
    for (int c = 0; c < 3; ++c)
      low.coords[c] = fmin(low.coords[c], lowest.coords[c]),
      high.coords[c] = fmax(high.coords[c], highest.coords[c]);
  }
  // Gives every lane the union of all the lanes' boxes.
  __device__ __forceinline__ void warp_union() {
    for (int c = 0; c < 3; ++c)
      low.coords[c] = warp_reduce_min(low.coords[c]),
      high.coords[c] = warp_reduce_max(high.coords[c]);
  }

  // Returns the squared distance from the point to the box. It is rounded in the same steps as
  // squared_distance, and rounding is monotonic, so it is an exact lower bound.
  __device__ __forceinline__ A min_distance(const Point<A>& point) const {
    A gaps[3];
    for (int c = 0; c < 3; ++c)
      gaps[c] = fmax(fmax(low.coords[c] - point.coords[c], point.coords[c] - high.coords[c]), A(0));
    return squared(gaps[0]) + squared(gaps[1]) + squared(gaps[2]);
  }
};

// The bits of a float, as an unsigned integer. Floats that are not negative have the same order as
// their bits, with NaN after infinity, so integer reductions and atomics can compare them.
template <typename A>
using Bits = std::conditional_t<sizeof(A) == 4, unsigned, unsigned long long>;
__device__ __forceinline__ unsigned bits_of(float value) { return __float_as_uint(value); }
__device__ __forceinline__ unsigned long long bits_of(double value) {
  return __double_as_longlong(value);
}
__device__ __forceinline__ float float_of(unsigned bits) { return __uint_as_float(bits); }
__device__ __forceinline__ double float_of(unsigned long long bits) {
  return __longlong_as_double(bits);
}

}  // namespace cvops::cuda
