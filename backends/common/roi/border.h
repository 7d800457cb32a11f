// The largest sample along each border of a box, for both native backends. Maps are (N, H, W, 4,
// C), and results (N, K, 4, C).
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

  // Calls body(place among the maps, weight) for the pixels of a sample, unless it is outside.
  template <typename Body>
  CVOPS_INLINE void sample(int64_t image, int64_t box, int border, int step,
                           const Body& body) const {
    const A *corners = boxes + 4 * (image * count + box), *from = corners + border / 2 * 2;
    const A moved = rounded_product(
        A(step), (corners[2 - border / 2 * 2 + border % 2] - from[border % 2]) / steps);
    const A x = border % 2 ? from[0] : from[0] + moved, y = border % 2 ? from[1] + moved : from[1];
    if (!(y >= -1 && y <= height && x >= -1 && x <= width) || height == 0 || width == 0) return;
    const auto rows = roi::neighbours(y, height), columns = roi::neighbours(x, width);
    for (int i = 0; i < 4; ++i) {
      const int64_t pixel = (image * height + (i / 2 ? rows.high : rows.low)) * width +
                            (i % 2 ? columns.high : columns.low);
      body((4 * pixel + border) * channels, (i / 2 ? rows.high_weight : rows.low_weight) *
                                                (i % 2 ? columns.high_weight : columns.low_weight));
    }
  }
};

// Either of the two results may be absent. The first sample wins ties, and NaN beats a number.
template <typename A>
void find_largest(const Context& context, Borders<A> b, int64_t images, const A* maps, A* largest,
                  int* winners) {
  for_each(context, images * b.count * 4, ceil_div(b.channels, kSpan),
           [=] CVOPS_DEVICE(int64_t place, int64_t span) {
    const int64_t left = b.channels - span * kSpan, image = place / 4 / b.count,
                  box = place / 4 % b.count;
    A best[kSpan];
    int steps[kSpan];
    for (int c = 0; c < kSpan; ++c) best[c] = -INFINITY, steps[c] = 0;
    for (int step = 0; step <= b.steps; ++step) {
      A values[kSpan] = {};
      b.sample(image, box, place % 4, step, [&](int64_t first, A weight) {
        for_span(left, [&](int c) {
          values[c] += rounded_product(maps[first + span * kSpan + c], weight);
        });
      });
      for (int c = 0; c < kSpan; ++c) {
        const bool wins = (best[c] == best[c]) & !(values[c] <= best[c]);
        best[c] = wins ? values[c] : best[c], steps[c] = wins ? step : steps[c];
      }
    }
    const int64_t own = place * b.channels + span * kSpan;
    if (largest) for_span(left, [&](int c) { largest[own + c] = best[c]; });
    if (winners) for_span(left, [&](int c) { winners[own + c] = steps[c]; });
  });
}

// A call takes a run of boxes. If that is all of them, it owns its channels, and the order is
// fixed.
template <typename A>
void route_to_winners(const Context& context, Borders<A> b, int64_t images, int64_t run,
                      const int* winners, const A* grad, A* sums) {
#ifdef __CUDACC__
  constexpr int kChannels = 1;
#else
  constexpr int kChannels = kSpan;
#endif
  const int64_t runs = ceil_div(b.count, run);
  for_each(context, images * runs * 4, ceil_div(b.channels, kChannels),
           [=] CVOPS_DEVICE(int64_t task, int64_t span) {
    const int64_t image = task / 4 / runs, first = task / 4 % runs * run;
    for (int64_t box = first; box < first + run && box < b.count; ++box) {
      for (int64_t c = span * kChannels; c < (span + 1) * kChannels && c < b.channels; ++c) {
        const int64_t own = ((image * b.count + box) * 4 + task % 4) * b.channels + c;
        b.sample(image, box, task % 4, winners[own], [&](int64_t place, A weight) {
#ifdef __CUDACC__
          atomicAdd(sums + place + c, grad[own] * weight);
#else
          sums[place + c] += grad[own] * weight;
#endif
        });
      }
    }
  });
}

// With `sums`, which are zeros, `result` is its gradient.
CVOPS_KERNEL(border_align, const Context& context, Arg<kWideFloat, 4> maps, Arg<kSame, 3> boxes,
             Arg<kSame, 4> result, OptionalArg<kSame, 4> sums, int64_t steps, bool in_order) {
  if (result.numel() == 0) return;
  Tensor winners = sums ? Tensor::dense(Dtype::int32, {result.numel()}) : Tensor{};
  context.allocate({&winners});
  with_working_type(maps.dtype, [&](auto number) {
    using A = decltype(number);
    const Borders<A> b{boxes.data<A>(),    boxes.sizes[1],     maps.sizes[3] / 4,
                       int(maps.sizes[1]), int(maps.sizes[2]), int(steps)};
    find_largest<A>(context, b, maps.sizes[0], maps.data<A>(), sums ? nullptr : result.data<A>(),
                    winners.data<int>());
    if (!sums) return;
    route_to_winners<A>(context, b, maps.sizes[0], in_order ? b.count : 1, winners.data<int>(),
                        result.data<A>(), sums.data<A>());
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
