// Convex hulls and the intersection of polygons in float32 instructions, for corners that are
// float32. Plain float32 decides on which side of an edge a corner is, and double words give the
// areas. Whatever the error bounds leave in doubt, the callers compute again in float64.
#pragma once

#include "cuda/polygons/rectangles.h"

namespace cvops::float32 {

// The cross product of two differences of corners, and whether its sign is certain. The differences
// and one product are rounded, so it errs by 3u of one product plus 2u of the other, and a sign can
// be wrong only if the two are nearly equal. The constant is for underflow.
struct Turn {
  float value;
  bool is_certain;

  CVOPS_INLINE Turn(Corner a, Corner b) {
    const float product = rounded_product(a.y, b.x);
    value = std::fma(a.x, b.y, -product);
    is_certain = std::fabs(value) > std::fma(std::fabs(product), 6 * kEpsilon<float>, 0x1p-120f);
  }
};

// The hull that polygons::Hull finds. `count` is 0 if it is in doubt, as it is when points coincide
// or are collinear.
template <int MaxCorners>
struct ConvexHull {
  Corner at[MaxCorners];
  int count;
  uint64_t indices;  // each corner's index among the points, in four bits each

  ConvexHull() = default;
  CVOPS_INLINE explicit ConvexHull(const Corner* points) : count(0), indices(0) {
    Corner corner = points[0];
    int index = 0, ties = 0;
    for (int i = 1; i < MaxCorners; ++i) {
      if ((points[i].y < corner.y) | ((points[i].y == corner.y) & (points[i].x < corner.x)))
        corner = points[i], index = i;
    }
    CVOPS_NO_UNROLL for (unsigned seen = 0; !(seen >> index & 1) && ties == count;) {
      seen |= 1u << index, indices |= uint64_t(index) << 4 * count;
      const Corner from = at[count++] = corner;
      corner = index ? points[0] : points[1], index = index ? 0 : 1;
      Corner best = corner - from;
      // One tie is harmless: that with `from` itself, or that of point 1 with itself.
      for (int i = 1; i < MaxCorners; ++i) {
        const Corner step = points[i] - from;
        const Turn turn(best, step);
        ties += !turn.is_certain;
        if (turn.value < 0) best = step, corner = points[i], index = i;
      }
    }
    if (ties != count) count = 0;
  }

  CVOPS_INLINE int after(int i) const { return i + 1 == count ? 0 : i + 1; }
  CVOPS_INLINE int index_of(int corner) const { return indices >> 4 * corner & 15; }
};

// A signed area, as a sum of cross products, with the sum of their sizes.
//
// A term errs by less than 64u^2 of the size that is given with it. There are at most 29 terms (13
// edges and 16 crossings), and adding one errs by 6u^2 of all the sizes. So twice the area errs by
// less than 256u^2 = 2^-40 of them.
struct AreaSum {
  DoubleWord twice{};
  float sizes = 0;

  CVOPS_INLINE void add(DoubleWord term, float size) {
    twice = normalised(twice + term), sizes += size;
  }
  CVOPS_INLINE DoubleWord value() const { return scaled(twice, 0.5f); }
  CVOPS_INLINE float error() const { return 0x1p-41f * sizes; }
  CVOPS_INLINE float sign() const { return std::copysign(1.0f, twice.high); }
  CVOPS_INLINE DoubleWord magnitude() const { return scaled(twice, sign() / 2); }
  // Returns whether it is fit for `divide`, and far from underflow and overflow.
  CVOPS_INLINE bool is_accurate() const {
    const float area = std::fabs(value().high);
    return (error() <= kTolerance / 4 * area) & (area >= 0x1p-64f) & (area <= 0x1p64f);
  }
};

CVOPS_INLINE AreaSum area_of(const Corner (&quadrilateral)[4]) {
  const WideVector a = exact_difference(quadrilateral[2], quadrilateral[0]),
                   b = exact_difference(quadrilateral[3], quadrilateral[1]);
  return {normalised(a.cross(b)), size_of(a) * size_of(b)};
}

// The areas of a polygon, of a quadrilateral and of their intersection.
struct Areas {
  AreaSum first, second, shared;
  bool is_certain;

  CVOPS_INLINE bool are_disjoint() const { return shared.sizes == 0; }
  CVOPS_INLINE DoubleWord intersection() const {
    return scaled(shared.value(), first.sign() * second.sign());
  }
  CVOPS_INLINE DoubleWord united() const {
    return first.magnitude() + second.magnitude() - intersection();
  }

  // Sets the IoU, or the IoF if `of_union` is false, and returns whether it is certain.
  CVOPS_INLINE bool overlap(bool of_union, float& ratio) const {
    ratio = 0;
    return is_certain && (are_disjoint() || divide(intersection(), shared.error(),
                                                   of_union ? united() : first.magnitude(), ratio));
  }
};

// Where an edge of the polygon crosses one of the quadrilateral.
struct Crossing {
  float sign;       // the change in the quadrilateral's winding number, 1 or -1
  DoubleWord rest;  // the fraction of the edge that is after the crossing
  float error;      // a bound on the error of `rest`
};

// Measures the polygon `a`, of `count` corners, against `b`. For each edge i of `a` it calls
// on_edge(i, the winding number of `b` at its start), and then on_crossing(i, crossing).
//
// By Green's theorem, twice the integral of the product of the two winding numbers is the integral
// of p x dp along each outline, weighted by the other's winding number. Each edge counts in full,
// with the weight at its start, and a crossing at X corrects the rest of both edges, to their ends
// q and s, by X x q - X x s. The origin is a[0]. Which edges cross follows from the sides of the
// corners, and all is in doubt unless each of those is certain.
//
// Between nearly parallel edges e and f, X slides along e by a fraction of about u^2 |f| (|e| +
// |f|) / |e x f|. The area does not suffer, because the slide is multiplied by e x (s - q), which
// is at most |e x f|.
template <typename OnEdge, typename OnCrossing>
CVOPS_INLINE Areas measure(const Corner* a, int count, const Corner (&b)[4], const OnEdge& on_edge,
                           const OnCrossing& on_crossing) {
  // A mask has a byte for each corner of `b`, or for the edge that starts there.
  constexpr unsigned kOnes = 0x01010101, kBias = 16 * kOnes;
  const auto following = [](unsigned mask) { return mask >> 8 | mask << 24; };
  const auto corner_of = [&](unsigned bit) {
    const auto either = [](bool first, Corner p, Corner q) {
      return Corner{first ? p.x : q.x, first ? p.y : q.y};
    };
    return either(bit & 0x101, either(bit & 1, b[0], b[1]), either(bit & 0x10000, b[2], b[3]));
  };
  Areas areas{{}, area_of(b), {}, true};
  const auto left_turns = [&](const auto& turn_of) {
    unsigned mask = 0;
    for (int j = 0; j < 4; ++j) {
      const Turn turn = turn_of(j);
      areas.is_certain &= turn.is_certain;
      if (turn.value > 0) mask |= 1u << 8 * j;
    }
    return mask;
  };
  // These are the edges of `b` that a point is to the left of, and the corners that it is above.
  const auto left_of = [&](Corner p) {
    return left_turns([&](int j) { return Turn(b[j] - p, b[(j + 1) % 4] - b[j]); });
  };
  const auto above = [&](Corner p) {
    unsigned mask = 0;
    for (int j = 0; j < 4; ++j) {
      if (p.y > b[j].y) mask |= 1u << 8 * j;
    }
    return mask;
  };

  const Corner origin = a[0];
  Corner p = origin;
  WideVector from{};
  unsigned p_left = left_of(p), p_above = above(p), windings_of_a = kBias;
  // A winding number counts the edges that rise past a point on its right, less those that fall.
  int winding = int((p_above & ~following(p_above) & p_left) * kOnes >> 24) -
                int((~p_above & following(p_above) & ~p_left) * kOnes >> 24);
  CVOPS_NO_UNROLL for (int i = 0; i < count; ++i) {
    const Corner q = a[i + 1 == count ? 0 : i + 1];
    const unsigned q_left = left_of(q), q_above = above(q),
                   on_left = left_turns([&](int j) { return Turn(q - p, b[j] - q); });
    windings_of_a += (~p_above & q_above & on_left) - (p_above & ~q_above & ~on_left);
    const WideVector to = exact_difference(q, origin);
    const DoubleWord term = from.cross(to);
    const float size = size_of(from) * size_of(to);
    areas.first.add(term, size);
    areas.shared.add(scaled(term, winding), size * std::fabs(float(winding)));
    on_edge(i, winding);
    unsigned crossed = (p_left ^ q_left) & (on_left ^ following(on_left));
    CVOPS_NO_UNROLL for (; crossed; crossed &= crossed - 1) {
      const unsigned bit = crossed & (0 - crossed);
      const Corner s = corner_of(bit << 8 | bit >> 24);
      const WideVector e = exact_difference(q, p), f = exact_difference(s, corner_of(bit)),
                       between = exact_difference(s, q);
      const DoubleWord per_turn = reciprocal(f.cross(e)),
                       rest = normalised(normalised(between.cross(f)) * per_turn);
      const float sign = q_left & bit ? 1 : -1, both = size_of(e) + size_of(f);
      areas.shared.add(scaled(between.cross(to - e * rest), sign), both * (both + size_of(to)));
      winding += q_left & bit ? 1 : -1;
      on_crossing(
          i, Crossing{sign, rest,
                      2 * kEpsilon<DoubleWord> * size_of(f) * both * std::fabs(per_turn.high)});
    }
    p = q, from = to, p_left = q_left, p_above = q_above;
  }
  if (windings_of_a != kBias) {
    for (int j = 0; j < 4; ++j) {
      const WideVector r = exact_difference(b[j], origin),
                       s = exact_difference(b[(j + 1) % 4], origin);
      const float weight = int(windings_of_a >> 8 * j & 255) - 16;
      areas.shared.add(scaled(r.cross(s), weight), size_of(r) * size_of(s) * std::fabs(weight));
    }
  }
  areas.is_certain &= areas.first.is_accurate() & areas.second.is_accurate();
  return areas;
}

CVOPS_INLINE Areas measure(const Corner* a, int count, const Corner (&b)[4]) {
  return measure(a, count, b, [](int, int) {}, [](int, const Crossing&) {});
}

// Sets the GIoU of the hull of the first nine points with the quadrilateral of the last four, and
// its derivative by the nine. Returns whether they are certain.
CVOPS_INLINE bool giou_of(const Corner (&points)[13], float& giou, Corner (&gradient)[9]) {
  const ConvexHull<9> hull(points);
  const ConvexHull<13> enclosing_hull(points);
  if (!hull.count || !enclosing_hull.count) return false;
  // For each edge, these are twice the shares of its normal that its two corners get in the
  // derivative of the intersection. polygons::differentiate_intersection_area explains them.
  DoubleWord at_start[9], at_end[9];
  bool is_sharp = true;
  const Areas areas = measure(hull.at, hull.count, {points[9], points[10], points[11], points[12]},
                              [&](int i, int winding) {
    at_start[i] = at_end[i] = DoubleWord(winding);
  }, [&](int i, const Crossing& crossing) {
    const DoubleWord square = scaled(crossing.rest * crossing.rest, crossing.sign);
    at_start[i] = at_start[i] + square;
    at_end[i] = at_end[i] + (scaled(crossing.rest, 2 * crossing.sign) - square);
    is_sharp &= crossing.error <= kTolerance;
  });
  AreaSum enclosing;
  CVOPS_NO_UNROLL for (int i = 2; i < enclosing_hull.count; ++i) {
    const WideVector p = exact_difference(enclosing_hull.at[i - 1], enclosing_hull.at[0]),
                     q = exact_difference(enclosing_hull.at[i], enclosing_hull.at[0]);
    enclosing.add(p.cross(q), size_of(p) * size_of(q));
  }
  float iou;
  if (!(areas.overlap(true, iou) & is_sharp & enclosing.is_accurate()) ||
      !(areas.intersection() < areas.united()))
    return false;

  const DoubleWord united = normalised(areas.united()), per_union = reciprocal(united),
                   per_enclosing = reciprocal(enclosing.value());
  const DoubleWord ratio = areas.intersection() * per_union, filled = united * per_enclosing;
  giou = rounded(ratio + filled + -1.0f);
  const DoubleWord by_union = normalised(per_enclosing - ratio * per_union),
                   by_shared = normalised(scaled(per_union - by_union, areas.second.sign())),
                   by_enclosing = normalised(-(filled * per_enclosing));
  // Each sum is a quarter turn from twice the derivative.
  WideVector sums[9] = {};
  float longest = 0, largest = 0;
  CVOPS_NO_UNROLL for (int i = 0; i < hull.count; ++i) {
    const WideVector edge = exact_difference(hull.at[hull.after(i)], hull.at[i]);
    longest = max_of(longest, size_of(edge));
    WideVector &start = sums[hull.index_of(i)], &end = sums[hull.index_of(hull.after(i))];
    start = start + edge * (at_start[i] * by_shared + by_union);
    end = end + edge * (at_end[i] * by_shared + by_union);
  }
  CVOPS_NO_UNROLL for (int i = 0, before = enclosing_hull.count - 1; i < enclosing_hull.count;
                       before = i++) {
    const int index = enclosing_hull.index_of(i);
    if (index >= 9) continue;
    sums[index] = sums[index] + exact_difference(enclosing_hull.at[enclosing_hull.after(i)],
                                                 enclosing_hull.at[before]) *
                                    by_enclosing;
  }
  for (int i = 0; i < 9; ++i) {
    gradient[i] = {rounded(sums[i].y) / 2, -rounded(sums[i].x) / 2};
    largest = max_of(largest, size_of(gradient[i]));
  }
  // The terms nearly cancel if the hull surrounds a far smaller quadrilateral.
  return largest >= 0x1p-14f * longest * (areas.are_disjoint() ? per_enclosing : per_union).high;
}

// The rectangle around some points that has a side along `edge`, in units of that edge's length.
template <typename Number>
struct Calipers {
  Vector<Number> low{}, high{};
  Number per_square;  // 1 / |edge|^2

  Calipers() = default;
  // The first point is the origin.
  CVOPS_INLINE Calipers(Vector<Number> edge, const WideVector (&points)[9])
      : per_square(reciprocal(edge.dot(edge))) {
    for (int k = 1; k < 9; ++k) {
      const Vector<Number> p = edge.to_frame(as<Number>(points[k]));
      low = {lesser(low.x, p.x), lesser(low.y, p.y)};
      high = {greater(high.x, p.x), greater(high.y, p.y)};
    }
  }
  CVOPS_INLINE Number area() const { return (high.x - low.x) * per_square * (high.y - low.y); }
};

// Sets the corners that min_area_polygons gives, and returns whether they are certain.
//
// With R the largest distance from the first point, a projection errs by 4eR, and an area by less
// than 128eR^2, where e is kEpsilon. Plain float32 shortlists the edges whose rectangles may be
// within 2^-16 of the least. No other edge can affect the choice, since nine edges cannot bridge
// that in steps of 1e-6. Double words then choose among them, and there is seldom more than one.
CVOPS_INLINE bool smallest_rectangle(const Corner (&points)[9], Corner (&corners)[4]) {
  const ConvexHull<9> hull(points);
  WideVector offsets[9] = {};
  float reach = 0, areas[9], least = INFINITY;
  for (int k = 1; k < 9; ++k) {
    offsets[k] = exact_difference(points[k], points[0]);
    reach = max_of(reach, size_of(offsets[k]));
  }
  bool is_certain = (hull.count > 0) & is_moderate(reach);
  CVOPS_NO_UNROLL for (int i = 0; i < hull.count; ++i) {
    const Corner edge = hull.at[hull.after(i)] - hull.at[i];
    least = min_of(least, areas[i] = Calipers<float>(edge, offsets).area());
    is_certain &= size_of(edge) >= 0x1p-40f;
  }
  if (!is_certain) return false;
  const float scale = 128 * reach * reach,
              limit = least * (1 + 0x1p-16f) + 3 * kEpsilon<float> * scale;
  unsigned shortlist = 0;
  for (int i = 0; i < 9; ++i) shortlist |= unsigned(i < hull.count && areas[i] <= limit) << i;

  Calipers<DoubleWord> best;
  WideVector direction;
  DoubleWord to_beat{0x1p100f};
  CVOPS_NO_UNROLL for (; shortlist; shortlist &= shortlist - 1) {
    const unsigned bit = shortlist & (0 - shortlist);
    const int i = bit >> 8 ? 8 : !!(bit & 0xaa) + 2 * !!(bit & 0xcc) + 4 * !!(bit & 0xf0);
    WideVector edge = exact_difference(hull.at[hull.after(i)], hull.at[i]);
    if (edge.y.high < 0 || (edge.y.high == 0 && edge.x.high < 0)) edge = {-edge.x, -edge.y};
    if (edge.x.high <= 0) edge = {edge.y, -edge.x};
    const Calipers<DoubleWord> calipers(edge, offsets);
    const DoubleWord area = calipers.area();
    const float gain = rounded(to_beat - area);
    is_certain &= std::fabs(gain) > 2 * kEpsilon<DoubleWord> * scale;
    if (gain > 0) to_beat = area + -1e-6f * rounded(area), best = calipers, direction = edge;
  }
  direction = direction * best.per_square;
  for (int i = 0; i < 4; ++i) {
    const WideVector corner =
        direction.from_frame({i % 3 ? best.low.x : best.high.x, i < 2 ? best.low.y : best.high.y});
    corners[i] = {rounded(corner.x + points[0].x), rounded(corner.y + points[0].y)};
  }
  return is_certain;
}

// Sets whether a point is inside a quadrilateral by the even-odd rule, and returns whether that is
// certain, which it is unless the point is about on the line of an edge.
CVOPS_INLINE bool locate(const float (&corners)[8], Corner p, bool& is_inside) {
  bool is_certain = true;
  is_inside = false;
  for (int i = 0; i < 8; i += 2) {
    const Corner a = Corner{corners[i], corners[i + 1]} - p,
                 b = Corner{corners[(i + 2) % 8], corners[(i + 3) % 8]} - p;
    const Turn turn(a, b);
    is_certain &= turn.is_certain;
    is_inside ^= ((a.y < 0) != (b.y < 0)) & ((turn.value > 0) == (a.y < 0));
  }
  return is_certain;
}

}  // namespace cvops::float32
