// What the kernels of the weight gradient share. weight_gradient.cu gives an overview.
#pragma once

#include "cuda/sparse/gemm/warp_tile.cuh"
#include "cuda/sparse/pair_lists.cuh"
#include "cuda/sparse/weights.cuh"

namespace cvops::cuda {

template <typename T>
struct WgradParams {
  const T *features, *grad;
  int in_channels, out_channels;  // the rows' lengths, padded to whole 16-byte packs
  PairLists lists;
  Working<T>* sums;  // (split, input channel of the band, output channel)
  int tiles_per_row, tiles;
  // A tile of output channels meets a band of the input channels, which without groups is all.
  Groups groups;
  int band;
  // These two are for wgrad_pipelined.
  int stages;
  Float32Product product;

  __device__ __forceinline__ int start_of_band(int first_out_channel) const {
    constexpr int kWidth = 16 / sizeof(T);
    return groups.first_pack(first_out_channel, kWidth) * kWidth;
  }
};

// 3xTF32 gives NaN for an infinite operand. If this partial sum is NaN, it is computed again by
// plain multiply-adds.
__device__ __forceinline__ void recompute_if_nan(const WgradParams<float>& p, int64_t split_index,
                                                 const PairLists::Split& split, int pairs_per_step,
                                                 int band_start, int in_channel, int out_channel) {
  float* result = p.sums + (split_index * p.band + in_channel) * p.out_channels + out_channel;
  if (in_channel >= min(p.band, p.in_channels - band_start) || out_channel >= p.out_channels ||
      !isnan(*result))
    return;
  float sum = 0;
  CVOPS_NO_UNROLL for (int64_t step_start = split.first; step_start < split.end && !isnan(sum);
                       step_start += split.stride) {
    CVOPS_NO_UNROLL for (int64_t k = step_start; k < min(step_start + pairs_per_step, split.end);
                         ++k) {
      const int2 pair = p.lists.at(k, split);
      sum = fmaf(p.features[int64_t(pair.x) * p.in_channels + band_start + in_channel],
                 p.grad[int64_t(pair.y) * p.out_channels + out_channel], sum);
    }
  }
  *result = sum;
}

}  // namespace cvops::cuda
