// Two counting sorts of the points by cell, into records. A bin holds the place of its first.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/attention/problem.cuh"
#include "cuda/core/copy.h"

namespace cvops::cuda::binning {

// Bins are numbered by image, head, level and pixel. A point goes to its cell's top left pixel, or
// to the nearest one if that is off the map. Each level has one bin more, which marks its end.
struct Binning : Problem {
  explicit Binning(const Inputs& in) : Problem(in), in_pixels(in.in_pixels) {}

  bool in_pixels;
  int bins_per_head = pixels + levels, point_count = batch * queries * heads * points_per_query;
  FastDivisor by_points_per_query{points_per_query}, by_queries{queries},
      by_all_heads{batch * heads};
};

constexpr int kNoBin = INT_MAX;

template <typename A>
struct BinnedPoint {
  int bin;  // within its level; kNoBin if it adds nothing
  PointRecord<A> record;

  __device__ BinnedPoint(Point<A> point, Level level, int query, bool in_pixels = false) {
    const Cell<A> cell =
        in_pixels ? Cell<A>(attention::InPixels{}, point.x, point.y, level.height, level.width)
                  : Cell<A>(point.x, point.y, level.height, level.width);
    bin = cell.inside ? max(cell.row, 0) * level.width + max(cell.column, 0) : kNoBin;
    record = PointRecord<A>::of(cell, point.weight, query);
  }
};

// ---- In shared memory, for a decoder's few points. A block looks at all those of one level and
// head, and sorts the ones in its share of the bins. Each level has its own room for records.

// An odd number a thread, so that their scans use different banks.
constexpr int kSortThreads = 512, kBinsPerThread = 15,
              kBinsPerBlock = kSortThreads * kBinsPerThread;

// Turns counts into starts. The first is the sum of all threads' `before`.
__device__ inline void scan_bin_counts(int* counts, int before) {
  using Scan = cub::BlockScan<int2, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage temp_storage;
  counts += threadIdx.x * kBinsPerThread;
  int thread_count = 0;
  for (int i = 0; i < kBinsPerThread; ++i) thread_count += counts[i];
  const auto add = [](int2 a, int2 b) { return int2{a.x + b.x, a.y + b.y}; };
  int2 earlier, total;
  Scan(temp_storage).ExclusiveScan(int2{thread_count, before}, earlier, int2{}, add, total);
  int start = earlier.x + total.y;
  for (int i = 0; i < kBinsPerThread; ++i) {
    const int count = counts[i];
    counts[i] = start, start += count;
  }
}

template <typename T>
__global__ void __launch_bounds__(kSortThreads, 3)
    sort_bin_range(Binning p, Points<T> points, int* bins, PointRecord<Working<T>>* records) {
  __shared__ int starts[kBinsPerBlock];
  for (int i = threadIdx.x; i < kBinsPerBlock; i += kSortThreads) starts[i] = 0;
  if (!load_levels(p)) return;
  const int head = blockIdx.x % p.by_all_heads;
  int range = blockIdx.x / p.by_all_heads, level_index = 0;
  bins += head * p.bins_per_head;
  for (; level_index < p.levels && range > shared_levels[level_index].area() / kBinsPerBlock;
       ++level_index) {
    range -= shared_levels[level_index].area() / kBinsPerBlock + 1,
        bins += shared_levels[level_index].area() + 1;
  }
  if (level_index == p.levels) return;
  const Level level = shared_levels[level_index];
  const int first = range * kBinsPerBlock, count = p.queries * p.points;
  const int first_row = head / p.by_heads * p.queries * p.heads + head % p.by_heads;
  points = points.from((first_row * p.levels + level_index) * p.points);
  const auto for_each_point = [&](auto visit) {
    constexpr int kInFlight = 4;
    for (int base = threadIdx.x; base < count; base += kInFlight * kSortThreads) {
      typename Points<T>::Loaded loaded[kInFlight];
      for (int k = 0; k < kInFlight; ++k) {
        const int i = min(base + k * kSortThreads, count - 1);
        loaded[k] = points.load(i / p.by_points * p.heads * p.points_per_query + i % p.by_points);
      }
      for (int k = 0, i = base; k < kInFlight; ++k, i += kSortThreads) {
        if (i >= count) continue;
        const int query = i / p.by_points;
        const auto point = p.resolve(points.value(loaded[k]), head / p.by_heads * p.queries + query,
                                     head % p.by_heads, level_index, level);
        visit(BinnedPoint<Working<T>>(point, level, query));
      }
    }
  };
  int before = threadIdx.x == 0 ? (head * p.levels + level_index) * count : 0;
  for_each_point([&](const auto& point) {
    before += point.bin < first;
    if (unsigned(point.bin - first) < kBinsPerBlock) atomicAdd(&starts[point.bin - first], 1);
  });
  __syncthreads();
  scan_bin_counts(starts, before);
  __syncthreads();
  for (int i = threadIdx.x; i < min(kBinsPerBlock, level.area() + 1 - first); i += kSortThreads)
    bins[first + i] = starts[i];
  __syncthreads();
  for_each_point([&](const auto& point) {
    if (unsigned(point.bin - first) < kBinsPerBlock)
      records[atomicAdd(&starts[point.bin - first], 1)] = point.record;
  });
}

inline void sort_in_shared_memory(const Context& context, const Inputs& in, const Tensor& bins,
                                  const Tensor& records) {
  const Binning p(in);
  const int max_ranges = p.pixels / kBinsPerBlock + p.levels;
  with_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, sort_bin_range<T>,
           {p.batch * p.heads * max_ranges, kSortThreads, p.shared_bytes()}, p,
           Points<T>::of(in.locations, in.weights), bins.data<int>(),
           records.data<PointRecord<Working<T>>>());
  });
}

// ---- In global memory, for many points or a fixed order. The running sum of the counts gives each
// bin's end, and placing counts it down to its start.

// Several points a thread, to spread the cost of load_levels.
constexpr int kThreads = 128, kPointsPerThread = 4;

template <typename Body>
__device__ __forceinline__ void for_each_point(const Binning& p, Body body) {
  for (int step = 0; step < kPointsPerThread; ++step) {
    const unsigned i = (blockIdx.x * kPointsPerThread + step) * kThreads + threadIdx.x;
    if (i < p.point_count) body(i);
  }
}

// With its bin numbered among all.
template <typename T>
__device__ BinnedPoint<Working<T>> point_at(const Binning& p, Points<T> points, unsigned i) {
  const unsigned row = i / p.by_points_per_query, image_and_query = row / p.by_heads;
  const int level_index = i % p.by_points_per_query / p.by_points;
  const Level level = shared_levels[level_index];
  BinnedPoint<Working<T>> point(
      p.resolve(points[i], image_and_query, row % p.by_heads, level_index, level), level,
      image_and_query % p.by_queries, p.in_pixels);
  if (point.bin == kNoBin) return point;
  point.bin += (image_and_query / p.by_queries * p.heads + row % p.by_heads) * p.bins_per_head;
  CVOPS_ROLLED
  for (int earlier = 0; earlier < level_index; ++earlier)
    point.bin += shared_levels[earlier].area() + 1;
  return point;
}

// Either `bins` gets the counts, or `keys` each point's bin.
template <typename T>
__global__ void count_points(Binning p, Points<T> points, int* bins, int* keys) {
  const bool valid = load_levels(p);
  for_each_point(p, [&](unsigned i) {
    const int bin = valid ? point_at(p, points, i).bin : kNoBin;
    if (bins && bin != kNoBin) atomicAdd(bins + bin, 1);
    if (keys) keys[i] = bin;
  });
}

// Within a bin, points lie as their atomics happened to land, unless `order` lists all points
// sorted by bin. Then the sums, too, have a fixed order.
template <typename T>
__global__ void place_points(Binning p, Points<T> points, const int64_t* order, int* bins,
                             PointRecord<Working<T>>* records) {
  if (!load_levels(p)) return;
  for_each_point(p, [&](unsigned i) {
    const auto point = point_at(p, points, order ? order[i] : i);
    if (point.bin == kNoBin) return;
    const int slot = atomicSub(bins + point.bin, 1) - 1;
    records[order ? i : slot] = point.record;
  });
}

inline Grid grid_over_points(const Binning& p) {
  return {ceil_div(p.point_count, kThreads * kPointsPerThread), kThreads, p.shared_bytes()};
}

inline void count(const Context& context, const Inputs& in, const Tensor& bins,
                  const Tensor& keys) {
  const Binning p(in);
  with_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, count_points<T>, grid_over_points(p), p,
           Points<T>::of(in.locations, in.weights), bins.data<int>(), keys.data<int>());
  });
}

// Returns the bytes of `room` that it needs. With none, that is all that it does.
inline size_t inclusive_scan_bins(const Context& context, const Tensor& bins,
                                  const Tensor& temp_storage) {
  size_t bytes = temp_storage.bytes();
  check(cub::DeviceScan::InclusiveSum(temp_storage.address, bytes, bins.data<int>(),
                                      bins.data<int>(), int(bins.numel()), stream_of(context)));
  return bytes;
}

inline void sort_in_global_memory(const Context& context, const Inputs& in, const Tensor& order,
                                  const Tensor& temp_storage, const Tensor& bins,
                                  const Tensor& records) {
  const Binning p(in);
  fill_with_zeros(context, bins);
  count(context, in, bins, {});
  inclusive_scan_bins(context, bins, temp_storage);
  with_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, place_points<T>, grid_over_points(p), p,
           Points<T>::of(in.locations, in.weights), order.data<int64_t>(), bins.data<int>(),
           records.data<PointRecord<Working<T>>>());
  });
}

}  // namespace cvops::cuda::binning
