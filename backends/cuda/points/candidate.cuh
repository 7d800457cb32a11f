// What the kernels of farthest point sampling compare.
#pragma once

#include <algorithm>

#include "cuda/core/sort.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda {

// mmcv's order among ties: by the reversed low bits of the index, and then by the rest.
class Preference {
 public:
  explicit Preference(int64_t count)
      : bits_(std::min(bits_for(count) - 1, kMostBits)), turns_(((count - 1) >> bits_) + 1) {}
  __device__ __forceinline__ unsigned rank_of(unsigned index) const {
    return __brev(index & ((1u << bits_) - 1)) >> 1 | index >> bits_;
  }
  __device__ __forceinline__ unsigned index_of(unsigned rank) const {
    return (__brev(rank << 1) & ((1u << kMostBits) - 1)) | (rank & (~0u >> (kMostBits + 1)))
                                                               << bits_;
  }

  // The same order as a list. At a few of its places the index is past the cloud's end.
  int64_t places() const { return int64_t(turns_) << bits_; }
  __device__ unsigned index_at(unsigned place) const {
    const unsigned low_bits = place / turns_;
    if (low_bits >> bits_) return ~0u;
    return __brev(low_bits) >> 1 >> (31 - bits_) | place % turns_ << bits_;
  }

 private:
  static constexpr int kMostBits = 10;
  int bits_;
  unsigned turns_;
};

template <typename A>
struct Candidate {
  Bits<A> distance = 0;
  unsigned rank = ~0u >> 1;  // the last of 31 bits

  __device__ __forceinline__ bool beats(const Candidate& other) const {
    return distance > other.distance || (distance == other.distance && rank < other.rank);
  }
  __device__ __forceinline__ Candidate of_lane(int lane) const {
    return {from_lane(distance, lane), from_lane(rank, lane)};
  }
  __device__ __forceinline__ int best_lane() const {
    const bool is_farthest = distance == greatest_in_warp(distance);
    unsigned lanes = lanes_where(is_farthest);
    if (lanes & (lanes - 1))
      lanes = lanes_where(is_farthest & (rank == least_in_warp(is_farthest ? rank : ~0u)));
    return __ffs(lanes) - 1;
  }
};

}  // namespace cvops::cuda
