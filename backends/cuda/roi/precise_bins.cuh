// The GPU's loop over the bins of common/roi/precise.h. A thread sums one bin for one span of
// channels. Boxes with large bins are left to a second kernel, in which a block shares each bin.
#pragma once

#include "cuda/core/portable.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace precise {

constexpr int kSpansPerBlock = 4, kSplits = 64, kThreads = kSpansPerBlock * kSplits;

// A single thread would still be working on such a bin long after all other threads had finished.
template <typename Box>
__device__ __forceinline__ bool has_large_bins(const Box& box) {
  constexpr float kMaxPixels = 160;
  const auto pixels = [](const auto& axis) { return fminf(axis.step + 2, axis.size); };
  return box.is_usable && pixels(box.y) * pixels(box.x) > kMaxPixels;
}

// A block takes one box and kSpansPerBlock spans, and exits at once unless the box has large bins.
// Each bin's pixels are interleaved among kSplits threads per span, whose sums are reduced by warp
// shuffles and then through shared memory.
template <typename A, typename Boxes, typename Add, typename Finish>
__global__ __launch_bounds__(kThreads) void sum_large_bins(Boxes boxes, Add add, Finish finish) {
  __shared__ A warp_sums[kThreads / kWarpSize][kSpansPerBlock][kSpan];
  const auto box = boxes[blockIdx.x];
  if (!has_large_bins(box)) return;
  const int bins = boxes.rows * boxes.columns, span_in_block = threadIdx.x % kSpansPerBlock;
  const int64_t span = int64_t(slice_of_block()) * kSpansPerBlock + span_in_block;
  const bool exists = span * kSpan < boxes.channels;
  for (int bin = 0; bin < bins; ++bin) {
    const int64_t bin_index = int64_t(blockIdx.x) * bins + bin;
    A sums[kSpan] = {};
    if (exists) add(box, bin_index, bin, span, threadIdx.x / kSpansPerBlock, kSplits, sums);
    __syncthreads();
    for (int c = 0; c < kSpan; ++c) {
      for (int distance = kSpansPerBlock; distance < kWarpSize; distance *= 2)
        sums[c] += __shfl_xor_sync(kFullMask, sums[c], distance);
      if (threadIdx.x % kWarpSize < kSpansPerBlock)
        warp_sums[threadIdx.x / kWarpSize][span_in_block][c] = sums[c];
    }
    __syncthreads();
    if (threadIdx.x >= kSpansPerBlock || !exists) continue;
    for (int warp = 1; warp < kThreads / kWarpSize; ++warp) {
      for (int c = 0; c < kSpan; ++c) sums[c] += warp_sums[warp][span_in_block][c];
    }
    finish(box, bin_index, span, sums);
  }
}

}  // namespace precise

// For each bin and span of channels, add(box, bin_index, bin, span, first, step, sums) accumulates
// every `step`th pixel, and finish(box, bin_index, span, sums) receives the total. `bin` counts
// within the box, and `bin_index` across all boxes.
template <typename Boxes, typename Add, typename Finish>
void sum_over_bins(const Context& context, Boxes boxes, Add add, Finish finish) {
  using A = decltype(boxes.scale);
  const int64_t bins = boxes.rows * boxes.columns, spans = ceil_div(boxes.channels, kSpan);
  for_each(context, boxes.count * bins, spans, [=] __device__(int64_t bin_index, int64_t span) {
    const auto box = boxes[bin_index / bins];
    if (precise::has_large_bins(box)) return;
    A sums[kSpan] = {};
    add(box, bin_index, bin_index % bins, span, 0, 1, sums);
    finish(box, bin_index, span, sums);
  });
  launch(context, precise::sum_large_bins<A, Boxes, Add, Finish>,
         {boxes.count, precise::kThreads, 0, int(ceil_div(spans, precise::kSpansPerBlock))}, boxes,
         add, finish);
}

// Computes the maps' gradient with atomic adds, so the order of summation is not fixed.
template <typename Boxes>
void scatter_from_bins(const Context& context, Boxes boxes, const float* grad, float* maps) {
  using Box = typename Boxes::Box;
  const auto add = [=] __device__(const Box& box, int64_t bin_index, int bin, int64_t span,
                                  int first, int step, float*) {
    const int64_t left = boxes.channels - span * kSpan;
    float upstream[kSpan] = {};
    for_span(left,
             [&](int c) { upstream[c] = grad[bin_index * boxes.channels + span * kSpan + c]; });
    boxes.for_each_pixel(box, bin / boxes.columns, bin % boxes.columns, first, step,
                         [&](int, int, int64_t pixel, float down, float across) {
      float terms[kSpan], *target = maps + pixel + span * kSpan;
      for (int c = 0; c < kSpan; ++c) terms[c] = upstream[c] * (down * across);
      if (boxes.channels % kSpan == 0) return atomic_add(target, terms);
      for_span(left, [&](int c) { atomicAdd(target + c, terms[c]); });
    });
  };
  sum_over_bins(context, boxes, add, [] __device__(const Box&, int64_t, int64_t, const float*) {});
}

}  // namespace cvops::cuda
