// Upsampling, a leaky ReLU and downsampling, with filters of six taps for each unit of their
// factor.
//
// The backward pass is the same with the filters exchanged. It upsamples the input again on its own
// grid, to learn the slopes, so nothing of the large map is ever stored.
#pragma once

#include "common/core/kernel.h"

namespace cvops {

constexpr int kTapsPerPhase = 6;

template <typename A>
struct ResamplingFilter {
  const A* taps;
  int factor;
  bool is_2d, is_reversed;

  ResamplingFilter(const Tensor& filter, bool is_reversed)
      : taps(filter.data<A>()),
        factor(filter.sizes[0] / kTapsPerPhase),
        is_2d(filter.dims == 2),
        is_reversed(is_reversed) {}

  CVOPS_INLINE int length() const { return factor * kTapsPerPhase; }
  // To correlate with.
  CVOPS_INLINE A operator()(int i) const { return taps[is_reversed ? length() - 1 - i : i]; }
  CVOPS_INLINE A operator()(int y, int x) const {
    return taps[is_reversed ? length() * length() - 1 - (y * length() + x) : y * length() + x];
  }
};

template <typename A>
struct Upsampling {
  const void* maps;
  const A* bias;
  int height, width, top, left;  // the last two are its padding
  ResamplingFilter<A> filter;
  A gain;

  // For a place on the fine grid: its first tap that meets a pixel, and that pixel.
  struct Phase {
    int tap, pixel;
  };
  CVOPS_INLINE static Phase phase_at(int position, int padding, int factor) {
    const int tap = (padding - position) & (factor - 1);
    return {tap, (position + tap - padding) / factor};
  }
};

CVOPS_OPTIONS(FilteredReluOptions, {
  IntList<4> padding;  // left, right, top, bottom
  double gain, slope, clamp;
  bool flip;
});

template <typename A>
struct FilteredRelu {
  Upsampling<A> input, grad;
  ResamplingFilter<A> down;
  int64_t channels;
  int height, width;  // of the result
  A slope, clamp;

  // With `upstream`, the result is the input's gradient.
  static FilteredRelu create(const Tensor& maps, const Tensor& first, const Tensor& second,
                             const Tensor& bias, const Tensor& upstream, const Tensor& result,
                             const FilteredReluOptions& options) {
    const bool is_reversed = !options.flip;
    const ResamplingFilter<A> up(first, is_reversed), down(second, is_reversed);
    const int left = options.padding[0], top = options.padding[2];
    const A gain = options.gain * up.factor * up.factor;
    const Upsampling<A> input{
        maps.address, bias.data<A>(), int(maps.sizes[2]), int(maps.sizes[3]), top, left, up, gain};
    FilteredRelu p{input,
                   input,
                   down,
                   maps.sizes[1],
                   int(result.sizes[2]),
                   int(result.sizes[3]),
                   A(options.slope),
                   A(options.clamp)};
    if (!upstream) return p;
    const int total_margin = up.length() + down.length() - 2;
    p.input.top = p.input.left = up.length() - 1, p.down = {first, !is_reversed};
    p.grad = {upstream.address,       nullptr,
              int(upstream.sizes[2]), int(upstream.sizes[3]),
              total_margin - top,     total_margin - left,
              {second, !is_reversed}, gain};
    return p;
  }

  // These two take vectors too. NaN stays, and has a slope of 1.
  template <typename V>
  CVOPS_INLINE V activated(V u) const {
    const V v = u < 0 ? u * slope : u, limit = V{} + clamp;
    return v > clamp ? limit : v < -clamp ? -limit : v;
  }
  template <typename V>
  CVOPS_INLINE auto is_clamped(V u) const {
    return (u > clamp) | (u * slope < -clamp);
  }
};

}  // namespace cvops
