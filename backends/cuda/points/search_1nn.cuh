// Finds the single nearest neighbour in 2-D or 3-D by brute force, as the chamfer distance needs.
// For clouds of up to a few thousand points, that finishes before a BVH could be built.
#pragma once

#include "cuda/points/warp_top_k.cuh"

namespace cvops::cuda::search_1nn {

constexpr int kWarps = 16, kQueriesPerLane = 4, kQueries = kWarpSize * kQueriesPerLane, kChunk = 8;

// A block copies its whole cloud to shared memory, and takes 128 queries. Every warp holds all of
// those queries, four in each lane, and the warps take chunks of eight points in rotation.
//
// The inner loop tracks only the best chunk, not the best point, which keeps it short. The warps
// combine by an atomic minimum of (distance, chunk). A thread for each query then searches the
// winning chunk again, for the lowest index at that distance.
template <int Columns>
__global__ __launch_bounds__(kWarps* kWarpSize) void find_nearest(const float* rows,
                                                                  const Search<float> search,
                                                                  unsigned blocks_per_cloud) {
  extern __shared__ uint4 memory[];
  auto* best_chunks = reinterpret_cast<unsigned long long*>(memory);
  float* cloud_copy = reinterpret_cast<float*>(best_chunks + kQueries);
  const int64_t cloud = blockIdx.x / blocks_per_cloud,
                query_offset = blockIdx.x % blocks_per_cloud * int64_t(kQueries);
  const int64_t first_query = cloud * search.query_clouds.max_points + query_offset;
  const int queries = min(search.query_clouds.max_points - query_offset, int64_t(kQueries));
  const int count = search.clouds.max_points, lane = lane_id();
  rows += cloud * count * Columns;
  const auto query = [&](int i) {
    return Point<float>::read(search.queries, first_query + min(i, queries - 1), Columns);
  };
  const auto distance_between = [](const Point<float>& a, const Point<float>& b) {
    const float sum = squared(a.coords[0] - b.coords[0]) + squared(a.coords[1] - b.coords[1]);
    return Columns == 2 ? sum : sum + squared(a.coords[2] - b.coords[2]);
  };
  if (threadIdx.x < kQueries) best_chunks[threadIdx.x] = ~0ull;
#pragma unroll 8
  for (int i = threadIdx.x; i < ceil_div(count, kChunk) * kChunk * Columns; i += kWarps * kWarpSize)
    cloud_copy[i] = i < count * Columns ? __ldg(rows + i) : NAN;
  __syncthreads();
  const auto point_at = [&](int chunk, int i) {
    const float* xyz = cloud_copy + (chunk * kChunk + i) * Columns;
    return Point<float>{{xyz[0], xyz[1], xyz[Columns - 1]}};
  };
  Point<float> centres[kQueriesPerLane];
  float min_distances[kQueriesPerLane];
  unsigned chunks[kQueriesPerLane] = {};
  for (int q = 0; q < kQueriesPerLane; ++q)
    centres[q] = query(q * kWarpSize + lane), min_distances[q] = INFINITY;
  for (int chunk = threadIdx.x / kWarpSize; chunk * kChunk < count; chunk += kWarps) {
    Point<float> points[kChunk];
    for (int i = 0; i < kChunk; ++i) points[i] = point_at(chunk, i);
    for (int q = 0; q < kQueriesPerLane; ++q) {
      const float before = min_distances[q];
      for (const Point<float>& point : points)
        min_distances[q] = fminf(min_distances[q], distance_between(point, centres[q]));
      if (min_distances[q] < before) chunks[q] = chunk;
    }
  }
  for (int q = 0; q < kQueriesPerLane; ++q)
    atomicMin(best_chunks + q * kWarpSize + lane,
              uint64_t(bits_of(min_distances[q])) << 32 | chunks[q]);
  __syncthreads();
  if (threadIdx.x >= queries) return;
  const float nearest = float_of(unsigned(best_chunks[threadIdx.x] >> 32));
  const int chunk = unsigned(best_chunks[threadIdx.x]);
  int index = 0;
  for (int i = kChunk - 1; i >= 0 && nearest < INFINITY; --i) {
    if (distance_between(point_at(chunk, i), query(threadIdx.x)) == nearest)
      index = chunk * kChunk + i;
  }
  search.indices[first_query + threadIdx.x] = index,
                               search.distances[first_query + threadIdx.x] = nearest;
}

// Runs the search and returns true, or returns false if this kernel does not suit it.
inline bool search_in(const Context& context, const float* rows, const Search<float>& search) {
  const int64_t count = search.clouds.max_points;
  const size_t bytes = ceil_div(count, kChunk) * kChunk * search.num_dims * sizeof(float);
  if (search.is_ball || search.is_ragged || search.k > 1 || search.num_dims / 2 != 1 ||
      bytes > 48 * 1024)
    return false;
  const int64_t blocks = ceil_div(search.query_clouds.max_points, kQueries);
  launch(context, search.num_dims == 2 ? find_nearest<2> : find_nearest<3>,
         {search.clouds.count * blocks, kWarps * kWarpSize, bytes + kQueries * sizeof(uint64_t)},
         rows, search, unsigned(blocks));
  return true;
}

}  // namespace cvops::cuda::search_1nn
