// The plans of deformable convolution. README.md shows which kernel runs when.
#include <algorithm>

#include "common/core/plan.h"

namespace cvops::conv {
namespace {

using Maps = Arg<kFloat, 4, 5>;
using OptionalMaps = OptionalArg<kFloat, 4, 5>;

CVOPS_OPTIONS(Window, {
  IntList<2, 3> stride, padding, dilation;
  int64_t groups, deform_groups;
});

// The op's arguments. The bias is absent in the backward pass.
struct Problem {
  Tensor input, offset, mask, weight, bias;
  const Window& window;

  bool is_empty() const { return input.numel() == 0 || weight.numel() == 0; }
  int64_t positions() const { return Sizes::of(offset, 2).product(); }
  // The inner size of one group's matrix product.
  int64_t depth() const { return Sizes::of(weight, 1).product(); }

  // What `Shape` in geometry.h cannot infer from the tensors.
  Options options() const {
    return {{"stride", window.stride},
            {"padding", window.padding},
            {"dilation", window.dilation},
            {"deform_groups", window.deform_groups}};
  }
};

// ---- Checks

void require_divides(const Plan& plan, const char* name, int64_t groups, const char* whose,
                     int64_t channels) {
  plan.require(groups > 0 && channels % groups == 0,
               {name, " is ", groups, "; expected a positive divisor of ", whose, "=", channels});
}

// Returns the output's sides.
Sizes require_window(const Plan& plan, const Problem& p) {
  // With sides and steps up to kMaxSide, a position plus an offset fits in 32 bits. A CPU thread
  // keeps the samples of all taps for a tile of positions, which kMaxTaps bounds.
  constexpr int64_t kMaxSide = 1 << 28, kMaxTaps = 1 << 12;
  const Window& window = p.window;
  const int rank = p.input.dims - 2;
  plan.require(window.stride.length == rank && window.padding.length == rank &&
                   window.dilation.length == rank,
               {"stride, padding and dilation are ", window.stride, ", ", window.padding, " and ",
                window.dilation, "; expected ", rank, " values each for input of shape ", p.input});
  plan.require_range("stride", window.stride, 1, kMaxSide);
  plan.require_range("padding", window.padding, 0, kMaxSide);
  plan.require_range("dilation", window.dilation, 1, kMaxSide);
  plan.require(p.weight.dims == p.input.dims,
               {"weight has shape ", p.weight, "; expected ", p.input.dims, " axes"});
  plan.require_range("the number of taps in weight", Sizes::of(p.weight, 2).product(), 1, kMaxTaps);
  Sizes sides = Sizes::of(p.input, 2);
  for (int axis = 0; axis < rank; ++axis) {
    plan.require_range("a side of input", sides.items[axis], 0, kMaxSide);
    const int64_t padded = sides.items[axis] + 2 * window.padding[axis];
    const int64_t extent = window.dilation[axis] * (p.weight.sizes[2 + axis] - 1) + 1;
    plan.require(padded >= extent && padded <= kMaxSide,
                 {"a side of the padded input is ", padded, "; expected from the dilated kernel's ",
                  extent, " to ", kMaxSide});
    sides.items[axis] = (padded - extent) / window.stride[axis] + 1;
  }
  return sides;
}

// Checks all of the arguments, and creates the output.
Tensor checked_output(const Plan& plan, const Problem& p) {
  const Sizes sides = require_window(plan, p), kernel = Sizes::of(p.weight, 2);
  const int64_t batch = p.input.sizes[0], channels = p.input.sizes[1], outputs = p.weight.sizes[0];
  const int64_t groups = p.window.groups, deform_groups = p.window.deform_groups;
  require_divides(plan, "groups", groups, "input's C", channels);
  require_divides(plan, "groups", groups, "weight's O", outputs);
  require_divides(plan, "deform_groups", deform_groups, "input's C", channels);
  plan.require_shape("weight", p.weight, Sizes{outputs, channels / groups} + kernel);
  plan.require_shape("bias", p.bias, {outputs});

  // The kernels index an image's pixels, positions and channels in 32 bits.
  Sizes cells{deform_groups};
  for (int axis = 2; axis < p.input.dims; ++axis) cells = cells + Sizes{p.input.sizes[axis] + 1};
  plan.require(cells.product() < 1 << 30 && sides.product() < 1 << 30,
               {"input has shape ", p.input, " and deform_groups is ", deform_groups,
                "; expected fewer than 2^30 positions an image, and as many pixels times that"});
  plan.require(channels < 1 << 18 && outputs < 1 << 18,
               {"weight has shape ", p.weight, "; expected fewer than 2^18 channels in and out"});
  const int64_t taps = deform_groups * kernel.product();
  plan.require_shape("offset", p.offset, Sizes{batch, sides.length * taps} + sides);
  plan.require_shape("mask", p.mask, Sizes{batch, taps} + sides);
  plan.require(Sizes{taps, sides.items[sides.length - 1]}.product() < 1 << 30,
               {"offset has shape ", p.offset, "; expected fewer than 2^30 samples a row"});
  return plan.output(0, p.input.dtype, Sizes{batch, outputs} + sides);
}

// Returns the problem as the kernels that run a whole pass read it: those of the CPU, and the
// implicit GEMM.
Problem in_working_dtype(const Plan& plan, const Problem& p) {
  const Dtype dtype = working_dtype(p.input.dtype);
  return {plan.dense(p.input, layout_of(p.input)),
          plan.dense(p.offset, dtype),
          plan.dense(p.mask, dtype),
          plan.dense(p.weight, dtype),
          plan.dense(p.bias, dtype),
          p.window};
}

// ---- Chunks, which bound the memory of the im2col matrix on CUDA

// Some whole images, or a band of one image's rows. This is `PartOptions` of chunk.cuh.
struct Chunk {
  int64_t first_image, images, first_position, positions;

  int64_t rows() const { return images * positions; }
  Options options() const {
    return {{"first_image", first_image},
            {"images", images},
            {"first_position", first_position},
            {"positions", positions}};
  }
};

// Returns the size of the fewest equal parts of `count` that fit `limit`, and at least 1.
int64_t even_part_size(int64_t count, int64_t limit) {
  return ceil_div(count, ceil_div(count, std::max<int64_t>(limit, 1)));
}

Tensor transposed(const Tensor& matrices) { return permuted(matrices, {0, 2, 1}); }

// The problem as the chunks' kernels read it, cut so that no matrix has more than `elements`. A
// chunk's matrices have a row for each output position. The host multiplies them with the
// convolution's groups as the batch: (groups, rows, columns of a group).
class Chunks : public Problem {
 public:
  Chunks(const Plan& plan, const Problem& p, int64_t elements)
      : Problem(as_chunks_read(plan, p)),
        layout(layout_of(p.input)),
        images(input.sizes[0]),
        band(positions()),
        plan_(plan) {
    const int64_t widest = std::max(window.groups * depth(), weight.sizes[0]);
    const int64_t per_image = std::max(widest * band, Sizes::of(input, 1).product());
    if (images <= elements / per_image) return;
    const int64_t row = offset.sizes[offset.dims - 1];
    images = even_part_size(images, elements / per_image);
    band = row * even_part_size(band / row, elements / (widest * row));
  }

  // Calls body(chunk) for each, and frees the scratch that it took.
  template <typename Body>
  void for_each(const Body& body) const {
    for (int64_t image = 0; image < input.sizes[0]; image += images) {
      for (int64_t position = 0; position < positions(); position += band) {
        const ScratchScope scope(plan_);
        body(Chunk{image, std::min(images, input.sizes[0] - image), position,
                   std::min(band, positions() - position)});
      }
    }
  }

  int64_t group_outputs() const { return weight.sizes[0] / window.groups; }

  // Allocates a channels-last copy of a chunk's images. It is absent if none is needed.
  Tensor new_pixels(Dtype dtype) const {
    if (layout == Layout::channels_last && dtype == input.dtype) return {};
    return plan_.scratch(dtype, {images * Sizes::of(input, 1).product()});
  }

  Tensor new_weights(int64_t spare_columns = 0) const {
    return plan_.scratch(input.dtype, {window.groups, group_outputs(), depth() + spare_columns});
  }

  // Allocates a matrix with a row for each position and `width` columns for each group.
  Tensor new_matrix(const Chunk& chunk, int64_t width) const {
    return permuted(plan_.scratch(input.dtype, {chunk.rows(), window.groups, width}), {1, 0, 2});
  }

  // Views the chunk's part of a channels-last tensor of the output's shape as a matrix.
  Tensor rows_of(const Tensor& maps, const Chunk& chunk) const {
    const int64_t first_row = chunk.first_image * positions() + chunk.first_position;
    return as_strided(maps, {window.groups, chunk.rows(), group_outputs()},
                      {group_outputs(), maps.sizes[1], 1}, first_row * maps.sizes[1]);
  }

  const Layout layout;
  int64_t images, band;  // of the largest chunk; a band is counted in positions

 private:
  static Problem as_chunks_read(const Plan& plan, const Problem& p) {
    const Dtype dtype = geometry_dtype(p.input, {p.offset, p.mask});
    return {plan.aligned(p.input, p.input.dtype, layout_of(p.input)),
            plan.dense(p.offset, dtype),
            plan.dense(p.mask, dtype),
            plan.dense(p.weight),
            plan.dense(p.bias),
            p.window};
  }

  const Plan& plan_;
};

// ---- The forward pass

bool prefers_implicit_gemm(const Plan& plan, const Problem& p) {
  // Each block of that kernel loops over the whole depth, so it needs many positions or a small
  // depth.
  constexpr int64_t kPositionsToFillGpu = 1 << 15, kSmallDepth = 320;
  return p.input.dtype == Dtype::float32 && p.input.dims == 4 && p.window.groups == 1 &&
         p.weight.sizes[0] <= plan.constant("fused_conv_outputs") &&
         p.input.sizes[1] / p.window.deform_groups % plan.constant("fused_conv_channels") == 0 &&
         (p.input.sizes[0] * p.positions() >= kPositionsToFillGpu || p.depth() <= kSmallDepth) &&
         p.depth() < 1 << 26 && !plan.allows_tf32(p.input);
}

// How the forward pass is cut up on CUDA.
CVOPS_OPTIONS(ChunkLimits, { int64_t chunk_elements, least_positions_per_gemm; });
// From 1,024 positions, a GEMM for each image is large enough to be efficient.
constexpr ChunkLimits kChunkLimits{1 << 26, 1024};

// Runs im2col for one chunk at a time, and has the host multiply.
void convolve_in_chunks(const Plan& plan, const Problem& p, const Tensor& output,
                        const ChunkLimits& limits) {
  const Chunks c(plan, p, limits.chunk_elements);
  // Only float32 writes the output in place: tensor cores need aligned rows, and the output's
  // planes seldom are aligned.
  const bool is_in_place = p.window.groups == 1 && output.dtype == Dtype::float32 &&
                           c.band >= limits.least_positions_per_gemm;
  // In place, a column adds the bias. Seven more keep the rows in whole sectors.
  const int64_t bias_columns = is_in_place && c.bias ? 8 : 0, width = c.depth() + bias_columns;
  // The first chunk that needs one of these fills it.
  const Tensor weights = c.new_weights(bias_columns), pixels = c.new_pixels(output.dtype);
  c.for_each([&](const Chunk& chunk) {
    const Tensor columns = c.new_matrix(chunk, width);
    plan.launch("deform_conv_im2col",
                {c.input, c.offset, c.mask, c.weight, c.bias, pixels, weights, columns},
                c.options() + chunk.options() + Options{{"spare_columns", bias_columns}});
    if (is_in_place) {
      const Tensor planes = reshaped(output, {output.sizes[0], output.sizes[1], c.positions()});
      plan.multiply(expanded(weights, {chunk.images, output.sizes[1], width}),
                    transposed(reshaped(columns, {chunk.images, chunk.positions, width})),
                    planes.narrow(0, chunk.first_image, chunk.images)
                        .narrow(2, chunk.first_position, chunk.positions));
      return;
    }
    const Tensor products = c.new_matrix(chunk, c.group_outputs());
    plan.multiply(columns, transposed(weights), products);
    plan.launch("deform_conv_write", {products, c.bias, output}, chunk.options());
  });
}

void convolve(const Plan& plan, const Problem& given, const ChunkLimits& limits) {
  const Tensor output = checked_output(plan, given);
  if (given.is_empty()) {
    if (!given.bias) return plan.fill_bytes(output, 0);
    const Sizes strides{0, given.bias.strides[0], 0, 0, 0};
    return plan.copy(as_strided(given.bias, Sizes::of(output), strides), output);
  }
  if (plan.is_cuda() && !prefers_implicit_gemm(plan, given))
    return convolve_in_chunks(plan, given, output, limits);
  const Problem p = in_working_dtype(plan, given);
  const Options layout{{"channels_last", !is_dense(p.input)}};
  plan.launch(plan.is_cuda() ? "deform_conv_fused" : "deform_conv_forward",
              {p.input, p.offset, p.mask, p.weight, p.bias, output},
              plan.is_cuda() ? p.options() + layout : p.options());
}

CVOPS_OP(deform_conv, (output), const Plan& plan, Maps input, Maps offset, OptionalMaps mask,
         Arg<kSame, 4, 5> weight, OptionalArg<kSame, 1> bias, Window window) {
  convolve(plan, {input, offset, mask, weight, bias, window}, kChunkLimits);
}

// The same with other limits, so that tests can cut a small problem into chunks.
CVOPS_PRIVATE_OP(deform_conv_with_limits, (output), const Plan& plan, Maps input, Maps offset,
                 OptionalMaps mask, Arg<kSame, 4, 5> weight, OptionalArg<kSame, 1> bias,
                 Window window, ChunkLimits limits) {
  convolve(plan, {input, offset, mask, weight, bias, window}, limits);
}

// ---- The backward pass

struct Gradients {
  Tensor input, offset, mask, weight;
};

// Creates the gradients that are needed, each in the dtype that its tensor has in `p`.
Gradients new_gradients(const Plan& plan, const Problem& p, const IntList<4>& needs) {
  const auto like = [&](int index, const Tensor& tensor, Layout layout = Layout::contiguous) {
    return needs[index] ? plan.output(index, tensor.dtype, Sizes::of(tensor), layout) : Tensor{};
  };
  return {like(0, p.input, layout_of(p.input)), like(1, p.offset), like(2, p.mask),
          like(3, p.weight)};
}

// For each chunk, with `grad_rows` the output's gradient as a matrix with a row per position:
//
//   grad_columns = grad_rows @ weights                 (the host)
//   grad_input, grad_offset, grad_mask                 (col2im, from grad_columns)
//   grad_weight += columns.T @ grad_rows               (the host)
//
// col2im overwrites grad_columns with the columns, so one buffer serves both. Returns the weight's
// gradient as scratch (groups, depth, outputs of a group), in the working dtype. It is transposed,
// as cuBLAS then has better kernels for few outputs.
Tensor differentiate_chunks(const Plan& plan, const Chunks& c, const Tensor& grad,
                            const Gradients& wanted, bool needs_weight, bool in_order) {
  const Dtype working = working_dtype(grad.dtype);
  const Sizes weight_sizes{c.window.groups, c.depth(), c.group_outputs()};
  const Tensor total = needs_weight ? plan.scratch(working, weight_sizes) : Tensor{};
  const ScratchScope scope(plan);
  const Tensor sums = wanted.input ? c.new_pixels(working) : Tensor{};
  const Tensor pixels = c.new_pixels(grad.dtype);
  const Tensor weights = wanted.input || wanted.offset || wanted.mask ? c.new_weights() : Tensor{};
  const Options options = c.options() + Options{{"leave_columns", needs_weight},
                                                {"channels_last", c.layout != Layout::contiguous},
                                                {"in_order", in_order}};
  c.for_each([&](const Chunk& chunk) {
    const Tensor copy = is_dense(grad) ? c.new_matrix(chunk, c.group_outputs()) : Tensor{};
    plan.launch("deform_conv_prepare",
                {c.input, c.weight, grad, wanted.input, pixels, weights, sums, copy},
                chunk.options());
    const Tensor grad_rows = copy ? copy : c.rows_of(grad, chunk);
    const Tensor columns = c.new_matrix(chunk, c.depth());
    if (weights) plan.multiply(grad_rows, weights, columns);
    plan.launch("deform_conv_col2im",
                {c.input, c.offset, c.mask, c.weight, pixels, columns, sums, wanted.input,
                 wanted.offset, wanted.mask},
                options + chunk.options());
    if (!needs_weight) return;
    const bool is_first = chunk.first_image == 0 && chunk.first_position == 0;
    const Tensor term = is_first ? total : plan.scratch(working, weight_sizes);
    plan.multiply(transposed(columns), grad_rows, term);
    if (!is_first) plan.launch("deform_conv_add", {term, total});
  });
  return total;
}

// On CUDA, `chunk_elements` bounds a chunk's matrices, and the input's gradient is summed in a
// fixed order for up to `always_sorted` samples. The bias's gradient is left to the caller.
CVOPS_PRIVATE_OP(deform_conv_gradients, (grad_input, grad_offset, grad_mask, grad_weight),
                 const Plan& plan, Maps grad, Maps input, Maps offset, OptionalMaps mask,
                 Maps weight, Window window, IntList<4> needs, int64_t chunk_elements,
                 int64_t always_sorted) {
  const Problem given{input, offset, mask, weight, {}, window};
  if (given.is_empty()) {
    const Gradients zeros = new_gradients(plan, given, needs);
    for (const Tensor& each : {zeros.input, zeros.offset, zeros.mask, zeros.weight})
      plan.fill_bytes(each, 0);
    return;
  }
  const Tensor dense_grad = plan.dense(grad, layout_of(grad));
  if (!plan.is_cuda()) {
    const Problem p = in_working_dtype(plan, given);
    const Gradients wanted = new_gradients(plan, p, needs);
    plan.launch("deform_conv_backward",
                {p.input, p.offset, p.mask, p.weight, dense_grad, wanted.input, wanted.offset,
                 wanted.mask, wanted.weight},
                p.options());
    return;
  }
  const Chunks c(plan, given, chunk_elements);
  const bool in_order = needs[0] && (offset.numel() / window.stride.length <= always_sorted ||
                                     grad.dtype == Dtype::float64 || plan.is_deterministic());
  // The weight's gradient is created last, once the chunks' scratch has been freed.
  const Gradients wanted = new_gradients(plan, c, {{needs[0], needs[1], needs[2], false}, 4});
  const Tensor total = differentiate_chunks(plan, c, dense_grad, wanted, needs[3], in_order);
  if (!needs[3]) return;
  const int64_t inputs = weight.sizes[1], taps = c.depth() / inputs;
  const Tensor by_tap = reshaped(total, {window.groups, taps, inputs, c.group_outputs()});
  plan.copy(permuted(by_tap, {0, 3, 2, 1}),
            reshaped(plan.output(3, weight.dtype, Sizes::of(weight)),
                     {window.groups, c.group_outputs(), inputs, taps}));
}

}  // namespace
}  // namespace cvops::conv
