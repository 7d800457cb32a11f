// The data that both passes of deformable attention work on: the feature rows of one head, and a
// tile of sampling points with their corners and bilinear weights.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/attention/inputs.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

using attention::Cell;
using attention::InPixels;

// The pixel index of a corner outside the map. Its row reads as zeros, so no loop needs a branch.
constexpr int kOutOfBounds = -1;

// Loops over strided rows prefetch this many rows ahead, since the hardware does not follow them.
constexpr int kRowsAhead = 12;
// Loops over points prefetch the corners' rows this many points ahead.
constexpr int kPointsAhead = 6;

// One head's rows, read in place from `value`, where they are M * D elements apart.
template <typename T>
struct StridedRows {
  const T* first;
  int64_t stride;
  const T* zeros;

  CVOPS_INLINE const T* operator[](int pixel) const {
    const T* row = first + pixel * stride;
    return pixel == kOutOfBounds ? zeros : row;
  }
  StridedRows from_channel(int64_t channel) const { return {first + channel, stride, zeros}; }
};

// One head's rows, copied next to each other in the working dtype and padded to whole vectors.
// Strided rows compete for a few cache sets and span many pages, whereas these use the whole cache.
template <typename A>
struct PackedRows {
  A* first;
  int64_t stride;

  CVOPS_INLINE A* operator[](int pixel) const { return as_base_address(first + pixel * stride); }
  PackedRows from_channel(int64_t channel) const { return {first + channel, stride}; }
};

// Owns the memory of PackedRows, with one extra row of zeros in front for kOutOfBounds.
template <typename A>
class PackedHead {
 public:
  PackedHead(int64_t pixels, int64_t channels)
      : channels_(channels),
        stride_(ceil_div(channels, kLanes<A>) * kLanes<A>),
        buffer_((pixels + 1) * stride_) {
    std::fill_n(rows()[kOutOfBounds], stride_, A(0));
  }

  PackedRows<A> rows() const { return {buffer_.data() + stride_, stride_}; }

  void clear(Level level) const { std::fill_n(rows()[level.start], level.area() * stride_, A(0)); }

  template <typename T>
  void pack(int first, int last, const T* source, int64_t source_stride) const {
    for (int pixel = first; pixel < last; ++pixel) {
      A* row = rows()[pixel];
      prefetch(source + (pixel + kRowsAhead) * source_stride, channels_);
      if (stride_ > channels_) store(row + stride_ - kLanes<A>, Vector<A>{});
      convert(source + pixel * source_stride, row, channels_);
    }
  }

  template <typename T>
  void unpack(Level level, T* target, int64_t target_stride) const {
    for (int pixel = level.start; pixel < level.end(); ++pixel) {
      prefetch(target + (pixel + kRowsAhead) * target_stride, channels_);
      convert(rows()[pixel], target + pixel * target_stride, channels_);
    }
  }

 private:
  int64_t channels_, stride_;
  Buffer<A> buffer_;
};

// A cursor over four arrays, one per corner, each with an element per point (a structure of
// arrays). `++` moves to the next point, and `[corner]` reads the current one.
template <typename Element>
struct CornerArrays {
  Element* point;
  int64_t stride;

  CVOPS_INLINE Element& operator[](int corner) const { return point[corner * stride]; }
  CVOPS_INLINE CornerArrays operator+(int64_t points) const { return {point + points, stride}; }
  CVOPS_INLINE void operator++() { ++point; }
};

// The sampling points of some consecutive queries of one head, on some consecutive levels. They are
// copied into flat arrays, so that their geometry is computed in full SIMD vectors for any L and P.
template <typename A>
class PointTile {
 public:
  // A tile is long enough to prefetch within, and short enough to leave most of L1 free.
  static constexpr int64_t kPoints = 256;

  const int64_t points_per_query, max_queries, capacity;
  int64_t queries = 0;

  PointTile(const Inputs& in, int first_level, int last_level)
      : points_per_query((last_level - first_level) * in.points),
        max_queries(std::max<int64_t>(
            1, std::min(in.queries, kPoints / std::max<int64_t>(points_per_query, 1)))),
        capacity(max_queries * points_per_query),
        in_(in),
        first_level_(first_level),
        integers_(kIntegerArrays * capacity + kPointsAhead),
        floats_(kFloatArrays * capacity + (in.taps         ? 2 * points_per_query
                                           : in.references ? 4 * capacity
                                                           : 0)) {
    // The prefetches look past the last point, so every index must be initialised.
    std::fill_n(pixels().point, kCorners * capacity + kPointsAhead, kOutOfBounds);
    for (int64_t i = 0; i < points_per_query; ++i) {
      const Level level = in.level(first_level + i / in.points);
      for (int64_t point = i; point < capacity; point += points_per_query) {
        heights()[point] = level.height;
        widths()[point] = level.width;
        starts()[point] = level.start;
        if (in.references) sizes()[2 * point] = level.width, sizes()[2 * point + 1] = level.height;
      }
      if (const Taps* taps = in.taps) {
        from_centre()[2 * i] = taps->x.from_centre(taps->window_index(i) / taps->y.taps);
        from_centre()[2 * i + 1] = taps->y.from_centre(taps->window_index(i) % taps->y.taps);
      }
    }
  }

  int64_t size() const { return queries * points_per_query; }

  // Each point's attention weight, which is zero if the point is outside its map.
  A* weights() const { return &floats_[2 * capacity]; }
  // Each corner's pixel index (or kOutOfBounds), and its bilinear weight.
  CornerArrays<int> pixels() const { return {&integers_[3 * capacity], capacity}; }
  CornerArrays<A> bilinear_weights() const { return {&floats_[3 * capacity], capacity}; }
  // The dot products <grad_output row, corner's row>, as (points, corners).
  A* dots() const { return &floats_[(3 + kCorners) * capacity]; }

  // Loads the points of `count` queries of a head, or of as many as fit, and finds their corners. G
  // is the type in which the locations and weights are stored.
  template <typename G>
  CVOPS_NOINLINE void read(int64_t head, int64_t first_query, int64_t count) {
    queries = std::min(count, max_queries);
    first_ = in_.first_point(head, first_query, first_level_);
    copy_in(in_.locations.data<G>() + first_.location, in_.location_strides.query, locations(), 2);
    copy_in(in_.weights.data<G>() + first_.weight, in_.weight_strides.query, weights(), 1);
    if (in_.references) offsets_to_locations(head / in_.heads * in_.queries + first_query);
    if (!in_.taps) return find_corners<false>();
    offsets_to_tap_positions(*in_.taps, first_query);
    find_corners<true>();
  }

  // Turns dots() into the points' gradients and stores those. Either pointer may be null.
  template <typename G>
  CVOPS_NOINLINE void write_gradients(G* grad_locations, G* grad_weights) {
    in_.taps ? differentiate<true>(in_.taps->scale) : differentiate<false>(0);
    if (in_.references && grad_locations) differentiate_offsets();
    if (grad_locations) {
      copy_out(locations(), grad_locations + first_.location, in_.location_strides.query, 2);
    }
    if (grad_weights)
      copy_out(weights(), grad_weights + first_.weight, in_.weight_strides.query, 1);
  }

 private:
  static constexpr int kIntegerArrays = 3 + kCorners, kFloatArrays = 3 + 2 * kCorners;

  int* heights() const { return &integers_[0]; }
  int* widths() const { return &integers_[capacity]; }
  int* starts() const { return &integers_[2 * capacity]; }
  A* locations() const { return &floats_[0]; }

  // For DCNv3/v4: each tap's (x, y) distance from the centre of the window.
  A* from_centre() const { return &floats_[kFloatArrays * capacity]; }

  // For the fused op: the (x, y) centre of each point's reference, and the size of its box, or of
  // its level if the reference is a point.
  A* centres() const { return &floats_[kFloatArrays * capacity]; }
  A* sizes() const { return centres() + 2 * capacity; }

  template <typename G>
  CVOPS_INLINE void copy_in(const G* source, int64_t stride, A* target,
                            int values_per_point) const {
    const int64_t length = values_per_point * points_per_query, ahead = max_queries * stride;
    for (int64_t query = queries; query > 0; --query, source += stride, target += length) {
      prefetch(source + ahead, length);
      convert(source, target, length);
    }
  }

  template <typename G>
  CVOPS_INLINE void copy_out(const A* source, G* target, int64_t stride,
                             int values_per_point) const {
    const int64_t length = values_per_point * points_per_query, ahead = max_queries * stride;
    for (int64_t query = queries; query > 0; --query, source += length, target += stride) {
      prefetch(target + ahead, length);
      convert(source, target, length);
    }
  }

  // For DCNv3/v4: replaces each offset by its tap's position in pixels.
  CVOPS_NOINLINE void offsets_to_tap_positions(const Taps& taps, int64_t first_query) {
    int row = first_query / taps.output_width, column = first_query % taps.output_width;
    const A scale = taps.scale, *grid = from_centre();
    const int64_t length = 2 * points_per_query;
    A* xy = locations();
    for (int64_t query = queries; query > 0; --query, xy += length) {
      const A x = taps.x.window_centre(column), y = taps.y.window_centre(row);
      CVOPS_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < length; i += 2) {
        xy[i] = attention::tap_position(x, grid[i], xy[i], scale);
        xy[i + 1] = attention::tap_position(y, grid[i + 1], xy[i + 1], scale);
      }
      if (++column == taps.output_width) column = 0, ++row;
    }
  }

  // For the fused op: replaces each offset by its location. Queries count through the whole batch.
  CVOPS_NOINLINE void offsets_to_locations(int64_t first_query) {
    const bool are_boxes = in_.references.columns == 4;
    const int64_t points = in_.points, count = 2 * size();
    A *xy = locations(), *centre = centres(), *extent = sizes();
    for (int64_t query = first_query, i = 0; i < count; ++query) {
      const A* row = in_.references.template row<A>(query * in_.levels + first_level_);
      for (const int64_t end = i + 2 * points_per_query; i < end; row += in_.references.columns) {
        for (int64_t remaining = points; remaining > 0; --remaining, i += 2) {
          std::memcpy(centre + i, row, 2 * sizeof(A));
          if (are_boxes) std::memcpy(extent + i, row + 2, 2 * sizeof(A));
        }
      }
    }
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      xy[i] = are_boxes ? attention::location_from_box(centre[i], xy[i], extent[i], A(points))
                        : attention::location_from_point(centre[i], xy[i], extent[i]);
    }
  }

  // Replaces the gradient of each location by that of its offset. A zero stays zero, even if the
  // box's size is infinite or NaN.
  CVOPS_NOINLINE void differentiate_offsets() {
    const bool are_boxes = in_.references.columns == 4;
    const int64_t count = 2 * size();
    const A per_size = A(0.5) / A(in_.points), *extent = sizes();
    A* xy = locations();
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i)
      xy[i] = zero_unless(xy[i] != 0, are_boxes ? xy[i] * extent[i] * per_size : xy[i] / extent[i]);
  }

  template <bool AreInPixels>
  CVOPS_INLINE static Cell<A> cell_of(const A* xy, int height, int width) {
    if constexpr (AreInPixels) return {InPixels{}, xy[0], xy[1], height, width};
    return {xy[0], xy[1], height, width};
  }

  // Fills pixels() and bilinear_weights() from the locations.
  template <bool AreInPixels>
  CVOPS_NOINLINE void find_corners() {
    const int *height = heights(), *width = widths(), *start = starts();
    const A* xy = locations();
    A* weight = weights();
    const CornerArrays<A> bilinear_weight = bilinear_weights();
    const CornerArrays<int> pixel = pixels();
    const int64_t count = size();
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const Cell<A> cell = cell_of<AreInPixels>(xy + 2 * i, height[i], width[i]);
      const int top_left = start[i] + cell.row * width[i] + cell.column;
      weight[i] = zero_unless(cell.inside, weight[i]);
      for (int corner = 0; corner < kCorners; ++corner) {
        const int corner_pixel = top_left + corner / 2 * width[i] + corner % 2;
        (pixel + i)[corner] =
            cell.has_corner(corner, height[i], width[i]) ? corner_pixel : kOutOfBounds;
        (bilinear_weight + i)[corner] =
            attention::bilinear_weight(corner, cell.frac_y, cell.frac_x);
      }
    }
  }

  // Replaces each location and weight by its gradient.
  template <bool AreInPixels>
  CVOPS_NOINLINE void differentiate(A offset_scale) {
    const int *height = heights(), *width = widths();
    const A* dot = dots();
    A *xy = locations(), *weight = weights();
    const int64_t count = size();
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const Cell<A> cell = cell_of<AreInPixels>(xy + 2 * i, height[i], width[i]);
      const attention::PointGradient<A> gradient(cell, AreInPixels ? offset_scale : A(height[i]),
                                                 AreInPixels ? offset_scale : A(width[i]),
                                                 weight[i], dot + kCorners * i);
      xy[2 * i] = gradient.x;
      xy[2 * i + 1] = gradient.y;
      weight[i] = gradient.weight;
    }
  }

  const Inputs& in_;
  const int first_level_;
  PointIndex first_{};
  Buffer<int> integers_;
  Buffer<A> floats_;
};

}  // namespace cvops::cpu
