// What the plans of all kinds of NMS share.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/core/plan_parts.h"

namespace cvops::boxes {

// Infinite thresholds are allowed.
inline void require_number(const Plan& plan, const char* name, double value) {
  plan.require(!std::isnan(value), {name, " is nan; expected a number"});
}

// Checks the arguments that every NMS has, and returns the most boxes that it can keep. A `max_num`
// of 0 or less sets no limit.
inline int64_t check_candidates(const Plan& plan, const Tensor& boxes, int columns,
                                const Tensor& scores, const Tensor& classes, double iou_threshold,
                                int64_t max_num) {
  const int64_t count = boxes.sizes[0];
  plan.require_shape("boxes", boxes, {count, columns});
  plan.require_shape("scores", scores, {count});
  plan.require_shape("classes", classes, {count});
  require_number(plan, "iou_threshold", iou_threshold);
  return max_num > 0 ? std::min(count, max_num) : count;
}

// Creates an output from the first `count` items of a list.
inline void output_first(const Plan& plan, int index, Dtype dtype, const Tensor& items,
                         int64_t count) {
  plan.copy(items.narrow(0, 0, count), plan.output(index, dtype, {count}));
}

}  // namespace cvops::boxes
