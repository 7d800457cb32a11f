#include <algorithm>

#include "cuda/sparse/by_warpgroups.cuh"
#include "cuda/sparse/by_warps.cuh"

namespace cvops::cuda {
namespace {

template <typename T>
void convolve(const Context& context, const Convolution<T>& p, Weights<T> weights,
              int64_t busy_rows) {
  if constexpr (sizeof(T) < 8) {
    // Few deep rows would leave most of the GPU idle, and the rest waiting for each step's loads.
    const int64_t tiles = ceil_div(busy_rows, kWarp) * ceil_div(p.columns, 32);
    if (p.packs >= 16 && tiles <= 4 * multiprocessors(context))
      return by_warps::run<4, true>(context, p, weights);
  }
  if constexpr (sizeof(T) == 2) {
    if (p.packs > 4 && p.columns > 32 && p.taps <= by_warpgroups::kMostTaps &&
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

// The features' rows are whole, aligned packs. Mirrored, it is the gradient of a symmetric table's
// features.
void sparse_conv(const Context& context, const Tensor& features, const Tensor& weight,
                 const Tensor& bias, const Tensor& table, const Tensor& order, const Tensor& output,
                 const Options& options) {
  if (output.numel() == 0) return;
  const int packs = features.sizes[1] * size_of(features.dtype) / kWidestLoad;
  const bool is_mirrored = options.flag("mirrored");
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    convolve<T>(context,
                {features.data<uint4>(), bias.data<T>(), table.data<int>(), order.data<int>(),
                 output.data<T>(), output.sizes[0], packs ? int(features.sizes[0]) : 0,
                 std::max(packs, 1), int(table.sizes[1]), int(output.sizes[1]), is_mirrored},
                {weight, is_mirrored}, output.sizes[0] * options.number_or("busy_share", 1));
  });
}
CVOPS_KERNEL(sparse_conv);

}  // namespace
}  // namespace cvops::cuda
