// The point-in-box test for 3-D boxes that are rotated about z. A box is (x, y, bottom z, size x,
// size y, size z, yaw).
#pragma once

#include "common/core/arithmetic.h"

namespace cvops {

// A box prepared for testing points in its local frame. S is a scalar, or on the CPU a SIMD vector
// of several boxes. The struct is aligned so that a GPU reads it with vector loads.
template <typename S>
struct alignas(alignof(S) > 16 ? alignof(S) : 16) BoxFrame {
  S x, y, bottom, half_x, half_y, top, cos, sin;

  template <typename P>
  CVOPS_INLINE auto local_x(P px, P py) const {
    return times(px - x, cos) + times(py - y, sin);
  }
  template <typename P>
  CVOPS_INLINE auto local_y(P px, P py) const {
    return times(py - y, cos) - times(px - x, sin);
  }

  // The top and bottom faces count as inside, and the four sides do not.
  template <typename P>
  CVOPS_INLINE auto contains(P px, P py, P pz) const {
    const auto u = local_x(px, py), v = local_y(px, py);
    return (u < half_x) & (-u < half_x) & (v < half_y) & (-v < half_y) & (pz >= bottom) &
           (pz <= top);
  }

 private:
  template <typename P>
  CVOPS_INLINE static P times(P a, S b) {
    if constexpr (std::is_same_v<P, S>) {
      return rounded_product(a, b);
    } else {
      return a * b;
    }
  }
};

// The sine and cosine are computed in float64 and rounded, because the last bit of float32's
// differs between maths libraries.
template <typename A>
CVOPS_INLINE BoxFrame<A> make_frame(const A* box) {
  const A cos = std::cos(double(box[6])), sin = std::sin(double(box[6]));
  return {box[0], box[1], box[2], box[3] / 2, box[4] / 2, box[2] + box[5], cos, sin};
}

// Returns which of `cells` equal parts of `side` contains `offset`, clamped to the valid ones.
template <typename A>
CVOPS_INLINE int64_t cell_along(A offset, A side, int64_t cells) {
  const A position = offset / (side / cells);
  return position > 0 ? min_of<A>(position, cells - 1) : 0;
}

// Returns the row-major index of a point's cell, in a grid of `size` cells over the box. The point
// must be inside the box.
template <typename A>
CVOPS_INLINE int64_t cell_in_box(const BoxFrame<A>& frame, const A* box, A x, A y, A z,
                                 const int64_t* size) {
  const int64_t along = cell_along(frame.local_x(x, y) + frame.half_x, box[3], size[0]);
  const int64_t across = cell_along(frame.local_y(x, y) + frame.half_y, box[4], size[1]);
  return (along * size[1] + across) * size[2] + cell_along(z - box[2], box[5], size[2]);
}

}  // namespace cvops
