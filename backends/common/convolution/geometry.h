// The sampling geometry of deformable convolution (DCNv1 and DCNv2), in two or three dimensions.
//
// In this family, a pixel belongs to the input and a position to the output. A tap is one element
// of the kernel's window. A sample is the input interpolated at one position's tap, moved by the
// learned offset. The columns are the im2col matrix of samples, which a GEMM multiplies by the
// weights.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/kernel.h"

namespace cvops::conv {

// An offset beyond this is outside any map, and one within it can be added to a position in 32
// bits.
constexpr int kMaxOffset = 1 << 29;

// The options that the tensors' shapes do not determine.
CVOPS_OPTIONS(ShapeOptions, {
  IntList<2, 3> stride, padding, dilation;
  int64_t deform_groups;
});

// The sizes of one image's convolution. `outputs` counts output channels.
template <int Rank>
struct Shape {
  static constexpr int kRank = Rank;
  int channels, outputs, groups, deform_groups;
  int sides[Rank], output_sides[Rank], kernel[Rank], stride[Rank], padding[Rank], dilation[Rank];
  int pixels = 1, positions = 1, taps = 1;  // These are the products of the first three arrays.

  Shape(const Tensor& input, const Tensor& offset, const Tensor& weight,
        const ShapeOptions& options)
      : channels(input.sizes[1]),
        outputs(weight.sizes[0]),
        groups(input.sizes[1] / weight.sizes[1]),
        deform_groups(options.deform_groups) {
    for (int axis = 0; axis < Rank; ++axis) {
      sides[axis] = input.sizes[2 + axis];
      output_sides[axis] = offset.sizes[2 + axis];
      kernel[axis] = weight.sizes[2 + axis];
      stride[axis] = options.stride[axis];
      padding[axis] = options.padding[axis];
      dilation[axis] = options.dilation[axis];
      pixels *= sides[axis], positions *= output_sides[axis], taps *= kernel[axis];
    }
  }

  // Returns the input coordinate of the first tap, for the output's `index` along an axis.
  CVOPS_INLINE int origin(int axis, int index) const {
    return index * stride[axis] - padding[axis];
  }
};

// Calls body with a Shape<2> or a Shape<3>, according to the input's rank.
template <typename Body>
void with_shape(const Tensor& input, const Tensor& offset, const Tensor& weight,
                const ShapeOptions& options, Body&& body) {
  if (input.dims == 4) return body(Shape<2>(input, offset, weight, options));
  body(Shape<3>(input, offset, weight, options));
}

// Counts through a kernel's taps in row-major order. It keeps the current tap's displacement from
// the first, so that no division is needed.
template <int Rank>
struct Tap {
  int index = 0;
  unsigned displacement[Rank] = {};

  CVOPS_INLINE void advance(const Shape<Rank>& shape) {
    ++index;
    bool carry = true;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      if (carry) displacement[axis] += shape.dilation[axis];
      carry = axis > 0 && displacement[axis] == unsigned(shape.kernel[axis] * shape.dilation[axis]);
      if (carry) displacement[axis] = 0;
    }
  }
};

// The two pixels around a sample along one axis, with their linear interpolation weights and those
// weights' derivatives. A pixel outside the map gets the other's index and zero weight, so that
// both can be loaded without a branch.
template <typename A>
struct AxisCorners {
  int cell;  // This is the lower pixel's index before clamping, and may be -1.
  int index[2];
  A weight[2], derivative[2];
  bool inside;

  AxisCorners() = default;

  // The offset is split into integer and fraction before the tap's integer `base` is added, so that
  // none of the fraction's digits is rounded away.
  CVOPS_INLINE AxisCorners(int base, A offset, int side) {
    const bool is_bounded = std::fabs(offset) < A(kMaxOffset);
    offset = zero_unless(is_bounded, offset);
    const int whole = floor_to_int(offset);
    const A fraction = offset - A(whole);
    cell = base + whole;
    inside = is_bounded & (cell < side) & (cell + (fraction > 0) >= 0);
    const bool low = cell >= 0, high = cell + 1 < side;
    index[0] = max_of(cell, 0), index[1] = min_of(cell + 1, side - 1);
    weight[0] = zero_unless(low, 1 - fraction), weight[1] = zero_unless(high, fraction);
    derivative[0] = zero_unless(low, A(-1)), derivative[1] = zero_unless(high, A(1));
  }
};

// One bilinear or trilinear sample. Its corners and weights are meaningful only if inside() is
// true.
template <typename A, int Rank>
struct Sample {
  static constexpr int kCorners = 1 << Rank;
  AxisCorners<A> along[Rank];

  // Returns 0 if the corner is the lower pixel along this axis, and 1 if it is the upper.
  CVOPS_INLINE static int step(int corner, int axis) { return corner >> (Rank - 1 - axis) & 1; }

  CVOPS_INLINE bool inside() const {
    bool all = true;
    for (int axis = 0; axis < Rank; ++axis) all &= along[axis].inside;
    return all;
  }

  // Returns a corner's flat pixel index. The sum is unsigned, since it may overflow for a sample
  // that is outside.
  CVOPS_INLINE int pixel(int corner, const int (&sides)[Rank]) const {
    unsigned number = 0;
    for (int axis = 0; axis < Rank; ++axis) {
      number = number * sides[axis] + along[axis].index[step(corner, axis)];
    }
    return number;
  }

  // Returns a corner's interpolation weight times the modulation mask.
  CVOPS_INLINE A weight(int corner, A mask) const {
    for (int axis = 0; axis < Rank; ++axis) mask *= along[axis].weight[step(corner, axis)];
    return mask;
  }

  // Interpolates the corners' values. If `by_axis` is given, it returns the derivative along that
  // axis.
  CVOPS_INLINE A interpolate(const A (&corners)[kCorners], int by_axis = -1) const {
    A values[kCorners];
    for (int i = 0; i < kCorners; ++i) values[i] = corners[i];
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const A(&factor)[2] = axis == by_axis ? along[axis].derivative : along[axis].weight;
      for (int i = 0; i < 1 << axis; ++i) {
        values[i] = values[2 * i] * factor[0] + values[2 * i + 1] * factor[1];
      }
    }
    return values[0];
  }
};

}  // namespace cvops::conv
