// Sampling a large cloud of up to three columns, in which a pick visits only the points near it.
#pragma once

#include "cuda/points/candidate.cuh"
#include "cuda/points/curve.cuh"

namespace cvops::cuda::leaves {

constexpr int kThreads = 1024;

// A thread keeps the bounds and the best point of a leaf, which is a run along the curve. Its warp
// visits the leaf when a pick is near enough. Neighbouring leaves have different warps.
__global__ __launch_bounds__(kThreads) void sample(const float* rows, int columns, int count,
                                                   const int* order, Preference preference,
                                                   float4* points, unsigned* ranks, int* picks,
                                                   int wanted) {
  using P = Point<float>;
  __shared__ uint2 keys[2][kWarpSize];
  __shared__ float4 places[2][kWarpSize];
  const int lane = lane_id(), warp = threadIdx.x / kWarpSize;
  const int64_t first_row = int64_t(blockIdx.x) * count;
  order += first_row, points += first_row, ranks += first_row,
      picks += int64_t(blockIdx.x) * wanted;
  const unsigned length = ceil_div<unsigned>(count, kThreads * kWarpSize) * kWarpSize;
  const auto first_of = [&](int owner) { return (owner * (kThreads / kWarpSize) + warp) * length; };
  const auto end_of = [&](int owner) { return min(first_of(owner) + length, unsigned(count)); };

  // A point's fourth number is its distance to the nearest pick.
  Bounds<float> bounds;
  for (int owner = 0; owner < kWarpSize; ++owner) {
    Bounds<float> leaf;
    for (unsigned i = first_of(owner) + lane; i < end_of(owner); i += kWarpSize) {
      const auto [point, row] = curve::Entry<float>::read(rows, order[i], columns);
      points[i] = {point.at[0], point.at[1], point.at[2], point.is_finite() ? INFINITY : 0};
      ranks[i] = preference.rank_of(row - first_row);
      leaf.include(point, point);
    }
    leaf.include_warp();
    if (lane == owner) bounds = leaf;
  }

  Candidate<float> best;
  P best_point{}, latest = P::read(rows, first_row, columns);
  bool is_best_of_warp = false;
  if (threadIdx.x == 0) picks[0] = 0;
  for (int pick = 1; pick < wanted; ++pick) {
    const unsigned near =
        ballot(pick == 1 || bounds.least_distance(latest) < number_of(best.distance));
    for (unsigned left = near; left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      Candidate<float> found;
      P found_point{};
#pragma unroll 2
      for (unsigned i = first_of(owner) + lane, end = end_of(owner); i < end; i += kWarpSize) {
        const float4 stored = points[i];
        const P point{{stored.x, stored.y, stored.z}};
        const float distance = fminf(stored.w, squared_distance(point, latest));
        const Candidate<float> own{bits_of(distance), ranks[i]};
        if (own.beats(found)) found = own, found_point = point;
        if (distance < stored.w) points[i].w = distance;
      }
      const int finder = found.best_lane();
      found = found.of_lane(finder), found_point = found_point.of_lane(finder);
      if (lane == owner) best = found, best_point = found_point;
    }
    if (near) is_best_of_warp = lane == best.best_lane();
    if (is_best_of_warp) {
      keys[pick % 2][warp] = {best.distance, best.rank};
      places[pick % 2][warp] = {best_point.at[0], best_point.at[1], best_point.at[2]};
    }
    __syncthreads();
    const uint2 key = keys[pick % 2][lane];
    const int winner = Candidate<float>{key.x, key.y}.best_lane();
    const float4 place = places[pick % 2][winner];
    latest = {{place.x, place.y, place.z}};
    if (threadIdx.x == winner) picks[pick] = preference.index_of(key.y);
  }
}

inline void run(const Context& context, const Tensor& cloud, const Tensor& picks) {
  const Clouds clouds = Clouds::of(cloud);
  const int count = cloud.sizes[1], columns = cloud.sizes[2];
  const int* order = curve::order_of(context, cloud.data<const float>(), columns, clouds);
  Tensor points = Tensor::dense(Dtype::float32, {clouds.rows, 4});
  Tensor ranks = Tensor::dense(Dtype::int32, {clouds.rows});
  context.allocate({&points, &ranks});
  launch(context, sample, {clouds.count, kThreads}, cloud.data<const float>(), columns, count,
         order, Preference(count), points.data<float4>(), ranks.data<unsigned>(), picks.data<int>(),
         int(picks.sizes[1]));
}

}  // namespace cvops::cuda::leaves
