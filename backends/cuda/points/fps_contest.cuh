// Takes many samples at once, and exactly those that would be taken one by one.
//
// The entrants are all points whose keys exceed some threshold, in falling order. One entrant
// blocks a later one if, as a sample, it would lower that one's distance. An entrant wins if no
// winner blocks it. The winners are the next samples, in that order, down to the greatest key that
// any other point may still have: the threshold, or the lowered key of a loser.
#pragma once

#include "cuda/points/fps_tree.cuh"

namespace cvops::cuda::fps_rounds {

// Four lanes share an entrant. They are eight lanes apart, so a warp has eight entrants.
constexpr int kParts = 4, kEntrantsPerWarp = kWarpSize / kParts, kMaxEntrants = kThreads / kParts;

// This lives in shared memory, and the whole block calls sort() and decide().
class Contest {
 public:
  struct Outcome {
    int num_winners;
    SampleKey bound;  // Once the winners are applied, no point has a greater key.
  };

  SampleKey keys[KeyList::kCapacity];  // in falling order, after sort()
  float4 winners[kMaxEntrants];        // after decide()

  // Sorts the first `size` keys of the list, by counting the greater keys of each. Meanwhile three
  // of an entrant's lanes fetch its coordinates. The fourth puts its index after them.
  __device__ __forceinline__ void sort(const KeyList& list, int size, const float* rows,
                                       int num_dims, TieBreak tie_break) {
    for (int i = entrant(); i - i % kEntrantsPerWarp < size; i += kMaxEntrants) {
      const SampleKey key = list.keys[min(i, size - 1)];
      const unsigned index = tie_break.index_at(~unsigned(key));
      const float coordinate =
          part() < num_dims ? __ldg(rows + int64_t(index) * num_dims + part()) : 0;
      int place = 0;
#pragma unroll 8
      for (int j = part(); j < size; j += kParts) place += list.keys[j] > key;
      place = sum_of_parts(place);
      if (i < size && part() == 0) keys[place] = key;
      if (i < size && place < kMaxEntrants) {
        float4& stored = points_[place / kEntrantsPerWarp][place % kEntrantsPerWarp];
        (&stored.x)[part()] = part() < 3 ? coordinate : float_of(index);
      }
    }
    __syncthreads();
  }

  // Finds the winners among the `size` sorted entrants, and writes the indices of the first
  // `wanted` of them to `samples`.
  __device__ __forceinline__ Outcome decide(int size, SampleKey threshold, int wanted,
                                            int* samples) {
    if (size > kMaxEntrants) size = kMaxEntrants, threshold = keys[kMaxEntrants];
    const int warp = threadIdx.x / kWarpSize;
    const bool is_entrant = entrant() < size;
    const SampleKey key = is_entrant ? keys[entrant()] : 0;
    const float4 stored = points_[warp][lane_id() % kEntrantsPerWarp];
    const auto distance_to = [&](int byte, int bit) {
      return squared_distance(point_of(stored), point_of(points_[byte * kParts + part()][bit]));
    };

    // A lane's sets of entrants have a byte for every fourth warp, starting with warp part().
    const int earlier_bits = (warp + kParts - 1 - part()) / kParts * kEntrantsPerWarp +
                             (warp % kParts == part() ? lane_id() % kEntrantsPerWarp : 0);
    const uint64_t earlier = earlier_bits < 64 ? (uint64_t(1) << earlier_bits) - 1 : ~uint64_t(0);
    uint64_t blockers = 0;
    CVOPS_NO_UNROLL for (int byte = is_entrant ? warp / kParts : -1; byte >= 0; --byte) {
      unsigned bits = 0;
#pragma unroll
      for (int bit = 0; bit < kEntrantsPerWarp; ++bit)
        bits |= distance_to(byte, bit) < distance_of(key) ? 1 << bit : 0;
      blockers = blockers << kEntrantsPerWarp | bits;
    }
    blockers &= earlier;

    // At first all entrants count as winners. Each step settles one more link in every chain of
    // blockers, and chains are short.
    uint64_t winning = ~uint64_t(0);
    unsigned own_winning = ~0u;
    for (int step = 0;; ++step) {
      unsigned blocked = ballot(blockers & winning);
      blocked |= blocked >> 16, blocked |= blocked >> 8;
      const bool has_changed = own_winning != uint8_t(~blocked);
      own_winning = uint8_t(~blocked);
      if (lane_id() == 0)
        reinterpret_cast<uint8_t*>(&winning_[step % 2][warp % kParts])[warp / kParts] = own_winning;
      if (!__syncthreads_or(has_changed)) break;
      winning = winning_[step % 2][part()];
    }
    const bool is_winner = own_winning >> lane_id() % kEntrantsPerWarp & 1;

    float lowered = distance_of(key);
    for (uint64_t left = blockers & winning; left; left &= left - 1) {
      const int bit = __ffsll(left) - 1;
      lowered = fminf(lowered, distance_to(bit / kEntrantsPerWarp, bit % kEntrantsPerWarp));
    }
    for (int step = kEntrantsPerWarp; step < kWarpSize; step *= 2)
      lowered = fminf(lowered, __shfl_xor_sync(kFullMask, lowered, step));
    const SampleKey warp_bound = warp_max(is_winner ? 0 : key_of(lowered, unsigned(key)));
    if (lane_id() == 0) bounds_[warp] = warp_bound;
    const int place = sum_of_parts(__popcll(earlier & winning));
    __syncthreads();

    const SampleKey bound = max(threshold, warp_max(bounds_[lane_id()]));
    const bool is_taken = is_winner && key > bound && place < wanted && part() == 0;
    if (is_taken) winners[place] = stored, samples[place] = bits_of(stored.w);
    return {__syncthreads_count(is_taken), bound};
  }

 private:
  __device__ static int part() { return lane_id() / kEntrantsPerWarp; }
  __device__ static int entrant() {
    return threadIdx.x / kWarpSize * kEntrantsPerWarp + lane_id() % kEntrantsPerWarp;
  }
  __device__ static int sum_of_parts(int value) {
    for (int step = kEntrantsPerWarp; step < kWarpSize; step *= 2)
      value += __shfl_xor_sync(kFullMask, value, step);
    return value;
  }

  SampleKey bounds_[kWarps];
  float4 points_[kWarps][kEntrantsPerWarp + 1];  // The padding avoids bank conflicts.
  uint64_t winning_[2][kParts];
};

}  // namespace cvops::cuda::fps_rounds
