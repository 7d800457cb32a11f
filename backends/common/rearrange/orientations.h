// How a box's angle rotates the orientation channels of its features, as in ReDet's RiRoIAlign.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops {

// Orientation o of the result is a linear blend of the input's orientations first + o and first + o
// + 1, modulo their count. With `is_backward`, this is the transpose of that blend.
template <typename A>
struct Blend {
  int first;
  A first_weight, next_weight;

  CVOPS_INLINE Blend(A angle, int count, bool is_backward) {
    const A steps = rounded_product(angle, A(count / (2 * M_PI))), whole = std::floor(steps);
    const A fraction = steps - whole;
    const int shift = std::fabs(whole) < 1 << 30 ? int(whole) % count : 0;
    first = (is_backward ? count + shift - 1 : count - shift) % unsigned(count);
    first_weight = is_backward ? fraction : 1 - fraction,
    next_weight = is_backward ? 1 - fraction : fraction;
  }

  CVOPS_INLINE A apply(A a, A b) const { return a * first_weight + b * next_weight; }
};

}  // namespace cvops
