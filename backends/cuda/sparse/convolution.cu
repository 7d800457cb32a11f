// The entry points of sparse convolution on CUDA, one for each pass. They choose an implicit GEMM
// kernel, and deal with duplicate sites and stale rulebooks without synchronising.
// common/sparse/README.md has the decision tree.
//
// In all of them a rulebook is (M, K), and a weight is as `Weights` takes it. Beside 16-bit
// features it may have another dtype, and is then rounded. The other tensors are contiguous. The
// rows of features, of gradients that are read, and of a residual are padded with zeros to whole,
// aligned packs of 16 bytes. `allows_tf32` lets float32 operands be rounded to TF32.
#include "cuda/sparse/gemm/implicit_gemm_mma.cuh"
#include "cuda/sparse/gemm/implicit_gemm_pipelined.cuh"
#include "cuda/sparse/gemm/implicit_gemm_wgmma.cuh"
#include "cuda/sparse/weight_gradient.cuh"

namespace cvops::cuda {
namespace {

template <typename T>
void choose_and_launch(const Context& context, const Convolution<T>& p,
                       const Preparation<T>& preparation, int64_t busy_rows, bool allows_tf32) {
  const bool is_wide = p.packs > 2 && p.columns > 16;
  // With groups, a tile is no wider than one of them, or than fills a step along K.
  const int columns = std::min(p.columns, std::max<int>(p.groups.outputs, 64 / sizeof(T)));
  if constexpr (sizeof(T) < 8) {
    // With few rows and many input channels, one warp for each tile would leave most of the GPU
    // idle, and the rest waiting for each step's loads. Split-K gives each tile eight warps.
    const int64_t tiles = ceil_div(busy_rows, kWarpSize) * ceil_div(p.columns, 32);
    // Its tile would span many groups that have few outputs, and be mostly zeros.
    const bool suits_groups = p.groups.count == 1 || p.groups.outputs > 16;
    if (suits_groups && p.groups.inputs * sizeof(T) > 15 * kMaxLoadBytes &&
        tiles <= 4 * sm_count(context))
      return implicit_gemm_mma::launch_gemm<4, true>(context, p, preparation);
    if (is_wide && columns > 16 && has_warp_tiles<T>(context)) {
      return implicit_gemm_pipelined::launch_gemm(
          context, p, preparation, choose_float32_product(context, allows_tf32),
          implicit_gemm_pipelined::choose_columns(context, p, busy_rows));
    }
    if constexpr (sizeof(T) == 2) {
      if (is_wide && p.taps <= implicit_gemm_wgmma::kMaxTaps && warpgroup::are_available(context))
        return implicit_gemm_wgmma::launch_gemm(context, p, preparation, busy_rows);
      if ((columns - 1) % 64 >= 32 && !has_warp_tiles<T>(context))
        return implicit_gemm_mma::launch_gemm<8>(context, p, preparation);
    }
    if (columns > 16) return implicit_gemm_mma::launch_gemm<4>(context, p, preparation);
  }
  implicit_gemm_mma::launch_gemm<2>(context, p, preparation);
}

// The arguments of one implicit GEMM, which the kernels below describe. Most may be absent.
struct Product {
  Tensor features;
  Weights weights;
  Tensor rulebook, order, output;
  bool is_mirrored = false;
  Tensor owners, bias, indices, expected_indices;
  Tensor mean, variance, norm_weight, norm_bias, residual;
  double eps = 0, negative_slope = 1, busy_share = 1;
};

void multiply(const Context& context, Product product, bool allows_tf32) {
  const Tensor &features = product.features, &output = product.output;
  if (output.numel() == 0) return;
  const bool may_round = size_of(features.dtype) == 2 && product.weights.groups.count == 1;
  if (!may_round && product.weights.dtype != features.dtype)
    reject("only an ungrouped weight beside 16-bit features may have a dtype of its own");
  if (product.is_mirrored) product.weights.mirror_taps();
  const int packs = features.sizes[1] * size_of(features.dtype) / kMaxLoadBytes;
  const GatherSource in{features.data<uint4>(), product.rulebook.data<int>(),
                        packs ? int(features.sizes[0]) : 0};
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    using View = DynamicFloatView<Working<T>>;
    Convolution<T> p{{in, in},
                     nullptr,
                     product.order.data<int>(),
                     output.data<T>(),
                     output.sizes[0],
                     std::max(packs, 1),
                     int(product.rulebook.sizes[1]),
                     int(output.sizes[1]),
                     product.weights.groups,
                     product.is_mirrored,
                     {product.residual.data<T>(), int(product.residual.sizes[1]),
                      Working<T>(product.negative_slope)}};
    if (product.owners && packs) {
      p.duplicate_sites = handle_duplicate_sites(context, features, product.rulebook,
                                                 product.owners, p.gather_sources[1]);
    }
    const Preparation<T> preparation{
        product.weights,
        {View(product.bias), View(product.mean), View(product.variance), View(product.norm_weight),
         View(product.norm_bias), Working<T>(product.eps)},
        {product.indices, product.expected_indices},
        features.dtype};
    choose_and_launch<T>(context, p, preparation, output.sizes[0] * product.busy_share,
                         allows_tf32);
  });
}

template <Dtypes Accepted>
using WeightArg = Arg<Accepted, 3, 4, 5, 6>;

// Computes `output` (M, O) from `features` (N, I), the weight and `bias` (O).
//
// - `order` lists the M output rows in the order in which to tile them. An entry out of range is
//   skipped, and `busy_share` estimates the fraction that is in range.
// - `is_mirrored` reverses the weight's taps, which is how the features' gradient reuses a
//   symmetric rulebook. With `owners` (N), that gradient allows for duplicate sites.
// - If `indices` and `expected_indices` (N, 1 + axes) differ, the whole output is NaN.
CVOPS_KERNEL(sparse_conv, const Context& context, Arg<kFloat, 2> features, WeightArg<kFloat> weight,
             OptionalArg<kFloat, 1> bias, Arg<kInt32, 2> rulebook, OptionalArg<kInt32, 1> order,
             OptionalArg<kInt32, 1> owners, OptionalArg<kIndex, 2> indices,
             OptionalArg<kIndex, 2> expected_indices, Arg<kSame, 2> output, bool outputs_first,
             bool is_mirrored, double busy_share, int64_t groups, bool allows_tf32) {
  Product product{features, {weight, outputs_first, groups},
                  rulebook, order,
                  output,   is_mirrored,
                  owners,   bias,
                  indices,  expected_indices};
  product.busy_share = busy_share;
  multiply(context, product, allows_tf32);
}

// This is sparse_conv followed by a batch norm with those statistics (O), the addition of
// `residual` (M, O), and a leaky ReLU.
CVOPS_KERNEL(sparse_conv_fused, const Context& context, Arg<kFloat, 2> features,
             WeightArg<kFloat> weight, OptionalArg<kFloat, 1> bias, Arg<kInt32, 2> rulebook,
             OptionalArg<kInt32, 1> order, OptionalArg<kIndex, 2> indices,
             OptionalArg<kIndex, 2> expected_indices, OptionalArg<kFloat, 1> mean,
             OptionalArg<kFloat, 1> variance, OptionalArg<kFloat, 1> norm_weight,
             OptionalArg<kFloat, 1> norm_bias, OptionalArg<kSame, 2> residual, Arg<kSame, 2> output,
             bool outputs_first, double eps, double negative_slope, bool allows_tf32) {
  multiply(context,
           {features,
            {weight, outputs_first},
            rulebook,
            order,
            output,
            false,
            {},
            bias,
            indices,
            expected_indices,
            mean,
            variance,
            norm_weight,
            norm_bias,
            residual,
            eps,
            negative_slope},
           allows_tf32);
}

// Computes either gradient of sparse_conv, or both, from `grad` (M, O).
//
// - `grad_weight` has the weight's shape, and needs `features`, `rulebook` and `pair_lists`. See
//   weight_gradient.cuh for the last.
// - `grad_features` (N, I) needs `reverse` (N, K), the rulebook from the inputs to the outputs.
//   `order`, `owners` and `is_mirrored` apply to that one.
CVOPS_KERNEL(sparse_conv_backward, const Context& context, Arg<kFloat, 2> grad,
             OptionalArg<kSame, 2> features, WeightArg<kFloat> weight, Arg<kInt32, 2> rulebook,
             OptionalArg<kInt32, 1> pair_lists, OptionalArg<kInt32, 2> reverse,
             OptionalArg<kInt32, 1> order, OptionalArg<kInt32, 1> owners,
             OptionalArg<kSame, 2> grad_features, OptionalArg<kFloat, 3, 4, 5, 6> grad_weight,
             bool outputs_first, bool is_mirrored, bool has_pair_lists, int64_t groups,
             bool allows_tf32) {
  if (grad_features) {
    Product product{
        grad, {weight, outputs_first, groups}, reverse, order, grad_features, is_mirrored, owners};
    product.weights.transpose();
    multiply(context, product, allows_tf32);
  }
  if (grad_weight) {
    weight_gradient(context, features, grad, rulebook, pair_lists, has_pair_lists, grad_weight,
                    outputs_first, groups, allows_tf32);
  }
}

}  // namespace
}  // namespace cvops::cuda
