// The plans of the ops that reduce groups of rows, or take their softmax, and of their gradients.
// ops/segments/_groups.py defines what they compute.
#include <cfloat>

#include "common/points/checks.h"

namespace cvops {
namespace {

// Which rows form each group, ready for the kernels. One of the two tensors is absent.
struct Grouping {
  Tensor index, offsets;
  int64_t count;
  int dim;  // This is not negative.

  Grouping(const Plan& plan, const Tensor& input, const Tensor& index, const Tensor& offsets,
           int64_t count, int64_t dim)
      : index(plan.as_indices(index)),
        offsets(plan.as_indices(offsets)),
        count(count),
        dim(dim < 0 ? dim + input.dims : dim) {}

  Options options() const { return {{"num_groups", count}, {"dim", dim}}; }

  Sizes reduced_shape(const Tensor& input) const {
    return Sizes::of(input, 0, dim) + Sizes{count} + Sizes::of(input, dim + 1);
  }
};

Grouping checked_grouping(const Plan& plan, const Tensor& input, const Tensor& index,
                          const Tensor& offsets, int64_t num_groups, int64_t dim) {
  constexpr int64_t kMaxGroups = 1 << 29, kMaxRows = 1 << 30;
  plan.require(dim >= -input.dims && dim < input.dims,
               {"dim is ", dim, "; expected an axis of input, whose shape is ", input});
  plan.require_range("num_groups", num_groups, 0, kMaxGroups);
  plan.require(bool(index) != bool(offsets),
               {"index and offsets are both given or both absent; expected one of them"});
  const Grouping groups(plan, input, index, offsets, num_groups, dim);
  const int64_t rows = input.sizes[groups.dim];
  plan.require(rows <= kMaxRows, {"input has ", rows, " rows; expected at most 2^30"});
  plan.require_shape("index", index, {rows});
  plan.require_shape("offsets", offsets, {num_groups + 1});
  plan.require_values("index", groups.index, -1, num_groups - 1);
  if (offsets && !plan.is_cuda()) {
    const int64_t first = Indices(groups.offsets)[0], last = Indices(groups.offsets)[num_groups];
    plan.require(first >= 0 && last <= rows,
                 {"offsets run from ", first, " to ", last, "; expected 0 to at most ", rows});
    require_rising(plan, "offsets", groups.offsets);
  }
  return groups;
}

// Returns the dtype in which the kernels take a tensor. They are compiled for few, to keep the
// number of template instances small.
Dtype operand_dtype(const Plan& plan, const Tensor& tensor, int dim) {
  if (only(tensor.dtype) & kInteger) return Dtype::int64;
  const bool fills_packs = !plan.is_cuda() || Sizes::of(tensor, dim + 1).product() % 4 == 0;
  return fills_packs ? tensor.dtype : working_dtype(tensor.dtype);
}

Tensor as_operand(const Plan& plan, const Tensor& tensor, Dtype dtype) {
  const bool is_read_in_packs = plan.is_cuda() && dtype != Dtype::int64;
  return is_read_in_packs ? plan.aligned(tensor, dtype) : plan.dense(tensor, dtype);
}

// Returns the lowest finite value that the kernels can meet in that dtype. They find a minimum by
// negating floats, and by inverting the bits of integers.
double lowest_value(Dtype dtype, bool is_min) {
  if (dtype == Dtype::float64) return -DBL_MAX;
  if (dtype == Dtype::float32) return -FLT_MAX;
  if (dtype == Dtype::float16) return -0x1.ffcp15;
  if (dtype == Dtype::bfloat16) return -0x1.fep127;
  if (dtype == Dtype::uint8) return is_min ? ~255 : 0;
  return -double(uint64_t(1) << (8 * size_of(dtype) - 1));
}

bool is_extreme(const char* reduce) { return is_one_of(reduce, {"min", "max"}); }

Options reduction_options(const Grouping& groups, Dtype dtype, const char* reduce, bool skips_nan) {
  return groups.options() + Options{{"reduce", reduce},
                                    {"skips_nan", skips_nan},
                                    {"lowest", lowest_value(dtype, is_one_of(reduce, {"min"}))}};
}

// Writes either `output` or `winners`.
void launch_reduction(const Plan& plan, const Tensor& input, const Grouping& groups,
                      const char* reduce, bool skips_nan, const Tensor& output,
                      const Tensor& winners) {
  if (output.numel() == 0 && winners.numel() == 0) return;
  const bool has_atomics = plan.is_cuda() && groups.index && !is_extreme(reduce);
  const Tensor rows = as_operand(plan, input, operand_dtype(plan, input, groups.dim));
  plan.launch("reduce_groups", {rows, groups.index, groups.offsets, output, winners},
              reduction_options(groups, input.dtype, reduce, skips_nan) +
                  Options{{"deterministic", has_atomics && plan.is_deterministic()}});
}

void reduce_values(const Plan& plan, const Tensor& input, const Grouping& groups,
                   const char* reduce, bool skips_nan) {
  plan.require(is_one_of(reduce, {"sum", "mean", "min", "max"}),
               {"reduce is '", reduce, "'; expected sum, mean, min or max"});
  write_output(plan, 0, input.dtype, groups.reduced_shape(input),
               operand_dtype(plan, input, groups.dim), [&](const Tensor& output) {
    launch_reduction(plan, input, groups, reduce, skips_nan, output, {});
  });
}

CVOPS_OP(reduce_groups, (output), const Plan& plan, Arg<kFloat> input,
         OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets, int64_t num_groups,
         int64_t dim, const char* reduce, bool skips_nan) {
  const Grouping groups = checked_grouping(plan, input, index, offsets, num_groups, dim);
  reduce_values(plan, input, groups, reduce, skips_nan);
}

CVOPS_OP(reduce_integer_groups, (output), const Plan& plan, Arg<kInteger> input,
         OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets, int64_t num_groups,
         int64_t dim, const char* reduce, bool skips_nan) {
  const Grouping groups = checked_grouping(plan, input, index, offsets, num_groups, dim);
  reduce_values(plan, input, groups, reduce, skips_nan);
}

CVOPS_OP(group_winners, (winners), const Plan& plan, Arg<kFloat | kInteger> input,
         OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets, int64_t num_groups,
         int64_t dim, const char* reduce, bool skips_nan) {
  plan.require(is_extreme(reduce), {"reduce is '", reduce, "'; expected min or max"});
  const Grouping groups = checked_grouping(plan, input, index, offsets, num_groups, dim);
  launch_reduction(plan, input, groups, reduce, skips_nan, {},
                   plan.output(0, Dtype::int64, groups.reduced_shape(input)));
}

// It reads the values of `input` only for a minimum or a maximum.
CVOPS_PRIVATE_OP(reduce_groups_backward, (grad_input), const Plan& plan, Arg<kFloat> grad,
                 Arg<kSame> input, OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets,
                 int64_t num_groups, int64_t dim, const char* reduce, bool skips_nan) {
  const Grouping groups(plan, input, index, offsets, num_groups, dim);
  const Dtype dtype = operand_dtype(plan, input, groups.dim);
  const Tensor rows = is_extreme(reduce) ? as_operand(plan, input, dtype) : Tensor{};
  plan.launch("reduce_groups_backward",
              {as_operand(plan, grad, dtype), rows, groups.index, groups.offsets,
               plan.output(0, dtype, Sizes::of(input))},
              reduction_options(groups, input.dtype, reduce, skips_nan));
}

// Given the softmax's `grad`, the output is the input's gradient instead.
void take_softmax(const Plan& plan, const Tensor& input, const Tensor& grad,
                  const Grouping& groups) {
  const Dtype dtype = operand_dtype(plan, input, groups.dim);
  write_output(plan, 0, input.dtype, Sizes::of(input), dtype, [&](const Tensor& output) {
    if (output.numel() == 0) return;
    plan.launch("group_softmax",
                {as_operand(plan, input, dtype), as_operand(plan, grad, dtype), groups.index,
                 groups.offsets, output},
                groups.options());
  });
}

CVOPS_OP(group_softmax, (output), const Plan& plan, Arg<kFloat> input,
         OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets, int64_t num_groups,
         int64_t dim) {
  take_softmax(plan, input, {}, checked_grouping(plan, input, index, offsets, num_groups, dim));
}

CVOPS_PRIVATE_OP(group_softmax_backward, (grad_input), const Plan& plan, Arg<kFloat> grad,
                 Arg<kSame> input, OptionalArg<kInteger, 1> index, OptionalArg<kInteger, 1> offsets,
                 int64_t num_groups, int64_t dim) {
  take_softmax(plan, input, grad, Grouping(plan, input, index, offsets, num_groups, dim));
}

}  // namespace
}  // namespace cvops
