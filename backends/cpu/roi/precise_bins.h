// The CPU's loop over the bins of common/roi/precise.h. One thread sums all pixels of a bin.
#pragma once

#include "cpu/core/portable.h"

namespace cvops::cpu {

// For each bin and span of channels, add(box, bin_index, bin, span, first, step, sums) accumulates
// every `step`th pixel, and finish(box, bin_index, span, sums) receives the total. `bin` counts
// within the box, and `bin_index` across all boxes.
template <typename Boxes, typename Add, typename Finish>
void sum_over_bins(const Context& context, Boxes boxes, Add add, Finish finish) {
  const int64_t bins = boxes.rows * boxes.columns;
  for_each(context, boxes.count * bins, ceil_div(boxes.channels, kSpan),
           [=](int64_t bin_index, int64_t span) {
    const auto box = boxes[bin_index / bins];
    decltype(boxes.scale) sums[kSpan] = {};
    add(box, bin_index, bin_index % bins, span, 0, 1, sums);
    finish(box, bin_index, span, sums);
  });
}

}  // namespace cvops::cpu
