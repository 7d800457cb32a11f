// Gathering many channels: a tile of a few pixels, of which each thread owns some channels.
#pragma once

#include "cuda/roi_search.cuh"
#include "cuda/roi_tile_weights.cuh"

namespace cvops::cuda {

// A narrow one has a quarter of the channels. Its time goes into the search, which waits on memory,
// so its blocks are small and many run at once.
template <typename T, typename Boxes, bool Narrow>
class DeepTile : public SmallTile {
 public:
  using A = Working<T>;
  // These leave a thread 96 or 128 registers.
  static constexpr int kThreads = Narrow ? 64 : 128, kBlocksAtOnce = Narrow ? 10 : 4;
  // Channels a thread, whose sums fill half of those.
  static constexpr int kOwned = Narrow ? 1 : 8 / sizeof(A), kSlice = kThreads * kOwned;
  // As many as fit in shared memory beside the sums.
  static constexpr int kWeighedAtOnce = 256 / sizeof(A);
  // Bins whose gradients are loaded before the first is used.
  static constexpr int kAhead = Boxes::Bin::kAverages ? 4 : 8;

  using Search = BinSearch<kThreads>;
  struct Shared {
    TileWeights<A> weights[kWeighedAtOnce];
    A sums[kSlice][kPixels + 1];
    typename Search::Shared search;
  };

  __device__ __forceinline__ DeepTile(const Gathering<T, Boxes>& problem, Shared& shared)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        plane_(problem.plane()),
        top_(problem.top()),
        left_(problem.left()),
        first_channel_(blockIdx.y * kSlice),
        channels_(min(shape_.channels - first_channel_, kSlice)) {}

  __device__ __forceinline__ void gather() {
    Search search(shared_.search, problem_, kHeight, kWidth);
    int count = search.next();
    if (count == 0) return write_zeros();
    for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] = 0; });
    if constexpr (Boxes::Bin::kAverages) {
      A sums[kOwned][kPixels] = {};
      for (; count > 0; count = search.next()) {
        for (int first = 0; first < count; first += kWeighedAtOnce) {
          add_weighted(shared_.search.found + first, min(count - first, kWeighedAtOnce), sums);
        }
      }
      for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] += sums[i][pixel]; });
    } else {
      for (; count > 0; count = search.next()) add_to_winners(shared_.search.found, count);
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

  // Channels beyond the last are read as the last, and never written.
  __device__ __forceinline__ int channel_to_read(int i) const {
    return first_channel_ + min(own_channel(i), channels_ - 1);
  }

  // This thread's channels of the next kAhead bins.
  __device__ __forceinline__ void load_grads(const int* bins, int count,
                                             A (&grads)[kAhead][kOwned]) const {
    for (int b = 0; b < kAhead; ++b) {
      const T* bin = problem_.grad[bins[min(b, count - 1)]];
      for (int i = 0; i < kOwned; ++i) grads[b][i] = problem_.grad.of(bin, channel_to_read(i));
    }
  }

  __device__ __forceinline__ void load_winners(const int* bins, int count,
                                               int (&winners)[kAhead][kOwned]) const {
    for (int b = 0; b < kAhead; ++b) {
      const int* bin = problem_.winners_of(bins[min(b, count - 1)]);
      for (int i = 0; i < kOwned; ++i) winners[b][i] = __ldg(bin + channel_to_read(i));
    }
  }

  // A small matrix product: (channels x bins) by (bins x pixels).
  __device__ __forceinline__ void add_weighted(const int* bins, int count,
                                               A (&sums)[kOwned][kPixels]) {
    A grad[kAhead][kOwned];
    load_grads(bins, count, grad);
    if (threadIdx.x < count) {
      shared_.weights[threadIdx.x].weigh(problem_.bins[bins[threadIdx.x]], top_, left_);
    }
    __syncthreads();
    for (int first = 0; first < count && threadIdx.x / kWarp * kWarp < channels_; first += kAhead) {
      A next[kAhead][kOwned];
      load_grads(bins + first + kAhead, count - first - kAhead, next);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        if (first + b < count) add_bin(shared_.weights[first + b], grad[b], sums);
        for (int i = 0; i < kOwned; ++i) grad[b][i] = next[b][i];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_bin(const TileWeights<A>& weights, A (&grad)[kOwned],
                                          A (&sums)[kOwned][kPixels]) {
    for (int i = 0; i < kOwned; ++i) {
      if (isfinite(grad[i])) continue;
      // Times a zero, it would spread to pixels that the bin does not touch.
#pragma unroll 1
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (weights.of[pixel] != 0) own_sums(i)[pixel] += weights.of[pixel] * grad[i];
      }
      grad[i] = 0;
    }
    const unsigned strips = weights.strips;
#pragma unroll
    for (int first = 0; first < kPixels; first += kStrip) {
      if (!(strips >> first / kStrip & 1)) continue;
      for (int pixel = first; pixel < first + kStrip; ++pixel) {
        for (int i = 0; i < kOwned; ++i) sums[i][pixel] += weights.of[pixel] * grad[i];
      }
    }
  }

  __device__ __forceinline__ void add_to_winners(const int* bins, int count) {
    const int corner = top_ * shape_.width + left_;
    for (int first = 0; first < count; first += kAhead) {
      A grad[kAhead][kOwned];
      int winners[kAhead][kOwned];
      load_grads(bins + first, count - first, grad);
      load_winners(bins + first, count - first, winners);
#pragma unroll
      for (int b = 0; b < kAhead; ++b) {
        if (first + b >= count) break;
        const auto bin = problem_.bins[bins[first + b]];
        for (int i = 0; i < kOwned; ++i) {
          if (winners[b][i] == roi::kNoWinner) continue;
          bin.for_each_tap_of(winners[b][i], [&](int pixel, A weight) {
            for_each_place(pixel - corner, shape_.width,
                           [&](int place) { own_sums(i)[place] += weight * grad[b][i]; });
          });
        }
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ T* corner() const {
    const roi::Planes<T>& target = problem_.target;
    return target[plane_] + first_channel_ * target.channel_stride + top_ * target.row_stride +
           left_ * target.column_stride;
  }

  // With a few boxes this is all that most blocks do, so it stores 16 bytes a lane where it can.
  __device__ __forceinline__ void write_zeros() const {
    constexpr int kPack = kWidestLoad / sizeof(T), kPacks = kPixels / kPack;
    const roi::Planes<T>& target = problem_.target;
    if (target.column_stride != 1 || (target.row_stride | target.channel_stride) % kPack != 0 ||
        shape_.width % kPack != 0 || reinterpret_cast<uintptr_t>(corner()) % kWidestLoad != 0) {
      return write([](int, int) { return A(0); });
    }
    const int pixel = threadIdx.x % kPacks * kPack, row = pixel / kWidth, column = pixel % kWidth;
    if (top_ + row >= shape_.height || left_ + column >= shape_.width) return;
    T* first = corner() + row * target.row_stride + column;
    for (int channel = threadIdx.x / kPacks; channel < channels_; channel += kThreads / kPacks) {
      *reinterpret_cast<uint4*>(first + channel * target.channel_stride) = {};
    }
  }

  // Lanes run along whichever of channels and pixels are dense.
  template <typename Sum>
  __device__ __forceinline__ void write(const Sum& sum) const {
    const roi::Planes<T>& target = problem_.target;
    const int rows = min(shape_.height - top_, kHeight),
              columns = min(shape_.width - left_, kWidth);
    if (target.column_stride == 1) {
      const int pixel = threadIdx.x % kPixels, row = pixel / kWidth, column = pixel % kWidth;
      if (row >= rows || column >= columns) return;
      constexpr int step = kThreads / kPixels;
      T* element = corner() + row * target.row_stride + column +
                   threadIdx.x / kPixels * target.channel_stride;
#pragma unroll 8
      for (int channel = threadIdx.x / kPixels; channel < channels_; channel += step) {
        *element = T(sum(channel, pixel));
        element += step * target.channel_stride;
      }
    } else {
      for (int channel = threadIdx.x; channel < channels_; channel += kThreads) {
        for (int row = 0; row < rows; ++row) {
          T* element = corner() + channel * target.channel_stride + row * target.row_stride;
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
