// The voxel and cylinder queries on CUDA. A warp takes a query, and scans its candidates in order,
// with several loads in flight for each lane. It stops when the query's slots are full. If there
// are few cylinders, several warps share one.
#include <cmath>
#include <limits>

#include "common/core/indices.h"
#include "cuda/core/each.cuh"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda {
namespace {

// Writes to `slots` the first k results of hit_at(0), ..., hit_at(count - 1) that are not negative,
// and then -1. The whole warp must call it.
template <typename HitAt>
__device__ __forceinline__ void keep_first_hits(unsigned count, int k, int* slots, HitAt hit_at) {
  constexpr int kPerLane = 4;
  int found = 0;
  for (unsigned first = 0; first < count && found < k; first += kPerLane * kWarpSize) {
    int hits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned candidate = first + i * kWarpSize + lane_id();
      const int hit = hit_at(min(candidate, count - 1));
      hits[i] = candidate < count ? hit : -1;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned lanes = ballot(hits[i] >= 0);
      const int slot = found + __popc(lanes & lanemask_lt());
      if (hits[i] >= 0 && slot < k) slots[slot] = hits[i];
      found += __popc(lanes);
    }
  }
  for (int slot = found + lane_id(); slot < k; slot += kWarpSize) slots[slot] = -1;
}

// The grid's sizes, how far a query reaches, and the most voxels that it visits, as (z, y, x).
struct Windows {
  int64_t sizes[3];
  int reaches[3], lengths[3];
  FastDivisor by_line, by_plane;
};

template <typename A>
void query_voxels(const Context& context, const Tensor& points, const Tensor& table,
                  const Tensor& queries, Indices cells, const Tensor& hits, A limit,
                  Windows windows) {
  const int64_t scenes = table.sizes[0], count = points.sizes[0];
  const int k = hits.sizes[1];
  const A *rows = points.data<A>(), *centres = queries.data<A>();
  const int* entries = table.data<int>();
  int* slots = hits.data<int>();
  for_each(context, hits.sizes[0] * kWarpSize, [=] __device__(int64_t thread) {
    const int64_t query = thread / kWarpSize, scene = cells[4 * query];
    // The window is clipped to the grid. It starts at `corner`, and has `extents` voxels.
    bool is_empty = scene < 0 || scene >= scenes || count == 0;
    int64_t corner = is_empty ? 0 : scene;
    int extents[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = windows.sizes[axis], reach = windows.reaches[axis];
      const int64_t middle = min(max(cells[4 * query + 1 + axis], -reach - 1), size + reach);
      const int64_t first = max(middle - reach, int64_t(0));
      extents[axis] = min(middle + reach + 1, size) - first;
      corner = corner * size + first, is_empty |= extents[axis] <= 0;
    }
    const auto centre = Point<A>::read(centres, query, 3);
    const unsigned line = windows.lengths[2], plane = windows.lengths[1] * line;
    keep_first_hits(is_empty ? 0 : extents[0] * plane, k, slots + query * k, [&](unsigned voxel) {
      const unsigned z = voxel / windows.by_plane, y = (voxel - z * plane) / windows.by_line,
                     x = voxel - z * plane - y * line;
      const int row =
          int(y) < extents[1] && int(x) < extents[2]
              ? __ldg(entries + corner + (z * windows.sizes[1] + y) * windows.sizes[2] + x)
              : -1;
      // An empty voxel reads row 0, so that no branch keeps the loads from overlapping.
      const bool is_occupied = row >= 0 && row < count;
      const auto point = Point<A>::read(rows, is_occupied ? row : 0, 3);
      return is_occupied & (squared_distance(point, centre) <= limit) ? row : -1;
    });
  });
}

// For each of `queries` (M, 3), writes to `hits` (M, k) the first k of `points` (N, 3) within
// `radius`, among those that `table` (B, Z, Y, X) lists within `max_range` of its cell in `cells`
// (M, 4). Empty slots get -1. All are contiguous.
CVOPS_KERNEL(voxel_query, const Context& context, Arg<kFloat32Or64, 2> points, Arg<kInt32, 4> table,
             Arg<kSame, 2> queries, Arg<kIndex, 2> cells, Arg<kInt32, 2> hits, double radius,
             IntList<3> max_range) {
  Windows windows;
  for (int axis = 0; axis < 3; ++axis) {
    windows.sizes[axis] = table.sizes[axis + 1], windows.reaches[axis] = max_range[axis];
    windows.lengths[axis] = std::min<int64_t>(2 * max_range[axis] + 1, table.sizes[axis + 1]);
  }
  windows.by_line = FastDivisor(windows.lengths[2]);
  windows.by_plane = FastDivisor(windows.lengths[1] * windows.lengths[2]);
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const A limit = std::min(A(radius) * A(radius), std::numeric_limits<A>::max());
    query_voxels<A>(context, points, table, queries, Indices(cells), hits, limit, windows);
  });
}

// Returns into how many parts to cut a cloud, so that few queries still fill the GPU. A warp then
// joins the parts' k hits each, which must not take longer than scanning one part.
int parts_of_cloud(const Context& context, int64_t queries, int64_t count, int k) {
  constexpr int kWarpsPerSm = 8, kMinPointsPerPart = 2048;
  const int64_t most = std::min<int64_t>(count / kMinPointsPerPart, std::sqrt(count / k));
  return std::max<int64_t>(std::min(kWarpsPerSm * sm_count(context) / queries, most), 1);
}

template <typename A>
struct Cylinders {
  const A *coordinates, *centres, *rotations;
  int64_t count, per_cloud;  // of points, and of cylinders
  A limit, low, high;

  // The warp writes to `slots` the first k hits among `length` points of the query's cloud.
  __device__ __forceinline__ void scan(int64_t query, unsigned first, unsigned length, int k,
                                       int* slots) const {
    const A* cloud = coordinates + query / per_cloud * 3 * count + first;
    const auto centre = Point<A>::read(centres, query, 3);
    A rotation[9];
    for (int i = 0; i < 9; ++i) rotation[i] = rotations[9 * query + i];
    keep_first_hits(length, k, slots, [&](unsigned index) {
      A offset[3], local[3];
      for (int c = 0; c < 3; ++c) offset[c] = __ldg(cloud + c * count + index) - centre.coords[c];
      for (int c = 0; c < 3; ++c)
        local[c] = rounded_product(offset[0], rotation[c]) +
                   rounded_product(offset[1], rotation[3 + c]) +
                   rounded_product(offset[2], rotation[6 + c]);
      const bool is_hit =
          (squared(local[1]) + squared(local[2]) < limit) & (local[0] > low) & (local[0] < high);
      return is_hit ? int(first + index) : -1;
    });
  }
};

template <typename A>
void query_cylinders(const Context& context, Cylinders<A> cylinders, const Tensor& hits) {
  const int64_t queries = hits.sizes[0] * hits.sizes[1];
  const int k = hits.sizes[2], parts = parts_of_cloud(context, queries, cylinders.count, k);
  int* slots = hits.data<int>();
  // The usual case has its own kernel, because a scan is faster if all warps' bounds are the same.
  if (parts == 1) {
    return for_each(context, queries * kWarpSize, [=] __device__(int64_t thread) {
      const int64_t query = thread / kWarpSize;
      cylinders.scan(query, 0, cylinders.count, k, slots + query * k);
    });
  }
  Tensor scratch = Tensor::dense(Dtype::int32, {queries, parts, k});
  context.allocate({&scratch});
  int* hits_by_part = scratch.data<int>();
  for_each(context, queries, parts * kWarpSize, [=] __device__(int64_t query, int64_t thread) {
    const int part = thread / kWarpSize;
    const unsigned first = cylinders.count * part / parts,
                   last = cylinders.count * (part + 1) / parts;
    cylinders.scan(query, first, last - first, k, hits_by_part + (query * parts + part) * k);
  });
  for_each(context, queries * kWarpSize, [=] __device__(int64_t thread) {
    const int64_t query = thread / kWarpSize;
    keep_first_hits(parts * k, k, slots + query * k,
                    [&](unsigned slot) { return hits_by_part[query * parts * k + slot]; });
  });
}

// For each cylinder of `centres` (B, M, 3) and `rotations` (B, M, 3, 3), writes to `hits` (B, M, k)
// the first k points inside it. `columns` (B, 3, N) has the points' coordinates. Empty slots get
// -1. All are contiguous.
CVOPS_KERNEL(cylinder_query, const Context& context, Arg<kFloat32Or64, 3> columns,
             Arg<kSame, 3> centres, Arg<kSame, 4> rotations, Arg<kInt32, 3> hits, double radius,
             double min_height, double max_height) {
  if (hits.numel() == 0) return;
  dispatch_working_type(columns.dtype, [&](auto number) {
    using A = decltype(number);
    const Cylinders<A> cylinders{columns.data<A>(), centres.data<A>(), rotations.data<A>(),
                                 columns.sizes[2],  hits.sizes[1],     A(radius) * A(radius),
                                 A(min_height),     A(max_height)};
    query_cylinders(context, cylinders, hits);
  });
}

// Converts contiguous indices of any shape. They are clamped to [-1, 2^31 - 1], so that one beyond
// int32 does not wrap around to a real row.
CVOPS_KERNEL(clamp_to_int32, const Context& context, Arg<kInt64> indices, Arg<kInt32> narrow) {
  for_each<4>(context, 1, indices.numel(),
              [source = indices.data<const int64_t>(), target = narrow.data<int>()] __device__(
                  int64_t, int64_t i) {
    target[i] = min(max(__ldg(source + i), int64_t(-1)), int64_t(INT32_MAX));
  });
}

}  // namespace
}  // namespace cvops::cuda
