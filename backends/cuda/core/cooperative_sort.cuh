// A radix sort in one launch, of as many pairs as the multiprocessors hold at once. At such sizes
// CUB's ten launches take twice as long.
#pragma once

#include <cooperative_groups.h>

#include "cuda/core/warp.cuh"

namespace cvops::cuda::cooperative_sort {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize, kMaxItems = 2;
constexpr int kWidestDigit = 9, kBins = 1 << kWidestDigit;

struct Problem {
  unsigned* keys[2];
  int* values[2];
  uint16_t* histograms;  // (block, bin)
  int count, items, passes, digit_bits, bits;
  const int* is_needed = nullptr;  // if it is given and 0, nothing is sorted
};

__device__ __forceinline__ int warp_inclusive_scan(int value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = __shfl_up_sync(kFullMask, value, step);
    if (lane_id() >= step) value += earlier;
  }
  return value;
}

// An item's place is the sum of: all items in lower bins; and those of its bin in earlier blocks,
// in earlier warps, and earlier in its warp.
__global__ __launch_bounds__(kThreads) void sort(const __grid_constant__ Problem p) {
  constexpr int kBinsALoad = 8, kLoadsARow = kBins / kBinsALoad;
  __shared__ uint16_t in_warp[kWarps][kBins];
  __shared__ int totals[kBins], starts[kBins], of_warps[kWarps];
  if (p.is_needed && !*p.is_needed) return;
  const auto grid = cooperative_groups::this_grid();
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), bin = threadIdx.x;
  const int first = (blockIdx.x * kWarps + warp) * p.items * kWarpSize + lane;
  for (int pass = 0; pass < p.passes; ++pass) {
    const int shift = pass * p.digit_bits, width = min(p.digit_bits, p.bits - shift);
    const auto digit_of = [&](unsigned key) { return key >> shift & ((1 << width) - 1); };
    const auto exists = [&](int i) { return i < p.items && first + i * kWarpSize < p.count; };
    if (pass) grid.sync();
    unsigned keys[kMaxItems];
    int values[kMaxItems], ranks[kMaxItems];
    for (int i = 0; i < kMaxItems; ++i) {
      keys[i] = exists(i) ? __ldcg(p.keys[pass % 2] + first + i * kWarpSize) : 0;
      values[i] = exists(i) ? __ldcg(p.values[pass % 2] + first + i * kWarpSize) : 0;
    }
    for (int i = lane; i < kBins / 2; i += kWarpSize)
      reinterpret_cast<unsigned*>(in_warp[warp])[i] = 0;
    if (bin < kBins) totals[bin] = starts[bin] = 0;
#pragma unroll
    for (int i = 0; i < kMaxItems; ++i) {
      if (i >= p.items) break;
      const unsigned digit = digit_of(keys[i]);
      unsigned peers = ballot(exists(i));
      for (int bit = 0; bit < kWidestDigit; ++bit)
        peers &= ballot(digit >> bit & 1) ^ ((digit >> bit & 1) - 1);
      __syncwarp();
      ranks[i] = in_warp[warp][digit] + __popc(peers & lanemask_lt());
      __syncwarp();
      if (peers >> lane == 1) in_warp[warp][digit] = ranks[i] + 1;
    }
    __syncthreads();
    if (bin < kBins) {
      int before = 0;
      for (int w = 0; w < kWarps; ++w) {
        const int own = in_warp[w][bin];
        in_warp[w][bin] = before, before += own;
      }
      p.histograms[blockIdx.x * kBins + bin] = before;
    }
    grid.sync();

    int all[kBinsALoad] = {}, earlier[kBinsALoad] = {};
#pragma unroll 4
    for (int block = threadIdx.x / kLoadsARow; block < gridDim.x; block += kThreads / kLoadsARow) {
      const uint4 pack =
          __ldcg(reinterpret_cast<uint4*>(p.histograms + block * kBins) + bin % kLoadsARow);
      for (int i = 0; i < kBinsALoad; ++i) {
        const int own = reinterpret_cast<const uint16_t*>(&pack)[i];
        all[i] += own, earlier[i] += block < blockIdx.x ? own : 0;
      }
    }
    // Held by load and then by place in it, so that the lanes meet different banks.
    for (int i = 0; i < kBinsALoad; ++i) {
      atomicAdd(totals + i * kLoadsARow + bin % kLoadsARow, all[i]);
      atomicAdd(starts + i * kLoadsARow + bin % kLoadsARow, earlier[i]);
    }
    __syncthreads();
    const auto held_at = [](int bin) { return bin % kBinsALoad * kLoadsARow + bin / kBinsALoad; };
    const int total = bin < kBins ? totals[held_at(bin)] : 0, through = warp_inclusive_scan(total);
    if (lane == kWarpSize - 1) of_warps[warp] = through;
    __syncthreads();
    const int lower = warp_reduce_sum(lane < warp ? of_warps[lane] : 0) + through - total;
    if (bin < kBins) starts[held_at(bin)] += lower;
    __syncthreads();
    for (int i = 0; i < kMaxItems; ++i) {
      if (!exists(i)) continue;
      const unsigned digit = digit_of(keys[i]);
      const int place = starts[held_at(digit)] + in_warp[warp][digit] + ranks[i];
      p.keys[1 - pass % 2][place] = keys[i], p.values[1 - pass % 2][place] = values[i];
    }
  }
}

}  // namespace cvops::cuda::cooperative_sort
