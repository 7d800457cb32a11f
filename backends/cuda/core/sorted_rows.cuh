// A lexicographic argsort of rows of integers. The bits that each column actually uses are
// concatenated and split into 32-bit keys, and the rows are radix-sorted by one key after another,
// the least significant first.
#pragma once

#include <algorithm>
#include <vector>

#include "common/core/indices.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {

struct IntegerRows {
  Indices entries;
  int64_t count, columns;

  explicit IntegerRows(const Tensor& rows)
      : entries(rows), count(rows.sizes[0]), columns(rows.sizes[1]) {}

  __device__ __forceinline__ int64_t at(int64_t row, int64_t column) const {
    return entries[row * columns + column];
  }
  __device__ bool is_dropped(int64_t row) const {
    bool has_minus_one = false;
    CVOPS_NO_UNROLL for (int64_t c = 0; c < columns; ++c) has_minus_one |= at(row, c) == -1;
    return has_minus_one;
  }
  __device__ bool are_equal(int64_t a, int64_t b) const {
    int64_t differences = 0;
    for (int64_t c = 0; c < columns; ++c) differences |= at(a, c) ^ at(b, c);
    return !differences;
  }
};

// The range of a column's values, over the rows that are not dropped.
struct ValueRange {
  int64_t least, greatest;

  int bits() const { return bits_for(uint64_t(greatest) - uint64_t(least)); }
};

// The bit fields that make up one 32-bit key.
struct KeyLayout {
  static constexpr int kBits = 32;
  struct BitField {
    int column;  // -1 for the bit that says whether the row is dropped
    short lowest_bit, bits;
    int64_t least;
  } fields[kBits];  // the least significant first
  int count = 0, bits = 0;
};

inline std::vector<KeyLayout> split_into_keys(const std::vector<ValueRange>& spans) {
  std::vector<KeyLayout> keys(1);
  for (int column = spans.size() - 1; column >= -1; --column) {
    for (int bit = 0, width = column < 0 ? 1 : spans[column].bits(); bit < width;) {
      if (keys.back().bits == KeyLayout::kBits) keys.emplace_back();
      KeyLayout& key = keys.back();
      const int bits = std::min(width - bit, KeyLayout::kBits - key.bits);
      key.fields[key.count++] = {column, short(bit), short(bits),
                                 column < 0 ? 0 : spans[column].least};
      key.bits += bits, bit += bits;
    }
  }
  return keys;
}

// Returns the row indices in stable lexicographic order, given each column's range. A row with an
// entry of -1 counts as dropped, and comes last.
inline const int* lexicographic_order(const Context& context, IntegerRows rows,
                                      const std::vector<ValueRange>& spans) {
  RadixSorter pairs(context, rows.count);
  bool is_first = true;
  for (const KeyLayout& layout : split_into_keys(spans)) {
    for_each(context, rows.count,
             [=, keys = pairs.keys, row_indices = pairs.values] __device__(int64_t position) {
      const int row = is_first ? row_indices[position] = position : row_indices[position];
      uint64_t key = 0;
#pragma unroll
      for (int i = KeyLayout::kBits - 1; i >= 0; --i) {
        if (i >= layout.count) continue;
        const auto [column, lowest_bit, bits, least] = layout.fields[i];
        const uint64_t value =
            column < 0 ? rows.is_dropped(row) : uint64_t(rows.at(row, column)) - least;
        key = key << bits | (value >> lowest_bit & ((uint64_t(1) << bits) - 1));
      }
      keys[position] = key;
    });
    pairs.sort(context, layout.bits);
    is_first = false;
  }
  return pairs.values;
}

}  // namespace cvops::cuda
