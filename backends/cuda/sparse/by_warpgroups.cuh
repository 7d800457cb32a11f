// For wide 16-bit layers on Hopper. A block gathers the input rows of a tap into shared memory, a
// few stages ahead. Each warpgroup makes 64 output rows, and passes over the taps that none of
// those has.
#pragma once

#include "cuda/core/warpgroup.cuh"
#include "cuda/sparse/convolution.cuh"

namespace cvops::cuda::by_warpgroups {

using namespace warpgroup;
constexpr int kMaxTaps = kWarpSize, kStages = 3;

// `weights` is (slab of Columns columns, tap, stage), each in panels.
template <typename T, int Columns, int Groups = Columns / kSide>
__global__ __launch_bounds__(Groups* kThreads,
                             4 / Groups) void convolve(const __grid_constant__ Convolution<T> p,
                                                       const uint4* weights) {
#if CVOPS_HAS_WARPGROUPS
  constexpr int kStageBytes = 2 * Groups * kPanelBytes, kPacksAStage = Columns * kPacks;
  extern __shared__ uint4 memory[];
  unsigned* masks = reinterpret_cast<unsigned*>(memory);
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  int* table = reinterpret_cast<int*>(masks + 4 * Groups) + warp * 16 * p.taps;
  const unsigned stages = aligned_start(masks + 4 * Groups + Groups * kSide * p.taps);
  const int slabs = ceil_div(p.columns, Columns), slab = blockIdx.x % slabs,
            depth = ceil_div(p.packs, kPacks);
  const Gathered& in = p.gathered();
  const int own_row =
      p.row_at(int64_t(blockIdx.x / slabs) * Groups * kSide + warp * 16 + lane % 16);

  int sources[16];
  for (int i = 0; i < 16; ++i) {
    const int row = shuffle(own_row, i);
    sources[i] = row >= 0 && lane < p.taps ? __ldcs(in.table + int64_t(row) * p.taps + lane) : -1;
  }
  bool is_used = false;
  unsigned bad_rows = 0;
  for (int i = 0; i < 16; ++i) {
    if (lane < p.taps) table[i * p.taps + lane] = sources[i];
    is_used |= unsigned(sources[i]) < in.sources, bad_rows |= unsigned(sources[i] < -1) << i;
  }
  bad_rows = p.is_mirrored ? 0 : __reduce_or_sync(kFullMask, bad_rows);
  masks[warp] = ballot(is_used);
  __syncthreads();
  const unsigned of_a_warp = masks[lane % (4 * Groups)];
  const unsigned block_taps = __reduce_or_sync(kFullMask, of_a_warp);
  const unsigned group_taps = __reduce_or_sync(kFullMask, lane / 4 == warp / 4 ? of_a_warp : 0);

  struct Cursor {
    unsigned taps;
    int part = 0, stage = 0;
    __device__ void advance(int depth) {
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (++part == depth) part = 0, taps &= taps - 1;
    }
  } copied{block_taps}, multiplied{block_taps};
  const auto copy_next = [&] {
    if (copied.taps) {
      const int tap = __ffs(copied.taps) - 1, pack = copied.part * kPacks + lane % kPacks;
      const unsigned stage = stages + copied.stage * kStageBytes;
      for (int i = 0; i < 4 && group_taps >> tap & 1; ++i) {
        const int row = 4 * i + lane / kPacks;
        const unsigned source = table[row * p.taps + tap];
        const bool exists = source < in.sources && pack < p.packs;
        cp_async(stage + place_of(warp * 16 + row, lane % kPacks) * 16,
                 in.features + (exists ? uint64_t(source) * unsigned(p.packs) + pack : 0), exists);
      }
      const uint4* own = weights +
                         ((int64_t(slab) * p.taps + tap) * depth + copied.part) * kPacksAStage +
                         threadIdx.x;
      for (int i = 0; i < kPacksAStage; i += Groups * kThreads)
        cp_async(stage + Groups * kPanelBytes + (i + threadIdx.x) * 16, own + i, true);
      copied.advance(depth);
    }
    cp_async_commit();
  };

  float sums[Columns / 2] = {};
  CVOPS_ROLLED for (int i = 1; i < kStages; ++i) copy_next();
  CVOPS_ROLLED for (; multiplied.taps; multiplied.advance(depth)) {
    cp_async_wait<kStages - 2>();
    const unsigned stage = stages + multiplied.stage * kStageBytes;
    if (group_taps & multiplied.taps & -multiplied.taps) {
      wgmma_async<T, false>(sums, stage + warp / 4 * kPanelBytes, stage + Groups * kPanelBytes);
      copy_next();
      wgmma_wait(sums);
    } else {
      copy_next();
    }
  }

#pragma unroll
  for (int tile = 0; tile < Columns / 8; tile += 4) {
    const int first = slab * Columns + tile * 8 + lane % 4 * 8;
    float biases[8] = {};
    for (int c = 0; c < 8 && p.bias; ++c) biases[c] = float(p.bias[min(first + c, p.columns - 1)]);
    for (int half = 0; half < 2; ++half) {
      const int place = lane / 4 + 8 * half, row = shuffle(own_row, place);
      float values[8];
      for (int c = 0; c < 8; ++c)
        values[c] =
            bad_rows >> place & 1 ? NAN : sums[(tile + c / 2) * 4 + 2 * half + c % 2] + biases[c];
      if (row >= 0) store_columns(p.output + int64_t(row) * p.columns, first, p.columns, values);
    }
  }
#endif
}

// Columns are dealt so that a lane has eight adjacent ones.
template <typename T>
const uint4* packed(const Context& context, Weights<T> weights, int depth, int columns) {
  const int64_t stages = ceil_div(weights.columns, columns) * weights.taps * depth;
  Tensor panels = Tensor::dense(Dtype::uint8, {stages * columns * kRowBytes});
  context.allocate({&panels});
  for_each(context, stages, columns * kPacks,
           [=, target = panels.data<uint4>()] __device__(int64_t stage, int i) {
    const int row = i / kPacks, tile = row / 8, slab = stage / depth / weights.taps;
    const int column = slab * columns + tile / 4 * 32 + row % 8 / 2 * 8 + tile % 4 * 2 + row % 2;
    target[stage * columns * kPacks + place_of(row, i % kPacks)] =
        weights.pack(stage / depth % weights.taps, stage % depth * kPacks + i % kPacks, column);
  });
  return panels.data<uint4>();
}

template <int Columns, typename T>
void run(const Context& context, const Convolution<T>& p, Weights<T> weights) {
  constexpr int kGroups = Columns / kSide;
  const size_t bytes = kStages * 2 * kGroups * kPanelBytes + kAlignment +
                       kGroups * (4 + kSide * p.taps) * sizeof(int);
  launch(
      context, convolve<T, Columns>,
      {ceil_div(p.rows, kGroups * kSide) * ceil_div(p.columns, Columns), kGroups * kThreads, bytes},
      p, packed(context, weights, ceil_div(p.packs, kPacks), Columns));
}

}  // namespace cvops::cuda::by_warpgroups
