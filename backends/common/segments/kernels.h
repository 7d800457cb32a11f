// The kernels that reduce groups of rows, or take their softmax. ops/segments/_groups.py defines
// what they compute. All tensors are contiguous, and exactly one of `index` and `offsets` is given.
//
// The backend supplies:
//
//   dispatch_lanes(dtype, channels, body)
//       calls body with the Lanes for a float dtype
//   sort_by_group(context, index, count, offsets)
//       fills `offsets` and returns a stable order of the rows, with those in no group last
//   run_pass(context, segments, pass)
//       checks the offsets, and calls `run_rounds` of schedule.h
//   sum_without_sorting(context, shape, input, index, output, is_mean, deterministic)
//       computes a sum or a mean by index, or returns false where a sort serves better
//   repeat_by_index(context, shape, grad, index, grad_input, is_mean)
//       computes the gradient of a sum or a mean by index
#pragma once

#include <limits>

#include "common/segments/passes.h"

namespace CVOPS_BACKEND {
namespace {

CVOPS_CHOICES(GroupReduction, sum, mean, min, max);

CVOPS_OPTIONS(GroupReductionOptions, {
  int64_t num_groups, dim;
  GroupReduction reduce;
  bool skips_nan;
  double lowest;  // With skips_nan, the lowest finite flipped value of the caller's own dtype.
});

// This keeps every sum of positions within an int.
constexpr int64_t kMaxRows = 1 << 30;

GroupedShape shape_of(const Tensor& input, const Tensor& index, const Tensor& offsets,
                      int64_t count, int64_t dim) {
  if (bool(index) == bool(offsets)) reject("exactly one of index and offsets must be given");
  if (dim < 0 || dim >= input.dims) reject("dim is not an axis of the input");
  const int64_t rows = input.sizes[dim];
  if (rows > kMaxRows || count < 0 || count > kMaxRows)
    reject("there are over 2^30 rows or groups");
  int64_t batch = 1, channels = 1;
  for (int axis = 0; axis < input.dims; ++axis) {
    if (axis != dim) (axis < dim ? batch : channels) *= input.sizes[axis];
  }
  return {batch, channels, int(rows), int(count)};
}

Segments segments_of(const Context& context, const GroupedShape& shape, const Tensor& index,
                     Tensor offsets) {
  const int* order = index ? sort_by_group(context, index, shape.count, offsets) : nullptr;
  return {shape, Indices(offsets), order};
}

template <typename L>
Extreme<L> extreme_of(const Tensor& input, bool by_offsets, const GroupReductionOptions& options) {
  using Limits = std::numeric_limits<typename L::Scalar>;
  Extreme<L> pass{input.data<typename L::Stored>()};
  pass.is_min = options.reduce == GroupReduction::min;
  pass.skips_nan = options.skips_nan;
  pass.start = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  if (options.skips_nan) pass.start = options.lowest;
  pass.keeps_start = by_offsets;
  return pass;
}

// Reduces `input` along `dim` into `output`. For a minimum or a maximum, `winners` may take their
// rows instead, or as well.
CVOPS_KERNEL(reduce_groups, const Context& context, Arg<kFloat | kInt64> input,
             OptionalArg<kIndex, 1> index, OptionalArg<kIndex, 1> offsets,
             OptionalArg<kSame> output, OptionalArg<kInt64> winners, GroupReductionOptions options,
             bool deterministic) {
  const bool is_extreme = options.reduce >= GroupReduction::min;
  const bool is_mean = options.reduce == GroupReduction::mean;
  if (!is_extreme && (winners || !output)) reject("a sum or a mean has an output and no winners");
  const GroupedShape shape = shape_of(input, index, offsets, options.num_groups, options.dim);
  if (index && !is_extreme &&
      sum_without_sorting(context, shape, input, index, output, is_mean, deterministic))
    return;
  const Segments segments = segments_of(context, shape, index, offsets);
  const auto reduce = [&](auto lanes) {
    using L = decltype(lanes);
    using T = typename L::Stored;
    if (!is_extreme) {
      return run_pass(context, segments, Sum<L>{input.data<T>(), output.data<T>(), is_mean});
    }
    Extreme<L> pass = extreme_of<L>(input, bool(offsets), options);
    pass.output = output.data<T>(), pass.winners = winners.data<int64_t>();
    run_pass(context, segments, pass);
  };
  if (input.dtype == Dtype::int64) return reduce(ScalarLanes<int64_t>{});
  dispatch_lanes(input.dtype, segments.channels, reduce);
}

// Computes `grad_input` from the result's `grad`. Only a minimum or a maximum needs `input`.
CVOPS_KERNEL(reduce_groups_backward, const Context& context, Arg<kFloat> grad,
             OptionalArg<kSame> input, OptionalArg<kIndex, 1> index, OptionalArg<kIndex, 1> offsets,
             Arg<kSame> grad_input, GroupReductionOptions options) {
  const bool is_extreme = options.reduce >= GroupReduction::min;
  const bool is_mean = options.reduce == GroupReduction::mean;
  if (is_extreme && !input) reject("the gradient of a minimum or a maximum needs the input");
  const GroupedShape shape = shape_of(grad_input, index, offsets, options.num_groups, options.dim);
  if (index && !is_extreme)
    return repeat_by_index(context, shape, grad, index, grad_input, is_mean);
  const Segments segments = segments_of(context, shape, index, offsets);
  dispatch_lanes(grad.dtype, segments.channels, [&](auto lanes) {
    using L = decltype(lanes);
    using T = typename L::Stored;
    if (!is_extreme) {
      return run_pass(context, segments, Repeat<L>{grad.data<T>(), grad_input.data<T>(), is_mean});
    }
    Extreme<L> pass = extreme_of<L>(input, bool(offsets), options);
    pass.grad = grad.data<T>(), pass.by_row = grad_input.data<T>();
    run_pass(context, segments, pass);
  });
}

// Writes the softmax of `input` to `output`. Given the softmax's `grad`, it writes the input's
// gradient there instead.
CVOPS_KERNEL(group_softmax, const Context& context, Arg<kFloat> input, OptionalArg<kSame> grad,
             OptionalArg<kIndex, 1> index, OptionalArg<kIndex, 1> offsets, Arg<kSame> output,
             int64_t num_groups, int64_t dim) {
  const GroupedShape shape = shape_of(input, index, offsets, num_groups, dim);
  const Segments segments = segments_of(context, shape, index, offsets);
  dispatch_lanes(input.dtype, segments.channels, [&](auto lanes) {
    using L = decltype(lanes);
    using T = typename L::Stored;
    const T *x = input.data<T>(), *g = grad.data<T>();
    if (grad) return run_pass(context, segments, Softmax<L, true>{x, g, output.data<T>()});
    run_pass(context, segments, Softmax<L, false>{x, g, output.data<T>()});
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
