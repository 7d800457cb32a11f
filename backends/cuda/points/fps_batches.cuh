// The two kinds of batch that the farthest point sampling kernels are compiled for. Each tells a
// block where its cloud and its samples are.
#pragma once

#include "cuda/points/fps_candidate.cuh"

namespace cvops::cuda {

// A cloud of `count` rows, whose samples count from its first row. A kernel skips a job that has no
// samples, and may assume that any other has points.
struct SamplingJob {
  int64_t first_row, first_sample;
  int count, num_samples;
  TieBreak tie_break;
};

// Clouds (B, N, C) and samples (B, M), with at least one point and one sample each.
struct EqualBatch {
  static constexpr bool kIsRagged = false;
  int count, num_samples;
  TieBreak tie_break;

  EqualBatch(int64_t count, int64_t num_samples)
      : count(count), num_samples(num_samples), tie_break(count) {}

  __device__ __forceinline__ SamplingJob job(int64_t cloud) const {
    return {cloud * count, cloud * num_samples, count, num_samples, tie_break};
  }
};

// Concatenated clouds and samples. The host does not know their sizes, so it may launch two
// kernels, each of which takes only the clouds of `min_count` to `max_count` points.
struct RaggedBatch {
  static constexpr bool kIsRagged = true;
  Clouds clouds, samples;
  bool lowest_index_wins;
  int64_t min_count = 1, max_count = INT_MAX;

  __device__ __forceinline__ SamplingJob job(int64_t cloud) const {
    const Range rows = clouds.range(cloud), slots = samples.range(cloud);
    const int count = rows.last - rows.first;
    const bool is_taken = count >= min_count && count <= max_count;
    return {rows.first, slots.first, count, is_taken ? int(slots.last - slots.first) : 0,
            TieBreak(count, lowest_index_wins)};
  }

  // Returns a size that most clouds should not exceed, which is half as much again as the mean.
  int64_t likely_max_count() const {
    return std::min(clouds.rows, ceil_div(3 * clouds.rows, 2 * clouds.count));
  }
};

}  // namespace cvops::cuda
