// The plans of ungrouped sparse convolution, which is an implicit GEMM over a rulebook, and of
// pooling.
#include <cmath>
#include <cstring>

#include "common/sparse/products.h"

namespace cvops::sparse {
namespace {

template <Dtypes Accepted>
using WeightArg = Arg<Accepted, 3, 4, 5, 6>;

// The sizes of a weight, which is (*kernel, I, O) or (O, *kernel, I).
struct WeightSizes {
  int64_t taps, inputs, outputs;

  WeightSizes(const Tensor& weight, bool outputs_first)
      : taps(Sizes::of(weight, outputs_first, weight.dims - 2 + outputs_first).product()),
        inputs(weight.sizes[weight.dims - 2 + outputs_first]),
        outputs(weight.sizes[outputs_first ? 0 : weight.dims - 1]) {}
};

// The kernels take a weight of three axes with any strides, and any other contiguous.
Tensor as_weight(const Plan& plan, const Tensor& weight) {
  return weight.dims == 3 ? weight : plan.dense(weight);
}

// Views a weight from `as_weight` as one matrix for each tap, (K, I, O).
Tensor as_matrices(const Tensor& weight, bool outputs_first) {
  const auto [taps, inputs, outputs] = WeightSizes(weight, outputs_first);
  if (!outputs_first) return weight.dims == 3 ? weight : reshaped(weight, {taps, inputs, outputs});
  return permuted(weight.dims == 3 ? weight : reshaped(weight, {outputs, taps, inputs}), {1, 2, 0});
}

// Returns a parameter in the CPU's working dtype, with values that the features' dtype can hold.
// CUDA's kernels round it themselves.
Tensor rounded(const Plan& plan, const Tensor& parameter, Dtype features_dtype) {
  if (plan.is_cuda() || size_of(features_dtype) > 2) return parameter;
  return plan.as_portable(plan.dense(parameter, features_dtype));
}

// What follows the sums and the bias. Each tensor may be absent.
struct Epilogue {
  Tensor mean, variance, norm_weight, norm_bias;
  double eps = 0;
  Tensor residual;
  double negative_slope = 1;
};

// Writes what the bias and then the batch norm multiply each channel by, and then add to it.
template <typename A>
void fold_norm(const Plan& plan, const Tensor& bias, const Epilogue& norm, A* scales, A* shifts) {
  const auto values_of = [&](const Tensor& x) { return plan.as_portable(x).data<const A>(); };
  const A *biases = values_of(bias), *mean = values_of(norm.mean),
          *variance = values_of(norm.variance), *gains = values_of(norm.norm_weight),
          *offsets = values_of(norm.norm_bias);
  for (int64_t c = 0; c < norm.mean.sizes[0]; ++c) {
    scales[c] = (gains ? gains[c] : 1) / std::sqrt(variance[c] + A(norm.eps));
    shifts[c] = ((biases ? biases[c] : 0) - mean[c]) * scales[c] + (offsets ? offsets[c] : 0);
  }
}

void multiply_on_cpu(const Plan& plan, const Product& product, const Epilogue& epilogue,
                     const Tensor& output) {
  if (is_stale(plan, product.indices, product.expected_indices))
    return plan.fill_bytes(output, 0xff);
  Tensor scales, shifts = plan.dense(product.bias);
  if (epilogue.mean) {
    const Tensor bias = shifts, both = plan.scratch(output.dtype, {2, output.sizes[1]});
    scales = selected(both, 0, 0), shifts = selected(both, 0, 1);
    output.dtype == Dtype::float64
        ? fold_norm(plan, bias, epilogue, scales.data<double>(), shifts.data<double>())
        : fold_norm(plan, bias, epilogue, scales.data<float>(), shifts.data<float>());
  }
  plan.launch(
      "sparse_conv",
      {product.rows, as_matrices(as_weight(plan, product.weight), product.outputs_first),
       plan.dense(product.table), scales, shifts, plan.as_portable(epilogue.residual), output},
      {{"is_mirrored", product.is_mirrored}, {"negative_slope", epilogue.negative_slope}});
}

void multiply_fused_on_cuda(const Plan& plan, const Product& product, const Epilogue& epilogue,
                            const Tensor& output) {
  plan.launch("sparse_conv_fused",
              {product.rows, as_weight(plan, product.weight), plan.dense(product.bias),
               plan.dense(product.table), plan.dense(product.order), plan.dense(product.indices),
               plan.dense(product.expected_indices), plan.dense(epilogue.mean),
               plan.dense(epilogue.variance), plan.dense(epilogue.norm_weight),
               plan.dense(epilogue.norm_bias), as_rows(plan, epilogue.residual), output},
              {{"outputs_first", product.outputs_first},
               {"eps", epilogue.eps},
               {"negative_slope", epilogue.negative_slope},
               {"allows_tf32", plan.allows_tf32(output)}});
}

// An ungrouped convolution's arguments, as the ops get them.
struct Layer {
  Tensor features, weight, bias, table, order;
  bool is_symmetric = false;
  Tensor owners, indices, expected_indices;
  bool outputs_first = false;
};

// Checks the layer, and returns the shape of its result.
Sizes require_layer(const Plan& plan, const Layer& layer) {
  const Tensor &features = layer.features, &table = layer.table;
  require_sites(plan, features, table, layer.is_symmetric, layer.owners, layer.indices,
                layer.expected_indices);
  const auto require_dtype = [&](const char* name, const Tensor& parameter) {
    const bool may_round = size_of(features.dtype) == 2 && parameter.dtype != Dtype::float64;
    plan.require(!parameter || may_round || parameter.dtype == features.dtype,
                 {name, " has dtype ", parameter.dtype, "; expected ", features.dtype});
  };
  require_dtype("weight", layer.weight), require_dtype("bias", layer.bias);
  const auto [taps, inputs, outputs] = WeightSizes(layer.weight, layer.outputs_first);
  plan.require(taps == table.sizes[1] && inputs == features.sizes[1],
               {"weight has shape ", layer.weight, "; expected ", features.sizes[1],
                " input channels, as features has, and ", table.sizes[1], " taps, as table has"});
  plan.require_range("O, the output channels of weight,", outputs, 0, kMostChannels);
  plan.require_shape("bias", layer.bias, {outputs});
  plan.require_shape("order", layer.order, {table.sizes[0]});
  return {table.sizes[0], outputs};
}

Product product_of(const Plan& plan, const Layer& layer) {
  Product product{as_rows(plan, layer.features),
                  rounded(plan, layer.weight, layer.features.dtype),
                  rounded(plan, layer.bias, layer.features.dtype),
                  layer.table,
                  layer.indices,
                  layer.expected_indices,
                  layer.outputs_first};
  product.order = layer.order;
  return product;
}

void convolve(const Plan& plan, const Layer& layer) {
  fill_output(plan, layer.features.dtype, require_layer(plan, layer),
              [&](const Tensor& output) { multiply(plan, product_of(plan, layer), output); });
}

CVOPS_OP(sparse_conv, (output), const Plan& plan, Arg<kFloat, 2> features, Arg<kSame, 3> weight,
         OptionalArg<kSame, 1> bias, Arg<kInt32, 2> table, OptionalArg<kInt32, 1> order,
         bool symmetric) {
  convolve(plan, {features, weight, bias, table, order, symmetric});
}

CVOPS_OP(sparse_conv_on_sites, (output), const Plan& plan, Arg<kFloat, 2> features,
         WeightArg<kFloat> weight, OptionalArg<kFloat, 1> bias, Arg<kInt32, 2> table,
         OptionalArg<kInt32, 1> order, bool symmetric, OptionalArg<kInt32, 1> owners,
         OptionalArg<kIndex, 2> indices, OptionalArg<kIndex, 2> expected_indices,
         bool outputs_first) {
  convolve(plan, {features, weight, bias, table, order, symmetric, owners, indices,
                  expected_indices, outputs_first});
}

CVOPS_OP(sparse_conv_fused, (output), const Plan& plan, Arg<kFloat, 2> features,
         WeightArg<kFloat> weight, OptionalArg<kFloat, 1> bias, Arg<kInt32, 2> table,
         OptionalArg<kInt32, 1> order, OptionalArg<kIndex, 2> indices,
         OptionalArg<kIndex, 2> expected_indices, bool outputs_first, OptionalArg<kFloat, 1> mean,
         OptionalArg<kFloat, 1> variance, OptionalArg<kFloat, 1> norm_weight,
         OptionalArg<kFloat, 1> norm_bias, double eps, OptionalArg<kSame, 2> residual,
         double negative_slope) {
  const Layer layer{features, weight,           bias,         table, order, false, {},
                    indices,  expected_indices, outputs_first};
  const Sizes sizes = require_layer(plan, layer);
  const auto require_statistic = [&](const char* name, const Tensor& tensor) {
    if (!tensor) return;
    plan.require(working_dtype(tensor.dtype) == working_dtype(features.dtype),
                 {name, " has dtype ", tensor.dtype, " and features ", features.dtype,
                  "; expected float64 in both or in neither"});
    plan.require_shape(name, tensor, {sizes.items[1]});
    plan.require(mean && variance, {name, " is given; expected both mean and variance with it"});
  };
  require_statistic("mean", mean), require_statistic("variance", variance);
  require_statistic("norm_weight", norm_weight), require_statistic("norm_bias", norm_bias);
  plan.require_shape("residual", residual, sizes);
  plan.require_finite("negative_slope", negative_slope);
  const Epilogue epilogue{mean, variance, norm_weight, norm_bias, eps, residual, negative_slope};
  fill_output(plan, features.dtype, sizes, [&](const Tensor& output) {
    (plan.is_cuda() ? multiply_fused_on_cuda : multiply_on_cpu)(plan, product_of(plan, layer),
                                                                epilogue, output);
  });
}

// Computes the gradient of the features if it has `reverse` (N, K), and that of the weight if it
// has `features`. On the CPU both have the working dtype, and `weight` is already rounded. `order`,
// `owners` and `is_mirrored` go with `reverse`, which may name rows that follow the M of `grad`.
CVOPS_PRIVATE_OP(sparse_conv_backward, (grad_features, grad_weight, pair_lists), const Plan& plan,
                 Arg<kFloat, 2> grad, OptionalArg<kFloat, 2> features, WeightArg<kFloat> weight,
                 Arg<kInt32, 2> table, OptionalArg<kInt32, 2> reverse, OptionalArg<kInt32, 1> order,
                 OptionalArg<kInt32, 1> owners, bool outputs_first, bool is_mirrored,
                 OptionalArg<kInt32, 1> pair_lists) {
  const auto [taps, inputs, outputs] = WeightSizes(weight, outputs_first);
  const Tensor grad_rows = as_rows(plan, grad);
  if (plan.is_cuda()) {
    return compute_gradients_on_cuda(
        plan, {grad_rows, weight, outputs_first, 1,
               reverse ? plan.output(0, grad.dtype, {reverse.sizes[0], inputs}) : Tensor{}, reverse,
               order, owners, is_mirrored,
               features ? plan.output(1, weight.dtype, Sizes::of(weight)) : Tensor{},
               as_rows(plan, features), table, Cached{pair_lists, 2}});
  }
  if (features) {  // This goes first, so its scratch is freed before the next gradient is created.
    const ScratchScope scope(plan);
    const Tensor matrices =
        as_matrices(plan.output(1, grad_rows.dtype, Sizes::of(weight)), outputs_first);
    const Tensor sums =
        outputs_first ? plan.scratch(grad_rows.dtype, Sizes::of(matrices)) : matrices;
    plan.launch(
        "sparse_weight_gradient",
        {as_rows(plan, features), grad_rows.narrow(0, 0, table.sizes[0]), plan.dense(table), sums});
    if (outputs_first) plan.copy(sums, matrices);
  }
  if (reverse) {
    const Tensor widened = weight.dtype == grad_rows.dtype ? weight : plan.as_portable(weight);
    const Tensor matrices = as_matrices(as_weight(plan, widened), outputs_first);
    Product product{grad_rows, permuted(matrices, {0, 2, 1}), {}, reverse};
    product.is_mirrored = is_mirrored;
    multiply(plan, product, plan.output(0, grad_rows.dtype, {reverse.sizes[0], inputs}));
  }
}

// ---- Pooling

// Calls launch(rows, table, output) with contiguous tensors.
template <typename Launch>
void pool(const Plan& plan, const Tensor& features, const Tensor& table, const Launch& launch) {
  require_int32_rows(plan, "features", features);
  require_table(plan, table);
  fill_output(plan, features.dtype, {table.sizes[0], features.sizes[1]}, [&](const Tensor& output) {
    launch(plan.as_portable(features), plan.dense(table), output);
  });
}

void pool_maxima(const Plan& plan, const Tensor& features, const Tensor& table, double floor) {
  pool(plan, features, table,
       [&](const Tensor& rows, const Tensor& rulebook, const Tensor& output) {
    plan.launch("sparse_max_pool", {rows, rulebook, {}, {}, output}, {{"floor", floor}});
  });
}

CVOPS_OP(sparse_maximum, (output), const Plan& plan, Arg<kFloat, 2> features,
         Arg<kInt32, 2> table) {
  pool_maxima(plan, features, table, -INFINITY);
}

CVOPS_OP(sparse_max_pool, (output), const Plan& plan, Arg<kFloat, 2> features,
         Arg<kInt32, 2> table) {
  pool_maxima(plan, features, table, 0);
}

CVOPS_OP(sparse_sum_pool, (output), const Plan& plan, Arg<kFloat, 2> features, Arg<kInt32, 2> table,
         bool mean) {
  pool(plan, features, table,
       [&](const Tensor& rows, const Tensor& rulebook, const Tensor& output) {
    plan.launch("sparse_sum_pool", {rows, rulebook, {}, output}, {{"mean", mean}});
  });
}

}  // namespace

// ---- What products.h declares

void require_int32_rows(const Plan& plan, const char* name, const Tensor& tensor) {
  plan.require(tensor.sizes[0] <= INT32_MAX,
               {name, " has ", tensor.sizes[0], " rows; expected fewer than 2^31"});
}

void require_table(const Plan& plan, const Tensor& table) {
  require_int32_rows(plan, "table", table);
  plan.require_range("K, the taps of table,", table.sizes[1], 1, kMostTaps);
}

void require_sites(const Plan& plan, const Tensor& features, const Tensor& table, bool is_symmetric,
                   const Tensor& owners, const Tensor& indices, const Tensor& expected_indices) {
  require_table(plan, table);
  require_int32_rows(plan, "features", features);
  plan.require_range("I, the channels of features,", features.sizes[1], 0, kMostChannels);
  if (is_symmetric || owners) plan.require_shape("features", features, {table.sizes[0], kAnySize});
  plan.require_shape("owners", owners, {table.sizes[0]});
  plan.require(bool(indices) == bool(expected_indices),
               {"one of indices and expected_indices is None; expected both or neither"});
  plan.require_shape("indices", indices, {features.sizes[0], kAnySize});
  plan.require_shape("expected_indices", expected_indices, Sizes::of(indices));
}

Tensor as_rows(const Plan& plan, const Tensor& features) {
  if (!plan.is_cuda() || !features) return plan.as_portable(features);
  const int64_t pack = 16 / size_of(features.dtype), channels = features.sizes[1];
  if (channels % pack == 0) return plan.aligned(features, features.dtype);
  const Tensor padded =
      plan.scratch(features.dtype, {features.sizes[0], ceil_div(channels, pack) * pack});
  const ScratchScope scope(plan);
  plan.launch("pad_sparse_rows", {plan.dense(features), padded});
  return padded;
}

bool is_stale(const Plan& plan, const Tensor& indices, const Tensor& expected_indices) {
  if (plan.is_cuda() || indices.numel() == 0) return false;
  const ScratchScope scope(plan);
  const Dtype dtype = indices.dtype == expected_indices.dtype ? indices.dtype : Dtype::int64;
  const Tensor found = plan.dense(indices, dtype), expected = plan.dense(expected_indices, dtype);
  return std::memcmp(found.address, expected.address, found.bytes()) != 0;
}

void multiply(const Plan& plan, const Product& product, const Tensor& output) {
  const ScratchScope scope(plan);
  if (!plan.is_cuda()) return multiply_on_cpu(plan, product, {}, output);
  plan.launch("sparse_conv",
              {product.rows, as_weight(plan, product.weight), plan.dense(product.bias),
               plan.dense(product.table), plan.dense(product.order), plan.dense(product.owners),
               plan.dense(product.indices), plan.dense(product.expected_indices), output},
              {{"outputs_first", product.outputs_first},
               {"is_mirrored", product.is_mirrored},
               {"busy_share", product.busy_share},
               {"groups", product.groups},
               {"allows_tf32", plan.allows_tf32(output)}});
}

void compute_gradients_on_cuda(const Plan& plan, Gradients g) {
  const bool has_pair_lists = bool(g.pair_lists.tensor);
  if (g.grad_weight) {  // The size is that of `size_of_pair_lists` in cuda/sparse/pair_lists.cuh.
    const int64_t rows = g.table.sizes[0];
    const int64_t segments = ceil_div(rows, plan.constant("rows_per_pair_segment"));
    g.pair_lists.get(plan, {(2 * rows + segments) * g.table.sizes[1]}, [](const Tensor&) {});
  }
  plan.launch("sparse_conv_backward",
              {g.grad, g.rows, as_weight(plan, g.weight), plan.dense(g.table), g.pair_lists.tensor,
               plan.dense(g.reverse), plan.dense(g.order), plan.dense(g.owners), g.grad_features,
               g.grad_weight},
              {{"outputs_first", g.outputs_first},
               {"is_mirrored", g.is_mirrored},
               {"has_pair_lists", has_pair_lists},
               {"groups", g.groups},
               {"allows_tf32", plan.allows_tf32(g.grad)}});
}

}  // namespace cvops::sparse
