// The two passes of every RoI op; common/roi/README.md is the map.
#include "common/roi/offset_gradient.h"
#include "cuda/roi/gather.cuh"
#include "cuda/roi/sample.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128;
// Channels in 16 bytes of the narrowest dtype: rows padded to this can be read by wide loads.
constexpr int kPack = 8;
// With fewer channels than this, moving them innermost gains nothing.
constexpr int kFewChannels = 32;
// The bytes a channel that can be transposed in the time that this saves on a row of a box's bins.
constexpr int kBytesARowOfBins = 128;
// Fewer gradients than this are read sooner with a stride than they are transposed.
constexpr int64_t kFewGradients = 1 << 18;

int padded(int channels) { return ceil_div(channels, kPack) * kPack; }

template <typename A>
__global__ void find_turns(const A* rois, int count, roi::Turn<A>* turns) {
  const int64_t box = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (box < count) turns[box] = roi::Turn<A>(rois[box * 6 + 5]);
}

void write_turns(const Context& context, roi::Problem& problem, const Tensor& turns) {
  if (!turns) return;
  problem.turns = turns.address;
  with_working_type(turns.dtype, [&](auto number) {
    using A = decltype(number);
    launch(context, find_turns<A>, {ceil_div(problem.shape.boxes, kThreads), kThreads},
           problem.rois.data<const A>(), problem.shape.boxes, turns.data<roi::Turn<A>>());
  });
}

template <typename A>
__global__ void add_up_offset_terms(const roi::OffsetGradient<A> gradient) {
  const int64_t element = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (element < gradient.size) gradient.write(element);
}

// ---- Channels-last copies, as (N, pixels, pitch). None where one would not pay.

Tensor shape_of_input_rows(const Tensor& input, const roi::Problem& problem) {
  const roi::Shape& shape = problem.shape;
  const int64_t pixels = int64_t(shape.height) * shape.width, pitch = padded(input.sizes[1]);
  // The host does not know a level's share. The finest, which costs most to copy, gets about half.
  const double boxes = problem.settings.is_level ? shape.boxes / 2 : shape.boxes;
  const double gain = boxes * std::sqrt(shape.bins_a_box()) * kBytesARowOfBins;
  const bool is_planar =
      input.strides[1] != 1 && input.strides[2] == shape.width && input.strides[3] == 1;
  const bool pays = gain >= double(shape.images) * pixels * size_of(input.dtype) &&
                    shape.regions == 1 && shape.channels >= kFewChannels &&
                    input.dtype != Dtype::float64;
  const bool fits_32_bits = (pixels + shape.width) * pitch >> 32 == 0;
  return is_planar && pays && fits_32_bits
             ? Tensor::dense(input.dtype, {shape.images, pixels, pitch})
             : Tensor{};
}

Tensor shape_of_grad_rows(const Tensor& grad, const roi::Shape& shape) {
  if (grad.strides[1] == 1 || shape.channels < kFewChannels / 2 || grad.numel() < kFewGradients)
    return {};
  return Tensor::dense(grad.dtype, {shape.boxes, shape.bins_a_box(), shape.channels});
}

// Fills the rows, and returns them as maps. With none, returns the maps.
Tensor through_rows(const Context& context, const Tensor& maps, const Tensor& rows) {
  if (!rows) return maps;
  Tensor planes =
      Tensor::dense(maps.dtype, {maps.sizes[0], maps.sizes[1], rows.sizes[1]}, maps.address);
  planes.strides[0] = maps.strides[0], planes.strides[1] = maps.strides[1];
  transpose(context, planes, rows);
  Tensor copy = maps;
  copy.address = rows.address;
  copy.strides[0] = rows.strides[0], copy.strides[1] = 1;
  copy.strides[2] = maps.sizes[3] * rows.strides[1], copy.strides[3] = rows.strides[1];
  return copy;
}

// ---- The passes

CVOPS_KERNEL(roi_forward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> output, roi::Options options) {
  roi::Problem problem(input, rois, offset, options);
  Tensor turns = problem.shape_of_turns(), rows = shape_of_input_rows(input, problem);
  context.allocate({&turns, &rows});
  write_turns(context, problem, turns);
  sampling::write_result(context, through_rows(context, input, rows), problem, output);
}

// A thread block's share of the channels makes one term.
Tensor shape_of_offset_terms(const Tensor& input, bool has_rows, const roi::Shape& shape) {
  const int shares = ceil_div(shape.channels, has_rows || input.strides[1] == 1 ? 64 : 4);
  return Tensor::dense(working_dtype(input.dtype), {std::min(shares, 1024), shape.bins(), 2});
}

CVOPS_KERNEL(roi_backward, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 2> rois,
             OptionalArg<kWorking, 4> offset, Arg<kSame, 4> given_grad,
             OptionalArg<kSame, 4> grad_input, OptionalArg<kWorking, 4> grad_offset,
             roi::Options options) {
  roi::Problem problem(input, rois, offset, options);
  const roi::Shape& shape = problem.shape;
  const bool of_input = grad_input.numel() > 0,
             by_winners = of_input && !problem.settings.averages();
  // Each box counts once a class.
  const Tensor by_class =
      shape.classes == 1 ? given_grad
                         : Tensor::dense(given_grad.dtype,
                                         {shape.boxes, shape.channels, shape.rows, shape.columns},
                                         given_grad.address);

  Tensor turns = problem.shape_of_turns(), grad_rows = shape_of_grad_rows(by_class, shape);
  Tensor rows, terms, winners, room;
  if (by_winners || grad_offset) rows = shape_of_input_rows(input, problem);
  // The input is read before its gradient is written.
  if (rows && rows.numel() == grad_input.numel()) rows.address = grad_input.address;
  if (grad_offset) terms = shape_of_offset_terms(input, bool(rows), shape);
  if (by_winners) winners = Tensor::dense(Dtype::int32, {shape.bins(), padded(shape.channels)});
  if (of_input) room = tiling::shape_of_room(problem, input.dtype);
  context.allocate({&turns, &grad_rows, &rows, &terms, &winners, &room});

  write_turns(context, problem, turns);
  const Tensor grad = through_rows(context, by_class, grad_rows),
               maps = through_rows(context, input, rows);
  if (by_winners) sampling::write_winners(context, maps, problem, winners);
  if (grad_offset) {
    sampling::write_slopes(context, maps, problem, grad, terms);
    with_working_type(terms.dtype, [&](auto number) {
      using A = decltype(number);
      launch(context, add_up_offset_terms<A>, {ceil_div(grad_offset.numel(), kThreads), kThreads},
             roi::OffsetGradient<A>(shape, terms, grad_offset));
    });
  }
  if (of_input) tiling::write_input_gradient(context, problem, grad, winners, room, grad_input);
}

}  // namespace
}  // namespace cvops::cuda
