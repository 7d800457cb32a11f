// Where the samples of a deformable convolution lie, in two or three dimensions.
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/kernel.h"

namespace cvops::conv {

// An offset beyond this is off any map, and one within it can be added to a position in 32 bits.
constexpr int kMaxOffset = 1 << 29;

// What the tensors' sizes do not tell.
CVOPS_OPTIONS(ShapeOptions, {
  IntList<2, 3> stride, padding, dilation;
  int64_t deform_groups;
});

template <int Rank>
struct Shape {
  static constexpr int kRank = Rank;
  int channels, outputs, groups, deform_groups;
  int sides[Rank], output_sides[Rank], kernel[Rank], stride[Rank], padding[Rank], dilation[Rank];
  int pixels = 1, positions = 1, taps = 1;  // the products of the first three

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

  // Where the first tap of the output's `index`th position along an axis lies.
  CVOPS_INLINE int origin(int axis, int index) const {
    return index * stride[axis] - padding[axis];
  }
};

template <typename Body>
void with_shape(const Tensor& input, const Tensor& offset, const Tensor& weight,
                const ShapeOptions& options, Body&& body) {
  if (input.dims == 4) return body(Shape<2>(input, offset, weight, options));
  body(Shape<3>(input, offset, weight, options));
}

// Counts through a kernel's taps, keeping each one's distance from the first.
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

// The two pixels around a sample along one axis. One that is off the map stands on the other with
// no weight, so that both can be read.
template <typename A>
struct AxisCorners {
  int cell;  // the lower one's true index, from -1
  int index[2];
  A weight[2], derivative[2];
  bool inside;

  AxisCorners() = default;

  // The shift is split before the tap's place is added, so no digit of it is rounded away.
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

// One sample. Nothing else about it means anything unless it is inside.
template <typename A, int Rank>
struct Sample {
  static constexpr int kCorners = 1 << Rank;
  AxisCorners<A> along[Rank];

  CVOPS_INLINE static int step(int corner, int axis) { return corner >> (Rank - 1 - axis) & 1; }

  CVOPS_INLINE bool inside() const {
    bool all = true;
    for (int axis = 0; axis < Rank; ++axis) all &= along[axis].inside;
    return all;
  }

  // Unsigned, because the garbage of a sample that is outside may overflow.
  CVOPS_INLINE int pixel(int corner, const int (&sides)[Rank]) const {
    unsigned number = 0;
    for (int axis = 0; axis < Rank; ++axis) {
      number = number * sides[axis] + along[axis].index[step(corner, axis)];
    }
    return number;
  }

  CVOPS_INLINE A weight(int corner, A mask) const {
    for (int axis = 0; axis < Rank; ++axis) mask *= along[axis].weight[step(corner, axis)];
    return mask;
  }

  // The interpolation of the corners' values, or its derivative along an axis if one is given.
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
