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

// Concatenated clouds and samples, whose sizes the host does not know.
struct RaggedBatch {
  static constexpr bool kIsRagged = true;
  Clouds clouds, samples;
  bool lowest_index_wins;

  __device__ __forceinline__ SamplingJob job(int64_t cloud) const {
    const Range rows = clouds.range(cloud), slots = samples.range(cloud);
    const int count = rows.last - rows.first;
    return {rows.first, slots.first, count, count > 0 ? int(slots.last - slots.first) : 0,
            TieBreak(count, lowest_index_wins)};
  }
};

// Returns a size that most clouds should not exceed, which is half as much again as the mean.
inline int64_t likely_max_count(const Clouds& clouds) {
  return std::min(clouds.rows, ceil_div(3 * clouds.rows, 2 * clouds.count));
}

// The register kernel's share of a batch: the first `max_samples` samples of each cloud of up to
// `max_count` points. The kernel of rounds takes the rest.
struct Head {
  // If it is to leave any samples of a cloud, it takes at most this many.
  static constexpr int kMaxPartial = 512;
  int max_count = 0, max_samples = 0;

  __device__ __forceinline__ int size(const SamplingJob& job) const {
    return job.count <= max_count ? min(job.num_samples, max_samples) : 0;
  }
  // Returns whether nothing is left of any cloud within these limits.
  bool covers(int64_t count, int64_t num_samples) const {
    return count <= max_count && num_samples <= max_samples;
  }
};

}  // namespace cvops::cuda
