// A stable LSD radix sort of (key, value) pairs in one cooperative launch. It takes as many pairs
// as one block per SM can hold in registers. At such sizes CUB's ten launches take twice as long.
#pragma once

#include "cuda/core/cooperative.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::cooperative_sort {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize, kMaxItems = 4;
constexpr int kWidestDigit = 9, kBins = 1 << kWidestDigit;

struct Problem {
  unsigned* keys[2];
  int* values[2];
  uint16_t* histograms;  // (block, bin)
  int count, items, passes, digit_bits, bits;
  // If this flag in device memory is given and is 0, nothing is sorted.
  const int* is_needed = nullptr;
  int* sorted_values = nullptr;  // If this is given, the last pass writes the values here.
};

__device__ __forceinline__ int warp_inclusive_scan(int value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = __shfl_up_sync(kFullMask, value, step);
    if (lane_id() >= step) value += earlier;
  }
  return value;
}

// Each thread holds `p.items` pairs, and each pass sorts by one digit from one buffer to the other.
// A pair's destination is the number of pairs in lower bins, plus the number in its own bin that
// are in earlier blocks, in earlier warps of its block, and earlier in its warp.
//
// Ballots find the lanes with the same digit, which gives the rank within a warp. Each block then
// writes its histogram to global memory, and after a grid-wide barrier reads those of all blocks.
__global__ __launch_bounds__(kThreads) void sort(const __grid_constant__ Problem p) {
  constexpr int kBinsPerLoad = 8, kLoadsPerRow = kBins / kBinsPerLoad;
  __shared__ uint16_t warp_counts[kWarps][kBins];
  __shared__ int totals[kBins], starts[kBins], warp_totals[kWarps];
  if (p.is_needed && !*p.is_needed) return;
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), bin = threadIdx.x;
  const int first = (blockIdx.x * kWarps + warp) * p.items * kWarpSize + lane;
  for (int pass = 0; pass < p.passes; ++pass) {
    const int shift = pass * p.digit_bits, width = min(p.digit_bits, p.bits - shift);
    const auto digit_of = [&](unsigned key) { return key >> shift & ((1 << width) - 1); };
    const auto exists = [&](int i) { return i < p.items && first + i * kWarpSize < p.count; };
    if (pass) grid_sync();
    unsigned keys[kMaxItems];
    int values[kMaxItems], ranks[kMaxItems];
    for (int i = 0; i < kMaxItems; ++i) {
      keys[i] = exists(i) ? __ldcg(p.keys[pass % 2] + first + i * kWarpSize) : 0;
      values[i] = exists(i) ? __ldcg(p.values[pass % 2] + first + i * kWarpSize) : 0;
    }
    for (int i = lane; i < kBins / 2; i += kWarpSize)
      reinterpret_cast<unsigned*>(warp_counts[warp])[i] = 0;
    if (bin < kBins) totals[bin] = starts[bin] = 0;
#pragma unroll
    for (int i = 0; i < kMaxItems; ++i) {
      if (i >= p.items) break;
      const unsigned digit = digit_of(keys[i]);
      unsigned peers = ballot(exists(i));
      for (int bit = 0; bit < kWidestDigit; ++bit)
        peers &= ballot(digit >> bit & 1) ^ ((digit >> bit & 1) - 1);
      __syncwarp();
      ranks[i] = warp_counts[warp][digit] + __popc(peers & lanemask_lt());
      __syncwarp();
      if (peers >> lane == 1) warp_counts[warp][digit] = ranks[i] + 1;
    }
    __syncthreads();
    if (bin < kBins) {
      int before = 0;
      for (int w = 0; w < kWarps; ++w) {
        const int bin_count = warp_counts[w][bin];
        warp_counts[w][bin] = before, before += bin_count;
      }
      p.histograms[blockIdx.x * kBins + bin] = before;
    }
    grid_sync();

    int all[kBinsPerLoad] = {}, earlier[kBinsPerLoad] = {};
#pragma unroll 4
    for (int block = threadIdx.x / kLoadsPerRow; block < gridDim.x;
         block += kThreads / kLoadsPerRow) {
      const uint4 pack =
          __ldcg(reinterpret_cast<uint4*>(p.histograms + block * kBins) + bin % kLoadsPerRow);
      for (int i = 0; i < kBinsPerLoad; ++i) {
        const int bin_count = reinterpret_cast<const uint16_t*>(&pack)[i];
        all[i] += bin_count, earlier[i] += block < blockIdx.x ? bin_count : 0;
      }
    }
    // `totals` and `starts` are stored transposed (see `swizzled`) to avoid bank conflicts.
    for (int i = 0; i < kBinsPerLoad; ++i) {
      atomicAdd(totals + i * kLoadsPerRow + bin % kLoadsPerRow, all[i]);
      atomicAdd(starts + i * kLoadsPerRow + bin % kLoadsPerRow, earlier[i]);
    }
    __syncthreads();
    const auto swizzled = [](int bin) {
      return bin % kBinsPerLoad * kLoadsPerRow + bin / kBinsPerLoad;
    };
    const int total = bin < kBins ? totals[swizzled(bin)] : 0,
              inclusive_sum = warp_inclusive_scan(total);
    if (lane == kWarpSize - 1) warp_totals[warp] = inclusive_sum;
    __syncthreads();
    const int lower = warp_reduce_sum(lane < warp ? warp_totals[lane] : 0) + inclusive_sum - total;
    if (bin < kBins) starts[swizzled(bin)] += lower;
    __syncthreads();
    int* target =
        pass + 1 == p.passes && p.sorted_values ? p.sorted_values : p.values[1 - pass % 2];
    for (int i = 0; i < kMaxItems; ++i) {
      if (!exists(i)) continue;
      const unsigned digit = digit_of(keys[i]);
      const int destination = starts[swizzled(digit)] + warp_counts[warp][digit] + ranks[i];
      p.keys[1 - pass % 2][destination] = keys[i], target[destination] = values[i];
    }
  }
}

}  // namespace cvops::cuda::cooperative_sort
