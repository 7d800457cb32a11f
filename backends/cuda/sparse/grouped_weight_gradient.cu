// The gradients of the weights and the bias of a sparse convolution with narrow groups.
//
// As in grouped.cu, a lane owns one pack (16 bytes of input channels) and one of the outputs that
// each group has. Such a pair is a column here. A block takes a few columns and 32 taps through
// many tiles of rows. It stages a tile's rulebook entries and output gradients in shared memory.
// Each warp then lists the pairs of its own taps, gathers their inputs, and keeps the sums in
// registers. `add_splits` adds the blocks' sums in a fixed order, so the result is deterministic.
#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kTapsPerWarp = kWarpSize / kWarps;
constexpr int kTileRows = 128, kRowsPerWarp = kTileRows / kWarps;
constexpr int kMaxLanes = 16, kResidentBlocks = 3;
constexpr int kSteps = 4;  // the gathers that a lane has in flight

template <typename T>
constexpr int kWidth = kMaxLoadBytes / sizeof(T);

template <typename T>
struct Params {
  const T *features, *grad;
  const int *rulebook, *order;
  Working<T>* sums;  // (split, tap, column, channel of the pack), with the bias as one more tap
  int64_t rows, columns;
  unsigned in_rows;
  unsigned in_bytes, out_stride;  // the lengths of the padded rows
  int taps, groups, inputs, outputs;
  FastDivisor by_inputs;
  int lanes;  // the columns of a block, which are a power of two
  int slabs, tap_chunks, splits;
  bool has_bias;
};

struct Tile {
  int in_rows[kWarpSize][kTileRows + 1];  // The padding avoids bank conflicts in the transpose.
  uint2 pairs[kWarps][kTileRows];  // those of a warp's current tap, as (input row, row of the tile)
  // The gradients follow, as (row, column of the block), with a last row of zeros.
};

// Returns the gradient that each channel of a column meets in one row.
template <typename T>
__device__ __forceinline__ uint4 gradient_of_column(const Params<T>& p, const T* row, int pack,
                                                    int output) {
  alignas(kMaxLoadBytes) T values[kWidth<T>];
  for (int c = 0; c < kWidth<T>; ++c) {
    const int group = unsigned(pack * kWidth<T> + c) / p.by_inputs;
    values[c] = __ldg(row + min(group, p.groups - 1) * p.outputs + output);
  }
  return *reinterpret_cast<uint4*>(values);
}

// Lists the pairs among a tap's entries in the tile, and returns their number. Up to a
// multiple of `multiple`, a power of two, it pads the list with pairs of the row of zeros.
__device__ __forceinline__ int list_pairs(const int* in_rows, unsigned limit, int tile_rows,
                                          int multiple, uint2* pairs) {
  unsigned entries[kTileRows / kWarpSize];
  for (int i = 0; i < kTileRows / kWarpSize; ++i) entries[i] = in_rows[i * kWarpSize + lane_id()];
  __syncwarp();
  int count = 0;
  for (int i = 0; i < kTileRows / kWarpSize; ++i) {
    const unsigned row = i * kWarpSize + lane_id();
    const bool is_pair = (entries[i] < limit) & (row < tile_rows);
    const unsigned paired = ballot(is_pair);
    if (is_pair) pairs[count + __popc(paired & lanemask_lt())] = {entries[i], row};
    count += __popc(paired);
  }
  CVOPS_NO_UNROLL for (int i = lane_id(); i < (-count & (multiple - 1)); i += kWarpSize) {
    pairs[count + i] = {0, kTileRows};
  }
  __syncwarp();
  return count;
}

// Adds the products of `Steps` pairs, which start at `first` and lie `stride` apart. All their
// gathers are in flight together, which a branch between them would prevent.
template <int Steps, typename T>
__device__ __forceinline__ void add_products(const Params<T>& p, const char* features,
                                             const uint4* gradients, const uint2* first, int stride,
                                             Working<T> (&sums)[kWidth<T>]) {
  using P = Pack<T, kWidth<T>>;
  P x[Steps];
  unsigned rows[Steps];
  for (int i = 0; i < Steps; ++i) {
    const uint2 pair = first[i * stride];
    const char* source = features + uint64_t(pair.x) * p.in_bytes;
    x[i] = P::load_if(pair.y < kTileRows, reinterpret_cast<const T*>(source)), rows[i] = pair.y;
  }
  for (int i = 0; i < Steps; ++i) {
    const P upstream{gradients[rows[i] * p.lanes]};
    for (int c = 0; c < kWidth<T>; ++c) sums[c] += x[i][c] * upstream[c];
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void sum_products(
    const __grid_constant__ Params<T> p) {
  using A = Working<T>;
  extern __shared__ uint4 memory[];
  Tile& tile = *reinterpret_cast<Tile*>(memory);
  uint4* gradients = memory + sizeof(Tile) / sizeof(uint4);
  // The shuffle tells the compiler that all lanes have the same value, and so branch together.
  const int warp = shuffle(threadIdx.x / kWarpSize, 0), lane = lane_id();
  const int slot = lane % p.lanes, team = lane / p.lanes, teams = kWarpSize / p.lanes;
  const int first_tap = blockIdx.x / p.slabs % p.tap_chunks * kWarpSize,
            split = blockIdx.x / p.slabs / p.tap_chunks;
  const int64_t first_column = int64_t(blockIdx.x % p.slabs) * p.lanes,
                column = first_column + slot;
  const bool has_column = column < p.columns;
  // A lane with no column reads the last one, and its sums are never stored.
  const int pack = min(column, p.columns - 1) / p.outputs, output = column % p.outputs;
  const char* features = reinterpret_cast<const char*>(p.features + pack * kWidth<T>);

  // Beyond the last row and the last tap, a tile repeats them. Those entries are never listed.
  const auto row_in_tile = [&](int64_t first) -> unsigned {
    const int position = min(first + warp * kRowsPerWarp + lane % kRowsPerWarp, p.rows - 1);
    return p.order ? __ldg(p.order + position) : position;
  };
  unsigned next_row = row_in_tile(int64_t(split) * kTileRows);
  if (threadIdx.x < p.lanes) gradients[kTileRows * p.lanes + threadIdx.x] = {};
  A sums[kTapsPerWarp][kWidth<T>] = {}, bias_sum = 0;
  CVOPS_NO_UNROLL for (int64_t first = int64_t(split) * kTileRows; first < p.rows;
                       first += int64_t(p.splits) * kTileRows) {
    const int tile_rows = min(p.rows - first, int64_t(kTileRows));
    const unsigned out_row = next_row;
    next_row = row_in_tile(first + int64_t(p.splits) * kTileRows);
    const int* entries = p.rulebook + min(first_tap + lane, p.taps - 1);
    __syncthreads();
    for (int i = 0; i < kRowsPerWarp; ++i) {
      const uint64_t offset = uint64_t(shuffle(out_row, i)) * unsigned(p.taps * sizeof(int));
      __pipeline_memcpy_async(&tile.in_rows[lane][warp * kRowsPerWarp + i],
                              reinterpret_cast<const char*>(entries) + offset, sizeof(int));
    }
    CVOPS_NO_UNROLL for (int i = team; i - team < kRowsPerWarp; i += teams) {
      const unsigned row = shuffle(out_row, i);
      if (i >= kRowsPerWarp) continue;
      uint4* target = gradients + (warp * kRowsPerWarp + i) * p.lanes + slot;
      const T* source = p.grad + uint64_t(row) * p.out_stride;
      if (warp * kRowsPerWarp + i >= tile_rows || !has_column) {
        *target = {};
      } else if (p.inputs == 1 && p.outputs == 1) {
        __pipeline_memcpy_async(target, source + pack * kWidth<T>, sizeof(uint4));
      } else {
        *target = gradient_of_column(p, source, pack, output);
      }
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();

#pragma unroll
    for (int t = 0; t < kTapsPerWarp; ++t) {
      const int tap = t * kWarps + warp;
      if (first_tap + tap >= p.taps) break;
      const int half_round = kSteps / 2 * teams;
      int left = list_pairs(tile.in_rows[tap], p.in_rows, tile_rows, half_round, tile.pairs[warp]);
      const uint2* next = tile.pairs[warp] + team;
      CVOPS_NO_UNROLL for (; left > half_round; left -= 2 * half_round, next += 2 * half_round) {
        add_products<kSteps>(p, features, gradients + slot, next, teams, sums[t]);
      }
      if (left > 0) add_products<kSteps / 2>(p, features, gradients + slot, next, teams, sums[t]);
    }
    // The block's channels divide its threads, so a thread meets the same channel in each step.
    if (first_tap == 0 && p.has_bias) {
#pragma unroll 4
      for (int i = threadIdx.x; i < kTileRows * p.lanes * kWidth<T>; i += kThreads)
        bias_sum += A(reinterpret_cast<const T*>(gradients)[i]);
    }
  }

  const int64_t tap_size = p.columns * kWidth<T>;
  A* target = p.sums + int64_t(split) * (p.taps + 1) * tap_size + first_column * kWidth<T>;
  CVOPS_NO_UNROLL for (int step = p.lanes; step < kWarpSize; step *= 2) {
    for (auto& tap_sums : sums) {
      for (A& sum : tap_sums) sum += __shfl_xor_sync(kFullMask, sum, step);
    }
  }
  for (int t = 0; t < kTapsPerWarp; ++t) {
    const int tap = first_tap + t * kWarps + warp;
    if (tap >= p.taps || team > 0 || !has_column) continue;
    struct alignas(kMaxLoadBytes) LaneSums {
      A values[kWidth<T>];
    } own;
    for (int c = 0; c < kWidth<T>; ++c) own.values[c] = sums[t][c];
    reinterpret_cast<LaneSums*>(target + tap * tap_size)[slot] = own;
  }
  if (first_tap > 0 || !p.has_bias) return;
  A* bias_sums = reinterpret_cast<A*>(memory);
  __syncthreads();
  bias_sums[threadIdx.x] = bias_sum;
  __syncthreads();
  const int channels = p.lanes * kWidth<T>;
  if (threadIdx.x >= channels || first_column + threadIdx.x / kWidth<T> >= p.columns) return;
  CVOPS_NO_UNROLL for (int i = threadIdx.x + channels; i < kThreads; i += channels) bias_sum +=
      bias_sums[i];
  target[p.taps * tap_size + threadIdx.x] = bias_sum;
}

// Each lane takes one weight or bias, and a block's warps share the splits.
template <typename T>
__global__ __launch_bounds__(kWarpSize* kWarpSize) void add_splits(
    const __grid_constant__ Params<T> p, T* grad_weight, T* grad_bias) {
  __shared__ Working<T> warp_sums[kWarpSize][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize, lane = lane_id();
  const int out_channels = p.groups * p.outputs;
  const int64_t i = int64_t(blockIdx.x) * kWarpSize + lane, line = i / out_channels,
                weights = int64_t(p.taps) * p.inputs * out_channels,
                tap_size = p.columns * kWidth<T>;
  const int out_channel = i - line * out_channels, tap = line / p.inputs;
  const int channel = out_channel / p.outputs * p.inputs + (line - int64_t(tap) * p.inputs);
  const int64_t column = int64_t(channel / kWidth<T>) * p.outputs + out_channel % p.outputs;
  const Working<T>* partials = p.sums + tap * tap_size + column * kWidth<T> + channel % kWidth<T>;
  const bool exists = i < weights + (grad_bias ? out_channels : 0);
  Working<T> sum = 0;
#pragma unroll 8
  for (int split = warp; split < (exists ? p.splits : 0); split += warps)
    sum += __ldg(partials + split * ((p.taps + 1) * tap_size));
  warp_sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || !exists) return;
  for (int other = 1; other < warps; ++other) sum += warp_sums[other][lane];
  (i < weights ? grad_weight[i] : grad_bias[out_channel]) = T(sum);
}

// For G groups of I inputs and O outputs each, computes `grad_weight` (K, I, G, O) and `grad_bias`
// (G * O) from `features` (N, G * I), `grad` (M, G * O) and `rulebook` (M, K). All are contiguous,
// and the rows of `features` and `grad` are padded to whole, aligned packs. I is at least 1.
// `order` is a permutation of the M rows, in which to visit them.
CVOPS_KERNEL(sparse_grouped_weight_gradient, const Context& context, Arg<kFloat, 2> features,
             Arg<kSame, 2> grad, Arg<kInt32, 2> rulebook, OptionalArg<kInt32, 1> order,
             Arg<kSame, 4> grad_weight, OptionalArg<kSame, 1> grad_bias) {
  if (grad_weight.numel() == 0) return;
  const int taps = rulebook.sizes[1], inputs = grad_weight.sizes[1], outputs = grad_weight.sizes[3];
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const int64_t rows = rulebook.sizes[0], columns = features.sizes[1] / kWidth<T> * outputs;
    const int lanes = std::min<int64_t>(int64_t(1) << bits_for(columns - 1), kMaxLanes);
    const int slabs = ceil_div(columns, lanes), tap_chunks = ceil_div(taps, kWarpSize);
    // One wave of blocks writes the fewest partial sums. But the chunks of a large kernel's taps
    // have very unequal shares of the pairs, so there several waves balance the load.
    constexpr int kMostWaves = 8, kFewestTilesPerBlock = 6;
    const int64_t blocks_per_split = int64_t(slabs) * tap_chunks, tiles = ceil_div(rows, kTileRows),
                  wave = sm_count(context) * kResidentBlocks;
    const int64_t waves =
        std::clamp<int64_t>(tiles * blocks_per_split / (wave * kFewestTilesPerBlock), 1,
                            tap_chunks > 1 ? kMostWaves : 1);
    const int splits = std::min(std::max<int64_t>(wave * waves / blocks_per_split, 1), tiles);
    Tensor sums = Tensor::dense(working_dtype(grad.dtype), {splits, taps + 1, columns, kWidth<T>});
    context.allocate({&sums});
    const Params<T> p{features.data<T>(),
                      grad.data<T>(),
                      rulebook.data<int>(),
                      order.data<int>(),
                      sums.data<Working<T>>(),
                      rows,
                      columns,
                      unsigned(features.sizes[0]),
                      unsigned(features.sizes[1] * sizeof(T)),
                      unsigned(grad.sizes[1]),
                      taps,
                      int(grad_weight.sizes[2]),
                      inputs,
                      outputs,
                      FastDivisor(inputs),
                      lanes,
                      slabs,
                      tap_chunks,
                      splits,
                      bool(grad_bias)};
    launch(context, sum_products<T>,
           {splits * blocks_per_split, kThreads,
            sizeof(Tile) + (kTileRows + 1) * lanes * sizeof(uint4)},
           p);
    const int warps = std::clamp(splits / 8, 1, kWarpSize);
    launch(context, add_splits<T>,
           {ceil_div(grad_weight.numel() + grad_bias.numel(), kWarpSize), warps * kWarpSize}, p,
           grad_weight.data<T>(), grad_bias.data<T>());
  });
}

}  // namespace
}  // namespace cvops::cuda
