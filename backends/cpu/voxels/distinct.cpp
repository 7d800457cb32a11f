// Finds the distinct rows of an integer matrix on one CPU thread, like torch.unique(dim=0). It
// packs as many columns as fit into each 64-bit key, using only the bits that their values need,
// and radix-sorts by one key after another, from the last columns to the first.
#include <algorithm>
#include <vector>

#include "common/core/kernel.h"
#include "common/voxels/marks.h"
#include "cpu/core/radix_sort.h"

namespace cvops::cpu {
namespace {

void check_marks(const Tensor& rows) {
  for (int64_t row = 0; row < rows.sizes[0]; ++row) {
    if (is_ambiguous(Indices(rows), row, rows.sizes[1]))
      reject_ambiguous(rows.narrow(0, row, 1), row);
  }
}

// `rows` is (N, D) and contiguous, and the other tensors are (N). `group_of_row` gets each row's
// rank among the distinct rows, or -1 if the row contains -1. The first `distinct` entries of
// `first_rows` and `counts` get each group's first row and size. It rejects ambiguous marks.
CVOPS_KERNEL(distinct_rows, const Context& context, Arg<kInt64, 2> rows,
             Arg<kInt32, 1> group_of_row, Arg<kInt32, 1> first_rows, Arg<kInt32, 1> counts,
             int64_t& distinct) {
  const int64_t columns = rows.sizes[1];
  const auto row = [&](int64_t i) { return rows.data<int64_t>() + i * columns; };
  std::vector<KeyedRow> items;
  items.reserve(rows.sizes[0]);
  std::vector<int64_t> least(columns), greatest(columns);
  bool has_negative = false;
  for (int i = 0; i < rows.sizes[0]; ++i) {
    group_of_row.data<int>()[i] = -1;
    for (int64_t c = 0; c < columns; ++c) has_negative |= row(i)[c] < -1;
    if (std::any_of(row(i), row(i + 1), [](int64_t x) { return x == -1; })) continue;
    for (int64_t c = 0; c < columns; ++c)
      least[c] = std::min(least[c], row(i)[c]), greatest[c] = std::max(greatest[c], row(i)[c]);
    items.push_back({0, i});
  }
  if (has_negative) check_marks(rows);
  const auto width = [&](int64_t c) { return bits_for(uint64_t(greatest[c]) - least[c]); };
  int keys = 0;
  for (int64_t last = columns, first = last; last > 0; last = first, ++keys) {
    int bits = width(--first);
    while (first > 0 && bits + width(first - 1) < 64) bits += width(--first);
    for (KeyedRow& item : items) {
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
}

}  // namespace
}  // namespace cvops::cpu
