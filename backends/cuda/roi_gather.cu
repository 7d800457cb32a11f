// The gradient of an RoI op's input. A block owns a tile of the map and a slice of the channels,
// finds the bins that touch it, and adds them up in their order. So there are no atomics, results
// repeat bit for bit, and each pixel is written once, in its own dtype and layout.
#include "cuda/roi_deep_tile.cuh"
#include "cuda/roi_flat_tile.cuh"

namespace cvops::cuda {
namespace {

// With more channels than this a plane, a deep tile has enough threads at work.
constexpr int kMostFlatChannels = 64;

template <typename Tile, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce) void gather_tiles(
    const __grid_constant__ Problem problem) {
  __shared__ typename Tile::Shared shared;
  Tile(problem, shared).gather();
}

template <typename Tile, typename Problem>
void gather(const Context& context, Problem problem) {
  const roi::Shape& shape = problem.bins.boxes.shape;
  const int across = ceil_div(shape.width, Tile::kWidth),
            down = ceil_div(shape.height, Tile::kHeight);
  problem.tiles_across = Divisor(across), problem.tiles_down = Divisor(down);
  const Grid grid{int64_t(shape.planes()) * down * across, Tile::kThreads, 0,
                  ceil_div(shape.channels, Tile::kSlice)};
  launch(context, gather_tiles<Tile, Problem>, grid, problem);
}

// `grad` and `winners` have channels last. `rects` is int32 scratch (boxes + their rows + bins, 4),
// and `ranges`, if given, int32 zeros (images, 2).
void roi_gather(const Context& context, const Tensor& grad_input, const Tensor& rois,
                const Tensor& offset, const Numbers& options, const Tensor& grad,
                const Tensor& winners, const Tensor& rects, const Tensor& ranges) {
  roi::with_boxes(grad_input, rois, offset, options, [&](auto value, auto boxes) {
    using T = decltype(value);
    using Boxes = decltype(boxes);
    const roi::Shape& shape = boxes.shape;
    const NumberedBins bins(boxes);
    const BinIndex index(shape, rects.data<roi::Rect>(), ranges.data<int2>());
    constexpr int kBoxesABlock = 4;
    launch(context, index_bins<Boxes>, {ceil_div(shape.boxes, kBoxesABlock), kBoxesABlock * kWarp},
           bins, index);
    const int pitch = winners.sizes[3];
    const Gathering<T, Boxes> problem{
        bins, index, grad.data<T>(), winners.data<int>(), pitch, {grad_input, shape}};
    if constexpr (std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
      if (shape.regions > 1 && shape.channels <= kMostFlatChannels)
        return gather<FlatTile<T, Boxes>>(context, problem);
    }
    if constexpr (sizeof(T) < 8 && !std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>>) {
      using Narrow = DeepTile<T, Boxes, true>;
      if (shape.channels <= Narrow::kSlice) return gather<Narrow>(context, problem);
    }
    gather<DeepTile<T, Boxes, false>>(context, problem);
  });
}
CVOPS_KERNEL(roi_gather);

}  // namespace
}  // namespace cvops::cuda
