// What a group of lanes does in a round: each has located one point, and now they read the rows of
// all those points together.
#pragma once

#include "cuda/attention/problem.cuh"

namespace cvops::cuda {

// One lane's part in a round.
template <typename A>
struct LanePoint {
  unsigned row;     // query * heads + head
  bool active;      // a group with no query left stays, for its warp's shuffles
  int first_point;  // the point of lane 0
  Level level;      // empty for a lane without a point, which so adds nothing
  Cell<A> cell;
  A weight;
};

// Where a point's four rows are, in two words that are cheap to pass between lanes.
struct CornerOffsets {
  unsigned top_left;        // in packs, from the head's first row
  unsigned width_and_mask;  // a low bit for each corner that is on the map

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

  // Corners off the map read as zeros, and so does everything for a lane beyond the last channel.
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

// sums += weight * sample. `top` and `bottom` are the weight's parts in the two rows of pixels.
template <typename Row, int Width>
__device__ __forceinline__ void add_sample(const Row (&rows)[kCorners], float frac_x, float top,
                                           float bottom, float (&sums)[Width]) {
  for (int c = 0; c < kCorners; ++c) {
    const float factor = (c / 2 ? bottom : top) * (c % 2 ? frac_x : 1 - frac_x);
    for (int i = 0; i < Width; ++i) sums[i] += factor * rows[c][i];
  }
}

// Calls body(lane) for the lanes that have one of the `remaining` points, and perhaps for more.
// EndsAtOnce is for a last round that often has one point, as of nine taps.
template <typename Layout, bool ExitsEarly = false, typename Body>
__device__ __forceinline__ void for_each_lane(int remaining, Body body) {
#pragma unroll
  for (int lane = 0; lane < Layout::kLanes; ++lane) {
    // In a long round, this also keeps more loads from moving ahead than there are registers.
    const bool checks_end =
        ExitsEarly ? lane == 1 || lane % 4 == 0 : Layout::kLanes > 4 && lane % 2 == 0;
    if (checks_end && lane >= remaining) break;
    body(lane);
  }
}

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
      // float64 is for checking, so it rounds step by step as plain PyTorch does.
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

template <typename A>
struct CornerDots {
  A of[kCorners] = {};
};

// Every lane has a part of the dots of each of Span points. Sums the parts so that lane i ends with
// point i's: at each step two lanes swap the halves that the other will own. That takes Span - 1
// shuffles a corner, where summing each point alone would take Span * log2(Span).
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

// For this lane's point, the dots of its corners' rows with the query's row of `grad_output`.
template <typename Layout, bool ExitsEarly = false, typename T, typename A>
__device__ __forceinline__ CornerDots<A> corner_dots(const Sizes& p, const LanePoint<A>& located,
                                                     const T* value, const T* grad_output) {
  using Row = Pack<T, Layout::kWidth>;
  const CornerOffsets corners = CornerOffsets::of<Layout>(p, located);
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
      corners.shuffle<Layout>(lane).load(p, value + channel, has_channels, rows);
      for (int c = 0; c < kCorners; ++c) {
        for (int i = 0; i < Layout::kWidth; ++i) part.of[c] += grad[i] * rows[c][i];
      }
      return part;
    });
    for (int c = 0; c < kCorners; ++c) dots.of[c] += more.of[c];
  }
  return dots;
}

}  // namespace cvops::cuda
