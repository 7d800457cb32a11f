// Transposes, converts and fills whole tensors, at the speed of a copy.
#pragma once

#include "common/core/kernel.h"

namespace cvops::cuda {

// Computes target[n, j, i] = source[n, i, j] + bias[j]. The last axis of each tensor is contiguous,
// and the target's may be longer than needed. The source has the target's dtype or its working
// dtype.
void transpose(const Context& context, const Tensor& source, const Tensor& target,
               const Tensor& bias = {});

// Converts float32 to float16 or bfloat16. Both tensors are dense with the same layout, and the
// source is aligned to 16 bytes.
void convert_to_16_bits(const Context& context, const Tensor& source, const Tensor& target);

// Sets every byte of a dense tensor.
void fill_bytes(const Context& context, const Tensor& tensor, int byte);
inline void fill_with_zeros(const Context& context, const Tensor& tensor) {
  fill_bytes(context, tensor, 0);
}

}  // namespace cvops::cuda
