// The plans of masked convolution, which runs on the sparse convolution's kernels.
//
// A pass marks the pixels that take part, copies them into rows of channels, runs a sparse
// convolution over a rulebook (a table of each output row's source row at each tap), and copies the
// rows back.
#include <algorithm>

#include "common/sparse/products.h"

namespace cvops::masked {
namespace {

// The mapping between the pixels that take part and rows of channels. The CPU has rows for those
// pixels only. CUDA has a row for every pixel, because counting them would synchronise.
struct Pixels {
  Tensor slots;    // each pixel's row, or -1
  Tensor numbers;  // each row's pixel, or -1
  Sizes sides;

  // `marks` holds each pixel's own index, or -1. On the CPU it is overwritten.
  static Pixels of(const Plan& plan, const Tensor& marks, const Sizes& sides) {
    if (plan.is_cuda()) return {marks, marks, sides};
    int *slots = marks.data<int>(), count = 0;
    const int total = marks.numel();
    for (int i = 0; i < total; ++i) count += slots[i] >= 0;
    // The spare element lets the loop below write without a branch.
    const Tensor numbers = plan.scratch(Dtype::int32, {count + int64_t(1)});
    for (int i = 0, row = 0; i < total; ++i) {
      const bool takes_part = slots[i] >= 0;
      numbers.data<int>()[row] = i, slots[i] = takes_part ? row : -1;
      row += takes_part;
    }
    return {marks, numbers.narrow(0, 0, count), sides};
  }

  int64_t count() const { return numbers.sizes[0]; }

  // The sizes of rows in the layout of sparse::as_rows.
  Sizes row_sizes(const Plan& plan, Dtype dtype, int64_t channels) const {
    const int64_t pack = plan.is_cuda() ? 16 / size_of(dtype) : 1;
    return {count(), ceil_div(channels, pack) * pack};
  }

  // Copies maps (N, C, H, W) to such rows. With `clears_others`, CUDA's rows for the pixels that
  // take no part are zeros.
  void copy_to_rows(const Plan& plan, const Tensor& maps, const Tensor& rows,
                    bool clears_others) const {
    const ScratchScope scope(plan);
    if (is_dense(maps, Layout::channels_last)) {
      plan.launch("masked_rows", {by_pixel(plan, maps, rows.dtype), numbers, rows});
      return;
    }
    if (clears_others && plan.is_cuda()) plan.fill_bytes(rows, 0);
    plan.launch("rows_of_pixels", {plan.dense(maps, rows.dtype), slots, rows});
  }

  Tensor rows_of(const Plan& plan, const Tensor& maps, Dtype dtype) const {
    if (plan.is_cuda() && is_dense(maps, Layout::channels_last))
      return sparse::as_rows(plan, by_pixel(plan, maps, dtype));
    const Tensor rows = plan.scratch(dtype, row_sizes(plan, dtype, maps.sizes[1]));
    copy_to_rows(plan, maps, rows, false);
    return rows;
  }

  // Copies rows back to contiguous maps. A pixel without a row gets zeros.
  void copy_to_maps(const Plan& plan, const Tensor& rows, const Tensor& maps) const {
    plan.launch("pixels_of_rows", {rows, slots, maps});
  }

 private:
  Tensor by_pixel(const Plan& plan, const Tensor& maps, Dtype dtype) const {
    return dense_view(plan.dense(maps, dtype, Layout::channels_last).address, dtype,
                      {slots.sizes[0], maps.sizes[1]});
  }
};

Options window_options(const Sizes& sides, const Sizes& source_sides, const Sizes& kernel,
                       const Sizes& padding) {
  return {{"sides", sides},
          {"source_sides", source_sides},
          {"kernel_width", kernel.items[1]},
          {"padding", padding}};
}

// Says which source pixel each tap of each target pixel reads, and builds tables of that.
struct Rulebook {
  Pixels targets, sources;
  Sizes kernel, padding;
  int64_t max_entries;  // of a table
  // CUDA lists the selected pixels, and builds the table up front if it is small enough.
  Tensor listed, whole_table;

  // Returns the transposed convolution's rulebook, whose taps are in reverse order.
  Rulebook mirrored() const {
    const auto other_side = [&](int axis) { return kernel.items[axis] - 1 - padding.items[axis]; };
    return {sources, targets, kernel, {other_side(0), other_side(1)}, max_entries};
  }

  Tensor table(const Plan& plan, const Tensor& pixels, int64_t first_tap, int64_t taps) const {
    if (whole_table) return whole_table;
    const Tensor table = plan.scratch(Dtype::int32, {pixels.sizes[0], taps});
    plan.launch("masked_table", {pixels, sources.slots, table},
                window_options(targets.sides, sources.sides, kernel, padding) +
                    Options{{"first_tap", first_tap}});
    return table;
  }

  // Convolves as many targets at a time as a table may hold.
  void multiply(const Plan& plan, sparse::Product product, const Tensor& output) const {
    const int64_t taps = kernel.product(), count = targets.count();
    const bool is_whole = count * taps <= max_entries;
    // A multiple of 8 rows keeps each band of the output aligned.
    const int64_t band = is_whole ? count : max_entries / taps / 8 * 8;
    if (is_whole) product.order = listed;
    for (int64_t first = 0; first < count; first += band) {
      const ScratchScope scope(plan);
      const int64_t length = std::min(band, count - first);
      product.table = table(plan, targets.numbers.narrow(0, first, length), 0, taps);
      sparse::multiply(plan, product, output.narrow(0, first, length));
    }
  }

  // Fills `gradient` (taps, C, O) a few taps at a time, so that no sum over the pixels is split.
  void write_weight_gradient(const Plan& plan, const Tensor& rows, const Tensor& grad_rows,
                             const Tensor& gradient) const {
    const int64_t taps = kernel.product();
    const int64_t step = std::max<int64_t>(max_entries / std::max<int64_t>(targets.count(), 1), 1);
    const Options options =
        plan.is_cuda() ? Options{{"allows_tf32", plan.allows_tf32(rows)}} : Options{};
    for (int64_t first = 0; first < taps; first += step) {
      const ScratchScope scope(plan);
      const Tensor part = gradient.narrow(0, first, std::min(step, taps - first));
      const Tensor sums = plan.scratch(rows.dtype, Sizes::of(part));
      plan.launch("sparse_weight_gradient",
                  {rows, grad_rows, table(plan, targets.numbers, first, part.sizes[0]), sums},
                  options);
      plan.copy(sums, part);
    }
  }
};

Rulebook forward_rulebook(const Plan& plan, const Tensor& features, const Tensor& mask,
                          const Tensor& weight, const IntList<2>& margins) {
  // A table may have as many entries as the input and output have elements together, or this many
  // if that is more. A larger one is built and used in pieces.
  constexpr int64_t kLeastTableLimit = 1 << 22;
  const Sizes sides = Sizes::of(mask, 1), source_sides = Sizes::of(features, 2);
  const Sizes kernel = Sizes::of(weight, 2), padding{margins[0], margins[1]};
  const int64_t sources = (Sizes{features.sizes[0]} + source_sides).product();
  const int64_t targets = mask.numel(), taps = kernel.product();
  const int64_t max_entries = std::clamp<int64_t>(features.numel() + weight.sizes[0] * targets,
                                                  kLeastTableLimit, INT32_MAX);
  const int64_t list_length = (plan.is_cuda() ? targets : 0) + 1;
  const Tensor marks = plan.scratch(Dtype::int32, {sources + targets + list_length});
  const bool is_whole = plan.is_cuda() && targets * taps <= max_entries;
  const Tensor table = is_whole ? plan.scratch(Dtype::int32, {targets, taps}) : Tensor{};
  plan.launch("mark_masked_pixels", {plan.dense(mask), marks, table},
              window_options(sides, source_sides, kernel, padding) + Options{{"tap_count", taps}});
  return {Pixels::of(plan, marks.narrow(0, sources, targets), sides),
          Pixels::of(plan, marks.narrow(0, 0, sources), source_sides),
          kernel,
          padding,
          max_entries,
          marks.narrow(0, sources + targets, list_length),
          table};
}

Dtype product_dtype(const Plan& plan, const Tensor& features, const Tensor& weight,
                    const Tensor& bias) {
  return plan.is_cuda() ? geometry_dtype(features, {weight, bias}) : working_dtype(features.dtype);
}

// Views a weight that is contiguous or channels-last as (taps, C, O).
Tensor as_matrices(const Tensor& weight) {
  return as_strided(weight, {weight.sizes[2] * weight.sizes[3], weight.sizes[1], weight.sizes[0]},
                    {weight.strides[3], weight.strides[1], weight.strides[0]});
}

CVOPS_OP(masked_conv2d, (output), const Plan& plan, Arg<kFloat, 4> features, Arg<kAnyDtype, 3> mask,
         Arg<kFloat, 4> weight, OptionalArg<kFloat, 1> bias, IntList<2> padding) {
  const int64_t images = features.sizes[0], outputs = weight.sizes[0];
  plan.require_shape("weight", weight, {outputs, features.sizes[1], kAnySize, kAnySize});
  plan.require_range("the number of taps in weight", Sizes::of(weight, 2).product(), 1,
                     sparse::kMostTaps);
  plan.require(outputs <= sparse::kMostChannels && weight.sizes[1] <= sparse::kMostChannels,
               {"weight has shape ", weight, "; expected up to 2^24 channels in and out"});
  plan.require_shape("bias", bias, {outputs});
  plan.require_range("padding", padding, 0, 1 << 28);
  Sizes sides = Sizes::of(features, 2);
  plan.require((Sizes{images} + sides).product() <= INT32_MAX && mask.numel() <= INT32_MAX,
               {"features and mask have shapes ", features, " and ", mask,
                "; expected fewer than 2^31 pixels in each"});
  for (const int axis : {0, 1}) {
    plan.require_range("a side of features", sides.items[axis], 0, INT32_MAX);
    sides.items[axis] += 2 * padding[axis] - weight.sizes[2 + axis] + 1;
    plan.require(sides.items[axis] >= 0, {"weight has shape ", weight, "; expected a kernel that ",
                                          "fits features ", features, " with padding ", padding});
  }
  plan.require_shape("mask", mask, Sizes{images} + sides);

  const Sizes sizes = Sizes{images, outputs} + sides;
  if (sizes.product() == 0) return void(plan.output(0, features.dtype, sizes));
  const Rulebook rulebook = forward_rulebook(plan, features, mask, weight, padding);
  const Dtype dtype = product_dtype(plan, features, weight, bias);
  const Tensor rows = plan.scratch(dtype, {rulebook.targets.count(), outputs});
  {
    const ScratchScope scope(plan);
    sparse::Product product{rulebook.sources.rows_of(plan, features, dtype),
                            as_matrices(plan.dense(weight, dtype, layout_of(weight))),
                            plan.dense(bias, dtype)};
    // The host cannot know what share of the pixels a mask keeps. This guess only selects a kernel.
    product.busy_share = 0.25;
    rulebook.multiply(plan, product, rows);
  }
  const Tensor output = plan.output(0, features.dtype, sizes);
  const Tensor maps = dtype == output.dtype ? output : plan.scratch(dtype, sizes);
  rulebook.targets.copy_to_maps(plan, rows, maps);
  if (dtype != output.dtype) plan.copy(maps, output);
}

// The bias's gradient is the start of the sum of `grad_rows`, which is the output's gradient as
// rows.
CVOPS_PRIVATE_OP(masked_conv2d_gradients, (grad_features, grad_weight, grad_rows), const Plan& plan,
                 Arg<kFloat, 4> grad, Arg<kFloat, 4> features, Arg<kAnyDtype, 3> mask,
                 Arg<kFloat, 4> weight, OptionalArg<kFloat, 1> bias, IntList<2> padding,
                 IntList<3> needs) {
  const Rulebook rulebook = forward_rulebook(plan, features, mask, weight, padding);
  const Dtype dtype = product_dtype(plan, features, weight, bias);
  const Sizes row_sizes = rulebook.targets.row_sizes(plan, dtype, grad.sizes[1]);
  const Tensor grad_rows =
      needs[2] ? plan.output(2, dtype, row_sizes) : plan.scratch(dtype, row_sizes);
  rulebook.targets.copy_to_rows(plan, grad, grad_rows, true);
  if (needs[1]) {
    const ScratchScope scope(plan);
    rulebook.write_weight_gradient(plan, rulebook.sources.rows_of(plan, features, dtype), grad_rows,
                                   as_matrices(plan.output(1, weight.dtype, Sizes::of(weight))));
  }
  if (!needs[0]) return;
  const Tensor rows = plan.scratch(dtype, {rulebook.sources.count(), features.sizes[1]});
  {
    const ScratchScope scope(plan);
    const Tensor matrices = as_matrices(plan.dense(weight, dtype, layout_of(weight)));
    sparse::Product product{grad_rows, permuted(matrices, {0, 2, 1})};
    product.is_mirrored = true;
    rulebook.mirrored().multiply(plan, product, rows);
  }
  rulebook.sources.copy_to_maps(plan, rows, plan.output(0, dtype, Sizes::of(features)));
}

}  // namespace
}  // namespace cvops::masked
