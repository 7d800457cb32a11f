// Counting sorts of the sampling points by bilinear cell, which prepare for gather.cuh. One counts
// in shared memory and one in global memory. Both write the same layout, as in a CSR matrix:
// `records` holds the sorted points, and `bins` holds the index of each bin's first record.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/attention/problem.cuh"
#include "cuda/core/copy.h"
#include "cuda/core/sort.h"

namespace cvops::cuda::binning {

// There is a bin for each (image, head, level, pixel), in that order. A point goes to the bin of
// its cell's top left corner, or of the nearest pixel if that corner is outside the map. Each level
// has one extra bin, which marks the end of its records.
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
  int bin;  // This counts within the level, and is kNoBin for a point outside the map.
  PointRecord<A> record;

  __device__ BinnedPoint(Point<A> point, Level level, int query, bool in_pixels = false) {
    const Cell<A> cell =
        in_pixels ? Cell<A>(attention::InPixels{}, point.x, point.y, level.height, level.width)
                  : Cell<A>(point.x, point.y, level.height, level.width);
    bin = cell.inside ? max(cell.row, 0) * level.width + max(cell.column, 0) : kNoBin;
    record = PointRecord<A>::of(cell, point.weight, query);
  }
};

// ---- The sort in shared memory, for few points, as in a decoder

// A thread scans an odd number of bins, which avoids shared memory bank conflicts.
constexpr int kSortThreads = 512, kBinsPerThread = 15,
              kBinsPerBlock = kSortThreads * kBinsPerThread;

// Replaces the block's bin counts by their exclusive scan. The scan starts from the sum of `before`
// over all threads.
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

// Sorts in one launch, with no global atomics. A block owns a range of kBinsPerBlock bins of one
// image, head and level. It reads all of that level's points twice: once to count those in and
// before its range, and once to place those in its range. Each (image, head, level) has Q * P slots
// of `records` to itself, so blocks need not communicate.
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
  // The level table is on the device, so this is an upper bound. Surplus blocks exit at once.
  const int max_ranges = p.pixels / kBinsPerBlock + p.levels;
  dispatch_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, sort_bin_range<T>,
           {p.batch * p.heads * max_ranges, kSortThreads, p.shared_bytes()}, p,
           Points<T>::of(in.locations, in.weights), bins.data<int>(),
           records.data<PointRecord<Working<T>>>());
  });
}

// ---- The sort in global memory, for many points or a fixed order
//
// It takes three steps. count_points makes a histogram, an inclusive scan turns that into each
// bin's end, and place_points counts each end down to the bin's start.

// A thread takes several points, to amortise load_levels.
constexpr int kThreads = 128, kPointsPerThread = 4;

template <typename Body>
__device__ __forceinline__ void for_each_point(const Binning& p, Body body) {
  for (int step = 0; step < kPointsPerThread; ++step) {
    const unsigned i = (blockIdx.x * kPointsPerThread + step) * kThreads + threadIdx.x;
    if (i < p.point_count) body(i);
  }
}

// Returns point i, with its bin numbered through all images, heads and levels.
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
  CVOPS_NO_UNROLL
  for (int earlier = 0; earlier < level_index; ++earlier)
    point.bin += shared_levels[earlier].area() + 1;
  return point;
}

// Finds each point's bin. It counts the point in `bins`, or writes the bin to `keys` for an
// external sort, whichever is not null. A thread takes kPointsPerThread points.
template <typename T>
__global__ void count_points(Binning p, Points<T> points, int* bins, int* keys) {
  const bool valid = load_levels(p);
  for_each_point(p, [&](unsigned i) {
    const int bin = valid ? point_at(p, points, i).bin : kNoBin;
    if (bins && bin != kNoBin) atomicAdd(bins + bin, 1);
    if (keys) keys[i] = bin;
  });
}

// Writes each point's record into its bin, with threads as in count_points. Within a bin, the order
// is that in which the atomics land, unless `order` lists all points sorted by bin. In that case
// the order is fixed, and so is the order of the gather's sums.
template <typename T>
__global__ void place_points(Binning p, Points<T> points, const int* order, int* bins,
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
  dispatch_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, count_points<T>, grid_over_points(p), p,
           Points<T>::of(in.locations, in.weights), bins.data<int>(), keys.data<int>());
  });
}

inline void sort_in_global_memory(const Context& context, const Inputs& in, const Tensor& order,
                                  const Tensor& bins, const Tensor& records) {
  const Binning p(in);
  fill_with_zeros(context, bins);
  count(context, in, bins, {});
  inclusive_scan(context, bins.data<int>(), bins.numel());
  dispatch_float_type(in.value.dtype, [&](auto feature) {
    using T = decltype(feature);
    launch(context, place_points<T>, grid_over_points(p), p,
           Points<T>::of(in.locations, in.weights), order.data<int>(), bins.data<int>(),
           records.data<PointRecord<Working<T>>>());
  });
}

}  // namespace cvops::cuda::binning
