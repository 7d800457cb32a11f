// Sorts each cloud along a Hilbert curve, so that consecutive points lie close together. The BVH
// search and the sampler of rounds cut that order into leaves. The order affects only their speed,
// never a result.
#pragma once

#include <algorithm>
#include <cub/block/block_radix_sort.cuh>

#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda::hilbert {

constexpr int kBitsPerAxis = 10, kBits = 3 * kBitsPerAxis;

// Maps coordinates to the curve's grid of 1,024 cells a side. The scale is linear near the cloud's
// middle and logarithmic far from it, so that neither outliers nor a dense cluster take all the
// resolution.
struct Quantizer {
  double origin[3];  // a point of a float64 cloud, subtracted before rounding to float32
  float middle[3], inverse_radius, cells_per_octave;

  __device__ float recentred(float value, int) const { return value; }
  __device__ float recentred(double value, int axis) const { return value - origin[axis]; }

  template <typename A>
  __device__ unsigned cell(A value, int axis) const {
    constexpr float kHalf = 1 << (kBitsPerAxis - 1);
    const float offset = (recentred(value, axis) - middle[axis]) * inverse_radius;
    const float cells = fminf(__log2f(1 + fabsf(offset)) * cells_per_octave, kHalf - 1);
    return kHalf + copysignf(cells, offset);
  }
};

// Finds the median over the warp of each of several values. A lane abstains by passing NaN.
template <int Count>
__device__ __forceinline__ void warp_medians(const float (&values)[Count], float* medians) {
  int lower[Count] = {};
#pragma unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < Count; ++i) lower[i] += shuffle(values[i], lane) < values[i];
  }
  const int half = __popc(ballot(!isnan(values[0]))) / 2;
  for (int i = 0; i < Count; ++i) medians[i] = warp_reduce_max(lower[i] <= half ? values[i] : NAN);
}

// A warp fits a quantizer to 32 evenly spaced points of a range, by their median and their median
// distance from it. Repeated points count once, since padding may be most of a cloud. With `order`,
// the range is of positions in that array.
template <typename A>
__device__ __forceinline__ Quantizer fit_quantizer(const A* rows, int num_dims, Range range,
                                                   const int* order = nullptr) {
  constexpr float kMaxOctaves = 12, kMargin = 4;
  const int64_t position = range.first + (range.last - range.first) * lane_id() / kWarpSize;
  const auto sample = Point<A>::read(rows, order ? order[position] : position, num_dims);
  Quantizer quantizer{};
  if constexpr (sizeof(A) == 8) {
    const auto origin = sample.from_lane(__ffs(ballot(sample.is_finite())) - 1);
    for (int c = 0; c < 3; ++c) quantizer.origin[c] = origin.is_finite() ? origin.coords[c] : 0;
  }
  Point<float> point;
  for (int c = 0; c < 3; ++c) point.coords[c] = quantizer.recentred(sample.coords[c], c);
  const float fingerprint = point.coords[0] + 1.618f * point.coords[1] + 2.718f * point.coords[2];
  if ((__match_any_sync(kFullMask, fingerprint) & lanemask_lt()) || !isfinite(fingerprint))
    point = {{NAN, NAN, NAN}};
  warp_medians(point.coords, quantizer.middle);
  float distance[] = {NAN}, radius;
  for (int c = 0; c < 3; ++c)
    distance[0] = fmaxf(distance[0], fabsf(point.coords[c] - quantizer.middle[c]));
  warp_medians(distance, &radius);
  quantizer.inverse_radius = radius > 0 ? __frcp_rn(radius) : 1;
  const float octaves =
      __log2f(2 + kMargin * warp_reduce_max(distance[0]) * quantizer.inverse_radius);
  quantizer.cells_per_octave = __fdividef(1 << (kBitsPerAxis - 1), fminf(octaves, kMaxOctaves));
  return quantizer;
}

// Returns the top `Bits` bits of the point's position along the curve. A point that is not finite
// goes last. From the coarsest bit down, the cell is reflected and rotated into its octant's own
// frame. The interleaved bits are then the Gray code of the position (Skilling, 2004).
template <int Bits, typename A>
__device__ __forceinline__ unsigned hilbert_index(const Point<A>& point,
                                                  const Quantizer& quantizer) {
  constexpr int kLevels = ceil_div(Bits, 3);
  if (!point.is_finite()) return (1u << Bits) - 1;
  unsigned code = 0, cell[3];
  for (int c = 0; c < 3; ++c)
    cell[c] = quantizer.cell(point.coords[c], c) >> (kBitsPerAxis - kLevels);
  for (int bit = kLevels - 1; bit >= 0; --bit) {
    const unsigned finer = (1u << bit) - 1;
    for (unsigned& axis : cell) {
      const bool is_upper = axis >> bit & 1;
      const unsigned exchanged = is_upper ? 0 : (cell[0] ^ axis) & finer;
      axis ^= exchanged, cell[0] ^= is_upper ? finer : exchanged;
      code = 2 * code + is_upper;
    }
  }
  for (int shift = 1; shift < kBits; shift *= 2) code ^= code >> shift;
  return code >> (3 * kLevels - Bits);
}

// A cloud of up to kThreads * kItems points is sorted by one block, in a single launch.
constexpr int kThreads = 1024, kItems = 4, kIndexBits = bits_for(kThreads * kItems - 1);

// A block fits its cloud's quantizer and radix-sorts the points in shared memory. A key has the
// Hilbert index above the point's index, so the sort needs no separate values.
template <typename A>
__global__ __launch_bounds__(kThreads) void sort_small(const A* rows, int num_dims, int count,
                                                       int* order) {
  using Sort = cub::BlockRadixSort<unsigned, kThreads, kItems>;
  __shared__ typename Sort::TempStorage storage;
  __shared__ Quantizer quantizer;
  const int first = blockIdx.x * count;
  Point<A> points[kItems];
  for (int i = 0; i < kItems; ++i)
    points[i] = Point<A>::read(rows, first + min(threadIdx.x * kItems + i, count - 1), num_dims);
  if (threadIdx.x < kWarpSize) {
    const Quantizer fitted = fit_quantizer(rows, num_dims, {first, first + count});
    if (threadIdx.x == 0) quantizer = fitted;
  }
  __syncthreads();
  unsigned keys[kItems];
  for (int i = 0; i < kItems; ++i) {
    const unsigned index = threadIdx.x * kItems + i;
    keys[i] = index < count
                  ? hilbert_index<32 - kIndexBits>(points[i], quantizer) << kIndexBits | index
                  : ~0u;
  }
  Sort(storage).SortBlockedToStriped(keys, kIndexBits);
  for (int i = 0; i < kItems; ++i) {
    const int position = i * kThreads + threadIdx.x;
    if (position < count) order[first + position] = first + keys[i] % (1 << kIndexBits);
  }
}

// Returns the range of positions within `tile` that have the same key as `position`, by binary
// search in the sorted keys.
__device__ __forceinline__ Range equal_key_range(const unsigned* keys, int64_t position,
                                                 Range tile) {
  Range equal_keys{tile.first, position + 1};
  for (int64_t end = position; equal_keys.first < end;) {
    const int64_t middle = (equal_keys.first + end) / 2;
    keys[middle] < keys[position] ? equal_keys.first = middle + 1 : end = middle;
  }
  for (int64_t end = tile.last; equal_keys.last < end;) {
    const int64_t middle = (equal_keys.last + end) / 2;
    keys[middle] > keys[position] ? end = middle : equal_keys.last = middle + 1;
  }
  return equal_keys;
}

// No one quantizer suits every cloud. For example, scans that lie far apart each fall into a few
// cells, within which their points are in no order. So a cell with 128 points or more in one tile
// of the sort gets a quantizer of its own, and its points are sorted again.
//
// A thread makes one point's new key, which is its position in the tile as a fixed-point number.
// `*is_needed` must start as 0. It usually stays so, and the second sort is then skipped.
template <typename A>
void refine_dense_cells(const Context& context, const A* rows, int num_dims, int64_t count,
                        RadixSorter& pairs, int* is_needed) {
  constexpr int kHalfDenseCell = 64;
  const int tile_size = RadixSorter::tile_size(context), fraction_bits = 32 - bits_for(tile_size);
  Tensor new_keys = Tensor::dense(Dtype::int32, {count});
  context.allocate({&new_keys});
  for_each(context, ceil_div(count, kWarpSize) * kWarpSize,
           [=, keys = pairs.keys, order = pairs.values,
            results = new_keys.data<unsigned>()] __device__(int64_t thread) {
    const int64_t position = min(thread, count - 1),
                  start = unsigned(position) / tile_size * tile_size;
    const Range tile{start, min(start + tile_size, count)};
    const auto has_same_key = [&](int64_t other) {
      return other >= tile.first && other < tile.last && keys[other] == keys[position];
    };
    Range equal_keys{position, position + 1};
    if (has_same_key(position - kHalfDenseCell) | has_same_key(position + kHalfDenseCell))
      equal_keys = equal_key_range(keys, position, tile);
    unsigned key = unsigned(position - start) << fraction_bits;
    for (unsigned pending = ballot(equal_keys.last - equal_keys.first >= 2 * kHalfDenseCell);
         pending;) {
      const Range dense_cell{shuffle(equal_keys.first, __ffs(pending) - 1),
                             shuffle(equal_keys.last, __ffs(pending) - 1)};
      const Quantizer quantizer = fit_quantizer(rows, num_dims, dense_cell, order);
      pending &= ~ballot(equal_keys.first == dense_cell.first);
      if (equal_keys.first != dense_cell.first) continue;
      const auto point = Point<A>::read(rows, order[position], num_dims);
      const uint64_t key_range = uint64_t(equal_keys.last - equal_keys.first) << fraction_bits;
      key = (unsigned(equal_keys.first - start) << fraction_bits) +
            (hilbert_index<kBits>(point, quantizer) * key_range >> kBits);
      const auto first = Point<A>::read(rows, order[equal_keys.first], num_dims);
      if (point.is_finite() && squared_distance(point, first) != 0) *is_needed = 1;
    }
    if (thread < count) results[position] = key;
  });
  pairs.sort_tiles_if(context, is_needed, new_keys.data<unsigned>());
}

// Returns the rows' indices in Hilbert order, in scratch memory. Each cloud keeps its range of
// positions, and equal points keep their order. Large or stacked clouds share one radix sort, whose
// keys have the cloud above the Hilbert index.
template <typename A>
const int* sorted_order(const Context& context, const A* rows, int num_dims, Clouds clouds) {
  const bool is_small = !clouds.ends && clouds.max_points <= kThreads * kItems;
  Tensor scratch = Tensor::dense(
      Dtype::int32, {is_small ? clouds.rows : clouds.count * int(sizeof(Quantizer)) + 1});
  context.allocate({&scratch});
  if (is_small) {
    launch(context, sort_small<A>, {clouds.count, kThreads}, rows, num_dims, int(clouds.max_points),
           scratch.data<int>());
    return scratch.data<int>();
  }
  RadixSorter pairs(context, clouds.rows);
  Quantizer* quantizers = scratch.data<Quantizer>();
  int* has_dense_cell = scratch.data<int>() + scratch.numel() - 1;
  for_each(context, clouds.count * kWarpSize, [=] __device__(int64_t thread) {
    const Range range = clouds.range(thread / kWarpSize);
    if (range.first == range.last) return;
    const Quantizer quantizer = fit_quantizer(rows, num_dims, range);
    if (lane_id() == 0) quantizers[thread / kWarpSize] = quantizer;
  });
  const int cloud_bits = bits_for(clouds.count - !clouds.ends);
  const int curve_bits = std::min(kBits, 32 - cloud_bits);
  for_each(context, clouds.rows,
           [=, keys = pairs.keys, indices = pairs.values] __device__(int64_t row) {
    const auto point = Point<A>::read(rows, row, num_dims);
    const int64_t cloud = clouds.cloud_of(row);
    const unsigned code = cloud < clouds.count ? hilbert_index<kBits>(point, quantizers[cloud]) : 0;
    keys[row] = unsigned(cloud) << curve_bits | code >> (kBits - curve_bits);
    indices[row] = row;
    if (row == 0) *has_dense_cell = 0;
  });
  pairs.sort(context, cloud_bits + curve_bits);
  refine_dense_cells(context, rows, num_dims, clouds.rows, pairs, has_dense_cell);
  return pairs.values;
}

// A point with its row, aligned for vector loads. A point that is not finite becomes all NaN.
template <typename A>
struct alignas(16) SortedPoint {
  Point<A> point;
  unsigned index;

  __device__ __forceinline__ static SortedPoint read(const A* rows, int row, int num_dims) {
    const auto point = Point<A>::read(rows, row, num_dims);
    return {point.is_finite() ? point : Point<A>{{NAN, NAN, NAN}}, unsigned(row)};
  }
};

// Cuts a batch (B, N, C) into parts whose rows an int32 can index, and calls body(first cloud,
// number of clouds) for each.
template <typename Body>
void for_each_int32_batch(const Tensor& points, Body body) {
  const int64_t max_clouds = INT_MAX / std::max<int64_t>(points.sizes[1], 1);
  for (int64_t first = 0; first < points.sizes[0]; first += max_clouds)
    body(first, std::min(max_clouds, points.sizes[0] - first));
}

}  // namespace cvops::cuda::hilbert
