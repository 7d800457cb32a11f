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
  double origin[3];  // a point of a float64 cloud, whose digits float32 would otherwise lose
  float middle[3], inverse_radius, cells_an_octave;

  __device__ float moved(float value, int) const { return value; }
  __device__ float moved(double value, int axis) const { return value - origin[axis]; }

  template <typename A>
  __device__ unsigned cell(A value, int axis) const {
    constexpr float kHalf = 1 << (kBitsAnAxis - 1);
    const float offset = (moved(value, axis) - middle[axis]) * inverse_radius;
    const float cells = fminf(__log2f(1 + fabsf(offset)) * cells_an_octave, kHalf - 1);
    return kHalf + copysignf(cells, offset);
  }
};

// Of several values at once. Lanes that do not count bring NaN.
template <int Count>
__device__ __forceinline__ void find_medians(const float (&values)[Count], float* medians) {
  int lower[Count] = {};
#pragma unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < Count; ++i) lower[i] += shuffle(values[i], lane) < values[i];
  }
  const int half = __popc(ballot(!isnan(values[0]))) / 2;
  for (int i = 0; i < Count; ++i) medians[i] = warp_reduce_max(lower[i] <= half ? values[i] : NAN);
}

// A warp looks at 32 points of a cloud. Repeats count once, since padding may be most of it. With
// `order`, the range is of places in that.
template <typename A>
__device__ __forceinline__ Lens fit_lens(const A* rows, int columns, Range range,
                                         const int* order = nullptr) {
  constexpr float kMaxOctaves = 12, kMargin = 4;
  const int64_t place = range.first + (range.last - range.first) * lane_id() / kWarpSize;
  const auto sample = Point<A>::read(rows, order ? order[place] : place, columns);
  Lens lens{};
  if constexpr (sizeof(A) == 8) {
    const auto origin = sample.of_lane(__ffs(ballot(sample.is_finite())) - 1);
    for (int c = 0; c < 3; ++c) lens.origin[c] = origin.is_finite() ? origin.at[c] : 0;
  }
  Point<float> point;
  for (int c = 0; c < 3; ++c) point.at[c] = lens.moved(sample.at[c], c);
  const float digest = point.at[0] + 1.618f * point.at[1] + 2.718f * point.at[2];
  if ((__match_any_sync(kFullMask, digest) & lanemask_lt()) || !isfinite(digest))
    point = {{NAN, NAN, NAN}};
  find_medians(point.at, lens.middle);
  float distance[] = {NAN}, radius;
  for (int c = 0; c < 3; ++c) distance[0] = fmaxf(distance[0], fabsf(point.at[c] - lens.middle[c]));
  find_medians(distance, &radius);
  lens.inverse_radius = radius > 0 ? __frcp_rn(radius) : 1;
  const float octaves = __log2f(2 + kMargin * warp_reduce_max(distance[0]) * lens.inverse_radius);
  lens.cells_an_octave = __fdividef(1 << (kBitsAnAxis - 1), fminf(octaves, kMaxOctaves));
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
  if (threadIdx.x < kWarpSize) {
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

// The places around `place`, within a tile, that have its sorted key.
__device__ __forceinline__ Range run_around(const unsigned* keys, int64_t place, Range tile) {
  Range run{tile.first, place + 1};
  for (int64_t end = place; run.first < end;) {
    const int64_t middle = (run.first + end) / 2;
    keys[middle] < keys[place] ? run.first = middle + 1 : end = middle;
  }
  for (int64_t end = tile.last; run.last < end;) {
    const int64_t middle = (run.last + end) / 2;
    keys[middle] > keys[place] ? end = middle : run.last = middle + 1;
  }
  return run;
}

// No lens suits every cloud: scans that lie far apart each fall into a few cells, in no order. So
// the points of a crowded cell get a lens of their own, and are sorted again. A new key is a place
// in the tile, with a fraction. `is_needed` starts as 0, and usually stays so.
template <typename A>
void sort_crowded_cells(const Context& context, const A* rows, int columns, int64_t count,
                        Pairs& pairs, int* is_needed) {
  constexpr int kHalfACrowd = 64;
  const int tile_size = Pairs::tile_size(context), fraction_bits = 32 - bits_for(tile_size);
  Tensor new_keys = Tensor::dense(Dtype::int32, {count});
  context.allocate({&new_keys});
  for_each(context, ceil_div(count, kWarpSize) * kWarpSize,
           [=, keys = pairs.keys, order = pairs.values,
            results = new_keys.data<unsigned>()] __device__(int64_t thread) {
    const int64_t place = min(thread, count - 1), start = unsigned(place) / tile_size * tile_size;
    const Range tile{start, min(start + tile_size, count)};
    const auto has_own_key = [&](int64_t other) {
      return other >= tile.first && other < tile.last && keys[other] == keys[place];
    };
    Range run{place, place + 1};
    if (has_own_key(place - kHalfACrowd) | has_own_key(place + kHalfACrowd))
      run = run_around(keys, place, tile);
    unsigned key = unsigned(place - start) << fraction_bits;
    for (unsigned left = ballot(run.last - run.first >= 2 * kHalfACrowd); left;) {
      const Range crowd{shuffle(run.first, __ffs(left) - 1), shuffle(run.last, __ffs(left) - 1)};
      const Lens lens = fit_lens(rows, columns, crowd, order);
      left &= ~ballot(run.first == crowd.first);
      if (run.first != crowd.first) continue;
      const auto point = Point<A>::read(rows, order[place], columns);
      const uint64_t room = uint64_t(run.last - run.first) << fraction_bits;
      key = (unsigned(run.first - start) << fraction_bits) +
            (place_on_curve<kBits>(point, lens) * room >> kBits);
      const auto first = Point<A>::read(rows, order[run.first], columns);
      if (point.is_finite() && squared_distance(point, first) != 0) *is_needed = 1;
    }
    if (thread < count) results[place] = key;
  });
  pairs.sort_tiles_if(context, is_needed, new_keys.data<unsigned>());
}

// The rows' numbers in that order. A cloud keeps its range, and equal points their order.
template <typename A>
const int* order_of(const Context& context, const A* rows, int columns, Clouds clouds) {
  const bool is_small = !clouds.ends && clouds.longest <= kThreads * kItems;
  Tensor scratch =
      Tensor::dense(Dtype::int32, {is_small ? clouds.rows : clouds.count * int(sizeof(Lens)) + 1});
  context.allocate({&scratch});
  if (is_small) {
    launch(context, sort_small<A>, {clouds.count, kThreads}, rows, columns, int(clouds.longest),
           scratch.data<int>());
    return scratch.data<int>();
  }
  Pairs pairs(context, clouds.rows);
  Lens* lenses = scratch.data<Lens>();
  int* is_crowded = scratch.data<int>() + scratch.numel() - 1;
  for_each(context, clouds.count * kWarpSize, [=] __device__(int64_t thread) {
    const Range range = clouds.range(thread / kWarpSize);
    if (range.first == range.last) return;
    const Lens lens = fit_lens(rows, columns, range);
    if (lane_id() == 0) lenses[thread / kWarpSize] = lens;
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
    if (row == 0) *is_crowded = 0;
  });
  pairs.sort(context, cloud_bits + curve_bits);
  sort_crowded_cells(context, rows, columns, clouds.rows, pairs, is_crowded);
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
