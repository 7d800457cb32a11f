// The plans of grouped sparse convolution and of its gradients.
//
// Here a weight is viewed as (K, I, G, O), for G groups of I inputs and O outputs each. Narrow
// groups run on the direct kernels, and wide ones on the ungrouped layers' GEMM.
#include <algorithm>

#include "common/sparse/products.h"

namespace cvops::sparse {
namespace {

// Splits the last axis of a weight (K, I, G * O).
Tensor by_group(const Tensor& weight, int64_t groups) {
  const int64_t outputs = weight.sizes[2] / groups, *strides = weight.strides;
  return as_strided(weight, {weight.sizes[0], weight.sizes[1], groups, outputs},
                    {strides[0], strides[1], outputs * strides[2], strides[2]});
}

// The features' gradient is a convolution with this weight.
Tensor transposed(const Tensor& weight) { return permuted(weight, {0, 3, 2, 1}); }

// ---- The CPU, whose GEMM takes a bundle of a few groups as one block-diagonal matrix

constexpr int64_t kBundleChannels = 64;

// Whether the direct kernels are faster. Their SIMD lanes run along the groups.
bool is_narrow_for_cpu(const Tensor& weight) {
  const int64_t inputs = weight.sizes[1], groups = weight.sizes[2], outputs = weight.sizes[3];
  if (std::min(inputs, outputs) == 1) return inputs == outputs || groups >= 8;
  return inputs * outputs > 0 && inputs * outputs <= 16 && groups >= 32;
}

// Returns rows (N, G * C) as (N, C, G), which the direct kernels read.
Tensor groups_last(const Plan& plan, const Tensor& rows, int64_t groups) {
  const int64_t count = rows.sizes[0], channels = rows.sizes[1] / groups;
  if (channels == 1 || groups == 1) return reshaped(rows, {count, channels, groups});
  const Tensor result = plan.scratch(rows.dtype, {count, channels, groups});
  plan.launch("put_groups_last", {reshaped(rows, {count, groups, channels}), result});
  return result;
}

int64_t groups_per_bundle(const Tensor& weight) {
  const int64_t widest = std::max({weight.sizes[1], weight.sizes[3], int64_t(1)});
  return std::max<int64_t>(kBundleChannels / widest, 1);
}

// Calls body(first, count, matrices, blocks) for each run of up to `size` groups. `matrices` is
// scratch (K, count * I, count * O), and `blocks` views its diagonal blocks as (K, I, count, O).
template <typename Body>
void for_each_bundle(const Plan& plan, const Tensor& weight, int64_t size, const Body& body) {
  const int64_t taps = weight.sizes[0], inputs = weight.sizes[1], groups = weight.sizes[2],
                outputs = weight.sizes[3];
  for (int64_t first = 0; first < groups; first += size) {
    const ScratchScope scope(plan);
    const int64_t count = std::min(size, groups - first), width = count * outputs;
    const Tensor matrices = plan.scratch(weight.dtype, {taps, count * inputs, width});
    body(first, count, matrices,
         as_strided(matrices, {taps, inputs, count, outputs},
                    {matrices.strides[0], width, inputs * width + outputs, 1}));
  }
}

void multiply_in_bundles(const Plan& plan, const Product& whole, int64_t size,
                         const Tensor& output) {
  const int64_t inputs = whole.weight.sizes[1], outputs = whole.weight.sizes[3];
  for_each_bundle(plan, whole.weight, size,
                  [&](int64_t first, int64_t count, const Tensor& matrices, const Tensor& blocks) {
    plan.fill_bytes(matrices, 0);
    plan.copy(whole.weight.narrow(2, first, count), blocks);
    Product part{plan.dense(whole.rows.narrow(1, first * inputs, count * inputs)), matrices,
                 whole.bias ? whole.bias.narrow(0, first * outputs, count * outputs) : Tensor{},
                 whole.table};
    part.is_mirrored = whole.is_mirrored;
    const Tensor columns = output.narrow(1, first * outputs, count * outputs);
    if (count == whole.weight.sizes[2]) return multiply(plan, part, output);
    const Tensor sums = plan.scratch(output.dtype, Sizes::of(columns));
    multiply(plan, part, sums);
    plan.copy(sums, columns);
  });
}

// The product's weight is (K, I, G, O), and its other tensors are contiguous.
void multiply_on_cpu(const Plan& plan, const Product& product, const Tensor& output) {
  const Tensor& weight = product.weight;
  if (output.numel() == 0) return;
  if (is_stale(plan, product.indices, product.expected_indices))
    return plan.fill_bytes(output, 0xff);
  if (is_narrow_for_cpu(weight)) {
    plan.launch("sparse_grouped_conv",
                {groups_last(plan, product.rows, weight.sizes[2]),
                 plan.dense(permuted(weight, {0, 3, 1, 2})), product.bias, product.table, output},
                {{"is_mirrored", product.is_mirrored}});
    return;
  }
  const int64_t size = groups_per_bundle(weight);
  multiply_in_bundles(plan, product, size, output);
  // The zeros between the blocks would spread one group's infinity or NaN to the others.
  if (size > 1 && plan.launch("find_nan", {output})[0])
    multiply_in_bundles(plan, product, 1, output);
}

void weight_gradient_on_cpu(const Plan& plan, const Tensor& rows, const Tensor& grad,
                            const Tensor& table, const Tensor& result) {
  const int64_t inputs = result.sizes[1], groups = result.sizes[2], outputs = result.sizes[3];
  if (result.numel() == 0) return;
  if (is_narrow_for_cpu(result)) {
    const Tensor target = permuted(result, {0, 3, 1, 2});
    const Tensor sums = plan.scratch(result.dtype, Sizes::of(target));
    plan.launch("sparse_grouped_weight_gradient",
                {groups_last(plan, rows, groups), groups_last(plan, grad, groups), table, sums});
    return plan.copy(sums, target);
  }
  for_each_bundle(plan, result, groups_per_bundle(result),
                  [&](int64_t first, int64_t count, const Tensor& matrices, const Tensor& blocks) {
    plan.launch("sparse_weight_gradient",
                {plan.dense(rows.narrow(1, first * inputs, count * inputs)),
                 plan.dense(grad.narrow(1, first * outputs, count * outputs)), table, matrices});
    plan.copy(blocks, result.narrow(2, first, count));
  });
}

// ---- CUDA, whose GEMM skips the blocks of zeros

// Sorting pays only for this many rows, and only if a row's taps could gather this many bytes.
constexpr int64_t kFewestOrderedRows = 1 << 15, kFewestOrderedBytes = 6000;
// A kernel with fewer taps is usually as wide as its stride, so that no two rows share an input.
constexpr int64_t kFewestOverlappingTaps = 9;
// The direct kernels fit a group into a warp, and a pair into 32 bits.
constexpr int64_t kWidestGroup = 32, kMostEntries = 1 << 30;

// A contiguous rulebook over `in_rows` input rows, and what the kernels derive from it.
struct Rulebook {
  Tensor table;
  int64_t in_rows;
  Cached row_lists, locality_order, tap_order;

  // Whether the direct kernels can take these groups, and are the faster ones.
  bool suits_direct_kernels(const Tensor& weight) const {
    const auto [fewer, more] = std::minmax(weight.sizes[1], weight.sizes[3]);
    if (more > kWidestGroup || std::max(in_rows, table.sizes[0]) * table.sizes[1] > kMostEntries)
      return false;
    // Tensor cores are so much faster in 16 bits that the GEMM wins sooner there.
    return fewer == 1 || (fewer > 0 && fewer * more <= 2 * size_of(weight.dtype));
  }

  // Returns the rulebook without its empty entries, as cuda/sparse/row_lists.cuh describes it.
  Tensor lists(const Plan& plan) {
    return row_lists.get(plan, {table.sizes[0], table.sizes[1] / 4 + 1, 4},
                         [&](const Tensor& target) {
      plan.launch("list_sparse_rows", {table, target}, {{"in_rows", in_rows}});
    });
  }

  // Returns an order of the output rows in which neighbours are adjacent, if that pays.
  Tensor order_by_locality(const Plan& plan, const Tensor& rows) {
    const int64_t taps = table.sizes[1];
    if (table.sizes[0] < kFewestOrderedRows || taps < kFewestOverlappingTaps ||
        taps * rows.sizes[1] * size_of(rows.dtype) < kFewestOrderedBytes)
      return {};
    return locality_order.get(plan, {table.sizes[0]}, [&](const Tensor& order) {
      plan.launch("order_sparse_rows_by_locality", {lists(plan), order},
                  {{"taps", taps}, {"in_rows", in_rows}});
    });
  }

  // Returns an order in which the output rows with the same taps are adjacent, if that pays.
  Tensor order_by_taps(const Plan& plan) {
    if (table.sizes[0] < kFewestOrderedRows || table.sizes[1] <= 3) return {};
    return tap_order.get(plan, {table.sizes[0]}, [&](const Tensor& order) {
      plan.launch("order_sparse_rows", {table, order});
    });
  }
};

// The product's weight is (K, I, G, O).
void multiply_directly(const Plan& plan, const Product& product, Rulebook& rulebook,
                       const Tensor& output) {
  plan.launch("sparse_grouped_conv",
              {product.rows, product.weight, rulebook.lists(plan), plan.dense(product.bias),
               rulebook.order_by_locality(plan, product.rows), plan.dense(product.owners),
               plan.dense(product.indices), plan.dense(product.expected_indices), output},
              {{"is_mirrored", product.is_mirrored}});
}

// ---- The ops

void convolve(const Plan& plan, const Tensor& features, const Tensor& weight, const Tensor& bias,
              Rulebook rulebook, int64_t groups, const Tensor& indices,
              const Tensor& expected_indices) {
  fill_output(plan, features.dtype, {rulebook.table.sizes[0], weight.sizes[2]},
              [&](const Tensor& output) {
    Product product{as_rows(plan, features),
                    by_group(plan.is_cuda() ? weight : plan.as_portable(weight), groups),
                    plan.as_portable(bias),
                    rulebook.table,
                    indices,
                    expected_indices};
    if (!plan.is_cuda()) return multiply_on_cpu(plan, product, output);
    if (rulebook.suits_direct_kernels(product.weight))
      return multiply_directly(plan, product, rulebook, output);
    product.weight = weight, product.groups = groups, product.order = rulebook.order_by_taps(plan);
    multiply(plan, product, output);
  });
}

CVOPS_OP(sparse_grouped_conv, (output), const Plan& plan, Arg<kFloat, 2> features,
         Arg<kSame, 3> weight, OptionalArg<kSame, 1> bias, Arg<kInt32, 2> table, int64_t groups,
         bool symmetric, OptionalArg<kInt32, 1> owners, OptionalArg<kIndex, 2> indices,
         OptionalArg<kIndex, 2> expected_indices) {
  require_sites(plan, features, table, symmetric, owners, indices, expected_indices);
  plan.require_range("groups", groups, 1, kMostChannels);
  const int64_t inputs = features.sizes[1], outputs = weight.sizes[2];
  plan.require(inputs % groups == 0,
               {"features has ", inputs, " channels; expected a multiple of groups=", groups});
  plan.require_shape("weight", weight, {table.sizes[1], inputs / groups, kAnySize});
  plan.require_range("O, the last axis of weight,", outputs, 0, kMostChannels);
  plan.require(outputs % groups == 0,
               {"weight has ", outputs, " outputs; expected a multiple of groups=", groups});
  plan.require_shape("bias", bias, {outputs});
  convolve(plan, features, weight, bias, {plan.dense(table), features.sizes[0]}, groups, indices,
           expected_indices);
}

// This is sparse_grouped_conv for a caller that keeps what CUDA derives from the rulebook.
CVOPS_PRIVATE_OP(sparse_grouped_conv_with_cache, (output, row_lists, locality_order, tap_order),
                 const Plan& plan, Arg<kFloat, 2> features, Arg<kSame, 3> weight,
                 OptionalArg<kSame, 1> bias, Arg<kInt32, 2> table, int64_t groups,
                 OptionalArg<kIndex, 2> indices, OptionalArg<kIndex, 2> expected_indices,
                 OptionalArg<kInt32, 3> row_lists, OptionalArg<kInt32, 1> locality_order,
                 OptionalArg<kInt32, 1> tap_order) {
  convolve(
      plan, features, weight, bias,
      {plan.dense(table), features.sizes[0], {row_lists, 1}, {locality_order, 2}, {tap_order, 3}},
      groups, indices, expected_indices);
}

// In the two gradients' ops, `grad` comes from `as_rows`, and the results have its dtype.

// `reverse` (N, K) leads from the inputs to the rows of `grad`.
CVOPS_PRIVATE_OP(sparse_grouped_features_gradient,
                 (grad_features, row_lists, locality_order, tap_order), const Plan& plan,
                 Arg<kFloat, 2> grad, Arg<kFloat, 3> weight, Arg<kInt32, 2> reverse, int64_t groups,
                 OptionalArg<kInt32, 1> owners, bool is_mirrored, OptionalArg<kInt32, 3> row_lists,
                 OptionalArg<kInt32, 1> locality_order, OptionalArg<kInt32, 1> tap_order) {
  const Tensor output = plan.output(0, grad.dtype, {reverse.sizes[0], weight.sizes[1] * groups});
  Rulebook rulebook{
      plan.dense(reverse), grad.sizes[0], {row_lists, 1}, {locality_order, 2}, {tap_order, 3}};
  Product product{grad,
                  transposed(by_group(plan.is_cuda() ? weight : plan.as_portable(weight), groups)),
                  {},
                  rulebook.table};
  product.is_mirrored = is_mirrored, product.owners = owners;
  if (!plan.is_cuda()) return multiply_on_cpu(plan, product, output);
  if (rulebook.suits_direct_kernels(product.weight))
    return multiply_directly(plan, product, rulebook, output);
  Gradients gradients{
      grad,   weight,     false, groups, output, rulebook.table, rulebook.order_by_taps(plan),
      owners, is_mirrored};
  gradients.table = rulebook.table;
  compute_gradients_on_cuda(plan, gradients);
}

// The gradient of the bias is left out unless it is wanted, and the same kernel can compute it.
CVOPS_PRIVATE_OP(sparse_grouped_weight_gradient,
                 (grad_weight, grad_bias, row_lists, locality_order, pair_lists), const Plan& plan,
                 Arg<kFloat, 2> grad, Arg<kFloat, 2> features, Arg<kFloat, 3> weight,
                 Arg<kInt32, 2> table, int64_t groups, bool wants_bias,
                 OptionalArg<kInt32, 3> row_lists, OptionalArg<kInt32, 1> locality_order,
                 OptionalArg<kInt32, 1> pair_lists) {
  const Tensor rows = as_rows(plan, features);
  const Tensor grad_weight = plan.output(0, grad.dtype, Sizes::of(weight));
  const Tensor result = by_group(grad_weight, groups);
  Rulebook rulebook{plan.dense(table), features.sizes[0], {row_lists, 2}, {locality_order, 3}};
  if (!plan.is_cuda()) return weight_gradient_on_cpu(plan, rows, grad, rulebook.table, result);
  if (rulebook.suits_direct_kernels(result)) {
    plan.launch("sparse_grouped_weight_gradient",
                {rows, grad, rulebook.table, rulebook.order_by_locality(plan, rows), result,
                 wants_bias ? plan.output(1, grad.dtype, {weight.sizes[2]}) : Tensor{}});
    return;
  }
  Gradients gradients{grad, weight, false, groups};
  gradients.grad_weight = grad_weight, gradients.rows = rows, gradients.table = rulebook.table;
  gradients.pair_lists = {pair_lists, 4};
  compute_gradients_on_cuda(plan, gradients);
}

}  // namespace
}  // namespace cvops::sparse
