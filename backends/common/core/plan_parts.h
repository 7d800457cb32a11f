// Steps that the plans of several families take.
#pragma once

#include <cstring>

#include "common/core/plan.h"

namespace cvops {

// The dtypes of INTEGER_DTYPES in registry/checks.py.
constexpr Dtypes kInteger = kIndex | only(Dtype::int16) | only(Dtype::int8) | kUint8;

inline bool is_one_of(const char* text, std::initializer_list<const char*> choices) {
  for (const char* choice : choices) {
    if (!std::strcmp(text, choice)) return true;
  }
  return false;
}

// Whether all values of a contiguous int32 or int64 tensor on the CPU are in that closed range.
bool are_within(const Tensor& indices, int64_t lowest, int64_t highest);

// Creates a contiguous output of `dtype` from what write(tensor) leaves in a tensor of
// `written_dtype`. That is the output itself if the two agree, and otherwise scratch.
template <typename Write>
void write_output(const Plan& plan, int index, Dtype dtype, const Sizes& shape, Dtype written_dtype,
                  const Write& write) {
  if (written_dtype == dtype) return void(write(plan.output(index, dtype, shape)));
  const Tensor written = plan.scratch(written_dtype, shape);
  {
    const ScratchScope scope(plan);
    write(written);
  }
  plan.copy(written, plan.output(index, dtype, shape));
}

}  // namespace cvops
