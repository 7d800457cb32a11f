// The steps of a deformable convolution between torch's matrix products, for one chunk a call;
// common/convolution/README.md is the map.
//
// `pixels` and `sums` are the launcher's channels-last copies of the chunk's images of the input
// and its gradient. Without one, that tensor is channels-last itself and is used in place.
#include "cuda/convolution/gather.cuh"
#include "cuda/convolution/im2col.cuh"
#include "cuda/convolution/implicit_gemm.cuh"
#include "cuda/convolution/weights.cuh"
#include "cuda/core/copy.h"

namespace cvops::cuda::conv {
namespace {

// The matrices serve all chunks, and the pixels all those of the same images.
void load_operands(const Context& context, const ChunkRange& part, const Tensor& input,
                   const Tensor& weight, const Tensor& bias, const Tensor& pixels,
                   const Tensor& matrices, int bias_columns) {
  if (matrices && part.is_first()) weights::arrange(context, weight, bias, matrices, bias_columns);
  if (pixels && part.first_position == 0) {
    transpose(context, part.planes_of(input), part.rows_of(input, pixels));
  }
}

// The chunk's part of the result or its gradient, in a matrix with a row for each position.
Tensor as_rows(const Tensor& matrix, const Tensor& band) {
  return Tensor::dense(matrix.dtype, {band.sizes[0], band.sizes[2], band.sizes[1]}, matrix.address);
}

// ---- Forward

CVOPS_KERNEL(deform_conv_sample, const Context& context, Arg<kFloat, 4, 5> input,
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

CVOPS_KERNEL(deform_conv_write, const Context& context, Arg<kFloat, 3> products,
             OptionalArg<kSame, 1> bias, Arg<kSame, 4, 5> output, PartOptions part_options) {
  const Tensor band = ChunkRange(part_options).band_of(output);
  transpose(context, as_rows(products, band), band, bias);
}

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

// `upstream`, if given, gets the chunk's rows of `grad`.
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

CVOPS_KERNEL(deform_conv_find_cells, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kSameOrWorking, 4, 5> offset, OptionalArg<kSameOrWorking, 4, 5> mask,
             Arg<kSame, 4, 5> weight, Arg<kInt32, 1> cells, ShapeOptions options,
             PartOptions part_options) {
  with_chunk(input, offset, mask, weight, options, ChunkRange(part_options),
             [&](const auto& chunk) { gathering::launch_find_cells(context, chunk, cells); });
}

// Passes on the columns' gradient, and if asked leaves the columns in its place. Given `samples`
// sorted by cell and each cell's start, the input's gradient is summed in a fixed order.
CVOPS_KERNEL(deform_conv_pull_back, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kSameOrWorking, 4, 5> offset, OptionalArg<kSameOrWorking, 4, 5> mask,
             Arg<kSame, 4, 5> weight, OptionalArg<kSame, 1> pixels, Arg<kSame, 3> columns,
             OptionalArg<kInt64, 1> samples, OptionalArg<kInt32, 1> starts,
             OptionalArg<kWorking, 1> sums, OptionalArg<kSame, 4, 5> grad_input,
             OptionalArg<kSameOrWorking, 4, 5> grad_offset,
             OptionalArg<kSameOrWorking, 4, 5> grad_mask, bool leave_columns, bool channels_last,
             ShapeOptions options, PartOptions part_options) {
  const ChunkRange part(part_options);
  const Tensor rows = part.rows_of(input, pixels), totals = part.rows_of(grad_input, sums);
  const Tensor scattered = samples ? Tensor{} : totals;
  bool is_last_band;
  with_chunk(input, offset, mask, weight, options, part, [&](const auto& chunk) {
    if (samples) gathering::launch_gathering(context, chunk, columns, samples, starts, totals);
    if (scattered || grad_offset || grad_mask) {
      launch_col2im(context, chunk, rows, columns, scattered, part.band_of(grad_offset),
                    part.band_of(grad_mask), leave_columns);
    } else if (leave_columns) {
      launch_im2col(context, chunk, rows, columns, 0);
    }
    is_last_band = part.first_position + part.positions == chunk.shape.positions;
  });
  if (!sums || !is_last_band) return;
  channels_last ? narrow_floats(context, totals, part.rows_of(grad_input, {}))
                : transpose(context, totals, part.planes_of(grad_input));
}

}  // namespace
}  // namespace cvops::cuda::conv
