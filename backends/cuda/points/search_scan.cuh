// knn and ball query for small float32 problems in up to three dimensions. Building a BVH takes
// about ten launches, which is longer than this single launch takes to scan every cloud.
#pragma once

#include "cuda/points/warp_top_k.cuh"

namespace cvops::cuda::search_scan {

constexpr int kWarps = 4;

// A warp takes one query, and offers it the points of its cloud in order, 32 at a time.
__global__ __launch_bounds__(kWarps* kWarpSize) void scan(const Search<float> search,
                                                          const float* rows) {
  const int query = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (query >= search.query_clouds.rows) return;
  const auto centre = Point<float>::read(search.queries, query, search.num_dims);
  const Range range = search.clouds.range(search.query_clouds.cloud_of(query));
  const unsigned first = range.first, end = range.last;
  for (WarpTopK<float> top_k; !top_k.is_done; top_k.finish_pass(search, query, first)) {
    for (unsigned index = first + lane_id(); index - lane_id() < end; index += kWarpSize) {
      const auto point = Point<float>::read(rows, min(index, end - 1), search.num_dims);
      const Key<float> key =
          search.key_of(index < end ? squared_distance(point, centre) : NAN, index);
      if (!ballot(top_k.wants(key))) continue;
      top_k.offer(search, key);
      if (search.is_ball && top_k.worst.exists()) break;
    }
  }
}

// Runs the search and returns true, or returns false if the problem is too large for this kernel.
inline bool search_in(const Context& context, const float* rows, const Search<float>& search) {
  // Keeping a query's best points costs about as much as scanning kPointsPerQuery more.
  constexpr int64_t kMaxPoints = 1 << 13, kPointsPerQuery = 1 << 11, kMaxPairs = 1 << 25;
  const int64_t points = search.clouds.max_points, queries = search.query_clouds.rows;
  if (points > kMaxPoints || queries * (points + kPointsPerQuery) > kMaxPairs) return false;
  launch(context, scan, {ceil_div(queries, kWarps), kWarps * kWarpSize}, search, rows);
  return true;
}

}  // namespace cvops::cuda::search_scan
