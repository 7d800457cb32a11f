// The order in which NMS visits boxes: by descending score, and equal scores by index.
#pragma once

#include <cmath>
#include <cstring>

#include "common/core/tensor.h"

namespace cvops::boxes {

// NaN counts as minus infinity.
template <typename A>
CVOPS_INLINE A comparable(A score) {
  return score == score ? score : A(-INFINITY);
}

// Returns an unsigned integer of the score's size, which rises as the score falls.
template <typename A>
CVOPS_INLINE auto descending_key(A score) {
  std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t> bits;
  score = score == 0 ? 0 : comparable(score);  // The two zeros are equal, but their bits are not.
  memcpy(&bits, &score, sizeof(bits));
  return score < 0 ? bits : bits ^ (~decltype(bits)(0) >> 1);
}

}  // namespace cvops::boxes
