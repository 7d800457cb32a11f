// The plans of the RoI ops. README.md shows which kernel runs when.
#include "common/core/plan_parts.h"

namespace cvops::roi {
namespace {

// Beyond kMaxMapSide, float32 cannot place a sample within a pixel.
constexpr int64_t kMaxMapSide = 1 << 22, kMaxOutputSide = 1 << 14, kMaxSamplingRatio = 1 << 10;
constexpr int kMaxLevels = 8;

using Maps = Arg<kFloat, 4>;
using OptionalMaps = OptionalArg<kFloat, 4>;
using Rois = Arg<kFloat, 2>;
using Size = IntList<2>;

void require_map_sides(const Plan& plan, const Tensor& input) {
  plan.require(input.sizes[2] <= kMaxMapSide && input.sizes[3] <= kMaxMapSide,
               {"input has shape ", input, "; expected H and W up to ", kMaxMapSide});
}

void require_boxes(const Plan& plan, const Tensor& input, const Tensor& rois, const Size& size,
                   double scale, int columns = 5) {
  require_map_sides(plan, input);
  plan.require_shape("rois", rois, {kAnySize, columns});
  plan.require_range("output_size", size, 1, kMaxOutputSide);
  plan.require_finite("spatial_scale", scale);
}

// Returns the boxes as the kernels read them. Image indices are truncated, so any in (-1, N) is
// valid. On CUDA, the kernels give NaN for the others.
Tensor checked_rois(const Plan& plan, const Tensor& input, const Tensor& rois) {
  const Tensor boxes = plan.dense(rois, working_dtype(input.dtype));
  for (int64_t i = 0; i < boxes.sizes[0] && !plan.is_cuda(); ++i) {
    const int64_t first = i * boxes.sizes[1];
    const double image =
        boxes.dtype == Dtype::float64 ? boxes.data<double>()[first] : boxes.data<float>()[first];
    if (image > -1 && image < input.sizes[0]) continue;
    plan.refuse({"rois[", i, "] has image index ", image,
                 "; expected at least 0 and less than input's N=", input.sizes[0]});
  }
  return boxes;
}

// ---- The ops that share the kernels roi_forward and roi_backward

// What an op asks of those kernels. boxes.h explains the members, and `Options` there has their
// names. The defaults are neutral.
struct Pooling {
  const char* kind;
  Size size;
  double scale;
  int64_t sampling_ratio = 0;
  bool aligned = false;
  double offset_gain = 0;
  int64_t regions = 1;
  bool clockwise = false, rounded = false, is_level = false;

  Options options() const {
    return {{"kind", kind},       {"size", size},
            {"scale", scale},     {"sampling_ratio", sampling_ratio},
            {"aligned", aligned}, {"offset_gain", offset_gain},
            {"regions", regions}, {"clockwise", clockwise},
            {"rounded", rounded}, {"is_level", is_level}};
  }
};

// Counts the classes that have their own offsets, and so their own bins and planes.
int64_t classes_of(const Tensor& offset) { return offset ? offset.sizes[1] / 2 : 1; }

// The kernels give bins, pixels and channels 32-bit indices.
void require_limits(const Plan& plan, const Tensor& input, const Tensor& rois, int64_t classes,
                    const Pooling& pooling) {
  plan.require(
      pooling.sampling_ratio <= kMaxSamplingRatio,
      {"sampling_ratio is ", pooling.sampling_ratio, "; expected at most ", kMaxSamplingRatio});
  const Sizes bins{rois.sizes[0], classes, pooling.size[0], pooling.size[1]};
  plan.require(bins.product() < 1 << 30,
               {"rois and output_size ask for ", bins, " bins; expected fewer than 2^30 in all"});
  const Sizes rows{input.sizes[0], classes, pooling.regions, input.sizes[2] + 1};
  plan.require(input.sizes[1] < 1 << 18 && input.sizes[2] * input.sizes[3] < 1 << 30 &&
                   rows.product() < 1 << 30,
               {"input has shape ", input,
                "; expected fewer than 2^18 channels, 2^30 pixels an image and 2^30 rows in all"});
}

// Copies a map whose strides overflow the 32-bit pixel offsets of the CUDA kernels.
Tensor addressable(const Plan& plan, const Tensor& input) {
  const double span =
      double(input.sizes[2]) * input.strides[2] + double(input.sizes[3]) * input.strides[3];
  return plan.is_cuda() && span >= 0x1p32 ? plan.dense(input) : input;
}

// Finishes the checks and runs the forward pass.
void pool(const Plan& plan, const Tensor& input, const Tensor& rois, const Tensor& offset,
          const Pooling& pooling) {
  require_limits(plan, input, rois, classes_of(offset), pooling);
  const Tensor boxes = checked_rois(plan, input, rois);
  const Tensor output = plan.output(
      0, input.dtype,
      {rois.sizes[0], input.sizes[1] / pooling.regions, pooling.size[0], pooling.size[1]});
  if (output.numel() == 0) return;
  plan.launch("roi_forward",
              {addressable(plan, input), boxes, plan.dense(offset, boxes.dtype), output},
              pooling.options());
}

void differentiate(const Plan& plan, const Tensor& grad, const Tensor& input, const Tensor& rois,
                   const Tensor& offset, const Pooling& pooling, bool needs_input = true,
                   bool needs_offset = false) {
  const Dtype dtype = working_dtype(input.dtype);
  const Tensor grad_input =
      needs_input ? plan.output(0, input.dtype, Sizes::of(input), layout_of(input)) : Tensor{};
  const Tensor grad_offset = needs_offset ? plan.output(1, dtype, Sizes::of(offset)) : Tensor{};
  const Layout layout = classes_of(offset) > 1 ? Layout::contiguous : layout_of(grad);
  plan.launch("roi_backward",
              {addressable(plan, input), plan.dense(rois, dtype), plan.dense(offset, dtype),
               plan.dense(grad, layout), grad_input, grad_offset},
              pooling.options());
}

// Each op's options are a struct, which its forward and its backward plan both take and translate.

CVOPS_CHOICES(PoolMode, avg, max);
CVOPS_OPTIONS(AlignOptions, {
  Size output_size;
  double spatial_scale;
  int64_t sampling_ratio;
  PoolMode pool_mode;
  bool aligned;
});

Pooling pooling_of(const AlignOptions& o) {
  const char* kind = o.pool_mode == PoolMode::avg ? "avg" : "max";
  return {kind, o.output_size, o.spatial_scale, o.sampling_ratio, o.aligned};
}

CVOPS_OP(roi_align, (output), const Plan& plan, Maps input, Rois rois, AlignOptions options) {
  require_boxes(plan, input, rois, options.output_size, options.spatial_scale);
  pool(plan, input, rois, {}, pooling_of(options));
}

CVOPS_PRIVATE_OP(roi_align_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, AlignOptions options) {
  differentiate(plan, grad, input, rois, {}, pooling_of(options));
}

CVOPS_OPTIONS(RotatedOptions, {
  Size output_size;
  double spatial_scale;
  int64_t sampling_ratio;
  bool aligned, clockwise;
});

Pooling pooling_of(const RotatedOptions& o) {
  Pooling pooling{"rotated", o.output_size, o.spatial_scale, o.sampling_ratio, o.aligned};
  pooling.clockwise = o.clockwise;
  return pooling;
}

CVOPS_OP(roi_align_rotated, (output), const Plan& plan, Maps input, Rois rois,
         RotatedOptions options) {
  require_boxes(plan, input, rois, options.output_size, options.spatial_scale, 6);
  pool(plan, input, rois, {}, pooling_of(options));
}

CVOPS_PRIVATE_OP(roi_align_rotated_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, RotatedOptions options) {
  differentiate(plan, grad, input, rois, {}, pooling_of(options));
}

Pooling max_pooling(const Size& size, double scale, bool rounded) {
  Pooling pooling{"pool", size, scale};
  pooling.rounded = rounded;
  return pooling;
}

CVOPS_OP(roi_pool, (output), const Plan& plan, Maps input, Rois rois, Size output_size,
         double spatial_scale) {
  require_boxes(plan, input, rois, output_size, spatial_scale);
  pool(plan, input, rois, {}, max_pooling(output_size, spatial_scale, false));
}

CVOPS_PRIVATE_OP(roi_pool_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, Size output_size, double spatial_scale) {
  differentiate(plan, grad, input, rois, {}, max_pooling(output_size, spatial_scale, false));
}

CVOPS_OP(roi_pool_rounded, (output), const Plan& plan, Maps input, Rois rois, Size output_size,
         double spatial_scale) {
  require_boxes(plan, input, rois, output_size, spatial_scale);
  pool(plan, input, rois, {}, max_pooling(output_size, spatial_scale, true));
}

CVOPS_PRIVATE_OP(roi_pool_rounded_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, Size output_size, double spatial_scale) {
  differentiate(plan, grad, input, rois, {}, max_pooling(output_size, spatial_scale, true));
}

CVOPS_OPTIONS(DeformableOptions, {
  Size output_size;
  double spatial_scale;
  int64_t sampling_ratio;
  double gamma;
});

Pooling pooling_of(const DeformableOptions& o) {
  return {"avg", o.output_size, o.spatial_scale, o.sampling_ratio, true, o.gamma};
}

CVOPS_OP(deform_roi_pool, (output), const Plan& plan, Maps input, Rois rois, OptionalMaps offset,
         DeformableOptions options) {
  const Size& size = options.output_size;
  require_boxes(plan, input, rois, size, options.spatial_scale);
  plan.require_finite("gamma", options.gamma);
  plan.require_shape("offset", offset, {rois.sizes[0], 2, size[0], size[1]});
  pool(plan, input, rois, offset, pooling_of(options));
}

CVOPS_PRIVATE_OP(deform_roi_pool_gradients, (grad_input, grad_offset), const Plan& plan, Maps grad,
                 Maps input, Rois rois, OptionalMaps offset, DeformableOptions options,
                 IntList<2> needs) {
  differentiate(plan, grad, input, rois, offset, pooling_of(options), needs[0], needs[1]);
}

CVOPS_OPTIONS(PartOptions, {
  double spatial_scale;
  int64_t pooled_size, output_dim, group_size, part_size, sample_per_part;
  double trans_std;
});

Pooling pooling_of(const PartOptions& o) {
  const Size size{{o.pooled_size, o.pooled_size}, 2};
  const int64_t regions = o.group_size * o.group_size;
  return {"position_sensitive", size,   o.spatial_scale, o.sample_per_part, true,
          o.trans_std,          regions};
}

CVOPS_OP(deform_psroi_pool, (output), const Plan& plan, Maps input, Rois rois, OptionalMaps offset,
         PartOptions options) {
  plan.require_range("pooled_size", options.pooled_size, 1, kMaxOutputSide);
  plan.require_range("group_size", options.group_size, 1, kMaxOutputSide);
  plan.require_range("part_size", options.part_size, 1, kMaxOutputSide);
  plan.require_range("sample_per_part", options.sample_per_part, 1, kMaxSamplingRatio);
  plan.require_finite("trans_std", options.trans_std);
  const Pooling pooling = pooling_of(options);
  require_boxes(plan, input, rois, pooling.size, pooling.scale);
  plan.require(input.sizes[1] == Sizes{options.output_dim, pooling.regions}.product(),
               {"input has ", input.sizes[1], " channels; expected output_dim=", options.output_dim,
                " times the square of group_size=", options.group_size});
  plan.require_shape("offset", offset,
                     {rois.sizes[0], kAnySize, options.part_size, options.part_size});
  const int64_t classes = classes_of(offset);
  plan.require(
      !offset || (classes && offset.sizes[1] % 2 == 0 && options.output_dim % classes == 0),
      {"offset has ", offset.sizes[1],
       " channels; expected twice a number of classes that divides output_dim=",
       options.output_dim});
  pool(plan, input, rois, offset, pooling);
}

CVOPS_PRIVATE_OP(deform_psroi_pool_gradients, (grad_input, grad_offset), const Plan& plan,
                 Maps grad, Maps input, Rois rois, OptionalMaps offset, PartOptions options,
                 IntList<2> needs) {
  differentiate(plan, grad, input, rois, offset, pooling_of(options), needs[0], needs[1]);
}

void require_channels_per_bin(const Plan& plan, const Tensor& input, const Size& size) {
  plan.require(input.sizes[1] % (size[0] * size[1]) == 0,
               {"input has ", input.sizes[1], " channels; expected a multiple of the ",
                size[0] * size[1], " bins of output_size=", size});
}

Pooling ps_aligning(const Size& size, double scale, int64_t sampling_ratio) {
  Pooling pooling{"ps_align", size, scale, sampling_ratio, true};
  pooling.regions = size[0] * size[1];
  return pooling;
}

CVOPS_OP(ps_roi_align, (output), const Plan& plan, Maps input, Rois rois, Size output_size,
         double spatial_scale, int64_t sampling_ratio) {
  require_boxes(plan, input, rois, output_size, spatial_scale);
  require_channels_per_bin(plan, input, output_size);
  pool(plan, input, rois, {}, ps_aligning(output_size, spatial_scale, sampling_ratio));
}

CVOPS_PRIVATE_OP(ps_roi_align_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, Size output_size, double spatial_scale, int64_t sampling_ratio) {
  differentiate(plan, grad, input, rois, {},
                ps_aligning(output_size, spatial_scale, sampling_ratio));
}

Pooling ps_pooling(const Size& size, double scale, bool skip_last) {
  Pooling pooling{skip_last ? "ps_pool_skip_last" : "ps_pool", size, scale};
  pooling.regions = size[0] * size[1];
  return pooling;
}

CVOPS_OP(ps_roi_pool, (output), const Plan& plan, Maps input, Rois rois, Size output_size,
         double spatial_scale, bool skip_last) {
  require_boxes(plan, input, rois, output_size, spatial_scale);
  require_channels_per_bin(plan, input, output_size);
  pool(plan, input, rois, {}, ps_pooling(output_size, spatial_scale, skip_last));
}

CVOPS_PRIVATE_OP(ps_roi_pool_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Rois rois, Size output_size, double spatial_scale, bool skip_last) {
  differentiate(plan, grad, input, rois, {}, ps_pooling(output_size, spatial_scale, skip_last));
}

// ---- RoI align over a pyramid. The kernels run once per level, on only that level's boxes.

using Levels = OptionalArg<kInteger, 1>;

CVOPS_OPTIONS(PyramidOptions, {
  Size output_size;
  FloatList<1, kMaxLevels> spatial_scales;
  int64_t sampling_ratio;
  bool aligned;
  double finest_scale;
});

Pooling pooling_of(const PyramidOptions& o, int level) {
  Pooling pooling{"avg", o.output_size, o.spatial_scales[level], o.sampling_ratio, o.aligned};
  pooling.is_level = true;
  return pooling;
}

// Returns a copy of the dense boxes for each level, as levels.h makes them.
Tensor rois_by_level(const Plan& plan, const Tensor& rois, const Tensor& levels,
                     const PyramidOptions& options) {
  const Tensor copies = plan.scratch(rois.dtype, {options.spatial_scales.length, rois.sizes[0], 5});
  // The millionth keeps rounding from pushing a box that lies on a threshold to the level below.
  const double least_area = options.finest_scale * options.finest_scale * (1 - 1e-6);
  plan.launch("rois_by_level", {rois, plan.as_indices(levels), copies},
              {{"least_area", least_area}});
  return copies;
}

CVOPS_OP(pyramid_roi_align, (output), const Plan& plan, Maps map0, Rois rois, Levels levels,
         OptionalArg<kSame, 4> map1, OptionalArg<kSame, 4> map2, OptionalArg<kSame, 4> map3,
         OptionalArg<kSame, 4> map4, OptionalArg<kSame, 4> map5, OptionalArg<kSame, 4> map6,
         OptionalArg<kSame, 4> map7, PyramidOptions options) {
  const Tensor* maps[kMaxLevels] = {&map0, &map1, &map2, &map3, &map4, &map5, &map6, &map7};
  const int count = options.spatial_scales.length;
  const Size& size = options.output_size;
  for (int level = 0; level < kMaxLevels; ++level) {
    const Tensor& map = *maps[level];
    plan.require(bool(map) == (level < count),
                 {"spatial_scales has ", count, " items, but map", level,
                  map ? " is given" : " is absent", "; expected one for each map"});
    if (!map) continue;
    plan.require_finite("an item of spatial_scales", options.spatial_scales[level]);
    require_boxes(plan, map, rois, size, options.spatial_scales[level]);
    plan.require(map.sizes[0] == map0.sizes[0] && map.sizes[1] == map0.sizes[1],
                 {"map", level, " has shape ", map, "; expected the N and C of map0's ", map0});
    require_limits(plan, map, rois, 1, pooling_of(options, level));
  }
  plan.require_shape("levels", levels, {rois.sizes[0]});
  plan.require_finite("finest_scale", options.finest_scale);
  const Tensor boxes = checked_rois(plan, map0, rois);

  const Tensor output =
      plan.output(0, map0.dtype, {rois.sizes[0], map0.sizes[1], size[0], size[1]});
  if (output.numel() == 0) return;
  const Tensor copies = rois_by_level(plan, boxes, levels, options);
  for (int level = 0; level < count; ++level) {
    const ScratchScope scope(plan);
    plan.launch("roi_forward",
                {addressable(plan, *maps[level]), selected(copies, 0, level), {}, output},
                pooling_of(options, level).options());
  }
}

CVOPS_PRIVATE_OP(pyramid_roi_align_gradients,
                 (grad0, grad1, grad2, grad3, grad4, grad5, grad6, grad7), const Plan& plan,
                 Maps grad, Maps map0, Rois rois, Levels levels, OptionalMaps map1,
                 OptionalMaps map2, OptionalMaps map3, OptionalMaps map4, OptionalMaps map5,
                 OptionalMaps map6, OptionalMaps map7, PyramidOptions options,
                 IntList<kMaxLevels> needs) {
  const Tensor* maps[kMaxLevels] = {&map0, &map1, &map2, &map3, &map4, &map5, &map6, &map7};
  // Without this, the CUDA kernel would make the same channels-last copy for every level.
  constexpr int kManyChannels = 16;
  const bool transposes = plan.is_cuda() && grad.sizes[1] >= kManyChannels;
  const Tensor dense_grad = plan.dense(grad, transposes ? Layout::channels_last : layout_of(grad));
  const Tensor copies =
      rois_by_level(plan, plan.dense(rois, working_dtype(grad.dtype)), levels, options);
  for (int level = 0; level < options.spatial_scales.length; ++level) {
    if (!needs[level]) continue;
    const Tensor& map = *maps[level];
    const Tensor gradient = plan.output(level, map.dtype, Sizes::of(map), layout_of(map));
    plan.launch("roi_backward",
                {gradient, selected(copies, 0, level), {}, dense_grad, gradient, {}},
                pooling_of(options, level).options());
  }
}

// ---- prroi_pool and border_align, whose kernels take (N, H, W, C) in the working dtype

Tensor as_nhwc(const Tensor& maps) { return permuted(maps, {0, 2, 3, 1}); }

// Copies (N, C, H, W) in two passes if both the dtype and the layout change, as only a copy that
// keeps the dtype transposes in tiles. The transpose is made in the working dtype.
void convert(const Plan& plan, const Tensor& source, const Tensor& target) {
  const ScratchScope scope(plan);
  const Dtype working = working_dtype(source.dtype);
  const Layout layout = layout_of(source.dtype == working ? target : source);
  plan.copy(source.dtype == target.dtype ? source : plan.dense(source, working, layout), target);
}

// Returns the tensor itself if the kernels can use its memory, and otherwise scratch that they can.
Tensor working_memory_for(const Plan& plan, const Tensor& maps) {
  const Dtype dtype = working_dtype(maps.dtype);
  const bool suits = maps.dtype == dtype && is_dense(maps, Layout::channels_last);
  return suits ? maps : plan.scratch(dtype, Sizes::of(maps), Layout::channels_last);
}

Tensor read_as_nhwc(const Plan& plan, const Tensor& maps) {
  const Tensor copy = working_memory_for(plan, maps);
  if (copy.address != maps.address) convert(plan, maps, copy);
  return as_nhwc(copy);
}

// Fills the target by write(nhwc).
template <typename Write>
void write_as_nhwc(const Plan& plan, const Tensor& target, const Write& write) {
  if (target.numel() == 0) return;
  const ScratchScope scope(plan);
  const Tensor result = working_memory_for(plan, target);
  {
    const ScratchScope scope_of_inputs(plan);
    write(as_nhwc(result));
  }
  if (result.address != target.address) convert(plan, result, target);
}

// Whether to sum the gradient in a fixed order. If not, a GPU uses atomic adds.
bool needs_order(const Plan& plan, const Tensor& sums, int64_t boxes) {
  // gradcheck, which uses float64, requires two backward passes to agree exactly.
  return !plan.is_cuda() || boxes <= 64 || sums.dtype == Dtype::float64 || plan.is_deterministic();
}

CVOPS_OP(prroi_pool, (output), const Plan& plan, Maps input, Rois rois, Size output_size,
         double spatial_scale) {
  require_boxes(plan, input, rois, output_size, spatial_scale);
  const Tensor boxes = checked_rois(plan, input, rois);
  const Sizes sizes{rois.sizes[0], input.sizes[1], output_size[0], output_size[1]};
  write_as_nhwc(plan, plan.output(0, input.dtype, sizes), [&](const Tensor& bins) {
    plan.launch("prroi_pool", {read_as_nhwc(plan, input), boxes, bins, {}},
                {{"scale", spatial_scale}, {"into_maps", false}, {"in_order", true}});
  });
}

// `box_terms` is (K, terms, 4). Its sum over the terms is the gradient of the boxes' corners.
CVOPS_PRIVATE_OP(prroi_pool_gradients, (grad_input, box_terms), const Plan& plan, Maps grad,
                 Maps input, Rois rois, Size output_size, double spatial_scale, IntList<2> needs) {
  const Tensor bins = read_as_nhwc(plan, grad), boxes = plan.dense(rois, bins.dtype);
  if (needs[1]) {
    const ScratchScope scope(plan);
    const int64_t spans = ceil_div(input.sizes[1], plan.constant("channels_a_span"));
    const Tensor terms =
        plan.output(1, bins.dtype, {rois.sizes[0], output_size[0] * output_size[1] * spans, 4});
    plan.launch("prroi_pool", {read_as_nhwc(plan, input), boxes, bins, terms},
                {{"scale", spatial_scale}, {"into_maps", false}, {"in_order", true}});
  }
  if (!needs[0]) return;
  const Tensor grad_input = plan.output(0, input.dtype, Sizes::of(input), layout_of(input));
  write_as_nhwc(plan, grad_input, [&](const Tensor& sums) {
    const bool in_order = needs_order(plan, sums, rois.sizes[0]);
    plan.fill_bytes(sums, 0);
    plan.launch("prroi_pool", {sums, boxes, bins, {}},
                {{"scale", spatial_scale}, {"into_maps", true}, {"in_order", in_order}});
  });
}

CVOPS_OP(border_align, (output), const Plan& plan, Maps input, Arg<kFloat, 3> boxes,
         int64_t pool_size) {
  plan.require(input.sizes[1] % 4 == 0, {"input has shape ", input, "; expected (N, 4*C, H, W)"});
  require_map_sides(plan, input);
  plan.require_shape("boxes", boxes, {input.sizes[0], kAnySize, 4});
  plan.require_range("pool_size", pool_size, 1, kMaxOutputSide);
  const Sizes sizes{input.sizes[0], input.sizes[1] / 4, boxes.sizes[1], 4};
  write_as_nhwc(plan, plan.output(0, input.dtype, sizes), [&](const Tensor& maxima) {
    plan.launch("border_align",
                {read_as_nhwc(plan, input), plan.dense(boxes, maxima.dtype), maxima, {}},
                {{"steps", pool_size}, {"in_order", true}});
  });
}

CVOPS_PRIVATE_OP(border_align_gradients, (grad_input), const Plan& plan, Maps grad, Maps input,
                 Arg<kFloat, 3> boxes, int64_t pool_size) {
  const Tensor grad_input = plan.output(0, input.dtype, Sizes::of(input), layout_of(input));
  write_as_nhwc(plan, grad_input, [&](const Tensor& sums) {
    plan.fill_bytes(sums, 0);
    plan.launch(
        "border_align",
        {read_as_nhwc(plan, input), plan.dense(boxes, sums.dtype), read_as_nhwc(plan, grad), sums},
        {{"steps", pool_size}, {"in_order", needs_order(plan, sums, boxes.sizes[1])}});
  });
}

// ---- The parts of rotated_feature_align and riroi_align_rotated

CVOPS_OP(feature_taps, (indices, weights), const Plan& plan, Arg<kFloat, 4> boxes,
         double spatial_scale, int64_t points) {
  const int64_t height = boxes.sizes[1], width = boxes.sizes[2];
  plan.require_shape("boxes", boxes, {kAnySize, height, width, 5});
  plan.require(points == 1 || points == 5, {"points is ", points, "; expected 1 or 5"});
  plan.require(height <= 1 << 24 && width <= 1 << 24 && height * width <= INT32_MAX,
               {"boxes has shape ", boxes, "; expected under 2^31 pixels, and sides up to 2^24"});
  const Sizes sizes{boxes.sizes[0], height * width, 1 + 4 * points};
  const Tensor indices = plan.output(0, Dtype::int32, sizes);
  const Tensor weights = plan.output(1, working_dtype(boxes.dtype), sizes);
  plan.launch("feature_taps", {plan.dense(boxes, weights.dtype), indices, weights},
              {{"scale", spatial_scale}});
}

// The kernels are in the family `rearrange`.
void blend(const Plan& plan, const Tensor& input, const Tensor& angles, int64_t orientations,
           bool is_backward) {
  const Tensor output = plan.output(0, input.dtype, Sizes::of(input));
  if (output.numel() == 0) return;
  const Tensor source = plan.as_portable(input);
  const Tensor target =
      source.dtype == output.dtype ? output : plan.scratch(source.dtype, Sizes::of(input));
  const Sizes sizes{input.sizes[0], input.sizes[1] / orientations, orientations,
                    input.sizes[2] * input.sizes[3]};
  plan.launch("blend_orientations",
              {reshaped(source, sizes), plan.dense(angles, working_dtype(input.dtype)), target},
              {{"is_backward", is_backward}});
  if (target.address != output.address) plan.copy(target, output);
}

CVOPS_OP(blend_orientations, (output), const Plan& plan, Maps input, Arg<kFloat, 1> angles,
         int64_t num_orientations) {
  plan.require_shape("angles", angles, {input.sizes[0]});
  plan.require_range("num_orientations", num_orientations, 1, 1 << 16);
  plan.require(input.sizes[1] % num_orientations == 0,
               {"num_orientations is ", num_orientations,
                "; expected a positive divisor of input's C=", input.sizes[1]});
  plan.require(Sizes::of(input, 1).product() <= INT32_MAX,
               {"input has shape ", input, "; expected fewer than 2^31 values a box"});
  blend(plan, input, angles, num_orientations, false);
}

CVOPS_PRIVATE_OP(blend_orientations_gradients, (grad_input), const Plan& plan, Maps grad,
                 Arg<kFloat, 1> angles, int64_t num_orientations) {
  blend(plan, grad, angles, num_orientations, true);
}

}  // namespace
}  // namespace cvops::roi
