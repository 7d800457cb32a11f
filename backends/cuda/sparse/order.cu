// Sorts a rulebook's rows by the mask of the taps that they have, like spconv's mask sort. The rows
// of a GEMM tile then lack mostly the same taps, and the tile can skip those. The order never
// changes a result.
#include <algorithm>

#include "common/sparse/tap_order.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

using sparse::TapBitOrder;
static_assert(sparse::kMaskBits == kWarpSize);

// Writes each row's sort key and index. A warp takes 32 rows. It reads one row at a time with a
// lane for each tap, so the loads coalesce, and a ballot gives that row's mask.
__global__ void make_tap_mask_keys(const int* rulebook, int64_t rows, int taps,
                                   const __grid_constant__ TapBitOrder order, unsigned* keys,
                                   int* row_indices) {
  const int lane = lane_id();
  const int64_t row = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row - lane >= rows) return;
  const int last = min(rows - (row - lane), int64_t(kWarpSize)) - 1;
  rulebook += (row - lane) * taps;
  unsigned mask = 0;
  for (int first = 0, lane_tap = order.tap_of_bit[lane]; first < taps; first += kWarpSize) {
#pragma unroll 16
    for (int i = 0; i < kWarpSize; ++i) {
      const int in_row = __ldg(rulebook + min(i, last) * taps + min(first + lane_tap, taps - 1));
      const unsigned lanes = ballot((first + lane_tap < taps) & (in_row >= 0));
      mask |= i == lane ? lanes : 0;
    }
  }
  if (row < rows) keys[row] = sparse::key_of_mask(mask), row_indices[row] = row;
}

// Writes the sorted rows' indices to `order` (M), for a contiguous `rulebook` (M, K).
CVOPS_KERNEL(order_sparse_rows, const Context& context, Arg<kInt32, 2> rulebook,
             Arg<kInt32, 1> order) {
  constexpr int kThreads = 128;
  const int64_t rows = rulebook.sizes[0];
  const int taps = rulebook.sizes[1], bits = std::min(taps, kWarpSize);
  if (rows == 0) return;
  RadixSorter pairs(context, rows);
  launch(context, make_tap_mask_keys, {ceil_div(rows, kThreads), kThreads},
         rulebook.data<const int>(), rows, taps, TapBitOrder(bits), pairs.keys, pairs.values);
  pairs.sort(context, bits, order.data<int>());
}

}  // namespace
}  // namespace cvops::cuda
