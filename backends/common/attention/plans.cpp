// The plans of deformable attention, DCNv3, DCNv4 and deformable aggregation. README.md shows which
// kernel runs when, and geometry.h explains the letters in the shapes.
#include <algorithm>
#include <vector>

#include "common/attention/taps.h"
#include "common/core/plan.h"

namespace cvops::attention {
namespace {

// Refuses a call unless the product of the factors is below 2^bits.
void require_below(const Plan& plan, const char* what, const Sizes& factors, int bits) {
  plan.require(factors.product() < int64_t(1) << bits,
               {what, " is the product of ", factors, "; expected less than 2^", bits});
}

// Checks that the levels cover the pixels exactly once, in any order. On CUDA the kernels check it.
void require_levels(const Plan& plan, const Tensor& shapes, const Tensor& starts, int64_t pixels) {
  if (plan.is_cuda()) return;
  const LevelTable table(shapes, starts);
  std::vector<std::pair<int64_t, int64_t>> starts_and_areas;
  int64_t left = pixels;
  for (int level = 0; level < shapes.sizes[0]; ++level) {
    const Sizes sides{table.height(level), table.width(level)};
    const int64_t area = sides.product();
    plan.require(sides.items[0] >= 0 && sides.items[1] >= 0 && area <= left,
                 {"value_spatial_shapes has the level ", sides,
                  "; expected non-negative (H, W) pairs whose areas add up to value's S=", pixels});
    if (area) starts_and_areas.emplace_back(table.start(level), area);
    left -= area;
  }
  plan.require(left == 0, {"the areas in value_spatial_shapes add up to ", pixels - left,
                           "; expected value's S=", pixels});
  std::sort(starts_and_areas.begin(), starts_and_areas.end());
  int64_t end = 0;
  for (const auto& [start, area] : starts_and_areas) {
    plan.require(start == end, {"value_level_start_index has the value ", start, "; expected ", end,
                                ", so that the levels neither overlap nor leave gaps"});
    end += area;
  }
}

// Whether CUDA must sum the features' gradient by sorting the points, and not with atomics.
bool needs_fixed_order(const Plan& plan, const Tensor& features, int64_t points) {
  // Small calls always do, because gradcheck requires repeatable results.
  constexpr int64_t kAlwaysSorted = 1 << 13;
  return plan.is_cuda() && features.numel() > 0 &&
         (points <= kAlwaysSorted || features.dtype == Dtype::float64 || plan.is_deterministic());
}

// Creates output `index` as a contiguous gradient of the tensor, if `needs` asks for it.
template <typename Needs>
Tensor gradient_of(const Plan& plan, const Needs& needs, int index, const Tensor& tensor) {
  return tensor && needs[index] ? plan.output(index, tensor.dtype, Sizes::of(tensor)) : Tensor{};
}

// ---- Multi-scale deformable attention

// The tensors that say where to sample. The fused op has `references`. Its `locations` are offsets
// from those, and its `weights` are logits.
struct Points {
  Tensor locations, weights, references;
};

Points as_kernels_read(const Plan& plan, const Tensor& value, Points points) {
  const Dtype working = working_dtype(value.dtype);
  // A CPU thread may see only some levels of a head, so there the softmax is a pass of its own.
  if (points.references && !plan.is_cuda()) {
    const Tensor weights = plan.scratch(working, Sizes::of(points.weights));
    const bool is_readable = points.weights.dtype == working && is_dense(points.weights);
    if (!is_readable) plan.copy(points.weights, weights);
    plan.launch("attention_softmax", {is_readable ? points.weights : weights, weights});
    points.weights = weights;
  }
  const Dtype dtype = geometry_dtype(value, {points.locations, points.weights});
  // A kernel loads a pair (x, y) at once.
  Tensor locations = plan.dense(points.locations, dtype);
  if (reinterpret_cast<uintptr_t>(locations.address) % 8)
    locations = plan.aligned(locations, dtype);
  return {locations, plan.dense(points.weights, dtype), plan.aligned(points.references, working)};
}

void attend(const Plan& plan, const Tensor& value, const Tensor& shapes, const Tensor& starts,
            const Points& given) {
  const int64_t batch = value.sizes[0], pixels = value.sizes[1], heads = value.sizes[2];
  const int64_t channels = value.sizes[3], levels = shapes.sizes[0];
  const int64_t queries = given.locations.sizes[1], points = given.locations.sizes[4];
  const Tensor& references = given.references;
  plan.require_shape("value_spatial_shapes", shapes, {kAnySize, 2});
  plan.require_shape("value_level_start_index", starts, {levels});
  plan.require_shape(references ? "sampling_offsets" : "sampling_locations", given.locations,
                     {batch, queries, heads, levels, points, 2});
  plan.require_shape(references ? "attention_logits" : "attention_weights", given.weights,
                     {batch, queries, heads, levels, points});
  plan.require_shape("reference_points", references,
                     {batch, queries, levels, references.sizes[3] == 4 ? 4 : 2});
  require_below(plan, "value's S", {pixels}, plan.is_cuda() ? 28 : 30);
  require_below(plan, "the L of value_spatial_shapes", {levels}, 31);
  if (plan.is_cuda()) {
    plan.require_range("the L of value_spatial_shapes", levels, 0,
                       plan.constant("attention_max_levels"));
    require_below(plan, "value's D", {channels}, 18);
    require_below(plan, "an image of value or of the output",
                  {std::max({pixels, queries, int64_t(2)}), heads, channels}, 32);
    require_below(plan, "value's (S + L) * M", {pixels + levels, heads}, 30);
    require_below(plan, "the number of points an image", {queries, heads, levels, points}, 30);
  }
  require_levels(plan, shapes, starts, pixels);

  const Tensor output =
      plan.output(0, value.dtype, {batch, queries, Sizes{heads, channels}.product()});
  if (output.numel() == 0) return;
  const Points p = as_kernels_read(plan, value, given);
  plan.launch("ms_deform_attn_forward",
              {plan.dense(value), shapes, starts, p.locations, p.weights, p.references, output});
}

CVOPS_OP(ms_deform_attn, (output), const Plan& plan, Arg<kFloat, 4> value,
         Arg<kInt64, 2> value_spatial_shapes, Arg<kInt64, 1> value_level_start_index,
         Arg<kFloat, 6> sampling_locations, Arg<kFloat, 5> attention_weights) {
  attend(plan, value, value_spatial_shapes, value_level_start_index,
         {sampling_locations, attention_weights});
}

CVOPS_OP(fused_ms_deform_attn, (output), const Plan& plan, Arg<kFloat, 4> value,
         Arg<kInt64, 2> value_spatial_shapes, Arg<kInt64, 1> value_level_start_index,
         Arg<kFloat, 6> sampling_offsets, Arg<kFloat, 5> attention_logits,
         Arg<kFloat, 4> reference_points) {
  attend(plan, value, value_spatial_shapes, value_level_start_index,
         {sampling_offsets, attention_logits, reference_points});
}

// The backward pass of both ops. It gives the references no gradient.
CVOPS_PRIVATE_OP(ms_deform_attn_gradients, (grad_value, grad_locations, grad_weights),
                 const Plan& plan, Arg<kFloat, 3> grad, Arg<kSame, 4> value, Arg<kInt64, 2> shapes,
                 Arg<kInt64, 1> starts, Arg<kFloat, 6> locations, Arg<kFloat, 5> weights,
                 OptionalArg<kFloat, 4> references, IntList<3> needs) {
  const Points p = as_kernels_read(plan, value, {locations, weights, references});
  const Tensor dense_grad = plan.dense(grad);
  Tensor grad_value = gradient_of(plan, needs, 0, value);
  if (needs_fixed_order(plan, grad_value, weights.numel())) {
    plan.launch("ms_deform_attn_sorted_gradient",
                {grad_value, shapes, starts, p.locations, p.weights, p.references, dense_grad},
                {{"in_pixels", false}});
    grad_value = {};
  }
  const Tensor grad_locations = gradient_of(plan, needs, 1, p.locations);
  const Tensor grad_weights = gradient_of(plan, needs, 2, p.weights);
  // Only the locations' and weights' gradients read the values.
  const Tensor values = needs[1] || needs[2] ? plan.dense(value) : value;
  plan.launch("ms_deform_attn_backward",
              {values, shapes, starts, p.locations, p.weights, p.references, dense_grad, grad_value,
               grad_locations, grad_weights});
  if (references && grad_weights && !plan.is_cuda())
    plan.launch("attention_softmax_backward", {p.weights, grad_weights});
}

// ---- DCNv3 and DCNv4. The second has no `mask`, because its `offset` holds the masks too.

Options options_of(const TapOptions& window) {
  return {{"kernel_size", window.kernel_size},
          {"stride", window.stride},
          {"padding", window.padding},
          {"dilation", window.dilation},
          {"groups", window.groups},
          {"offset_scale", window.offset_scale},
          {"remove_center", window.remove_center}};
}

int64_t taps_per_group(const TapOptions& window) {
  return window.kernel_size[0] * window.kernel_size[1] - window.remove_center;
}

// Returns the output's (N, Ho, Wo). Beyond kMaxSide, float32 cannot place a sample within a pixel.
Sizes require_window(const Plan& plan, const Tensor& input, const TapOptions& window) {
  constexpr int64_t kMaxSide = 1 << 22, kMaxKernelSide = 1 << 10;
  plan.require_range("kernel_size", window.kernel_size, 1, kMaxKernelSide);
  plan.require_range("stride", window.stride, 1, kMaxSide);
  plan.require_range("padding", window.padding, 0, kMaxSide);
  plan.require_range("dilation", window.dilation, 1, kMaxSide);
  plan.require_range("groups", window.groups, 1, INT_MAX);
  plan.require(
      input.sizes[3] % window.groups == 0,
      {"groups is ", window.groups, "; expected a positive divisor of input's C=", input.sizes[3]});
  plan.require_finite("offset_scale", window.offset_scale);
  Sizes pixels = Sizes::of(input, 0, 3);
  for (const int axis : {0, 1}) {
    int64_t& side = pixels.items[1 + axis];
    plan.require_range("a side of input", side, 0, kMaxSide);
    const int64_t padded = side + 2 * window.padding[axis];
    const int64_t extent = window.dilation[axis] * (window.kernel_size[axis] - 1) + 1;
    plan.require(padded >= extent && padded <= kMaxSide,
                 {"a side of the padded input is ", padded, "; expected from the dilated kernel's ",
                  extent, " to ", kMaxSide});
    side = (padded - extent) / window.stride[axis] + 1;
  }
  return pixels;
}

void sample_taps(const Plan& plan, const Tensor& input, const Tensor& offset, const Tensor& mask,
                 const TapOptions& window) {
  const Sizes output_pixels = require_window(plan, input, window);
  const int64_t taps = window.groups * taps_per_group(window), channels = input.sizes[3];
  plan.require_shape(mask ? "offset" : "offset_mask", offset,
                     output_pixels + Sizes{mask ? 2 * taps : ceil_div(3 * taps, 8) * 8});
  plan.require_shape("mask", mask, output_pixels + Sizes{taps});
  const int64_t pixels = input.sizes[1] * input.sizes[2];
  const int64_t queries = offset.sizes[1] * offset.sizes[2];
  require_below(plan, "input's H * W", Sizes::of(input, 1, 3), plan.is_cuda() ? 28 : 30);
  require_below(plan, "the number of offsets", {plan.is_cuda() ? queries : 1, offset.sizes[3]}, 30);
  if (plan.is_cuda()) {
    require_below(plan, "an image of input or of the output", {std::max(pixels, queries), channels},
                  32);
    require_below(plan, "input's (H * W + 1) * groups", {pixels + 1, window.groups}, 30);
    require_below(plan, "the number of output pixels", output_pixels, 30);
    require_below(plan, "input's C / groups", {channels / window.groups}, 18);
  }

  const Tensor output = plan.output(0, input.dtype, output_pixels + Sizes{channels});
  if (output.numel() == 0) return;
  const Dtype dtype = geometry_dtype(input, {offset, mask});
  plan.launch("dcn_forward",
              {plan.dense(input), plan.dense(offset, dtype), plan.dense(mask, dtype), output},
              options_of(window));
}

CVOPS_OP(dcnv3, (output), const Plan& plan, Arg<kFloat, 4> input, Arg<kFloat, 4> offset,
         Arg<kFloat, 4> mask, TapOptions window) {
  sample_taps(plan, input, offset, mask, window);
}

CVOPS_OP(dcnv4, (output), const Plan& plan, Arg<kFloat, 4> input, Arg<kFloat, 4> offset_mask,
         TapOptions window) {
  sample_taps(plan, input, offset_mask, {}, window);
}

// Sums the input's gradient in a fixed order, by converting the taps to attention's points.
void write_sorted_gradient(const Plan& plan, const Tensor& grad_input, const Tensor& offset,
                           const Tensor& mask, const Tensor& grad, const TapOptions& window) {
  const ScratchScope scope(plan);
  const int64_t batch = grad_input.sizes[0], groups = window.groups;
  const Sizes points{batch, offset.sizes[1] * offset.sizes[2], groups, 1, taps_per_group(window)};
  const Tensor level = plan.scratch(Dtype::int64, {1, 3});
  const Tensor locations = plan.scratch(working_dtype(grad.dtype), points + Sizes{2});
  const Tensor weights = plan.scratch(locations.dtype, points);
  plan.launch("dcn_points", {grad_input, offset, mask, level, locations, weights},
              options_of(window));
  const Tensor grad_value = reshaped(grad_input, {batch, grad_input.sizes[1] * grad_input.sizes[2],
                                                  groups, grad_input.sizes[3] / groups});
  plan.launch(
      "ms_deform_attn_sorted_gradient",
      {grad_value, level.narrow(1, 0, 2), selected(level, 1, 2), locations, weights, {}, grad},
      {{"in_pixels", true}});
}

CVOPS_PRIVATE_OP(dcn_gradients, (grad_input, grad_offset, grad_mask), const Plan& plan,
                 Arg<kFloat, 4> grad, Arg<kSame, 4> input, Arg<kFloat, 4> offset,
                 OptionalArg<kFloat, 4> mask, TapOptions window, IntList<2, 3> needs) {
  const Dtype dtype = geometry_dtype(input, {offset, mask});
  const Tensor offsets = plan.dense(offset, dtype), masks = plan.dense(mask, dtype);
  const Tensor dense_grad = plan.dense(grad);
  Tensor grad_input = gradient_of(plan, needs, 0, input);
  if (needs_fixed_order(plan, grad_input, offset.numel() / 2))
    write_sorted_gradient(plan, std::exchange(grad_input, {}), offsets, masks, dense_grad, window);
  const Tensor grad_offset = gradient_of(plan, needs, 1, offsets);
  const Tensor grad_mask = gradient_of(plan, needs, 2, masks);
  // Only the offsets' and masks' gradients read the input's values.
  const Tensor values = grad_offset || grad_mask ? plan.dense(input) : input;
  plan.launch("dcn_backward",
              {values, offsets, masks, dense_grad, grad_input, grad_offset, grad_mask},
              options_of(window));
  // DCNv4's last axis may end in padding, whose gradient the kernels do not write.
  const int64_t used = 3 * window.groups * taps_per_group(window);
  if (!grad_offset || offset.sizes[3] <= used) return;
  const Tensor zero = plan.scratch(dtype, {1});
  const Tensor padding = grad_offset.narrow(3, used, offset.sizes[3] - used);
  plan.fill_bytes(zero, 0);
  plan.copy(expanded(zero, Sizes::of(padding)), padding);
}

// ---- Deformable aggregation

// The tensors that say where to sample, as the kernels read them. The table has K * L levels.
struct Places {
  Tensor shapes, starts, locations, weights;

  Places(const Plan& plan, const Tensor& value, const Tensor& shapes, const Tensor& starts,
         const Tensor& locations, const Tensor& weights)
      : shapes(reshaped(plan.dense(shapes, Dtype::int64), {starts.numel(), 2})),
        starts(reshaped(plan.dense(starts, Dtype::int64), {starts.numel()})),
        locations(plan.dense(locations, working_dtype(value.dtype))),
        weights(plan.dense(weights, working_dtype(value.dtype))) {}
};

Sizes corners_per_image(const Tensor& weights) {
  return Sizes{kCorners} + Sizes::of(weights, 1, 5);
}

CVOPS_OP(deformable_aggregation, (output), const Plan& plan, Arg<kFloat, 3> value,
         Arg<kIndex, 3> value_spatial_shapes, Arg<kIndex, 2> value_level_start_index,
         Arg<kFloat, 5> sampling_locations, Arg<kFloat, 6> attention_weights) {
  const int64_t batch = value.sizes[0], pixels = value.sizes[1], channels = value.sizes[2];
  const int64_t cameras = value_spatial_shapes.sizes[0], levels = value_spatial_shapes.sizes[1];
  const int64_t queries = sampling_locations.sizes[1], points = sampling_locations.sizes[2];
  const int64_t groups = attention_weights.sizes[5];
  plan.require_shape("value_spatial_shapes", value_spatial_shapes, {cameras, levels, 2});
  plan.require_shape("value_level_start_index", value_level_start_index, {cameras, levels});
  plan.require_shape("sampling_locations", sampling_locations,
                     {batch, queries, points, cameras, 2});
  plan.require_shape("attention_weights", attention_weights,
                     {batch, queries, points, cameras, levels, groups});
  plan.require(groups > 0 && channels % groups == 0,
               {"attention_weights' G is ", groups,
                "; expected a positive divisor of value's C=", channels});
  require_below(plan, "value's S", {pixels}, plan.is_cuda() ? 28 : 30);
  require_below(plan, "the K * L of value_spatial_shapes", {cameras, levels}, 31);
  if (plan.is_cuda()) {
    plan.require_range("the K * L of value_spatial_shapes", cameras * levels, 0,
                       plan.constant("attention_max_levels"));
    require_below(plan, "value's C", {channels}, 20);
    require_below(plan, "value's S * C", {pixels, channels}, 32);
    require_below(plan, "the number of corners an image", corners_per_image(attention_weights), 31);
    require_below(plan, "the P * K of sampling_locations", {points, cameras}, 29);
    require_below(plan, "the N * Q of sampling_locations", {batch, queries}, 31);
  }
  const Places p(plan, value, value_spatial_shapes, value_level_start_index, sampling_locations,
                 attention_weights);
  require_levels(plan, p.shapes, p.starts, pixels);

  const Tensor output = plan.output(0, value.dtype, {batch, queries, channels});
  if (output.numel() == 0) return;
  plan.launch("aggregation_forward",
              {plan.dense(value), p.shapes, p.starts, p.locations, p.weights, output});
}

// All three gradients have the working dtype.
CVOPS_PRIVATE_OP(deformable_aggregation_gradients, (grad_value, grad_locations, grad_weights),
                 const Plan& plan, Arg<kFloat, 3> grad, Arg<kSame, 3> value, Arg<kIndex, 3> shapes,
                 Arg<kIndex, 2> starts, Arg<kFloat, 5> locations, Arg<kFloat, 6> weights,
                 IntList<3> needs) {
  const Places p(plan, value, shapes, starts, locations, weights);
  const Tensor wide_grad = plan.aligned(grad, working_dtype(value.dtype));
  if (needs[1] || needs[2]) {
    const ScratchScope scope(plan);
    plan.launch("aggregation_point_gradients",
                {plan.dense(value), p.shapes, p.starts, p.locations, p.weights, wide_grad,
                 gradient_of(plan, needs, 1, p.locations), gradient_of(plan, needs, 2, p.weights)});
  }
  if (!needs[0]) return;
  const Tensor grad_value = plan.output(0, wide_grad.dtype, Sizes::of(value));
  // In a fixed order, CUDA sorts every corner of every sample. It takes images together up to this
  // many corners or pixels, which bounds the scratch memory.
  constexpr int64_t kMostSortedAtOnce = 1 << 22, kOne = 1;
  const bool sorts = plan.is_cuda() && (value.dtype == Dtype::float64 || plan.is_deterministic());
  const int64_t batch = value.sizes[0];
  const int64_t per_image = std::max({corners_per_image(weights).product(), value.sizes[1], kOne});
  const int64_t step = sorts ? std::max(kMostSortedAtOnce / per_image, kOne) : batch;
  for (int64_t first = 0; first < batch; first += step) {
    const auto part = [&](const Tensor& x) {
      return x.narrow(0, first, std::min(step, batch - first));
    };
    plan.launch(
        "aggregation_value_gradient",
        {part(grad_value), p.shapes, p.starts, part(p.locations), part(p.weights), part(wide_grad)},
        {{"deterministic", sorts}});
  }
}

}  // namespace
}  // namespace cvops::attention
