// Two counting sorts that fill the bins of attention_bins.cuh.
#include "cuda/attention_bins.cuh"

namespace cvops::cuda {
namespace {

constexpr int kNoBin = INT_MAX;

template <typename A>
struct BinnedPoint {
  int bin;  // within its level; kNoBin if it adds nothing
  Record<A> record;

  template <typename G>
  __device__ BinnedPoint(StoredPoint<G> point, Level level, int query) {
    const Cell<A> cell(A(point.x), A(point.y), level.height, level.width);
    bin = cell.inside ? max(cell.row, 0) * level.width + max(cell.column, 0) : kNoBin;
    record = Record<A>::of(cell, point.weight, query);
  }
};

// ---- In shared memory, for a decoder's few points. A block looks at all those of one level and
// head, and sorts the ones in its share of the bins. Each level has its own room for records.

// An odd number a thread, so that their scans use different banks.
constexpr int kShareThreads = 512, kBinsPerThread = 15, kShare = kShareThreads * kBinsPerThread;

// Turns counts into starts. The first is the sum of all threads' `before`.
__device__ void scan_share(int* counts, int before) {
  __shared__ int2 of_warps[kShareThreads / kWarp];
  counts += threadIdx.x * kBinsPerThread;
  int own = 0;
  for (int i = 0; i < kBinsPerThread; ++i) own += counts[i];
  const int2 within_warp{running_sum(own), running_sum(before)};
  if (threadIdx.x % kWarp == kWarp - 1) of_warps[threadIdx.x / kWarp] = within_warp;
  __syncthreads();
  int start = within_warp.x - own;
  for (int warp = 0; warp < kShareThreads / kWarp; ++warp)
    start += (warp < threadIdx.x / kWarp ? of_warps[warp].x : 0) + of_warps[warp].y;
  for (int i = 0; i < kBinsPerThread; ++i) {
    const int count = counts[i];
    counts[i] = start, start += count;
  }
}

template <typename G>
__global__ void __launch_bounds__(kShareThreads, 3)
    sort_share(Binning p, Points<G> points, int* bins, Record<Working<G>>* records) {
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
      StoredPoint<G> loaded[kInFlight];
      for (int k = 0; k < kInFlight; ++k) {
        const int i = min(base + k * kShareThreads, count - 1);
        loaded[k] = points[i / p.by_points * p.heads * p.points_per_query + i % p.by_points];
      }
      for (int k = 0, i = base; k < kInFlight; ++k, i += kShareThreads) {
        if (i < count) visit(BinnedPoint<Working<G>>(loaded[k], level, i / p.by_points));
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

void ms_deform_attn_sort_few(const Context& context, const Tensor& value, const Tensor& shapes,
                             const Tensor& starts, const Tensor& locations, const Tensor& weights,
                             const Tensor& bins, const Tensor& records) {
  const Binning p(value, shapes, starts, locations);
  const int most_shares = p.pixels / kShare + p.levels;
  with_float_type(locations.dtype, [&](auto geometry) {
    using G = decltype(geometry);
    launch(context, sort_share<G>,
           {p.batch * p.heads * most_shares, kShareThreads, p.shared_bytes()}, p,
           Points<G>::of(locations, weights), bins.data<int>(), records.data<Record<Working<G>>>());
  });
}
CVOPS_KERNEL(ms_deform_attn_sort_few);

// ---- In global memory, for many points or a fixed order. Between the two kernels the launcher
// takes the running sum of the counts, giving each bin's end; placing counts it down to its start.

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
template <typename G>
__device__ BinnedPoint<Working<G>> point_at(const Binning& p, Points<G> points, unsigned i) {
  const unsigned row = i / p.by_points_per_query, image_and_query = row / p.by_heads;
  const int number = i % p.by_points_per_query / p.by_points;
  BinnedPoint<Working<G>> point(points[i], shared_levels[number], image_and_query % p.by_queries);
  if (point.bin == kNoBin) return point;
  point.bin += (image_and_query / p.by_queries * p.heads + row % p.by_heads) * p.bins_a_head;
  CVOPS_ROLLED
  for (int earlier = 0; earlier < number; ++earlier) point.bin += shared_levels[earlier].area() + 1;
  return point;
}

// `keys`, unless null, gets each point's bin.
template <typename G>
__global__ void count_points(Binning p, Points<G> points, int* bins, int* keys) {
  const bool valid = load_levels(p);
  for_each_point(p, [&](unsigned i) {
    const int bin = valid ? point_at(p, points, i).bin : kNoBin;
    if (bin != kNoBin) atomicAdd(bins + bin, 1);
    if (keys) keys[i] = bin;
  });
}

// Within a bin, points lie as their atomics happened to land, unless `order` lists all points
// sorted by bin. Then the sums, too, have a fixed order.
template <typename G>
__global__ void place_points(Binning p, Points<G> points, const int64_t* order, int* bins,
                             Record<Working<G>>* records) {
  if (!load_levels(p)) return;
  for_each_point(p, [&](unsigned i) {
    const auto point = point_at(p, points, order ? order[i] : i);
    if (point.bin == kNoBin) return;
    const int slot = atomicSub(bins + point.bin, 1) - 1;
    records[order ? i : slot] = point.record;
  });
}

Grid grid_over_points(const Binning& p) {
  return {ceil_div(p.point_count, kThreads * kPointsPerThread), kThreads, p.shared_bytes()};
}

void ms_deform_attn_count_points(const Context& context, const Tensor& value, const Tensor& shapes,
                                 const Tensor& starts, const Tensor& locations,
                                 const Tensor& weights, const Tensor& bins, const Tensor& keys) {
  const Binning p(value, shapes, starts, locations);
  with_float_type(locations.dtype, [&](auto geometry) {
    using G = decltype(geometry);
    launch(context, count_points<G>, grid_over_points(p), p, Points<G>::of(locations, weights),
           bins.data<int>(), keys.data<int>());
  });
}
CVOPS_KERNEL(ms_deform_attn_count_points);

void ms_deform_attn_place_points(const Context& context, const Tensor& value, const Tensor& shapes,
                                 const Tensor& starts, const Tensor& locations,
                                 const Tensor& weights, const Tensor& order, const Tensor& bins,
                                 const Tensor& records) {
  const Binning p(value, shapes, starts, locations);
  with_float_type(locations.dtype, [&](auto geometry) {
    using G = decltype(geometry);
    launch(context, place_points<G>, grid_over_points(p), p, Points<G>::of(locations, weights),
           order.data<int64_t>(), bins.data<int>(), records.data<Record<Working<G>>>());
  });
}
CVOPS_KERNEL(ms_deform_attn_place_points);

}  // namespace
}  // namespace cvops::cuda
