// Quick tests of one box against a vector of boxes, or of cells that hold boxes. Each gives a bit
// a lane, which is set wherever the criterion holds, and seldom elsewhere.
#pragma once

#include <limits>

#include "cpu/boxes/vector.h"

namespace cvops::cpu {

// The range of each bound over some boxes.
template <typename V>
struct BoxCell {
  boxes::Bounds<V> least, most;
};

// For any shape, by its bounds and its area.
template <typename Box>
class Sieve {
  using V = Vector<typename Box::A>;

 public:
  using Boxes = boxes::Bounds<V>;

  static void set(Boxes& boxes, int lane, const Box& box) { set_lane(boxes, lane, box.bounds); }

  CVOPS_INLINE Sieve(const Box& box, const boxes::Criterion<Box>& criterion)
      : own_(repeated(box.bounds)), criterion_(criterion) {}

  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    return movemask(criterion_.may_hold(own_, others));
  }
  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    return (*this)(
        Boxes{cells.least.x1, cells.least.y1, cells.most.x2, cells.most.y2, cells.least.area});
  }

 private:
  const Boxes own_;
  const boxes::Criterion<Box> criterion_;
};

template <typename A>
class Sieve<boxes::Upright<A>> {
  using Box = boxes::Upright<A>;
  using V = Vector<A>;

 public:
  using Boxes = boxes::Bounds<V>;

  static void set(Boxes& boxes, int lane, const Box& box) { set_lane(boxes, lane, box.bounds); }

  CVOPS_INLINE Sieve(const Box& box, const boxes::Criterion<Box>& criterion)
      : own_(repeated(box.bounds)), criterion_(criterion) {}

  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    return movemask(criterion_.may_hold(own_, others));
  }

  // Overlap falls as any side moves away from this box's, so the cell's nearest corner has the
  // most.
  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    const auto nearest = [&](V Boxes::* side) {
      return min_of(max_of(own_.*side, cells.least.*side), cells.most.*side);
    };
    const Boxes best{nearest(&Boxes::x1), nearest(&Boxes::y1), nearest(&Boxes::x2),
                     nearest(&Boxes::y2)};
    // Raised by more than a box can gain from cancellation with the offset, or from underflow.
    const V raised = own_.intersection(best, criterion_.offset * A(1 + 0x1p-20));
    const V shared = raised + std::numeric_limits<A>::min();
    const V area = best.intersection(best, criterion_.offset);
    return movemask((raised > criterion_.too_little) &
                    (shared >= criterion_.lowered_threshold * (own_.area + area - shared)));
  }

 private:
  const Boxes own_;
  const boxes::Criterion<Box> criterion_;
};

template <typename A>
class Sieve<boxes::Rotated<A>> {
  using Box = boxes::Rotated<A>;
  using V = Vector<A>;

  template <typename Number>
  struct Frame {
    Number x, y, reach_x, reach_y, cos, sin, area;
  };

 public:
  using Boxes = Frame<V>;

  static void set(Boxes& boxes, int lane, const Box& box) {
    const Frame<A> f = frame_of(box);
    boxes.x[lane] = f.x, boxes.reach_x[lane] = f.reach_x, boxes.cos[lane] = f.cos;
    boxes.y[lane] = f.y, boxes.reach_y[lane] = f.reach_y, boxes.sin[lane] = f.sin;
    boxes.area[lane] = f.area;
  }

  CVOPS_INLINE Sieve(const Box& box, const boxes::Criterion<Box>& criterion)
      : bounds_(repeated(box.bounds)),
        share_(criterion.lowered_threshold / (1 + criterion.lowered_threshold)),
        too_little_(criterion.too_little) {
    const Frame<A> f = frame_of(box);
    own_ = {broadcast(f.x),   broadcast(f.y),   broadcast(f.reach_x), broadcast(f.reach_y),
            broadcast(f.cos), broadcast(f.sin), broadcast(f.area)};
  }

  // What two boxes share lies within each one's shadow on the other's axes, and where the strips
  // that prolong them cross.
  CVOPS_INLINE unsigned operator()(const Boxes& others) const {
    const V c = absolute(others.cos * own_.cos + others.sin * own_.sin);
    const V s = absolute(others.sin * own_.cos - others.cos * own_.sin);
    const V needed = share_ * (own_.area + others.area);
    const V alike = min_of(own_.reach_x * others.reach_x, own_.reach_y * others.reach_y);
    const V unlike = min_of(own_.reach_x * others.reach_y, own_.reach_y * others.reach_x);
    const V shared = min_of(in_shadow(own_, others, c, s), in_shadow(others, own_, c, s));
    return movemask((shared > too_little_) & (shared >= needed)) &
           movemask(4 * alike >= needed * s) & movemask(4 * unlike >= needed * c);
  }

  CVOPS_INLINE unsigned operator()(const BoxCell<V>& cells) const {
    const auto& [least, most] = cells;
    const boxes::Bounds<V> hull{least.x1, least.y1, most.x2, most.y2};
    const V shared = min_of(bounds_.intersection(hull, A(0)), min_of(own_.area, most.area));
    return movemask((shared > too_little_) &
                    (shared >= share_ * (own_.area + max_of(least.area, shared))));
  }

 private:
  // Widened by more than turning it in the working type can lose.
  static Frame<A> frame_of(const Box& box) {
    const double margin = (box.reach_x + box.reach_y) * 0x1p-19;
    return {A(box.x),   A(box.y),   A(box.reach_x + margin), A(box.reach_y + margin), A(box.cos),
            A(box.sin), A(box.area)};
  }

  CVOPS_INLINE static V absolute(V value) { return max_of(value, -value); }

  CVOPS_INLINE static V in_shadow(const Boxes& box, const Boxes& caster, V c, V s) {
    const auto length = [](V centre, V shadow, V reach) {
      return max_of(min_of(centre + shadow, reach) - max_of(centre - shadow, -reach), V{});
    };
    const V dx = caster.x - box.x, dy = caster.y - box.y;
    const V across = caster.reach_x * c + caster.reach_y * s;
    const V down = caster.reach_x * s + caster.reach_y * c;
    return length(dx * box.cos + dy * box.sin, across, box.reach_x) *
           length(dy * box.cos - dx * box.sin, down, box.reach_y);
  }

  const boxes::Bounds<V> bounds_;
  const A share_;  // of the sum of two areas, which their intersection must reach
  const A too_little_;
  Boxes own_;
};

}  // namespace cvops::cpu
