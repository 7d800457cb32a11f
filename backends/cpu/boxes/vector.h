// Bounding boxes in structure-of-arrays form, so that one box can be tested against a SIMD vector
// of them.
#pragma once

#include "common/boxes/geometry.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

template <typename A>
CVOPS_INLINE boxes::Bounds<Vector<A>> broadcast_bounds(const boxes::Bounds<A>& b) {
  return {broadcast(b.x1), broadcast(b.y1), broadcast(b.x2), broadcast(b.y2), broadcast(b.area)};
}

template <typename A>
CVOPS_INLINE void set_lane(boxes::Bounds<Vector<A>>& all, int lane, const boxes::Bounds<A>& b) {
  all.x1[lane] = b.x1, all.y1[lane] = b.y1, all.x2[lane] = b.x2, all.y2[lane] = b.y2;
  all.area[lane] = b.area;
}

template <typename A>
CVOPS_INLINE boxes::Bounds<A> lane_of(const boxes::Bounds<Vector<A>>& all, int lane) {
  return {all.x1[lane], all.y1[lane], all.x2[lane], all.y2[lane], all.area[lane]};
}

}  // namespace cvops::cpu
