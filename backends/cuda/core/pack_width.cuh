// A choice between two widths of Pack, for kernels whose number of lanes is set at run time.
#pragma once

#include "cuda/core/rows.cuh"

namespace cvops::cuda {

// Calls body(a value of the dtype's type, the width as an integral_constant). The width is 4 if it
// divides `channels` and the tensors are aligned, and otherwise 1. float64 always gets 1.
template <typename Body>
void dispatch_pack_width(Dtype dtype, int64_t channels, std::initializer_list<const void*> tensors,
                         Body&& body) {
  bool is_wide = channels % 4 == 0;
  for (const void* data : tensors)
    is_wide &= reinterpret_cast<uintptr_t>(data) % kMaxLoadBytes == 0;
  dispatch_float_type(dtype, [&](auto stored) {
    if constexpr (sizeof(stored) < 8) {
      if (is_wide) return body(stored, std::integral_constant<int, 4>{});
    }
    body(stored, std::integral_constant<int, 1>{});
  });
}

}  // namespace cvops::cuda
