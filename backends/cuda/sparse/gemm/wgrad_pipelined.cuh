// The weight gradient's split-K GEMM from shared memory, on warp-level mma or FMA. It serves
// float32 on every GPU, and 16-bit dtypes where there is no wgmma.
#pragma once

#include "cuda/sparse/gemm/copy_pipeline.cuh"
#include "cuda/sparse/gemm/wgrad_params.cuh"

namespace cvops::cuda {

// The shape of wgrad_pipelined's block, for a tile of Size channels a side. A stage has the rows of
// some pairs, as swizzled panels of 128 bytes of each: first the features' panels, and then the
// gradients'.
template <typename T, int Size>
struct WgradShape {
  // A warp's tile is a quarter of the block's. In float32 it has 32 outputs, to leave registers for
  // the halves of 3xTF32's operands. If it is then the whole block's, four warps share the pairs.
  static constexpr int kWarpInputs = std::max(Size / 2, 32),
                       kWarpOutputs = sizeof(T) == 2 ? Size / 2 : 32;
  static constexpr int kWarpsAlongInputs = Size / kWarpInputs,
                       kWarpsAlongPairs = Size == 32 ? 4 : 1;
  static constexpr int kThreads =
      kWarpsAlongInputs * Size / kWarpOutputs * kWarpsAlongPairs * kWarpSize;
  static constexpr int kResidentBlocks = (Size <= 64 ? 4 : 2) - (sizeof(T) == 4);
  static constexpr int kPackWidth = 16 / sizeof(T), kPacks = 8, kRowBytes = kPacks * kPackBytes,
                       kPanels = Size / kPackWidth / kPacks;
  // Eight lanes copy a row of a panel, and a thread makes four copies for each operand.
  static constexpr int kPairsPerPass = kThreads / kPacks, kPasses = 4 / kPanels;
  static constexpr int kPairs = kPasses * kPairsPerPass, kWarpPairs = kPairs / kWarpsAlongPairs;
  using Pipeline = CopyPipeline<kThreads, 8>;
  using Tile = WarpTile<T, kWarpInputs / 16, kWarpOutputs / 8>;

  // Any eight rows that start at a multiple of 8 differ in this, as ldmatrix needs. Any four that
  // start at a multiple of 4 differ in its upper bits, as float32's loads of two packs each need.
  __device__ __forceinline__ static int swizzle(int pair) { return pair % 4 * 2 + pair / 4 % 2; }

  // Returns the offset in a stage of a pack of channels, in bytes. Those of the gradients count
  // from Size. Within a panel, XOR moves an offset to another pack.
  __device__ __forceinline__ static unsigned offset(unsigned pair, unsigned channel) {
    const unsigned pack = channel / kPackWidth;
    return in_register((pack / kPacks * kPairs + pair) * kRowBytes +
                       (pack % kPacks ^ swizzle(pair)) * kPackBytes);
  }
};

// A warp's tile of wgrad_pipelined, whose channels start at `input` and `output` of the block's.
//
// For 16 bits, ldmatrix transposes the operands, and the channels are in their natural order. For
// float32 a lane reads whole packs. So within each 32 channels, its rows are the inputs 4 g to
// 4 g + 3, and column c of tile j is output 4 c + j.
template <typename T, int Size, typename Shape = WgradShape<T, Size>>
class WgradTile : public Shape::Tile {
 public:
  __device__ __forceinline__ WgradTile(Float32Product product, int input, int output)
      : Shape::Tile{product} {
    const int lane = lane_id();
    const LanePlace place = this->place();
    if constexpr (sizeof(T) == 2) {
      features_ = Shape::offset(lane / 16 * 8 + lane % 8, input + lane / 8 % 2 * 8);
      grads_ = Shape::offset(lane, Size + output);
    } else {
      const int pair = this->uses_fma() ? 0 : place.t;
      features_ = Shape::offset(pair, input + 4 * place.g);
      grads_ = Shape::offset(pair, Size + output + (this->uses_fma() ? 8 * place.t : 4 * place.g));
    }
  }

  __device__ __forceinline__ void add_stage(unsigned stage) {
    if constexpr (sizeof(T) == 4) {
      if (this->uses_fma()) return add_by_fma(stage);
    }
    constexpr int kPairsPerStep = 64 / sizeof(T);
#pragma unroll(sizeof(T) == 2 ? 2 : 1)
    for (int first = 0; first < Shape::kWarpPairs; first += kPairsPerStep)
      this->add(load_fragments(stage + first * kRowBytes), [](int) { return true; });
  }

  // Adds the sums of the other warps along the pairs to the first one's, in a fixed order.
  __device__ __forceinline__ void add_other_warps(float* scratch) {
    constexpr int kSums = sizeof(this->sums) / sizeof(float);
    float* sums = &this->sums[0][0][0];
    __syncthreads();
    for (int i = 0; i < kSums; ++i) scratch[i * Shape::kThreads + threadIdx.x] = sums[i];
    __syncthreads();
    CVOPS_NO_UNROLL for (int other = threadIdx.x + kWarpSize; other < Shape::kThreads;
                         other += kWarpSize) {
      for (int i = 0; i < kSums; ++i) sums[i] += scratch[i * Shape::kThreads + other];
    }
  }

 private:
  static constexpr int kRowTiles = Shape::kWarpInputs / 16;
  static constexpr int kRowBytes = Shape::kRowBytes, kPanelBytes = Shape::kPairs * kRowBytes;

  // Returns the address of the pack that is so many pairs and packs from the lane's first.
  __device__ __forceinline__ static unsigned at(unsigned stage, unsigned first, int pairs,
                                                int packs) {
    return stage + (first ^ (packs % Shape::kPacks ^ Shape::swizzle(pairs)) * kPackBytes) +
           pairs * kRowBytes + packs / Shape::kPacks * kPanelBytes;
  }

  __device__ __forceinline__ auto load_fragments(unsigned stage) const {
    typename Shape::Tile::Fragments f;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int j = 0; j < Shape::kWarpOutputs / 8; ++j) {
        unsigned (&words)[4] = f.columns[j];
        load_matrices<true>(at(stage, grads_, 0, j), words[0], words[1], words[2], words[3]);
      }
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        for (int w = 0; w < 4; w += 2) {
          load_matrices<true>(at(stage, features_, 8 * w, 2 * i), f.upper[i][w], f.lower[i][w],
                              f.upper[i][w + 1], f.lower[i][w + 1]);
        }
      }
    } else {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const uint4 grads = load_shared(at(stage, grads_, 4 * w, 0));
        f.columns[0][w] = grads.x, f.columns[1][w] = grads.y;
        f.columns[2][w] = grads.z, f.columns[3][w] = grads.w;
        for (int i = 0; i < kRowTiles; i += 2) {
          const uint4 features = load_shared(at(stage, features_, 4 * w, 4 * i));
          f.upper[i][w] = features.x, f.lower[i][w] = features.y;
          f.upper[i + 1][w] = features.z, f.lower[i + 1][w] = features.w;
        }
      }
    }
    return f;
  }

  __device__ __forceinline__ void add_by_fma(unsigned stage) {
    CVOPS_NO_UNROLL for (int first = 0; first < Shape::kWarpPairs;
                         first += 8, stage += 8 * kRowBytes) {
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const Pack<float, 4> grads[] = {{load_shared(at(stage, grads_, pair, 0))},
                                        {load_shared(at(stage, grads_, pair, 1))}};
#pragma unroll
        for (int i = 0; i < kRowTiles; i += 2) {
          const Pack<float, 4> features{load_shared(at(stage, features_, pair, 4 * i))};
          for (int r = 0; r < 4; ++r) {
            for (int c = 0; c < 8; ++c)
              this->sums[i + r / 2][c % 4][r % 2 * 2 + c / 4] += features[r] * grads[c / 4][c % 4];
          }
        }
      }
    }
  }

  unsigned features_, grads_;  // the offsets of the first packs that this lane reads
};

// A block computes a tile of Size channels a side, over one split.
template <typename T, int Size, typename Shape = WgradShape<T, Size>>
__global__ __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks) void wgrad_pipelined(
    const __grid_constant__ WgradParams<T> p) {
  if constexpr (kHasWarpTiles<T>) {
    extern __shared__ __align__(128) uint4 stages[];
    const int64_t split_index = blockIdx.x / p.tiles;
    const int tile_index = blockIdx.x % p.tiles, warp = shuffle(threadIdx.x / kWarpSize, 0);
    const int in_channel = tile_index / p.tiles_per_row * Size,
              out_channel = tile_index % p.tiles_per_row * Size;
    const int band_start = p.start_of_band(out_channel);
    const PairLists::Split split = p.lists.split(split_index, Shape::kPairs);
    typename Shape::Pipeline pipeline(stages, p.stages);

    // Of the eight lanes that copy a row, lane i holds the pair for pass i of the next stage.
    const int own_pair = threadIdx.x / Shape::kPacks, own_pack = threadIdx.x % Shape::kPacks;
    const int first_pair = own_pair + own_pack % Shape::kPasses * Shape::kPairsPerPass;
    // A rulebook has under 2^31 pairs, so these have room to run past its end.
    const unsigned stride = split.stride, end = split.end;
    unsigned position = split.first + first_pair;
    const auto read_pair = [&] {
      return position < end ? __ldg(p.lists.pairs + position) : int2{-1, -1};
    };
    int2 next = read_pair();
    struct Operand {
      const uint4* first;
      int row_bytes, panels;  // `panels` counts those in which the row has this thread's pack.
    };
    const auto operand = [&](const T* rows, int length, int start) {
      const int packs = length / Shape::kPackWidth,
                pack = start / Shape::kPackWidth + (own_pack ^ Shape::swizzle(own_pair));
      return Operand{in_register(reinterpret_cast<const uint4*>(rows) + pack),
                     in_register(packs * kPackBytes),
                     in_register(ceil_div(packs - pack, Shape::kPacks))};
    };
    const Operand operands[] = {operand(p.features, p.in_channels, band_start + in_channel),
                                operand(p.grad, p.out_channels, out_channel)};
    const auto fetch = [&] {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int own_row = side == p.lists.is_swapped ? next.x : next.y;
#pragma unroll
        for (int pass = 0; pass < Shape::kPasses; ++pass) {
          const int row = __shfl_sync(kFullMask, own_row, pass, Shape::kPacks);
          const uint4* source = moved_by(operands[side].first, row, operands[side].row_bytes);
          for (int panel = 0; panel < Shape::kPanels; ++panel) {
            pipeline.copy(4 * side + panel * Shape::kPasses + pass, source + panel * Shape::kPacks,
                          row >= 0 && panel < operands[side].panels);
          }
        }
      }
      position += stride, next = read_pair();
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(p.lists.pairs + min(position + 2 * stride, end)));
    };

    const int place_of_warp = warp / Shape::kWarpsAlongPairs,
              input = place_of_warp % Shape::kWarpsAlongInputs * Shape::kWarpInputs,
              output = place_of_warp / Shape::kWarpsAlongInputs * Shape::kWarpOutputs;
    const int pairs_of_warp = warp % Shape::kWarpsAlongPairs * Shape::kWarpPairs * Shape::kRowBytes;
    WgradTile<T, Size> tile(p.product, input, output);
    const bool is_used = in_channel + input < p.band && out_channel + output < p.out_channels;
    pipeline.fill_ahead(fetch);
    CVOPS_NO_UNROLL for (unsigned first = split.first; first < end; first += stride) {
      const unsigned stage = pipeline.wait();
      pipeline.fill(fetch);
      if (is_used) tile.add_stage(stage + pairs_of_warp);
    }
    pipeline.finish();
    if constexpr (Shape::kWarpsAlongPairs > 1) {
      tile.add_other_warps(reinterpret_cast<float*>(stages));
      if (warp > 0) return;
    }

    const LanePlace place = tile.place();
    const int first_column = out_channel + output + place.t * (sizeof(T) == 2 ? 2 : 8);
    const auto row_of = [&](int r) {
      return in_channel + input +
             (sizeof(T) == 2 ? 8 * r + place.g : r / 4 * 32 + 4 * place.g + r % 4);
    };
    float total = 0;
#pragma unroll
    for (int r = 0; r < Shape::kWarpInputs / 8; ++r) {
      if (row_of(r) >= p.band) continue;
      float* target = p.sums + (split_index * p.band + row_of(r)) * p.out_channels + first_column;
      const auto& sums = tile.sums[r / 2];
      const int first = r % 2 * 2;
      if constexpr (sizeof(T) == 2) {
        for (int j = 0; j < Shape::kWarpOutputs / 8; ++j) {
          if (first_column + 8 * j < p.out_channels)
            *reinterpret_cast<float2*>(target + 8 * j) = {sums[j][first], sums[j][first + 1]};
        }
      } else {
        for (int c = 0; c < 2; ++c) {
          const float values[] = {sums[0][first + c], sums[1][first + c], sums[2][first + c],
                                  sums[3][first + c]};
          if (first_column + 4 * c < p.out_channels) Pack<float, 4>::store(target + 4 * c, values);
          for (const float value : values) total += value;
        }
      }
    }
    if constexpr (kUses3xTf32<T>) {
      if (!tile.uses_3xtf32() || !isnan(total)) return;
      CVOPS_NO_UNROLL for (int i = 0; i < Shape::kWarpInputs; ++i) recompute_if_nan(
          p, split_index, split, Shape::kPairs, band_start, row_of(i / 8), first_column + i % 8);
    }
  }
}

}  // namespace cvops::cuda
