// A warp makes 32 output rows of some columns. Its lanes gather their parts of the input rows
// straight into the registers that tensor cores read, and it passes over taps that none of its rows
// has.
#pragma once

#include "cuda/core/tensor_cores.cuh"
#include "cuda/sparse/convolution.cuh"

namespace cvops::cuda::by_warps {

// A step has a pack of 16 bytes from each of a row's four lanes. If rows have only one or two
// packs, it spans four or two taps.
struct Steps {
  int packs, taps_a_step, steps_a_tap;

  explicit Steps(int packs)
      : packs(packs),
        taps_a_step(packs == 1   ? 4
                    : packs == 2 ? 2
                                 : 1),
        steps_a_tap(ceil_div(packs, 4)) {}
  __device__ __forceinline__ int later_taps(int quarter) const { return quarter * taps_a_step / 4; }
  __device__ __forceinline__ int first_pack(int quarter) const {
    return quarter & (3 >> taps_a_step / 2);
  }
  CVOPS_INLINE int64_t before(int tap) const {
    return int64_t(tap >> taps_a_step / 2) * steps_a_tap;
  }
};

template <typename T>
struct Problem : Convolution<T> {
  Weights<T> unpacked;
  Steps steps;
  const uint4* weights;
  int64_t steps_a_slab;
  int slabs, slabs_a_block;
};

// As (slab of columns, step, tile of 8 columns, lane). Columns are dealt so that a lane's are
// adjacent.
template <typename T>
void pack_weights(const Context& context, Weights<T> weights, Problem<T> p, int tiles,
                  uint4* packed) {
  for_each(context, p.slabs * p.steps_a_slab, tiles * kWarpSize,
           [=] __device__(int64_t slab_and_step, int i) {
    const int slab = slab_and_step / p.steps_a_slab, step = slab_and_step % p.steps_a_slab;
    const int tile = i / kWarpSize, group = i % kWarpSize / 4, quarter = i % 4;
    packed[slab_and_step * tiles * kWarpSize + i] =
        weights.pack(step / p.steps.steps_a_tap * p.steps.taps_a_step + p.steps.later_taps(quarter),
                     step % p.steps.steps_a_tap * 4 + p.steps.first_pack(quarter),
                     (slab * 4 + group / 2) * 2 * tiles + 2 * tile + group % 2);
  });
}

// A lane's rows are g + 8 i, and sums[i / 2][tile] is in the order of tensor_cores.cuh.
// If IsLoaded, `loaded` is this lane's part of the weights.
template <typename T, bool IsLoaded, int Tiles>
__device__ __forceinline__ void take_step(Working<T> (&sums)[2][Tiles][4], const uint4 (&rows)[4],
                                          const uint4* weights, const uint4 (&loaded)[Tiles]) {
  const int lane = lane_id();
  if constexpr (kHasTensorCores<T>) {
    MmaOperand<T> left[4][4];
    for (int i = 0; i < 4; ++i)
      left[i][0] = rows[i].x, left[i][1] = rows[i].y, left[i][2] = rows[i].z,
      left[i][3] = rows[i].w;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const uint4 pack = IsLoaded ? loaded[tile] : __ldg(weights + tile * kWarpSize + lane);
      const MmaOperand<T> column[] = {pack.x, pack.y, pack.z, pack.w};
      for (int i = 0; i < 2; ++i) mma(sums[i][tile], left[2 * i], left[2 * i + 1], column);
    }
  } else {
    using P = Pack<T, kMaxLoadBytes / sizeof(T)>;
    CVOPS_ROLLED for (int quarter = 0; quarter < 4; ++quarter) {
      const auto of_owner = [&](unsigned word) { return shuffle(word, lane / 4 * 4 + quarter); };
      P left[4];
      for (int i = 0; i < 4; ++i)
        left[i] = {
            {of_owner(rows[i].x), of_owner(rows[i].y), of_owner(rows[i].z), of_owner(rows[i].w)}};
#pragma unroll
      for (int c = 0; c < 2 * Tiles; ++c) {
        const P column{__ldg(weights + c / 2 * kWarpSize + (lane % 4 * 2 + c % 2) * 4 + quarter)};
        for (int i = 0; i < 4; ++i) {
          for (int k = 0; k < kMaxLoadBytes / sizeof(T); ++k)
            sums[i / 2][c / 2][i % 2 * 2 + c % 2] += left[i][k] * column[k];
        }
      }
    }
  }
}

constexpr int kWarps = 4, kSplitWarps = 8, kTableStride = kWarpSize + 1;

// Leaves the sums of all warps with the first.
template <typename A, int Count>
__device__ __forceinline__ void add_up_warps(A (&sums)[2][Count][4], void* room) {
  static_assert(sizeof(sums) / 2 <= kTableStride * sizeof(int));
  A* own = static_cast<A*>(room) + lane_id();
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (auto& half : sums) {
    __syncthreads();
    if (warp > 0) {
      for (int i = 0; i < 4 * Count; ++i)
        own[((warp - 1) * 4 * Count + i) * kWarpSize] = half[i / 4][i % 4];
    }
    __syncthreads();
    CVOPS_ROLLED for (int other = 0; other < kSplitWarps - 1 && warp == 0; ++other) {
      for (int i = 0; i < 4 * Count; ++i)
        half[i / 4][i % 4] += own[(other * 4 * Count + i) * kWarpSize];
    }
  }
}

// 3xTF32 gives NaN where an operand is infinite, or so large that it rounds to infinity. So a
// float32 result that came out as NaN is worked out again, by plain multiply-adds.
__device__ __forceinline__ void redo_nan(const Problem<float>& p, int64_t row, int column) {
  float* result = p.output + row * p.columns + column;
  if (column >= p.columns || !isnan(*result)) return;
  const Gathered& in = p.gathered();
  float sum = p.bias ? p.bias[column] : 0;
  CVOPS_ROLLED for (int tap = 0; tap < p.taps && !isnan(sum); ++tap) {
    const int source = in.table[row * p.taps + tap];
    if (source < -1 && !p.is_mirrored) return;
    if (unsigned(source) >= in.sources) continue;
    const auto* inputs = reinterpret_cast<const float*>(in.features + int64_t(source) * p.packs);
    CVOPS_ROLLED for (int k = 0; k < p.unpacked.depth; ++k) sum =
        fmaf(inputs[k], p.unpacked.at(tap, k, column), sum);
  }
  *result = sum;
}

// float32's halves need the registers of a fourth block. If IsSplit, a block's warps share their
// rows and columns, and take turns at each tap's steps.
template <typename T, int Tiles, bool IsSplit>
__global__ __launch_bounds__((IsSplit ? kSplitWarps : kWarps) * kWarpSize,
                             IsSplit      ? 2
                             : Tiles == 2 ? 6
                             : Tiles * sizeof(T) < 32
                                 ? 4
                                 : 3) void convolve(const __grid_constant__ Problem<T> p) {
  __shared__ alignas(8) int tables[(IsSplit ? kSplitWarps : kWarps) * kWarpSize * kTableStride];
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), group = lane / 4, quarter = lane % 4;
  const int across = ceil_div(p.slabs, p.slabs_a_block),
            down = IsSplit ? 1 : kWarps / p.slabs_a_block;
  const int slab = blockIdx.x % across * p.slabs_a_block + (IsSplit ? 0 : warp / down);
  const int64_t place = (int64_t(blockIdx.x / across) * down + warp % down) * kWarpSize + lane;
  const int first_step = IsSplit ? warp : 0;
  if (place - lane >= p.rows) return;
  const Gathered& in = p.gathered();
  const int own_row = p.row_at(place);
  if (IsSplit && !ballot(own_row >= 0)) return;
  int* table = tables + warp * kWarpSize * kTableStride;
  const int* sources = table + group * kTableStride + p.steps.later_taps(quarter);
  const int first_pack = p.steps.first_pack(quarter);

  Working<T> sums[2][Tiles][4] = {};
  unsigned bad_rows = 0;
  for (int first_tap = 0; first_tap < p.taps; first_tap += kWarpSize) {
    bool is_used = false;
    __syncwarp();
#pragma unroll 16
    for (int i = 0; i < kWarpSize; ++i) {
      const int row = shuffle(own_row, i), tap = first_tap + lane;
      const int source =
          row >= 0 && tap < p.taps ? __ldcs(in.table + int64_t(row) * p.taps + tap) : -1;
      table[i * kTableStride + lane] = source;
      is_used |= unsigned(source) < in.sources, bad_rows |= unsigned(source < -1) << i;
    }
    __syncwarp();
    unsigned taps = ballot(is_used);
    if (p.steps.taps_a_step > 1) taps = (taps | taps >> 1) & 0x55555555;
    if (p.steps.taps_a_step > 2) taps = (taps | taps >> 2) & 0x11111111;

    // Each step's rows are asked for one step ahead, and if no other warp shares them its weights.
    uint4 next[4], next_loaded[Tiles] = {};
    const uint4* next_weights;
    int step = first_step;
    const auto ask = [&] {
      const int tap = __ffs(taps) - 1, pack = 4 * step + first_pack;
      for (int i = 0; i < 4; ++i) {
        const unsigned source = sources[8 * i * kTableStride + tap];
        const auto* address = reinterpret_cast<const float*>(
            in.features + pack + uint64_t(source) * unsigned(p.steps.packs));
        next[i] =
            Pack<float, 4>::load_if(source < in.sources && pack < p.steps.packs, address).word;
      }
      next_weights = p.weights + (slab * p.steps_a_slab + p.steps.before(first_tap + tap) + step) *
                                     Tiles * kWarpSize;
      for (int i = 0; i < Tiles && IsSplit; ++i)
        next_loaded[i] = __ldg(next_weights + i * kWarpSize + lane);
      if ((step += IsSplit ? kSplitWarps : 1) >= p.steps.steps_a_tap)
        step = first_step, taps &= taps - 1;
    };
    if (!taps || first_step >= p.steps.steps_a_tap) continue;
    ask();
    CVOPS_ROLLED for (bool has_more = true; has_more;) {
      const uint4 rows[] = {next[0], next[1], next[2], next[3]}, *weights = next_weights;
      uint4 loaded[Tiles];
      for (int i = 0; i < Tiles; ++i) loaded[i] = next_loaded[i];
      if ((has_more = taps)) ask();
      take_step<T, IsSplit>(sums, rows, weights, loaded);
    }
  }

  if constexpr (IsSplit) {
    add_up_warps(sums, tables);
    if (warp > 0) return;
  }
  if (ballot(bad_rows)) {
    for (int step = 1; step < kWarpSize; step *= 2)
      bad_rows |= __shfl_xor_sync(kFullMask, bad_rows, step);
    if (p.is_mirrored) bad_rows = 0;
  }
  const int first = (slab * 4 + quarter) * 2 * Tiles;
  Working<T> biases[2 * Tiles] = {}, total = 0;
  for (int c = 0; c < 2 * Tiles && p.bias; ++c)
    biases[c] = Working<T>(p.bias[min(first + c, p.columns - 1)]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = shuffle(own_row, group + 8 * i);
    Working<T> values[2 * Tiles];
    for (int c = 0; c < 2 * Tiles; ++c)
      values[c] =
          bad_rows >> (group + 8 * i) & 1 ? NAN : sums[i / 2][c / 2][i % 2 * 2 + c % 2] + biases[c];
    if (row >= 0) store_columns(p.output + int64_t(row) * p.columns, first, p.columns, values);
    for (const Working<T> value : values) total += value;
  }
  if constexpr (kUses3xTf32<T>) {
    if (!ballot(isnan(total))) return;
    CVOPS_ROLLED for (int i = 0; i < 4 * 2 * Tiles; ++i) {
      const int row = shuffle(own_row, group + 8 * (i % 4));
      if (row >= 0) redo_nan(p, row, first + i / 4);
    }
  }
}

template <int Tiles, bool IsSplit = false, typename T>
void run(const Context& context, const Convolution<T>& convolution, Weights<T> weights) {
  const Steps steps(convolution.packs);
  Problem<T> p{convolution,
               weights,
               steps,
               nullptr,
               steps.before(convolution.taps + steps.taps_a_step - 1),
               ceil_div(convolution.columns, 8 * Tiles)};
  p.slabs_a_block = IsSplit || p.slabs % 2 ? 1 : 2;
  Tensor packed =
      Tensor::dense(Dtype::uint8, {p.slabs * p.steps_a_slab * Tiles * kWarpSize * kMaxLoadBytes});
  context.allocate({&packed});
  pack_weights(context, weights, p, Tiles, packed.data<uint4>());
  p.weights = packed.data<uint4>();
  const int64_t blocks = ceil_div(p.rows, (IsSplit ? 1 : kWarps / p.slabs_a_block) * kWarpSize) *
                         (p.slabs / p.slabs_a_block);
  launch(context, convolve<T, Tiles, IsSplit>,
         {blocks, (IsSplit ? kSplitWarps : kWarps) * kWarpSize}, p);
}

}  // namespace cvops::cuda::by_warps
