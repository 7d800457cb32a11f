// The entry points of farthest point sampling (FPS) on CUDA. Each sample depends on the one before,
// so latency decides the time, and the faster kernels take several samples for each time that
// their threads wait for each other.
#include "cuda/points/fps_generic.cuh"
#include "cuda/points/fps_registers.cuh"
#include "cuda/points/fps_rounds.cuh"
#include "cuda/points/offsets.cuh"

namespace cvops::cuda {
namespace {

// Writes to `samples` (B, M) the indices of the points sampled from `cloud` (B, N, C). Both are
// contiguous.
CVOPS_KERNEL(furthest_point_sample, const Context& context, Arg<kFloat32Or64, 3> cloud,
             Arg<kInt32, 2> samples) {
  const int64_t count = cloud.sizes[1], num_dims = cloud.sizes[2];
  if (samples.numel() == 0 || count == 0) return fill_with_zeros(context, samples);
  const EqualBatch batch(count, samples.sizes[1]);
  if (cloud.dtype != Dtype::float32 || num_dims > 3)
    return fps_generic::run_on_coordinates(context, cloud, Clouds::of(cloud), batch, count,
                                           samples.data<int>());
  const Head head = fps_registers::run(context, cloud, samples);
  if (head.covers(count, samples.sizes[1])) return;
  hilbert::for_each_int32_batch(cloud, [&](int64_t first, int64_t clouds) {
    const Tensor part = cloud.narrow(0, first, clouds), results = samples.narrow(0, first, clouds);
    fps_rounds::run(context, part.data<const float>(), num_dims,
                    {Clouds::of(part), Clouds::of(results), false}, head, results.data<int>());
  });
}

// Turns the kernels' indices within each cloud into rows. They pick point 0 again only when no
// distinct point is left, and they write nothing for an empty cloud.
void number_from_first_row(const Context& context, RaggedBatch batch, int* samples) {
  for_each(context, batch.samples.rows, [=] __device__(int64_t slot) {
    const int64_t cloud = batch.samples.cloud_of(slot);
    const Range rows = batch.clouds.range(cloud);
    const bool is_filled =
        rows.first < rows.last && (samples[slot] > 0 || slot == batch.samples.range(cloud).first);
    samples[slot] = is_filled ? rows.first + samples[slot] : -1;
  });
}

void sample_ragged(const Context& context, const Tensor& points, RaggedBatch batch, int* samples) {
  const int64_t num_dims = points.sizes[1];
  if (points.dtype != Dtype::float32 || num_dims > 3) {
    // One large cloud among many small ones must not be left to a single warp.
    constexpr int64_t kMinThreads = 256;
    const int64_t count = std::max(likely_max_count(batch.clouds), kMinThreads);
    return fps_generic::run_on_coordinates(context, points, batch.clouds, batch, count, samples);
  }
  const Head head = fps_registers::run(context, points, batch, samples);
  if (!head.covers(batch.clouds.rows, batch.samples.rows))
    fps_rounds::run(context, points.data<const float>(), num_dims, batch, head, samples);
}

// Writes to `samples` (M) the rows sampled from the clouds of `points` (N, C), and -1 where a cloud
// has no distinct point left. The offsets are (B + 1). All are contiguous.
CVOPS_KERNEL(ragged_sample, const Context& context, Arg<kFloat32Or64, 2> points,
             Arg<kIndex, 1> offsets, Arg<kIndex, 1> sample_offsets, Arg<kInt32, 1> samples,
             bool lowest_index_wins) {
  if (samples.numel() == 0) return;
  const auto [ends, sample_ends] = ends_of(context, offsets, sample_offsets);
  const RaggedBatch batch{Clouds::of(points, ends), Clouds::of(samples, sample_ends),
                          lowest_index_wins};
  if (batch.clouds.count && batch.clouds.rows)
    sample_ragged(context, points, batch, samples.data<int>());
  number_from_first_row(context, batch, samples.data<int>());
}

// Writes to `samples` (B, M) the indices sampled by `distances` (B, N, N). Both are contiguous.
CVOPS_KERNEL(sample_by_distances, const Context& context, Arg<kFloat, 3> distances,
             Arg<kInt32, 2> samples) {
  if (samples.numel() == 0 || distances.numel() == 0) return fill_with_zeros(context, samples);
  dispatch_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    const int64_t count = distances.sizes[1];
    fps_generic::run(context, fps_generic::MatrixDistances<T>{distances.data<T>(), count},
                     Clouds::of(distances), EqualBatch(count, samples.sizes[1]), count,
                     samples.data<int>());
  });
}

}  // namespace
}  // namespace cvops::cuda
