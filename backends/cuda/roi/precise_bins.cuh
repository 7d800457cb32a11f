// How a GPU shares out the bins of common/roi/precise.h.
#pragma once

#include "cuda/core/portable.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {
namespace precise {

constexpr int kSpansABlock = 4, kParts = 64, kThreads = kSpansABlock * kParts;

// One thread would be at such a box's bins long after the rest had ended.
template <typename Box>
__device__ __forceinline__ bool has_large_bins(const Box& box) {
  constexpr float kMaxPixels = 160;
  const auto pixels = [](const auto& axis) { return fminf(axis.step + 2, axis.size); };
  return box.is_usable && pixels(box.y) * pixels(box.x) > kMaxPixels;
}

// A block takes a few spans of one box, and cuts each bin into parts.
template <typename A, typename Boxes, typename Add, typename Finish>
__global__ __launch_bounds__(kThreads) void sum_large_bins(Boxes boxes, Add add, Finish finish) {
  __shared__ A of_warps[kThreads / kWarpSize][kSpansABlock][kSpan];
  const auto box = boxes[blockIdx.x];
  if (!has_large_bins(box)) return;
  const int bins = boxes.rows * boxes.columns, own = threadIdx.x % kSpansABlock;
  const int64_t span = int64_t(slice_of_block()) * kSpansABlock + own;
  const bool exists = span * kSpan < boxes.channels;
  for (int bin = 0; bin < bins; ++bin) {
    const int64_t place = int64_t(blockIdx.x) * bins + bin;
    A sums[kSpan] = {};
    if (exists) add(box, place, bin, span, threadIdx.x / kSpansABlock, kParts, sums);
    __syncthreads();
    for (int c = 0; c < kSpan; ++c) {
      for (int distance = kSpansABlock; distance < kWarpSize; distance *= 2)
        sums[c] += __shfl_xor_sync(kFullMask, sums[c], distance);
      if (threadIdx.x % kWarpSize < kSpansABlock)
        of_warps[threadIdx.x / kWarpSize][own][c] = sums[c];
    }
    __syncthreads();
    if (threadIdx.x >= kSpansABlock || !exists) continue;
    for (int warp = 1; warp < kThreads / kWarpSize; ++warp) {
      for (int c = 0; c < kSpan; ++c) sums[c] += of_warps[warp][own][c];
    }
    finish(box, place, span, sums);
  }
}

}  // namespace precise

// For each bin and span, add(box, place, bin, span, first, step, sums) adds every `step`th pixel,
// and finish(box, place, span, sums) gets the whole. A place counts the bins of all boxes.
template <typename Boxes, typename Add, typename Finish>
void sum_over_bins(const Context& context, Boxes boxes, Add add, Finish finish) {
  using A = decltype(boxes.scale);
  const int64_t bins = boxes.rows * boxes.columns, spans = ceil_div(boxes.channels, kSpan);
  for_each(context, boxes.count * bins, spans, [=] __device__(int64_t place, int64_t span) {
    const auto box = boxes[place / bins];
    if (precise::has_large_bins(box)) return;
    A sums[kSpan] = {};
    add(box, place, place % bins, span, 0, 1, sums);
    finish(box, place, span, sums);
  });
  launch(context, precise::sum_large_bins<A, Boxes, Add, Finish>,
         {boxes.count, precise::kThreads, 0, int(ceil_div(spans, precise::kSpansABlock))}, boxes,
         add, finish);
}

// The maps' gradient, in any order.
template <typename Boxes>
void scatter_from_bins(const Context& context, Boxes boxes, const float* grad, float* maps) {
  using Box = typename Boxes::Box;
  const auto add = [=] __device__(const Box& box, int64_t place, int bin, int64_t span, int first,
                                  int step, float*) {
    const int64_t left = boxes.channels - span * kSpan;
    float upstream[kSpan] = {};
    for_span(left, [&](int c) { upstream[c] = grad[place * boxes.channels + span * kSpan + c]; });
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
