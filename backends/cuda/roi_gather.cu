// The gradient of an RoI op's input. A block owns a tile of the map and a slice of the channels,
// finds the bins that touch it, and adds them up in their order. So there are no atomics, results
// repeat bit for bit, and each pixel is written once, in its own dtype and layout.
#include "cuda/roi_deep_tile.cuh"
#include "cuda/roi_flat_tile.cuh"
#include "cuda/roi_shallow_tile.cuh"

namespace cvops::cuda {
namespace {

// With more channels than this a plane, a deep tile has enough threads at work.
constexpr int kMostFlatChannels = 64;
// Each slice of a shallow tile repeats the geometry, which a deep one works out once.
constexpr int kMostShallowChannels = 8;

template <typename Tile, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce) void gather_tiles(
    const __grid_constant__ Problem problem) {
  __shared__ typename Tile::Shared shared;
  Tile(problem, shared).gather();
}

// Calls body with the kind of tile that suits the channels.
template <typename T, typename Boxes, typename Body>
void with_tile(const roi::Shape& shape, const Body& body) {
  if constexpr (std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
    if (shape.regions > 1 && shape.channels <= kMostFlatChannels) {
      return body(Type<FlatTile<T, Boxes>>{});
    }
  } else if constexpr (!std::is_same_v<T, double>) {
    if (shape.channels <= kMostShallowChannels) return body(Type<ShallowTile<T, Boxes>>{});
    using Narrow = DeepTile<T, Boxes, true>;
    if (shape.channels <= Narrow::kSlice) return body(Type<Narrow>{});
  }
  body(Type<DeepTile<T, Boxes, false>>{});
}

// `winners` has channels last. `room` is for the BinIndex.
void roi_gather(const Context& context, const Tensor& grad_input, const Tensor& rois,
                const Tensor& offset, const Numbers& options, const Tensor& grad,
                const Tensor& winners, const Tensor& room) {
  if (grad_input.numel() == 0) return;
  roi::with_boxes(grad_input, rois, offset, options, [&](auto value, auto boxes) {
    using T = decltype(value);
    using Boxes = decltype(boxes);
    const roi::Shape& shape = boxes.shape;
    const NumberedBins bins(boxes);
    with_tile<T, Boxes>(shape, [&](auto tile) {
      using Tile = typename decltype(tile)::type;
      const BinIndex index(shape, Tile::kHeight, Tile::kWidth, room);
      index.clear(context);
      constexpr int kIndexingThreads = 128;
      launch(context, index_bins<Boxes>,
             {ceil_div(shape.bins(), kIndexingThreads), kIndexingThreads}, bins, index);
      const int pitch = winners.sizes[3];
      const Gathering<T, Boxes> problem{
          bins, index, BinGradients<T>(grad), winners.data<int>(), pitch, {grad_input, shape}};
      const Grid grid{index.tiles(shape), Tile::kThreads, 0,
                      ceil_div(shape.channels, Tile::kSlice)};
      launch(context, gather_tiles<Tile, Gathering<T, Boxes>>, grid, problem);
    });
  });
}
CVOPS_KERNEL(roi_gather);

}  // namespace
}  // namespace cvops::cuda
