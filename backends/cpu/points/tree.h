// A cloud in leaves of nearby points, under levels of bounding boxes that are tested a vector at a
// time. common/points/README.md is the map.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "cpu/core/simd.h"
#include "cpu/points/splitting.h"

namespace cvops::cpu {

template <typename A>
class PointTree {
 public:
  using V = Vector<A>;
  static constexpr int kWidth = kLanes<A>;

  // A group is kWidth boxes. At level 0 each holds a leaf, and above that a group of the level
  // below.
  struct Level {
    int64_t boxes = 0;
    std::vector<V> limits;          // by group and column: the lowest, and the highest
    std::vector<int> first_number;  // by box
    int64_t groups() const { return ceil_div(boxes, kWidth); }
  };

  // Points that are not finite are left out. The memory of the last cloud is used again. Boxes
  // overlap less if some `may_be_empty`.
  void build(const A* points, int count, int64_t columns, int leaf_size,
             bool may_be_empty = false) {
    points_ = points, columns_ = columns;
    const Splitting<A> leaves(points, count, columns, leaf_size, may_be_empty ? kWidth : 0);
    fill_leaves(leaves.numbers.data(), leaves.sizes);
    while (levels_.back().boxes > kWidth) add_level();
  }

  int height() const { return levels_.size(); }
  const Level& level(int height) const { return levels_[height]; }
  const A* row(int number) const { return points_ + number * columns_; }

  // A block is a vector of points. The last of a leaf is padded with NaN, numbered -1.
  int64_t first_block(int64_t leaf) const { return first_block_[leaf]; }
  const int* numbers(int64_t block) const { return &numbers_[block * kWidth]; }

  CVOPS_INLINE V squared_distances(int64_t block, const A* query) const {
    const V* values = blocks_.data() + block * columns_;
    V sums{};
    for (int64_t c = 0; c < columns_; ++c) sums += (values[c] - query[c]) * (values[c] - query[c]);
    return sums;
  }

  // Rounding is monotonic, so no point of a box has a smaller squared distance, to the last bit.
  CVOPS_INLINE V least_distances(const Level& level, int64_t group, const A* query) const {
    const V* limits = level.limits.data() + 2 * group * columns_;
    V sums{};
    for (int64_t c = 0; c < columns_; ++c) {
      const V gap =
          lanewise_max(lanewise_max(limits[2 * c] - query[c], query[c] - limits[2 * c + 1]), V{});
      sums += gap * gap;
    }
    return sums;
  }

 private:
  void clear(Level& level, int64_t boxes) const {
    level.boxes = boxes;
    level.limits.assign(2 * level.groups() * columns_, broadcast(A(INFINITY)));
    for (size_t i = 1; i < level.limits.size(); i += 2) level.limits[i] = broadcast(A(-INFINITY));
    level.first_number.assign(level.groups() * kWidth, INT_MAX);
  }

  void set_limits(Level& level, int64_t box, int64_t column, V low, V high) const {
    V* limits = &level.limits[2 * (box / kWidth * columns_ + column)];
    limits[0][box % kWidth] = -horizontal_max(-low), limits[1][box % kWidth] = horizontal_max(high);
  }

  void fill_leaves(const int* order, const std::vector<int>& sizes) {
    first_block_.assign(1, 0);
    for (const int size : sizes)
      first_block_.push_back(first_block_.back() + ceil_div(size, kWidth));
    blocks_.assign(first_block_.back() * columns_, broadcast(A(NAN)));
    numbers_.assign(first_block_.back() * kWidth, -1);
    levels_.resize(1);
    clear(levels_[0], sizes.size());
    for (size_t leaf = 0; leaf < sizes.size(); order += sizes[leaf++]) {
      if (sizes[leaf] == 0) continue;
      const int64_t first = first_block_[leaf], last = first_block_[leaf + 1];
      std::copy_n(order, sizes[leaf], &numbers_[first * kWidth]);
      levels_[0].first_number[leaf] = *std::min_element(order, order + sizes[leaf]);
      for (int i = 0; i < sizes[leaf]; ++i) {
        V* block = blocks_.data() + (first + i / kWidth) * columns_;
        for (int64_t c = 0; c < columns_; ++c) block[c][i % kWidth] = row(order[i])[c];
      }
      for (int64_t c = 0; c < columns_; ++c) {
        V low = broadcast(A(INFINITY)), high = -low;
        for (int64_t block = first; block < last; ++block) {
          const V values = blocks_[block * columns_ + c];
          low = values < low ? values : low, high = lanewise_max(values, high);
        }
        set_limits(levels_[0], leaf, c, low, high);
      }
    }
  }

  void add_level() {
    const Level& below = levels_.back();
    Level level;
    clear(level, below.groups());
    for (int64_t box = 0; box < level.boxes; ++box) {
      const V* limits = below.limits.data() + 2 * box * columns_;
      for (int64_t c = 0; c < columns_; ++c)
        set_limits(level, box, c, limits[2 * c], limits[2 * c + 1]);
      const int* numbers = &below.first_number[box * kWidth];
      level.first_number[box] = *std::min_element(numbers, numbers + kWidth);
    }
    levels_.push_back(std::move(level));
  }

  const A* points_ = nullptr;
  int64_t columns_ = 0;
  std::vector<V> blocks_;  // by block and column
  std::vector<int> numbers_;
  std::vector<int64_t> first_block_;  // by leaf, and one more
  std::vector<Level> levels_;
};

}  // namespace cvops::cpu
