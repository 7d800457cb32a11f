// A wide bounding volume hierarchy (BVH) over a point cloud. Its leaves come from a k-d partition.
// A node has as many children as a SIMD vector has lanes, so one vector operation tests them all.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "cpu/core/simd.h"
#include "cpu/points/kd_partition.h"

namespace cvops::cpu {

template <typename A>
class PointBvh {
 public:
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>;

  // A group is kWidth sibling boxes. A box of level 0 bounds a leaf, and a higher box bounds one
  // group of the level below.
  struct Level {
    int64_t boxes = 0;
    std::vector<V> bounds;       // by group and dimension: the lower, then the upper bounds
    std::vector<int> min_index;  // by box: the smallest index of a point in it
    int64_t groups() const { return ceil_div(boxes, kWidth); }
  };

  // Builds the tree, reusing the previous cloud's memory. Points that are not finite are left out.
  // `may_be_empty` allows empty leaves, which make the higher boxes overlap less.
  void build(const A* points, int count, int64_t num_dims, int leaf_size,
             bool may_be_empty = false) {
    points_ = points, num_dims_ = num_dims;
    const KdPartition<A> leaves(points, count, num_dims, leaf_size, may_be_empty ? kWidth : 0);
    fill_leaves(leaves.indices.data(), leaves.sizes);
    while (levels_.back().boxes > kWidth) add_level();
  }

  int height() const { return levels_.size(); }
  const Level& level(int height) const { return levels_[height]; }
  const A* row(int index) const { return points_ + index * num_dims_; }

  // A packet is kWidth points, stored as one vector for each dimension. A leaf's last packet is
  // padded with NaN points of index -1.
  int64_t first_packet(int64_t leaf) const { return first_packet_[leaf]; }
  const int* indices(int64_t packet) const { return &indices_[packet * kWidth]; }

  CVOPS_INLINE V squared_distances(int64_t packet, const A* query) const {
    const V* values = packets_.data() + packet * num_dims_;
    V sums{};
    for (int64_t c = 0; c < num_dims_; ++c) sums += (values[c] - query[c]) * (values[c] - query[c]);
    return sums;
  }

  // Returns the squared distance from the query to each box of a group. It is rounded in the same
  // steps as squared_distances, and rounding is monotonic, so it is an exact lower bound.
  CVOPS_INLINE V min_distances(const Level& level, int64_t group, const A* query) const {
    const V* bounds = level.bounds.data() + 2 * group * num_dims_;
    V sums{};
    for (int64_t c = 0; c < num_dims_; ++c) {
      const V gap =
          lanewise_max(lanewise_max(bounds[2 * c] - query[c], query[c] - bounds[2 * c + 1]), V{});
      sums += gap * gap;
    }
    return sums;
  }

 private:
  void clear(Level& level, int64_t boxes) const {
    level.boxes = boxes;
    level.bounds.assign(2 * level.groups() * num_dims_, broadcast(A(INFINITY)));
    for (size_t i = 1; i < level.bounds.size(); i += 2) level.bounds[i] = broadcast(A(-INFINITY));
    level.min_index.assign(level.groups() * kWidth, INT_MAX);
  }

  void set_bounds(Level& level, int64_t box, int64_t dim, V low, V high) const {
    V* bounds = &level.bounds[2 * (box / kWidth * num_dims_ + dim)];
    bounds[0][box % kWidth] = -horizontal_max(-low), bounds[1][box % kWidth] = horizontal_max(high);
  }

  void fill_leaves(const int* order, const std::vector<int>& sizes) {
    first_packet_.assign(1, 0);
    for (const int size : sizes)
      first_packet_.push_back(first_packet_.back() + ceil_div(size, kWidth));
    packets_.assign(first_packet_.back() * num_dims_, broadcast(A(NAN)));
    indices_.assign(first_packet_.back() * kWidth, -1);
    levels_.resize(1);
    clear(levels_[0], sizes.size());
    for (size_t leaf = 0; leaf < sizes.size(); order += sizes[leaf++]) {
      if (sizes[leaf] == 0) continue;
      const int64_t first = first_packet_[leaf], last = first_packet_[leaf + 1];
      std::copy_n(order, sizes[leaf], &indices_[first * kWidth]);
      levels_[0].min_index[leaf] = *std::min_element(order, order + sizes[leaf]);
      for (int i = 0; i < sizes[leaf]; ++i) {
        V* packet = packets_.data() + (first + i / kWidth) * num_dims_;
        for (int64_t c = 0; c < num_dims_; ++c) packet[c][i % kWidth] = row(order[i])[c];
      }
      for (int64_t c = 0; c < num_dims_; ++c) {
        V low = broadcast(A(INFINITY)), high = -low;
        for (int64_t packet = first; packet < last; ++packet) {
          const V values = packets_[packet * num_dims_ + c];
          low = values < low ? values : low, high = lanewise_max(values, high);
        }
        set_bounds(levels_[0], leaf, c, low, high);
      }
    }
  }

  void add_level() {
    const Level& below = levels_.back();
    Level level;
    clear(level, below.groups());
    for (int64_t box = 0; box < level.boxes; ++box) {
      const V* bounds = below.bounds.data() + 2 * box * num_dims_;
      for (int64_t c = 0; c < num_dims_; ++c)
        set_bounds(level, box, c, bounds[2 * c], bounds[2 * c + 1]);
      const int* indices = &below.min_index[box * kWidth];
      level.min_index[box] = *std::min_element(indices, indices + kWidth);
    }
    levels_.push_back(std::move(level));
  }

  const A* points_ = nullptr;
  int64_t num_dims_ = 0;
  std::vector<V> packets_;  // by packet and dimension
  std::vector<int> indices_;
  std::vector<int64_t> first_packet_;  // by leaf, and then the end of the last
  std::vector<Level> levels_;
};

}  // namespace cvops::cpu
