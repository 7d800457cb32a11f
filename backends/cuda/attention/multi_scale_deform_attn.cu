// The entry points of multi-scale deformable attention on CUDA. common/attention/README.md shows
// which kernel runs when, and common/attention/geometry.h explains the letters in the shapes.
#include "common/core/plan.h"
#include "cuda/attention/gather.cuh"
#include "cuda/attention/per_query.cuh"
#include "cuda/attention/scatter_points.cuh"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {
namespace {

// From this many points per pixel, the scatter is faster than sorting all points for the gather.
constexpr int kScatterPointsPerPixel = 2;
// Up to this many points per level and head, each block of the sort can afford to read them all.
constexpr int kMaxPointsForSharedSort = 1 << 14;
// Images are sorted together up to this many points or bins, which bounds the scratch memory.
constexpr int64_t kMaxBinnedAtOnce = 1 << 22;

CVOPS_CONSTANT(attention_max_levels, kMaxLevels);

void scatter_value_gradient(const Context& context, const Inputs& in, const Tensor& grad) {
  scattering::with_float32_accumulator(context, in.value, [&](const Tensor& sums) {
    scattering::add_value_gradient(context, in, grad, sums);
  });
}

// Returns how many images are sorted together.
int64_t images_at_once(const Tensor& value, const Tensor& weights) {
  const int64_t bins = (value.sizes[1] + weights.sizes[3]) * value.sizes[2];
  const int64_t per_image = std::max(weights.numel() / value.sizes[0], bins);
  return std::clamp<int64_t>(kMaxBinnedAtOnce / per_image, 1, value.sizes[0]);
}

// Returns the numbers of the points, sorted stably by bin.
Tensor points_by_bin(const Context& context, const Inputs& in) {
  const binning::Binning p(in);
  RadixSorter sorter(context, p.point_count);
  binning::count(context, in, {}, Tensor::dense(Dtype::int32, {p.point_count}, sorter.keys));
  for_each(context, p.point_count,
           [numbers = sorter.values] __device__(int64_t i) { numbers[i] = i; });
  // These bits of kNoBin are all ones, so the points that have no bin come last.
  sorter.sort(context, bits_for(p.batch * p.heads * p.bins_per_head));
  return Tensor::dense(Dtype::int32, {p.point_count}, sorter.values);
}

// Sorts and gathers a few images at a time.
void gather_value_gradient(const Context& context, const Inputs& in, const Tensor& grad,
                           bool in_order) {
  const binning::Binning p(in.images(0, images_at_once(in.value, in.weights)));
  const bool fits_shared_sort = !in_order && p.queries * p.points <= kMaxPointsForSharedSort;
  Tensor bins = Tensor::dense(Dtype::int32, {p.batch, p.heads * p.bins_per_head});
  Tensor records = Tensor::dense(working_dtype(grad.dtype), {p.point_count, 4});
  context.allocate({&bins, &records});
  for (int64_t first = 0; first < grad.sizes[0]; first += p.batch) {
    const int64_t count = std::min(p.batch, grad.sizes[0] - first);
    const Inputs part = in.images(first, count);
    const ScratchScope scope(context);
    const Tensor order = in_order ? points_by_bin(context, part) : Tensor{};
    fits_shared_sort
        ? binning::sort_in_shared_memory(context, part, bins, records)
        : binning::sort_in_global_memory(context, part, order, bins.narrow(0, 0, count), records);
    gathering::write_value_gradient(context, part, grad.narrow(0, first, count), bins, records);
  }
}

// Computes output (N, Q, M * D) from value (N, S, M, D), locations (N, Q, M, L, P, 2) and weights
// (N, Q, M, L, P). With references (N, Q, L, 2 or 4), the locations are offsets from them and the
// weights are logits. These are all contiguous, with each (x, y) pair aligned to its size. shapes
// (L, 2) and starts (L,) may have any strides.
CVOPS_KERNEL(ms_deform_attn_forward, const Context& context, Arg<kFloat, 4> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSameOrWorking, 6> locations,
             Arg<kSameOrWorking, 5> weights, OptionalArg<kWorking, 4> references,
             Arg<kSame, 3> output) {
  const Inputs in{value, shapes, starts, locations, weights, references};
  per_query::write_output(context, softmax::with_normalizers(context, in), output);
}

// The inputs are as in the forward kernel, and grad is like its output. Each gradient is
// contiguous, shaped like its tensor, and may be absent. For float64, grad_value must be absent,
// because the scatter adds in float32. The plan then uses the kernel below.
CVOPS_KERNEL(ms_deform_attn_backward, const Context& context, Arg<kFloat, 4> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSameOrWorking, 6> locations,
             Arg<kSameOrWorking, 5> weights, OptionalArg<kWorking, 4> references,
             Arg<kSame, 3> grad, OptionalArg<kSame, 4> grad_value,
             OptionalArg<kSameOrWorking, 6> grad_locations,
             OptionalArg<kSameOrWorking, 5> grad_weights) {
  if (!(grad_value || grad_locations || grad_weights)) return;
  const Inputs in =
      softmax::with_normalizers(context, {value, shapes, starts, locations, weights, references});
  if (grad_value.numel() > 0) {
    Inputs with_grad_value = in;
    with_grad_value.value = grad_value;
    const bool is_dense =
        weights.numel() >= kScatterPointsPerPixel * (value.numel() / value.sizes[3]);
    is_dense ? scatter_value_gradient(context, with_grad_value, grad)
             : gather_value_gradient(context, with_grad_value, grad, false);
  }
  if (grad_locations || grad_weights)
    per_query::write_point_gradients(context, in, grad, grad_locations, grad_weights);
}

// Writes grad_value (N, S, M, D) in a fixed order. The inputs are as in the forward kernel. grad is
// contiguous, and is (N, Q, M * D) or DCNv3's (N, Ho, Wo, M * D). `in_pixels` says that the
// locations are in pixels, as DCNv3's are, and not normalised.
CVOPS_KERNEL(ms_deform_attn_sorted_gradient, const Context& context, Arg<kFloat, 4> grad_value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSameOrWorking, 6> locations,
             Arg<kSameOrWorking, 5> weights, OptionalArg<kWorking, 4> references,
             Arg<kSame, 3, 4> grad, bool in_pixels) {
  const Inputs in{grad_value, shapes, starts, locations, weights, references, {}, in_pixels};
  gather_value_gradient(context, softmax::with_normalizers(context, in), grad, true);
}

}  // namespace
}  // namespace cvops::cuda
