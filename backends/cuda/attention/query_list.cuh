// A block's queries, in an order that sweeps across the image: a row is then read again soon or
// never, and so comes from memory once. The order affects only speed.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/attention/schedule.cuh"

namespace cvops::cuda {

// Kept in shared memory.
struct QueryList {
  int size;
  int queries[kQueriesPerBlock + kMaxLevels];  // a band's share of each level may be rounded up
  int bucket_ends[kWarpSize];

  // The whole block calls this, after load_levels. first_y(query) is that of its first point.
  template <typename FirstY>
  __device__ void fill(const Problem& p, const Schedule& s, bool valid, int band, FirstY first_y) {
    const int first = band_start(p.queries, band, s.bands),
              end = band_start(p.queries, band + 1, s.bands);
    if (valid && p.queries == p.pixels) {
      // An encoder's query looks around its own pixel on every level. So take the same band of all
      // levels, and go from left to right.
      sort([&](auto visit) {
#pragma unroll 1
        for (int level_index = 0; level_index < p.levels; ++level_index) {
          const Level level = shared_levels[level_index];
          for_each(band_start(level.area(), band, s.bands),
                   band_start(level.area(), band + 1, s.bands), [&](int i) {
            visit(level.start + i, __fdividef(i % level.width + 0.5f, level.width));
          });
        }
      });
    } else if (end - first > s.queries_per_iteration && p.points_per_query > 0) {
      // Any other query's points are usually near its first. Go from top to bottom.
      sort([&](auto visit) { for_each(first, end, [&](int i) { visit(i, first_y(i)); }); });
    } else {
      for_each(first, end, [&](int i) { queries[i - first] = i; });
      if (threadIdx.x == 0) size = end - first;
    }
    __syncthreads();
  }

 private:
  __device__ static int band_start(unsigned total, unsigned band, unsigned bands) {
    return total / bands * band + min(total % bands, band);
  }

  template <typename Body>
  __device__ static void for_each(int first, int end, Body body) {
#pragma unroll 1
    for (int i = first + threadIdx.x; i < end; i += kQueryThreads) body(i);
  }

  // By counting into a bucket a lane, since a rough order is enough.
  // visit_all(visit) calls visit(query, position from 0 to 1) for each query.
  template <typename VisitAll>
  __device__ void sort(VisitAll visit_all) {
    const auto bucket = [&](float position) {
      return &bucket_ends[min(int(__saturatef(position) * kWarpSize),
                              kWarpSize - 1)];  // NaN gives 0
    };
    if (threadIdx.x < kWarpSize) bucket_ends[threadIdx.x] = 0;
    __syncthreads();
    visit_all([&](int, float position) { atomicAdd(bucket(position), 1); });
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      __shared__ cub::WarpScan<int>::TempStorage temp_storage;
      cub::WarpScan<int>(temp_storage)
          .InclusiveSum(bucket_ends[threadIdx.x], bucket_ends[threadIdx.x]);
      if (threadIdx.x == kWarpSize - 1) size = bucket_ends[threadIdx.x];
    }
    __syncthreads();
    visit_all(
        [&](int query, float position) { queries[atomicSub(bucket(position), 1) - 1] = query; });
  }
};

}  // namespace cvops::cuda
