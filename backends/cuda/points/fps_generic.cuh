// Farthest point sampling for the general cases: more than three dimensions, float64, or a given
// matrix of distances. Every iteration visits every point.
//
// The kernel is a template over the source of its distances, which is one of the next two structs.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/points/fps_batches.cuh"

namespace cvops::cuda::fps_generic {

// Computes squared distances from coordinates. `rows` is (points, dimensions). `transposed` is the
// same data as (dimensions, points), so that a warp's loads coalesce.
template <typename A>
struct CoordinateDistances {
  using Scalar = A;
  const A *rows, *transposed;
  int64_t num_dims, dim_stride, count;

  // Shared memory is read 16 bytes at a time. Zeros fill up a point's last vector.
  static constexpr int kWidth = 16 / sizeof(A), kMaxStagedDims = 512;
  struct alignas(16) Vector {
    A coords[kWidth];
  };
  CVOPS_INLINE int vectors() const { return ceil_div<int>(num_dims, kWidth); }
  __device__ static Vector* staged_row() {
    __shared__ Vector staged[kMaxStagedDims / kWidth];
    return staged;
  }
  // The cache is (vectors, threads).
  __device__ static Vector* cached_point() {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<Vector*>(memory) + threadIdx.x;
  }

  // Returns the shared memory in which a block can cache its points, or 0. It caches them if each
  // thread has at most one, and they fit.
  size_t bytes_to_cache(int threads, int blocks_per_cloud) const {
    const size_t bytes = size_t(threads) * vectors() * sizeof(Vector);
    const bool fits = num_dims <= kMaxStagedDims && bytes <= 40 * 1024;
    return count <= threads * blocks_per_cloud && fits ? bytes : 0;
  }
  // Copies this thread's point to shared memory.
  __device__ void cache_point(int64_t first_row, int64_t point) const {
    for (int c = 0; c < vectors() * kWidth && point < count; ++c) {
      cached_point()[c / kWidth * blockDim.x].coords[c % kWidth] =
          c < num_dims ? transposed[c * dim_stride + first_row + point] : 0;
    }
  }

  // A point that is not finite starts at distance 0, so that it never beats another.
  __device__ A initial_distance(int64_t first_row, int64_t point) const {
    bool is_finite = true;
    for (int64_t c = 0; c < num_dims; ++c)
      is_finite &= isfinite(transposed[c * dim_stride + first_row + point]);
    return is_finite ? INFINITY : 0;
  }

  // The block stages the newest sample's row in shared memory with one parallel load. Otherwise
  // each thread would wait for it piece by piece.
  __device__ __forceinline__ const A* row_of(int64_t first_row, int sample) const {
    A* staged = reinterpret_cast<A*>(staged_row());
    const A* row = rows + (first_row + sample) * num_dims;
    if (num_dims > kMaxStagedDims) return row;
    CVOPS_NO_UNROLL for (int c = threadIdx.x; c < vectors() * kWidth; c += blockDim.x) staged[c] =
        c < num_dims ? __ldg(row + c) : 0;
    __syncthreads();
    return staged;
  }
  // Returns the distance from the staged row to this thread's cached point.
  __device__ __forceinline__ A cached_distance() const {
    constexpr int kUnroll = 4;
    const Vector *row = staged_row(), *point = cached_point();
    A sum = 0;
    const auto add = [&] {
      const Vector a = *point, b = *row++;
      for (int c = 0; c < kWidth; ++c) sum += squared(a.coords[c] - b.coords[c]);
      point += blockDim.x;
    };
    int remaining = vectors();
    CVOPS_NO_UNROLL for (; remaining >= kUnroll; remaining -= kUnroll) {
      for (int i = 0; i < kUnroll; ++i) add();
    }
    CVOPS_NO_UNROLL for (; remaining > 0; --remaining) add();
    return sum;
  }
  __device__ __forceinline__ A distance(const A* row, int64_t first_row, int64_t point) const {
    constexpr int kUnroll = 16;
    const A* coordinate = transposed + first_row + point;
    A sum = 0;
    int64_t remaining = num_dims;
    CVOPS_NO_UNROLL for (; remaining >= kUnroll; remaining -= kUnroll, row += kUnroll) {
      A differences[kUnroll];
      for (int c = 0; c < kUnroll; ++c, coordinate += dim_stride)
        differences[c] = *coordinate - row[c];
      for (const A difference : differences) sum += squared(difference);
    }
#pragma unroll 4
    for (int c = 0; c < remaining; ++c, coordinate += dim_stride)
      sum += squared(*coordinate - row[c]);
    return sum;
  }
  __device__ __forceinline__ static Bits<A> sortable_bits(A value) { return bits_of(value); }
};

// Reads distances from a matrix (B, N, N).
template <typename T>
struct MatrixDistances {
  using Scalar = Working<T>;
  const T* distances;
  int64_t count;

  size_t bytes_to_cache(int, int) const { return 0; }
  __device__ void cache_point(int64_t, int64_t) const {}
  __device__ Scalar cached_distance() const { return 0; }
  __device__ Scalar initial_distance(int64_t, int64_t) const { return INFINITY; }
  __device__ const T* row_of(int64_t first_row, int sample) const {
    return distances + (first_row + sample) * count;
  }
  __device__ Scalar distance(const T* row, int64_t, int64_t point) const {
    return Scalar(__ldg(row + point));
  }
  // Returns bits with the same order as the distances, which here may be negative. Adding 0 turns
  // -0 into +0.
  __device__ static Bits<Scalar> sortable_bits(Scalar distance) {
    constexpr Bits<Scalar> kSign = ~(~Bits<Scalar>(0) >> 1);
    const Bits<Scalar> bits = bits_of(distance + 0);
    return bits & kSign ? ~bits : bits | kSign;
  }
};

// Returns the rank of the best candidate among the blocks that share a cloud. Each block writes its
// candidate to a mailbox in global memory, and its first warp spins until all have arrived.
//
// A message is one 64-bit word, with a 2-bit stamp of the iteration above the distance and the
// rank, so it needs no fence. Even and odd iterations use separate mailboxes, so a fast block
// cannot overwrite a message that a slow one has yet to read.
__device__ __forceinline__ unsigned best_across_blocks(Candidate<float> candidate,
                                                       int blocks_per_cloud, int iteration,
                                                       volatile uint64_t* mailboxes) {
  __shared__ unsigned best_rank;
  if (threadIdx.x < kWarpSize) {
    volatile uint64_t* mailbox =
        mailboxes + (blockIdx.x / blocks_per_cloud * 2 + iteration % 2) * blocks_per_cloud;
    const uint64_t stamp = iteration % 3 + 1;
    if (threadIdx.x == 0)
      mailbox[blockIdx.x % blocks_per_cloud] =
          stamp << 62 | uint64_t(candidate.distance) << 31 | candidate.rank;
    uint64_t message;
    do message = mailbox[min(lane_id(), blocks_per_cloud - 1)];
    while (ballot(message >> 62 != stamp));
    candidate = {unsigned(message >> 31) & INT_MAX, unsigned(message) & INT_MAX};
    if (lane_id() == candidate.best_lane()) best_rank = candidate.rank;
  }
  __syncthreads();
  return best_rank;
}

// One or several blocks sample a cloud, whose points are dealt to their threads in rotation. A
// thread keeps the distances of its first few points in registers, and the rest in `spilled`. Each
// iteration updates them, and takes the argmax over the warp, the block and then the blocks.
template <typename Source, typename Batch, typename A = typename Source::Scalar>
__global__ __launch_bounds__(1024) void fps_kernel(Source source, bool is_cached, Batch batch,
                                                   A* spilled, int* samples, int blocks_per_cloud,
                                                   uint64_t* mailboxes) {
  constexpr int kRegisterPoints = std::is_same_v<Source, CoordinateDistances<A>> ? 1 : 4;
  __shared__ Bits<A> distances[2][kWarpSize];
  __shared__ unsigned ranks[2][kWarpSize];
  const SamplingJob job = batch.job(blockIdx.x / blocks_per_cloud);
  if constexpr (Batch::kIsRagged) {
    if (job.num_samples == 0) return;
    source.count = job.count;
  }
  const unsigned first = blockIdx.x % blocks_per_cloud * blockDim.x + threadIdx.x,
                 step = blocks_per_cloud * blockDim.x;
  spilled += job.first_row, samples += job.first_sample;
  if (is_cached) source.cache_point(job.first_row, first);
  A in_registers[kRegisterPoints];
  const auto for_each_point = [&](auto body) {
#pragma unroll
    for (int k = 0; k < kRegisterPoints; ++k) {
      if (first + k * step < source.count) body(first + k * step, in_registers[k]);
    }
    CVOPS_NO_UNROLL for (unsigned i = first + kRegisterPoints * step; i < source.count; i += step)
        body(i, spilled[i]);
  };
  for_each_point([&](unsigned i, A& min_distance) {
    min_distance = source.initial_distance(job.first_row, i);
  });
  for (int iteration = 0, newest = 0;;) {
    if (first == 0) samples[iteration] = newest;
    if (++iteration == job.num_samples) return;
    const auto* row = source.row_of(job.first_row, newest);
    Candidate<A> best;
    const auto update = [&](unsigned i, A& min_distance, A distance) {
      A least = min_distance;
      if (distance < least) min_distance = least = distance;
      const Candidate<A> candidate{Source::sortable_bits(least), job.tie_break.rank_of(i)};
      if (candidate.beats(best)) best = candidate;
    };
    if (!is_cached) {
      for_each_point([&](unsigned i, A& min_distance) {
        update(i, min_distance, source.distance(row, job.first_row, i));
      });
    } else if (first < source.count) {
      update(first, in_registers[0], source.cached_distance());
    }
    if (lane_id() == best.best_lane()) {
      distances[iteration % 2][threadIdx.x / kWarpSize] = best.distance;
      ranks[iteration % 2][threadIdx.x / kWarpSize] = best.rank;
    }
    __syncthreads();
    best = {};
    if (lane_id() < blockDim.x / kWarpSize)
      best = {distances[iteration % 2][lane_id()], ranks[iteration % 2][lane_id()]};
    best = best.from_lane(best.best_lane());
    if constexpr (std::is_same_v<Source, CoordinateDistances<float>>) {
      if (blocks_per_cloud > 1)
        best.rank = best_across_blocks(best, blocks_per_cloud, iteration, mailboxes);
    }
    newest = job.tie_break.index_of(best.rank);
  }
}

// Several blocks for a cloud need a cooperative launch, since they wait for each other. If that is
// refused, a cloud gets fewer. The blocks are sized for clouds of `count` points, and
// `source.count` must be at least the largest size.
template <typename Source, typename Batch>
void run(const Context& context, Source source, Clouds clouds, Batch batch, int64_t count,
         int* samples, int blocks_per_cloud = 1) {
  using A = typename Source::Scalar;
  Tensor spilled = Tensor::dense(Dtype::uint8, {clouds.rows * int(sizeof(A))});
  Tensor mailboxes =
      Tensor::dense(Dtype::int64, {blocks_per_cloud > 1 ? clouds.count : 0, 2, blocks_per_cloud});
  context.allocate({&spilled, &mailboxes});
  fill_with_zeros(context, mailboxes);
  for (;; blocks_per_cloud /= 2) {
    const int threads =
        std::min<int64_t>(ceil_div(count, blocks_per_cloud * kWarpSize) * kWarpSize, 1024);
    const size_t cached_bytes = source.bytes_to_cache(threads, blocks_per_cloud);
    const Grid grid{clouds.count * blocks_per_cloud, threads, cached_bytes, 1,
                    blocks_per_cloud > 1};
    if (try_launch(context, fps_kernel<Source, Batch>, grid, source, cached_bytes > 0, batch,
                   spilled.data<A>(), samples, blocks_per_cloud, mailboxes.data<uint64_t>()))
      return;
  }
}

// Chooses how many blocks share a cloud. An exchange between blocks takes about as long as one
// block takes over kValuesPerSync coordinates, so a small cloud gets a single block.
inline int choose_blocks_per_cloud(const Context& context, int64_t clouds, int64_t count,
                                   int64_t num_dims) {
  constexpr int64_t kValuesPerSync = 1 << 15;
  if (count * num_dims < 2 * kValuesPerSync) return 1;
  const int64_t max_blocks = std::min(sm_count(context) / clouds, ceil_div(count, kWarpSize));
  return std::clamp<int64_t>(max_blocks, 1, kWarpSize);
}

// Samples `points`, whose last axis has the coordinates, with blocks sized for `count` points.
template <typename Batch>
void run_on_coordinates(const Context& context, const Tensor& points, Clouds clouds, Batch batch,
                        int64_t count, int* samples) {
  const int64_t num_dims = points.sizes[points.dims - 1];
  Tensor transposed = Tensor::dense(points.dtype, {1, num_dims, clouds.rows});
  context.allocate({&transposed});
  transpose(context, Tensor::dense(points.dtype, {1, clouds.rows, num_dims}, points.address),
            transposed);
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    // Only a float32 distance fits in a message between blocks.
    const int blocks =
        sizeof(A) == 4 ? choose_blocks_per_cloud(context, clouds.count, count, num_dims) : 1;
    run(context,
        CoordinateDistances<A>{points.data<A>(), transposed.data<A>(), num_dims, clouds.rows,
                               clouds.max_points},
        clouds, batch, count, samples, blocks);
  });
}

}  // namespace cvops::cuda::fps_generic
