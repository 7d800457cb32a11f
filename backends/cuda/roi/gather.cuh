// The gradient of an RoI op's input, computed by gathering instead of scattering.
//
// A thread block owns one tile of the map and one slice of the channels. It looks up the bins that
// touch the tile, and adds their contributions in the order of the bins. So no floats are added
// atomically, results repeat bit for bit, and each pixel is written once, directly in the
// gradient's dtype and layout. The three tile classes differ in how a block divides its work.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/roi/few_channel_tile.cuh"
#include "cuda/roi/many_channel_tile.cuh"
#include "cuda/roi/many_plane_tile.cuh"

namespace cvops::cuda::tiling {

// With more channels per plane than this, a ManyChannelTile keeps enough of its threads busy.
constexpr int kMaxManyPlaneChannels = 64;
// A FewChannelTile repeats the geometry for each slice of four channels, so with more channels than
// this a ManyChannelTile is faster.
constexpr int kMaxFewChannels = 8;

// This is launched twice. In the first launch blockIdx.x is a tile, and hot tiles are only listed.
// The second launch computes those (see hot_tiles.cuh). blockIdx.y is the slice of channels.
template <typename Tile, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm) void gather_tiles(
    const __grid_constant__ Problem problem) {
  __shared__ typename Tile::Shared shared;
  // The task is in shared memory because the sums need the registers.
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

// Calls body(boxes, Type<Tile>) with the tile class that suits the op and its number of channels.
template <typename Body>
void with_tile(const roi::Problem& problem, Dtype dtype, const Body& body) {
  const roi::Shape& shape = problem.shape;
  dispatch_working_type(problem.rois.dtype, [&](auto number) {
    roi::with_boxes<decltype(number)>(problem, [&](auto boxes) {
      using Boxes = decltype(boxes);
      if constexpr (std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>> ||
                    std::is_same_v<Boxes, roi::RegionPerBinBoxes<float>>) {
        if (shape.regions > 1 && shape.channels <= kMaxManyPlaneChannels) {
          return body(boxes, Type<ManyPlaneTile<Boxes>>{});
        }
      } else if constexpr (std::is_same_v<typename Boxes::Number, float>) {
        if (shape.channels <= kMaxFewChannels) return body(boxes, Type<FewChannelTile<Boxes>>{});
        using Narrow = ManyChannelTile<Boxes, true>;
        if (shape.channels <= Narrow::kSlice) return body(boxes, Type<Narrow>{});
        // roi_align's max mode is too rare to be worth a float32-only instance.
        if constexpr (!std::is_same_v<Boxes, roi::UprightBoxes<float, false>>) {
          if (dtype == Dtype::float32)
            return body(boxes, Type<ManyChannelTile<Boxes, false, true>>{});
        }
      }
      body(boxes, Type<ManyChannelTile<Boxes, false>>{});
    });
  });
}

// Places the arrays of BinIndex and HotTiles in one workspace. Those that must be zeroed come
// first.
struct Layout {
  BinIndex index;
  HotTiles hot_tiles;
  int slices;
  int64_t zeroed_bytes, bytes = 0;

  // With a null `workspace`, this only computes the sizes.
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

// Builds the index, and then gathers. `argmaxes` is (bins, pitch), or absent for an average.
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
