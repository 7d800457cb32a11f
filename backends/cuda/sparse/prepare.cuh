// The one launch that comes before an implicit GEMM. It packs the weights in the GEMM's layout and
// dtype, folds the bias and a batch norm into a scale and a shift for each channel, and checks that
// the rulebook is not stale.
//
// The packed weights are not kept for the next call. An edit through `weight.data`, as optimisers
// and moving averages make, leaves no trace that the host could see.
#pragma once

#include <algorithm>

#include "common/core/indices.h"
#include "cuda/core/portable.cuh"
#include "cuda/sparse/convolution.cuh"
#include "cuda/sparse/weights.cuh"

namespace cvops::cuda {

// The terms that apply to each output channel. Any of the tensors may be absent, but `mean` and
// `variance` only together.
template <typename A>
struct ChannelTerms {
  DynamicFloatView<A> bias, mean, variance, norm_weight, norm_bias;
  A eps;
};

// A layer's indices, and those that its rulebook was built for. Both may be absent. If they have
// one dtype and are aligned, the first `packed_count` are compared as packs.
struct IndexComparison {
  Indices found, expected;
  const uint4 *found_packs, *expected_packs;
  int64_t count, packs, packed_count;

  IndexComparison(const Tensor& indices, const Tensor& expected_indices)
      : found(indices),
        expected(expected_indices),
        found_packs(indices.data<uint4>()),
        expected_packs(expected_indices.data<uint4>()),
        count(indices.numel()) {
    if (count != expected_indices.numel()) reject("indices and expected_indices differ in size");
    const bool is_aligned =
        (uintptr_t(found_packs) | uintptr_t(expected_packs)) % kMaxLoadBytes == 0;
    packs =
        is_aligned && indices.dtype == expected_indices.dtype ? indices.bytes() / kMaxLoadBytes : 0;
    packed_count = packs * kMaxLoadBytes / size_of(indices.dtype);
  }
};

// What the launch reads.
template <typename T>
struct Preparation {
  Weights weights;
  ChannelTerms<Working<T>> terms;
  IndexComparison comparison;
  Dtype features_dtype;
};

// Says which weights one pack of a layout holds: those of a tap and an output channel, for the
// input channels of a pack of features. The pack counts from the first that the column's tile
// reads.
struct WeightPosition {
  int tap, pack, column, first_column_of_tile;
};

namespace prepare {

constexpr int kThreads = 256, kVotesPerPack = 16;

template <typename T>
struct Targets {
  uint4* weights;
  Working<T>*scales, *shifts;
  bool* votes;
  int64_t weight_packs;
  int padded_columns, vote_blocks;
};

// Returns one pack of weights. Whatever lies beyond them or their group is zero.
template <typename T>
__device__ __forceinline__ uint4 read_pack(const Weights& weights, WeightPosition at,
                                           bool needs_no_rounding) {
  constexpr int kWidth = kMaxLoadBytes / sizeof(T);
  alignas(kMaxLoadBytes) T elements[kWidth];
  const Groups& groups = weights.groups;
  const int first = (groups.first_pack(at.first_column_of_tile, kWidth) + at.pack) * kWidth -
                    groups.first_input(at.column);
  const unsigned depth = at.tap < weights.taps && at.column < weights.columns ? groups.inputs : 0;
  const int64_t start = weights.index(at.tap, first, at.column);
  if (first >= 0 && first + kWidth <= depth && weights.depth_stride == 1 && needs_no_rounding) {
    const T* run = static_cast<const T*>(weights.address) + start;
    if (uintptr_t(run) % kMaxLoadBytes == 0) return __ldg(reinterpret_cast<const uint4*>(run));
  }
  DynamicFloatView<Working<T>>(weights.address, weights.dtype).visit([&](const auto* values) {
    using Stored = std::decay_t<decltype(*values)>;
    for (int i = 0; i < kWidth; ++i)
      elements[i] =
          T(unsigned(first + i) < depth ? Working<Stored>(values[start + i * weights.depth_stride])
                                        : 0);
  });
  return *reinterpret_cast<uint4*>(elements);
}

// The first `vote_blocks` blocks compare the indices. In the others, a thread writes one pack of
// weights, and at most one channel's scale and shift.
template <typename T, typename Layout>
__global__ __launch_bounds__(kThreads) void prepare_gemm(const __grid_constant__ Preparation<T> p,
                                                         Layout layout, Targets<T> targets) {
  if (blockIdx.x < targets.vote_blocks) {
    bool differs = false;
    const int first = blockIdx.x * kThreads + threadIdx.x, stride = targets.vote_blocks * kThreads;
    const IndexComparison& c = p.comparison;
#pragma unroll 4
    for (int64_t i = first; i < c.packs; i += stride) {
      const uint4 a = __ldg(c.found_packs + i), b = __ldcs(c.expected_packs + i);
      differs |= ((a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w)) != 0;
    }
    for (int64_t i = c.packed_count + first; i < c.count; i += stride)
      differs |= c.found[i] != c.expected[i];
    differs = __syncthreads_or(differs);
    if (threadIdx.x == 0) targets.votes[blockIdx.x] = differs;
    return;
  }
  const int64_t i = int64_t(blockIdx.x - targets.vote_blocks) * kThreads + threadIdx.x;
  if (i < targets.weight_packs)
    targets.weights[i] =
        read_pack<T>(p.weights, layout.position(i), p.weights.dtype == p.features_dtype);
  if (i >= targets.padded_columns) return;
  const ChannelTerms<Working<T>>& terms = p.terms;
  const int64_t column = min(i, p.weights.columns - 1);
  Working<T> scale = 1, shift = terms.bias ? Working<T>(T(terms.bias[column])) : 0;
  if (terms.mean) {
    scale = (terms.norm_weight ? terms.norm_weight[column] : 1) /
            sqrt(terms.variance[column] + terms.eps);
    shift = (shift - terms.mean[column]) * scale + (terms.norm_bias ? terms.norm_bias[column] : 0);
  }
  targets.scales[i] = scale, targets.shifts[i] = shift;
}

}  // namespace prepare

// Launches the preparation, and points `gemm` at its results. A Layout has `packs`, the size of the
// packed weights; `padded_columns`, the channels of all its tiles; and `position(index of a pack)`.
template <typename T, typename Layout>
void prepare_for(const Context& context, const Preparation<T>& p, const Layout& layout,
                 Convolution<T>& gemm) {
  using namespace prepare;
  constexpr int kIndicesPerThread = 8;
  const int vote_packs = std::min<int64_t>(
      ceil_div(p.comparison.count, kVotesPerPack * kThreads * kIndicesPerThread), kWarpSize);
  const int padded_columns = p.terms.bias || p.terms.mean ? layout.padded_columns : 0;
  Tensor weights = Tensor::dense(Dtype::uint8, {layout.packs * kMaxLoadBytes}),
         factors = Tensor::dense(Dtype::uint8, {2 * padded_columns * int64_t(sizeof(Working<T>))}),
         votes = Tensor::dense(Dtype::boolean, {vote_packs * kVotesPerPack});
  context.allocate({&weights, &factors, &votes});
  Working<T>*scales = factors.data<Working<T>>(), *shifts = scales + padded_columns;
  launch(context, prepare_gemm<T, Layout>,
         {votes.numel() + ceil_div(layout.packs, kThreads), kThreads}, p, layout,
         Targets<T>{weights.data<uint4>(), scales, shifts, votes.data<bool>(), layout.packs,
                    padded_columns, int(votes.numel())});
  gemm.weights = weights.data<uint4>();
  if (padded_columns) gemm.epilogue.scales = scales, gemm.epilogue.shifts = shifts;
  gemm.epilogue.stale_votes = votes.data<uint4>(), gemm.epilogue.vote_packs = vote_packs;
}

}  // namespace cvops::cuda
