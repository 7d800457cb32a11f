// A 3-D box as points are tested against it.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops {

// Of one box, or on the CPU of a vector of them. It is aligned so that a GPU takes it in wide
// loads.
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

// The sines are rounded from float64, since float32's last bit differs between libraries.
template <typename A>
CVOPS_INLINE BoxFrame<A> make_frame(const A* box) {
  const A cos = std::cos(double(box[6])), sin = std::sin(double(box[6]));
  return {box[0], box[1], box[2], box[3] / 2, box[4] / 2, box[2] + box[5], cos, sin};
}

template <typename A>
CVOPS_INLINE int64_t cell_along(A offset, A side, int64_t cells) {
  const A position = offset / (side / cells);
  return position > 0 ? min_of<A>(position, cells - 1) : 0;
}

// For a point inside, its cell in a grid of `size` over the box.
template <typename A>
CVOPS_INLINE int64_t cell_in_box(const BoxFrame<A>& frame, const A* box, A x, A y, A z,
                                 const int64_t* size) {
  const int64_t along = cell_along(frame.local_x(x, y) + frame.half_x, box[3], size[0]);
  const int64_t across = cell_along(frame.local_y(x, y) + frame.half_y, box[4], size[1]);
  return (along * size[1] + across) * size[2] + cell_along(z - box[2], box[5], size[2]);
}

}  // namespace cvops
