// Sparse convolution as an implicit GEMM on warp-level mma or FMA, from shared memory. It serves
// float32 on every GPU, and 16-bit layers where there is no wgmma.
//
// A block of four warps computes 128 output rows by 32 to 128 output channels, two warps along each
// side. A stage of its pipeline is one slab (slabs.cuh) of the rows' inputs and of the weights. The
// block skips the taps that none of its rows has, and a tile of 16 rows those that none of its own
// has. That pays because order.cu puts rows with the same taps together.
//
// Two blocks fit the 100 KB of a GeForce SM, so that one multiplies while the other reads its part
// of the rulebook or stores its results.
#pragma once

#include <cmath>

#include "cuda/sparse/gemm/copy_pipeline.cuh"
#include "cuda/sparse/gemm/slabs.cuh"
#include "cuda/sparse/gemm/warp_tile.cuh"
#include "cuda/sparse/recompute.cuh"

namespace cvops::cuda::implicit_gemm_pipelined {

using namespace slabs;
using warpgroup::swizzled_half_index;
constexpr int kThreads = 128, kRows = 128, kRowTiles = 4;
// The block copies 32 rows of a slab at a time, so a thread has a part in four rows.
constexpr int kRowsPerCopy = kThreads / kSlabPacks, kRowCopies = kRows / kRowsPerCopy;
// The rulebook's entries are in shared memory by tap, padded against bank conflicts.
constexpr int kEntriesPerTap = kRows + 4;

template <int Columns>
using Pipeline = CopyPipeline<kThreads, kRowCopies + Columns / kRowsPerCopy>;
template <typename T, int Columns>
using Tile = WarpTile<T, kRowTiles, Columns / 16>;

// How many adjacent channels a lane stores at once.
template <typename T>
CVOPS_INLINE constexpr int store_width(int columns) {
  return sizeof(T) == 2 && columns % 64 == 0 ? 8 : 4;
}
CVOPS_INLINE constexpr int resident_blocks(int columns) {
  return columns > 64 ? 2 : columns > 32 ? 3 : 4;
}

template <typename T>
struct GemmParams : Convolution<T> {
  Weights unpacked;
  int n_tiles, slabs_per_tap, stages;
  Float32Product product;
};

// What the block finds out about its rows.
struct alignas(16) Summary {
  unsigned taps[kRows / 8];  // those that each eight rows have
  int out_rows[kRows];
  bool is_bad[kRows];
};

// Returns the row of the block that a thread looks after. It is one of the four that it copies.
__device__ __forceinline__ int own_row() {
  return threadIdx.x / kRowCopies + threadIdx.x % kRowCopies * kRowsPerCopy;
}

// The two warps along the rows take alternate tiles of 16, so that they have about the same taps.
// This returns the first row of one of them.
__device__ __forceinline__ int first_row_of(int tile) {
  return (2 * tile + threadIdx.x / kWarpSize % 2) * 16;
}

// Reads up to 32 taps of the rulebook for the warp's own rows, with a lane for each tap. It leaves
// them in `entries` in the order of the threads, and returns whether this thread's row is bad.
template <typename T>
__device__ __forceinline__ bool read_rulebook(const Convolution<T>& p, int out_row, int first_tap,
                                              int* entries, Summary& summary) {
  const GatherSource in = p.gather_source();
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  const bool has_tap = first_tap + lane < p.taps;
  const int* lane_rulebook = in.rulebook + first_tap + lane;
  int found[kWarpSize], lowest = -1;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) {
    const int row = shuffle(out_row, i);
    found[i] = -1;
    if (row >= 0 && has_tap)
      found[i] = __ldcs(lane_rulebook + uint64_t(unsigned(row)) * unsigned(p.taps));
  }
#pragma unroll
  for (int copy = 0; copy < kRowCopies; ++copy) {
    unsigned lowest_row = ~0u;
    for (int i = copy; i < kWarpSize; i += kRowCopies)
      lowest_row = min(lowest_row, unsigned(found[i])), lowest = min(lowest, found[i]);
    const unsigned taps = ballot(lowest_row < in.in_rows);
    if (lane == 0) summary.taps[copy * kRowsPerCopy / 8 + warp] = taps;
  }
  int* lane_entries = entries + lane * kEntriesPerTap + warp * kWarpSize;
#pragma unroll
  for (int i = 0; i < kWarpSize; i += 4) {
    if (has_tap)
      *reinterpret_cast<int4*>(lane_entries + i) = {found[i], found[i + 1], found[i + 2],
                                                    found[i + 3]};
  }
  __syncwarp();
  bool is_bad = false;
  if (ballot(lowest < -1) && !p.is_mirrored) {
    CVOPS_NO_UNROLL for (int tap = 0; tap < min(p.taps - first_tap, kWarpSize); ++tap) is_bad |=
        entries[tap * kEntriesPerTap + threadIdx.x] < -1;
  }
  return is_bad;
}

// A stage has the block's rows, and then a row of weights for each of its columns. This returns the
// first of those for this warp.
template <int Columns>
__device__ __forceinline__ int first_weight_row() {
  return kRows + threadIdx.x / (2 * kWarpSize) * (Columns / 2);
}

// Where a lane reads within a stage, in bytes. These are of the warp's first rows and first
// weights, and of the first pack that the lane reads. Under the swizzle, XOR moves them to another
// pack.
struct Offsets {
  unsigned rows, weights;
};

template <typename T, int Columns>
__device__ __forceinline__ Offsets offsets_for(const Tile<T, Columns>& tile) {
  const auto offset = [](int row, int pack) {
    return in_register<unsigned>(swizzled_half_index(row, pack) * kPackBytes);
  };
  const int lane = lane_id();
  const LanePlace place = tile.place();
  const bool uses_fma = tile.uses_fma();
  return {offset(first_row_of(0) + (uses_fma ? place.g : lane % 16), uses_fma ? 0 : lane / 16),
          offset(first_weight_row<Columns>() + (uses_fma ? 2 * place.t : lane % 8),
                 uses_fma ? 0 : lane / 8)};
}

template <typename T, int Columns>
__device__ __forceinline__ auto load_fragments(unsigned stage, Offsets offsets) {
  typename Tile<T, Columns>::Fragments f;
#pragma unroll
  for (int j = 0; j < Columns / 16; ++j) {
    unsigned (&words)[4] = f.columns[j];
    load_matrices(stage + offsets.weights + j * 8 * kSlabRowBytes, words[0], words[1], words[2],
                  words[3]);
  }
#pragma unroll
  for (int i = 0; i < kRowTiles; ++i) {
    for (int w = 0; w < 4; w += 2) {
      load_matrices(stage + (offsets.rows ^ w * kPackBytes) + i * 32 * kSlabRowBytes, f.upper[i][w],
                    f.lower[i][w], f.upper[i][w + 1], f.lower[i][w + 1]);
    }
  }
  return f;
}

// Adds a slab of float32 by plain multiply-adds, a pack of the depth at a time.
template <int Columns, typename IsUsed>
__device__ __forceinline__ void add_by_fma(Tile<float, Columns>& tile, unsigned stage,
                                           Offsets offsets, IsUsed is_used) {
  CVOPS_NO_UNROLL for (int pack = 0; pack < kSlabRowBytes; pack += kPackBytes) {
    const auto read = [&](unsigned offset, int row) {
      return Pack<float, 4>{load_shared(stage + (offset ^ pack) + row * kSlabRowBytes)};
    };
    Pack<float, 4> weights[Columns / 8], rows[2 * kRowTiles];
    for (int c = 0; c < Columns / 8; ++c) weights[c] = read(offsets.weights, c / 2 * 8 + c % 2);
    for (int r = 0; r < 2 * kRowTiles; ++r) rows[r] = read(offsets.rows, r / 2 * 32 + r % 2 * 8);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if (!is_used(i)) continue;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        for (int half = 0; half < 2; ++half) {
          for (int c = 0; c < Columns / 8; ++c)
            tile.sums[i][c / 2][2 * half + c % 2] += rows[2 * i + half][k] * weights[c][k];
        }
      }
    }
  }
}

// Returns the taps that any of so many rows has. The whole warp must call this.
__device__ __forceinline__ unsigned taps_of(const Summary& summary, int first_row, int rows) {
  unsigned taps = summary.taps[first_row / 8 + lane_id() % (rows / 8)];
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kFullMask, taps);
#else
  for (int step = 1; step < rows / 8; step *= 2) taps |= __shfl_xor_sync(kFullMask, taps, step);
  return taps;
#endif
}

// Adds the products for the taps from `first_tap` on that `read_rulebook` has read.
template <typename T, int Columns>
__device__ __forceinline__ void add_taps(const GemmParams<T>& p, int n_tile, int first_tap,
                                         const Summary& summary, const int* entries, uint4* stages,
                                         Tile<T, Columns>& tile) {
  const unsigned taps = taps_of(summary, 0, kRows);
  if (!taps) return;
  unsigned tile_taps[kRowTiles], common_taps = ~0u;
  for (int i = 0; i < kRowTiles; ++i)
    common_taps &= tile_taps[i] = taps_of(summary, first_row_of(i), 16);

  constexpr int kWeightPacks = Columns * kSlabPacks;
  const GatherSource in = p.gather_source();
  const int first_pack =
      p.first_pack_of(n_tile * Columns) +
      swizzled_half_index(threadIdx.x / kSlabPacks, threadIdx.x % kSlabPacks) % kSlabPacks;
  const int slabs_with_pack = in_register(ceil_div(p.packs - first_pack, kSlabPacks));
  const unsigned row_bytes = in_register(p.packs * kPackBytes);
  const uint4* features = in_register(in.features + first_pack);
  const uint4* weights =
      in_register(p.weights + threadIdx.x +
                  (int64_t(n_tile) * p.taps + first_tap) * p.slabs_per_tap * kWeightPacks);
  const unsigned own_entries = in_register<unsigned>(
      __cvta_generic_to_shared(entries + threadIdx.x / kRowCopies * kRowCopies));

  Pipeline<Columns> pipeline(stages, p.stages);
  Cursor ahead{taps};
  int tap = ahead.tap();
  uint4 quad = load_shared(own_entries + tap * kEntriesPerTap * sizeof(int));
  const auto fetch = [&] {
    const unsigned in_rows = ahead.taps && ahead.slab < slabs_with_pack ? in.in_rows : 0,
                   rows[] = {quad.x, quad.y, quad.z, quad.w};
    const uint4* slab_features = moved_by(features, ahead.slab, kSlabRowBytes);
    for (int i = 0; i < kRowCopies; ++i)
      pipeline.copy(i, moved_by(slab_features, rows[i], row_bytes), rows[i] < in_rows);
    const uint4* slab_weights =
        moved_by(weights, tap * p.slabs_per_tap + ahead.slab, kWeightPacks * kPackBytes);
    for (int i = 0; i < kWeightPacks / kThreads; ++i)
      pipeline.copy(kRowCopies + i, slab_weights + i * kThreads, ahead.taps);
    ahead = ahead.next(p.slabs_per_tap), tap = max(ahead.tap(), 0);
    quad = load_shared(own_entries + tap * kEntriesPerTap * sizeof(int));
  };
  pipeline.fill_ahead(fetch);
  const Offsets offsets = offsets_for<T, Columns>(tile);
  CVOPS_NO_UNROLL for (Cursor cursor{taps}; cursor.taps; cursor = cursor.next(p.slabs_per_tap)) {
    const auto is_used = [&](int i) { return (tile_taps[i] & cursor.tap_bit()) != 0; };
    const unsigned stage = pipeline.wait();
    if constexpr (sizeof(T) == 2) {
      // Most steps skip nothing. Without branches, their copies can go between their products.
      if (common_taps & cursor.tap_bit()) {
        const auto fragments = load_fragments<T, Columns>(stage, offsets);
        pipeline.fill(fetch);
        tile.add(fragments, [](int) { return true; });
        continue;
      }
      const auto fragments = load_fragments<T, Columns>(stage, offsets);
      pipeline.fill(fetch);
      tile.add(fragments, is_used);
    } else {
      pipeline.fill(fetch);
      if (tile.uses_fma()) {
        add_by_fma<Columns>(tile, stage, offsets, is_used);
      } else {
        tile.add(load_fragments<T, Columns>(stage, offsets), is_used);
      }
    }
  }
  pipeline.finish();
}

template <typename T, int Columns>
__device__ __forceinline__ void store(const GemmParams<T>& p, int n_tile, const Summary& summary,
                                      Tile<T, Columns>& tile) {
  constexpr int kWidth = store_width<T>(Columns), kLaneColumns = Columns / 8;
  const LanePlace place = tile.place();
  const int first = n_tile * Columns + first_weight_row<Columns>() - kRows + place.t * kWidth;
  const bool is_stale = p.epilogue.is_stale();
  // Registers cannot be indexed, so each turn moves the next tile's sums into the first's place.
  CVOPS_NO_UNROLL for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = first_row_of(i) + 8 * half + place.g, row = summary.out_rows[position];
      if (row < 0) continue;
      // A row with a bad site becomes NaN, and with a stale rulebook all rows do.
      const bool is_bad = is_stale || summary.is_bad[position];
      float values[kLaneColumns / kWidth][kWidth], total = 0;
      for (int c = 0; c < kLaneColumns; ++c) {
        total += values[c / kWidth][c % kWidth] =
            is_bad ? NAN : tile.sums[0][c / 2][2 * half + c % 2];
      }
      p.template finish_row<4 * kWidth>(row, first, values);
      if (!tile.uses_3xtf32() || is_bad || !isnan(total)) continue;
      CVOPS_NO_UNROLL for (int c = 0; c < kLaneColumns; ++c)
          recompute_if_nan<T>(p, p.unpacked, row, first + c / kWidth * 4 * kWidth + c % kWidth);
    }
#pragma unroll
    for (int next = 1; next < kRowTiles; ++next) {
      for (int c = 0; c < 2 * kLaneColumns; ++c)
        tile.sums[next - 1][c / 4][c % 4] = tile.sums[next][c / 4][c % 4];
    }
  }
}

template <typename T, int Columns>
__global__ __launch_bounds__(kThreads, resident_blocks(Columns)) void implicit_gemm(
    const __grid_constant__ GemmParams<T> p) {
  if constexpr (kHasWarpTiles<T>) {
    __shared__ Summary summary;
    extern __shared__ __align__(128) uint4 stages[];
    int* entries =
        reinterpret_cast<int*>(stages) + p.stages * Pipeline<Columns>::kStageBytes / sizeof(int);
    // The last rows of the order have the most taps, so they start first.
    const unsigned block = gridDim.x - 1 - blockIdx.x, row_tile = block / p.n_tiles;
    const int n_tile = block - row_tile * p.n_tiles;
    summary.out_rows[own_row()] = p.row_at(int64_t(row_tile) * kRows + own_row());
    summary.is_bad[own_row()] = false;
    Tile<T, Columns> tile{p.product};
    // A set of taps is a 32-bit mask, so a larger kernel takes several turns.
    CVOPS_NO_UNROLL for (int first_tap = 0; first_tap < max(p.taps, 1); first_tap += kWarpSize) {
      if (first_tap) __syncthreads();
      if (read_rulebook(p, summary.out_rows[own_row()], first_tap, entries, summary))
        summary.is_bad[own_row()] = true;
      __syncthreads();
      add_taps<T, Columns>(p, n_tile, first_tap, summary, entries, stages, tile);
    }
    store<T, Columns>(p, n_tile, summary, tile);
  }
}

// Chooses a block's columns by the time that the busiest SM should take. A wide block gathers the
// rows less often, and a narrow one has less padding and fills the GPU more evenly.
template <typename T>
int choose_columns(const Context& context, const Convolution<T>& p, int64_t busy_rows) {
  constexpr int kCostOfRows = 48;  // A step costs as much for its rows as for this many columns.
  int best = 0;
  double least = INFINITY;
  for (int columns = sizeof(T) == 2 ? 128 : 64; columns > 0; columns -= 32) {
    const double waves =
        ceil_div(busy_rows + 1, kRows) * double(ceil_div(p.columns, columns)) / sm_count(context);
    // With groups a narrower tile has fewer slabs, but each tile costs about one slab more.
    const double cost = (waves < 2 ? std::ceil(waves) : waves) * (kCostOfRows + columns) *
                        (ceil_div(p.band_packs(columns), kSlabPacks) + 1);
    if (cost < least) least = cost, best = columns;
  }
  return best;
}

template <typename T, int Columns = sizeof(T) == 2 ? 128 : 64>
void launch_gemm(const Context& context, const Convolution<T>& convolution,
                 const Preparation<T>& preparation, Float32Product product, int columns) {
  if constexpr (Columns > 32) {
    if (columns < Columns)
      return launch_gemm<T, Columns - 32>(context, convolution, preparation, product, columns);
  }
  constexpr int kStageBytes = Pipeline<Columns>::kStageBytes;
  const int entry_bytes = std::min(convolution.taps, kWarpSize) * kEntriesPerTap * sizeof(int);
  GemmParams<T> p{convolution,
                  preparation.weights,
                  ceil_div(convolution.columns, Columns),
                  ceil_div(convolution.band_packs(Columns), kSlabPacks),
                  count_pipeline_stages(context, resident_blocks(Columns), kStageBytes,
                                        entry_bytes + sizeof(Summary)),
                  product};
  prepare_for<T>(context, preparation,
                 WeightLayout(p.n_tiles, Columns, p.taps, p.slabs_per_tap, store_width<T>(Columns)),
                 p);
  launch(
      context, implicit_gemm<T, Columns>,
      {ceil_div(p.rows, kRows) * p.n_tiles, kThreads, size_t(p.stages * kStageBytes + entry_bytes)},
      p);
  separate_groups<T>(context, p, preparation.weights, Columns);
}

}  // namespace cvops::cuda::implicit_gemm_pipelined
