#pragma once

#include "common/core/kernel.h"

namespace cvops {

// ops/points/_rows.py defines them.
enum class Reduction { sum, mean, max, max_or_zero };

inline Reduction reduction_in(const Options& options) {
  return Reduction(options.choice("kind", {"sum", "mean", "max", "max_or_zero"}));
}

}  // namespace cvops
