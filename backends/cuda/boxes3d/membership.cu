// Tests points against 3-D boxes on CUDA, by brute force. Where the result says which boxes contain
// each point, the threads are independent. Where it is a list of each box's points, a block takes a
// box and compacts its points in order, so the result is deterministic.
#include "common/boxes3d/box_frame.h"
#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

// A first launch computes the boxes' frames, so that no test needs a sine or cosine.
template <typename A>
void test_points(const Context& context, const Tensor& points, const Tensor& boxes,
                 const Tensor& result) {
  const int64_t clouds = points.sizes[0], length = points.sizes[1], count = boxes.sizes[1];
  Tensor scratch = Tensor::dense(boxes.dtype, {clouds * count, sizeof(BoxFrame<A>) / sizeof(A)});
  context.allocate({&scratch});
  auto* frames = scratch.data<BoxFrame<A>>();
  const A *rows = points.data<A>(), *box_rows = boxes.data<A>();
  int* output = result.data<int>();
  for_each(context, clouds * count,
           [=] __device__(int64_t box) { frames[box] = make_frame(box_rows + 7 * box); });
  if (result.dims == 3) {
    // A thread tests one box against eight points. Adjacent threads take adjacent boxes, so the
    // stores coalesce.
    constexpr int kPointsPerThread = 8;
    const int64_t tiles = ceil_div(length, kPointsPerThread);
    return for_each(context, clouds * tiles, count, [=] __device__(int64_t tile, int64_t box) {
      const int64_t cloud = tile / tiles, first = tile % tiles * kPointsPerThread;
      const BoxFrame<A> frame = frames[cloud * count + box];
      for (int64_t i = first; i < min(first + kPointsPerThread, length); ++i) {
        const A* p = rows + 3 * (cloud * length + i);
        output[(cloud * length + i) * count + box] =
            frame.contains(__ldg(p), __ldg(p + 1), __ldg(p + 2));
      }
    });
  }
  // A thread tests one point against all boxes, from the last down, so the first match remains.
  for_each(context, clouds, length, [=] __device__(int64_t cloud, int64_t i) {
    const A *p = rows + 3 * (cloud * length + i), x = p[0], y = p[1], z = p[2];
    int first_box = -1;
#pragma unroll 4
    for (int64_t box = count - 1; box >= 0; --box) {
      const BoxFrame<A> frame = frames[cloud * count + box];
      if (frame.contains(x, y, z)) first_box = box;
    }
    output[cloud * length + i] = first_box;
  });
}

// Tests `points` (B, N, 3) against `boxes` (B, K, 7). A `result` of (B, N, K) gets 1 or 0 for every
// pair, and one of (B, N) gets the first box that contains each point, or -1. All are contiguous.
CVOPS_KERNEL(points_in_boxes, const Context& context, Arg<kFloat32Or64, 3> points,
             Arg<kSame, 3> boxes, Arg<kInt32, 2, 3> result) {
  dispatch_working_type(points.dtype, [&](auto number) {
    test_points<decltype(number)>(context, points, boxes, result);
  });
}

constexpr int kThreads = 1024, kPointsPerThread = 8, kChunk = kThreads * kPointsPerThread;

// Given one number from each warp, returns the sum over the earlier warps and the sum over all.
__device__ __forceinline__ int2 scan_over_warps(int warp_total) {
  __shared__ int counts[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  __syncthreads();
  if (lane == 0) counts[warp] = warp_total;
  __syncthreads();
  return {warp_reduce_sum(lane < warp ? counts[lane] : 0), warp_reduce_sum(counts[lane])};
}

// A block-wide stream compaction. Of the kChunk points from `first` on, it lists in order those for
// which is_wanted(point) holds, as offsets from `first`, and returns their number.
template <typename Test>
__device__ __forceinline__ int compact_chunk(int64_t first, int64_t count, uint16_t (&list)[kChunk],
                                             Test is_wanted) {
  const int thread_offset = threadIdx.x / kWarpSize * kWarpSize * kPointsPerThread + lane_id();
  first += thread_offset;
  unsigned wanted = 0;
#pragma unroll
  for (int i = 0; i < kPointsPerThread; ++i)
    wanted |= (is_wanted(min(first + i * kWarpSize, count - 1)) & (first + i * kWarpSize < count))
              << i;
  auto [position, total] = scan_over_warps(warp_reduce_sum(int(__popc(wanted))));
  for (int i = 0; i < kPointsPerThread; ++i) {
    const unsigned lanes = ballot(wanted >> i & 1);
    if (wanted >> i & 1)
      list[position + __popc(lanes & lanemask_lt())] = thread_offset + i * kWarpSize;
    position += __popc(lanes);
  }
  __syncthreads();
  return total;
}

template <typename A>
struct StridedPoints {
  const A* points;
  int64_t count, point_stride, axis_stride;

  // `xyz` is (..., 3, N), with any strides.
  explicit StridedPoints(const Tensor& xyz)
      : points(xyz.data<A>()),
        count(xyz.sizes[xyz.dims - 1]),
        point_stride(xyz.strides[xyz.dims - 1]),
        axis_stride(xyz.strides[xyz.dims - 2]) {}

  __device__ __forceinline__ A at(int64_t point, int axis) const {
    return __ldg(points + point * point_stride + axis * axis_stride);
  }
  __device__ __forceinline__ bool is_in(const BoxFrame<A>& frame, int64_t point) const {
    return frame.contains(at(point, 0), at(point, 1), at(point, 2));
  }
};

// One thread computes the box's frame, and shares it with the block.
template <typename A>
__device__ __forceinline__ BoxFrame<A> frame_of_block(const A* box) {
  __shared__ BoxFrame<A> frame;
  if (threadIdx.x == 0) frame = make_frame(box);
  __syncthreads();
  return frame;
}

// A block takes one box, and compacts its cloud a chunk at a time until the slots are full.
template <typename A>
__global__ __launch_bounds__(kThreads) void list_points(StridedPoints<A> cloud,
                                                        int64_t cloud_stride, const A* boxes,
                                                        unsigned boxes_per_cloud, int64_t* result,
                                                        int slots) {
  __shared__ uint16_t list[kChunk];
  const BoxFrame<A> frame = frame_of_block(boxes + 7 * int64_t(blockIdx.x));
  cloud.points += blockIdx.x / boxes_per_cloud * cloud_stride;
  result += int64_t(blockIdx.x) * slots;
  const int64_t first_row = blockIdx.x / boxes_per_cloud * cloud.count;
  int found = 0;
  for (int64_t first = 0; first < cloud.count && found < slots; first += kChunk) {
    const int count =
        compact_chunk(first, cloud.count, list, [&](int64_t i) { return cloud.is_in(frame, i); });
    for (int i = threadIdx.x; i < min(count, slots - found); i += kThreads)
      result[found + i] = first_row + first + list[i];
    found += count;
  }
  __syncthreads();
  for (int i = found + threadIdx.x; i < slots; i += kThreads)
    result[i] = found ? result[i % found] : -1;
}

// Writes to `result` (B, K, slots) the first points of `xyz` (B, 3, N) in each of `boxes`
// (B, K, 7), as rows among all clouds' points. They repeat cyclically to fill the slots, and an
// empty box gets -1. `xyz` may have any strides, and the others are contiguous.
CVOPS_KERNEL(points_of_boxes, const Context& context, Arg<kFloat32Or64, 3> xyz, Arg<kSame, 3> boxes,
             Arg<kInt64, 3> result) {
  dispatch_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    launch(context, list_points<A>, {boxes.sizes[0] * boxes.sizes[1], kThreads},
           StridedPoints<A>(xyz), xyz.strides[0], boxes.data<const A>(), unsigned(boxes.sizes[1]),
           result.data<int64_t>(), int(result.sizes[2]));
  });
}

// The arguments of count_pairs and list_pairs, in which block k takes box k. A box is divided into
// a grid of `size` cells, each of which keeps its first `max_points` points. A pair is a kept point
// and its cell. points_of_box_cells, below, describes the arrays.
template <typename A>
struct BoxCellParams {
  StridedPoints<A> cloud;
  const A* boxes;
  int64_t size[3];
  int max_points;
  int* counts;
  int64_t *ends, *points, *cells;

  __device__ int64_t volume() const { return size[0] * size[1] * size[2]; }
  __device__ const A* box() const { return boxes + 7 * int64_t(blockIdx.x); }

  // Returns the cell of point `i`, numbered among the cells of all boxes.
  __device__ int64_t cell_of(const BoxFrame<A>& frame, int64_t i) const {
    return blockIdx.x * volume() +
           cell_in_box(frame, box(), cloud.at(i, 0), cloud.at(i, 1), cloud.at(i, 2), size);
  }
};

// The first pass. It counts each cell's points by atomics into `counts`, which must start as zeros,
// and writes the number of pairs that the box keeps to `ends`. A cell that overflows ends with a
// count above `max_points`, which is how the second pass recognises it.
template <typename A>
__global__ __launch_bounds__(kThreads) void count_pairs(
    const __grid_constant__ BoxCellParams<A> p) {
  __shared__ uint16_t list[kChunk];
  __shared__ int kept;
  if (threadIdx.x == 0) kept = 0;
  const BoxFrame<A> frame = frame_of_block(p.box());
  int thread_kept = 0;
  for (int64_t first = 0; first < p.cloud.count; first += kChunk) {
    const int count = compact_chunk(first, p.cloud.count, list,
                                    [&](int64_t i) { return p.cloud.is_in(frame, i); });
    for (int i = threadIdx.x; i < count; i += kThreads) {
      int* cell_count = p.counts + p.cell_of(frame, first + list[i]);
      if (__ldcg(cell_count) <= p.max_points)
        thread_kept += atomicAdd(cell_count, 1) < p.max_points;
    }
  }
  if (thread_kept) atomicAdd(&kept, thread_kept);
  __syncthreads();
  if (threadIdx.x == 0) p.ends[blockIdx.x] = kept;
}

// Each thread passes its point's cell, or -1, and learns whether the point is among the cell's
// first `max_points`. Lanes with the same cell share one atomic. The order of the threads matters
// only in the one call in which a cell overflows, and only then does a thread compute its exact
// rank.
__device__ __forceinline__ bool claim_slot(int* counts, int64_t cell, int max_points) {
  __shared__ int64_t cells[kThreads];
  int rank = cell < 0 ? max_points : __ldcg(counts + cell);
  cells[threadIdx.x] = cell;
  __syncthreads();
  const unsigned peers = __match_any_sync(kFullMask, cell);
  if (rank < max_points && !(peers & lanemask_lt())) atomicAdd(counts + cell, __popc(peers));
  __syncthreads();
  if (rank >= max_points || __ldcg(counts + cell) <= max_points) return rank < max_points;
#pragma unroll 8
  for (int earlier = 0; earlier < threadIdx.x; ++earlier) rank += cells[earlier] == cell;
  return rank < max_points;
}

// The second pass, which writes the box's pairs in the order of the points. If one of its cells
// overflowed, the box is counted again in that order, so that each cell keeps its first points.
template <typename A>
__global__ __launch_bounds__(kThreads) void list_pairs(const __grid_constant__ BoxCellParams<A> p) {
  __shared__ uint16_t list[kChunk];
  const BoxFrame<A> frame = frame_of_block(p.box());
  const auto for_each_count = [&](auto body) {
    for (int64_t cell = threadIdx.x; cell < p.volume(); cell += kThreads)
      body(p.counts + blockIdx.x * p.volume() + cell);
  };
  bool has_overflow = false;
  for_each_count([&](int* count) { has_overflow |= *count > p.max_points; });
  has_overflow = __syncthreads_or(has_overflow);
  if (has_overflow) for_each_count([](int* count) { *count = 0; });
  int64_t pair = blockIdx.x ? p.ends[blockIdx.x - 1] : 0;
  for (int64_t first = 0; first < p.cloud.count; first += kChunk) {
    const int count = compact_chunk(first, p.cloud.count, list,
                                    [&](int64_t i) { return p.cloud.is_in(frame, i); });
    for (int done = 0; done < count; done += kThreads) {
      const int i = done + threadIdx.x;
      const int64_t cell = i < count ? p.cell_of(frame, first + list[i]) : -1;
      const bool is_kept = has_overflow ? claim_slot(p.counts, cell, p.max_points) : i < count;
      const unsigned kept_lanes = ballot(is_kept);
      const auto [earlier, all] = scan_over_warps(__popc(kept_lanes));
      const int64_t position = pair + earlier + __popc(kept_lanes & lanemask_lt());
      if (is_kept) p.points[position] = first + list[i], p.cells[position] = cell;
      pair += all;
    }
  }
  if (has_overflow) for_each_count([&](int* count) { *count = min(__ldcg(count), p.max_points); });
}

// One warp replaces the boxes' numbers of pairs by their inclusive scan. It returns their sum.
int64_t scan_boxes(const Context& context, int64_t* ends, int64_t count) {
  for_each(context, kWarpSize, [=] __device__(int lane) {
    int64_t before = 0;
    for (int64_t i = lane; i - lane < count; i += kWarpSize) {
      int64_t end = i < count ? ends[i] : 0;
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int64_t earlier = __shfl_up_sync(kFullMask, end, step);
        if (lane >= step) end += earlier;
      }
      if (i < count) ends[i] = before + end;
      before += shuffle(end, kWarpSize - 1);
    }
  });
  int64_t total;
  copy_to_host(context, &total, ends + count - 1, sizeof(total));
  return total;
}

// Lists the (point, cell) pairs of RoI-aware pooling, for `xyz` (3, N) and `boxes` (K, 7). Each
// cell keeps its first `max_points` points, and `counts` (K, x, y, z) gets their number. `xyz` may
// have any strides, and the others are contiguous.
//
// The plan calls this twice. Without `points` and `cells`, it writes to `ends` (K) where each box's
// pairs end, and synchronises to return the number of all `pairs`. With them, `counts` and `ends`
// must be as the first call left them, and it writes the pairs.
CVOPS_KERNEL(points_of_box_cells, const Context& context, Arg<kFloat32Or64, 2> xyz,
             Arg<kSame, 2> boxes, Arg<kInt32, 4> counts, Arg<kInt64, 1> ends,
             OptionalArg<kInt64, 1> points, OptionalArg<kInt64, 1> cells, int64_t max_points,
             int64_t& pairs) {
  if (!points) fill_with_zeros(context, counts);
  dispatch_working_type(xyz.dtype, [&](auto number) {
    using A = decltype(number);
    launch(context, points ? list_pairs<A> : count_pairs<A>, {boxes.sizes[0], kThreads},
           BoxCellParams<A>{StridedPoints<A>(xyz),
                            boxes.data<A>(),
                            {counts.sizes[1], counts.sizes[2], counts.sizes[3]},
                            int(max_points),
                            counts.data<int>(),
                            ends.data<int64_t>(),
                            points.data<int64_t>(),
                            cells.data<int64_t>()});
  });
  if (!points && ends.numel()) pairs = scan_boxes(context, ends.data<int64_t>(), ends.numel());
}

}  // namespace
}  // namespace cvops::cuda
