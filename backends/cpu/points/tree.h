// A cloud in leaves of nearby points, under levels of bounding boxes that are tested a vector at a
// time. common/points/README.md is the map.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "cpu/core/simd.h"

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

  // Points that are not finite are left out. The memory of the last cloud is used again.
  void build(const A* points, int count, int64_t columns, int leaf_size) {
    points_ = points, columns_ = columns, leaf_size_ = leaf_size;
    std::vector<int> order(count), spare(count);
    int finite = 0;
    for (int i = 0; i < count; ++i) {
      A zero = 0;
      for (int64_t c = 0; c < columns; ++c) zero += row(i)[c] * 0;
      order[finite] = i, finite += zero == 0;
    }
    std::vector<int> sizes;
    if (finite) split(order.data(), spare.data(), finite, sizes);
    fill_leaves(order.data(), sizes);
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
  static constexpr int kSample = 9;

  // At the median of a sample along its widest column, which no outlier can move far.
  void split(int* order, int* spare, int count, std::vector<int>& sizes) const {
    if (count <= leaf_size_) return sizes.push_back(count);
    int left = count / 2;
    if (columns_ > 0) {
      const auto [column, pivot] = choose_pivot(order, count);
      const auto is_even = [&](int part) { return std::min(part, count - part) > count / 16; };
      int below = partition(order, spare, count, column, pivot);
      if (!is_even(below))
        below = partition(order, spare, count, column, std::nextafter(pivot, A(INFINITY)));
      if (is_even(below)) left = below;  // or else most are equal, and any cut will do
    }
    split(order, spare, left, sizes);
    split(order + left, spare, count - left, sizes);
  }

  std::pair<int64_t, A> choose_pivot(const int* order, int count) const {
    const A* rows[kSample];
    for (int i = 0; i < kSample; ++i) rows[i] = row(order[int64_t(count) * i / kSample]);
    int64_t widest = 0;
    A extent = 0, values[kSample];
    for (int64_t c = 0; c < columns_; ++c) {
      A low = rows[0][c], high = low;
      for (const A* each : rows) low = std::min(low, each[c]), high = std::max(high, each[c]);
      if (high - low > extent) extent = high - low, widest = c;
    }
    for (int i = 0; i < kSample; ++i) values[i] = rows[i][widest];
    std::nth_element(values, values + kSample / 2, values + kSample);
    return {widest, values[kSample / 2]};
  }

  // Stable, so that equal points stay in the order of their numbers; and with no branch.
  int partition(int* order, int* spare, int count, int64_t column, A pivot) const {
    const A* values = points_ + column;
    const int64_t stride = columns_;
    int below = 0;
    for (int i = 0; i < count; ++i) {
      const int number = order[i];
      order[below] = spare[i - below] = number;
      below += values[number * stride] < pivot;
    }
    std::copy_n(spare, count - below, order + below);
    return below;
  }

  void clear(Level& level, int64_t boxes) const {
    level.boxes = boxes;
    level.limits.assign(2 * level.groups() * columns_, broadcast(A(INFINITY)));
    for (size_t i = 1; i < level.limits.size(); i += 2) level.limits[i] = broadcast(A(-INFINITY));
    level.first_number.assign(level.groups() * kWidth, INT_MAX);
  }

  void set_limits(Level& level, int64_t box, int64_t column, V low, V high) const {
    V* limits = &level.limits[2 * (box / kWidth * columns_ + column)];
    limits[0][box % kWidth] = -greatest_lane(-low), limits[1][box % kWidth] = greatest_lane(high);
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
  int leaf_size_ = 0;
  std::vector<V> blocks_;  // by block and column
  std::vector<int> numbers_;
  std::vector<int64_t> first_block_;  // by leaf, and one more
  std::vector<Level> levels_;
};

}  // namespace cvops::cpu
