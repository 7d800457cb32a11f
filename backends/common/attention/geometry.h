// The bilinear sampling of multi-scale deformable attention (Deformable DETR), and its derivative.
// The code is free of branches, so that loops over points vectorise on the CPU.
//
// Shapes in this family use these letters: N images, S pixels over all levels, M heads, D channels
// per head, Q queries, L levels, and P sampling points per query, head and level. A "row" of a
// tensor is the D channels of one pixel (or query) and one head.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops::attention {

// The four pixels around a sampling point are its corners, numbered top left, top right, bottom
// left, bottom right.
constexpr int kCorners = 4;

// One level of the feature pyramid. `start` is the index of its first pixel along the S axis.
struct Level {
  int height, width, start;

  CVOPS_INLINE int area() const { return height * width; }
  CVOPS_INLINE int end() const { return start + area(); }
};

// Reads the caller's spatial shapes (L, 2) and level start indices (L,), which may have any
// strides.
class LevelTable {
 public:
  LevelTable(const Tensor& shapes, const Tensor& starts)
      : shapes_(shapes.data<int64_t>()),
        starts_(starts.data<int64_t>()),
        shape_stride_(shapes.strides[0]),
        side_stride_(shapes.strides[1]),
        start_stride_(starts.strides[0]) {}

  CVOPS_INLINE int64_t height(int level) const { return shapes_[level * shape_stride_]; }
  CVOPS_INLINE int64_t width(int level) const {
    return shapes_[level * shape_stride_ + side_stride_];
  }
  CVOPS_INLINE int64_t start(int level) const { return starts_[level * start_stride_]; }

  // A level without pixels is returned as all zeros.
  CVOPS_INLINE Level operator[](int level) const {
    if (height(level) == 0 || width(level) == 0) return {};
    return {int(height(level)), int(width(level)), int(start(level))};
  }

 private:
  const int64_t *shapes_, *starts_;
  int64_t shape_stride_, side_stride_, start_stride_;
};

// The fused op's reference points (N, Q, L, 2) or reference boxes (N, Q, L, 4), in the working
// dtype. If they are present, a kernel's `locations` hold offsets from them.
struct References {
  const void* address;
  int columns;

  explicit References(const Tensor& references)
      : address(references.address), columns(references ? references.sizes[3] : 0) {}
  CVOPS_INLINE explicit operator bool() const { return columns > 0; }

  // Returns the address of one reference. `index` counts through (N, Q, L).
  template <typename A>
  CVOPS_INLINE const A* row(int64_t index) const {
    return static_cast<const A*>(address) + index * columns;
  }
};

// These two turn an offset into a normalised location, along x or y. An offset from a point is in
// pixels of the level, whose width or height is `side`. An offset from a box is scaled by half of
// the box's `size`, divided by P.
template <typename A>
CVOPS_INLINE A location_from_point(A centre, A offset, A side) {
  return centre + offset / side;
}
template <typename A>
CVOPS_INLINE A location_from_box(A centre, A offset, A size, A points) {
  return centre + rounded_product(offset / points, size) * A(0.5);
}

// This tag selects coordinates in pixels, with pixel centres at integers. Without it, coordinates
// are normalised to [0, 1].
struct InPixels {};

// The bilinear cell of a sampling point: the square between the four pixel centres around it.
template <typename A>
struct Cell {
  bool inside;       // If false, the point adds nothing and has no gradient.
  int row, column;   // These locate the top left corner, and may be -1.
  A frac_y, frac_x;  // This is the point's offset from that corner, in [0, 1].

  CVOPS_INLINE Cell(A x, A y, int height, int width)
      : Cell(InPixels{}, rounded_product(x, A(width)) - A(0.5),
             rounded_product(y, A(height)) - A(0.5), height, width) {}

  CVOPS_INLINE Cell(InPixels, A x, A y, int height, int width) {
    // A NaN fails these comparisons, and so counts as outside.
    inside = (width > 0) & (x > -1) & (x < A(width)) & (y > -1) & (y < A(height));
    x = zero_unless(inside, x);
    y = zero_unless(inside, y);
    row = floor_to_int(y);
    column = floor_to_int(x);
    frac_y = y - A(row);
    frac_x = x - A(column);
  }

  // Returns whether a corner is a pixel of the map. The others are zero padding.
  CVOPS_INLINE bool has_corner(int corner, int height, int width) const {
    return inside & (unsigned(row + corner / 2) < unsigned(height)) &
           (unsigned(column + corner % 2) < unsigned(width));
  }
};

// Returns the weight of one corner in the bilinear interpolation.
template <typename A>
CVOPS_INLINE A bilinear_weight(int corner, A frac_y, A frac_x) {
  return (corner / 2 ? frac_y : 1 - frac_y) * (corner % 2 ? frac_x : 1 - frac_x);
}

// The gradient of one sampling point's location and attention weight.
//
// With b_c the bilinear weight of corner c, a point adds weight * sum_c b_c * value_c to the
// output. So, given dots[c] = <grad_output, value_c>, the loss varies as weight * sum_c b_c *
// dots[c]. That is linear in the weight and bilinear in (frac_y, frac_x), which move by y_scale and
// x_scale for each unit of the stored y and x.
template <typename A>
struct PointGradient {
  A x, y, weight;

  CVOPS_INLINE PointGradient(const Cell<A>& cell, A y_scale, A x_scale, A point_weight,
                             const A* dots) {
    const A frac_y = cell.frac_y, frac_x = cell.frac_x;
    const A top = (1 - frac_x) * dots[0] + frac_x * dots[1];
    const A bottom = (1 - frac_x) * dots[2] + frac_x * dots[3];
    const A derivative_x = (1 - frac_y) * (dots[1] - dots[0]) + frac_y * (dots[3] - dots[2]);
    x = zero_unless(cell.inside, point_weight * x_scale * derivative_x);
    y = zero_unless(cell.inside, point_weight * y_scale * (bottom - top));
    weight = zero_unless(cell.inside, (1 - frac_y) * top + frac_y * bottom);
  }
};

}  // namespace cvops::attention
