// How a box's angle turns its features' orientations.
#pragma once

#include "common/core/arithmetic.h"

namespace cvops {

// Orientation o of the result is a blend of first + o and the next, modulo their count.
template <typename A>
struct Blend {
  int first;
  A own, next;

  CVOPS_INLINE Blend(A angle, int count, bool is_backward) {
    const A turns = rounded_product(angle, A(count / (2 * M_PI))), whole = std::floor(turns);
    const A share = turns - whole;
    const int shift = std::fabs(whole) < 1 << 30 ? int(whole) % count : 0;
    first = (is_backward ? count + shift - 1 : count - shift) % unsigned(count);
    own = is_backward ? share : 1 - share, next = is_backward ? 1 - share : share;
  }

  CVOPS_INLINE A of(A a, A b) const { return a * own + b * next; }
};

}  // namespace cvops
