// A stable sort of rows by integer keys, on one thread.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/core/tensor.h"

namespace cvops::cpu {

struct KeyedRow {
  uint64_t key;
  int64_t row;
};

// Sorts by the least significant digit first. The keys must fit in `bits` bits.
inline void radix_sort(std::vector<KeyedRow>& items, int bits) {
  if (bits == 0) return;
  // A pass visits every bin, so a short list takes narrower digits.
  const int widest_digit = std::clamp(bits_for(items.size()), 4, 11);
  const int digit_bits = ceil_div(bits, ceil_div(bits, widest_digit));
  std::vector<KeyedRow> sorted(items.size());
  std::vector<size_t> starts;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto bin = [&](KeyedRow item) { return item.key >> shift & ((1 << digit_bits) - 1); };
    starts.assign((1 << digit_bits) + 1, 0);
    for (const KeyedRow item : items) ++starts[bin(item) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const KeyedRow item : items) sorted[starts[bin(item)]++] = item;
    items.swap(sorted);
  }
}

}  // namespace cvops::cpu
