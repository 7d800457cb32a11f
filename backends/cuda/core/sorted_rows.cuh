// Sorting rows of integers. The bits that the columns use are strung together, and cut into keys.
#pragma once

#include <algorithm>
#include <vector>

#include "common/core/indices.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {

struct Rows {
  Indices entries;
  int64_t count, columns;

  explicit Rows(const Tensor& rows) : entries(rows), count(rows.sizes[0]), columns(rows.sizes[1]) {}

  __device__ __forceinline__ int64_t at(int64_t row, int64_t column) const {
    return entries[row * columns + column];
  }
  __device__ bool is_dropped(int64_t row) const {
    int64_t signs = 0;
    for (int64_t c = 0; c < columns; ++c) signs |= at(row, c);
    return signs < 0;
  }
  __device__ bool are_equal(int64_t a, int64_t b) const {
    int64_t differences = 0;
    for (int64_t c = 0; c < columns; ++c) differences |= at(a, c) ^ at(b, c);
    return !differences;
  }
};

struct KeyLayout {
  static constexpr int kBits = 32;
  struct Piece {
    int column;  // -1 for whether the row is dropped
    short lowest_bit, bits;
  } pieces[kBits];  // the least significant first
  int count = 0, bits = 0;
};

inline std::vector<KeyLayout> cut_into_keys(const std::vector<int>& widths) {
  std::vector<KeyLayout> keys(1);
  for (int column = widths.size() - 1; column >= -1; --column) {
    for (int bit = 0, width = column < 0 ? 1 : widths[column]; bit < width;) {
      if (keys.back().bits == KeyLayout::kBits) keys.emplace_back();
      KeyLayout& key = keys.back();
      const int bits = std::min(width - bit, KeyLayout::kBits - key.bits);
      key.pieces[key.count++] = {column, short(bit), short(bits)};
      key.bits += bits, bit += bits;
    }
  }
  return keys;
}

// The rows' numbers in stable lexicographic order, given each column's width in bits. Rows with a
// negative entry are dropped, and come last.
inline const int* lexicographic_order(const Context& context, Rows rows,
                                      const std::vector<int>& widths) {
  Pairs pairs(context, rows.count);
  bool is_first = true;
  for (const KeyLayout& layout : cut_into_keys(widths)) {
    for_each(context, rows.count,
             [=, keys = pairs.keys, numbers = pairs.values] __device__(int64_t place) {
      const int row = is_first ? numbers[place] = place : numbers[place];
      uint64_t key = 0;
#pragma unroll
      for (int i = KeyLayout::kBits - 1; i >= 0; --i) {
        if (i >= layout.count) continue;
        const auto [column, lowest_bit, bits] = layout.pieces[i];
        const uint64_t value = column < 0 ? rows.is_dropped(row) : rows.at(row, column);
        key = key << bits | (value >> lowest_bit & ((uint64_t(1) << bits) - 1));
      }
      keys[place] = key;
    });
    pairs.sort(context, layout.bits);
    is_first = false;
  }
  return pairs.values;
}

}  // namespace cvops::cuda
