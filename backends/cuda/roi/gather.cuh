// The gradient of an RoI op's input. A block owns a tile of the map and a slice of the channels,
// finds the bins that touch it, and adds them up in their order. So there are no atomics, results
// repeat bit for bit, and each pixel is written once, in its own dtype and layout.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/roi/deep_tile.cuh"
#include "cuda/roi/flat_tile.cuh"
#include "cuda/roi/shallow_tile.cuh"

namespace cvops::cuda::tiling {

// With more channels than this a plane, a deep tile has enough threads at work.
constexpr int kMaxFlatChannels = 64;
// Each slice of a shallow tile repeats the geometry, which a deep one works out once.
constexpr int kMaxShallowChannels = 8;

template <typename Tile, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce) void gather_tiles(
    const __grid_constant__ Problem problem) {
  __shared__ typename Tile::Shared shared;
  // In registers it would crowd out the sums.
  __shared__ Share share;
  if (threadIdx.x == 0) {
    share = problem.by_helpers ? problem.crowds.share_of_helper() : Share{int(blockIdx.x), 0, 1, 0};
  }
  __syncthreads();
  if (share.tile < 0) return;
  typename Tile::Search search(shared.search, problem, share, Tile::kHeight, Tile::kWidth);
  if (problem.crowds.slots && !problem.by_helpers &&
      problem.crowds.is_crowded(problem.index, search.count_octets())) {
    return problem.crowds.list(share.tile);
  }
  Tile(problem, shared, share).gather(search);
}

// Calls body(the boxes, the kind of tile that suits the channels).
template <typename Body>
void with_tile(const roi::Problem& problem, Dtype dtype, const Body& body) {
  const roi::Shape& shape = problem.shape;
  with_working_type(problem.rois.dtype, [&](auto number) {
    roi::with_boxes<decltype(number)>(problem, [&](auto boxes) {
      using Boxes = decltype(boxes);
      if constexpr (std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
        if (shape.regions > 1 && shape.channels <= kMaxFlatChannels) {
          return body(boxes, Type<FlatTile<Boxes>>{});
        }
      } else if constexpr (std::is_same_v<typename Boxes::Number, float>) {
        if (shape.channels <= kMaxShallowChannels) return body(boxes, Type<ShallowTile<Boxes>>{});
        using Narrow = DeepTile<Boxes, true>;
        if (shape.channels <= Narrow::kSlice) return body(boxes, Type<Narrow>{});
        if constexpr (!std::is_same_v<Boxes, roi::UprightBoxes<float, false>>) {  // which is rare
          if (dtype == Dtype::float32) return body(boxes, Type<DeepTile<Boxes, false, true>>{});
        }
      }
      body(boxes, Type<DeepTile<Boxes, false>>{});
    });
  });
}

// The index and the crowds, laid out in one block of scratch whose start is zeroed.
struct Layout {
  BinIndex index;
  Crowds crowds;
  int slices;
  int64_t zeroed_bytes, bytes = 0;

  // With no `room`, only the sizes mean anything.
  template <typename Tile>
  Layout(Type<Tile>, const roi::Shape& shape, char* room)
      : index(shape, Tile::kHeight, Tile::kWidth),
        crowds(shape, index),
        slices(ceil_div(shape.channels, Tile::kSlice)) {
    const auto take = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::decay_t<decltype(array)>>(uintptr_t(room) + bytes);
      bytes += ceil_div<int64_t>(count * sizeof(*array), kMaxLoadBytes) * kMaxLoadBytes;
    };
    const int64_t slots = int64_t(slices) * crowds.slots;
    take(index.words_of_images, shape.images), take(index.marks, int64_t(index.sets) * index.words);
    if (slots) take(index.coverage, 1), take(crowds.count, 1), take(crowds.arrivals, slots);
    zeroed_bytes = bytes;
    typename Tile::A* partial_sums;
    take(index.rects, shape.bins()), take(crowds.tiles, crowds.helpers(index));
    take(partial_sums, slots * Tile::kThreads * Tile::kSumsAThread);
    crowds.partial_sums = partial_sums;
  }
};

inline Tensor shape_of_room(const roi::Problem& problem, Dtype dtype) {
  int64_t bytes;
  with_tile(problem, dtype,
            [&](auto, auto tile) { bytes = Layout(tile, problem.shape, nullptr).bytes; });
  return Tensor::dense(Dtype::uint8, {bytes});
}

// `winners` is (bins, pitch).
inline void write_input_gradient(const Context& context, const roi::Problem& problem,
                                 const Tensor& grad, const Tensor& winners, const Tensor& room,
                                 const Tensor& grad_input) {
  const roi::Shape& shape = problem.shape;
  with_tile(problem, grad.dtype, [&](auto boxes, auto tile) {
    using Boxes = decltype(boxes);
    using Tile = typename decltype(tile)::type;
    const Layout layout(tile, shape, room.data<char>());
    const NumberedBins bins(boxes);
    fill_with_zeros(context, room.narrow(0, 0, layout.zeroed_bytes));
    launch(context, index_bins<Boxes>, {ceil_div(shape.bins(), kIndexingThreads), kIndexingThreads},
           bins, layout.index);
    Gathering<Boxes> gathering{bins,
                               layout.index,
                               layout.crowds,
                               {grad, shape},
                               winners.data<int>(),
                               int(winners.sizes[1]),
                               {grad_input, shape}};
    for (const int64_t blocks :
         {layout.index.tiles, int64_t(layout.crowds.helpers(layout.index))}) {
      launch(context, gather_tiles<Tile, Gathering<Boxes>>,
             {blocks, Tile::kThreads, 0, layout.slices}, gathering);
      gathering.by_helpers = true;
    }
  });
}

}  // namespace cvops::cuda::tiling
