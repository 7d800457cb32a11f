// BorderAlign, for the CPU and CUDA: the maximum over evenly spaced bilinear samples along each of
// a box's four borders. Each border reads its own group of C channels.
//
// A work item takes one border of one box, and kSpan consecutive channels, which are contiguous
// since the map is channels-last. The backward pass finds the argmax again instead of saving it.
#pragma once

#include "common/core/portable.h"
#include "common/roi/axis.h"

namespace CVOPS_BACKEND {
namespace {

template <typename A>
struct Borders {
  const A* boxes;
  int64_t count, channels;
  int height, width, steps;

  // Calls body(offset of the pixel's first channel in the maps, weight) for the four bilinear
  // corners of a sample. It does nothing for a sample off the map.
  template <typename Body>
  CVOPS_INLINE void sample(int64_t image, int64_t box, int border, int step,
                           const Body& body) const {
    const A *corners = boxes + 4 * (image * count + box), *from = corners + border / 2 * 2;
    const A moved = rounded_product(
        A(step), (corners[2 - border / 2 * 2 + border % 2] - from[border % 2]) / steps);
    const A x = border % 2 ? from[0] : from[0] + moved, y = border % 2 ? from[1] + moved : from[1];
    if (!(y >= -1 && y <= height && x >= -1 && x <= width) || height == 0 || width == 0) return;
    const auto rows = roi::bilinear_pair(y, height), columns = roi::bilinear_pair(x, width);
    for (int i = 0; i < 4; ++i) {
      const int64_t pixel = (image * height + (i / 2 ? rows.high : rows.low)) * width +
                            (i % 2 ? columns.high : columns.low);
      body((4 * pixel + border) * channels, (i / 2 ? rows.high_weight : rows.low_weight) *
                                                (i % 2 ? columns.high_weight : columns.low_weight));
    }
  }
};

// Writes each border's maximum and its argmax. Either output may be null. The first sample wins a
// tie, and NaN counts as larger than any number.
template <typename A>
void find_border_maxima(const Context& context, Borders<A> b, int64_t images, const A* maps,
                        A* maxima, int* argmaxes) {
  for_each(context, images * b.count * 4, ceil_div(b.channels, kSpan),
           [=] CVOPS_DEVICE(int64_t index, int64_t span) {
    const int64_t remaining = b.channels - span * kSpan, image = index / 4 / b.count,
                  box = index / 4 % b.count;
    A best[kSpan];
    int steps[kSpan];
    for (int c = 0; c < kSpan; ++c) best[c] = -INFINITY, steps[c] = 0;
    for (int step = 0; step <= b.steps; ++step) {
      A values[kSpan] = {};
      b.sample(image, box, index % 4, step, [&](int64_t first, A weight) {
        for_span(remaining, [&](int c) {
          values[c] += rounded_product(maps[first + span * kSpan + c], weight);
        });
      });
      for (int c = 0; c < kSpan; ++c) {
        const bool wins = (best[c] == best[c]) & !(values[c] <= best[c]);
        best[c] = wins ? values[c] : best[c], steps[c] = wins ? step : steps[c];
      }
    }
    const int64_t element = index * b.channels + span * kSpan;
    if (maxima) for_span(remaining, [&](int c) { maxima[element + c] = best[c]; });
    if (argmaxes) for_span(remaining, [&](int c) { argmaxes[element + c] = steps[c]; });
  });
}

// Adds each gradient to the bilinear corners of its argmax sample. A work item takes one border and
// some channels of `boxes_per_task` boxes. If those are all of an image's boxes, no other item
// writes the same elements, so the order of summation is fixed.
template <typename A>
void scatter_to_argmax(const Context& context, Borders<A> b, int64_t images, int64_t boxes_per_task,
                       const int* argmaxes, const A* grad, A* sums) {
#ifdef __CUDACC__
  constexpr int kChannels = 1;
#else
  constexpr int kChannels = kSpan;
#endif
  const int64_t tasks_per_border = ceil_div(b.count, boxes_per_task);
  for_each(context, images * tasks_per_border * 4, ceil_div(b.channels, kChannels),
           [=] CVOPS_DEVICE(int64_t task, int64_t span) {
    const int64_t image = task / 4 / tasks_per_border,
                  first = task / 4 % tasks_per_border * boxes_per_task;
    for (int64_t box = first; box < first + boxes_per_task && box < b.count; ++box) {
      for (int64_t c = span * kChannels; c < (span + 1) * kChannels && c < b.channels; ++c) {
        const int64_t element = ((image * b.count + box) * 4 + task % 4) * b.channels + c;
        b.sample(image, box, task % 4, argmaxes[element], [&](int64_t index, A weight) {
#ifdef __CUDACC__
          atomicAdd(sums + index + c, grad[element] * weight);
#else
          sums[index + c] += grad[element] * weight;
#endif
        });
      }
    }
  });
}

// All tensors are contiguous. `maps` is (N, H, W, 4 * C), `boxes` is (N, K, 4), and `result` is (N,
// K, 4, C). Without `sums`, this is the forward pass. With it, `result` holds the output's
// gradient, and the maps' gradient is added to `sums`, which has their shape and must be zeroed.
// `in_order` asks for a fixed order of summation.
CVOPS_KERNEL(border_align, const Context& context, Arg<kFloat32Or64, 4> maps, Arg<kSame, 3> boxes,
             Arg<kSame, 4> result, OptionalArg<kSame, 4> sums, int64_t steps, bool in_order) {
  if (result.numel() == 0) return;
  Tensor argmaxes = sums ? Tensor::dense(Dtype::int32, {result.numel()}) : Tensor{};
  context.allocate({&argmaxes});
  dispatch_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    const Borders<A> b{boxes.data<A>(),    boxes.sizes[1],     maps.sizes[3] / 4,
                       int(maps.sizes[1]), int(maps.sizes[2]), int(steps)};
    find_border_maxima<A>(context, b, maps.sizes[0], maps.data<A>(),
                          sums ? nullptr : result.data<A>(), argmaxes.data<int>());
    if (!sums) return;
    scatter_to_argmax<A>(context, b, maps.sizes[0], in_order ? b.count : 1, argmaxes.data<int>(),
                         result.data<A>(), sums.data<A>());
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
