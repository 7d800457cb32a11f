// How the plans of the point-cloud ops check their sizes and indices.
#pragma once

#include "common/core/indices.h"
#include "common/core/plan_parts.h"

namespace cvops {

// This limits the samples per cloud, the neighbours per centre, and the points per voxel or box.
constexpr int64_t kMaxCount = 1 << 28;

inline void require_int32_rows(const Plan& plan, const char* name, int64_t count) {
  plan.require(count <= INT32_MAX,
               {name, " has ", count, " points; expected fewer than 2^31, for int32 indices"});
}

// Checks on the CPU that contiguous offsets never fall. On CUDA, the kernels are safe from them.
inline void require_rising(const Plan& plan, const char* name, const Tensor& offsets) {
  if (plan.is_cuda()) return;
  const Indices entries(offsets);
  for (int64_t i = 1; i < offsets.sizes[0]; ++i) {
    if (entries[i] < entries[i - 1])
      plan.refuse({name, " has ", entries[i], " after ", entries[i - 1], "; expected no fall"});
  }
}

// Returns the indices contiguous and in int32. One that is out of range stays out of range.
inline Tensor as_int32(const Plan& plan, const Tensor& indices) {
  if (indices.dtype != Dtype::int64) return plan.dense(indices, Dtype::int32);
  const Tensor narrow = plan.scratch(Dtype::int32, Sizes::of(indices));
  const ScratchScope scope(plan);
  plan.launch("clamp_to_int32", {plan.dense(indices), narrow});
  return narrow;
}

// The same, after checking the values on the CPU.
inline Tensor checked_int32(const Plan& plan, const char* name, const Tensor& given, int64_t lowest,
                            int64_t highest) {
  if (plan.is_cuda()) return as_int32(plan, given);
  const Tensor indices =
      plan.dense(given, given.dtype == Dtype::int64 ? given.dtype : Dtype::int32);
  plan.require_values(name, indices, lowest, highest);
  return as_int32(plan, indices);
}

}  // namespace cvops
