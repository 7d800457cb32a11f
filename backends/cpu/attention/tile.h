// What both passes of deformable attention work on: a head's feature rows, and a tile of points.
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

// The pixel number of a corner that is off the map. Its row is all zeros.
constexpr int kOutOfBounds = -1;

// How many rows ahead to prefetch when walking with a stride, which the hardware does not follow.
constexpr int kRowsAhead = 12;
// How many points ahead to prefetch the corners' rows.
constexpr int kPointsAhead = 6;

// One head's rows, read where they lie in value: a row of every head apart.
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

// One head's rows side by side in the working dtype, each padded to whole vectors. Strided rows
// share a few cache sets and span many pages; these use the whole cache.
template <typename A>
struct PackedRows {
  A* first;
  int64_t stride;

  CVOPS_INLINE A* operator[](int pixel) const { return first + pixel * stride; }
  PackedRows from_channel(int64_t channel) const { return {first + channel, stride}; }
};

// The memory for PackedRows.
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

// A cursor over four arrays, one for each corner, that have an element for each point.
template <typename Element>
struct CornerArrays {
  Element* point;
  int64_t stride;

  CVOPS_INLINE Element& operator[](int corner) const { return point[corner * stride]; }
  CVOPS_INLINE CornerArrays operator+(int64_t points) const { return {point + points, stride}; }
  CVOPS_INLINE void operator++() { ++point; }
};

// The points that some consecutive queries of one head place on some consecutive levels. Their
// geometry is worked out together, a vector at a time, whatever the numbers of levels and points.
template <typename A>
class PointTile {
 public:
  // Long enough to prefetch within, and short enough for its arrays to leave most of L1 free.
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
    // Prefetching looks past the last point.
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

  // One for each point; zero for a point outside its map.
  A* weights() const { return &floats_[2 * capacity]; }
  // Each corner's pixel or kOffMap, and its bilinear share.
  CornerArrays<int> pixels() const { return {&integers_[3 * capacity], capacity}; }
  CornerArrays<A> bilinear_weights() const { return {&floats_[3 * capacity], capacity}; }
  // Room for <grad, row> of each corner, a point after another.
  A* dots() const { return &floats_[(3 + kCorners) * capacity]; }

  // Takes the points of `count` queries of a head, or as many as fit. They are stored as G.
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

  // Turns dots() into the points' gradients. Either target may be null.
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

  // Of one query's taps, as (x, y).
  A* from_centre() const { return &floats_[kFloatArrays * capacity]; }

  // For each offset, as (x, y): its reference's centre, and the size of its box or else its level.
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

  // Replaces each offset by its tap's position.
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

  // Replaces each offset by its location. Queries are numbered through the batch.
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

  // Replaces the gradient of each location by its offset's. A wild box leaves zeros.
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
