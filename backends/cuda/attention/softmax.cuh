// The fused op's softmax over the L * P logits of each query and head, and its gradient. Four lanes
// share those logits and reduce with shuffles. The softmax's output is never stored: the other
// kernels recompute each weight from its logit and a Normalizer.
#pragma once

#include "cuda/attention/problem.cuh"
#include "cuda/core/each.cuh"

namespace cvops::cuda::softmax {

constexpr int kLanes = 4;

template <typename A, typename Combine>
__device__ __forceinline__ A reduce_over_lanes(A value, Combine combine) {
  const unsigned lanes = ((1u << kLanes) - 1) << threadIdx.x % kWarpSize / kLanes * kLanes;
  for (int step = 1; step < kLanes; step *= 2)
    value = combine(value, __shfl_xor_sync(lanes, value, step));
  return value;
}

// Calls body(i) with the flat index of each logit that falls to this thread.
template <typename Body>
__device__ __forceinline__ void for_each_point_of_lane(int64_t thread, int length, Body body) {
#pragma unroll 4
  for (int i = thread % kLanes; i < length; i += kLanes) body(thread / kLanes * length + i);
}

// Writes the Normalizer of each query and head.
template <typename T>
void find_normalizers(const Context& context, const Inputs& in) {
  using A = Working<T>;
  for_each(context, in.normalizers.numel() / 2 * kLanes,
           [length = Problem(in).points_per_query, logits = MixedPrecisionView<T>(in.weights),
            all = in.normalizers.data<Normalizer<A>>()] __device__(int64_t thread) {
    A max_logit = -INFINITY, sum = 0;
    for_each_point_of_lane(thread, length,
                           [&](int64_t i) { max_logit = fmax(max_logit, logits[i]); });
    max_logit = reduce_over_lanes(max_logit, [](A a, A b) { return fmax(a, b); });
    for_each_point_of_lane(thread, length, [&](int64_t i) { sum += exp(logits[i] - max_logit); });
    sum = reduce_over_lanes(sum, [](A a, A b) { return a + b; });
    if (thread % kLanes == 0) all[thread / kLanes] = {max_logit, 1 / sum};
  });
}

// Returns the inputs with their normalizers computed. Without references, it returns them
// unchanged.
inline Inputs with_normalizers(const Context& context, Inputs in) {
  if (!in.references) return in;
  const int64_t* sizes = in.weights.sizes;
  in.normalizers = Tensor::dense(in.references.dtype, {sizes[0], sizes[1], sizes[2], 2});
  context.allocate({&in.normalizers});
  dispatch_float_type(in.value.dtype,
                      [&](auto type) { find_normalizers<decltype(type)>(context, in); });
  return in;
}

// Writes the logits' gradient to `target`, given the weights' gradient in the working dtype. The
// two may be the same memory.
template <typename T>
void write_gradient(const Context& context, const Inputs& in, const Working<T>* grad_softmax,
                    MixedPrecisionView<T> target) {
  using A = Working<T>;
  for_each(context, in.normalizers.numel() / 2 * kLanes,
           [=, length = Problem(in).points_per_query, logits = MixedPrecisionView<T>(in.weights),
            all = in.normalizers.data<const Normalizer<A>>()] __device__(int64_t thread) {
    const Normalizer<A> normalizer = all[thread / kLanes];
    A mean = 0;
    for_each_point_of_lane(thread, length, [&](int64_t i) {
      mean += normalizer.weight_of(logits[i]) * grad_softmax[i];
    });
    mean = reduce_over_lanes(mean, [](A a, A b) { return a + b; });
    for_each_point_of_lane(thread, length, [&](int64_t i) {
      target.set(i, normalizer.weight_of(logits[i]) * (grad_softmax[i] - mean));
    });
  });
}

}  // namespace cvops::cuda::softmax
