// What the kernels of deformable aggregation share. Beside the letters of geometry.h, there are K
// cameras, and G groups of D channels that make up C. A "place" is one point of a query as one
// camera sees it, and a "sample" is a place on one level.
#pragma once

#include "common/attention/geometry.h"

namespace cvops::attention {

// Returns whether a camera sees a normalised location. It does not see NaN.
template <typename A>
CVOPS_INLINE bool is_seen(A x, A y) {
  return (x > 0) & (x < 1) & (y > 0) & (y < 1);
}

// Returns the index along the S axis of a corner that is on the map.
template <typename A>
CVOPS_INLINE int64_t corner_pixel(const Level& level, const Cell<A>& cell, int corner) {
  return level.start + int64_t(cell.row + corner / 2) * level.width + cell.column + corner % 2;
}

}  // namespace cvops::attention
