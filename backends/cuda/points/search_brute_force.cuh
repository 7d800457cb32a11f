// Brute-force knn and ball query, for small clouds or more than three dimensions.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/points/warp_top_k.cuh"

namespace cvops::cuda::brute_force {

constexpr int kQueries = 8, kPointsPerLane = 4, kTile = kPointsPerLane * kWarpSize, kWarps = 4;

// A query's results so far, and the rows [first, last) of its cloud.
template <typename A>
struct QueryState {
  WarpTopK<A> top_k;
  unsigned first, last;
};

template <typename A, int Count>
struct alignas(16) AlignedVector {
  A elements[Count];
};
template <typename A>
using Distances = AlignedVector<A, kPointsPerLane>;

// Returns the largest squared distance that can still matter, or -1 if none can. Points come in the
// order of their indices, so a ball that is full needs no more.
template <typename A>
__device__ __forceinline__ A search_radius(const Search<A>& search, const WarpTopK<A>& top_k) {
  if (top_k.is_done || (search.is_ball && top_k.worst.exists())) return -1;
  return search.is_ball ? search.outer : float_of(top_k.worst.distance);
}

// Offers a tile's points to one query, and returns its new search radius. Few tiles get here, so it
// is not inlined, which keeps the main loop small and the top-k state out of its registers.
template <typename A>
__device__ __noinline__ A offer_tile(const Search<A>& search, QueryState<A>& stored,
                                     Distances<A> distances, unsigned index) {
  QueryState<A> query = stored;
  CVOPS_NO_UNROLL for (int i = 0; i < kPointsPerLane; ++i, ++index) {
    const A distance = index >= query.first && index < query.last ? distances.elements[0] : NAN;
    query.top_k.offer(search, search.key_of(distance, index));
    for (int j = 1; j < kPointsPerLane; ++j) distances.elements[j - 1] = distances.elements[j];
  }
  stored.top_k.kept = query.top_k.kept, stored.top_k.worst = query.top_k.worst;
  return search_radius(search, query.top_k);
}

// A warp compares eight queries with every point of their cloud, in tiles of 128 points. A lane
// accumulates the distances of 8 queries by 4 points in registers, so each load is used several
// times. A tile goes to a query's top-k only if it has a point within the search radius.
//
// `points` is (tile, dimension, lane), and `centres` is (warp, dimension). In a batch of equal
// clouds, a warp's queries all belong to one cloud. Stacked clouds count as one batch, so a warp
// may span several of them, and then covers all their rows.
template <typename A>
__global__ __launch_bounds__(kWarps* kWarpSize) void search_kernel(
    const __grid_constant__ Search<A> search,
    const AlignedVector<A, kPointsPerLane>* __restrict__ points,
    const AlignedVector<A, kQueries>* __restrict__ centres, int64_t warps_per_batch) {
  const int64_t queries_per_batch = search.query_clouds.max_points;
  const int64_t warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  const int64_t batch = warp / warps_per_batch, query_offset = warp % warps_per_batch * kQueries;
  const int64_t first_query = batch * queries_per_batch + query_offset;
  if (first_query >= search.query_clouds.rows) return;
  const int count = min(queries_per_batch - query_offset, int64_t(kQueries));
  centres += warp * search.num_dims;

  QueryState<A> queries[kQueries];
  unsigned first = ~0u, last = 0;
  CVOPS_NO_UNROLL for (int q = 0; q < kQueries; ++q) {
    queries[q].top_k.is_done = q >= count;
    if (q >= count) continue;
    const bool is_stacked = search.clouds.ends;
    const Range range =
        search.clouds.range(is_stacked ? search.query_clouds.cloud_of(first_query + q) : batch);
    queries[q].first = range.first, queries[q].last = range.last;
    if (range.first < range.last) first = min(first, queries[q].first), last = queries[q].last;
  }
  for (bool is_done = false; !is_done;) {
    A radius[kQueries], max_radius = INFINITY;
    for (int q = 0; q < kQueries; ++q) radius[q] = search_radius(search, queries[q].top_k);
    for (unsigned tile = first / kTile; first < last && tile * kTile < last && max_radius >= 0;
         ++tile) {
      const unsigned index = tile * kTile + lane_id() * kPointsPerLane;
      const auto* source = points + tile * search.num_dims * kWarpSize + lane_id();
      Distances<A> sums[kQueries] = {};
#pragma unroll 4
      for (int64_t c = 0; c < search.num_dims; ++c) {
        const auto values = source[c * kWarpSize];
        const auto centre = centres[c];
        for (int q = 0; q < kQueries; ++q) {
          for (int i = 0; i < kPointsPerLane; ++i)
            sums[q].elements[i] += squared(values.elements[i] - centre.elements[q]);
        }
      }
      max_radius = -1;
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        A nearest = sums[q].elements[0];
        for (int i = 1; i < kPointsPerLane; ++i) nearest = fmin(nearest, sums[q].elements[i]);
        if (ballot(nearest <= radius[q]))
          radius[q] = offer_tile(search, queries[q], sums[q], index);
        max_radius = fmax(max_radius, radius[q]);
      }
    }
    is_done = true;
    CVOPS_NO_UNROLL for (int q = 0; q < count; ++q) {
      WarpTopK<A>& top_k = queries[q].top_k;
      if (!top_k.is_done) top_k.finish_pass(search, first_query + q, queries[q].first);
      is_done &= top_k.is_done;
    }
  }
}

// Transposes each batch of `length` rows to (group, dimension, Width rows), in scratch memory. A
// batch's last group is padded by repeating its last row.
template <int Width, typename A>
const void* transpose_in_groups(const Context& context, const A* rows, int64_t batches,
                                int64_t length, int64_t num_dims) {
  const int64_t groups = ceil_div(length, Width);
  Tensor scratch = Tensor::dense(Dtype::uint8, {batches * groups, num_dims, Width * sizeof(A)});
  context.allocate({&scratch});
  for_each(context, batches * groups, num_dims * Width,
           [=, target = scratch.data<A>()] __device__(int64_t group, int64_t i) {
    const int64_t row =
        group / groups * length + min(group % groups * Width + i % Width, length - 1);
    target[group * num_dims * Width + i] = rows[row * num_dims + i / Width];
  });
  return scratch.address;
}

template <typename A>
void search_in(const Context& context, const A* rows, const Search<A>& search) {
  const int64_t queries = search.query_clouds.max_points, warps = ceil_div(queries, kQueries);
  const int64_t batches = search.query_clouds.rows / queries, num_dims = search.num_dims;
  const void* points = transpose_in_groups<kTile>(context, rows, 1, search.clouds.rows, num_dims);
  const void* centres =
      transpose_in_groups<kQueries>(context, search.queries, batches, queries, num_dims);
  launch(context, search_kernel<A>, {ceil_div(batches * warps, kWarps), kWarps * kWarpSize}, search,
         static_cast<const AlignedVector<A, kPointsPerLane>*>(points),
         static_cast<const AlignedVector<A, kQueries>*>(centres), warps);
}

}  // namespace cvops::cuda::brute_force
