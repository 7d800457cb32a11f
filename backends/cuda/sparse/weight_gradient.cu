// The weight gradient (wgrad) of a sparse convolution. For each kernel offset (tap) it is the GEMM
// features^T x grad, whose K dimension is that tap's pairs.
//
// The result is small and K is long, so this is a split-K GEMM. pair_lists.cuh lists the pairs and
// divides them into splits. A task computes one square tile of (input, output) channels over one
// split, and is a warp in wgrad_mma or a block in the other two kernels. reduce_splits then adds
// the partial sums in a fixed order, so the result is deterministic.
#include "cuda/sparse/weight_gradient.cuh"

#include <algorithm>

#include "cuda/core/portable.cuh"
#include "cuda/core/stage_ring.cuh"
#include "cuda/sparse/gemm/wgrad_pipelined.cuh"

namespace cvops::cuda {
namespace {

constexpr int kPairsPerStep = 16;  // in wgrad_mma

// The adjacent channels of one row that a lane loads. A row of -1 reads as zeros.
template <typename T, int Width>
struct alignas(Width * sizeof(T) < 16 ? Width * sizeof(T) : 16) ChannelVector {
  unsigned words[Width * sizeof(T) / 4];

  __device__ __forceinline__ static ChannelVector read(const T* rows, int row, int stride,
                                                       int first) {
    return row >= 0 && first < stride
               ? *reinterpret_cast<const ChannelVector*>(rows + int64_t(row) * stride + first)
               : ChannelVector{};
  }
  __device__ __forceinline__ Working<T> operator[](int i) const {
    return Working<T>(reinterpret_cast<const T*>(words)[i]);
  }
};

// Collects channel `c` of a lane's four pairs into an mma fragment, whose K dimension runs along
// the pairs. Two 16-bit values share a word.
template <typename T, int Width>
__device__ __forceinline__ void transpose_to_fragment(const ChannelVector<T, Width> (&rows)[4],
                                                      int c, MmaOperand<T> (&fragment)[sizeof(T)]) {
  for (int i = 0; i < sizeof(T); ++i) {
    if constexpr (sizeof(T) == 4) {
      fragment[i] = rows[i].words[c];
    } else {
      fragment[i] = __byte_perm(rows[2 * i].words[c / 2], rows[2 * i + 1].words[c / 2],
                                c % 2 ? 0x7632 : 0x5410);
    }
  }
}

constexpr int kWarps = 4;
template <typename T, int Width>
constexpr int kResidentBlocks = Width * sizeof(T) == 16       ? 3
                                : Width == 4 || sizeof(T) > 2 ? 4
                                                              : 6;

// A warp computes a tile of 8 * Width channels a side, 16 pairs at a step, gathering the rows
// straight into mma fragments. Without tensor cores for the dtype, it uses plain multiply-adds.
//
// Lane 4 g + t holds the sum for input channel Width g + i and output channel Width (2 t + h) + j
// in sums[i / 2][j][2 (i % 2) + h].
template <typename T, int Width>
__global__ __launch_bounds__(kWarps* kWarpSize, kResidentBlocks<T, Width>) void wgrad_mma(
    const __grid_constant__ WgradParams<T> p) {
  using C = ChannelVector<T, Width>;
  const int64_t task = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize,
                split_index = task / p.tiles;
  if (split_index >= p.lists.splits) return;
  const int tile = task % p.tiles, lane = lane_id();
  const int in_channel = (tile / p.tiles_per_row * 8 + lane / 4) * Width;
  const int tile_out_channel = tile % p.tiles_per_row * 8 * Width,
            out_channel = tile_out_channel + lane % 4 * 2 * Width;
  const int band_start = p.start_of_band(tile_out_channel);
  const PairLists::Split split = p.lists.split(split_index, kPairsPerStep);
  Working<T> sums[Width / 2][Width][4] = {};
  if constexpr (kHasTensorCores<T>) {
    // Rows are prefetched one step ahead, and the pairs that name them two steps ahead.
    C features[4], grads[4];
    const auto pair_at = [&](int64_t first) {
      return p.lists.at(first + lane % kPairsPerStep, split);
    };
    const auto prefetch_rows = [&](int2 pair) {
      for (int i = 0; i < 4; ++i) {
        features[i] = C::read(p.features, shuffle(pair.x, 4 * i + lane % 4), p.in_channels,
                              band_start + in_channel);
        grads[i] = C::read(p.grad, shuffle(pair.y, 4 * i + lane % 4), p.out_channels,
                           tile_out_channel + lane / 4 * Width);
      }
    };
    prefetch_rows(pair_at(split.first));
    int2 next_pair = pair_at(split.first + split.stride);
    CVOPS_NO_UNROLL for (int64_t first = split.first; first < split.end; first += split.stride) {
      MmaOperand<T> a[Width][sizeof(T)], b[Width][sizeof(T)];
      for (int c = 0; c < Width; ++c)
        transpose_to_fragment(features, c, a[c]), transpose_to_fragment(grads, c, b[c]);
      prefetch_rows(next_pair);
      next_pair = pair_at(first + 2 * split.stride);
      __syncwarp();  // This stops the compiler from moving those loads after the mma.
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        for (int i = 0; i < Width; i += 2) mma(sums[i / 2][j], a[i], a[i + 1], b[j]);
      }
    }
  } else {
    for (int64_t first = split.first; first < split.end; first += split.stride) {
#pragma unroll 4
      for (int k = 0; k < kPairsPerStep; ++k) {
        const int2 pair = p.lists.at(first + k, split);
        const C a = C::read(p.features, pair.x, p.in_channels, band_start + in_channel);
        for (int h = 0; h < 2; ++h) {
          const C b = C::read(p.grad, pair.y, p.out_channels, out_channel + h * Width);
          for (int i = 0; i < Width; ++i) {
            for (int j = 0; j < Width; ++j) sums[i / 2][j][i % 2 * 2 + h] += a[i] * b[j];
          }
        }
      }
    }
  }
  struct alignas(Width * sizeof(Working<T>) < 16 ? 8 : 16) Row {
    Working<T> elements[Width];
  };
  Working<T> total = 0;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    for (int h = 0; h < 2; ++h) {
      Row row;
      for (int j = 0; j < Width; ++j) row.elements[j] = sums[i / 2][j][i % 2 * 2 + h];
      const int64_t position =
          (split_index * p.band + in_channel + i) * p.out_channels + out_channel + h * Width;
      if (in_channel < p.band && out_channel + h * Width < p.out_channels)
        *reinterpret_cast<Row*>(p.sums + position) = row;
      for (const Working<T> value : row.elements) total += value;
    }
  }
  if constexpr (kUses3xTf32<T>) {
    CVOPS_NO_UNROLL for (int i = 0; i < 2 * Width * Width && isnan(total); ++i)
        recompute_if_nan(p, split_index, split, kPairsPerStep, band_start, in_channel + i % Width,
                         out_channel + i / Width);
  }
}

constexpr int kStages = 3, kProducerWarps = 2;

// The Hopper kernel for 16-bit dtypes. A block computes a tile of 64 * Panels channels a side, with
// a warpgroup for each 64 input channels. Two more warps gather 64 pairs' rows at a time into a
// ring of stages, each of which has the features' panels and then the gradients'.
template <typename T, int Panels>
__global__ __launch_bounds__(
    Panels* warpgroup::kThreads + kProducerWarps * kWarpSize,
    4 / Panels) void wgrad_wgmma(const __grid_constant__ WgradParams<T> p) {
#if CVOPS_HAS_WARPGROUPS
  using namespace warpgroup;
  constexpr int kStageBytes = 2 * Panels * kPanelBytes, kConsumerWarps = 4 * Panels;
  extern __shared__ uint4 memory[];
  const unsigned stages = aligned_start(memory + kStages);
  StageRing ring(memory, kStages, kProducerWarps * kWarpSize, kConsumerWarps);
  const int64_t split_index = blockIdx.x / p.tiles;
  const int tile = blockIdx.x % p.tiles, lane = lane_id(),
            warp = shuffle(threadIdx.x / kWarpSize, 0);
  const int in_channel = tile / p.tiles_per_row * Panels * kPanelSize,
            out_channel = tile % p.tiles_per_row * Panels * kPanelSize;
  const PairLists::Split split = p.lists.split(split_index, kPanelSize);

  if (warp >= kConsumerWarps) {
    // A lane holds one pair of each of the next two stages, and eight lanes copy a panel's row.
    const int first_pair = (warp - kConsumerWarps) * kWarpSize, channel = lane % kPacks * 8;
    const int first_input = p.start_of_band(out_channel) + in_channel + channel;
    const int64_t offset = first_pair + lane;
    int2 next = p.lists.at(split.first + offset, split),
         after_next = p.lists.at(split.first + split.stride + offset, split);
    CVOPS_NO_UNROLL for (int64_t first = split.first; first < split.end; first += split.stride) {
      const int2 pair = next;
      next = after_next, after_next = p.lists.at(first + 2 * split.stride + offset, split);
      ring.wait_until_empty();
      const auto copy = [&](unsigned target, const T* rows, int row, int length, int start) {
        const T* source = rows + int64_t(max(row, 0)) * length + start;
        for (int panel = 0; panel < Panels; ++panel) {
          cp_async(target + panel * kPanelBytes, source + panel * kPanelSize,
                   row >= 0 && start + panel * kPanelSize < length);
        }
      };
#pragma unroll
      for (int i = 0; i < kWarpSize; i += 4) {
        const int own = i + lane / kPacks;
        const unsigned target = stages + ring.stage() * kStageBytes +
                                swizzled_index(first_pair + own, lane % kPacks) * 16;
        copy(target, p.features, shuffle(pair.x, own), p.in_channels, first_input);
        copy(target + Panels * kPanelBytes, p.grad, shuffle(pair.y, own), p.out_channels,
             out_channel + channel);
      }
      ring.commit_copies();
    }
    return ring.finish_copies();
  }

  float sums[Panels * kPanelSize / 2] = {};
  CVOPS_NO_UNROLL for (int64_t first = split.first; first < split.end; first += split.stride) {
    ring.wait_until_full_for_wgmma();
    const unsigned stage = stages + ring.stage() * kStageBytes;
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kPanelBytes; step += 16 * kRowBytes) {
      wgmma<T, true>(sums, depth_across_rows(stage + warp / 4 * kPanelBytes + step),
                     depth_across_rows(stage + Panels * kPanelBytes + step));
    }
    wgmma_end();
    wgmma_wait();
    pin(sums);
    ring.release_for_warp(ring.stage());
    ring.advance();
  }
#pragma unroll
  for (int i = 0; i < Panels * kPanelSize / 2; i += 2) {
    const int row = in_channel + warp * 16 + lane / 4 + i % 4 * 4,
              column = out_channel + i / 4 * 8 + lane % 4 * 2;
    if (row < p.band && column < p.out_channels)
      *reinterpret_cast<float2*>(p.sums + (split_index * p.band + row) * p.out_channels +
                                 column) = {sums[i], sums[i + 1]};
  }
#endif
}

template <typename A>
struct alignas(16) Vector {
  A at[16 / sizeof(A)];
};

// Adds each tap's partial sums into `result`, in a fixed order. A lane takes 16 bytes of them. A
// tap may have hundreds of splits, so where there are many, eight lanes share those and combine by
// shuffles.
template <typename A>
void reduce_splits(const Context& context, const A* partials, int band, int out_channels,
                   int tile_size, int pack_width, PairLists lists, Weights result) {
  constexpr int kWidth = 16 / sizeof(A);
  const int vectors_per_row = out_channels / kWidth;
  const int64_t count = int64_t(band) * vectors_per_row;
  const int lanes = lists.splits > 16 * lists.taps ? 8 : 1, vectors_per_warp = kWarpSize / lanes;
  for_each(context, lists.taps, ceil_div(count, vectors_per_warp) * kWarpSize,
           [=, vectors = reinterpret_cast<const Vector<A>*>(partials)] __device__(int tap,
                                                                                  int64_t thread) {
    const int64_t i = min(
        thread / kWarpSize * vectors_per_warp + (lane_id() & (vectors_per_warp - 1)), count - 1);
    const int bound = lists.first_split(tap + lane_id() % 2), end = shuffle(bound, 1);
    Vector<A> sum{};
#pragma unroll 4
    for (int split = shuffle(bound, 0) + lane_id() / vectors_per_warp; split < end;
         split += lanes) {
      const Vector<A> part = vectors[split * count + i];
      for (int c = 0; c < kWidth; ++c) sum.at[c] += part.at[c];
    }
    for (int step = vectors_per_warp; step < kWarpSize; step *= 2) {
      for (A& value : sum.at) value += __shfl_xor_sync(kFullMask, value, step);
    }
    const int row = i / vectors_per_row, first = (i - int64_t(row) * vectors_per_row) * kWidth;
    if (lane_id() >= vectors_per_warp) return;
    const Groups& groups = result.groups;
    const int in_channel = groups.first_pack(first & -tile_size, pack_width) * pack_width + row;
    for (int c = 0; c < kWidth; ++c) {
      const unsigned input = in_channel - groups.first_input(first + c);
      if (first + c < result.columns && input < groups.inputs)
        DynamicFloatView<A>(result.address, result.dtype)
            .set(result.index(tap, input, first + c), sum.at[c]);
    }
  });
}

// A kernel, with the figures that its launch needs.
template <typename T>
struct Variant {
  void (*kernel)(WgradParams<T>);
  int tile_size, tasks_per_block, resident_blocks, threads;
  size_t shared_bytes = 0;
  int stages = 0;
};

template <typename T, int Width>
Variant<T> mma_variant() {
  return {wgrad_mma<T, Width>, 8 * Width, kWarps, kResidentBlocks<T, Width>, kWarps * kWarpSize};
}

template <typename T, int Size>
Variant<T> pipelined_variant(const Context& context) {
  using Shape = WgradShape<T, Size>;
  constexpr int kStageBytes = Shape::Pipeline::kStageBytes;
  const int stages = count_pipeline_stages(context, Shape::kResidentBlocks, kStageBytes, 0);
  const int blocks =
      std::min(Shape::kResidentBlocks,
               shared_bytes_per_sm(context) / (stages * kStageBytes + kReservedSharedBytes));
  return {wgrad_pipelined<T, Size>,     Size,  1, blocks, Shape::kThreads,
          size_t(stages * kStageBytes), stages};
}

template <typename T, int Panels>
Variant<T> wgmma_variant() {
  using namespace warpgroup;
  return {wgrad_wgmma<T, Panels>,
          Panels * kPanelSize,
          1,
          4 / Panels,
          Panels * kThreads + kProducerWarps * kWarpSize,
          kStages * (2 * Panels * kPanelBytes + kBarrierBytesPerStage) + kAlignment};
}

// Chooses the kernel and its tile, mainly by the smaller of the two channel counts.
template <typename T>
Variant<T> variant_for(const Context& context, int in_channels, int out_channels) {
  const int narrower = std::min(in_channels, out_channels);
  if constexpr (sizeof(T) == 4) {
    if (narrower <= 32 && in_channels + out_channels > 32) return pipelined_variant<T, 32>(context);
  }
  if constexpr (sizeof(T) < 8) {
    if (narrower > 16 && has_warp_tiles<T>(context))
      return narrower > 64 ? pipelined_variant<T, 128>(context) : pipelined_variant<T, 64>(context);
  }
  if constexpr (sizeof(T) == 2) {
    if (narrower > 16 && warpgroup::are_available(context))
      return narrower > 64 ? wgmma_variant<T, 2>() : wgmma_variant<T, 1>();
    if (in_channels + out_channels > 32) return mma_variant<T, 4>();
  }
  return mma_variant<T, 2>();
}

// The tasks should fill whole waves of the GPU. Five splits for each tap balance the load, but
// every split also writes a tile of partial sums, which a short one would not repay.
int count_splits(const Tensor& rulebook, int tiles, int64_t tasks_per_wave) {
  constexpr int kSplitsPerTap = 5, kEntriesPerSplit = 16384, kFewestEntriesPerSplit = 512;
  const int64_t taps = rulebook.sizes[1];
  const int64_t wanted =
      std::clamp(rulebook.numel() / kEntriesPerSplit, 2 * taps, kSplitsPerTap * taps);
  return std::min(ceil_div(wanted * tiles, tasks_per_wave) * tasks_per_wave / tiles,
                  taps + rulebook.numel() / kFewestEntriesPerSplit);
}

// This is weight_gradient by itself, for a `result` (K, I, O).
CVOPS_KERNEL(sparse_weight_gradient, const Context& context, Arg<kFloat, 2> features,
             Arg<kSame, 2> grad, Arg<kInt32, 2> rulebook, Arg<kSame, 3> result, bool allows_tf32) {
  weight_gradient(context, features, grad, rulebook, {}, false, result, false, 1, allows_tf32);
}

CVOPS_CONSTANT(rows_per_pair_segment, kSegmentRows);

}  // namespace

void weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                     const Tensor& rulebook, Tensor pair_lists, bool has_pair_lists,
                     const Tensor& result, bool outputs_first, int64_t group_count,
                     bool allows_tf32) {
  if (rulebook.numel() == 0) return fill_with_zeros(context, result);
  if (rulebook.numel() > INT_MAX)
    reject("a weight's gradient is over 2^31 pairs or more; split the batch");
  if (!pair_lists) pair_lists = Tensor::dense(Dtype::int32, {size_of_pair_lists(rulebook)});
  if (pair_lists.numel() != size_of_pair_lists(rulebook))
    reject("pair_lists has the wrong size for the rulebook");
  // The kernels write along `out_channels`. If the result's input channels are the adjacent ones,
  // they compute its transpose, for which the two operands change places.
  Weights matrices(result, outputs_first, group_count);
  if (outputs_first) matrices.transpose();
  const Tensor &left = outputs_first ? grad : features, &right = outputs_first ? features : grad;
  const int in_channels = left.sizes[1], out_channels = right.sizes[1];
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    // With groups, a tile is no wider than one of them, or than a cache line.
    constexpr int kPackWidth = 16 / sizeof(T), kLineWidth = 128 / sizeof(T);
    const Groups& groups = matrices.groups;
    const Variant<T> v =
        variant_for<T>(context, std::min(in_channels, std::max(groups.inputs, kLineWidth)),
                       std::min(out_channels, std::max(groups.outputs, kLineWidth)));
    const int band = std::min(in_channels, groups.band_packs(v.tile_size, kPackWidth) * kPackWidth);
    const int tiles_per_row = ceil_div(out_channels, v.tile_size),
              tiles = ceil_div(band, v.tile_size) * tiles_per_row;
    const int splits = count_splits(rulebook, std::max(tiles, 1),
                                    sm_count(context) * v.resident_blocks * v.tasks_per_block);
    Tensor sums = Tensor::dense(working_dtype(grad.dtype), {splits, band, out_channels});
    context.allocate({&sums, &pair_lists});
    PairLists lists = pair_lists_in(pair_lists, rulebook, splits);
    if (!has_pair_lists) fill_pair_lists(context, rulebook, features.sizes[0], lists);
    lists.is_swapped = outputs_first;
    launch(context, v.kernel,
           {ceil_div(int64_t(splits) * tiles, v.tasks_per_block), v.threads, v.shared_bytes},
           WgradParams<T>{left.data<T>(), right.data<T>(), in_channels, out_channels, lists,
                          sums.data<Working<T>>(), tiles_per_row, tiles, groups, band, v.stages,
                          choose_float32_product(context, allows_tf32)});
    reduce_splits(context, sums.data<const Working<T>>(), band, out_channels, v.tile_size,
                  kPackWidth, lists, matrices);
  });
}

}  // namespace cvops::cuda
