// The input of a deformable convolution, cut into slices of channels, with channels innermost.
#pragma once

#include <vector>

#include "common/convolution/geometry.h"
#include "cpu/core/memory.h"
#include "cpu/core/transpose.h"

namespace cvops::cpu::conv {

using namespace cvops::conv;

// Calls body with a value of the working type, and the shape.
template <typename Body>
void with_problem(const Tensor& input, const Tensor& offset, const Tensor& weight,
                  const ShapeOptions& options, const Body& body) {
  with_shape(input, offset, weight, options, [&](const auto& shape) {
    with_working_type(input.dtype, [&](auto working) { body(working, shape); });
  });
}

// Consecutive channels that share their group and their deformable group.
struct Slice {
  int first, width, group, deform_group;
  int end() const { return first + width; }
};

template <int Rank>
std::vector<Slice> slices_of(const Shape<Rank>& shape, int widest) {
  const int of_group = shape.channels / shape.groups;
  const int of_deform_group = shape.channels / shape.deform_groups;
  std::vector<Slice> slices;
  for (int first = 0; first < shape.channels; first = slices.back().end()) {
    const int left =
        std::min(of_group - first % of_group, of_deform_group - first % of_deform_group);
    slices.push_back({first, std::min(widest, left), first / of_group, first / of_deform_group});
  }
  return slices;
}

inline int widest_of(const std::vector<Slice>& slices) {
  int widest = 0;
  for (const Slice& slice : slices) widest = std::max(widest, slice.width);
  return widest;
}

template <typename A>
using Pixels = Strided<A>;

// Pixels moved by one task, which then writes whole pages.
constexpr int kPixelsAtOnce = 512;

// A few images at a time. A tensor that is not contiguous is channels-last.
template <typename A>
class Images {
 public:
  template <int Rank>
  Images(const Tensor& input, const Shape<Rank>& shape, const std::vector<Slice>& slices,
         int64_t capacity)
      : input_(input),
        slices_(slices),
        channels_(shape.channels),
        pixels_(shape.pixels),
        innermost_(input.strides[1] == 1),
        in_place_(innermost_ && (input.dtype == Dtype::float32 || input.dtype == Dtype::float64)),
        copy_(in_place_ ? 0 : capacity * channels_ * pixels_) {}

  void load(const Context& context, int64_t first, int64_t count) {
    first_ = first;
    if (in_place_) return;
    const int64_t runs = ceil_div(pixels_, kPixelsAtOnce), slices = slices_.size();
    in_parallel(context, count * slices, runs, count * channels_ * pixels_, [&](WorkQueue& queue) {
      queue.take([&](int64_t row, int64_t first_run, int64_t last_run) {
        const int begin = first_run * kPixelsAtOnce;
        const int end = std::min(last_run * kPixelsAtOnce, pixels_);
        copy(first + row / slices, slices_[row % slices], begin, end);
      });
    });
  }

  Pixels<A> of(int64_t image, const Slice& slice) const {
    if (in_place_) return {input_.data<A>() + image * channels_ * pixels_ + slice.first, channels_};
    return {copy_.data() + ((image - first_) * channels_ + slice.first) * pixels_, slice.width};
  }

 private:
  void copy(int64_t image, const Slice& slice, int begin, int end) const {
    const Pixels<A> target = of(image, slice);
    with_stored_type<A>(input_.dtype, [&](auto stored) {
      const auto* source = input_.data<decltype(stored)>() + image * channels_ * pixels_;
      if (innermost_) {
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
  const std::vector<Slice>& slices_;
  const int64_t channels_, pixels_;
  const bool innermost_, in_place_;
  const Buffer<A> copy_;
  int64_t first_ = 0;
};

}  // namespace cvops::cpu::conv
