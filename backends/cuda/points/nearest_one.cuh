// The one nearest point in two or three columns, as the chamfer distance wants. Up to a few
// thousand points a cloud, comparing all pairs is over before a tree would be built.
#pragma once

#include "cuda/points/selection.cuh"

namespace cvops::cuda::nearest_one {

constexpr int kWarps = 16, kQueriesALane = 4, kQueries = kWarpSize * kQueriesALane, kRun = 8;

// The warps share a block's queries, and take turns at runs of points. Only the best run is
// remembered, and it is searched again at the end.
template <int Columns>
__global__ __launch_bounds__(kWarps* kWarpSize) void compare(const float* rows,
                                                             const Search<float> search,
                                                             unsigned blocks_a_cloud) {
  extern __shared__ uint4 memory[];
  auto* best_runs = reinterpret_cast<unsigned long long*>(memory);
  float* cloud_copy = reinterpret_cast<float*>(best_runs + kQueries);
  const int64_t cloud = blockIdx.x / blocks_a_cloud,
                skipped = blockIdx.x % blocks_a_cloud * int64_t(kQueries);
  const int64_t first_query = cloud * search.query_clouds.longest + skipped;
  const int queries = min(search.query_clouds.longest - skipped, int64_t(kQueries));
  const int count = search.clouds.longest, lane = lane_id();
  rows += cloud * count * Columns;
  const auto query = [&](int i) {
    return Point<float>::read(search.queries, first_query + min(i, queries - 1), Columns);
  };
  const auto square = [](const Point<float>& a, const Point<float>& b) {
    const float sum = squared(a.at[0] - b.at[0]) + squared(a.at[1] - b.at[1]);
    return Columns == 2 ? sum : sum + squared(a.at[2] - b.at[2]);
  };
  if (threadIdx.x < kQueries) best_runs[threadIdx.x] = ~0ull;
#pragma unroll 8
  for (int i = threadIdx.x; i < ceil_div(count, kRun) * kRun * Columns; i += kWarps * kWarpSize)
    cloud_copy[i] = i < count * Columns ? __ldg(rows + i) : NAN;
  __syncthreads();
  const auto point_at = [&](int run, int i) {
    const float* own = cloud_copy + (run * kRun + i) * Columns;
    return Point<float>{{own[0], own[1], own[Columns - 1]}};
  };
  Point<float> centres[kQueriesALane];
  float least[kQueriesALane];
  unsigned runs[kQueriesALane] = {};
  for (int q = 0; q < kQueriesALane; ++q)
    centres[q] = query(q * kWarpSize + lane), least[q] = INFINITY;
  for (int run = threadIdx.x / kWarpSize; run * kRun < count; run += kWarps) {
    Point<float> points[kRun];
    for (int i = 0; i < kRun; ++i) points[i] = point_at(run, i);
    for (int q = 0; q < kQueriesALane; ++q) {
      const float before = least[q];
      for (const Point<float>& point : points)
        least[q] = fminf(least[q], square(point, centres[q]));
      if (least[q] < before) runs[q] = run;
    }
  }
  for (int q = 0; q < kQueriesALane; ++q)
    atomicMin(best_runs + q * kWarpSize + lane, uint64_t(bits_of(least[q])) << 32 | runs[q]);
  __syncthreads();
  if (threadIdx.x >= queries) return;
  const float nearest = number_of(unsigned(best_runs[threadIdx.x] >> 32));
  const int run = unsigned(best_runs[threadIdx.x]);
  int index = 0;
  for (int i = kRun - 1; i >= 0 && nearest < INFINITY; --i) {
    if (square(point_at(run, i), query(threadIdx.x)) == nearest) index = run * kRun + i;
  }
  search.indices[first_query + threadIdx.x] = index,
                               search.squares[first_query + threadIdx.x] = nearest;
}

// False if the search is of another kind.
inline bool search_in(const Context& context, const float* rows, const Search<float>& search) {
  const int64_t count = search.clouds.longest;
  const size_t bytes = ceil_div(count, kRun) * kRun * search.columns * sizeof(float);
  if (search.is_ball || search.wanted > 1 || search.columns / 2 != 1 || bytes > 48 * 1024)
    return false;
  const int64_t blocks = ceil_div(search.query_clouds.longest, kQueries);
  launch(context, search.columns == 2 ? compare<2> : compare<3>,
         {search.clouds.count * blocks, kWarps * kWarpSize, bytes + kQueries * sizeof(uint64_t)},
         rows, search, unsigned(blocks));
  return true;
}

}  // namespace cvops::cuda::nearest_one
