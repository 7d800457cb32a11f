// The gradient of an RoI op's input. A block owns a tile of the map and a slice of the channels,
// finds the bins that touch it, and adds them up in their order. So there are no atomics, results
// repeat bit for bit, and each pixel is written once, in its own dtype and layout.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/roi/few_channel_tile.cuh"
#include "cuda/roi/many_channel_tile.cuh"
#include "cuda/roi/many_plane_tile.cuh"

namespace cvops::cuda::tiling {

// With more channels than this a plane, a deep tile has enough threads at work.
constexpr int kMaxManyPlaneChannels = 64;
// Each slice of a shallow tile repeats the geometry, which a deep one works out once.
constexpr int kMaxFewChannels = 8;

template <typename Tile, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm) void gather_tiles(
    const __grid_constant__ Problem problem) {
  __shared__ typename Tile::Shared shared;
  // In registers it would crowd out the sums.
  __shared__ TileTask task;
  if (threadIdx.x == 0) {
    task = problem.is_split_launch ? problem.hot_tiles.task_of_split_block()
                                   : TileTask{int(blockIdx.x), 0, 1, 0};
  }
  __syncthreads();
  if (task.tile < 0) return;
  typename Tile::Search search(shared.search, problem, task, Tile::kHeight, Tile::kWidth);
  if (problem.hot_tiles.slots && !problem.is_split_launch &&
      problem.hot_tiles.is_hot(problem.index, search.count_groups())) {
    return problem.hot_tiles.list(task.tile);
  }
  Tile(problem, shared, task).gather(search);
}

// Calls body(the boxes, the kind of tile that suits the channels).
template <typename Body>
void with_tile(const roi::Problem& problem, Dtype dtype, const Body& body) {
  const roi::Shape& shape = problem.shape;
  with_working_type(problem.rois.dtype, [&](auto number) {
    roi::with_boxes<decltype(number)>(problem, [&](auto boxes) {
      using Boxes = decltype(boxes);
      if constexpr (std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
        if (shape.regions > 1 && shape.channels <= kMaxManyPlaneChannels) {
          return body(boxes, Type<ManyPlaneTile<Boxes>>{});
        }
      } else if constexpr (std::is_same_v<typename Boxes::Number, float>) {
        if (shape.channels <= kMaxFewChannels) return body(boxes, Type<FewChannelTile<Boxes>>{});
        using Narrow = ManyChannelTile<Boxes, true>;
        if (shape.channels <= Narrow::kSlice) return body(boxes, Type<Narrow>{});
        if constexpr (!std::is_same_v<Boxes, roi::UprightBoxes<float, false>>) {  // which is rare
          if (dtype == Dtype::float32)
            return body(boxes, Type<ManyChannelTile<Boxes, false, true>>{});
        }
      }
      body(boxes, Type<ManyChannelTile<Boxes, false>>{});
    });
  });
}

// The index and the crowds, laid out in one block of scratch whose start is zeroed.
struct Layout {
  BinIndex index;
  HotTiles hot_tiles;
  int slices;
  int64_t zeroed_bytes, bytes = 0;

  // With no `room`, only the sizes mean anything.
  template <typename Tile>
  Layout(Type<Tile>, const roi::Shape& shape, char* workspace)
      : index(shape, Tile::kHeight, Tile::kWidth),
        hot_tiles(shape, index),
        slices(ceil_div(shape.channels, Tile::kSlice)) {
    const auto take = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::decay_t<decltype(array)>>(uintptr_t(workspace) + bytes);
      bytes += ceil_div<int64_t>(count * sizeof(*array), kMaxLoadBytes) * kMaxLoadBytes;
    };
    const int64_t slots = int64_t(slices) * hot_tiles.slots;
    take(index.image_word_ranges, shape.images),
        take(index.bitmaps, int64_t(index.bitmap_count) * index.words);
    if (slots) take(index.coverage, 1), take(hot_tiles.count, 1), take(hot_tiles.arrivals, slots);
    zeroed_bytes = bytes;
    typename Tile::A* partial_sums;
    take(index.rects, shape.bins()), take(hot_tiles.tiles, hot_tiles.split_blocks(index));
    take(partial_sums, slots * Tile::kThreads * Tile::kSumsPerThread);
    hot_tiles.partial_sums = partial_sums;
  }
};

inline Tensor shape_of_workspace(const roi::Problem& problem, Dtype dtype) {
  int64_t bytes;
  with_tile(problem, dtype,
            [&](auto, auto tile) { bytes = Layout(tile, problem.shape, nullptr).bytes; });
  return Tensor::dense(Dtype::uint8, {bytes});
}

// `winners` is (bins, pitch).
inline void write_input_gradient(const Context& context, const roi::Problem& problem,
                                 const Tensor& grad, const Tensor& argmaxes,
                                 const Tensor& workspace, const Tensor& grad_input) {
  const roi::Shape& shape = problem.shape;
  with_tile(problem, grad.dtype, [&](auto boxes, auto tile) {
    using Boxes = decltype(boxes);
    using Tile = typename decltype(tile)::type;
    const Layout layout(tile, shape, workspace.data<char>());
    const NumberedBins bins(boxes);
    fill_with_zeros(context, workspace.narrow(0, 0, layout.zeroed_bytes));
    launch(context, index_bins<Boxes>, {ceil_div(shape.bins(), kIndexingThreads), kIndexingThreads},
           bins, layout.index);
    GatherParams<Boxes> params{bins,
                               layout.index,
                               layout.hot_tiles,
                               {grad, shape},
                               argmaxes.data<int>(),
                               int(argmaxes.sizes[1]),
                               {grad_input, shape}};
    for (const int64_t blocks :
         {layout.index.tiles, int64_t(layout.hot_tiles.split_blocks(layout.index))}) {
      launch(context, gather_tiles<Tile, GatherParams<Boxes>>,
             {blocks, Tile::kThreads, 0, layout.slices}, params);
      params.is_split_launch = true;
    }
  });
}

}  // namespace cvops::cuda::tiling
