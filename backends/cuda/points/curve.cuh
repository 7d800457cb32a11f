// Sorts each cloud along a Hilbert curve, so that any run of its points lies close together. Only
// speed depends on that order, never a result.
#pragma once

#include <algorithm>
#include <cub/block/block_radix_sort.cuh>

#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda::curve {

constexpr int kBitsAnAxis = 10, kBits = 3 * kBitsAnAxis;

// Maps a cloud into the curve's cube: evenly near its middle, and by the logarithm far from there,
// so that neither outliers nor a clump take all the resolution.
struct Lens {
  float middle[3], inverse_radius, cells_an_octave;

  __device__ unsigned cell(float value, int axis) const {
    constexpr float kHalf = 1 << (kBitsAnAxis - 1);
    const float offset = (value - middle[axis]) * inverse_radius;
    const float cells = fminf(__log2f(1 + fabsf(offset)) * cells_an_octave, kHalf - 1);
    return kHalf + copysignf(cells, offset);
  }
};

// Of several values at once. Lanes that do not count bring NaN.
template <int Count>
__device__ __forceinline__ void find_medians(const float (&values)[Count], float* medians) {
  int lower[Count] = {};
#pragma unroll 4
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < Count; ++i) lower[i] += from_lane(values[i], lane) < values[i];
  }
  const int half = __popc(lanes_where(!isnan(values[0]))) / 2;
  for (int i = 0; i < Count; ++i) medians[i] = greatest_in_warp(lower[i] <= half ? values[i] : NAN);
}

// A warp looks at 32 points of a cloud. Repeats count once, since padding may be most of it.
template <typename A>
__device__ __forceinline__ Lens fit_lens(const A* rows, int columns, Range range) {
  constexpr float kMostOctaves = 12, kMargin = 4;
  const int64_t row = range.first + (range.last - range.first) * lane_in_warp() / kWarp;
  const auto sample = Point<A>::read(rows, row, columns);
  Point<float> point{{float(sample.at[0]), float(sample.at[1]), float(sample.at[2])}};
  const float digest = point.at[0] + 1.618f * point.at[1] + 2.718f * point.at[2];
  if ((__match_any_sync(kWholeWarp, digest) & earlier_lanes()) || !isfinite(digest))
    point = {{NAN, NAN, NAN}};
  Lens lens;
  find_medians(point.at, lens.middle);
  float distance[] = {NAN}, radius;
  for (int c = 0; c < 3; ++c) distance[0] = fmaxf(distance[0], fabsf(point.at[c] - lens.middle[c]));
  find_medians(distance, &radius);
  lens.inverse_radius = radius > 0 ? __frcp_rn(radius) : 1;
  const float octaves = __log2f(2 + kMargin * greatest_in_warp(distance[0]) * lens.inverse_radius);
  lens.cells_an_octave = __fdividef(1 << (kBitsAnAxis - 1), fminf(octaves, kMostOctaves));
  return lens;
}

// From the coarsest bit down, the cell is mirrored and turned into its octant's own frame. The
// interleaved bits are then the Gray code of its place (Skilling, 2004).
template <int Bits, typename A>
__device__ __forceinline__ unsigned place_on_curve(const Point<A>& point, const Lens& lens) {
  constexpr int kLevels = ceil_div(Bits, 3);
  if (!point.is_finite()) return (1u << Bits) - 1;
  unsigned place = 0, cell[3];
  for (int c = 0; c < 3; ++c) cell[c] = lens.cell(point.at[c], c) >> (kBitsAnAxis - kLevels);
  for (int bit = kLevels - 1; bit >= 0; --bit) {
    const unsigned finer = (1u << bit) - 1;
    for (unsigned& axis : cell) {
      const bool is_upper = axis >> bit & 1;
      const unsigned exchanged = is_upper ? 0 : (cell[0] ^ axis) & finer;
      axis ^= exchanged, cell[0] ^= is_upper ? finer : exchanged;
      place = 2 * place + is_upper;
    }
  }
  for (int shift = 1; shift < kBits; shift *= 2) place ^= place >> shift;
  return place >> (3 * kLevels - Bits);
}

// One block sorts a small cloud, by keys whose low bits are the points' numbers.
constexpr int kThreads = 1024, kItems = 4, kNumberBits = bits_for(kThreads * kItems - 1);

template <typename A>
__global__ __launch_bounds__(kThreads) void sort_small(const A* rows, int columns, int count,
                                                       int* order) {
  using Sort = cub::BlockRadixSort<unsigned, kThreads, kItems>;
  __shared__ typename Sort::TempStorage storage;
  __shared__ Lens lens;
  const int first = blockIdx.x * count;
  Point<A> points[kItems];
  for (int i = 0; i < kItems; ++i)
    points[i] = Point<A>::read(rows, first + min(threadIdx.x * kItems + i, count - 1), columns);
  if (threadIdx.x < kWarp) {
    const Lens fitted = fit_lens(rows, columns, {first, first + count});
    if (threadIdx.x == 0) lens = fitted;
  }
  __syncthreads();
  unsigned keys[kItems];
  for (int i = 0; i < kItems; ++i) {
    const unsigned number = threadIdx.x * kItems + i;
    keys[i] = number < count
                  ? place_on_curve<32 - kNumberBits>(points[i], lens) << kNumberBits | number
                  : ~0u;
  }
  Sort(storage).SortBlockedToStriped(keys, kNumberBits);
  for (int i = 0; i < kItems; ++i) {
    const int place = i * kThreads + threadIdx.x;
    if (place < count) order[first + place] = first + keys[i] % (1 << kNumberBits);
  }
}

// The rows' numbers in that order. A cloud keeps its range, and equal points their order.
template <typename A>
const int* order_of(const Context& context, const A* rows, int columns, Clouds clouds) {
  const bool is_small = !clouds.ends && clouds.longest <= kThreads * kItems;
  Tensor scratch =
      Tensor::dense(Dtype::int32, {is_small ? clouds.rows : clouds.count * int(sizeof(Lens))});
  context.allocate({&scratch});
  if (is_small) {
    launch(context, sort_small<A>, {clouds.count, kThreads}, rows, columns, int(clouds.longest),
           scratch.data<int>());
    return scratch.data<int>();
  }
  Pairs pairs(context, clouds.rows);
  Lens* lenses = scratch.data<Lens>();
  for_each(context, clouds.count * kWarp, [=] __device__(int64_t thread) {
    const Range range = clouds.range(thread / kWarp);
    if (range.first == range.last) return;
    const Lens lens = fit_lens(rows, columns, range);
    if (lane_in_warp() == 0) lenses[thread / kWarp] = lens;
  });
  const int cloud_bits = bits_for(clouds.count - !clouds.ends);
  const int curve_bits = std::min(kBits, 32 - cloud_bits);
  for_each(context, clouds.rows,
           [=, keys = pairs.keys, numbers = pairs.values] __device__(int64_t row) {
    const auto point = Point<A>::read(rows, row, columns);
    const int64_t cloud = clouds.holding(row);
    const unsigned place = cloud < clouds.count ? place_on_curve<kBits>(point, lenses[cloud]) : 0;
    keys[row] = unsigned(cloud) << curve_bits | place >> (kBits - curve_bits);
    numbers[row] = row;
  });
  pairs.sort(context, cloud_bits + curve_bits);
  return pairs.values;
}

// A point in that order. One that is not finite is all NaN.
template <typename A>
struct alignas(16) Entry {
  Point<A> point;
  unsigned number;

  __device__ __forceinline__ static Entry read(const A* rows, int row, int columns) {
    const auto point = Point<A>::read(rows, row, columns);
    return {point.is_finite() ? point : Point<A>{{NAN, NAN, NAN}}, unsigned(row)};
  }
};

// Calls body(first cloud, how many) on parts of (B, N, C) whose rows int32 can number.
template <typename Body>
void for_each_part(const Tensor& points, Body body) {
  const int64_t most = INT_MAX / std::max<int64_t>(points.sizes[1], 1);
  for (int64_t first = 0; first < points.sizes[0]; first += most)
    body(first, std::min(most, points.sizes[0] - first));
}

}  // namespace cvops::cuda::curve
