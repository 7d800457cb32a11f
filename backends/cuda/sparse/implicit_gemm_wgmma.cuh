// Sparse convolution as an implicit GEMM on Hopper's wgmma, for wide 16-bit layers.
//
// A thread block computes a square tile of 64 or 128 output rows and channels, and each of its
// warpgroups 64 of the rows. The block gathers input rows and weights into shared memory with
// cp.async, in a pipeline of three stages. One stage is 64 input channels (a K tile) of one kernel
// offset (tap). A row has a tap if the rulebook names an input row for it. The block skips the taps
// that none of its rows has, and a warpgroup those that none of its own has. That pays because
// order.cu puts rows with the same taps together.
#pragma once

#include "cuda/core/warpgroup.cuh"
#include "cuda/sparse/convolution.cuh"

namespace cvops::cuda::implicit_gemm_wgmma {

using namespace warpgroup;
// A set of taps is a 32-bit mask, which limits their number.
constexpr int kMaxTaps = kWarpSize, kStages = 3;

// `weights` comes from pack_weights. Shared memory holds a mask of used taps for each warp, then
// the tile's rows of the rulebook, then the stages. A stage has a panel of input rows for each
// warpgroup, followed by the weights' panels. `Groups` counts the warpgroups. `p.packs` counts the
// packs in a whole row of features, and kPacks those in one K tile.
template <typename T, int Columns, int Groups = Columns / kPanelSize>
__global__ __launch_bounds__(Groups* kThreads, 4 / Groups) void implicit_gemm(
    const __grid_constant__ Convolution<T> p, const uint4* weights) {
#if CVOPS_HAS_WARPGROUPS
  constexpr int kStageBytes = 2 * Groups * kPanelBytes, kPacksPerStage = Columns * kPacks;
  extern __shared__ uint4 memory[];
  unsigned* tap_masks = reinterpret_cast<unsigned*>(memory);
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  int* warp_rulebook = reinterpret_cast<int*>(tap_masks + 4 * Groups) + warp * 16 * p.taps;
  const unsigned stages = aligned_start(tap_masks + 4 * Groups + Groups * kPanelSize * p.taps);
  const int n_tiles = ceil_div(p.columns, Columns), n_tile = blockIdx.x % n_tiles,
            k_tiles = ceil_div(p.packs, kPacks);
  const GatherSource& in = p.gather_source();
  const int out_row =
      p.row_at(int64_t(blockIdx.x / n_tiles) * Groups * kPanelSize + warp * 16 + lane % 16);

  // Each warp copies the rulebook's entries for its 16 rows to shared memory, with a lane for each
  // tap. It notes which taps are used, and which rows have a bad site.
  int entries[16];
  for (int i = 0; i < 16; ++i) {
    const int row = shuffle(out_row, i);
    entries[i] =
        row >= 0 && lane < p.taps ? __ldcs(in.rulebook + int64_t(row) * p.taps + lane) : -1;
  }
  bool is_used = false;
  unsigned bad_rows = 0;
  for (int i = 0; i < 16; ++i) {
    if (lane < p.taps) warp_rulebook[i * p.taps + lane] = entries[i];
    is_used |= unsigned(entries[i]) < in.in_rows, bad_rows |= unsigned(entries[i] < -1) << i;
  }
  bad_rows = p.is_mirrored ? 0 : __reduce_or_sync(kFullMask, bad_rows);
  tap_masks[warp] = ballot(is_used);
  __syncthreads();
  const unsigned warp_taps = tap_masks[lane % (4 * Groups)];
  const unsigned block_taps = __reduce_or_sync(kFullMask, warp_taps);
  const unsigned group_taps = __reduce_or_sync(kFullMask, lane / 4 == warp / 4 ? warp_taps : 0);

  // A position in the sequence of (tap, K tile). `taps` has a bit for each tap that is left, and
  // its lowest is the current one. The warps are not specialised: every thread has a `producer`
  // for its loads, which runs kStages - 1 stages ahead of the `consumer` for its products.
  struct Cursor {
    unsigned taps;
    int k_tile = 0, stage = 0;
    __device__ void advance(int k_tiles) {
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (++k_tile == k_tiles) k_tile = 0, taps &= taps - 1;
    }
  } producer{block_taps}, consumer{block_taps};
  const auto load_next_stage = [&] {
    if (producer.taps) {
      const int tap = __ffs(producer.taps) - 1, pack = producer.k_tile * kPacks + lane % kPacks;
      const unsigned stage = stages + producer.stage * kStageBytes;
      for (int i = 0; i < 4 && group_taps >> tap & 1; ++i) {
        const int row = 4 * i + lane / kPacks;
        const unsigned in_row = warp_rulebook[row * p.taps + tap];
        const bool exists = in_row < in.in_rows && pack < p.packs;
        cp_async(stage + swizzled_index(warp * 16 + row, lane % kPacks) * 16,
                 in.features + (exists ? uint64_t(in_row) * unsigned(p.packs) + pack : 0), exists);
      }
      const uint4* weight_packs =
          weights +
          ((int64_t(n_tile) * p.taps + tap) * k_tiles + producer.k_tile) * kPacksPerStage +
          threadIdx.x;
      for (int i = 0; i < kPacksPerStage; i += Groups * kThreads)
        cp_async(stage + Groups * kPanelBytes + (i + threadIdx.x) * 16, weight_packs + i, true);
      producer.advance(k_tiles);
    }
    cp_async_commit();
  };

  // The main loop issues the next stage's loads while the current wgmma runs.
  float sums[Columns / 2] = {};
  CVOPS_NO_UNROLL for (int i = 1; i < kStages; ++i) load_next_stage();
  CVOPS_NO_UNROLL for (; consumer.taps; consumer.advance(k_tiles)) {
    cp_async_wait<kStages - 2>();
    const unsigned stage = stages + consumer.stage * kStageBytes;
    if (group_taps & consumer.taps & -consumer.taps) {
      wgmma_async<T, false>(sums, stage + warp / 4 * kPanelBytes, stage + Groups * kPanelBytes);
      load_next_stage();
      wgmma_wait(sums);
    } else {
      load_next_stage();
    }
  }

// The epilogue adds the bias and stores eight adjacent channels from each lane.
#pragma unroll
  for (int tile = 0; tile < Columns / 8; tile += 4) {
    const int first = n_tile * Columns + tile * 8 + lane % 4 * 8;
    float biases[8] = {};
    for (int c = 0; c < 8 && p.bias; ++c) biases[c] = float(p.bias[min(first + c, p.columns - 1)]);
    for (int half = 0; half < 2; ++half) {
      const int position = lane / 4 + 8 * half, row = shuffle(out_row, position);
      float values[8];
      for (int c = 0; c < 8; ++c)
        values[c] = bad_rows >> position & 1
                        ? NAN
                        : sums[(tile + c / 2) * 4 + 2 * half + c % 2] + biases[c];
      if (row >= 0) store_columns(p.output + int64_t(row) * p.columns, first, p.columns, values);
    }
  }
#endif
}

// Packs the weights as (N tile, tap, K tile), each a swizzled image of a stage's panels. The output
// channels are permuted so that a lane's accumulators are eight adjacent channels, which it can
// store as one vector.
template <typename T>
const uint4* pack_weights(const Context& context, Weights<T> weights, int k_tiles, int columns) {
  const int64_t stages = ceil_div(weights.columns, columns) * weights.taps * k_tiles;
  Tensor panels = Tensor::dense(Dtype::uint8, {stages * columns * kRowBytes});
  context.allocate({&panels});
  for_each(context, stages, columns * kPacks,
           [=, target = panels.data<uint4>()] __device__(int64_t stage, int i) {
    const int row = i / kPacks, tile = row / 8, n_tile = stage / k_tiles / weights.taps;
    const int column = n_tile * columns + tile / 4 * 32 + row % 8 / 2 * 8 + tile % 4 * 2 + row % 2;
    target[stage * columns * kPacks + swizzled_index(row, i % kPacks)] =
        weights.pack(stage / k_tiles % weights.taps, stage % k_tiles * kPacks + i % kPacks, column);
  });
  return panels.data<uint4>();
}

// Packs the weights and launches the kernel with tiles of `Columns` output channels.
template <int Columns, typename T>
void launch_gemm(const Context& context, const Convolution<T>& p, Weights<T> weights) {
  constexpr int kGroups = Columns / kPanelSize;
  const size_t bytes = kStages * 2 * kGroups * kPanelBytes + kAlignment +
                       kGroups * (4 + kPanelSize * p.taps) * sizeof(int);
  launch(context, implicit_gemm<T, Columns>,
         {ceil_div(p.rows, kGroups * kPanelSize) * ceil_div(p.columns, Columns), kGroups * kThreads,
          bytes},
         p, pack_weights(context, weights, ceil_div(p.packs, kPacks), Columns));
}

}  // namespace cvops::cuda::implicit_gemm_wgmma
