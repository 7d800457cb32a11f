// Reorders a deformable convolution's weights to match the columns of its im2col matrix.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda::conv::weights {

constexpr int kThreads = 256;

// Transposes each filter from (inputs, taps) to (taps, inputs). A thread moves all taps of one
// output and input channel, so that a warp reads and writes whole cache lines.
template <typename T>
__global__ __launch_bounds__(kThreads) void arrange_weights(const T* __restrict__ weight,
                                                            const T* __restrict__ bias,
                                                            T* __restrict__ matrices, int64_t pairs,
                                                            int inputs, int taps,
                                                            int bias_columns) {
  const int64_t pair = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (pair >= pairs) return;
  const int64_t output = pair / inputs, depth = int64_t(inputs) * taps;
  const int input = pair - output * inputs;
  T* row = matrices + output * (depth + bias_columns);
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap) row[tap * inputs + input] = weight[pair * taps + tap];
  for (int i = input; i < bias_columns; i += inputs)
    row[depth + i] = i == 0 ? bias[output] : T(0.f);
}

// `weight` is contiguous. Each row of `matrices` gets one filter, followed by `bias_columns` more
// elements, which are the bias and then zeros.
inline void arrange(const Context& context, const Tensor& weight, const Tensor& bias,
                    const Tensor& matrices, int bias_columns) {
  const int64_t pairs = weight.sizes[0] * weight.sizes[1];
  const int inputs = weight.sizes[1], taps = weight.numel() / pairs;
  dispatch_float_type(weight.dtype, [&](auto value) {
    using T = decltype(value);
    launch(context, arrange_weights<T>, {ceil_div(pairs, kThreads), kThreads},
           weight.data<const T>(), bias.data<const T>(), matrices.data<T>(), pairs, inputs, taps,
           bias_columns);
  });
}

}  // namespace cvops::cuda::conv::weights
