// Sparse convolution as an implicit GEMM on warp-level mma, for every GPU and dtype. Where tensor
// cores cannot take the dtype, the same layout runs on plain multiply-adds.
//
// The GEMM's M is the output rows, its N the output channels, and its K runs over the kernel
// offsets (taps) and the input channels. A warp computes 32 rows by 8 * Tiles channels (an N tile).
// Its lanes gather input rows from global memory straight into mma fragments, so the features never
// pass through shared memory. The warp skips the taps that none of its rows has. That pays because
// order.cu puts rows with the same taps together.
#pragma once

#include "cuda/sparse/gemm/warp_tile.cuh"
#include "cuda/sparse/prepare.cuh"
#include "cuda/sparse/recompute.cuh"

namespace cvops::cuda::implicit_gemm_mma {

// How the K dimension is cut into steps. Four lanes form a group that shares an input row, and in
// one step each of them loads a pack of 16 bytes. If a row has only one or two packs, a step covers
// four or two taps instead, so that no lane idles.
struct KSteps {
  int taps_per_step, steps_per_tap;

  explicit KSteps(int packs)
      : taps_per_step(packs == 1   ? 4
                      : packs == 2 ? 2
                                   : 1),
        steps_per_tap(ceil_div(packs, 4)) {}
  __device__ __forceinline__ int tap_within_step(int lane_in_group) const {
    return lane_in_group * taps_per_step / 4;
  }
  __device__ __forceinline__ int first_pack(int lane_in_group) const {
    return lane_in_group & (3 >> taps_per_step / 2);
  }
  CVOPS_INLINE int64_t steps_before(int tap) const {
    return int64_t(tap >> taps_per_step / 2) * steps_per_tap;
  }
};

template <typename T>
struct GemmParams : Convolution<T> {
  Weights unpacked;
  KSteps steps;
  int64_t steps_per_n_tile;
  int n_tiles, n_tiles_per_block;
};

// The weights are packed as (N tile, step, mma tile of 8 channels, lane), so that a lane's B
// fragment is one coalesced 16-byte load. The output channels are permuted so that a lane's
// accumulators are adjacent channels, which it can store as vectors.
struct WeightLayout {
  int64_t packs, steps_per_n_tile;
  int padded_columns, tiles;
  KSteps steps;

  __device__ __forceinline__ WeightPosition position(int64_t index) const {
    const int64_t n_tile_and_step = index / (tiles * kWarpSize);
    const int n_tile = n_tile_and_step / steps_per_n_tile;
    const int64_t step = n_tile_and_step - n_tile * steps_per_n_tile;
    const int tile = index / kWarpSize - n_tile_and_step * tiles, group = index % kWarpSize / 4,
              lane_in_group = index % 4, tap_step = step / steps.steps_per_tap;
    return {
        tap_step * steps.taps_per_step + steps.tap_within_step(lane_in_group),
        int(step - int64_t(tap_step) * steps.steps_per_tap) * 4 + steps.first_pack(lane_in_group),
        (n_tile * 4 + group / 2) * 2 * tiles + 2 * tile + group % 2, n_tile * 8 * tiles};
  }
};

// Accumulates one step along K. For lane 4 g + t, rows[i] is a pack of the input that output row g
// + 8 i reads, and sums[i / 2][tile] has the accumulator layout of tensor_cores.cuh. If
// IsPrefetched, `prefetched` holds this lane's weights, and otherwise they are read from `weights`.
template <typename T, bool IsPrefetched, int Tiles>
__device__ __forceinline__ void mma_step(Working<T> (&sums)[2][Tiles][4], const uint4 (&rows)[4],
                                         const uint4* weights, const uint4 (&prefetched)[Tiles]) {
  const int lane = lane_id();
  if constexpr (kHasTensorCores<T>) {
    MmaOperand<T> a_fragments[4][4];
    for (int i = 0; i < 4; ++i)
      a_fragments[i][0] = rows[i].x, a_fragments[i][1] = rows[i].y, a_fragments[i][2] = rows[i].z,
      a_fragments[i][3] = rows[i].w;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const uint4 pack = IsPrefetched ? prefetched[tile] : __ldg(weights + tile * kWarpSize + lane);
      const MmaOperand<T> b_fragment[] = {pack.x, pack.y, pack.z, pack.w};
      for (int i = 0; i < 2; ++i)
        mma(sums[i][tile], a_fragments[2 * i], a_fragments[2 * i + 1], b_fragment);
    }
  } else {
    // Without tensor cores, each lane fetches its group's four packs by shuffles.
    using P = Pack<T, kMaxLoadBytes / sizeof(T)>;
    CVOPS_NO_UNROLL for (int lane_in_group = 0; lane_in_group < 4; ++lane_in_group) {
      const auto from_group_lane = [&](unsigned word) {
        return shuffle(word, lane / 4 * 4 + lane_in_group);
      };
      P a_fragments[4];
      for (int i = 0; i < 4; ++i)
        a_fragments[i] = {{from_group_lane(rows[i].x), from_group_lane(rows[i].y),
                           from_group_lane(rows[i].z), from_group_lane(rows[i].w)}};
#pragma unroll
      for (int c = 0; c < 2 * Tiles; ++c) {
        const P b_fragment{
            __ldg(weights + c / 2 * kWarpSize + (lane % 4 * 2 + c % 2) * 4 + lane_in_group)};
        for (int i = 0; i < 4; ++i) {
          for (int k = 0; k < kMaxLoadBytes / sizeof(T); ++k)
            sums[i / 2][c / 2][i % 2 * 2 + c % 2] += a_fragments[i][k] * b_fragment[k];
        }
      }
    }
  }
}

// The rulebook's rows are padded in shared memory to avoid bank conflicts.
constexpr int kWarps = 4, kSplitKWarps = 8, kRulebookStride = kWarpSize + 1;

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The split-K reduction. It adds all warps' sums into warp 0's, in a fixed order. They pass through
// `scratch` half at a time, since that is all that fits.
template <typename A, int Count>
__device__ __forceinline__ void reduce_across_warps(A (&sums)[2][Count][4], void* scratch) {
  static_assert(sizeof(sums) / 2 <= kRulebookStride * sizeof(int));
  A* lane_scratch = static_cast<A*>(scratch) + lane_id();
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (auto& half : sums) {
    __syncthreads();
    if (warp > 0) {
      for (int i = 0; i < 4 * Count; ++i)
        lane_scratch[((warp - 1) * 4 * Count + i) * kWarpSize] = half[i / 4][i % 4];
    }
    __syncthreads();
    CVOPS_NO_UNROLL for (int other = 0; other < kSplitKWarps - 1 && warp == 0; ++other) {
      for (int i = 0; i < 4 * Count; ++i)
        half[i / 4][i % 4] += lane_scratch[(other * 4 * Count + i) * kWarpSize];
    }
  }
}

// A block has four warps, which cover one or two N tiles and so four or two tiles of rows. With
// IsSplitK it has eight warps that share one tile and take each tap's steps in rotation, which
// keeps the GPU busy when there are few rows with many input channels.
template <typename T, int Tiles, bool IsSplitK>
__global__ __launch_bounds__((IsSplitK ? kSplitKWarps : kWarps) * kWarpSize,
                             IsSplitK     ? 2
                             : Tiles == 2 ? 6
                             : Tiles * sizeof(T) == 8
                                 ? 5
                                 : 4) void implicit_gemm(const __grid_constant__ GemmParams<T> p) {
  // The widest tile is not launched where there are warp tiles, so it need not be compiled there.
  if (Tiles == 8 && kHasWarpTiles<T>) return;
  __shared__ alignas(
      8) int shared_rulebooks[(IsSplitK ? kSplitKWarps : kWarps) * kWarpSize * kRulebookStride];
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), group = lane / 4,
            lane_in_group = lane % 4;
  const int blocks_along_n = ceil_div(p.n_tiles, p.n_tiles_per_block),
            m_tiles_per_block = IsSplitK ? 1 : kWarps / p.n_tiles_per_block;
  // The last rows of the order have the most taps, so they start first.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int n_tile =
      block % blocks_along_n * p.n_tiles_per_block + (IsSplitK ? 0 : warp / m_tiles_per_block);
  const int64_t position =
      (int64_t(block / blocks_along_n) * m_tiles_per_block + warp % m_tiles_per_block) * kWarpSize +
      lane;
  const int first_step = IsSplitK ? warp : 0;
  if (position - lane >= p.rows) return;
  const GatherSource& in = p.gather_source();
  const int out_row = p.row_at(position);
  if (IsSplitK && !ballot(out_row >= 0)) return;
  int* warp_rulebook = shared_rulebooks + warp * kWarpSize * kRulebookStride;
  const int* lane_entries =
      warp_rulebook + group * kRulebookStride + p.steps.tap_within_step(lane_in_group);
  const int first_pack = p.first_pack_of(n_tile * 8 * Tiles) + p.steps.first_pack(lane_in_group);

  Working<T> sums[2][Tiles][4] = {};
  unsigned bad_rows = 0;
  // The taps are taken 32 at a time. The warp copies its rows' entries to shared memory, with a
  // lane for each tap, and a ballot gives the mask of the taps that are used.
  for (int first_tap = 0; first_tap < p.taps; first_tap += kWarpSize) {
    bool is_used = false;
    __syncwarp();
#pragma unroll(Tiles < 8 ? kWarpSize : 16)
    for (int i = 0; i < kWarpSize; ++i) {
      const int row = shuffle(out_row, i), tap = first_tap + lane;
      const int in_row =
          row >= 0 && tap < p.taps ? __ldcs(in.rulebook + int64_t(row) * p.taps + tap) : -1;
      warp_rulebook[i * kRulebookStride + lane] = in_row;
      is_used |= unsigned(in_row) < in.in_rows, bad_rows |= unsigned(in_row < -1) << i;
    }
    __syncwarp();
    if (out_row >= 0 && first_tap + kWarpSize < p.taps) {
      const int last_tap = min(first_tap + 2 * kWarpSize, p.taps) - 1;
      prefetch_to_l2(in.rulebook + int64_t(out_row) * p.taps + last_tap);
    }
    unsigned taps = ballot(is_used);
    // If a step covers several taps, the first one's bit stands for them all.
    if (p.steps.taps_per_step > 1) taps = (taps | taps >> 1) & 0x55555555;
    if (p.steps.taps_per_step > 2) taps = (taps | taps >> 2) & 0x11111111;

    // Each step's rows are prefetched into registers one step ahead. With split-K so are its
    // weights, since no other warp of the block reads them.
    uint4 next_rows[4], next_prefetched[Tiles] = {};
    const uint4* next_weights;
    int step = first_step;
    const auto prefetch_step = [&] {
      const int tap = __ffs(taps) - 1, pack = 4 * step + first_pack;
      for (int i = 0; i < 4; ++i) {
        const unsigned in_row = lane_entries[8 * i * kRulebookStride + tap];
        const auto* address = reinterpret_cast<const float*>(in.features + pack +
                                                             uint64_t(in_row) * unsigned(p.packs));
        next_rows[i] = Pack<float, 4>::load_if(in_row < in.in_rows && pack < p.packs, address).word;
      }
      next_weights =
          p.weights + (n_tile * p.steps_per_n_tile + p.steps.steps_before(first_tap + tap) + step) *
                          Tiles * kWarpSize;
      for (int i = 0; i < Tiles && IsSplitK; ++i)
        next_prefetched[i] = __ldg(next_weights + i * kWarpSize + lane);
      if ((step += IsSplitK ? kSplitKWarps : 1) >= p.steps.steps_per_tap)
        step = first_step, taps &= taps - 1;
    };
    if (!taps || first_step >= p.steps.steps_per_tap) continue;
    prefetch_step();
    CVOPS_NO_UNROLL for (bool has_more = true; has_more;) {
      const uint4 rows[] = {next_rows[0], next_rows[1], next_rows[2], next_rows[3]},
                  *weights = next_weights;
      uint4 prefetched[Tiles];
      for (int i = 0; i < Tiles; ++i) prefetched[i] = next_prefetched[i];
      if ((has_more = taps)) prefetch_step();
      mma_step<T, IsSplitK>(sums, rows, weights, prefetched);
    }
  }

  if constexpr (IsSplitK) {
    reduce_across_warps(sums, shared_rulebooks);
    if (warp > 0) return;
  }
  // A row with a bad site becomes NaN, and with a stale rulebook all rows do.
  if (ballot(bad_rows)) {
    for (int step = 1; step < kWarpSize; step *= 2)
      bad_rows |= __shfl_xor_sync(kFullMask, bad_rows, step);
    if (p.is_mirrored) bad_rows = 0;
  }
  const bool is_stale = p.epilogue.is_stale();
  if (is_stale) bad_rows = ~0u;
  constexpr int kWidth =
      2 * Tiles * sizeof(T) < kMaxLoadBytes ? 2 * Tiles : kMaxLoadBytes / sizeof(T);
  const int first = (n_tile * 4 + lane_in_group) * 2 * Tiles;
  Working<T> total = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = shuffle(out_row, group + 8 * i);
    Working<T> values[2 * Tiles / kWidth][kWidth];
    for (int c = 0; c < 2 * Tiles; ++c) {
      total += values[c / kWidth][c % kWidth] =
          bad_rows >> (group + 8 * i) & 1 ? NAN : sums[i / 2][c / 2][i % 2 * 2 + c % 2];
    }
    if (row >= 0) p.template finish_row<kWidth>(row, first, values);
  }
  // 3xTF32 gives NaN where an operand is infinite, or so large that it rounds to infinity.
  if constexpr (kUses3xTf32<T>) {
    if (is_stale || !ballot(isnan(total))) return;
    CVOPS_NO_UNROLL for (int i = 0; i < 4 * 2 * Tiles; ++i) {
      const int row = shuffle(out_row, group + 8 * (i % 4));
      if (row >= 0) recompute_if_nan<T>(p, p.unpacked, row, first + i / 4);
    }
  }
}

// Launches the kernel with N tiles of 8 * Tiles output channels.
template <int Tiles, bool IsSplitK = false, typename T>
void launch_gemm(const Context& context, const Convolution<T>& convolution,
                 const Preparation<T>& preparation) {
  const KSteps steps(convolution.band_packs(8 * Tiles));
  GemmParams<T> p{convolution, preparation.weights, steps,
                  steps.steps_before(convolution.taps + steps.taps_per_step - 1),
                  ceil_div(convolution.columns, 8 * Tiles)};
  p.n_tiles_per_block = IsSplitK || p.n_tiles % 2 ? 1 : 2;
  prepare_for<T>(context, preparation,
                 WeightLayout{p.n_tiles * p.steps_per_n_tile * Tiles * kWarpSize,
                              p.steps_per_n_tile, p.n_tiles * 8 * Tiles, Tiles, steps},
                 p);
  const int64_t blocks =
      ceil_div(p.rows, (IsSplitK ? 1 : kWarps / p.n_tiles_per_block) * kWarpSize) *
      (p.n_tiles / p.n_tiles_per_block);
  launch(context, implicit_gemm<T, Tiles, IsSplitK>,
         {blocks, (IsSplitK ? kSplitKWarps : kWarps) * kWarpSize}, p);
  separate_groups<T>(context, p, preparation.weights, 8 * Tiles);
}

}  // namespace cvops::cuda::implicit_gemm_mma
