// Sparse convolution as an implicit GEMM on Hopper's wgmma, for 16-bit layers.
//
// A tile is one to four panels of 64 output rows, by 32 to 128 output channels. Each SM has one
// block, which stays for many tiles. Its four warpgroups have three roles:
//
// - The planner reads the next tile's part of the rulebook, and finds which taps it uses.
// - The producer gathers input rows and weights into a ring of stages, from one tile into the next.
// - Two consumers multiply, and store the results.
//
// The depth is cut into slabs of 32 input channels of one kernel offset (tap), and a stage is the
// next two slabs. So a width such as 96 is not padded. A row has a tap if the rulebook names an
// input row for it. A tile skips the taps that none of its rows has, and a panel those that none of
// its own has. That pays because order.cu puts rows with the same taps together.
#pragma once

#include <cmath>

#include "cuda/core/stage_ring.cuh"
#include "cuda/sparse/gemm/slabs.cuh"
#include "cuda/sparse/recompute.cuh"

namespace cvops::cuda::implicit_gemm_wgmma {

using namespace slabs;
using namespace warpgroup;
// A set of taps is a 32-bit mask, which limits their number.
constexpr int kMaxTaps = kWarpSize, kMaxPanels = 4, kMaxStages = 8, kSummaries = 4, kConsumers = 2;
// In each warpgroup, a warp serves 16 rows of every panel.
constexpr int kWarps = kThreads / kWarpSize, kWarpRows = kPanelSize / kWarps;
// A warp's rows have their entries of the rulebook in shared memory by tap, padded against bank
// conflicts.
constexpr int kEntriesPerTap = kMaxPanels * kWarpRows + 4;

// What the planner finds out about a tile. Both arrays are (panel, warp).
struct alignas(16) TileSummary {
  unsigned taps[kMaxPanels][kWarps], bad_rows[kMaxPanels][kWarps];

  __device__ __forceinline__ unsigned taps_of(int panel) const {
    const uint4 masks = *reinterpret_cast<const uint4*>(taps[panel]);
    return masks.x | masks.y | masks.z | masks.w;
  }
};

// The start of shared memory. The tile's entries follow it, and then the stages. A stage has a
// panel of input rows for each panel of the tile, and then two slabs of weights.
struct Header {
  TileSummary summaries[kSummaries];  // a ring of their own
  char summary_barriers[kSummaries * kBarrierBytesPerStage];
  char stage_barriers[kMaxStages * kBarrierBytesPerStage];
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

#if CVOPS_HAS_WARPGROUPS
// Returns the output row for this lane's position among the warp's 16 rows of a panel, or -1.
template <typename T>
__device__ __forceinline__ int row_in(const Convolution<T>& p, const Tiling& tiling,
                                      const Tiling::Tile& tile, int panel) {
  const int row = panel * kPanelSize + threadIdx.x / kWarpSize % kWarps * kWarpRows;
  return p.row_at(panel < tiling.panels ? tile.first_position + row + lane_id() % kWarpRows
                                        : p.rows);
}

// The planner and the producer pass the tile's entries back and forth by two named barriers.
enum EntriesAre { kWritten = 1, kFree };
template <EntriesAre State>
__device__ __forceinline__ void say_entries_are() {
  asm volatile("bar.arrive %0, %1;" ::"n"(int(State)), "n"(2 * kThreads) : "memory");
}
template <EntriesAre State>
__device__ __forceinline__ void wait_until_entries_are() {
  asm volatile("bar.sync %0, %1;" ::"n"(int(State)), "n"(2 * kThreads) : "memory");
}

__device__ __forceinline__ int* entries_of_warp(Header& header, int taps) {
  return reinterpret_cast<int*>(&header + 1) +
         threadIdx.x / kWarpSize % kWarps * taps * kEntriesPerTap;
}

// The planner's loop. It has a lane for each tap, and holds the next tile's entries in registers
// until the producer is done with the last one's.
template <typename T>
__device__ __forceinline__ void plan(const Convolution<T>& p, const Tiling& tiling, Header& header,
                                     StageRing summaries) {
  const int warp = threadIdx.x / kWarpSize % kWarps, lane = lane_id();
  const GatherSource in = p.gather_source();
  const int* lane_rulebook = in.rulebook + lane;
  int* lane_entries = entries_of_warp(header, p.taps) + lane * kEntriesPerTap;
  int rows[kMaxPanels];
  const auto load_rows = [&](int wave) {
    const Tiling::Tile tile = tiling.tile_in(wave);
    for (int panel = 0; panel < kMaxPanels; ++panel) rows[panel] = row_in(p, tiling, tile, panel);
  };
  load_rows(0);
  CVOPS_NO_UNROLL for (int wave = 0; tiling.tile_in(wave).exists; ++wave) {
    int entries[kMaxPanels][kWarpRows];
#pragma unroll
    for (int panel = 0; panel < kMaxPanels; ++panel) {
      for (int& entry : entries[panel]) entry = -1;
      if (panel >= tiling.panels) continue;
      for (int i = 0; i < kWarpRows; ++i) {
        const int row = shuffle(rows[panel], i);
        if (row >= 0 && lane < p.taps)
          entries[panel][i] = __ldcs(lane_rulebook + uint64_t(unsigned(row)) * unsigned(p.taps));
      }
    }
    load_rows(wave + 1);
    unsigned taps = 0, bad_rows = 0;  // Lane i has those of panel i.
    int lowest = -1;
#pragma unroll
    for (int panel = 0; panel < kMaxPanels; ++panel) {
      unsigned lowest_row = ~0u;
      for (const int entry : entries[panel])
        lowest_row = min(lowest_row, unsigned(entry)), lowest = min(lowest, entry);
      const unsigned panel_taps = ballot(lowest_row < in.in_rows);
      if (lane == panel) taps = panel_taps;
    }

    if (wave > 0) wait_until_entries_are<kFree>();
#pragma unroll
    for (int i = 0; i < kMaxPanels * kWarpRows; i += 4) {
      const int* quad = entries[i / kWarpRows] + i % kWarpRows;
      if (lane < p.taps)
        *reinterpret_cast<int4*>(lane_entries + i) = {quad[0], quad[1], quad[2], quad[3]};
    }
    if (ballot(lowest < -1) && !p.is_mirrored) {
      CVOPS_NO_UNROLL for (int i = 0; i < kMaxPanels * kWarpRows; ++i) {
        const bool is_bad = ballot(lane < p.taps && lane_entries[i] < -1);
        if (lane == i / kWarpRows) bad_rows |= is_bad << i % kWarpRows;
      }
    }
    summaries.wait_until_empty();
    TileSummary& summary = header.summaries[summaries.stage()];
    if (lane < kMaxPanels) summary.taps[lane][warp] = taps, summary.bad_rows[lane][warp] = bad_rows;
    summaries.commit_stores();
    say_entries_are<kWritten>();
  }
}

// The producer's loop. Eight lanes copy a row of a stage, four for each slab, and do so for four
// rows of each panel. Its warps take turns to copy a stage's weights too.
template <int Columns, typename T>
__device__ __forceinline__ void produce(const Convolution<T>& p, const Tiling& tiling,
                                        Header& header, unsigned stages, StageRing ring) {
  const int warp = shuffle(threadIdx.x / kWarpSize % kWarps, 0), lane = lane_id();
  const int first_row = lane / kPacks * 4, half = lane % kPacks / kSlabPacks;
  const GatherSource in = p.gather_source();
  const int* lane_entries = entries_of_warp(header, p.taps) + first_row;
  const unsigned row_bytes = shuffle(p.packs * kMaxLoadBytes, lane);  // kept in a plain register
  unsigned turn = 0;
  CVOPS_NO_UNROLL for (int wave = 0; tiling.tile_in(wave).exists; ++wave) {
    constexpr int kSlabBytes = Columns * kSlabRowBytes;
    const char* tile_weights =
        reinterpret_cast<const char*>(p.weights) +
        int64_t(tiling.tile_in(wave).n_tile) * p.taps * tiling.slabs_per_tap * kSlabBytes;
    const int first_pack =
        p.first_pack_of(tiling.tile_in(wave).n_tile * Columns) + lane % kSlabPacks;
    wait_until_entries_are<kWritten>();
    unsigned panel_taps[kMaxPanels];
    Cursor own{0};  // This is at the lane's slab of the stage.
    for (int panel = 0; panel < kMaxPanels; ++panel)
      own.taps |= panel_taps[panel] = header.summaries[wave % kSummaries].taps_of(panel);
    if (half) own = own.next(tiling.slabs_per_tap);
    do {
      const int tap = max(own.tap(), 0), pack = first_pack + own.slab * kSlabPacks;
      const unsigned in_rows = pack < p.packs ? in.in_rows : 0;
      const char* source = reinterpret_cast<const char*>(in.features + pack);
      uint4 quads[kMaxPanels];
      for (int panel = 0; panel < kMaxPanels; ++panel) {
        quads[panel] = *reinterpret_cast<const uint4*>(lane_entries + tap * kEntriesPerTap +
                                                       panel * kWarpRows);
      }
      const unsigned stage = stages + ring.stage() * tiling.stage_bytes();
      ring.wait_until_empty();
#pragma unroll
      for (int panel = 0; panel < kMaxPanels; ++panel) {
        if (panel == kMaxPanels / 2 && tiling.panels <= panel) break;
        const unsigned rows[] = {quads[panel].x, quads[panel].y, quads[panel].z, quads[panel].w};
        for (int i = 0; i < 4; ++i) {
          const int index = swizzled_index(warp * kWarpRows + first_row + i, lane % kPacks);
          cp_async_row(panel_taps[panel] & own.tap_bit(),
                       stage + index * kMaxLoadBytes + panel * kPanelBytes, source, rows[i],
                       row_bytes, rows[i] < in_rows);
        }
      }
      if (lane < kPacks && lane % kSlabPacks == 0 && turn++ % kWarps == warp) {
        ring.expect_bytes(own.taps ? kSlabBytes : 0);
        if (own.taps) {
          ring.copy_bulk(stage + tiling.panels * kPanelBytes + half * kSlabBytes,
                         tile_weights + int64_t(tap * tiling.slabs_per_tap + own.slab) * kSlabBytes,
                         kSlabBytes);
        }
      }
      ring.commit_copies();
      own = own.next(tiling.slabs_per_tap).next(tiling.slabs_per_tap);
    } while (ballot(own.taps));
    if (tiling.tile_in(wave + 1).exists) say_entries_are<kFree>();
  }
  ring.finish_copies();
}

// The loop of a consumer warpgroup, which takes every second panel of each tile.
template <int Columns, typename T>
__device__ __forceinline__ void consume(const Convolution<T>& p, const Tiling& tiling,
                                        const Header& header, unsigned stages, StageRing ring,
                                        StageRing summaries) {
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

    summaries.wait_until_full();
    const TileSummary& summary = header.summaries[summaries.stage()];
    Cursor cursor{
        __reduce_or_sync(kFullMask, summary.taps[lane / kWarps % kMaxPanels][lane % kWarps])};
    unsigned panel_taps[kOwnPanels], bad_rows[kOwnPanels];
    for (int i = 0; i < kOwnPanels; ++i) {
      const int panel = consumer + kConsumers * i;
      panel_taps[i] = __reduce_or_sync(kFullMask, summary.taps[panel][lane % kWarps]);
      bad_rows[i] = is_stale ? ~0u : summary.bad_rows[panel][warp];
    }
    summaries.release(summaries.stage());
    summaries.advance();
    for (auto& panel_sums : sums) pin(panel_sums);
    // A stage is released one turn late, so that the tensor cores work while the warps wait.
    int last_stage = -1;
    do {
      ring.wait_until_full_for_wgmma();
      const unsigned stage = stages + ring.stage() * tiling.stage_bytes();
      const uint64_t inputs = depth_along_rows(stage + consumer * kPanelBytes);
      const uint64_t weights = depth_along_rows<kSlabRowBytes>(stage + tiling.panels * kPanelBytes);
      int runs = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half, cursor = cursor.next(tiling.slabs_per_tap)) {
#pragma unroll
        for (int i = 0; i < kOwnPanels; ++i) {
          if (!(panel_taps[i] & cursor.tap_bit())) continue;
          wgmma_begin();
          for (int step = 0; step < kSlabRowBytes; step += kStepBytes) {
            wgmma<T, false>(
                sums[i], moved(inputs, kConsumers * i * kPanelBytes + half * kSlabRowBytes + step),
                moved(weights, half * Columns * kSlabRowBytes + step));
          }
          wgmma_end();
          ++runs;
        }
      }
      runs >= 2 ? wgmma_wait<2>() : runs == 1 ? wgmma_wait<1>() : wgmma_wait<0>();
      if (last_stage >= 0) ring.release_for_warp(last_stage);
      last_stage = ring.stage();
      ring.advance();
    } while (cursor.taps);
    wgmma_wait();
    for (auto& panel_sums : sums) pin(panel_sums);
    ring.release_for_warp(last_stage);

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
__global__ __launch_bounds__((kConsumers + 2) * kThreads,
                             1) void implicit_gemm(const __grid_constant__ Convolution<T> p,
                                                   const __grid_constant__ Tiling tiling) {
#if CVOPS_HAS_WARPGROUPS
  extern __shared__ uint4 memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  const unsigned stages =
      aligned_start(reinterpret_cast<int*>(&header + 1) + kWarps * p.taps * kEntriesPerTap);
  const StageRing ring(header.stage_barriers, tiling.stages, kThreads + 2, kConsumers * kWarps);
  const StageRing summaries(header.summary_barriers, kSummaries, kThreads, kConsumers * kThreads);
  // Every thread starts with 128 registers, and the consumers take those that the others give up.
  const int role = shuffle(threadIdx.x / kThreads, 0);
  if (role < kConsumers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    consume<Columns>(p, tiling, header, stages, ring, summaries);
  } else if (role == kConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    produce<Columns>(p, tiling, header, stages, ring);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    plan(p, tiling, header, summaries);
  }
#endif
}

// Chooses the tile by the time that the busiest block should take. Large tiles read the weights
// less often, and small ones fill the GPU more evenly.
template <typename T>
Tiling choose_tiling(const Context& context, const Convolution<T>& p, int64_t busy_rows) {
  // The cycles of a stage, as measured on an H100.
  constexpr double kPerStage = 500, kPerPanel = 40, kPerPanelAndColumn = 1.9;
  Tiling best{};
  double least = INFINITY;
  for (int columns = 128; columns > 0; columns -= 32) {
    // With groups a narrower tile has fewer slabs, but each tile costs about one slab more.
    const int slabs_per_tap = ceil_div(p.band_packs(columns), kSlabPacks);
    for (int panels = kMaxPanels; panels > 0; --panels) {
      const int n_tiles = ceil_div(p.columns, columns);
      const double waves =
          ceil_div(busy_rows + 1, panels * kPanelSize) * double(n_tiles) / sm_count(context);
      // After a few waves, the light tiles of the last one even out the blocks' shares.
      const double cycles = (waves < 2 ? std::ceil(waves) : waves) *
                            (kPerStage + panels * (kPerPanel + kPerPanelAndColumn * columns)) *
                            (slabs_per_tap + 1);
      if (cycles >= least) continue;
      least = cycles;
      best = {columns,       panels, n_tiles,
              slabs_per_tap, 0,      ceil_div(p.rows, panels * kPanelSize) * n_tiles};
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
  tiling.stages =
      std::min((max_shared_bytes(context) - fixed_bytes) / tiling.stage_bytes(), kMaxStages);
  prepare_for(context, preparation,
              WeightLayout(tiling.n_tiles, tiling.columns, p.taps, tiling.slabs_per_tap, 8), p);
  constexpr decltype(&implicit_gemm<T, 32>) kKernels[] = {
      implicit_gemm<T, 32>, implicit_gemm<T, 64>, implicit_gemm<T, 96>, implicit_gemm<T, 128>};
  launch(context, kKernels[tiling.columns / 32 - 1],
         {std::min<int64_t>(tiling.tiles, sm_count(context)), (kConsumers + 2) * kThreads,
          size_t(fixed_bytes + tiling.stages * tiling.stage_bytes())},
         p, tiling);
  separate_groups(context, p, preparation.weights, tiling.columns);
}

}  // namespace cvops::cuda::implicit_gemm_wgmma
