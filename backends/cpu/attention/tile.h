// What both passes of deformable attention work on: a head's feature rows, and a tile of points.
#pragma once

#include <algorithm>
#include <vector>

#include "common/attention/geometry.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {

using attention::Cell;
using attention::kCorners;
using attention::Level;
using attention::LevelTable;

struct Sizes {
  int64_t batch, pixels, heads, channels, queries, levels, points;

  // value is (N, S, M, D), and locations (N, Q, M, L, P, 2).
  Sizes(const Tensor& value, const Tensor& locations)
      : batch(value.sizes[0]),
        pixels(value.sizes[1]),
        heads(value.sizes[2]),
        channels(value.sizes[3]),
        queries(locations.sizes[1]),
        levels(locations.sizes[3]),
        points(locations.sizes[4]) {}
};

// The pixel number of a corner that is off the map. Its row is all zeros.
constexpr int kOffMap = -1;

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
    return pixel == kOffMap ? zeros : row;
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
    std::fill_n(rows()[kOffMap], stride_, A(0));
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
struct ByCorner {
  Element* point;
  int64_t stride;

  CVOPS_INLINE Element& operator[](int corner) const { return point[corner * stride]; }
  CVOPS_INLINE ByCorner operator+(int64_t points) const { return {point + points, stride}; }
  CVOPS_INLINE void operator++() { ++point; }
};

// The points that some consecutive queries of one head place on some consecutive levels. Their
// geometry is worked out together, a vector at a time, whatever the numbers of levels and points.
template <typename A>
class Tile {
 public:
  // Long enough to prefetch within, and short enough for its arrays to leave most of L1 free.
  static constexpr int64_t kPoints = 256;

  const int64_t points_per_query, max_queries, capacity;
  int64_t queries = 0;

  Tile(const Sizes& sizes, const LevelTable& table, int first_level, int last_level)
      : points_per_query((last_level - first_level) * sizes.points),
        max_queries(std::max<int64_t>(
            1, std::min(sizes.queries, kPoints / std::max<int64_t>(points_per_query, 1)))),
        capacity(max_queries * points_per_query),
        query_stride_(sizes.heads * sizes.levels * sizes.points),
        integers_(kIntegerArrays * capacity + kPointsAhead),
        reals_(kRealArrays * capacity) {
    // Prefetching looks past the last point.
    std::fill_n(pixels().point, kCorners * capacity + kPointsAhead, kOffMap);
    for (int64_t i = 0; i < points_per_query; ++i) {
      const Level level = table[first_level + i / sizes.points];
      for (int64_t point = i; point < capacity; point += points_per_query) {
        heights()[point] = level.height;
        widths()[point] = level.width;
        starts()[point] = level.start;
      }
    }
  }

  int64_t size() const { return queries * points_per_query; }

  // One for each point; zero for a point outside its map.
  A* weights() const { return &reals_[2 * capacity]; }
  // Each corner's pixel or kOffMap, and its bilinear share.
  ByCorner<int> pixels() const { return {&integers_[3 * capacity], capacity}; }
  ByCorner<A> shares() const { return {&reals_[3 * capacity], capacity}; }
  // Room for <grad, row> of each corner, a point after another.
  A* dots() const { return &reals_[(3 + kCorners) * capacity]; }

  // Takes the points of `count` queries, or as many as fit, from the one at `first_point`.
  template <typename G>
  CVOPS_NOINLINE void read(const G* all_locations, const G* all_weights, int64_t first_point,
                           int64_t count) {
    queries = std::min(count, max_queries);
    for (int64_t query = 0; query < queries; ++query) {
      const int64_t from = first_point + query * query_stride_, to = query * points_per_query;
      const int64_t next = from + max_queries * query_stride_;
      prefetch(all_locations + 2 * next, 2 * points_per_query);
      prefetch(all_weights + next, points_per_query);
      convert(all_locations + 2 * from, locations() + 2 * to, 2 * points_per_query);
      convert(all_weights + from, weights() + to, points_per_query);
    }
    locate();
  }

  // Turns dots() into the points' gradients. Either target may be null.
  template <typename G>
  CVOPS_NOINLINE void write_gradients(G* grad_locations, G* grad_weights, int64_t first_point) {
    differentiate();
    for (int64_t query = 0; query < queries; ++query) {
      const int64_t to = first_point + query * query_stride_, from = query * points_per_query;
      const int64_t next = to + max_queries * query_stride_;
      if (grad_locations) {
        prefetch(grad_locations + 2 * next, 2 * points_per_query);
        convert(locations() + 2 * from, grad_locations + 2 * to, 2 * points_per_query);
      }
      if (grad_weights) {
        prefetch(grad_weights + next, points_per_query);
        convert(weights() + from, grad_weights + to, points_per_query);
      }
    }
  }

 private:
  static constexpr int kIntegerArrays = 3 + kCorners, kRealArrays = 3 + 2 * kCorners;

  int* heights() const { return &integers_[0]; }
  int* widths() const { return &integers_[capacity]; }
  int* starts() const { return &integers_[2 * capacity]; }
  A* locations() const { return &reals_[0]; }

  CVOPS_NOINLINE void locate() {
    const int *height = heights(), *width = widths(), *start = starts();
    const A* xy = locations();
    A* weight = weights();
    const ByCorner<A> share = shares();
    const ByCorner<int> pixel = pixels();
    const int64_t count = size();
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const Cell<A> cell(xy[2 * i], xy[2 * i + 1], height[i], width[i]);
      const int top_left = start[i] + cell.row * width[i] + cell.column;
      weight[i] = zero_unless(cell.inside, weight[i]);
      for (int corner = 0; corner < kCorners; ++corner) {
        const int number = top_left + corner / 2 * width[i] + corner % 2;
        (pixel + i)[corner] = cell.has(corner, height[i], width[i]) ? number : kOffMap;
        (share + i)[corner] = attention::share(corner, cell.down, cell.across);
      }
    }
  }

  // Replaces each location and weight by its gradient.
  CVOPS_NOINLINE void differentiate() {
    const int *height = heights(), *width = widths();
    const A* dot = dots();
    A *xy = locations(), *weight = weights();
    const int64_t count = size();
    CVOPS_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) {
      const Cell<A> cell(xy[2 * i], xy[2 * i + 1], height[i], width[i]);
      const attention::PointGradient<A> gradient(cell, height[i], width[i], weight[i],
                                                 dot + kCorners * i);
      xy[2 * i] = gradient.x;
      xy[2 * i + 1] = gradient.y;
      weight[i] = gradient.weight;
    }
  }

  int64_t query_stride_;
  Buffer<int> integers_;
  Buffer<A> reals_;
};

}  // namespace cvops::cpu
