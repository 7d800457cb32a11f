// The input of a deformable convolution, cut into slices of channels. Each slice is channels-last,
// so that a sample's corner is a few contiguous SIMD vectors.
#pragma once

#include <vector>

#include "common/convolution/geometry.h"
#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu::conv {

using namespace cvops::conv;

// Calls body(A{}, shape), where A is the working type.
template <typename Body>
void with_problem(const Tensor& input, const Tensor& offset, const Tensor& weight,
                  const ShapeOptions& options, const Body& body) {
  with_shape(input, offset, weight, options, [&](const auto& shape) {
    dispatch_working_type(input.dtype, [&](auto working) { body(working, shape); });
  });
}

// A range of channels that lie in one convolution group and in one deformable group.
struct ChannelSlice {
  int first, width, group, deform_group;
  int end() const { return first + width; }
};

template <int Rank>
std::vector<ChannelSlice> slices_of(const Shape<Rank>& shape, int max_width) {
  const int group_width = shape.channels / shape.groups;
  const int deform_group_width = shape.channels / shape.deform_groups;
  std::vector<ChannelSlice> slices;
  for (int first = 0; first < shape.channels; first = slices.back().end()) {
    const int remaining = std::min(group_width - first % group_width,
                                   deform_group_width - first % deform_group_width);
    slices.push_back(
        {first, std::min(max_width, remaining), first / group_width, first / deform_group_width});
  }
  return slices;
}

inline int max_width_of(const std::vector<ChannelSlice>& slices) {
  int max_width = 0;
  for (const ChannelSlice& slice : slices) max_width = std::max(max_width, slice.width);
  return max_width;
}

// One slice of one image, as (pixels, the slice's channels).
template <typename A>
using SlicePixels = Strided<A>;

// One task copies this many pixels, so that it writes whole pages.
constexpr int kPixelsAtOnce = 512;

// Holds up to `capacity` images, by slice and in the working dtype. A channels-last input of that
// dtype is read in place, and any other is copied. The input must be contiguous or channels-last.
template <typename A>
class Images {
 public:
  template <int Rank>
  Images(const Tensor& input, const Shape<Rank>& shape, const std::vector<ChannelSlice>& slices,
         int64_t capacity)
      : input_(input),
        slices_(slices),
        channels_(shape.channels),
        pixels_(shape.pixels),
        is_channels_last_(input.strides[1] == 1),
        in_place_(is_channels_last_ &&
                  (input.dtype == Dtype::float32 || input.dtype == Dtype::float64)),
        copy_(in_place_ ? 0 : capacity * channels_ * pixels_) {}

  void load(const Context& context, int64_t first, int64_t count) {
    first_ = first;
    if (in_place_) return;
    const int64_t pixel_blocks = ceil_div(pixels_, kPixelsAtOnce), slices = slices_.size();
    parallel_region(context, count * slices, pixel_blocks, count * channels_ * pixels_,
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t row, int64_t first_block, int64_t last_block) {
        const int begin = first_block * kPixelsAtOnce;
        const int end = std::min(last_block * kPixelsAtOnce, pixels_);
        copy(first + row / slices, slices_[row % slices], begin, end);
      });
    });
  }

  SlicePixels<A> of(int64_t image, const ChannelSlice& slice) const {
    if (in_place_) return {input_.data<A>() + image * channels_ * pixels_ + slice.first, channels_};
    return {copy_.data() + ((image - first_) * channels_ + slice.first) * pixels_, slice.width};
  }

 private:
  void copy(int64_t image, const ChannelSlice& slice, int begin, int end) const {
    const SlicePixels<A> target = of(image, slice);
    dispatch_stored_type<A>(input_.dtype, [&](auto stored) {
      const auto* source = input_.data<decltype(stored)>() + image * channels_ * pixels_;
      if (is_channels_last_) {
        for (int pixel = begin; pixel < end; ++pixel) {
          convert(source + pixel * channels_ + slice.first, target[pixel], slice.width);
        }
      } else {
        for (int pixel = begin; pixel < end; pixel += kPixelsAtOnce) {
          copy_transposed(source + slice.first * pixels_ + pixel, pixels_, target[pixel],
                          target.stride, slice.width, std::min(end - pixel, kPixelsAtOnce));
        }
      }
    });
  }

  const Tensor& input_;
  const std::vector<ChannelSlice>& slices_;
  const int64_t channels_, pixels_;
  const bool is_channels_last_, in_place_;
  const Buffer<A> copy_;
  int64_t first_ = 0;
};

}  // namespace cvops::cpu::conv
