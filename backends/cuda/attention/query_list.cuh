// The list of a block's queries, sorted so that they sweep across the image. A row of `value` is
// then read again either soon or never, and so comes from memory once. The order affects only
// speed.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/attention/schedule.cuh"

namespace cvops::cuda {

// An instance lives in shared memory.
struct QueryList {
  int size;
  int queries[kQueriesPerBlock + kMaxLevels];  // A band may be rounded up by one on each level.
  int bucket_ends[kWarpSize];

  // All threads of the block call this, after load_levels. first_y(query) returns the normalised y
  // of the query's first point.
  template <typename FirstY>
  __device__ void fill(const Problem& p, const Schedule& s, bool valid, int band, FirstY first_y) {
    const int first = band_start(p.queries, band, s.bands),
              end = band_start(p.queries, band + 1, s.bands);
    if (valid && p.queries == p.pixels) {
      // In an encoder, each query is a pixel and samples near that pixel on every level. So the
      // block takes the same horizontal band of all levels, from left to right.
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
    } else if (end - first > 2 * s.queries_per_iteration && p.points_per_query > 0) {
      // Otherwise a query's points are usually near its first, so sort from top to bottom by that.
      // For two iterations, the sort would cost more than it saves.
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

  // A counting sort into 32 buckets, which one warp can scan. A rough order is enough.
  // visit_all(visit) must call visit(query, position in [0, 1]) for each query.
  template <typename VisitAll>
  __device__ void sort(VisitAll visit_all) {
    const auto bucket = [&](float position) {
      return &bucket_ends[min(int(__saturatef(position) * kWarpSize),
                              kWarpSize - 1)];  // A NaN goes to bucket 0.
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
