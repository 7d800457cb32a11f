// What both focal losses share. Each block leaves a sum, and one more kernel adds those in order.
#pragma once

#include <algorithm>

#include "common/losses/focal_loss.h"
#include "cuda/core/math.cuh"
#include "cuda/core/streaming.cuh"

namespace cvops::cuda::focal {

using namespace cvops::focal;

constexpr int kThreads = 256;

// Where a pass reads the upstream gradient and writes. A reduced loss has `sums` and no `output`.
template <typename T>
struct PassBuffers {
  const T* grad_output;
  bool is_scalar_grad;  // for all losses
  T* output;
  double* sums;

  __device__ __forceinline__ void write_block_sum(double thread_sum) const {
    if (!sums) return;
    const double sum = block_reduce<kThreads>(thread_sum, Add{});
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
  }
};

template <typename T>
__global__ void sum_partials(const double* sums, int count, double scale, T* total) {
  double sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += sums[i];
  sum = block_reduce<kThreads>(sum, Add{});
  if (threadIdx.x == 0) *total = T(Working<T>(sum * scale));
}

// As many as run at once, so that all take an equal share.
template <typename Kernel>
int64_t resident_blocks(const Context& context, Kernel kernel, size_t shared_bytes = 0) {
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads, shared_bytes));
  return blocks * sm_count(context);
}

// Loss::run<Backward>(context, problem, ends, most blocks) launches, and returns its blocks.
template <typename Loss>
void forward(const Context& context, const Tensor& input, const Tensor& target,
             const Tensor& weight, const Tensor& sums, const Tensor& output,
             const LossOptions& options) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> problem(input, target, weight, options);
    const PassBuffers<T> buffers{nullptr, false, sums ? nullptr : output.data<T>(),
                                 sums.data<double>()};
    const int blocks =
        Loss::template run<false>(context, problem, buffers, sums ? sums.numel() : INT_MAX);
    if (!sums) return;
    launch(context, sum_partials<T>, {1, kThreads}, buffers.sums, blocks, problem.scale,
           output.data<T>());
  });
}

template <typename Loss>
void backward(const Context& context, const Tensor& input, const Tensor& target,
              const Tensor& weight, const Tensor& grad, const Tensor& grad_input,
              const LossOptions& options) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const PassBuffers<T> buffers{grad.data<T>(), grad.dims == 0, grad_input.data<T>(), nullptr};
    Loss::template run<true>(context, Problem<T>(input, target, weight, options), buffers, INT_MAX);
  });
}

}  // namespace cvops::cuda::focal
