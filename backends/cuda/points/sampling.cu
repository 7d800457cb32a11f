// Farthest point sampling. Each pick waits for the one before, so the kernels keep that chain
// short: a warp's best is one instruction, and a block's is one barrier more.
#include "cuda/points/sample_any.cuh"
#include "cuda/points/sample_leaves.cuh"
#include "cuda/points/sample_registers.cuh"

namespace cvops::cuda {
namespace {

CVOPS_KERNEL(sample_points, const Context& context, Arg<kWideFloat, 3> cloud,
             Arg<kInt32, 2> picks) {
  const int64_t count = cloud.sizes[1], columns = cloud.sizes[2], rows = cloud.sizes[0] * count;
  if (picks.numel() == 0 || count == 0) return fill_with_zeros(context, picks);
  if (cloud.dtype == Dtype::float32 && columns <= 3) {
    if (registers::run(context, cloud, picks)) return;
    return curve::for_each_part(cloud, [&](int64_t first, int64_t clouds) {
      leaves::run(context, cloud.narrow(0, first, clouds), picks.narrow(0, first, clouds));
    });
  }
  with_working_type(cloud.dtype, [&](auto number) {
    using A = decltype(number);
    Tensor planes = Tensor::dense(cloud.dtype, {1, columns, rows});
    context.allocate({&planes});
    transpose(context, Tensor::dense(cloud.dtype, {1, rows, columns}, cloud.address), planes);
    any::run(context, any::Coordinates<A>{cloud.data<A>(), planes.data<A>(), columns, rows, count},
             picks, any::team_for(context, cloud));
  });
}

CVOPS_KERNEL(sample_by_distances, const Context& context, Arg<kFloat, 3> distances,
             Arg<kInt32, 2> picks) {
  if (picks.numel() == 0 || distances.numel() == 0) return fill_with_zeros(context, picks);
  with_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    any::run(context, any::Matrix<T>{distances.data<T>(), distances.sizes[1]}, picks);
  });
}

}  // namespace
}  // namespace cvops::cuda
