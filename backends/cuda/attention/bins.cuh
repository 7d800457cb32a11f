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
  int bins_a_head = pixels + levels, point_count = batch * queries * heads * points_per_query;
  FastDivisor by_points_per_query{points_per_query}, by_queries{queries},
      by_all_heads{batch * heads};
};

constexpr int kNoBin = INT_MAX;

template <typename A>
struct BinnedPoint {
  int bin;  // within its level; kNoBin if it adds nothing
  Record<A> record;

  __device__ BinnedPoint(Point<A> point, Level level, int query, bool in_pixels = false) {
    const Cell<A> cell =
        in_pixels ? Cell<A>(attention::InPixels{}, point.x, point.y, level.height, level.width)
                  : Cell<A>(point.x, point.y, level.height, level.width);
    bin = cell.inside ? max(cell.row, 0) * level.width + max(cell.column, 0) : kNoBin;
    record = Record<A>::of(cell, point.weight, query);
  }
};

// ---- In shared memory, for a decoder's few points. A block looks at all those of one level and
// head, and sorts the ones in its share of the bins. Each level has its own room for records.

// An odd number a thread, so that their scans use different banks.
constexpr int kShareThreads = 512, kBinsPerThread = 15, kShare = kShareThreads * kBinsPerThread;

// Turns counts into starts. The first is the sum of all threads' `before`.
__device__ inline void scan_share(int* counts, int before) {
  using Scan = cub::BlockScan<int2, kShareThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage room;
  counts += threadIdx.x * kBinsPerThread;
  int own = 0;
  for (int i = 0; i < kBinsPerThread; ++i) own += counts[i];
  const auto add = [](int2 a, int2 b) { return int2{a.x + b.x, a.y + b.y}; };
  int2 earlier, total;
  Scan(room).ExclusiveScan(int2{own, before}, earlier, int2{}, add, total);
  int start = earlier.x + total.y;
  for (int i = 0; i < kBinsPerThread; ++i) {
    const int count = counts[i];
    counts[i] = start, start += count;
  }
}

template <typename T>
__global__ void __launch_bounds__(kShareThreads, 3)
    sort_share(Binning p, Points<T> points, int* bins, Record<Working<T>>* records) {
  __shared__ int starts[kShare];
  for (int i = threadIdx.x; i < kShare; i += kShareThreads) starts[i] = 0;
  if (!load_levels(p)) return;
  const int head = blockIdx.x % p.by_all_heads;
  int share = blockIdx.x / p.by_all_heads, number = 0;
  bins += head * p.bins_a_head;
  for (; number < p.levels && share > shared_levels[number].area() / kShare; ++number) {
    share -= shared_levels[number].area() / kShare + 1, bins += shared_levels[number].area() + 1;
  }
  if (number == p.levels) return;
  const Level level = shared_levels[number];
  const int first = share * kShare, count = p.queries * p.points;
  const int first_row = head / p.by_heads * p.queries * p.heads + head % p.by_heads;
  points = points.from((first_row * p.levels + number) * p.points);
  const auto for_each_point = [&](auto visit) {
    constexpr int kInFlight = 4;
    for (int base = threadIdx.x; base < count; base += kInFlight * kShareThreads) {
      typename Points<T>::Loaded loaded[kInFlight];
      for (int k = 0; k < kInFlight; ++k) {
        const int i = min(base + k * kShareThreads, count - 1);
        loaded[k] = points.load(i / p.by_points * p.heads * p.points_per_query + i % p.by_points);
      }
      for (int k = 0, i = base; k < kInFlight; ++k, i += kShareThreads) {
        if (i >= count) continue;
        const int query = i / p.by_points;
        const auto point = p.placed(points.value(loaded[k]), head / p.by_heads * p.queries + query,
                                    head % p.by_heads, number, level);
        visit(BinnedPoint<Working<T>>(point, level, query));
      }
    }
  };
  int before = threadIdx.x == 0 ? (head * p.levels + number) * count : 0;
  for_each_point([&](const auto& point) {
    before += point.bin < first;
    if (unsigned(point.bin - first) < kShare) atomicAdd(&starts[point.bin - first], 1);
  });
  __syncthreads();
  scan_share(starts, before);
  __syncthreads();
  for (int i = threadIdx.x; i < min(kShare, level.area() + 1 - first); i += kShareThreads)
    bins[first + i] = starts[i];
  __syncthreads();
  for_each_point([&](const auto& point) {
    if (unsigned(point.bin - first) < kShare)
      records[atomicAdd(&starts[point.bin - first], 1)] = point.record;
  });
}

inline void sort_few(const Context& context, const Inputs& in, const Tensor& bins,
                     const Tensor& records) {
  const Binning p(in);
  const int most_shares = p.pixels / kShare + p.levels;
  with_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, sort_share<T>,
           {p.batch * p.heads * most_shares, kShareThreads, p.shared_bytes()}, p,
           Points<T>::of(in.locations, in.weights), bins.data<int>(),
           records.data<Record<Working<T>>>());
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
  const int number = i % p.by_points_per_query / p.by_points;
  const Level level = shared_levels[number];
  BinnedPoint<Working<T>> point(
      p.placed(points[i], image_and_query, row % p.by_heads, number, level), level,
      image_and_query % p.by_queries, p.in_pixels);
  if (point.bin == kNoBin) return point;
  point.bin += (image_and_query / p.by_queries * p.heads + row % p.by_heads) * p.bins_a_head;
  CVOPS_ROLLED
  for (int earlier = 0; earlier < number; ++earlier) point.bin += shared_levels[earlier].area() + 1;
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
                             Record<Working<T>>* records) {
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
inline size_t add_up(const Context& context, const Tensor& bins, const Tensor& room) {
  size_t bytes = room.bytes();
  check(cub::DeviceScan::InclusiveSum(room.address, bytes, bins.data<int>(), bins.data<int>(),
                                      int(bins.numel()), stream_of(context)));
  return bytes;
}

inline void sort_many(const Context& context, const Inputs& in, const Tensor& order,
                      const Tensor& room, const Tensor& bins, const Tensor& records) {
  const Binning p(in);
  fill_with_zeros(context, bins);
  count(context, in, bins, {});
  add_up(context, bins, room);
  with_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, place_points<T>, grid_over_points(p), p,
           Points<T>::of(in.locations, in.weights), order.data<int64_t>(), bins.data<int>(),
           records.data<Record<Working<T>>>());
  });
}

}  // namespace cvops::cuda::binning
