// Finds the distinct rows of an integer matrix on one CPU thread, like torch.unique(dim=0). It
// packs as many columns as fit into each 64-bit key, using only the bits that their values need,
// and radix-sorts by one key after another, from the last columns to the first.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/core/kernel.h"

namespace cvops::cpu {
namespace {

struct Item {
  uint64_t key;
  int row;
};

// A stable least-significant-digit radix sort by the low `bits` bits of the keys.
void radix_sort(std::vector<Item>& items, int bits) {
  constexpr int kMaxDigitBits = 11;
  if (bits == 0) return;
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  std::vector<Item> sorted(items.size());
  std::vector<int> starts;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto bin = [&](const Item& item) { return item.key >> shift & ((1 << digit_bits) - 1); };
    starts.assign((1 << digit_bits) + 1, 0);
    for (const Item& item : items) ++starts[bin(item) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const Item& item : items) sorted[starts[bin(item)]++] = item;
    items.swap(sorted);
  }
}

// `rows` is (N, D) and contiguous, and the other tensors are (N). `group_of_row` gets each row's
// rank among the distinct rows, or -1 if the row contains -1. The first `distinct` entries of
// `first_rows` and `counts` get each group's first row and size. `has_negative` reports a value
// below -1.
CVOPS_KERNEL(distinct_rows, const Context& context, Arg<kInt64, 2> rows,
             Arg<kInt32, 1> group_of_row, Arg<kInt32, 1> first_rows, Arg<kInt32, 1> counts,
             int64_t& distinct, int64_t& has_negative) {
  const int64_t columns = rows.sizes[1];
  const auto row = [&](int64_t i) { return rows.data<int64_t>() + i * columns; };
  std::vector<Item> items;
  items.reserve(rows.sizes[0]);
  std::vector<int64_t> least(columns), greatest(columns);
  for (int i = 0; i < rows.sizes[0]; ++i) {
    group_of_row.data<int>()[i] = -1;
    if (std::any_of(row(i), row(i + 1), [](int64_t x) { return x == -1; })) continue;
    for (int64_t c = 0; c < columns; ++c)
      least[c] = std::min(least[c], row(i)[c]), greatest[c] = std::max(greatest[c], row(i)[c]);
    items.push_back({0, i});
  }
  const auto width = [&](int64_t c) { return bits_for(uint64_t(greatest[c]) - least[c]); };
  int keys = 0;
  for (int64_t last = columns, first = last; last > 0; last = first, ++keys) {
    int bits = width(--first);
    while (first > 0 && bits + width(first - 1) < 64) bits += width(--first);
    for (Item& item : items) {
      const auto value = [&](int64_t c) { return uint64_t(row(item.row)[c]) - least[c]; };
      item.key = value(first);
      for (int64_t c = first + 1; c < last; ++c) item.key = item.key << width(c) | value(c);
    }
    radix_sort(items, bits);
  }
  int groups = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    const int row_index = items[i].row;
    if (i == 0 || items[i].key != items[i - 1].key ||
        (keys > 1 && !std::equal(row(row_index), row(row_index + 1), row(items[i - 1].row)))) {
      first_rows.data<int>()[groups] = row_index, counts.data<int>()[groups++] = 0;
    }
    group_of_row.data<int>()[row_index] = groups - 1, ++counts.data<int>()[groups - 1];
  }
  distinct = groups;
  has_negative = std::any_of(least.begin(), least.end(), [](int64_t x) { return x < 0; });
}

}  // namespace
}  // namespace cvops::cpu
