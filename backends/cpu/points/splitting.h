// Orders a cloud's points so that runs of them lie close together.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "common/core/tensor.h"

namespace cvops::cpu {

template <typename A>
class Splitting {
 public:
  std::vector<int> numbers;  // leaf by leaf, and then the points that are not finite
  std::vector<int> sizes;    // of the leaves

  // With a `fan`, empty leaves are put in so that no run of fan^k leaves straddles a cut above it.
  Splitting(const A* points, int count, int64_t columns, int leaf_size, int fan = 0)
      : numbers(count), points_(points), columns_(columns), leaf_size_(leaf_size), fan_(fan) {
    std::vector<int> spare(count);
    int finite = 0;
    for (int i = 0; i < count; ++i) {
      A zero = 0;
      for (int64_t c = 0; c < columns; ++c) zero += row(i)[c] * 0;
      numbers[finite] = spare[i - finite] = i, finite += zero == 0;
    }
    std::copy_n(spare.begin(), count - finite, numbers.begin() + finite);
    if (finite) split(numbers.data(), spare.data(), finite);
  }

 private:
  const A* row(int number) const { return points_ + number * columns_; }

  static constexpr int kSample = 9;

  // At the median of a sample along its widest column, which no outlier can move far.
  // Returns the leaves in each of its runs.
  int64_t split(int* order, int* spare, int count) {
    if (count <= leaf_size_) return sizes.push_back(count), 1;
    int left = count / 2;
    if (columns_ > 0) {
      const auto [column, pivot] = choose_pivot(order, count);
      const auto is_even = [&](int part) { return std::min(part, count - part) > count / 16; };
      int below = partition(order, spare, count, column, pivot);
      if (!is_even(below))
        below = partition(order, spare, count, column, std::nextafter(pivot, A(INFINITY)));
      if (is_even(below)) left = below;  // or else most are equal, and any cut will do
    }
    const int64_t start = sizes.size(), left_run = split(order, spare, left), middle = sizes.size();
    int64_t run = std::max(left_run, split(order + left, spare, count - left));
    if (fan_ == 0) return run;
    const int64_t before = middle - start, after = sizes.size() - middle;
    if (ceil_div(before, run) + ceil_div(after, run) > fan_) run *= fan_;
    sizes.insert(sizes.begin() + middle, ceil_div(before, run) * run - before, 0);
    return run;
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

  const A* points_;
  int64_t columns_;
  int leaf_size_, fan_;
};

}  // namespace cvops::cpu
