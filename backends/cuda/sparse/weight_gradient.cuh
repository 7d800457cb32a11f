// The gradient of a sparse convolution's weight, which weight_gradient.cu computes.
#pragma once

#include "common/core/kernel.h"

namespace cvops::cuda {

// Computes `result` from `features` (N, I), `grad` (M, O) and `rulebook` (M, K). All are
// contiguous, and `result` is laid out as `Weights` describes. The rows of `features` and `grad`
// are padded to whole, aligned packs of 16 bytes, so they may be longer than I and O.
//
// `pair_lists` lets the layers that share a rulebook list its pairs once. It is filled in unless
// `has_pair_lists` says that an earlier call did so. If it is absent, the lists are scratch.
void weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                     const Tensor& rulebook, Tensor pair_lists, bool has_pair_lists,
                     const Tensor& result, bool outputs_first, int64_t groups, bool allows_tf32);

}  // namespace cvops::cuda
