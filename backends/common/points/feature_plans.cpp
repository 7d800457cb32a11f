// The plans of the ops that move values by index: gathering, interpolation, the reduction of rows,
// and paired distances.
#include "common/points/checks.h"

namespace cvops {
namespace {

// ---- Features (B, C, N)

void gather_features(const Plan& plan, const Tensor& features, const Tensor& indices,
                     const Tensor& weight) {
  const int64_t points = features.sizes[2];
  require_int32_rows(plan, "features", points);
  plan.require_shape("indices", indices, Sizes{features.sizes[0]} + Sizes::of(indices, 1));
  plan.require_shape("weight", weight, Sizes::of(indices));
  const Tensor terms = checked_int32(plan, "indices", indices, 0, points - 1);
  const Tensor output =
      plan.output(0, features.dtype, Sizes::of(features, 0, 2) + Sizes{indices.sizes[1]});
  if (output.numel() == 0 || terms.numel() == 0) return plan.fill_bytes(output, 0);
  plan.launch("gather_points", {plan.dense(features), terms,
                                plan.dense(weight, working_dtype(features.dtype)), output});
}

CVOPS_OP(gather_points, (output), const Plan& plan, Arg<kFloat, 3> features,
         Arg<kInteger, 2> indices) {
  gather_features(plan, features, indices, {});
}

CVOPS_OP(three_interpolate, (output), const Plan& plan, Arg<kFloat, 3> features,
         Arg<kInteger, 3> indices, Arg<kFloat, 3> weight) {
  gather_features(plan, features, indices, weight);
}

// The backward pass of both. It reads the values of `features` only for the weights' gradient, and
// those of `weight` only for the features'.
CVOPS_PRIVATE_OP(gather_points_backward, (grad_features, grad_weight), const Plan& plan,
                 Arg<kFloat, 3> grad, Arg<kSame, 3> features, Arg<kInteger, 2, 3> indices,
                 OptionalArg<kFloat, 3> weight, bool needs_features, bool needs_weight) {
  const Tensor terms = as_int32(plan, indices);
  const Dtype working = working_dtype(grad.dtype);
  if (needs_features) {
    const ScratchScope scope(plan);
    plan.launch("scatter_to_points",
                {plan.dense(grad), terms, plan.dense(weight, working),
                 plan.output(0, grad.dtype, Sizes::of(features))},
                {{"deterministic", plan.is_cuda() && plan.is_deterministic()}});
  }
  if (needs_weight) {
    plan.launch("weight_gradient", {plan.dense(permuted(features, {0, 2, 1})), terms,
                                    plan.dense(permuted(grad, {0, 2, 1})),
                                    plan.output(1, working, Sizes::of(indices))});
  }
}

// ---- Rows (N, C)

CVOPS_OP(gather_rows, (output), const Plan& plan, Arg<kFloat, 2> features,
         Arg<kInteger, 1> indices) {
  const Tensor output = plan.output(0, features.dtype, {indices.sizes[0], features.sizes[1]});
  if (output.numel() == 0) return;
  plan.launch("gather_rows", {plan.dense(features), plan.as_indices(indices), output});
}

// `is_wide` accumulates float32 in float64, which a mean of large map coordinates needs.
void reduce_into(const Plan& plan, const Tensor& reduced, const Tensor& features,
                 const Tensor& groups, const Tensor& divisors, const char* kind, bool is_wide) {
  if (reduced.numel() == 0) return;
  const bool has_order = plan.is_cuda() && is_one_of(kind, {"sum", "mean"});
  plan.launch(
      "reduce_rows",
      {plan.dense(features), plan.as_indices(groups), plan.as_indices(divisors), reduced},
      {{"kind", kind}, {"deterministic", has_order && plan.is_deterministic()}, {"wide", is_wide}});
}

CVOPS_OP(reduce_rows, (output), const Plan& plan, Arg<kFloat, 2> features, Arg<kInteger, 1> groups,
         Arg<kInteger, 1> counts, const char* reduce_type) {
  plan.require_shape("groups", groups, {features.sizes[0]});
  plan.require(is_one_of(reduce_type, {"max", "sum", "mean", "max_or_zero"}),
               {"reduce_type is '", reduce_type, "'; expected max, sum, mean or max_or_zero"});
  // This kernel narrows its own result, because it need visit only the few groups that have rows.
  const bool narrows = plan.is_cuda() && is_one_of(reduce_type, {"max_or_zero"});
  const Tensor divisors = is_one_of(reduce_type, {"mean"}) ? Tensor(counts) : Tensor{};
  write_output(plan, 0, features.dtype, {counts.sizes[0], features.sizes[1]},
               narrows ? features.dtype : working_dtype(features.dtype),
               [&](const Tensor& reduced) {
    reduce_into(plan, reduced, features, groups, divisors, reduce_type, true);
  });
}

// Sums the rows of each of `count` groups in the working dtype, for backward passes.
CVOPS_PRIVATE_OP(sum_rows, (sums), const Plan& plan, Arg<kFloat, 2> features,
                 Arg<kInteger, 1> groups, int64_t count, bool is_wide) {
  const Tensor sums = plan.output(0, working_dtype(features.dtype), {count, features.sizes[1]});
  reduce_into(plan, sums, features, groups, {}, "sum", is_wide);
}

// ---- Pairs of points

CVOPS_OP(paired_distances, (squared_distances), const Plan& plan, Arg<kFloat, 3> queries,
         Arg<kFloat, 3> points, Arg<kInteger, 2> indices) {
  const Sizes shape = Sizes::of(queries, 0, 2);
  require_int32_rows(plan, "queries", queries.sizes[1]);
  plan.require_shape("points", points, {queries.sizes[0], kAnySize, queries.sizes[2]});
  plan.require_shape("indices", indices, shape);
  const Dtype dtype = working_dtype(queries.dtype);
  write_output(plan, 0, queries.dtype, shape, dtype, [&](const Tensor& distances) {
    if (distances.numel() == 0) return;
    plan.launch("paired_distances", {plan.dense(queries, dtype),
                                     plan.dense(points, dtype),
                                     plan.as_indices(indices),
                                     {},
                                     distances,
                                     {}});
  });
}

}  // namespace
}  // namespace cvops
