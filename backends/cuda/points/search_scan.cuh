// knn and ball query for small stacked or ragged batches of float32, in up to three dimensions.
// Building their BVH takes about ten launches, and this one launch scans every cloud in less time.
#pragma once

#include "cuda/points/warp_top_k.cuh"

namespace cvops::cuda::search_scan {

constexpr int kWarps = 4, kPointsPerLane = 4;

// A warp takes one query, and offers it the points of its cloud in order, 128 at a time.
__global__ __launch_bounds__(kWarps* kWarpSize) void scan(const Search<float> search,
                                                          const float* rows) {
  const int query = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (query >= search.query_clouds.rows) return;
  const auto centre = Point<float>::read(search.queries, query, search.num_dims);
  const Range range = search.clouds.range(search.query_clouds.cloud_of(query));
  const unsigned first = range.first, end = range.last;
  for (WarpTopK<float> top_k; !top_k.is_done; top_k.finish_pass(search, query, first)) {
    for (unsigned tile = first; tile < end; tile += kPointsPerLane * kWarpSize) {
      if (search.is_ball && top_k.worst.exists()) break;
      Key<float> keys[kPointsPerLane];
      for (int i = 0; i < kPointsPerLane; ++i) {
        const unsigned index = tile + i * kWarpSize + lane_id();
        const auto point = Point<float>::read(rows, min(index, end - 1), search.num_dims);
        keys[i] = search.key_of(index < end ? squared_distance(point, centre) : NAN, index);
      }
#pragma unroll
      for (const Key<float>& key : keys) {
        if (ballot(top_k.wants(key))) top_k.offer(search, key);
      }
    }
  }
}

// Runs the search and returns true, or returns false if this kernel does not suit it.
inline bool search_in(const Context& context, const float* rows, const Search<float>& search) {
  // Each of a query's k results costs about as much as scanning kPointsPerResult points.
  constexpr int64_t kMaxPoints = 1 << 13, kPointsPerResult = 128, kMaxPairs = 3 << 23;
  if (!search.clouds.ends || search.num_dims > 3) return false;
  // The host does not know the clouds' sizes, so it supposes that one has all the rows.
  const int64_t passes = ceil_div(search.k, kWarpSize), points = passes * search.clouds.rows;
  const int64_t queries = search.query_clouds.rows;
  if (points > kMaxPoints || queries > kMaxPairs / (points + search.k * kPointsPerResult))
    return false;
  launch(context, scan, {ceil_div(queries, kWarps), kWarps * kWarpSize}, search, rows);
  return true;
}

}  // namespace cvops::cuda::search_scan
