// The entry points of deformable convolution on CUDA. Except for deform_conv_fused, each does one
// step for one chunk, and the plan has the host multiply between them.
// common/convolution/README.md shows the sequence.
//
// With K taps, R spatial axes and G deformable groups, the tensors are:
//
//   input     (N, C, *in), contiguous or channels-last, aligned to 16 bytes
//   offset    (N, G * K * R, *out), contiguous
//   mask      (N, G * K, *out), contiguous
//   weight    (O, C / groups, *kernel), contiguous
//   matrices  (groups, O / groups, depth), the weight in the order of the columns
//   columns   (groups, the chunk's positions, depth), stored with positions outermost
//
// The depth is K * C / groups, plus any bias columns. `pixels` and `sums` are flat scratch for
// channels-last copies of the chunk's images of the input and of its gradient. If one is absent,
// that tensor is channels-last itself and is used in place.
#include "cuda/convolution/gather.cuh"
#include "cuda/convolution/im2col.cuh"
#include "cuda/convolution/implicit_gemm.cuh"
#include "cuda/convolution/sorted_col2im.cuh"
#include "cuda/convolution/weights.cuh"
#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"

namespace cvops::cuda::conv {
namespace {

// Fills `matrices` at the first chunk, and `pixels` at the first chunk of each set of images.
void load_operands(const Context& context, const ChunkRange& part, const Tensor& input,
                   const Tensor& weight, const Tensor& bias, const Tensor& pixels,
                   const Tensor& matrices, int bias_columns) {
  if (matrices && part.is_first()) weights::arrange(context, weight, bias, matrices, bias_columns);
  if (pixels && part.first_position == 0) {
    transpose(context, part.planes_of(input), part.rows_of(input, pixels));
  }
}

// Views a matrix with a row for each of the chunk's positions as (images, positions, channels).
Tensor as_rows(const Tensor& matrix, const Tensor& band) {
  return Tensor::dense(matrix.dtype, {band.sizes[0], band.sizes[2], band.sizes[1]}, matrix.address);
}

// ---- Forward

// Runs im2col: writes the chunk's `columns`, and fills `pixels` and `matrices` when they are due.
// If spare_columns > 0, those extra columns make the GEMM add bias (O,).
CVOPS_KERNEL(deform_conv_im2col, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kSameOrWorking, 4, 5> offset, OptionalArg<kSameOrWorking, 4, 5> mask,
             Arg<kSame, 4, 5> weight, OptionalArg<kSame, 1> bias, OptionalArg<kSame, 1> pixels,
             Arg<kSame, 3> matrices, Arg<kSame, 3> columns, int64_t spare_columns,
             ShapeOptions options, PartOptions part_options) {
  const ChunkRange part(part_options);
  const int bias_columns = spare_columns;
  load_operands(context, part, input, weight, bias, pixels, matrices, bias_columns);
  with_chunk(input, offset, mask, weight, options, part, [&](const auto& chunk) {
    launch_im2col(context, chunk, part.rows_of(input, pixels), columns, bias_columns);
  });
}

// Transposes the GEMM's `products` (groups, the chunk's positions, O / groups), stored as the
// columns are, into the contiguous output (N, O, *out), and adds bias (O,).
CVOPS_KERNEL(deform_conv_write, const Context& context, Arg<kFloat, 3> products,
             OptionalArg<kSame, 1> bias, Arg<kSame, 4, 5> output, PartOptions part_options) {
  const Tensor band = ChunkRange(part_options).band_of(output);
  transpose(context, as_rows(products, band), band, bias);
}

// Runs the whole forward pass as an implicit GEMM, into the contiguous output (N, O, Ho, Wo). It
// needs one group, and the two constants below: O is at most the first, and the channels of a
// deformable group are a multiple of the second. The input need not be aligned.
CVOPS_KERNEL(deform_conv_fused, const Context& context, Arg<kFloat32, 4> input,
             Arg<kSame, 4> offset, OptionalArg<kSame, 4> mask, Arg<kSame, 4> weight,
             OptionalArg<kSame, 1> bias, Arg<kSame, 4> output, bool channels_last,
             ShapeOptions options) {
  implicit::convolve(context, Shape<2>(input, offset, weight, options), input, channels_last,
                     offset, mask, weight, bias, output);
}
CVOPS_CONSTANT(fused_conv_outputs, implicit::kOutputs);
CVOPS_CONSTANT(fused_conv_channels, implicit::kBlockK);

// ---- Backward

// Prepares a chunk's backward pass. When they are due, it fills `pixels` and `matrices`, and zeroes
// the accumulator of grad_input. If grad_rows is given, grad (N, O, *out) is contiguous, and its
// chunk is transposed into grad_rows, which is laid out like deform_conv_write's products.
CVOPS_KERNEL(deform_conv_prepare, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kSame, 4, 5> weight, Arg<kSame, 4, 5> grad, OptionalArg<kSame, 4, 5> grad_input,
             OptionalArg<kSame, 1> pixels, OptionalArg<kSame, 3> matrices,
             OptionalArg<kWorking, 1> sums, OptionalArg<kSame, 3> grad_rows,
             PartOptions part_options) {
  const ChunkRange part(part_options);
  load_operands(context, part, input, weight, {}, pixels, matrices, 0);
  if (part.first_position == 0) fill_with_zeros(context, part.rows_of(grad_input, sums));
  if (grad_rows) transpose(context, part.band_of(grad), as_rows(grad_rows, part.band_of(grad)));
}

// Runs col2im. `columns` holds the gradient of the im2col matrix, and with leave_columns it is
// overwritten by that matrix itself. Each gradient is shaped like its tensor and may be absent.
// grad_input has the input's layout, which `channels_last` gives, and the other two are contiguous.
//
// With `in_order`, grad_input is gathered in a fixed order. Otherwise it is scattered with atomics,
// which float64 does not support.
CVOPS_KERNEL(deform_conv_col2im, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kSameOrWorking, 4, 5> offset, OptionalArg<kSameOrWorking, 4, 5> mask,
             Arg<kSame, 4, 5> weight, OptionalArg<kSame, 1> pixels, Arg<kSame, 3> columns,
             OptionalArg<kWorking, 1> sums, OptionalArg<kSame, 4, 5> grad_input,
             OptionalArg<kSameOrWorking, 4, 5> grad_offset,
             OptionalArg<kSameOrWorking, 4, 5> grad_mask, bool leave_columns, bool channels_last,
             bool in_order, ShapeOptions options, PartOptions part_options) {
  const ChunkRange part(part_options);
  const Tensor rows = part.rows_of(input, pixels), totals = part.rows_of(grad_input, sums);
  bool is_last_band;
  with_chunk(input, offset, mask, weight, options, part, [&](const auto& chunk) {
    if (in_order) gathering::launch_gathering(context, chunk, columns, totals);
    Gradients grads{in_order ? Tensor{} : totals, part.band_of(grad_offset),
                    part.band_of(grad_mask), leave_columns};
    patches::take_gradients(context, chunk, rows, columns, grads);
    if (grads.input || grads.offset || grads.mask) {
      launch_col2im(context, chunk, rows, columns, grads);
    } else if (grads.leaves_columns) {
      launch_im2col(context, chunk, rows, columns, 0);
    }
    is_last_band = part.first_position + part.positions == chunk.shape.positions;
  });
  if (!sums || !is_last_band) return;
  channels_last ? convert_to_16_bits(context, totals, part.rows_of(grad_input, {}))
                : transpose(context, totals, part.planes_of(grad_input));
}

template <typename A>
void add(const Context& context, const A* term, A* total, int64_t count) {
  for_each(context, count, [=] __device__(int64_t i) { total[i] += term[i]; });
}

// Adds one chunk's term to the weight's gradient. Both are contiguous.
CVOPS_KERNEL(deform_conv_add, const Context& context, Arg<kFloat32Or64, 3> term,
             Arg<kSame, 3> total) {
  dispatch_working_type(term.dtype, [&](auto number) {
    using A = decltype(number);
    add(context, term.data<const A>(), total.data<A>(), total.numel());
  });
}

}  // namespace
}  // namespace cvops::cuda::conv
