// The host code and the reduction that both focal losses share. For a reduced loss, each block
// writes a partial sum and a second kernel adds those in a fixed order. No atomics are used, so the
// total is the same on every run.
#pragma once

#include <algorithm>

#include "common/losses/focal_loss.h"
#include "cuda/core/math.cuh"
#include "cuda/core/streaming.cuh"

namespace cvops::cuda::focal {

using namespace cvops::focal;

constexpr int kThreads = 256;

// The buffers of one pass. `output` gets the losses in the forward pass, and the logits' gradient
// in the backward pass. The forward pass of a reduced loss has `sums` instead of `output`.
template <typename T>
struct PassBuffers {
  const T* grad_output;
  bool is_scalar_grad;  // If true, grad_output is one value for all losses.
  T* output;
  double* sums;

  // All threads of the block must call this.
  __device__ __forceinline__ void write_block_sum(double thread_sum) const {
    if (!sums) return;
    const double sum = block_reduce<kThreads>(thread_sum, Add{});
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
  }
};

// Adds the blocks' partial sums in float64 and scales the total. It runs as a single block.
template <typename T>
__global__ void sum_partials(const double* sums, int count, double scale, T* total) {
  double sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += sums[i];
  sum = block_reduce<kThreads>(sum, Add{});
  if (threadIdx.x == 0) *total = T(Working<T>(sum * scale));
}

// Returns how many blocks the GPU can run at once. A grid of that size has one wave, in which all
// blocks get equal work.
template <typename Kernel>
int64_t resident_blocks(const Context& context, Kernel kernel, size_t shared_bytes = 0) {
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kThreads, shared_bytes));
  return blocks * sm_count(context);
}

// Loss::run<Backward>(context, problem, buffers, max_blocks) launches the loss's kernel, and
// returns its number of blocks.
template <typename Loss>
void forward(const Context& context, const Tensor& input, const Tensor& target,
             const Tensor& weight, const Tensor& sums, const Tensor& output,
             const LossOptions& options) {
  dispatch_float_type(input.dtype, [&](auto value) {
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
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const PassBuffers<T> buffers{grad.data<T>(), grad.dims == 0, grad_input.data<T>(), nullptr};
    Loss::template run<true>(context, Problem<T>(input, target, weight, options), buffers, INT_MAX);
  });
}

}  // namespace cvops::cuda::focal
