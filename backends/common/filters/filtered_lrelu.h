// StyleGAN3's filtered_lrelu as one fused kernel: add a bias, upsample, apply a leaky ReLU with a
// clamp, and downsample. A filter for a factor f has 6 f taps, so each of its f polyphase
// components has six.
//
// The backward pass has the same structure with the two filters exchanged. It needs the
// activation's derivative, and gets it by upsampling the input again. So the large upsampled map is
// never stored.
#pragma once

#include "common/core/kernel.h"

namespace cvops {

constexpr int kTapsPerPhase = 6;

// A 1-D filter that is applied along both axes, or a square 2-D filter.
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
  // Returns tap i, in the order for a cross-correlation.
  CVOPS_INLINE A operator()(int i) const { return taps[is_reversed ? length() - 1 - i : i]; }
  CVOPS_INLINE A operator()(int y, int x) const {
    return taps[is_reversed ? length() * length() - 1 - (y * length() + x) : y * length() + x];
  }
};

// One upsampling step: its source maps, their bias, the padding, the filter and the gain.
template <typename A>
struct Upsampling {
  const void* maps;
  const A* bias;
  int height, width, top, left;  // `top` and `left` are the padding
  ResamplingFilter<A> filter;
  A gain;

  // For a position on the upsampled grid: the first tap that falls on a source pixel, and that
  // pixel.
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

// The arguments of either pass. `input` upsamples the input. `grad` upsamples the output's
// gradient, and only the backward pass uses it.
template <typename A>
struct FilteredRelu {
  Upsampling<A> input, grad;
  ResamplingFilter<A> down;
  int64_t channels;
  int height, width;  // the size of the result
  A slope, clamp;

  // Describes the forward pass, or the backward pass if `upstream`, the output's gradient, is
  // given. The result is then the input's gradient.
  static FilteredRelu create(const Tensor& maps, const Tensor& first, const Tensor& second,
                             const Tensor& bias, const Tensor& upstream, const Tensor& result,
                             const FilteredReluOptions& options) {
    const bool is_reversed = !options.flip;
    const ResamplingFilter<A> up(first, is_reversed), down(second, is_reversed);
    const int left = options.padding[0], top = options.padding[2];
    // The gain is positive, so it commutes with the leaky ReLU and is applied while upsampling.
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
    // The backward pass shifts the upsampled grid, so that it starts with the first value that the
    // input's first pixel contributes to. Both paddings are relative to that grid.
    const int total_margin = up.length() + down.length() - 2;
    p.input.top = p.input.left = up.length() - 1, p.down = {first, !is_reversed};
    p.grad = {upstream.address,       nullptr,
              int(upstream.sizes[2]), int(upstream.sizes[3]),
              total_margin - top,     total_margin - left,
              {second, !is_reversed}, gain};
    return p;
  }

  // `activated` and `is_clamped` also take SIMD vectors. NaN passes through, with a derivative of
  // 1.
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
