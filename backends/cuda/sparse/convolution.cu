#include <algorithm>

#include "common/core/indices.h"
#include "cuda/sparse/by_warpgroups.cuh"
#include "cuda/sparse/by_warps.cuh"
#include "cuda/sparse/shared_sites.cuh"

namespace cvops::cuda {
namespace {

template <typename T>
void convolve(const Context& context, const Convolution<T>& p, Weights<T> weights,
              int64_t busy_rows) {
  if constexpr (sizeof(T) < 8) {
    // Few deep rows would leave most of the GPU idle, and the rest waiting for each step's loads.
    const int64_t tiles = ceil_div(busy_rows, kWarpSize) * ceil_div(p.columns, 32);
    if (p.packs >= 16 && tiles <= 4 * sm_count(context))
      return by_warps::run<4, true>(context, p, weights);
  }
  if constexpr (sizeof(T) == 2) {
    if (p.packs > 4 && p.columns > 32 && p.taps <= by_warpgroups::kMaxTaps &&
        warpgroup::are_available()) {
      return (p.columns > 64 ? by_warpgroups::run<128, T> : by_warpgroups::run<64, T>)(context, p,
                                                                                       weights);
    }
  }
  if constexpr (sizeof(T) < 8) {
    if ((p.columns - 1) % 64 >= 32) return by_warps::run<8>(context, p, weights);
    if (p.columns > 16) return by_warps::run<4>(context, p, weights);
  }
  by_warps::run<2>(context, p, weights);
}

// Makes the operands for the gradient of a submanifold layer's features, if sites are shared. An
// owner was read by all rows at the neighbouring sites, so it gathers their sums, which follow a
// copy of the rows. Any other row was read only by itself.
struct GatherSums {
  const uint4* rows;
  const int* table;
  int64_t packs, taps;
  uint4* new_rows;
  AnyFloats<float> new_values;
  int* new_table;

  template <typename Sum>
  __device__ void operator()(const shared_sites::Sums<Sum>& s) const {
    using shared_sites::for_share;
    for_share(min(__ldcg(s.used), s.most_slots()) * s.channels,
              [&](int64_t i) { new_values.set(s.count * s.channels + i, __ldcg(s.sums + i)); });
    for_share(s.count * taps, [&](int64_t i) {
      const int64_t row = i / taps;
      int source = table[i] < s.count ? table[i] : -1;
      if (source != row && source >= 0) {
        const int slot = __ldcg(s.slots + source);
        source = s.owner_of(row) != row ? -1 : slot < 0 ? source : s.count + slot;
      }
      new_table[i] = source;
    });
    cooperative_groups::this_grid().sync();  // the sums lay where the copy goes
    for_share(s.count * packs, [&](int64_t i) { new_rows[i] = rows[i]; });
  }
};

template <typename T>
void allow_for_shared_sites(const Context& context, const Tensor& features, const Tensor& table,
                            const Tensor& owners, Convolution<T>& p) {
  const int64_t sources = p.rows + p.rows / 2;
  if (sources > INT_MAX)
    reject("a submanifold layer's gradient has too many rows; split the batch");
  Tensor rows = Tensor::dense(features.dtype, {sources, features.sizes[1]});
  Tensor new_table = Tensor::dense(Dtype::int32, {table.numel()});
  context.allocate({&rows, &new_table});
  p.choices[1] = {rows.data<uint4>(), new_table.data<int>(), int(sources)};
  p.shared_sites = shared_sites::add(
      context, features, owners, rows.address,
      GatherSums{features.data<uint4>(), table.data<int>(), p.packs, p.taps, rows.data<uint4>(),
                 AnyFloats<float>(rows), new_table.data<int>()});
}

// Makes the whole output NaN if the two tensors of indices differ. Each block that sees a
// difference writes all of it: that is slow, but needs no scratch in the usual case.
constexpr int kComparingThreads = 512;
__global__ __launch_bounds__(kComparingThreads) void spoil_if_different(
    Indices found, Indices expected, int64_t count, uint16_t* output, int64_t words) {
  bool differs = false;
#pragma unroll 4
  for (int64_t i = blockIdx.x * kComparingThreads + threadIdx.x; i < count;
       i += gridDim.x * kComparingThreads)
    differs |= found[i] != expected[i];
  if (!__syncthreads_or(differs)) return;
  // All ones is a NaN in every float dtype.
  for (int64_t i = threadIdx.x; i < words; i += kComparingThreads) output[i] = 0xffff;
}

// The features' rows are whole, aligned packs. Mirrored, it is the gradient of a symmetric table's
// features, whose rows may share sites if there are `owners`.
CVOPS_KERNEL(sparse_conv, const Context& context, Arg<kFloat, 2> features, Arg<kSame, 3> weight,
             OptionalArg<kSame, 1> bias, Arg<kInt32, 2> table, OptionalArg<kInt32, 1> order,
             OptionalArg<kInt32, 1> owners, OptionalArg<kIndex, 2> indices,
             OptionalArg<kIndex, 2> expected_indices, Arg<kSame, 2> output, bool is_mirrored,
             double busy_share) {
  if (output.numel() == 0) return;
  const int packs = features.sizes[1] * size_of(features.dtype) / kMaxLoadBytes;
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Gathered in{features.data<uint4>(), table.data<int>(),
                      packs ? int(features.sizes[0]) : 0};
    Convolution<T> p{{in, in},
                     nullptr,
                     bias.data<T>(),
                     order.data<int>(),
                     output.data<T>(),
                     output.sizes[0],
                     std::max(packs, 1),
                     int(table.sizes[1]),
                     int(output.sizes[1]),
                     is_mirrored};
    if (owners && packs) allow_for_shared_sites(context, features, table, owners, p);
    convolve<T>(context, p, {weight, is_mirrored}, output.sizes[0] * busy_share);
  });
  if (!indices) return;
  const int64_t blocks =
      std::min<int64_t>(ceil_div(indices.numel(), 4 * kComparingThreads), 2 * sm_count(context));
  launch(context, spoil_if_different, {blocks, kComparingThreads}, Indices(indices),
         Indices(expected_indices), indices.numel(), output.data<uint16_t>(), output.bytes() / 2);
}

}  // namespace
}  // namespace cvops::cuda
