// The CUDA forward and backward passes for every op in common/roi/boxes.h. See common/roi/README.md
// for an overview.
//
// This file allocates the scratch, makes channels-last copies where they pay off, and launches the
// kernels. Those of sample.cuh divide the work by bins, and those of gather.cuh by tiles of the
// map.
#include "common/roi/offset_gradient.h"
#include "cuda/roi/gather.cuh"
#include "cuda/roi/sample.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128;
// This many 16-bit channels fill 16 bytes. Padding the channels to a multiple allows vector loads.
constexpr int kPack = 8;
// With fewer channels than this, a channels-last copy gains nothing.
constexpr int kFewChannels = 32;
// The cost model for copying the input. Channels-last reads save, on each row of a box's bins, the
// time that it takes to transpose this many bytes of a channel.
constexpr int kBytesPerRowOfBins = 128;
// A gradient with fewer elements than this is faster to read with a stride than to transpose.
constexpr int64_t kFewGradients = 1 << 18;

int padded(int channels) { return ceil_div(channels, kPack) * kPack; }

// A thread computes the cosine and sine of one box, which all of its bins then share.
template <typename A>
__global__ void compute_rotations(const A* rois, int count, roi::Rotation<A>* rotations) {
  const int64_t box = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (box < count) rotations[box] = roi::Rotation<A>(rois[box * 6 + 5]);
}

void write_rotations(const Context& context, roi::Problem& problem, const Tensor& rotations) {
  if (!rotations) return;
  problem.rotations = rotations.address;
  dispatch_working_type(rotations.dtype, [&](auto number) {
    using A = decltype(number);
    launch(context, compute_rotations<A>, {ceil_div(problem.shape.boxes, kThreads), kThreads},
           problem.rois.data<const A>(), problem.shape.boxes, rotations.data<roi::Rotation<A>>());
  });
}

// A thread sums the terms of one element of the offsets' gradient.
template <typename A>
__global__ void reduce_offset_terms(const roi::OffsetGradient<A> gradient) {
  const int64_t element = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (element < gradient.size) gradient.write(element);
}

// ---- Channels-last copies

// Describes a copy of the input as (N, pixels, padded channels). The tensor is absent if a copy
// would not pay off.
Tensor shape_of_input_copy(const Tensor& input, const roi::Problem& problem) {
  const roi::Shape& shape = problem.shape;
  const int64_t pixels = int64_t(shape.height) * shape.width, pitch = padded(input.sizes[1]);
  // The host does not know how many boxes a pyramid level has. The finest level, which costs the
  // most to copy, gets about half of them.
  const double boxes = problem.settings.is_level ? shape.boxes / 2 : shape.boxes;
  const double gain = boxes * std::sqrt(shape.bins_per_box()) * kBytesPerRowOfBins;
  const bool is_planar =
      input.strides[1] != 1 && input.strides[2] == shape.width && input.strides[3] == 1;
  const bool pays = gain >= double(shape.images) * pixels * size_of(input.dtype) &&
                    shape.regions == 1 && !problem.settings.has_region_per_bin() &&
                    shape.channels >= kFewChannels && input.dtype != Dtype::float64;
  const bool fits_32_bits = (pixels + shape.width) * pitch >> 32 == 0;
  return is_planar && pays && fits_32_bits
             ? Tensor::dense(input.dtype, {shape.images, pixels, pitch})
             : Tensor{};
}

// Describes a copy of the output's gradient as (boxes, bins, channels), on the same terms.
Tensor shape_of_grad_copy(const Tensor& grad, const roi::Shape& shape) {
  if (grad.strides[1] == 1 || shape.channels < kFewChannels / 2 || grad.numel() < kFewGradients)
    return {};
  return Tensor::dense(grad.dtype, {shape.boxes, shape.bins_per_box(), shape.channels});
}

// Transposes `maps` into `nhwc`, and returns an (N, C, H, W) view of that. If `nhwc` is absent, it
// returns `maps`.
Tensor to_channels_last(const Context& context, const Tensor& maps, const Tensor& nhwc) {
  if (!nhwc) return maps;
  Tensor planes =
      Tensor::dense(maps.dtype, {maps.sizes[0], maps.sizes[1], nhwc.sizes[1]}, maps.address);
  planes.strides[0] = maps.strides[0], planes.strides[1] = maps.strides[1];
  transpose(context, planes, nhwc);
  Tensor copy = maps;
  copy.address = nhwc.address;
  copy.strides[0] = nhwc.strides[0], copy.strides[1] = 1;
  copy.strides[2] = maps.sizes[3] * nhwc.strides[1], copy.strides[3] = nhwc.strides[1];
  return copy;
}

// ---- The passes

// `input` is (N, C, H, W), with any strides that keep a pixel's offset within 32 bits. The other
// tensors are contiguous: `rois` is (K, 5), or (K, 6) if rotated, `offset` is (K, 2 * classes, rows
// of parts, columns of parts), and `output` is (K, C / regions, ph, pw).
CVOPS_KERNEL(roi_forward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> output, roi::Options options) {
  roi::Problem problem(input, rois, offset, options);
  Tensor rotations = problem.shape_of_rotations(), nhwc = shape_of_input_copy(input, problem);
  context.allocate({&rotations, &nhwc});
  write_rotations(context, problem, rotations);
  sampling::write_result(context, to_channels_last(context, input, nhwc), problem, output);
}

// Each thread block sums over a chunk of the channels, and writes one term per bin.
Tensor shape_of_offset_terms(const Tensor& input, bool has_copy, const roi::Shape& shape) {
  const int chunks = ceil_div(shape.channels, has_copy || input.strides[1] == 1 ? 64 : 4);
  return Tensor::dense(working_dtype(input.dtype), {std::min(chunks, 1024), shape.bins(), 2});
}

// The first three tensors are as in roi_forward. `given_grad` has the output's shape and
// `grad_input` the input's, and each is contiguous or channels-last. With several classes,
// `given_grad` must be contiguous. `grad_offset` is laid out as `offset` is. The gradients need not
// be zeroed.
CVOPS_KERNEL(roi_backward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> given_grad,
             OptionalArg<kSame, 4> grad_input, OptionalArg<kWorking, 4> grad_offset,
             roi::Options options) {
  roi::Problem problem(input, rois, offset, options);
  const roi::Shape& shape = problem.shape;
  const bool needs_input_grad = grad_input.numel() > 0,
             needs_argmax = needs_input_grad && !problem.settings.averages();
  // The kernels count each box once per class, so the gradient is viewed in the same way.
  const Tensor by_class =
      shape.classes == 1 ? given_grad
                         : Tensor::dense(given_grad.dtype,
                                         {shape.boxes, shape.channels, shape.rows, shape.columns},
                                         given_grad.address);

  Tensor rotations = problem.shape_of_rotations(), grad_copy = shape_of_grad_copy(by_class, shape);
  Tensor nhwc, terms, argmaxes, workspace;
  if (needs_argmax || grad_offset) nhwc = shape_of_input_copy(input, problem);
  // The copy can borrow grad_input's memory, since it is last read before that is written.
  if (nhwc && nhwc.numel() == grad_input.numel()) nhwc.address = grad_input.address;
  if (grad_offset) terms = shape_of_offset_terms(input, bool(nhwc), shape);
  if (needs_argmax) argmaxes = Tensor::dense(Dtype::int32, {shape.bins(), padded(shape.channels)});
  if (needs_input_grad) workspace = tiling::shape_of_workspace(problem, input.dtype);
  context.allocate({&rotations, &grad_copy, &nhwc, &terms, &argmaxes, &workspace});

  write_rotations(context, problem, rotations);
  const Tensor grad = to_channels_last(context, by_class, grad_copy),
               maps = to_channels_last(context, input, nhwc);
  if (needs_argmax) sampling::write_argmax(context, maps, problem, argmaxes);
  if (grad_offset) {
    sampling::write_offset_terms(context, maps, problem, grad, terms);
    dispatch_working_type(terms.dtype, [&](auto number) {
      using A = decltype(number);
      launch(context, reduce_offset_terms<A>, {ceil_div(grad_offset.numel(), kThreads), kThreads},
             roi::OffsetGradient<A>(shape, terms, grad_offset));
    });
  }
  if (needs_input_grad)
    tiling::write_input_gradient(context, problem, grad, argmaxes, workspace, grad_input);
}

}  // namespace
}  // namespace cvops::cuda
