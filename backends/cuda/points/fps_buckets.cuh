// Farthest point sampling for float32 clouds of up to three dimensions that are too large for
// registers. The points are bucketed, so that an iteration visits only those near the new sample.
#pragma once

#include "cuda/points/fps_candidate.cuh"
#include "cuda/points/hilbert_sort.cuh"

namespace cvops::cuda::fps_buckets {

constexpr int kThreads = 1024;

// A block samples one cloud. The cloud's Hilbert order is cut into one bucket for each thread,
// which keeps that bucket's bounding box and farthest point in registers.
//
// A new sample can only change a bucket whose box is nearer than the bucket's farthest point is to
// the earlier samples. Each lane tests its own box, and the whole warp then updates each bucket
// that passed. Consecutive buckets belong to different warps, which spreads that work. The block's
// argmax goes through shared memory, which is double-buffered so that one barrier is enough.
__global__ __launch_bounds__(kThreads) void fps_kernel(const float* rows, int num_dims, int count,
                                                       const int* order, TieBreak tie_break,
                                                       float4* points, unsigned* ranks,
                                                       int* samples, int num_samples) {
  using P = Point<float>;
  __shared__ uint2 keys[2][kWarpSize];
  __shared__ float4 best_points[2][kWarpSize];
  const int lane = lane_id(), warp = threadIdx.x / kWarpSize;
  const int64_t first_row = int64_t(blockIdx.x) * count;
  order += first_row, points += first_row, ranks += first_row,
      samples += int64_t(blockIdx.x) * num_samples;
  const unsigned bucket_size = ceil_div<unsigned>(count, kThreads * kWarpSize) * kWarpSize;
  const auto first_of = [&](int owner_lane) {
    return (owner_lane * (kThreads / kWarpSize) + warp) * bucket_size;
  };
  const auto end_of = [&](int owner_lane) {
    return min(first_of(owner_lane) + bucket_size, unsigned(count));
  };

  // The points are copied in sorted order. A point's `w` is its squared distance to the nearest
  // sample.
  Bounds<float> bounds;
  for (int owner_lane = 0; owner_lane < kWarpSize; ++owner_lane) {
    Bounds<float> bucket;
    for (unsigned i = first_of(owner_lane) + lane; i < end_of(owner_lane); i += kWarpSize) {
      const auto [point, row] = hilbert::SortedPoint<float>::read(rows, order[i], num_dims);
      points[i] = {point.coords[0], point.coords[1], point.coords[2],
                   point.is_finite() ? INFINITY : 0};
      ranks[i] = tie_break.rank_of(row - first_row);
      bucket.extend(point, point);
    }
    bucket.warp_union();
    if (lane == owner_lane) bounds = bucket;
  }

  Candidate<float> best;
  P best_point{}, newest = P::read(rows, first_row, num_dims);
  bool is_best_of_warp = false;
  if (threadIdx.x == 0) samples[0] = 0;
  for (int iteration = 1; iteration < num_samples; ++iteration) {
    const unsigned near_buckets =
        ballot(iteration == 1 || bounds.min_distance(newest) < float_of(best.distance));
    for (unsigned pending = near_buckets; pending; pending &= pending - 1) {
      const int owner_lane = __ffs(pending) - 1;
      Candidate<float> found;
      P found_point{};
#pragma unroll 2
      for (unsigned i = first_of(owner_lane) + lane, end = end_of(owner_lane); i < end;
           i += kWarpSize) {
        const float4 stored = points[i];
        const P point{{stored.x, stored.y, stored.z}};
        const float distance = fminf(stored.w, squared_distance(point, newest));
        const Candidate<float> candidate{bits_of(distance), ranks[i]};
        if (candidate.beats(found)) found = candidate, found_point = point;
        if (distance < stored.w) points[i].w = distance;
      }
      const int found_lane = found.best_lane();
      found = found.from_lane(found_lane), found_point = found_point.from_lane(found_lane);
      if (lane == owner_lane) best = found, best_point = found_point;
    }
    if (near_buckets) is_best_of_warp = lane == best.best_lane();
    if (is_best_of_warp) {
      keys[iteration % 2][warp] = {best.distance, best.rank};
      best_points[iteration % 2][warp] = {best_point.coords[0], best_point.coords[1],
                                          best_point.coords[2]};
    }
    __syncthreads();
    const uint2 key = keys[iteration % 2][lane];
    const int winner = Candidate<float>{key.x, key.y}.best_lane();
    const float4 winner_point = best_points[iteration % 2][winner];
    newest = {{winner_point.x, winner_point.y, winner_point.z}};
    if (threadIdx.x == winner) samples[iteration] = tie_break.index_of(key.y);
  }
}

inline void run(const Context& context, const Tensor& cloud, const Tensor& samples) {
  const Clouds clouds = Clouds::of(cloud);
  const int count = cloud.sizes[1], num_dims = cloud.sizes[2];
  const int* order = hilbert::sorted_order(context, cloud.data<const float>(), num_dims, clouds);
  Tensor points = Tensor::dense(Dtype::float32, {clouds.rows, 4});
  Tensor ranks = Tensor::dense(Dtype::int32, {clouds.rows});
  context.allocate({&points, &ranks});
  launch(context, fps_kernel, {clouds.count, kThreads}, cloud.data<const float>(), num_dims, count,
         order, TieBreak(count), points.data<float4>(), ranks.data<unsigned>(), samples.data<int>(),
         int(samples.sizes[1]));
}

}  // namespace cvops::cuda::fps_buckets
