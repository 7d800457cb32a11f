// The IoU or IoF of boxes on CUDA, for all pairs of two sets or for aligned pairs.
#include "cuda/boxes/float32.h"
#include "cuda/core/launch.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

using namespace boxes;

constexpr int kThreads = 128, kRows = 32;

template <typename Box>
struct Problem {
  using A = typename Box::A;
  const A *first, *second;
  int64_t rows, columns;
  int option;
  bool of_union;
  void* output;
  Dtype dtype;

  __device__ Box box(const A* boxes, int64_t i) const {
    return {boxes + i * Box::kColumns, option};
  }

  __device__ void write(int64_t i, const Box& a, const Box& b) const {
    const A offset = Box::offset_of(option);
    store(i, a.overlap(b, offset, of_union, offset));
  }

  __device__ void store(int64_t i, A value) const {
    if (dtype == Dtype::float32) {
      static_cast<float*>(output)[i] = value;
    } else if (dtype == Dtype::float64) {
      static_cast<double*>(output)[i] = value;
    } else if (dtype == Dtype::float16) {
      static_cast<Half*>(output)[i] = float(value);
    } else {
      static_cast<BFloat16*>(output)[i] = float(value);
    }
  }
};

// Each thread computes the overlap of one aligned pair.
template <typename Box>
__global__ __launch_bounds__(kThreads) void aligned_kernel(const Problem<Box> p) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < p.rows) p.write(i, p.box(p.first, i), p.box(p.second, i));
}

// A block computes a 32 x 128 tile of the result. Each thread keeps one box of the second set in
// registers, and the tile's boxes of the first set are in shared memory. So a box's sine and cosine
// are computed once per tile, and the stores coalesce.
template <typename Box>
__global__ __launch_bounds__(kThreads) void pairwise_kernel(const Problem<Box> p,
                                                            unsigned tiles_across) {
  __shared__ Box row_boxes[kRows];
  const int64_t top = int64_t(blockIdx.x / tiles_across) * kRows;
  const int64_t column = int64_t(blockIdx.x % tiles_across) * kThreads + threadIdx.x;
  const int rows = min(p.rows - top, int64_t(kRows));
  if (threadIdx.x < rows) row_boxes[threadIdx.x] = p.box(p.first, top + threadIdx.x);
  __syncthreads();
  if (column >= p.columns) return;
  const Box column_box = p.box(p.second, column);
  const int64_t corner = top * p.columns + column;
  // Few pairs touch. Their exact overlaps are deferred to a second loop, so that the lanes compute
  // them together even if they are in different rows.
  unsigned touching = 0;
  for (int row = 0; row < rows; ++row) {
    touching |= unsigned(row_boxes[row].bounds.intersection(column_box.bounds,
                                                            Box::offset_of(p.option)) > 0)
                << row;
    p.store(corner + row * p.columns, 0);
  }
  for (; touching; touching &= touching - 1) {
    const int row = __ffs(touching) - 1;
    p.write(corner + row * p.columns, row_boxes[row], column_box);
  }
}

// This takes the same tiles, for rotated boxes and quadrilaterals of float32, whose exact overlap
// costs about a thousand instructions. A warp lists its pairs that touch, and then deals them out
// to its lanes.
template <typename Box>
__global__ __launch_bounds__(kThreads) void listed_pairs_kernel(const Problem<Box> p,
                                                                unsigned tiles_across) {
  __shared__ Box row_boxes[kRows], column_boxes[kThreads];
  __shared__ uint16_t lists[kThreads / kWarpSize][kRows * kWarpSize];
  const int64_t top = int64_t(blockIdx.x / tiles_across) * kRows,
                left = int64_t(blockIdx.x % tiles_across) * kThreads;
  const int rows = min(p.rows - top, int64_t(kRows));
  const bool exists = left + threadIdx.x < p.columns;
  if (threadIdx.x < rows) row_boxes[threadIdx.x] = p.box(p.first, top + threadIdx.x);
  const auto bounds =
      (column_boxes[threadIdx.x] = p.box(p.second, exists ? left + threadIdx.x : left)).bounds;
  __syncthreads();
  const int64_t corner = top * p.columns + left;
  uint16_t* list = lists[threadIdx.x / kWarpSize];
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    const bool touches = exists & (row_boxes[row].bounds.intersection(bounds, 0) > 0);
    const unsigned lanes = ballot(touches);
    if (touches) list[count + __popc(lanes & lanemask_lt())] = row * kThreads + threadIdx.x;
    count += __popc(lanes);
    if (exists) p.store(corner + row * p.columns + threadIdx.x, 0);
  }
  __syncwarp();
  for (int i = lane_id(); i < count; i += kWarpSize) {
    const int row = list[i] / kThreads, column = list[i] % kThreads;
    p.write(corner + row * p.columns + column, row_boxes[row], column_boxes[column]);
  }
}

template <typename Box>
void launch_overlaps(const Context& context, const Problem<Box>& p, bool aligned) {
  const int64_t across = ceil_div(p.columns, kThreads);
  if (aligned) return launch(context, aligned_kernel<Box>, {across, kThreads}, p);
  const Grid grid{ceil_div(p.rows, kRows) * across, kThreads};
  if constexpr (Box::kColumns > 4 && std::is_same_v<typename Box::A, float>) {
    launch(context, listed_pairs_kernel<Box>, grid, p, unsigned(across));
  } else {
    launch(context, pairwise_kernel<Box>, grid, p, unsigned(across));
  }
}

// `first` is (N, K) and `second` is (M, K), where K is 4, 5 or 8. `output` is (N, M), or (N) to
// pair row i of one with row i of the other. All are contiguous.
CVOPS_KERNEL(box_overlaps, const Context& context, Arg<kFloat32Or64, 2> first, Arg<kSame, 2> second,
             Arg<kFloat, 1, 2> output, int64_t box_option, bool of_union) {
  const int option = box_option;
  with_box_type(first, [&](auto box) {
    using Box = float32::DeviceBox<decltype(box)>;
    using A = typename Box::A;
    const Problem<Box> problem{first.data<A>(), second.data<A>(), first.sizes[0], second.sizes[0],
                               option,          of_union,         output.address, output.dtype};
    launch_overlaps(context, problem, output.dims == 1);
  });
}

}  // namespace
}  // namespace cvops::cuda
