// The options of reduce_rows, which both native backends take.
#pragma once

#include "common/core/kernel.h"

namespace cvops {

// ops/points/_rows.py defines what each reduction computes.
CVOPS_CHOICES(Reduction, sum, mean, max, max_or_zero);

CVOPS_OPTIONS(ReductionOptions, {
  Reduction kind;
  bool deterministic;  // The CPU always is.
  bool wide;           // Sums of float32 are kept in float64.
});

}  // namespace cvops
