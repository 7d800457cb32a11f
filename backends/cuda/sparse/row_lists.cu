// Builds the two tables that the grouped kernels derive from a rulebook: its rows as lists, and an
// order of its rows in which neighbours are adjacent.
#include "cuda/sparse/row_lists.cuh"

#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128;

// For up to 32 taps. A block copies its rows to shared memory, where a thread compacts each.
__global__ __launch_bounds__(kThreads) void list_short_rows(const int* rulebook, int64_t rows,
                                                            int taps, unsigned in_rows,
                                                            RowLists lists) {
  __shared__ unsigned entries[kThreads * kWarpSize];
  const int64_t first = int64_t(blockIdx.x) * kThreads;
  const int block_rows = min(rows - first, int64_t(kThreads));
  for (int i = threadIdx.x; i < block_rows * taps; i += kThreads)
    __pipeline_memcpy_async(entries + i, rulebook + first * taps + i, sizeof(int));
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  const bool has_row = threadIdx.x < block_rows;
  unsigned *list = entries + threadIdx.x * taps, end = RowLists::kEnd;
  int count = 0;
  for (int tap = 0; tap < (has_row ? taps : 0); ++tap) {
    const unsigned entry = list[tap];
    if (int(entry) < sparse::kNoPair) end = RowLists::kBadEnd;
    if (entry < in_rows) list[count++] = lists.pair(entry, tap);
  }
  const auto at = [&](int i) { return i < count ? list[i] : end; };
  // A warp's rows all write as many quads, since memory must read a sector that is half written.
  const int most = warp_reduce_max(unsigned(count));
  uint4* target = lists.first_quad(first + threadIdx.x);
  CVOPS_NO_UNROLL for (int i = 0; i <= most && has_row; i += RowLists::kQuad) {
    *target = {at(i), at(i + 1), at(i + 2), at(i + 3)}, target += lists.quad_stride;
  }
}

// A warp compacts one row by ballots, with several loads of 32 entries in flight.
__global__ __launch_bounds__(kThreads) void list_long_rows(const int* rulebook, int64_t rows,
                                                           int taps, unsigned in_rows,
                                                           RowLists lists) {
  constexpr int kLoads = 4;
  const int64_t row =
      int64_t(blockIdx.x) * (kThreads / kWarpSize) + shuffle(threadIdx.x / kWarpSize, 0);
  if (row >= rows) return;
  rulebook += row * taps;
  unsigned* list = reinterpret_cast<unsigned*>(lists.first_quad(row));
  int count = 0, lowest = 0;
  CVOPS_NO_UNROLL for (int first = 0; first < taps; first += kLoads * kWarpSize) {
    int entries[kLoads];
    for (int i = 0; i < kLoads; ++i)
      entries[i] = __ldg(rulebook + min(first + i * kWarpSize + lane_id(), taps - 1));
    for (int i = 0; i < kLoads; ++i) {
      const int tap = first + i * kWarpSize + lane_id();
      const bool is_pair = (unsigned(entries[i]) < in_rows) & (tap < taps);
      const unsigned pairs = ballot(is_pair);
      if (is_pair) list[count + __popc(pairs & lanemask_lt())] = lists.pair(entries[i], tap);
      count += __popc(pairs), lowest = min(lowest, entries[i]);
    }
  }
  const unsigned end = ballot(lowest < sparse::kNoPair) ? RowLists::kBadEnd : RowLists::kEnd;
  if (lane_id() < RowLists::end_marks(count)) list[count + lane_id()] = end;
}

// Writes `lists` (M, K / 4 + 1, 4) for a contiguous `rulebook` (M, K) over `in_rows` input rows.
// Pairs must fit in 32 bits with half as many rows again, which the sums of duplicate sites take.
CVOPS_KERNEL(list_sparse_rows, const Context& context, Arg<kInt32, 2> rulebook,
             Arg<kInt32, 3> lists, int64_t in_rows) {
  const int64_t rows = rulebook.sizes[0];
  const int taps = rulebook.sizes[1];
  if ((in_rows + in_rows / 2 + 2) << bits_for(taps - 1) > UINT_MAX)
    reject("the rulebook has too many rows and taps for pairs of 32 bits");
  const bool are_short = RowLists::are_short(taps);
  launch(context, are_short ? list_short_rows : list_long_rows,
         {ceil_div(rows, are_short ? kThreads : kThreads / kWarpSize), kThreads},
         rulebook.data<const int>(), rows, taps, unsigned(in_rows), RowLists(lists, taps));
}

void write_lowest_inputs(const Context& context, RowLists lists, int64_t rows, unsigned in_rows,
                         unsigned* keys, int* row_indices) {
  for_each(context, rows, [=] __device__(int64_t row) {
    const uint4* quads = lists.first_quad(row);
    unsigned lowest = RowLists::kEnd;
    uint4 quad;
    do {
      quad = __ldg(quads), quads += lists.quad_stride;
      lowest = min(min(lowest, quad.x), min(min(quad.y, quad.z), quad.w));
    } while (RowLists::is_pair(quad.w));
    keys[row] = min(lists.in_row(lowest), in_rows), row_indices[row] = row;
  });
}

// Writes to `order` (M) the rows sorted by the lowest input that each reads. Rows with the same key
// are neighbours of one site, and so share many inputs, however the sites were shuffled. Computing
// them together turns most gathers into hits in the L1 cache.
CVOPS_KERNEL(order_sparse_rows_by_locality, const Context& context, Arg<kInt32, 3> lists,
             Arg<kInt32, 1> order, int64_t taps, int64_t in_rows) {
  const int64_t rows = lists.sizes[0];
  if (rows == 0) return;
  RadixSorter sorter(context, rows);
  write_lowest_inputs(context, RowLists(lists, taps), rows, in_rows, sorter.keys, sorter.values);
  sorter.sort(context, std::max(bits_for(in_rows), 1));
  check(cudaMemcpyAsync(order.address, sorter.values, order.bytes(), cudaMemcpyDeviceToDevice,
                        stream_of(context)));
}

}  // namespace
}  // namespace cvops::cuda
