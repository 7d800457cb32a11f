// Conservative SIMD tests of one box against a vector of boxes, or against a vector of the k-d
// tree's cells. A test returns one bit per lane. The bit is always set if the box suppresses that
// lane's box, or any box in that lane's cell, and is seldom set otherwise.
#pragma once

#include <limits>

#include "cpu/boxes/vector.h"

namespace cvops::cpu {

// A cell of the k-d tree: the range of each coordinate, and of the area, over the boxes in it.
template <typename V>
struct BoxCell {
  boxes::Bounds<V> lower, upper;
};

// The general prefilter, which uses only bounding boxes and areas. Quadrilaterals use it.
template <typename Box>
class Prefilter {
  using V = Vector<typename Box::A>;

 public:
  using Boxes = boxes::Bounds<V>;

  static void set(Boxes& boxes, int lane, const Box& box) { set_lane(boxes, lane, box.bounds); }

  CVOPS_INLINE Prefilter(const Box& box, const boxes::Criterion<Box>& criterion)
      : query_(broadcast_bounds(box.bounds)), criterion_(criterion) {}

  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    return movemask(criterion_.may_suppress(query_, others));
  }
  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    return (*this)(
        Boxes{cells.lower.x1, cells.lower.y1, cells.upper.x2, cells.upper.y2, cells.lower.area});
  }

 private:
  const Boxes query_;
  const boxes::Criterion<Box> criterion_;
};

template <typename A>
class Prefilter<boxes::AxisAligned<A>> {
  using Box = boxes::AxisAligned<A>;
  using V = Vector<A>;

 public:
  using Boxes = boxes::Bounds<V>;

  static void set(Boxes& boxes, int lane, const Box& box) { set_lane(boxes, lane, box.bounds); }

  CVOPS_INLINE Prefilter(const Box& box, const boxes::Criterion<Box>& criterion)
      : query_(broadcast_bounds(box.bounds)), criterion_(criterion) {}

  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    return movemask(criterion_.may_suppress(query_, others));
  }

  // The IoU falls as any side moves away from the query's. So the best box that a cell could hold
  // has each side as near to the query's as the cell's range allows.
  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    const auto nearest = [&](V Boxes::* side) {
      return min_of(max_of(query_.*side, cells.lower.*side), cells.upper.*side);
    };
    const Boxes best{nearest(&Boxes::x1), nearest(&Boxes::y1), nearest(&Boxes::x2),
                     nearest(&Boxes::y2)};
    // The intersection is raised by more than a real box could gain from cancellation with the
    // offset, or from underflow.
    const V raised = query_.intersection(best, criterion_.offset * A(1 + 0x1p-20));
    const V inter_area = raised + std::numeric_limits<A>::min();
    const V area = best.intersection(best, criterion_.offset);
    return movemask(
        (raised > criterion_.area_threshold) &
        (inter_area >= criterion_.lowered_threshold * (query_.area + area - inter_area)));
  }

 private:
  const Boxes query_;
  const boxes::Criterion<Box> criterion_;
};

template <typename A>
class Prefilter<boxes::Rotated<A>> {
  using Box = boxes::Rotated<A>;
  using V = Vector<A>;

  template <typename Number>
  struct Frame {
    Number x, y, half_width, half_height, cos, sin, area;
  };

 public:
  using Boxes = Frame<V>;

  static void set(Boxes& boxes, int lane, const Box& box) {
    const Frame<A> f = frame_of(box);
    boxes.x[lane] = f.x, boxes.half_width[lane] = f.half_width, boxes.cos[lane] = f.cos;
    boxes.y[lane] = f.y, boxes.half_height[lane] = f.half_height, boxes.sin[lane] = f.sin;
    boxes.area[lane] = f.area;
  }

  CVOPS_INLINE Prefilter(const Box& box, const boxes::Criterion<Box>& criterion)
      : bounds_(broadcast_bounds(box.bounds)),
        min_fraction_(criterion.lowered_threshold / (1 + criterion.lowered_threshold)),
        too_little_(criterion.area_threshold) {
    const Frame<A> f = frame_of(box);
    query_ = {broadcast(f.x),   broadcast(f.y),   broadcast(f.half_width), broadcast(f.half_height),
              broadcast(f.cos), broadcast(f.sin), broadcast(f.area)};
  }

  // This tests two upper bounds on the intersection. It lies within each box's projection onto the
  // other's axes. It also lies within the parallelogram in which two infinite strips cross, each of
  // which extends one of the boxes.
  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    const V c = absolute(others.cos * query_.cos + others.sin * query_.sin);
    const V s = absolute(others.sin * query_.cos - others.cos * query_.sin);
    const V needed = min_fraction_ * (query_.area + others.area);
    const V same_sides =
        min_of(query_.half_width * others.half_width, query_.half_height * others.half_height);
    const V crossed_sides =
        min_of(query_.half_width * others.half_height, query_.half_height * others.half_width);
    const V inter_area =
        min_of(projected_overlap(query_, others, c, s), projected_overlap(others, query_, c, s));
    return movemask((inter_area > too_little_) & (inter_area >= needed)) &
           movemask(4 * same_sides >= needed * s) & movemask(4 * crossed_sides >= needed * c);
  }

  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    const auto& [lower, upper] = cells;
    const boxes::Bounds<V> hull{lower.x1, lower.y1, upper.x2, upper.y2};
    const V inter_area = min_of(bounds_.intersection(hull, A(0)), min_of(query_.area, upper.area));
    return movemask((inter_area > too_little_) &
                    (inter_area >= min_fraction_ * (query_.area + max_of(lower.area, inter_area))));
  }

 private:
  // The box is enlarged by more than the rounding error of rotating it in the working type.
  static Frame<A> frame_of(const Box& box) {
    const double margin = (box.half_width + box.half_height) * 0x1p-19;
    return {
        A(box.x),   A(box.y),   A(box.half_width + margin), A(box.half_height + margin), A(box.cos),
        A(box.sin), A(box.area)};
  }

  CVOPS_INLINE static V absolute(V value) { return max_of(value, -value); }

  CVOPS_INLINE static V projected_overlap(const Boxes& box, const Boxes& other, V c, V s) {
    const auto length = [](V centre, V projected_half_size, V half_size) {
      return max_of(min_of(centre + projected_half_size, half_size) -
                        max_of(centre - projected_half_size, -half_size),
                    V{});
    };
    const V dx = other.x - box.x, dy = other.y - box.y;
    const V extent_x = other.half_width * c + other.half_height * s;
    const V extent_y = other.half_width * s + other.half_height * c;
    return length(dx * box.cos + dy * box.sin, extent_x, box.half_width) *
           length(dy * box.cos - dx * box.sin, extent_y, box.half_height);
  }

  const boxes::Bounds<V> bounds_;
  // The intersection must reach this fraction of the sum of the two areas: t / (1 + t) for an IoU
  // of t.
  const A min_fraction_;
  const A too_little_;
  Boxes query_;
};

}  // namespace cvops::cpu
