// The entry point of sparse convolution on CUDA, for the forward pass and the features' gradient.
// It chooses an implicit GEMM kernel, and deals with duplicate sites and stale rulebooks without
// synchronising. common/sparse/README.md has the decision tree.
#include <algorithm>

#include "common/core/indices.h"
#include "cuda/sparse/duplicate_sites.cuh"
#include "cuda/sparse/implicit_gemm_mma.cuh"
#include "cuda/sparse/implicit_gemm_wgmma.cuh"

namespace cvops::cuda {
namespace {

template <typename T>
void choose_and_launch(const Context& context, const Convolution<T>& p, Weights<T> weights,
                       int64_t busy_rows) {
  if constexpr (sizeof(T) < 8) {
    // With few rows and many input channels, one warp for each tile would leave most of the GPU
    // idle, and the rest waiting for each step's loads. Split-K gives each tile eight warps.
    const int64_t tiles = ceil_div(busy_rows, kWarpSize) * ceil_div(p.columns, 32);
    if (p.packs >= 16 && tiles <= 4 * sm_count(context))
      return implicit_gemm_mma::launch_gemm<4, true>(context, p, weights);
  }
  if constexpr (sizeof(T) == 2) {
    if (p.packs > 4 && p.columns > 32 && p.taps <= implicit_gemm_wgmma::kMaxTaps &&
        warpgroup::are_available()) {
      return (p.columns > 64 ? implicit_gemm_wgmma::launch_gemm<128, T>
                             : implicit_gemm_wgmma::launch_gemm<64, T>)(context, p, weights);
    }
  }
  if constexpr (sizeof(T) < 8) {
    if ((p.columns - 1) % 64 >= 32) return implicit_gemm_mma::launch_gemm<8>(context, p, weights);
    if (p.columns > 16) return implicit_gemm_mma::launch_gemm<4>(context, p, weights);
  }
  implicit_gemm_mma::launch_gemm<2>(context, p, weights);
}

// Builds the operands for the gradient of a submanifold layer's features when there are duplicate
// sites. It runs as the last phase of duplicate_sites::sum_duplicates_kernel.
//
// Every row at a neighbouring site read the owner, so the owner must gather that site's summed
// gradient. `new_rows` is therefore a copy of the rows followed by those sums, and `new_rulebook`
// points at the sums where needed. A row that is not an owner was read only by itself, so it keeps
// only its centre tap.
struct BuildGradientOperands {
  const uint4* rows;
  const int* rulebook;
  int64_t packs, taps;
  uint4* new_rows;
  DynamicFloatView<float> new_values;
  int* new_rulebook;

  template <typename Sum>
  __device__ void operator()(const duplicate_sites::SiteSums<Sum>& s) const {
    using duplicate_sites::grid_stride_loop;
    grid_stride_loop(min(__ldcg(s.slot_count), s.max_slots()) * s.channels, [&](int64_t i) {
      new_values.set(s.count * s.channels + i, __ldcg(s.sums + i));
    });
    grid_stride_loop(s.count * taps, [&](int64_t i) {
      const int64_t row = i / taps;
      int in_row = rulebook[i] < s.count ? rulebook[i] : -1;
      if (in_row != row && in_row >= 0) {
        const int slot = __ldcg(s.slots + in_row);
        in_row = s.owner_of(row) != row ? -1 : slot < 0 ? in_row : s.count + slot;
      }
      new_rulebook[i] = in_row;
    });
    cooperative_groups::this_grid().sync();  // The copy below overwrites the sums' scratch.
    grid_stride_loop(s.count * packs, [&](int64_t i) { new_rows[i] = rows[i]; });
  }
};

// Launches the search for duplicate sites, and gives `p` the second set of operands that the GEMM
// reads if any is found.
template <typename T>
void handle_duplicate_sites(const Context& context, const Tensor& features, const Tensor& rulebook,
                            const Tensor& owners, Convolution<T>& p) {
  const int64_t in_rows = p.rows + p.rows / 2;
  if (in_rows > INT_MAX)
    reject("a submanifold layer's gradient has too many rows; split the batch");
  Tensor rows = Tensor::dense(features.dtype, {in_rows, features.sizes[1]});
  Tensor new_rulebook = Tensor::dense(Dtype::int32, {rulebook.numel()});
  context.allocate({&rows, &new_rulebook});
  p.gather_sources[1] = {rows.data<uint4>(), new_rulebook.data<int>(), int(in_rows)};
  p.duplicate_sites = duplicate_sites::sum_duplicates(
      context, features, owners, rows.address,
      BuildGradientOperands{features.data<uint4>(), rulebook.data<int>(), p.packs, p.taps,
                            rows.data<uint4>(), DynamicFloatView<float>(rows),
                            new_rulebook.data<int>()});
}

// Makes the whole output NaN if the two tensors of indices differ, which means that a cached
// rulebook is stale. The blocks compare them in a grid-stride loop. Each block that sees a
// difference writes all of the output. That is slow, but the usual case then needs no scratch.
constexpr int kCompareThreads = 512;
__global__ __launch_bounds__(kCompareThreads) void fill_nan_if_different(
    Indices found, Indices expected, int64_t count, uint16_t* output, int64_t words) {
  bool differs = false;
#pragma unroll 4
  for (int64_t i = blockIdx.x * kCompareThreads + threadIdx.x; i < count;
       i += gridDim.x * kCompareThreads)
    differs |= found[i] != expected[i];
  if (!__syncthreads_or(differs)) return;
  // All ones is a NaN in every float dtype.
  for (int64_t i = threadIdx.x; i < words; i += kCompareThreads) output[i] = 0xffff;
}

// Computes `output` (M, O) from `features` (N, I), `weight` (K, I, O), `bias` (O) and `rulebook`
// (M, K). The weight may have any strides, and the rest are contiguous. The rows of `features` are
// padded with zeros to whole, aligned packs of 16 bytes.
//
// - `order` lists the M output rows in the order in which to tile them. An entry out of range is
//   skipped, and `busy_share` estimates the fraction that is in range.
// - `is_mirrored` reverses the weight's taps, which is how the features' gradient reuses a
//   symmetric rulebook. With `owners` (N), that gradient allows for duplicate sites.
// - If `indices` and `expected_indices` (N, 1 + axes) differ, the whole output is NaN.
CVOPS_KERNEL(sparse_conv, const Context& context, Arg<kFloat, 2> features, Arg<kSame, 3> weight,
             OptionalArg<kSame, 1> bias, Arg<kInt32, 2> rulebook, OptionalArg<kInt32, 1> order,
             OptionalArg<kInt32, 1> owners, OptionalArg<kIndex, 2> indices,
             OptionalArg<kIndex, 2> expected_indices, Arg<kSame, 2> output, bool is_mirrored,
             double busy_share) {
  if (output.numel() == 0) return;
  const int packs = features.sizes[1] * size_of(features.dtype) / kMaxLoadBytes;
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const GatherSource in{features.data<uint4>(), rulebook.data<int>(),
                          packs ? int(features.sizes[0]) : 0};
    Convolution<T> p{{in, in},
                     nullptr,
                     bias.data<T>(),
                     order.data<int>(),
                     output.data<T>(),
                     output.sizes[0],
                     std::max(packs, 1),
                     int(rulebook.sizes[1]),
                     int(output.sizes[1]),
                     is_mirrored};
    if (owners && packs) handle_duplicate_sites(context, features, rulebook, owners, p);
    choose_and_launch<T>(context, p, {weight, is_mirrored}, output.sizes[0] * busy_share);
  });
  if (!indices) return;
  const int64_t blocks =
      std::min<int64_t>(ceil_div(indices.numel(), 4 * kCompareThreads), 2 * sm_count(context));
  launch(context, fill_nan_if_different, {blocks, kCompareThreads}, Indices(indices),
         Indices(expected_indices), indices.numel(), output.data<uint16_t>(), output.bytes() / 2);
}

}  // namespace
}  // namespace cvops::cuda
