// For each tap, the product of the pairs' features and gradients. A warp, or on Hopper a block,
// takes a square of the weights over a share of one tap's pairs. The shares' sums are added in a
// fixed order.
#include <algorithm>

#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/tensor_cores.cuh"
#include "cuda/core/warpgroup.cuh"
#include "cuda/sparse/lists.cuh"

namespace cvops::cuda {
namespace {

template <typename T>
struct Problem {
  const T *features, *grad;
  int inputs, outputs;  // the rows' lengths, which are whole packs
  Lists lists;
  Working<T>* sums;  // (share, inputs, outputs)
  int squares_across, squares;
};

constexpr int kPairsAStep = 16;  // of `by_warps`

// A lane's adjacent channels of one row.
template <typename T, int Width>
struct alignas(Width * sizeof(T) < 16 ? Width * sizeof(T) : 16) Channels {
  unsigned words[Width * sizeof(T) / 4];

  __device__ __forceinline__ static Channels read(const T* rows, int row, int stride, int first) {
    return row >= 0 && first < stride
               ? *reinterpret_cast<const Channels*>(rows + int64_t(row) * stride + first)
               : Channels{};
  }
  __device__ __forceinline__ Working<T> operator[](int i) const {
    return Working<T>(reinterpret_cast<const T*>(words)[i]);
  }
};

// One channel of a lane's four pairs.
template <typename T, int Width>
__device__ __forceinline__ void along_pairs(const Channels<T, Width> (&rows)[4], int c,
                                            MmaOperand<T> (&factors)[sizeof(T)]) {
  for (int i = 0; i < sizeof(T); ++i) {
    if constexpr (sizeof(T) == 4) {
      factors[i] = rows[i].words[c];
    } else {
      factors[i] = __byte_perm(rows[2 * i].words[c / 2], rows[2 * i + 1].words[c / 2],
                               c % 2 ? 0x7632 : 0x5410);
    }
  }
}

// One of a share's sums by plain multiply-adds, for where 3xTF32 gave NaN.
__device__ __forceinline__ void redo_nan(const Problem<float>& p, int64_t number,
                                         const Lists::Share& share, int input, int output) {
  float* result = p.sums + (number * p.inputs + input) * p.outputs + output;
  if (input >= p.inputs || output >= p.outputs || !isnan(*result)) return;
  float sum = 0;
  CVOPS_ROLLED for (int64_t at = share.first; at < share.end && !isnan(sum); at += share.stride) {
    CVOPS_ROLLED for (int64_t k = at; k < min(at + kPairsAStep, share.end); ++k) {
      const int2 pair = p.lists.pairs[k];
      sum = fmaf(p.features[int64_t(pair.x) * p.inputs + input],
                 p.grad[int64_t(pair.y) * p.outputs + output], sum);
    }
  }
  *result = sum;
}

constexpr int kWarps = 4;
template <typename T, int Width>
constexpr int kResidentBlocks = Width == 8                    ? 2
                                : Width * sizeof(T) == 16     ? 3
                                : Width == 4 || sizeof(T) > 2 ? 4
                                                              : 6;

// Lane 4 g + t has input channels Width g + i, and output channels Width (2 t + h) + j, in
// sums[i / 2][j][2 (i % 2) + h].
template <typename T, int Width>
__global__ __launch_bounds__(kWarps* kWarpSize, kResidentBlocks<T, Width>) void by_warps(
    const __grid_constant__ Problem<T> p) {
  using C = Channels<T, Width>;
  const int64_t task = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize,
                number = task / p.squares;
  if (number >= p.lists.shares) return;
  const int square = task % p.squares, lane = lane_id();
  const int input = (square / p.squares_across * 8 + lane / 4) * Width;
  const int corner = square % p.squares_across * 8 * Width, output = corner + lane % 4 * 2 * Width;
  const Lists::Share share = p.lists.share(number, kPairsAStep);
  Working<T> sums[Width / 2][Width][4] = {};
  if constexpr (kHasTensorCores<T>) {
    // Rows are asked for one step ahead, and their numbers two.
    C features[4], grads[4];
    const auto numbers_at = [&](int64_t first) {
      return p.lists.at(first + lane % kPairsAStep, share);
    };
    const auto ask_for_rows = [&](int2 numbers) {
      for (int i = 0; i < 4; ++i) {
        features[i] = C::read(p.features, shuffle(numbers.x, 4 * i + lane % 4), p.inputs, input);
        grads[i] = C::read(p.grad, shuffle(numbers.y, 4 * i + lane % 4), p.outputs,
                           corner + lane / 4 * Width);
      }
    };
    ask_for_rows(numbers_at(share.first));
    int2 numbers = numbers_at(share.first + share.stride);
    CVOPS_ROLLED for (int64_t first = share.first; first < share.end; first += share.stride) {
      MmaOperand<T> left[Width][sizeof(T)], right[Width][sizeof(T)];
      for (int c = 0; c < Width; ++c)
        along_pairs(features, c, left[c]), along_pairs(grads, c, right[c]);
      ask_for_rows(numbers);
      numbers = numbers_at(first + 2 * share.stride);
      __syncwarp();  // or the compiler puts those loads after the products
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        for (int i = 0; i < Width; i += 2) mma(sums[i / 2][j], left[i], left[i + 1], right[j]);
      }
    }
  } else {
    for (int64_t first = share.first; first < share.end; first += share.stride) {
#pragma unroll 4
      for (int k = 0; k < kPairsAStep; ++k) {
        const int2 pair = p.lists.at(first + k, share);
        const C left = C::read(p.features, pair.x, p.inputs, input);
        for (int h = 0; h < 2; ++h) {
          const C right = C::read(p.grad, pair.y, p.outputs, output + h * Width);
          for (int i = 0; i < Width; ++i) {
            for (int j = 0; j < Width; ++j) sums[i / 2][j][i % 2 * 2 + h] += left[i] * right[j];
          }
        }
      }
    }
  }
  struct alignas(Width * sizeof(Working<T>) < 16 ? 8 : 16) Row {
    Working<T> of[Width];
  };
  Working<T> total = 0;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    for (int h = 0; h < 2; ++h) {
      Row row;
      for (int j = 0; j < Width; ++j) row.of[j] = sums[i / 2][j][i % 2 * 2 + h];
      const int64_t place = (number * p.inputs + input + i) * p.outputs + output + h * Width;
      if (input < p.inputs && output + h * Width < p.outputs)
        *reinterpret_cast<Row*>(p.sums + place) = row;
      for (const Working<T> value : row.of) total += value;
    }
  }
  if constexpr (kUses3xTf32<T>) {
    CVOPS_ROLLED for (int i = 0; i < 2 * Width * Width && isnan(total); ++i)
        redo_nan(p, number, share, input + i % Width, output + i / Width);
  }
}

constexpr int kStages = 3;

// A square has so many panels a side, and a warpgroup for each of its panels of inputs.
template <typename T, int Panels>
__global__ __launch_bounds__(Panels* warpgroup::kThreads) void by_warpgroups(
    const __grid_constant__ Problem<T> p) {
#if CVOPS_HAS_WARPGROUPS
  using namespace warpgroup;
  constexpr int kStageBytes = 2 * Panels * kPanelBytes;
  extern __shared__ uint4 memory[];
  const unsigned stages = aligned_start(memory);
  const int64_t number = blockIdx.x / p.squares;
  const int square = blockIdx.x % p.squares, lane = lane_id(), warp = threadIdx.x / kWarpSize;
  const int input = square / p.squares_across * Panels * kSide,
            output = square % p.squares_across * Panels * kSide;
  const Lists::Share share = p.lists.share(number, kSide);

  // A warp copies 16 pairs' rows into its group's panel on either side.
  int64_t next = share.first + warp % 4 * 16 + lane % 16;
  int2 numbers = p.lists.at(next, share);
  const auto copy_next = [&](int stage) {
    const int channel = warp / 4 * kSide + lane % kPacks * 8;
    const auto copy = [&](unsigned target, const T* rows, int row, int length, int first) {
      const bool exists = row >= 0 && first + channel < length;
      cp_async(target,
               reinterpret_cast<const uint4*>(
                   rows + (exists ? int64_t(row) * length + first + channel : 0)),
               exists);
    };
    for (int i = lane / kPacks; i < 16; i += 4) {
      const unsigned target =
          stages + stage * kStageBytes + place_of(warp * 16 + i, lane % kPacks) * 16;
      copy(target, p.features, shuffle(numbers.x, i), p.inputs, input);
      copy(target + Panels * kPanelBytes, p.grad, shuffle(numbers.y, i), p.outputs, output);
    }
    cp_async_commit();
    numbers = p.lists.at(next += share.stride, share);
  };
  float sums[Panels * kSide / 2] = {};
  CVOPS_ROLLED for (int stage = 0; stage < kStages - 1; ++stage) copy_next(stage);
  int stage = 0, spare = kStages - 1;
  CVOPS_ROLLED for (int64_t first = share.first; first < share.end; first += share.stride) {
    cp_async_wait<kStages - 2>();
    const unsigned start = stages + stage * kStageBytes;
    wgmma_async<T, true>(sums, start + warp / 4 * kPanelBytes, start + Panels * kPanelBytes);
    copy_next(spare);
    wgmma_wait(sums);
    spare = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  cp_async_wait<0>();
#pragma unroll
  for (int i = 0; i < Panels * kSide / 2; i += 2) {
    const int row = input + warp * 16 + lane / 4 + i % 4 * 4,
              column = output + i / 4 * 8 + lane % 4 * 2;
    if (row < p.inputs && column < p.outputs)
      *reinterpret_cast<float2*>(p.sums + (number * p.inputs + row) * p.outputs + column) = {
          sums[i], sums[i + 1]};
  }
#endif
}

// A few lanes take each weight, as a tap may have hundreds of shares.
template <typename T>
void add_shares(const Context& context, Problem<T> p, const Tensor& result) {
  const int64_t outputs = result.sizes[2], count = result.sizes[1] * outputs;
  const int64_t share_stride = int64_t(p.inputs) * p.outputs;
  const int lanes = p.lists.shares > 32 * p.lists.taps ? 8 : 1, weights_a_warp = kWarpSize / lanes;
  for_each(context, p.lists.taps, ceil_div(count, weights_a_warp) * kWarpSize,
           [=, target = result.data<T>()] __device__(int tap, int64_t thread) {
    const int64_t i =
        min(thread / kWarpSize * weights_a_warp + (lane_id() & (weights_a_warp - 1)), count - 1);
    const Working<T>* own =
        p.sums + (outputs == p.outputs ? i : i / outputs * p.outputs + i % outputs);
    const int bound = p.lists.first_share(tap + lane_id() % 2), end = shuffle(bound, 1);
    Working<T> sum = 0;
#pragma unroll 8
    for (int share = shuffle(bound, 0) + lane_id() / weights_a_warp; share < end; share += lanes)
      sum += __ldg(own + share * share_stride);
    for (int step = weights_a_warp; step < kWarpSize; step *= 2)
      sum += __shfl_xor_sync(kFullMask, sum, step);
    target[tap * count + i] = T(sum);
  });
}

template <typename T>
struct Variant {
  void (*kernel)(Problem<T>);
  int side, tasks_a_block, resident_blocks, threads;
  size_t shared_bytes = 0;
};

template <typename T, int Width>
Variant<T> of_warps() {
  return {by_warps<T, Width>, 8 * Width, kWarps, kResidentBlocks<T, Width>, kWarps * kWarpSize};
}

template <typename T, int Panels>
Variant<T> of_warpgroups() {
  using namespace warpgroup;
  return {by_warpgroups<T, Panels>,
          Panels * kSide,
          1,
          4 / Panels,
          Panels * kThreads,
          kStages * 2 * Panels * kPanelBytes + kAlignment};
}

template <typename T>
Variant<T> variant_for(int inputs, int outputs) {
  const int narrower = std::min(inputs, outputs);
  if constexpr (sizeof(T) == 2) {
    if (narrower > 16 && inputs + outputs > 64 && warpgroup::are_available())
      return narrower > 64 ? of_warpgroups<T, 2>() : of_warpgroups<T, 1>();
    if (narrower > 32) return of_warps<T, 8>();
  }
  if constexpr (sizeof(T) < 8) {
    if (narrower > 16) return of_warps<T, 4>();
  }
  return of_warps<T, 2>();
}

// The rows of `features` and `grad` are whole, aligned packs, and may be longer than the result's
// sides.
CVOPS_KERNEL(sparse_weight_gradient, const Context& context, Arg<kFloat, 2> features,
             Arg<kSame, 2> grad, Arg<kInt32, 2> table, Arg<kSame, 3> result) {
  if (result.numel() == 0 || table.numel() == 0) return fill_with_zeros(context, result);
  const int taps = table.sizes[1], inputs = features.sizes[1], outputs = grad.sizes[1];
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Variant<T> v = variant_for<T>(inputs, outputs);
    const int across = ceil_div(outputs, v.side), squares = ceil_div(inputs, v.side) * across;
    // Whole waves of tasks, with enough shares a tap to be fair, and enough pairs a share.
    constexpr int kFairShares = 5;
    const int64_t wave = sm_count(context) * v.resident_blocks * v.tasks_a_block;
    const int64_t fair = ceil_div(kFairShares * int64_t(taps) * squares, wave) * wave / squares;
    const int shares = std::min(fair, taps + table.numel() / 512);
    Tensor sums = Tensor::dense(working_dtype(grad.dtype), {shares, inputs, outputs});
    context.allocate({&sums});
    const Problem<T> p{features.data<T>(),
                       grad.data<T>(),
                       inputs,
                       outputs,
                       lists_of(context, table, features.sizes[0], shares),
                       sums.data<Working<T>>(),
                       across,
                       squares};
    launch(context, v.kernel,
           {ceil_div(int64_t(shares) * squares, v.tasks_a_block), v.threads, v.shared_bytes}, p);
    add_shares(context, p, result);
  });
}

}  // namespace
}  // namespace cvops::cuda
