// How the kernels of per_query.cuh divide the queries among thread blocks.
//
// Those kernels wait on L1 misses more than on anything else. So each SM runs one large block whose
// queries read the same rows of `value`: they belong to the same few heads, and lie near each
// other.
#pragma once

#include <algorithm>

#include "cuda/attention/problem.cuh"

namespace cvops::cuda {

constexpr int kQueryThreads = 1024;
// This bounds a block's list of queries. In an encoder it makes a band about ten pixel rows high.
constexpr int kQueriesPerBlock = 3072;

// An image's queries are split into `bands` equal parts, which in an encoder are horizontal bands
// of the image. A block takes one band, for a few heads. In each iteration, each of its lane groups
// serves one query and head.
struct Schedule {
  int heads_per_block, bands, queries_per_iteration;
  FastDivisor by_heads_per_block, by_head_groups, by_bands;

  Schedule(const Problem& p, int heads_per_block, int bands, int queries_per_iteration)
      : heads_per_block(heads_per_block),
        bands(bands),
        queries_per_iteration(queries_per_iteration),
        by_heads_per_block(heads_per_block),
        by_head_groups(p.heads / heads_per_block),
        by_bands(bands) {}

  int64_t blocks(const Problem& p) const { return p.batch * (p.heads / heads_per_block) * bands; }
};

// Returns how many heads a block takes: as many as share a cache line, in a power of two.
inline int heads_per_cache_line(const Sizes& p, int bytes_per_head) {
  constexpr int kCacheLine = 128;
  int heads = 1;
  while (2 * heads * bytes_per_head <= kCacheLine && p.heads % (2 * heads) == 0) heads *= 2;
  return heads;
}

// Blocks run in waves of one per SM. This picks the number of bands with the lowest estimated time,
// which is one whose last wave is nearly full.
inline int choose_band_count(int queries, int64_t blocks_per_band, int64_t wave,
                             int per_iteration) {
  constexpr int kWavesTried = 6;
  const auto cost = [&](int64_t bands) {  // Starting a block costs about one iteration.
    return ceil_div(blocks_per_band * bands, wave) *
           (ceil_div<int64_t>(queries, bands) + per_iteration);
  };
  const int64_t fewest = ceil_div(queries, kQueriesPerBlock), most = ceil_div(queries, kWarpSize);
  const int64_t fewest_waves = ceil_div(blocks_per_band * fewest, wave);
  int64_t best = fewest;
  for (int64_t waves = fewest_waves; waves < fewest_waves + kWavesTried; ++waves) {
    const int64_t bands = std::min(most, waves * wave / blocks_per_band);
    if (cost(bands) < cost(best)) best = bands;
  }
  return best;
}

template <typename T, typename Layout>
Schedule make_schedule(const Context& context, const Problem& p) {
  const int heads = heads_per_cache_line(p, Layout::kChannels * sizeof(T));
  const int max_per_iteration = kQueryThreads / Layout::kLanes / heads;
  const int bands = choose_band_count(p.queries, p.batch * (p.heads / heads), sm_count(context),
                                      max_per_iteration);
  // The iterations are made equal, in whole warps, since a short last one would leave memory idle.
  const int band = ceil_div(p.queries, bands), groups_per_warp = kWarpSize / Layout::kLanes;
  const int per_iteration = ceil_div(band, ceil_div(band, max_per_iteration));
  return Schedule(p, heads, bands, ceil_div(per_iteration, groups_per_warp) * groups_per_warp);
}

}  // namespace cvops::cuda
