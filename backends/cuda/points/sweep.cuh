// Searching small or wide clouds. A warp compares a few queries with every point, a tile at a time.
#pragma once

#include "cuda/core/each.cuh"
#include "cuda/points/selection.cuh"

namespace cvops::cuda::sweep {

constexpr int kQueries = 8, kPointsALane = 4, kTile = kPointsALane * kWarpSize, kWarps = 4;

template <typename A>
struct Query {
  Selection<A> selection;
  unsigned first, last;
};

template <typename A, int Count>
struct alignas(16) Several {
  A of[Count];
};
template <typename A>
using Squares = Several<A, kPointsALane>;

// The greatest square that can still matter. In a ball, later points never replace earlier ones.
template <typename A>
__device__ __forceinline__ A reach_of(const Search<A>& search, const Selection<A>& selection) {
  if (selection.is_done || (search.is_ball && selection.worst.exists())) return -1;
  return search.is_ball ? search.outer : number_of(selection.worst.square);
}

// Few tiles get here, so it stays out of the sweep's code, and its state out of registers.
template <typename A>
__device__ __noinline__ A consider(const Search<A>& search, Query<A>& stored, Squares<A> squares,
                                   unsigned number) {
  Query<A> query = stored;
  CVOPS_ROLLED for (int i = 0; i < kPointsALane; ++i, ++number) {
    const A square = number >= query.first && number < query.last ? squares.of[0] : NAN;
    query.selection.offer(search, search.key_of(square, number));
    for (int j = 1; j < kPointsALane; ++j) squares.of[j - 1] = squares.of[j];
  }
  stored.selection.held = query.selection.held, stored.selection.worst = query.selection.worst;
  return reach_of(search, query.selection);
}

// `points` is (tile, column, lane), and `centres` (warp, column). Queries of equal clouds never
// share a warp with another cloud's.
template <typename A>
__global__ __launch_bounds__(kWarps* kWarpSize) void compare(
    const __grid_constant__ Search<A> search, const Several<A, kPointsALane>* __restrict__ points,
    const Several<A, kQueries>* __restrict__ centres, int64_t warps_a_batch) {
  const int64_t queries_a_batch = search.query_clouds.longest;
  const int64_t warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  const int64_t batch = warp / warps_a_batch, skipped = warp % warps_a_batch * kQueries;
  const int64_t first_query = batch * queries_a_batch + skipped;
  if (first_query >= search.query_clouds.rows) return;
  const int count = min(queries_a_batch - skipped, int64_t(kQueries));
  centres += warp * search.columns;

  Query<A> queries[kQueries];
  unsigned first = ~0u, last = 0;
  CVOPS_ROLLED for (int q = 0; q < kQueries; ++q) {
    queries[q].selection.is_done = q >= count;
    if (q >= count) continue;
    const bool is_stacked = search.clouds.ends;
    const Range range =
        search.clouds.range(is_stacked ? search.query_clouds.holding(first_query + q) : batch);
    queries[q].first = range.first, queries[q].last = range.last;
    if (range.first < range.last) first = min(first, queries[q].first), last = queries[q].last;
  }
  for (bool is_done = false; !is_done;) {
    A reach[kQueries], farthest = INFINITY;
    for (int q = 0; q < kQueries; ++q) reach[q] = reach_of(search, queries[q].selection);
    for (unsigned tile = first / kTile; first < last && tile * kTile < last && farthest >= 0;
         ++tile) {
      const unsigned number = tile * kTile + lane_id() * kPointsALane;
      const auto* source = points + tile * search.columns * kWarpSize + lane_id();
      Squares<A> sums[kQueries] = {};
#pragma unroll 4
      for (int64_t c = 0; c < search.columns; ++c) {
        const auto values = source[c * kWarpSize];
        const auto centre = centres[c];
        for (int q = 0; q < kQueries; ++q) {
          for (int i = 0; i < kPointsALane; ++i)
            sums[q].of[i] += squared(values.of[i] - centre.of[q]);
        }
      }
      farthest = -1;
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        A nearest = sums[q].of[0];
        for (int i = 1; i < kPointsALane; ++i) nearest = fmin(nearest, sums[q].of[i]);
        if (ballot(nearest <= reach[q])) reach[q] = consider(search, queries[q], sums[q], number);
        farthest = fmax(farthest, reach[q]);
      }
    }
    is_done = true;
    CVOPS_ROLLED for (int q = 0; q < count; ++q) {
      Selection<A>& selection = queries[q].selection;
      if (!selection.is_done) selection.end_round(search, first_query + q, queries[q].first);
      is_done &= selection.is_done;
    }
  }
}

// Turns batches of rows into groups of Width, column by column. A batch's last row fills its group.
template <int Width, typename A>
const void* in_groups(const Context& context, const A* rows, int64_t batches, int64_t length,
                      int64_t columns) {
  const int64_t groups = ceil_div(length, Width);
  Tensor scratch = Tensor::dense(Dtype::uint8, {batches * groups, columns, Width * sizeof(A)});
  context.allocate({&scratch});
  for_each(context, batches * groups, columns * Width,
           [=, target = scratch.data<A>()] __device__(int64_t group, int64_t i) {
    const int64_t row =
        group / groups * length + min(group % groups * Width + i % Width, length - 1);
    target[group * columns * Width + i] = rows[row * columns + i / Width];
  });
  return scratch.address;
}

template <typename A>
void search_in(const Context& context, const A* rows, const Search<A>& search) {
  const int64_t queries = search.query_clouds.longest, warps = ceil_div(queries, kQueries);
  const int64_t batches = search.query_clouds.rows / queries, columns = search.columns;
  const void* points = in_groups<kTile>(context, rows, 1, search.clouds.rows, columns);
  const void* centres = in_groups<kQueries>(context, search.queries, batches, queries, columns);
  launch(context, compare<A>, {ceil_div(batches * warps, kWarps), kWarps * kWarpSize}, search,
         static_cast<const Several<A, kPointsALane>*>(points),
         static_cast<const Several<A, kQueries>*>(centres), warps);
}

}  // namespace cvops::cuda::sweep
