// Gathering many channels: a tile of a few pixels, of which each thread owns some channels.
#pragma once

#include "cuda/roi_search.cuh"

namespace cvops::cuda {

// A narrow one has a quarter of the channels. Its time goes into the search, which waits on memory,
// so its blocks are small and many run at once.
template <typename T, typename Boxes, bool Narrow>
class DeepTile {
 public:
  using A = Working<T>;
  // A row is 64 bytes of a float32 channel, which is enough to write at full speed.
  static constexpr int kPixels = kWarp, kWidth = 16, kHeight = kPixels / kWidth;
  // These leave a thread 80 or 128 registers.
  static constexpr int kThreads = Narrow ? 64 : 128, kBlocksAtOnce = Narrow ? 12 : 4;
  // Channels a thread, whose sums fill half of those.
  static constexpr int kOwned = Narrow ? 1 : 8 / sizeof(A), kSlice = kThreads * kOwned;
  // A thread weighs a strip of this many pixels for a bin.
  static constexpr int kStrip = 8, kStrips = kPixels / kStrip, kWeighedAtOnce = kThreads / kStrips;
  // Bins whose gradients are loaded before the first is used.
  static constexpr int kAhead = Boxes::Bin::kAverages ? 4 : 8;

  using Search = BinSearch<kThreads>;
  struct Shared {
    alignas(16) A weights[kWeighedAtOnce][kPixels];
    alignas(kStrips) bool has_weight[kWeighedAtOnce][kStrips];
    A sums[kSlice][kPixels + 1];
    typename Search::Shared search;
  };

  __device__ __forceinline__ DeepTile(const Gathering<T, Boxes>& problem, Shared& shared)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        plane_(problem.plane()),
        top_(problem.tile_row() * kHeight),
        left_(problem.tile_column() * kWidth),
        first_channel_(blockIdx.y * kSlice),
        channels_(min(shape_.channels - first_channel_, kSlice)) {}

  __device__ __forceinline__ void gather() {
    Search search(shared_.search, problem_.index, shape_, plane_,
                  {top_, min(top_ + kHeight, shape_.height), left_, left_ + kWidth});
    int count = search.next();
    if (count == 0) return write([](int, int) { return A(0); });
    for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] = 0; });
    if constexpr (Boxes::Bin::kAverages) {
      A sums[kOwned][kPixels] = {};
      for (; count > 0; count = search.next()) {
        for (int first = 0; first < count; first += kWeighedAtOnce) {
          add_weighted(shared_.search.found[kBins] + first, min(count - first, kWeighedAtOnce),
                       sums);
        }
      }
      for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] += sums[i][pixel]; });
    } else {
      for (; count > 0; count = search.next()) add_to_winners(shared_.search.found[kBins], count);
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
    for (int i = 0; i < kOwned * kPixels; ++i) body(i / kPixels, i % kPixels);
  }

  // This thread's channels of the rows of the next kAhead bins.
  template <typename Stored, typename Value>
  __device__ __forceinline__ void load(const Stored* rows, int pitch, const int* bins, int count,
                                       Value (&values)[kAhead][kOwned]) const {
    for (int b = 0; b < kAhead; ++b) {
      const Stored* row = rows + int64_t(bins[min(b, count - 1)]) * pitch + first_channel_;
      for (int i = 0; i < kOwned; ++i)
        values[b][i] = Value(__ldg(row + min(own_channel(i), channels_ - 1)));
    }
  }

  // A small matrix product: (channels x bins) by (bins x pixels), zeros included.
  __device__ __forceinline__ void add_weighted(const int* bins, int count,
                                               A (&sums)[kOwned][kPixels]) {
    A grad[kAhead][kOwned];
    load(problem_.grad, shape_.channels, bins, count, grad);
    if (threadIdx.x / kStrips < count) {
      const auto bin = problem_.bins[bins[threadIdx.x / kStrips]];
      const int first = threadIdx.x % kStrips * kStrip;
      A weights[kStrip];
      bin.weigh_row(top_ + first / kWidth, left_ + first % kWidth, weights);
      bool any = false;
      for (int i = 0; i < kStrip; ++i) {
        shared_.weights[threadIdx.x / kStrips][first + i] = weights[i] * bin.scale;
        any |= weights[i] != 0;
      }
      shared_.has_weight[threadIdx.x / kStrips][threadIdx.x % kStrips] = any;
    }
    __syncthreads();
    for (int first = 0; first < count && threadIdx.x / kWarp * kWarp < channels_; first += kAhead) {
      A next[kAhead][kOwned];
      load(problem_.grad, shape_.channels, bins + first + kAhead, count - first - kAhead, next);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        // A large bin's samples may all miss the tile.
        if (first + b < count && *reinterpret_cast<unsigned*>(shared_.has_weight[first + b]))
          add_bin(shared_.weights[first + b], grad[b], sums);
        for (int i = 0; i < kOwned; ++i) grad[b][i] = next[b][i];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_bin(const A (&weights)[kPixels], A (&grad)[kOwned],
                                          A (&sums)[kOwned][kPixels]) {
    for (int i = 0; i < kOwned; ++i) {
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
      A grad[kAhead][kOwned];
      int winners[kAhead][kOwned];
      load(problem_.grad, shape_.channels, bins + first, count - first, grad);
      load(problem_.winners, problem_.winners_pitch, bins + first, count - first, winners);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        if (first + b >= count) break;
        const auto bin = problem_.bins[bins[first + b]];
        for (int i = 0; i < kOwned; ++i) {
          if (winners[b][i] == roi::kNoWinner) continue;
          bin.for_each_tap_of(winners[b][i], [&](int pixel, A weight) {
            // A pixel can also match a column past the map's edge, which is never written.
            for (int row = 0; row < kHeight; ++row) {
              const unsigned column = pixel - corner - row * shape_.width;
              if (column < kWidth) own_sums(i)[row * kWidth + column] += weight * grad[b][i];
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
    const int rows = min(shape_.height - top_, kHeight),
              columns = min(shape_.width - left_, kWidth);
    if (target.column_stride == 1) {
      const int pixel = threadIdx.x % kPixels, row = pixel / kWidth, column = pixel % kWidth;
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
            *element = T(sum(channel, row * kWidth + column));
          }
        }
      }
    }
  }

  const Gathering<T, Boxes>& problem_;
  const roi::Shape& shape_;
  Shared& shared_;
  const int plane_, top_, left_, first_channel_, channels_;
};

}  // namespace cvops::cuda
