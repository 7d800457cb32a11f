// The argmax that every farthest point sampling kernel performs.
#pragma once

#include "common/points/tie_break.h"
#include "cuda/core/sort.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda {

// A point that could be the next sample. The larger distance wins, and then the lower rank of
// TieBreak. The default value loses to every real point.
template <typename A>
struct Candidate {
  Bits<A> distance = 0;
  unsigned rank = ~0u >> 1;  // the largest rank, as ranks have 31 bits

  __device__ __forceinline__ bool beats(const Candidate& other) const {
    return distance > other.distance || (distance == other.distance && rank < other.rank);
  }
  __device__ __forceinline__ Candidate from_lane(int lane) const {
    return {shuffle(distance, lane), shuffle(rank, lane)};
  }
  // Returns the lane with the warp's best candidate. Ranks are compared only if distances tie.
  __device__ __forceinline__ int best_lane() const {
    const bool is_farthest = distance == warp_reduce_max(distance);
    unsigned lanes = ballot(is_farthest);
    if (lanes & (lanes - 1))
      lanes = ballot(is_farthest & (rank == warp_reduce_min(is_farthest ? rank : ~0u)));
    return __ffs(lanes) - 1;
  }
};

// A float32 candidate as one integer, for the kernels that take several samples in a round. It has
// the squared distance above bits that fall as the rank rises, so the greatest key is the next
// sample. Keys of points are distinct, and 0 stands for no point.
using SampleKey = unsigned long long;
constexpr SampleKey kNoKeyAbove = ~SampleKey(0);

__device__ __forceinline__ SampleKey key_of(float distance, unsigned low_bits) {
  return SampleKey(bits_of(distance)) << 32 | low_bits;
}
__device__ __forceinline__ float distance_of(SampleKey key) {
  return float_of(unsigned(key >> 32));
}

__device__ __forceinline__ SampleKey warp_max(SampleKey key) {
  const unsigned high = warp_reduce_max(unsigned(key >> 32));
  return SampleKey(high) << 32 | warp_reduce_max(unsigned(key >> 32) == high ? unsigned(key) : 0u);
}

}  // namespace cvops::cuda
