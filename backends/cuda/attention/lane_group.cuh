// How a lane group processes one batch of sampling points.
//
// A lane group is the Layout::kLanes consecutive lanes that serve one query and head. Each lane
// first locates a different point, so that no geometry is computed twice. The group then takes
// those points in turn: the point's lane broadcasts it by shuffles, and all lanes load their
// channels of its corners.
#pragma once

#include "cuda/attention/problem.cuh"

namespace cvops::cuda {

// The point that one lane has located in the current batch.
template <typename A>
struct LanePoint {
  unsigned row;     // This is query * heads + head, within the image.
  bool active;      // A group with no query is inactive, but still joins its warp's shuffles.
  int first_point;  // This is the index of lane 0's point within the query.
  Level level;      // A lane without a point has an empty level, and so adds nothing.
  Cell<A> cell;
  A weight;
};

// The addresses of a point's four corner rows, packed into two words that are cheap to shuffle.
struct CornerOffsets {
  unsigned top_left;        // This counts packs from the head's first row.
  unsigned width_and_mask;  // The low four bits say which corners are inside the map.

  template <typename Layout, typename A>
  __device__ static CornerOffsets of(const Sizes& p, const LanePoint<A>& located) {
    const auto [height, width, start] = located.level;
    unsigned word = unsigned(width) << kCorners;
    for (int c = 0; c < kCorners; ++c) word |= located.cell.has_corner(c, height, width) << c;
    return {
        (start + located.cell.row * width + located.cell.column) * (p.row_stride / Layout::kWidth),
        word};
  }

  template <typename Layout>
  __device__ __forceinline__ CornerOffsets shuffle(int lane) const {
    return {Layout::shuffle(top_left, lane), Layout::shuffle(width_and_mask, lane)};
  }

  // Corners outside the map read as zeros, as do all corners for a lane beyond the last channel.
  template <typename T, int Width>
  __device__ __forceinline__ void load(const Sizes& p, const T* first, bool has_channels,
                                       Pack<T, Width> (&rows)[kCorners]) const {
    using Row = Pack<T, Width>;
    const unsigned step = p.row_stride / Width;
    const unsigned bottom_left = top_left + (width_and_mask >> kCorners) * step;
    const unsigned mask = has_channels ? width_and_mask : 0;
    for (int c = 0; c < kCorners; ++c) {
      const unsigned offset = (c / 2 ? bottom_left : top_left) + c % 2 * step;
      rows[c] = Row::load_if(mask & 1 << c, Row::at(first, offset));
    }
  }
};

// What is loaded in place of a row that does not exist.
__device__ const uint4 kZeroPack = {};

// Does the job of CornerOffsets in fewer instructions, since its loads need no predicates and no
// zeroed registers. A corner outside the map is replaced by its neighbour inside, and a point
// outside the map by pixel 0. The caller must allow for that.
struct ClampedCorners {
  static constexpr unsigned kHasTwoColumns = 1, kIsInside = 2, kFlagBits = 2;
  unsigned top_left;  // This counts packs from the head's first row.
  unsigned word;      // Above the flags is the number of pixels to the bottom left corner.

  // Returns whether a cell's two rows, or its two columns, are both on the map.
  __device__ static bool has_both(int first, int side) { return unsigned(first) < side - 1u; }

  template <typename Layout, typename A>
  __device__ static ClampedCorners of(const Sizes& p, const LanePoint<A>& located) {
    const auto [height, width, start] = located.level;
    const Cell<A>& cell = located.cell;
    const unsigned pixel = start + max(cell.row, 0) * width + max(cell.column, 0);
    const unsigned word = (has_both(cell.row, height) ? width << kFlagBits : 0) + kIsInside +
                          has_both(cell.column, width);
    return {cell.inside ? pixel * (p.row_stride / Layout::kWidth) : 0, cell.inside ? word : 0};
  }

  template <typename Layout>
  __device__ __forceinline__ ClampedCorners shuffle(int lane) const {
    return {Layout::shuffle(top_left, lane), Layout::shuffle(word, lane)};
  }

  template <typename T, int Width>
  __device__ __forceinline__ void load(const Sizes& p, const T* first,
                                       Pack<T, Width> (&rows)[kCorners]) const {
    using Row = Pack<T, Width>;
    const unsigned step = p.row_stride / Width, right = (word & kHasTwoColumns) * step;
    const unsigned bottom_left = top_left + (word >> kFlagBits) * step;
    for (int c = 0; c < kCorners; ++c)
      rows[c] = Row::load(Row::at(first, (c / 2 ? bottom_left : top_left) + c % 2 * right));
  }
};

// Adds weight * bilinear sample to `sums`. `top` is weight * (1 - frac_y), and `bottom` is weight *
// frac_y.
template <typename Row, int Width>
__device__ __forceinline__ void add_sample(const Row (&rows)[kCorners], float frac_x, float top,
                                           float bottom, float (&sums)[Width]) {
  for (int c = 0; c < kCorners; ++c) {
    const float factor = (c / 2 ? bottom : top) * (c % 2 ? frac_x : 1 - frac_x);
    for (int i = 0; i < Width; ++i) sums[i] += factor * rows[c][i];
  }
}

// Calls body(lane) for each lane that has one of the `remaining` points. The loop is unrolled and
// tests for the end only at some lanes, so it may also visit lanes without a point. ExitsEarly adds
// a test after the first lane, since a 3 x 3 window leaves one tap for the last batch.
template <typename Layout, bool ExitsEarly = false, typename Body>
__device__ __forceinline__ void for_each_lane(int remaining, Body body) {
#pragma unroll
  for (int lane = 0; lane < Layout::kLanes; ++lane) {
    // In a large group, the test also stops the compiler hoisting more loads than fit in registers.
    const bool checks_end =
        ExitsEarly ? lane == 1 || lane % 4 == 0 : Layout::kLanes > 4 && lane % 2 == 0;
    if (checks_end && lane >= remaining) break;
    body(lane);
  }
}

// Adds the weighted samples of the group's current points to this lane's channels of `sums`.
template <typename Layout, bool ExitsEarly = false, typename T, typename A>
__device__ __forceinline__ void add_by_shuffles(const Sizes& p, const LanePoint<A>& located,
                                                const T* value, bool has_channels,
                                                A (&sums)[Layout::kWidth]) {
  const CornerOffsets corners = CornerOffsets::of<Layout>(p, located);
  for_each_lane<Layout, ExitsEarly>(p.points_per_query - located.first_point, [&](int lane) {
    Pack<T, Layout::kWidth> rows[kCorners];
    corners.shuffle<Layout>(lane).load(p, value, has_channels, rows);
    const A frac_x = Layout::shuffle(located.cell.frac_x, lane);
    if constexpr (std::is_same_v<A, double>) {
      // float64 serves to check results, so it rounds after each step as plain PyTorch does.
      const A frac_y = Layout::shuffle(located.cell.frac_y, lane);
      A sample = 0;
      for (int c = 0; c < kCorners; ++c) {
        sample += rounded_product(attention::bilinear_weight(c, frac_y, frac_x), rows[c][0]);
      }
      sums[0] += rounded_product(Layout::shuffle(located.weight, lane), sample);
    } else {
      const A top = Layout::shuffle(located.weight * (1 - located.cell.frac_y), lane);
      const A bottom = Layout::shuffle(located.weight * located.cell.frac_y, lane);
      add_sample(rows, frac_x, top, bottom, sums);
    }
  });
}

// The dot products of a query's grad_output row with the rows of a point's four corners.
template <typename A>
struct CornerDots {
  A of[kCorners] = {};
};

// A butterfly reduce-scatter over Span lanes. part_of(i) returns this lane's partial dot products
// for point i, and lane i ends with the complete ones. At each step, two lanes exchange the halves
// that the other will keep. That takes Span - 1 shuffles per corner, where reducing each point
// separately would take Span * log2(Span).
template <int Span, typename PartOf>
__device__ __forceinline__ auto reduce_scatter(int first, PartOf part_of) {
  if constexpr (Span == 1) {
    return part_of(first);
  } else {
    auto dots = reduce_scatter<Span / 2>(first, part_of);
    const auto upper = reduce_scatter<Span / 2>(first + Span / 2, part_of);
    const bool owns_upper = threadIdx.x & Span / 2;
    for (int c = 0; c < kCorners; ++c) {
      const auto kept = owns_upper ? upper.of[c] : dots.of[c];
      const auto given = owns_upper ? dots.of[c] : upper.of[c];
      dots.of[c] = kept + __shfl_xor_sync(kFullMask, given, Span / 2);
    }
    return dots;
  }
}

// Returns the corner dot products of this lane's point, over all channels. With Clamps, `value`
// must have pixels, and its rows must fill the lanes.
template <typename Layout, bool ExitsEarly = false, bool Clamps = false, typename T, typename A>
__device__ __forceinline__ CornerDots<A> corner_dots(const Sizes& p, const LanePoint<A>& located,
                                                     const T* value, const T* grad_output) {
  using Row = Pack<T, Layout::kWidth>;
  using Corners = std::conditional_t<Clamps, ClampedCorners, CornerOffsets>;
  const Corners corners = Corners::template of<Layout>(p, located);
  CornerDots<A> dots;
#pragma unroll 1
  for (int base = 0; base < p.channels; base += Layout::kChannels) {
    const int channel = base + Layout::lane() * Layout::kWidth;
    const bool has_channels = channel < p.channels;
    const Row grad = Row::load_if(has_channels, grad_output + (located.row * p.channels + channel));
    const CornerDots<A> more = reduce_scatter<Layout::kLanes>(0, [&](int lane) {
      CornerDots<A> part;
      if (ExitsEarly && located.first_point + lane >= p.points_per_query) return part;
      Row rows[kCorners];
      const Corners point = corners.template shuffle<Layout>(lane);
      if constexpr (Clamps) {
        point.load(p, value + channel, rows);
      } else {
        point.load(p, value + channel, has_channels, rows);
      }
      for (int c = 0; c < kCorners; ++c) {
        for (int i = 0; i < Layout::kWidth; ++i) part.of[c] += grad[i] * rows[c][i];
      }
      return part;
    });
    for (int c = 0; c < kCorners; ++c) dots.of[c] += more.of[c];
  }
  for (int c = 0; c < kCorners && Clamps; ++c)
    dots.of[c] = zero_unless(located.cell.has_corner(c, located.level.height, located.level.width),
                             dots.of[c]);
  return dots;
}

}  // namespace cvops::cuda
