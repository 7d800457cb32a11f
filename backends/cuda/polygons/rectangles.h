// The intersection of two rotated rectangles in float32 instructions, with a bound on its error.
// Whatever the bound leaves in doubt, the callers compute again in float64.
#pragma once

#include "cuda/polygons/double_word.h"

namespace cvops::float32 {

// An IoU is accepted if its error, before it is rounded to float32, is certainly below this.
constexpr float kTolerance = 0x1p-25f;

// Returns whether a length is one whose square and cube stay far from underflow and overflow.
CVOPS_INLINE bool is_moderate(float length) { return (length >= 0x1p-24f) & (length <= 0x1p24f); }

struct Rectangle {
  Corner centre;
  float width, height, angle;
  WideVector axis;  // the cosine and sine of the angle

  Rectangle() = default;
  CVOPS_INLINE Rectangle(Corner centre, float width, float height, float angle)
      : centre(centre), width(width), height(height), angle(angle) {
    axis = unit_vector(is_ordinary() ? angle : 0);
  }

  // The functions below take only ordinary rectangles.
  CVOPS_INLINE bool is_ordinary() const {
    return is_moderate(width) & is_moderate(height) & (std::fabs(angle) <= kMaxAngle);
  }
  CVOPS_INLINE DoubleWord area() const { return exact_product(width, height); }
  CVOPS_INLINE float half_sides() const { return (width + height) / 2; }
};

// Returns the length L of the error bounds, which no coordinate in either rectangle's frame
// exceeds.
CVOPS_INLINE float span_of(const Rectangle& a, const Rectangle& b) {
  return size_of(b.centre - a.centre) + a.half_sides() + b.half_sides();
}

// Returns whether a side of one certainly separates the two. A gap errs by less than 16uL.
CVOPS_INLINE bool are_apart(const Rectangle& a, const Rectangle& b) {
  const Corner turn = as<float>(a.axis).to_frame(as<float>(b.axis));
  const float cos = std::fabs(turn.x), sin = std::fabs(turn.y);
  const auto gap = [&](const Rectangle& frame, const Rectangle& box) {
    const Corner offset = as<float>(frame.axis).to_frame(b.centre - a.centre);
    return max_of(std::fabs(offset.x) - (frame.width + box.width * cos + box.height * sin) / 2,
                  std::fabs(offset.y) - (frame.height + box.width * sin + box.height * cos) / 2);
  };
  return max_of(gap(a, b), gap(b, a)) > 16 * kEpsilon<float> * span_of(a, b);
}

// A range of the distance along an edge, measured from its middle.
template <typename Number>
struct Interval {
  Number start, end;

  CVOPS_INLINE Interval clamped_to(Interval limits) const {
    return {lesser(greater(start, limits.start), limits.end),
            lesser(greater(end, limits.start), limits.end)};
  }
};

// Where an edge's line is between two opposite sides of the frame.
template <typename Number>
struct Slab : Interval<Number> {
  float magnification;  // what turns a displacement across those sides into one along the edge

  // The edge's middle is at `position` across the sides, which it nears at 1 / `per_step`.
  CVOPS_INLINE Slab(Number position, Number per_step, float half_size) {
    const Number middle = -(position * per_step),
                 half = per_step * std::copysign(half_size, as<float>(per_step));
    this->start = normalised(middle - half), this->end = normalised(middle + half);
    magnification = std::fabs(as<float>(per_step));
  }
};

// An edge of one rectangle, clipped to another.
template <typename Number>
struct ClippedEdge {
  float half_length;
  Slab<Number> x_slab, y_slab;
  Interval<Number> inside;
};

// Returns the area of the intersection, and calls visit(k, edge) for the edge of `box` whose
// normal is k quarter turns from its axis. As in boxes::Rotated, the area is the integral of
// -clamp(y) dx around `box`, over the part that is between the frame's left and right sides. It is
// continuous in every number, so parallel and coinciding edges are not special cases.
//
// Its error is at most `intersection_error`. Let e be kEpsilon, L be `span_of`, and w and h be half
// the frame's sides. The centre errs by 4eL in that frame and the direction by 5e, so a point of an
// edge errs by 7eL. An end of a slab adds 4eL across the slab, and the mean height 3eL. However far
// that moves an end along a nearly parallel edge, the edge's integral changes by at most
//   2 * 11eL * h    from the two ends of its range of x,
//   14eL * 2w       from its height over that range,
//   10eL * h        from the error of its direction, in dx,
//   16eL * h        from rounding the sums and products.
// That is less than 64eL(w + h), and there are four edges.
template <typename Number, typename Visit>
CVOPS_INLINE Number intersection_area(const Rectangle& frame, const Rectangle& box,
                                      const Visit& visit) {
  const auto nonzero = [](Number value) {
    value = normalised(value);
    return std::fabs(as<float>(value)) < kEpsilon<Number> ? Number{kEpsilon<Number>} : value;
  };
  const Vector<Number> axis = as<Number>(frame.axis),
                       centre =
                           axis.to_frame(as<Number>(exact_difference(box.centre, frame.centre))),
                       turn = axis.to_frame(as<Number>(box.axis));
  Vector<Number> direction{nonzero(turn.x), nonzero(turn.y)},
      per_step{reciprocal(direction.x), reciprocal(direction.y)};
  Number area{0};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int k = 0; k < 4; ++k) {
    const float distance = (k & 1 ? box.height : box.width) / 2,
                half_length = (k & 1 ? box.width : box.height) / 2;
    const Vector<Number> middle = centre + direction * distance;
    direction = direction.turned(), per_step = per_step.turned();
    const Slab<Number> x_slab(middle.x, per_step.x, frame.width / 2),
        y_slab(middle.y, per_step.y, frame.height / 2);
    const Interval<Number> between = x_slab.clamped_to({Number{-half_length}, Number{half_length}}),
                           inside = y_slab.clamped_to(between);
    const Number ends = inside.start + inside.end;
    const Number outside = (between.start + between.end - ends) *
                           std::copysign(frame.height / 2, as<float>(direction.y));
    const Number mean_height = middle.y + direction.y * scaled(ends, 0.5f);
    area = area - (outside + normalised(inside.end - inside.start) * mean_height) * direction.x;
    visit(k, ClippedEdge<Number>{half_length, x_slab, y_slab, inside});
  }
  return normalised(area);
}

template <typename Number>
CVOPS_INLINE Number intersection_area(const Rectangle& frame, const Rectangle& box) {
  return intersection_area<Number>(frame, box, [](int, const ClippedEdge<Number>&) {});
}

template <typename Number>
CVOPS_INLINE float intersection_error(const Rectangle& frame, const Rectangle& box) {
  return 256 * kEpsilon<Number> * span_of(frame, box) * frame.half_sides();
}

// Sets `ratio` to an intersection over a union or an area, and returns whether that is certain: the
// intersection, which errs by `error`, is not 0, and the ratio is within kTolerance. An IoU errs by
// at most twice `error` over the union. The other half of the tolerance is for the shapes' own
// areas, which must err by less than a quarter of it.
CVOPS_INLINE bool divide(DoubleWord intersection, float error, DoubleWord divisor, float& ratio) {
  ratio = min_of(rounded(intersection * reciprocal(divisor)), 1.0f);
  return (rounded(intersection) > 2 * error) & (error <= kTolerance / 4 * rounded(divisor));
}

// Sets the IoU, or the IoF if `of_union` is false, and returns whether it is certain.
CVOPS_INLINE bool overlap_of(const Rectangle& a, const Rectangle& b, bool of_union, float& ratio) {
  ratio = 0;
  if (!(a.is_ordinary() & b.is_ordinary())) return false;
  if (are_apart(a, b)) return true;
  const DoubleWord shared = intersection_area<DoubleWord>(a, b);
  return divide(shared, intersection_error<DoubleWord>(a, b),
                of_union ? a.area() + b.area() - shared : a.area(), ratio);
}

// Returns a range that holds the IoU, from plain float32, which is all that most comparisons with a
// threshold need. The factors cover the rounding here, and that of the true IoU to float32.
CVOPS_INLINE Interval<float> iou_range(const Rectangle& a, const Rectangle& b) {
  if (!(a.is_ordinary() & b.is_ordinary())) return {0, 1};
  if (are_apart(a, b)) return {0, 0};
  const float shared = intersection_area<float>(a, b), error = intersection_error<float>(a, b);
  const float first = a.area().high, second = b.area().high;
  const auto iou = [&](float area) {
    area = min_of(max_of(area, 0.0f), min_of(first, second));
    return area * reciprocal(first + second - area);
  };
  return {iou(shared - error) * (1 - 0x1p-20f), iou(shared + error) * (1 + 0x1p-20f)};
}

// A rectangle with a range of z. A 2-D box has a z of 0 and a length of 1.
struct Cuboid {
  Rectangle base;
  float z, length;

  // `row` is (x, y, z, width, height, length, angle).
  CVOPS_INLINE explicit Cuboid(const float (&row)[7])
      : base({row[0], row[1]}, row[3], row[4], row[6]), z(row[2]), length(row[5]) {}
  CVOPS_INLINE bool is_ordinary() const { return base.is_ordinary() & is_moderate(length); }
};

// Sets the IoU of two boxes with valid numbers, and with `differentiate`, its derivatives by the
// numbers of `box`, times `upstream`. Returns whether they are certain.
//
// The derivatives come from the parts of the box's edges that are inside the other box. An end of
// such a part errs by 16eL times its slab's magnification, which is large where edges nearly
// coincide. They are certain if every end that may lie on its edge is within kTolerance of the
// smaller box's half sides, and if it is certain which top and which bottom is the inner one.
CVOPS_INLINE bool iou_of(const Cuboid& box, const Cuboid& other, bool differentiate, float upstream,
                         float& iou, float (&gradients)[7]) {
  iou = 0;
  for (float& gradient : gradients) gradient = 0;
  if (!(box.is_ordinary() & other.is_ordinary() & (std::fabs(upstream) <= 0x1p60f))) return false;
  const DoubleWord rise = exact_sum(other.z, -box.z), half{box.length / 2};
  const DoubleWord top = rise + other.length / 2, bottom = rise + -other.length / 2;
  const DoubleWord depth = normalised(lesser(top, half) - greater(bottom, -half));
  // The second term is for the rounding in float64, which does not move the origin.
  const float depth_error = 4 * kEpsilon<DoubleWord> * (box.length + other.length) +
                            0x1p-50f * (std::fabs(box.z) + std::fabs(other.z));
  if (depth.high < -depth_error || are_apart(other.base, box.base)) return true;

  bool is_certain = depth.high > depth_error;
  const float displacement = 16 * kEpsilon<DoubleWord> * span_of(other.base, box.base),
              allowed = kTolerance * min_of(box.base.half_sides(), other.base.half_sides());
  DoubleWord lengths[4], moment{0};
  const DoubleWord area = intersection_area<DoubleWord>(
      other.base, box.base, [&](int k, const ClippedEdge<DoubleWord>& edge) {
    const auto is_sharp = [&](const Slab<DoubleWord>& slab) {
      const float error = displacement * slab.magnification,
                  nearest = min_of(std::fabs(slab.start.high), std::fabs(slab.end.high));
      return (error <= allowed) | (nearest > 2 * (edge.half_length + error));
    };
    is_certain &= !differentiate | (is_sharp(edge.x_slab) & is_sharp(edge.y_slab));
    lengths[k] = normalised(edge.inside.end - edge.inside.start);
    moment = moment + lengths[k] * (edge.inside.start + edge.inside.end);
  });
  const float error = intersection_error<DoubleWord>(other.base, box.base);
  const DoubleWord shared = area * depth,
                   volumes = box.base.area() * box.length + other.base.area() * other.length;
  is_certain &= divide(shared, error * depth.high, volumes - shared, iou);
  if (!differentiate) return is_certain;

  // This is the share of a face's motion that moves the intersection's. Level faces share it.
  const bool are_level = (box.z == other.z) & (box.length == other.length);
  const auto share = [&](DoubleWord lead) {
    is_certain &= are_level | (std::fabs(rounded(lead)) > depth_error);
    return are_level ? 0.5f : rounded(lead) > 0 ? 1.0f : 0.0f;
  };
  const float of_top = share(top - half), of_bottom = share(-half - bottom);
  const DoubleWord per_union = reciprocal(volumes - shared),
                   by_shared = normalised(volumes * per_union * per_union),
                   by_volume = normalised(-(shared * per_union * per_union));
  const DoubleWord by_area = by_shared * depth, by_depth = by_shared * area,
                   by_base = by_volume * box.length;
  const WideVector by_centre =
      box.base.axis.from_frame({lengths[0] - lengths[2], lengths[1] - lengths[3]}) * by_area;
  const DoubleWord by_half = scaled(by_area, 0.5f);
  const DoubleWord all[7] = {
      by_centre.x,
      by_centre.y,
      scaled(by_depth, of_top - of_bottom),
      by_half * (lengths[0] + lengths[2]) + by_base * box.base.height,
      by_half * (lengths[1] + lengths[3]) + by_base * box.base.width,
      scaled(by_depth, (of_top + of_bottom) / 2) + by_volume * box.base.area(),
      -(by_half * moment)};
  for (int i = 0; i < 7; ++i) gradients[i] = std::fma(all[i].high, upstream, all[i].low * upstream);
  return is_certain;
}

}  // namespace cvops::float32
