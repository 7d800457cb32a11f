// The gradient of an RoI op's input. A block owns a tile of the map and up to 256 channels, finds
// the bins that touch it, and adds them up in their order. So there are no atomics, results repeat
// bit for bit, and each pixel is written once, in its own dtype and layout.
#include "cuda/roi_search.cuh"

namespace cvops::cuda {
namespace {

#ifndef ROI_TILE_W
#define ROI_TILE_W 16
#endif
#ifndef ROI_AHEAD
#define ROI_AHEAD 4
#endif
#ifndef ROI_BLOCKS
#define ROI_BLOCKS 4
#endif
constexpr int kThreads = 128;
// A row of a tile is 64 bytes of a float32 channel, which is enough to write at full speed.
constexpr int kPixels = kWarp, kTileWidth = ROI_TILE_W, kTileHeight = kPixels / kTileWidth;
// A thread weighs this many pixels of a bin.
constexpr int kStrip = 8, kStrips = kPixels / kStrip, kWeighedAtOnce = kThreads / kStrips;
// Bins whose gradients are loaded before the first is used.
constexpr int kAhead = ROI_AHEAD;

// A thread's sums fill 64 registers.
template <typename T>
constexpr int kOwned = 8 / sizeof(Working<T>);
template <typename T>
constexpr int kSlice = kThreads * kOwned<T>;

template <typename T, typename Boxes>
struct Problem {
  NumberedBins<Boxes> bins;
  BinIndex index;
  const T* grad;       // (bins, channels)
  const int* winners;  // (bins, winners_pitch), for a maximum
  int winners_pitch;
  roi::Planes<T> target;
  Divisor tiles_across, tiles_down;
};

template <typename T, typename Boxes>
class Tile {
 public:
  using A = Working<T>;
  using Search = BinSearch<kThreads>;
  struct Shared {
    alignas(16) A weights[kWeighedAtOnce][kPixels];
    A sums[kSlice<T>][kPixels + 1];
    typename Search::Shared search;
  };

  __device__ __forceinline__ Tile(const Problem<T, Boxes>& problem, Shared& shared)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        plane_(blockIdx.x / problem.tiles_across / problem.tiles_down),
        top_(blockIdx.x / problem.tiles_across % problem.tiles_down * kTileHeight),
        left_(blockIdx.x % problem.tiles_across * kTileWidth),
        first_channel_(blockIdx.y * kSlice<T>),
        channels_(min(shape_.channels - first_channel_, kSlice<T>)) {}

  __device__ __forceinline__ void gather() {
    const int above = plane_ * shape_.height;
    Search search(
        shared_.search, problem_.index, shape_, problem_.bins.bins_a_box,
        plane_ / (shape_.classes * shape_.regions),
        {above + top_, above + min(top_ + kTileHeight, shape_.height), left_, left_ + kTileWidth});
    int count = search.next();
    if (count == 0) return write([](int, int) { return A(0); });
    for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] = 0; });
    if constexpr (Boxes::Bin::kAverages) {
      A sums[kOwned<T>][kPixels] = {};
      for (; count > 0; count = search.next()) {
        for (int first = 0; first < count; first += kWeighedAtOnce) {
          add_weighted(shared_.search.bins + first, min(count - first, kWeighedAtOnce), sums);
        }
      }
      for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] += sums[i][pixel]; });
    } else {
      for (; count > 0; count = search.next()) add_to_winners(shared_.search.bins, count);
    }
    __syncthreads();
    write([&](int channel, int pixel) { return shared_.sums[channel][pixel]; });
  }

 private:
  __device__ __forceinline__ static int own_channel(int i) { return i * kThreads + threadIdx.x; }
  __device__ __forceinline__ A* own_sums(int i) const { return shared_.sums[own_channel(i)]; }

  template <typename Body>
  __device__ __forceinline__ static void for_each_sum(const Body& body) {
#pragma unroll
    for (int i = 0; i < kOwned<T> * kPixels; ++i) body(i / kPixels, i % kPixels);
  }

  // This thread's channels of the rows of the next kAhead bins.
  template <typename Stored, typename Value>
  __device__ __forceinline__ void load(const Stored* rows, int pitch, const int* bins, int count,
                                       Value (&values)[kAhead][kOwned<T>]) const {
    for (int b = 0; b < kAhead; ++b) {
      const Stored* row = rows + int64_t(bins[min(b, count - 1)]) * pitch + first_channel_;
      for (int i = 0; i < kOwned<T>; ++i)
        values[b][i] = Value(__ldg(row + min(own_channel(i), channels_ - 1)));
    }
  }

  // A small matrix product: (channels x bins) by (bins x pixels), zeros included.
  __device__ __forceinline__ void add_weighted(const int* bins, int count,
                                               A (&sums)[kOwned<T>][kPixels]) {
    A grad[kAhead][kOwned<T>];
    load(problem_.grad, shape_.channels, bins, count, grad);
    if (threadIdx.x / kStrips < count) {
      const auto bin = problem_.bins[bins[threadIdx.x / kStrips]];
      const int first = threadIdx.x % kStrips * kStrip;
      A weights[kStrip];
      bin.weigh_row(top_ + first / kTileWidth, left_ + first % kTileWidth, weights);
      for (int i = 0; i < kStrip; ++i)
        shared_.weights[threadIdx.x / kStrips][first + i] = weights[i] * bin.scale;
    }
    __syncthreads();
    for (int first = 0; first < count && threadIdx.x / kWarp * kWarp < channels_; first += kAhead) {
      A next[kAhead][kOwned<T>];
      load(problem_.grad, shape_.channels, bins + first + kAhead, count - first - kAhead, next);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        if (first + b < count) add_bin(shared_.weights[first + b], grad[b], sums);
        for (int i = 0; i < kOwned<T>; ++i) grad[b][i] = next[b][i];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_bin(const A (&weights)[kPixels], A (&grad)[kOwned<T>],
                                          A (&sums)[kOwned<T>][kPixels]) {
    for (int i = 0; i < kOwned<T>; ++i) {
      if (isfinite(grad[i])) continue;
      // Times a zero, it would spread to pixels that the bin does not touch.
#pragma unroll 1
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (weights[pixel] != 0) own_sums(i)[pixel] += weights[pixel] * grad[i];
      }
      grad[i] = 0;
    }
    for_each_sum([&](int i, int pixel) { sums[i][pixel] += weights[pixel] * grad[i]; });
  }

  __device__ __forceinline__ void add_to_winners(const int* bins, int count) {
    const int corner = top_ * shape_.width + left_;
    for (int first = 0; first < count; first += kAhead) {
      A grad[kAhead][kOwned<T>];
      int winners[kAhead][kOwned<T>];
      load(problem_.grad, shape_.channels, bins + first, count - first, grad);
      load(problem_.winners, problem_.winners_pitch, bins + first, count - first, winners);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        if (first + b >= count) break;
        const auto bin = problem_.bins[bins[first + b]];
        for (int i = 0; i < kOwned<T>; ++i) {
          if (winners[b][i] == roi::kNoWinner) continue;
          bin.for_each_tap_of(winners[b][i], [&](int pixel, A weight) {
            // A pixel can also match a column past the map's edge, which is never written.
            for (int row = 0; row < kTileHeight; ++row) {
              const unsigned column = pixel - corner - row * shape_.width;
              if (column < kTileWidth)
                own_sums(i)[row * kTileWidth + column] += weight * grad[b][i];
            }
          });
        }
      }
    }
    __syncthreads();
  }

  // Lanes run along whichever of channels and pixels are dense.
  template <typename Sum>
  __device__ __forceinline__ void write(const Sum& sum) const {
    const roi::Planes<T>& target = problem_.target;
    T* corner = target[plane_] + first_channel_ * target.channel_stride + top_ * target.row_stride +
                left_ * target.column_stride;
    const int rows = min(shape_.height - top_, kTileHeight),
              columns = min(shape_.width - left_, kTileWidth);
    if (target.column_stride == 1) {
      const int pixel = threadIdx.x % kPixels, row = pixel / kTileWidth,
                column = pixel % kTileWidth;
      if (row >= rows || column >= columns) return;
      constexpr int step = kThreads / kPixels;
      T* element =
          corner + row * target.row_stride + column + threadIdx.x / kPixels * target.channel_stride;
#pragma unroll 8
      for (int channel = threadIdx.x / kPixels; channel < channels_; channel += step) {
        *element = T(sum(channel, pixel));
        element += step * target.channel_stride;
      }
    } else {
      for (int channel = threadIdx.x; channel < channels_; channel += kThreads) {
        for (int row = 0; row < rows; ++row) {
          T* element = corner + channel * target.channel_stride + row * target.row_stride;
#pragma unroll 8
          for (int column = 0; column < columns; ++column, element += target.column_stride) {
            *element = T(sum(channel, row * kTileWidth + column));
          }
        }
      }
    }
  }

  const Problem<T, Boxes>& problem_;
  const roi::Shape& shape_;
  Shared& shared_;
  const int plane_, top_, left_, first_channel_, channels_;
};

template <typename T, typename Boxes>
__global__ __launch_bounds__(kThreads, ROI_BLOCKS) void gather_tiles(
    const __grid_constant__ Problem<T, Boxes> problem) {
  __shared__ typename Tile<T, Boxes>::Shared shared;
  Tile<T, Boxes>(problem, shared).gather();
}

// `grad` and `winners` have channels last. `rects` is int32 scratch (bins + boxes, 4), and
// `ranges`, if given, int32 zeros (images, 2).
void roi_gather(const Context& context, const Tensor& grad_input, const Tensor& rois,
                const Tensor& offset, const Numbers& options, const Tensor& grad,
                const Tensor& winners, const Tensor& rects, const Tensor& ranges) {
  roi::with_boxes(grad_input, rois, offset, options, [&](auto value, auto boxes) {
    using T = decltype(value);
    using Boxes = decltype(boxes);
    const roi::Shape& shape = boxes.shape;
    const NumberedBins bins(boxes);
    const BinIndex index{rects.data<roi::Rect>(), rects.data<roi::Rect>() + shape.bins(),
                         ranges.data<int2>()};
    launch(context, index_bins<Boxes>, {ceil_div(shape.boxes, kThreads / kWarp), kThreads}, bins,
           index);
    const int across = ceil_div(shape.width, kTileWidth),
              down = ceil_div(shape.height, kTileHeight);
    const Problem<T, Boxes> problem{bins,
                                    index,
                                    grad.data<T>(),
                                    winners.data<int>(),
                                    int(winners.sizes[3]),
                                    {grad_input, shape},
                                    Divisor(across),
                                    Divisor(down)};
    const Grid grid{int64_t(shape.planes()) * down * across, kThreads, 0,
                    ceil_div(shape.channels, kSlice<T>)};
    launch(context, gather_tiles<T, Boxes>, grid, problem);
  });
}
CVOPS_KERNEL(roi_gather);

}  // namespace
}  // namespace cvops::cuda
