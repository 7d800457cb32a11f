// How the kernels that go query by query share out the queries among blocks.
//
// They wait on L1 misses more than on anything else. So each multiprocessor runs one large block,
// whose queries read the same rows: those of one head, and neighbours.
#pragma once

#include <algorithm>

#include "cuda/attention/problem.cuh"

namespace cvops::cuda {

constexpr int kWalkThreads = 1024;
// Bounds a block's list of queries. In an encoder this makes a band some ten rows high.
constexpr int kQueriesPerBlock = 3072;

// A block takes one band of the queries of one image, for a few heads. In a pass, each of its
// groups of lanes serves one query and head.
struct Schedule {
  int heads_per_block, bands, queries_per_pass;
  FastDivisor by_heads_per_block, by_head_groups, by_bands;

  Schedule(const Problem& p, int heads_per_block, int bands, int queries_per_pass)
      : heads_per_block(heads_per_block),
        bands(bands),
        queries_per_pass(queries_per_pass),
        by_heads_per_block(heads_per_block),
        by_head_groups(p.heads / heads_per_block),
        by_bands(bands) {}

  int64_t blocks(const Problem& p) const { return p.batch * (p.heads / heads_per_block) * bands; }
};

// As many as share a cache line.
inline int heads_for_a_block(const Sizes& p, int bytes_a_head) {
  constexpr int kCacheLine = 128;
  int heads = 1;
  while (2 * heads * bytes_a_head <= kCacheLine && p.heads % (2 * heads) == 0) heads *= 2;
  return heads;
}

// Blocks run in waves of one a multiprocessor, and the last wave should be nearly full.
inline int cheapest_bands(int queries, int64_t blocks_a_band, int64_t wave, int pass) {
  constexpr int kWavesTried = 6;
  const auto cost = [&](int64_t bands) {  // starting a block costs about a pass
    return ceil_div(blocks_a_band * bands, wave) * (ceil_div<int64_t>(queries, bands) + pass);
  };
  const int64_t fewest = ceil_div(queries, kQueriesPerBlock), most = ceil_div(queries, kWarpSize);
  const int64_t fewest_waves = ceil_div(blocks_a_band * fewest, wave);
  int64_t best = fewest;
  for (int64_t waves = fewest_waves; waves < fewest_waves + kWavesTried; ++waves) {
    const int64_t bands = std::min(most, waves * wave / blocks_a_band);
    if (cost(bands) < cost(best)) best = bands;
  }
  return best;
}

template <typename T, typename Layout>
Schedule make_schedule(const Context& context, const Problem& p) {
  const int heads = heads_for_a_block(p, Layout::kChannels * sizeof(T));
  const int longest_pass = kWalkThreads / Layout::kLanes / heads;
  const int bands =
      cheapest_bands(p.queries, p.batch * (p.heads / heads), sm_count(context), longest_pass);
  // Even passes of whole warps: a last one with few would leave memory idle.
  const int band = ceil_div(p.queries, bands), groups_a_warp = kWarpSize / Layout::kLanes;
  const int pass = ceil_div(band, ceil_div(band, longest_pass));
  return Schedule(p, heads, bands, ceil_div(pass, groups_a_warp) * groups_a_warp);
}

}  // namespace cvops::cuda
