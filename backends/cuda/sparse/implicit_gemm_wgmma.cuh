// Sparse convolution as an implicit GEMM on Hopper's wgmma, for 16-bit layers.
//
// A tile is one to four panels of 64 output rows, by 32 to 128 output channels. Each SM has one
// block, which stays for many tiles. One of its warpgroups gathers input rows and weights into a
// ring of stages, and runs ahead from one tile into the next. The two others multiply.
//
// The depth is cut into slabs of 32 input channels of one kernel offset (tap), and a stage is the
// next two slabs. So a width such as 96 is not padded. A row has a tap if the rulebook names an
// input row for it. A tile skips the taps that none of its rows has, and a panel those that none of
// its own has. That pays because order.cu puts rows with the same taps together.
#pragma once

#include "cuda/core/knob.h"
#include "cuda/core/stage_ring.cuh"
#include "cuda/sparse/prepare.cuh"

namespace cvops::cuda::implicit_gemm_wgmma {

using namespace warpgroup;
// A set of taps is a 32-bit mask, which limits their number.
constexpr int kMaxTaps = kWarpSize, kMaxPanels = 4, kMaxStages = 7, kConsumers = 2;
constexpr int kSlabPacks = 4, kSlabRowBytes = kSlabPacks * kMaxLoadBytes;
// In each warpgroup, a warp serves 16 rows of every panel.
constexpr int kWarps = kThreads / kWarpSize, kWarpRows = kPanelSize / kWarps;
// A producer warp keeps its rows' entries of the rulebook by tap, padded against bank conflicts.
constexpr int kEntriesPerTap = kMaxPanels * kWarpRows + 4;

// What the producers tell the consumers of a tile. Both arrays are (panel, warp).
struct alignas(16) TileSummary {
  unsigned taps[kMaxPanels][kWarps], bad_rows[kMaxPanels][kWarps];

  __device__ __forceinline__ unsigned taps_of(int panel) const {
    const uint4 masks = *reinterpret_cast<const uint4*>(taps[panel]);
    return masks.x | masks.y | masks.z | masks.w;
  }
};

// The start of shared memory. The producers' entries follow it, and then the stages. A stage has a
// panel of input rows for each panel of the tile, and then two slabs of weights.
struct Header {
  // Every tile takes a stage, so the producers are never more than kMaxStages tiles ahead.
  TileSummary summaries[kMaxStages + 1];
  char barriers[kMaxStages * kBarrierBytesPerStage];
};

struct Tiling {
  int columns, panels, n_tiles, slabs_per_tap, stages;
  int64_t tiles;

  CVOPS_INLINE int stage_bytes() const {
    return panels * kPanelBytes + 2 * columns * kSlabRowBytes;
  }

  struct Tile {
    bool exists;
    int n_tile;
    int64_t first_position;  // in the order of the rows
  };
  // The last rows of the order have the most taps, so they go first. Every second wave is dealt to
  // the blocks backwards, which evens out their shares.
  __device__ __forceinline__ Tile tile_in(int wave) const {
    const int64_t index = tiles - 1 - int64_t(wave) * gridDim.x -
                          (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const unsigned row_tile = unsigned(index) / n_tiles;
    return {index >= 0, int(unsigned(index) - row_tile * n_tiles),
            int64_t(row_tile) * panels * kPanelSize};
  }
};

// A position in a tile's sequence of slabs. `taps` has a bit for each tap that is left, and its
// lowest is the current one.
struct Cursor {
  unsigned taps;
  int slab = 0;

  __device__ __forceinline__ unsigned tap_bit() const { return taps & -taps; }
  __device__ __forceinline__ int tap() const { return __ffs(taps) - 1; }
  __device__ __forceinline__ Cursor next(int slabs_per_tap) const {
    return slab + 1 == slabs_per_tap ? Cursor{taps & (taps - 1)} : Cursor{taps, slab + 1};
  }
};

#if CVOPS_HAS_WARPGROUPS
// Returns the output row for this lane's position among the warp's 16 rows of a panel, or -1.
template <typename T>
__device__ __forceinline__ int row_in(const Convolution<T>& p, const Tiling& tiling,
                                      const Tiling::Tile& tile, int panel) {
  const int row = panel * kPanelSize + threadIdx.x / kWarpSize % kWarps * kWarpRows;
  return tile.exists && panel < tiling.panels
             ? p.row_at(tile.first_position + row + lane_id() % kWarpRows)
             : -1;
}

// The loop of the producer warpgroup. It holds the next tile's entries in registers, with a lane
// for each tap, and the rows of the tile after that. So it never waits for those loads.
template <typename T>
__device__ __forceinline__ void produce(const Convolution<T>& p, const Tiling& tiling,
                                        Header& header, unsigned stages, StageRing ring) {
  const int warp = threadIdx.x / kWarpSize % kWarps, lane = lane_id();
  const GatherSource in = p.gather_source();
  int* warp_entries = reinterpret_cast<int*>(&header + 1) + warp * p.taps * kEntriesPerTap;
  int rows[kMaxPanels];
  alignas(16) int entries[kMaxPanels][kWarpRows];
  const auto load_rows = [&](int wave) {
    const Tiling::Tile tile = tiling.tile_in(wave);
    for (int panel = 0; panel < kMaxPanels; ++panel) rows[panel] = row_in(p, tiling, tile, panel);
  };
  const auto load_entries = [&] {
#pragma unroll
    for (int i = 0; i < kMaxPanels * kWarpRows; ++i) {
      const int row = shuffle(rows[i / kWarpRows], i % kWarpRows);
      entries[i / kWarpRows][i % kWarpRows] =
          row >= 0 && lane < p.taps ? __ldcs(in.rulebook + lane + int64_t(row) * p.taps) : -1;
    }
  };

  load_rows(0);
  // The first pass of this loop only loads the first tile's entries.
  CVOPS_NO_UNROLL for (int wave = -1; wave < 0 || tiling.tile_in(wave).exists; ++wave) {
    TileSummary& summary = header.summaries[wave & kMaxStages];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < kMaxPanels && wave >= 0; ++panel) {
      unsigned lowest = ~0u, bad_rows = 0;
      int most_negative = -1;
      for (const int entry : entries[panel])
        lowest = min(lowest, unsigned(entry)), most_negative = min(most_negative, entry);
      if (ballot(most_negative < -1) && !p.is_mirrored) {
        for (int i = 0; i < kWarpRows; ++i) bad_rows |= (entries[panel][i] < -1) << i;
        bad_rows = __reduce_or_sync(kFullMask, bad_rows);
      }
      for (int i = 0; i < kWarpRows && lane < p.taps; i += 4) {
        *reinterpret_cast<int4*>(warp_entries + lane * kEntriesPerTap + panel * kWarpRows + i) = {
            entries[panel][i], entries[panel][i + 1], entries[panel][i + 2], entries[panel][i + 3]};
      }
      const unsigned taps = ballot(lowest < in.in_rows);
      if (lane == 0) summary.taps[panel][warp] = taps, summary.bad_rows[panel][warp] = bad_rows;
    }
    load_entries();
    load_rows(wave + 2);
    if (wave < 0) continue;
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
    unsigned panel_taps[kMaxPanels];
    Cursor cursor{0};
    for (int panel = 0; panel < kMaxPanels; ++panel)
      cursor.taps |= panel_taps[panel] = summary.taps_of(panel);
    const int slab_bytes = tiling.columns * kSlabRowBytes;
    const char* tile_weights =
        reinterpret_cast<const char*>(p.weights) +
        int64_t(tiling.tile_in(wave).n_tile) * p.taps * tiling.slabs_per_tap * slab_bytes;

    // Eight lanes copy a row of a stage, four for each slab, and do so for four rows of a panel.
    const int first_row = lane / kPacks * 4, half = lane % kPacks / kSlabPacks;
    do {
      const Cursor second = cursor.next(tiling.slabs_per_tap), own = half ? second : cursor;
      const unsigned stage = stages + ring.stage() * tiling.stage_bytes();
      const int pack = own.slab * kSlabPacks + lane % kSlabPacks;
      const unsigned in_rows = pack < p.packs ? in.in_rows : 0;
      int4 in_row_quads[kMaxPanels];
      for (int panel = 0; panel < kMaxPanels; ++panel) {
        in_row_quads[panel] = *reinterpret_cast<int4*>(
            warp_entries + max(own.tap(), 0) * kEntriesPerTap + panel * kWarpRows + first_row);
      }
      ring.wait_until_empty();
      if (warp == 0 && lane < kPacks && lane % kSlabPacks == 0 && own.taps) {
        ring.copy_bulk(
            stage + tiling.panels * kPanelBytes + half * slab_bytes,
            tile_weights + (int64_t(own.tap()) * tiling.slabs_per_tap + own.slab) * slab_bytes,
            slab_bytes);
      }
      if (warp == 1 && lane == 0) ring.expect_bytes((!!cursor.taps + !!second.taps) * slab_bytes);
#pragma unroll
      for (int panel = 0; panel < kMaxPanels; ++panel) {
        if (!(panel_taps[panel] & own.tap_bit())) continue;
        const int4 quad = in_row_quads[panel];
        const unsigned sources[] = {unsigned(quad.x), unsigned(quad.y), unsigned(quad.z),
                                    unsigned(quad.w)};
        for (int i = 0; i < 4; ++i) {
          const bool exists = sources[i] < in_rows;
          const int index = swizzled_index(warp * kWarpRows + first_row + i, lane % kPacks);
          cp_async(stage + panel * kPanelBytes + index * kMaxLoadBytes,
                   in.features + pack + uint64_t(exists ? sources[i] : 0) * unsigned(p.packs),
                   exists);
        }
      }
      ring.commit_copies();
      cursor = second.next(tiling.slabs_per_tap);
    } while (cursor.taps);
  }
  ring.finish_copies();
}

// The loop of a consumer warpgroup, which takes every second panel of each tile.
template <int Columns, typename T>
__device__ __forceinline__ void consume(const Convolution<T>& p, const Tiling& tiling,
                                        const Header& header, unsigned stages, StageRing ring) {
  constexpr int kOwnPanels = kMaxPanels / kConsumers, kStepBytes = 16 * sizeof(T);
  // The shuffles show the compiler that a warp agrees on a value, which wgmma needs of its
  // operands.
  const int consumer = shuffle(threadIdx.x / kThreads, 0), warp = threadIdx.x / kWarpSize % kWarps;
  const int lane = lane_id();
  const bool is_stale = p.epilogue.is_stale();
  CVOPS_NO_UNROLL for (int wave = 0; tiling.tile_in(wave).exists; ++wave) {
    const Tiling::Tile tile = tiling.tile_in(wave);
    int rows[kOwnPanels];
    for (int i = 0; i < kOwnPanels; ++i)
      rows[i] = row_in(p, tiling, tile, consumer + kConsumers * i);
    float sums[kOwnPanels][Columns / 2] = {};

    ring.wait_until_full();
    const TileSummary& summary = header.summaries[wave & kMaxStages];
    Cursor cursor{
        __reduce_or_sync(kFullMask, summary.taps[lane / kWarps % kMaxPanels][lane % kWarps])};
    unsigned panel_taps[kOwnPanels], bad_rows[kOwnPanels];
    for (int i = 0; i < kOwnPanels; ++i) {
      const int panel = consumer + kConsumers * i;
      panel_taps[i] = __reduce_or_sync(kFullMask, summary.taps[panel][lane % kWarps]);
      bad_rows[i] = is_stale ? ~0u : summary.bad_rows[panel][warp];
    }
    for (auto& panel_sums : sums) pin(panel_sums);
    CVOPS_NO_UNROLL for (;; ring.wait_until_full()) {
      const unsigned stage = stages + ring.stage() * tiling.stage_bytes();
#pragma unroll
      for (int half = 0; half < 2; ++half, cursor = cursor.next(tiling.slabs_per_tap)) {
        const unsigned weights =
            stage + tiling.panels * kPanelBytes + half * Columns * kSlabRowBytes;
#pragma unroll
        for (int i = 0; i < kOwnPanels; ++i) {
          if (!(panel_taps[i] & cursor.tap_bit())) continue;
          const unsigned inputs =
              stage + (consumer + kConsumers * i) * kPanelBytes + half * kSlabRowBytes;
          wgmma_begin();
          for (int step = 0; step < kSlabRowBytes; step += kStepBytes) {
            wgmma<T, false>(sums[i], depth_along_rows(inputs + step),
                            depth_along_rows<kSlabRowBytes>(weights + step));
          }
          wgmma_end();
        }
      }
      wgmma_wait();
      for (auto& panel_sums : sums) pin(panel_sums);
      ring.release();
      if (!cursor.taps) break;
    }

    // A lane has eight adjacent channels of every 32, for two rows of each panel.
#pragma unroll
    for (int i = 0; i < 2 * kOwnPanels; ++i) {
      const int position = lane / 4 + 8 * (i % 2), row = shuffle(rows[i / 2], position);
      if (row < 0) continue;
      float values[Columns / 32][8];
      for (int c = 0; c < Columns / 4; ++c) {
        values[c / 8][c % 8] =
            bad_rows[i / 2] >> position & 1 ? NAN : sums[i / 2][c / 2 * 4 + 2 * (i % 2) + c % 2];
      }
      p.template finish_row<32>(row, tile.n_tile * Columns + lane % 4 * 8, values);
    }
  }
}
#endif

template <typename T, int Columns>
__global__ __launch_bounds__((kConsumers + 1) * kThreads,
                             1) void implicit_gemm(const __grid_constant__ Convolution<T> p,
                                                   const __grid_constant__ Tiling tiling) {
#if CVOPS_HAS_WARPGROUPS
  extern __shared__ uint4 memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  const unsigned stages =
      aligned_start(reinterpret_cast<int*>(&header + 1) + kWarps * p.taps * kEntriesPerTap);
  const StageRing ring(header.barriers, tiling.stages, kThreads + 1, kConsumers * kWarps);
  if (shuffle(threadIdx.x / kThreads, 0) == kConsumers) {
    produce(p, tiling, header, stages, ring);
  } else {
    consume<Columns>(p, tiling, header, stages, ring);
  }
#endif
}

// The weights are packed as (N tile, tap, slab), each a swizzled image of a stage's slab. The
// output channels are permuted so that a lane's accumulators are eight adjacent channels, which it
// can store as one vector.
struct WeightLayout {
  int64_t packs;
  int padded_columns, columns, taps, slabs_per_tap;

  __device__ __forceinline__ WeightPosition position(int64_t index) const {
    const unsigned slab = index / (columns * kSlabPacks), tap = slab / slabs_per_tap;
    const int within = index - int64_t(slab) * columns * kSlabPacks, row = within / kSlabPacks;
    const int pack = swizzled_half_index(row, within % kSlabPacks) % kSlabPacks, tile = row / 8;
    return {int(tap % taps), int(slab % slabs_per_tap) * kSlabPacks + pack,
            int(tap / taps) * columns + tile / 4 * 32 + row % 8 / 2 * 8 + tile % 4 * 2 + row % 2};
  }
};

// Chooses the tile by the cycles that a stage of every tile should take. Large tiles read the
// weights less often, and small ones fill the GPU more evenly and skip more taps.
template <typename T>
Tiling choose_tiling(const Context& context, const Convolution<T>& p, int64_t busy_rows) {
  // These rates are measured, for one SM: while all SMs read from L2, and while few do.
  constexpr double kSharedBytesPerCycle = 25, kOwnBytesPerCycle = 48, kShortestStage = 300;
  constexpr double kShareOfRowsRead = 0.8, kMoreTapsPerPanel = 0.06;
  const int sms = sm_count(context);
  Tiling best{};
  double least = INFINITY;
  for (int columns = 128; columns > 0; columns -= 32) {
    for (int panels = kMaxPanels; panels > 0; --panels) {
      if (knob("PANELS", panels) != panels || knob("COLUMNS", columns) != columns) continue;
      const int n_tiles = ceil_div(p.columns, columns);
      const int64_t busy_tiles =
          ceil_div(std::max<int64_t>(busy_rows, 1), panels * kPanelSize) * n_tiles;
      const double bytes = panels * kPanelBytes * kShareOfRowsRead + 2 * columns * kSlabRowBytes;
      const double stage =
          std::max({2. * panels * columns, bytes / kOwnBytesPerCycle, kShortestStage});
      const double cycles = std::max(ceil_div(busy_tiles, sms) * stage,
                                     busy_tiles * bytes / kSharedBytesPerCycle / sms) *
                            (1 + kMoreTapsPerPanel * panels);
      if (cycles >= least) continue;
      least = cycles;
      best = {columns, panels,
              n_tiles, ceil_div(p.packs, kSlabPacks),
              0,       ceil_div(p.rows, panels * kPanelSize) * n_tiles};
    }
  }
  return best;
}

template <typename T>
void launch_gemm(const Context& context, Convolution<T> p, const Preparation<T>& preparation,
                 int64_t busy_rows) {
  Tiling tiling = choose_tiling(context, p, busy_rows);
  if (tiling.tiles > INT_MAX) reject("the result has too many rows; split the batch");
  const int fixed_bytes =
      sizeof(Header) + kWarps * p.taps * kEntriesPerTap * sizeof(int) + kAlignment;
  tiling.stages = std::min((max_shared_bytes(context) - fixed_bytes) / tiling.stage_bytes(),
                           knob("STAGES", kMaxStages));
  const int padded_columns = tiling.n_tiles * tiling.columns;
  prepare_for(context, preparation,
              WeightLayout{int64_t(padded_columns) * p.taps * tiling.slabs_per_tap * kSlabPacks,
                           padded_columns, tiling.columns, p.taps, tiling.slabs_per_tap},
              p);
  constexpr decltype(&implicit_gemm<T, 32>) kKernels[] = {
      implicit_gemm<T, 32>, implicit_gemm<T, 64>, implicit_gemm<T, 96>, implicit_gemm<T, 128>};
  launch(context, kKernels[tiling.columns / 32 - 1],
         {std::min<int64_t>(tiling.tiles, sm_count(context)), (kConsumers + 1) * kThreads,
          size_t(fixed_bytes + tiling.stages * tiling.stage_bytes())},
         p, tiling);
}

}  // namespace cvops::cuda::implicit_gemm_wgmma
