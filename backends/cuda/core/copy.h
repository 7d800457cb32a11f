// Moving whole tensors, at the speed of a copy.
#pragma once

#include "common/core/kernel.h"

namespace cvops::cuda {

// target[n, j, i] = source[n, i, j] + bias[j]. The last axis of each is dense, and the target's may
// be longer. The source has the target's dtype, or its working one.
void transpose(const Context& context, const Tensor& source, const Tensor& target,
               const Tensor& bias = {});

// From float32 to 16 bits. Both are dense and laid out alike, and the source is aligned.
void narrow_floats(const Context& context, const Tensor& source, const Tensor& target);

// Of a dense tensor.
void fill_bytes(const Context& context, const Tensor& tensor, int byte);
inline void fill_with_zeros(const Context& context, const Tensor& tensor) {
  fill_bytes(context, tensor, 0);
}

}  // namespace cvops::cuda
