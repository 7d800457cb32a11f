// The entry points of farthest point sampling (FPS) on CUDA. Each sample depends on the one before,
// so latency decides the time, and the kernels keep an iteration short. From sm_80 on, a warp's
// maximum is one instruction, and a block's takes one barrier more.
#include "cuda/points/fps_buckets.cuh"
#include "cuda/points/fps_generic.cuh"
#include "cuda/points/fps_registers.cuh"

namespace cvops::cuda {
namespace {

// Writes to `samples` (B, M) the indices of the points sampled from `cloud` (B, N, C). Both are
// contiguous.
CVOPS_KERNEL(furthest_point_sample, const Context& context, Arg<kFloat32Or64, 3> cloud,
             Arg<kInt32, 2> samples) {
  const int64_t count = cloud.sizes[1], num_dims = cloud.sizes[2], rows = cloud.sizes[0] * count;
  if (samples.numel() == 0 || count == 0) return fill_with_zeros(context, samples);
  if (cloud.dtype == Dtype::float32 && num_dims <= 3) {
    if (fps_registers::run(context, cloud, samples)) return;
    return hilbert::for_each_int32_batch(cloud, [&](int64_t first, int64_t clouds) {
      fps_buckets::run(context, cloud.narrow(0, first, clouds), samples.narrow(0, first, clouds));
    });
  }
  dispatch_working_type(cloud.dtype, [&](auto number) {
    using A = decltype(number);
    Tensor transposed = Tensor::dense(cloud.dtype, {1, num_dims, rows});
    context.allocate({&transposed});
    transpose(context, Tensor::dense(cloud.dtype, {1, rows, num_dims}, cloud.address), transposed);
    fps_generic::run(context,
                     fps_generic::CoordinateDistances<A>{cloud.data<A>(), transposed.data<A>(),
                                                         num_dims, rows, count},
                     samples, fps_generic::choose_blocks_per_cloud(context, cloud));
  });
}

// Writes to `samples` (B, M) the indices sampled by `distances` (B, N, N). Both are contiguous.
CVOPS_KERNEL(sample_by_distances, const Context& context, Arg<kFloat, 3> distances,
             Arg<kInt32, 2> samples) {
  if (samples.numel() == 0 || distances.numel() == 0) return fill_with_zeros(context, samples);
  dispatch_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    fps_generic::run(
        context, fps_generic::MatrixDistances<T>{distances.data<T>(), distances.sizes[1]}, samples);
  });
}

}  // namespace
}  // namespace cvops::cuda
