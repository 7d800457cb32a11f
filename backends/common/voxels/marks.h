// In a list of cells, -1 marks a point to drop. If some coordinates are below -1, then -1 may be a
// real coordinate too, and only a row with -1 in all of its last three columns is clearly a mark.
#pragma once

#include <string>

#include "common/core/indices.h"

namespace cvops {

CVOPS_INLINE bool is_ambiguous(Indices cells, int64_t row, int64_t columns) {
  bool has_mark = false, ends_in_marks = true;
  for (int64_t column = 0; column < columns; ++column) {
    const bool is_mark = cells[row * columns + column] == -1;
    has_mark |= is_mark, ends_in_marks &= is_mark || column < columns - 3;
  }
  return has_mark && !ends_in_marks;
}

// `cell` is that row, in the host's memory.
[[noreturn]] inline void reject_ambiguous(const Tensor& cell, int64_t row) {
  std::string text = "distinct_cells: coors has [";
  for (int64_t i = 0; i < cell.numel(); ++i)
    text += (i ? ", " : "") + std::to_string(Indices(cell)[i]);
  text += "] in row " + std::to_string(row) +
          ", and elsewhere cells below -1. Since -1 marks a point to drop, expected no cell to "
          "have it; subtract coors.amin(0) from them";
  reject(text.c_str());
}

}  // namespace cvops
