// The steps of a deformable convolution between torch's matrix products, for one chunk a call;
// common/convolution/README.md is the map.
//
// `pixels` and `sums` are the launcher's channels-last copies of the chunk's images of the input
// and its gradient. Without one, that tensor is channels-last itself and is used in place.
#include "cuda/convolution/columns.cuh"
#include "cuda/convolution/fused.cuh"
#include "cuda/convolution/gather.cuh"
#include "cuda/convolution/weights.cuh"
#include "cuda/core/copy.h"

namespace cvops::cuda::conv {
namespace {

// The matrices serve all chunks, and the pixels all those of the same images.
void load_operands(const Context& context, const Part& part, const Tensor& input,
                   const Tensor& weight, const Tensor& bias, const Tensor& pixels,
                   const Tensor& matrices, int spare) {
  if (matrices && part.is_first()) weights::arrange(context, weight, bias, matrices, spare);
  if (pixels && part.first_position == 0) {
    transpose(context, part.planes_of(input), part.rows_of(input, pixels));
  }
}

// The chunk's part of the result or its gradient, in a matrix with a row for each position.
Tensor as_rows(const Tensor& matrix, const Tensor& band) {
  return Tensor::dense(matrix.dtype, {band.sizes[0], band.sizes[2], band.sizes[1]}, matrix.address);
}

// ---- Forward

void deform_conv_sample(const Context& context, const Tensor& input, const Tensor& offset,
                        const Tensor& mask, const Tensor& weight, const Tensor& bias,
                        const Tensor& pixels, const Tensor& matrices, const Tensor& columns,
                        const Options& options) {
  const Part part(options);
  const int spare = options.integer("spare_columns");
  load_operands(context, part, input, weight, bias, pixels, matrices, spare);
  with_chunk(input, offset, mask, weight, options, [&](const auto& chunk) {
    launch_sampling(context, chunk, part.rows_of(input, pixels), columns, spare);
  });
}
CVOPS_KERNEL(deform_conv_sample);

void deform_conv_write(const Context& context, const Tensor& products, const Tensor& bias,
                       const Tensor& output, const Options& options) {
  const Tensor band = Part(options).band_of(output);
  transpose(context, as_rows(products, band), band, bias);
}
CVOPS_KERNEL(deform_conv_write);

void deform_conv_fused(const Context& context, const Tensor& input, const Tensor& offset,
                       const Tensor& mask, const Tensor& weight, const Tensor& bias,
                       const Tensor& output, const Options& options) {
  fused::convolve(context, Shape<2>(input, offset, weight, options), input,
                  options.flag("channels_last"), offset, mask, weight, bias, output);
}
CVOPS_KERNEL(deform_conv_fused);
CVOPS_CONSTANT(fused_conv_outputs, fused::kOutputs);
CVOPS_CONSTANT(fused_conv_channels, fused::kOctet);

// ---- Backward

// `upstream`, if given, gets the chunk's rows of `grad`.
void deform_conv_prepare(const Context& context, const Tensor& input, const Tensor& weight,
                         const Tensor& grad, const Tensor& of_input, const Tensor& pixels,
                         const Tensor& matrices, const Tensor& sums, const Tensor& upstream,
                         const Options& options) {
  const Part part(options);
  load_operands(context, part, input, weight, {}, pixels, matrices, 0);
  if (part.first_position == 0) fill_with_zeros(context, part.rows_of(of_input, sums));
  if (upstream) transpose(context, part.band_of(grad), as_rows(upstream, part.band_of(grad)));
}
CVOPS_KERNEL(deform_conv_prepare);

void deform_conv_find_cells(const Context& context, const Tensor& input, const Tensor& offset,
                            const Tensor& mask, const Tensor& weight, const Tensor& cells,
                            const Options& options) {
  with_chunk(input, offset, mask, weight, options,
             [&](const auto& chunk) { gathering::launch_finding(context, chunk, cells); });
}
CVOPS_KERNEL(deform_conv_find_cells);

// Passes on the columns' gradient, and if asked leaves the columns in its place. Given `samples`
// sorted by cell and each cell's start, the input's gradient is summed in a fixed order.
void deform_conv_pull_back(const Context& context, const Tensor& input, const Tensor& offset,
                           const Tensor& mask, const Tensor& weight, const Tensor& pixels,
                           const Tensor& columns, const Tensor& samples, const Tensor& starts,
                           const Tensor& sums, const Tensor& of_input, const Tensor& of_offset,
                           const Tensor& of_mask, const Options& options) {
  const Part part(options);
  const Tensor rows = part.rows_of(input, pixels), totals = part.rows_of(of_input, sums);
  const Tensor scattered = samples ? Tensor{} : totals;
  const bool leave_columns = options.flag("leave_columns");
  bool is_last_band;
  with_chunk(input, offset, mask, weight, options, [&](const auto& chunk) {
    if (samples) gathering::launch_gathering(context, chunk, columns, samples, starts, totals);
    if (scattered || of_offset || of_mask) {
      launch_pull_back(context, chunk, rows, columns, scattered, part.band_of(of_offset),
                       part.band_of(of_mask), leave_columns);
    } else if (leave_columns) {
      launch_sampling(context, chunk, rows, columns, 0);
    }
    is_last_band = part.first_position + part.positions == chunk.shape.positions;
  });
  if (!sums || !is_last_band) return;
  options.flag("channels_last") ? narrow_floats(context, totals, part.rows_of(of_input, {}))
                                : transpose(context, totals, part.planes_of(of_input));
}
CVOPS_KERNEL(deform_conv_pull_back);

}  // namespace
}  // namespace cvops::cuda::conv
