// The input gradient of a tile with many channels, which is the usual case in a detector.
//
// Each thread owns one or two channels of all 32 pixels. For an average, the work is a small GEMM
// of gradients (channels x bins) by weights (bins x pixels). One thread per bin computes the
// weights into shared memory, so all channels share the cost of the geometry, and the sums stay in
// registers. For a maximum, a thread adds each gradient at its argmax, in shared memory.
#pragma once

#include "cuda/roi/search.cuh"
#include "cuda/roi/tile_weights.cuh"

namespace cvops::cuda {

// A Narrow tile has a quarter as many channels. It spends its time in the search, waiting for
// memory, so its blocks are small and many are resident at once. A Float32Only tile fixes the dtype
// at compile time, which makes it about a tenth faster.
template <typename Boxes, bool Narrow, bool Float32Only = false>
class ManyChannelTile : public SmallTile {
 public:
  using A = typename Boxes::Number;
  // These launch bounds leave a thread 96 registers if Narrow, and otherwise 128.
  static constexpr int kThreads = Narrow ? 64 : 128, kMinBlocksPerSm = Narrow ? 10 : 4;
  // A thread's sums take up to half of its registers.
  static constexpr int kChannelsPerThread = Narrow ? 1 : 8 / sizeof(A),
                       kSlice = kThreads * kChannelsPerThread;
  static constexpr int kSumsPerThread = kChannelsPerThread * kPixels;
  // The weights of this many bins fit in shared memory beside the sums.
  static constexpr int kBinsPerStep = 256 / sizeof(A);
  // The gradients of this many bins are loaded ahead of their use, to hide the latency.
  static constexpr int kPrefetchBins = sizeof(A) == 8                              ? 1
                                       : std::is_same_v<Boxes, roi::PixelBoxes<A>> ? 8
                                                                                   : 4;

  using Search = BinSearch<kThreads>;
  struct Shared {
    TileWeights<A> weights[kBinsPerStep];
    A sums[kSlice][kPixels + 1];
    typename Search::Shared search;
  };

  __device__ __forceinline__ ManyChannelTile(const GatherParams<Boxes>& problem, Shared& shared,
                                             const TileTask& task)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        task_(task),
        plane_(problem.plane(task.tile)),
        top_(problem.top(task.tile)),
        left_(problem.left(task.tile)),
        first_channel_(blockIdx.y * kSlice),
        channels_(min(shape_.channels - first_channel_, kSlice)) {}

  __device__ __forceinline__ void gather(Search& search) {
    const int count = search.next();
    const bool is_empty = count == 0 && task_.splits == 1;
    if (is_empty && write_wide_zeros()) return;
    if (!is_empty) {
      accumulate(search, count);
      const auto own_sum = [&](int i) -> A& { return own_sums(i / kPixels)[i % kPixels]; };
      if (!problem_.hot_tiles.template merge<A, kThreads, kSumsPerThread>(task_, own_sum)) return;
      __syncthreads();
    }
    type().with_type([&](auto stored) { write<decltype(stored)>(is_empty); });
  }

 private:
  using Bits = typename BinGradients<A>::Bits;

  // The dtype of the output's gradient and of the input's, which are the same.
  __device__ __forceinline__ FloatDecoder<A> type() const {
    return {Float32Only ? Dtype::float32 : problem_.target.dtype};
  }

  // Sums all the tile's bins into shared memory. The search has already found the first `count`.
  __device__ __forceinline__ void accumulate(Search& search, int count) {
    for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] = 0; });
    if constexpr (Boxes::Bin::kAverages) {
      A sums[kChannelsPerThread][kPixels] = {};
      for (; count > 0; count = search.next()) {
        for (int first = 0; first < count; first += kBinsPerStep) {
          add_weighted(shared_.search.found + first, min(count - first, kBinsPerStep), sums);
        }
      }
      for_each_sum([&](int i, int pixel) { own_sums(i)[pixel] += sums[i][pixel]; });
    } else {
      for (; count > 0; count = search.next()) add_at_argmax(shared_.search.found, count);
    }
  }

  __device__ __forceinline__ static int own_channel(int i) { return i * kThreads + threadIdx.x; }
  __device__ __forceinline__ A* own_sums(int i) const { return shared_.sums[own_channel(i)]; }

  template <typename Body>
  __device__ __forceinline__ static void for_each_sum(const Body& body) {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread * kPixels; ++i) body(i / kPixels, i % kPixels);
  }

  // Channels past the end are clamped to the last one. Their sums are never stored.
  __device__ __forceinline__ int channel_to_read(int i) const {
    return first_channel_ + min(own_channel(i), channels_ - 1);
  }

  // Loads this thread's channels of the next kPrefetchBins bins.
  __device__ __forceinline__ void load_grads(
      const int* bins, int count, Bits (&grads)[kPrefetchBins][kChannelsPerThread]) const {
    for (int b = 0; b < kPrefetchBins; ++b) {
      const char* bin = problem_.grad[bins[min(b, count - 1)]];
      for (int i = 0; i < kChannelsPerThread; ++i)
        grads[b][i] = type().load(problem_.grad.at(bin, channel_to_read(i)));
    }
  }

  __device__ __forceinline__ void load_argmaxes(
      const int* bins, int count, int (&argmaxes)[kPrefetchBins][kChannelsPerThread]) const {
    for (int b = 0; b < kPrefetchBins; ++b) {
      const int* bin = problem_.argmaxes_of(bins[min(b, count - 1)]);
      for (int i = 0; i < kChannelsPerThread; ++i) argmaxes[b][i] = __ldg(bin + channel_to_read(i));
    }
  }

  // One step of the GEMM, over at most kBinsPerStep bins.
  __device__ __forceinline__ void add_weighted(const int* bins, int count,
                                               A (&sums)[kChannelsPerThread][kPixels]) {
    Bits grad[kPrefetchBins][kChannelsPerThread];
    load_grads(bins, count, grad);
    if (threadIdx.x < count) {
      shared_.weights[threadIdx.x].compute_weights(problem_.bins[bins[threadIdx.x]], top_, left_);
    }
    __syncthreads();
    for (int first = 0; first < count && threadIdx.x / kWarpSize * kWarpSize < channels_;
         first += kPrefetchBins) {
      Bits next[kPrefetchBins][kChannelsPerThread];
      load_grads(bins + first + kPrefetchBins, count - first - kPrefetchBins, next);
#pragma unroll
      for (int b = 0; b < kPrefetchBins; ++b) {
        if (first + b < count) add_bin(shared_.weights[first + b], grad[b], sums);
        for (int i = 0; i < kChannelsPerThread; ++i) grad[b][i] = next[b][i];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_bin(const TileWeights<A>& weights,
                                          const Bits (&loaded)[kChannelsPerThread],
                                          A (&sums)[kChannelsPerThread][kPixels]) {
    A grad[kChannelsPerThread];
    for (int i = 0; i < kChannelsPerThread; ++i) {
      grad[i] = type().value(loaded[i]);
      if (isfinite(grad[i])) continue;
      // An infinity or NaN times a zero weight would put NaN in pixels that the bin does not touch.
#pragma unroll 1
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (weights.of[pixel] != 0) own_sums(i)[pixel] += weights.of[pixel] * grad[i];
      }
      grad[i] = 0;
    }
    const unsigned segment_mask = weights.segment_mask;
#pragma unroll
    for (int first = 0; first < kPixels; first += kSegment) {
      if (!(segment_mask >> first / kSegment & 1)) continue;
      for (int pixel = first; pixel < first + kSegment; ++pixel) {
        for (int i = 0; i < kChannelsPerThread; ++i) sums[i][pixel] += weights.of[pixel] * grad[i];
      }
    }
  }

  __device__ __forceinline__ void add_at_argmax(const int* bins, int count) {
    const int first_pixel = top_ * shape_.width + left_;
    for (int first = 0; first < count; first += kPrefetchBins) {
      Bits grad[kPrefetchBins][kChannelsPerThread];
      int argmaxes[kPrefetchBins][kChannelsPerThread];
      load_grads(bins + first, count - first, grad);
      load_argmaxes(bins + first, count - first, argmaxes);
#pragma unroll
      for (int b = 0; b < kPrefetchBins; ++b) {
        if (first + b >= count) break;
        const auto bin = problem_.bins[bins[first + b]];
        for (int i = 0; i < kChannelsPerThread; ++i) {
          if (argmaxes[b][i] == roi::kNoArgmax) continue;
          const A upstream = type().value(grad[b][i]);
          bin.for_each_tap_of(argmaxes[b][i], [&](int pixel, A weight) {
            for_each_tile_pixel(pixel - first_pixel, shape_.width, [&](int tile_pixel) {
              own_sums(i)[tile_pixel] += weight * upstream;
            });
          });
        }
      }
    }
    __syncthreads();
  }

  // Returns the offset of the tile's first element in the input's gradient, in elements.
  __device__ __forceinline__ int64_t corner() const {
    const roi::FeatureMap& target = problem_.target;
    return target.start_of(plane_) + first_channel_ * target.channel_stride +
           top_ * target.row_stride + left_ * target.column_stride;
  }

  // Zeroes the tile with 16-byte stores, or returns false if the layout does not allow them. When
  // there are few boxes, this is all that most blocks do.
  __device__ __forceinline__ bool write_wide_zeros() const {
    const roi::FeatureMap& target = problem_.target;
    const int size = size_of(type().dtype), packs = kPixels * size / kMaxLoadBytes,
              log2_packs = __ffs(packs) - 1;
    const int64_t strides = (target.row_stride | target.channel_stride | shape_.width) * size;
    char* first = static_cast<char*>(target.address) + corner() * size;
    if (target.column_stride != 1 || (strides | reinterpret_cast<uintptr_t>(first)) % kMaxLoadBytes)
      return false;
    const int pixel = (threadIdx.x * kPixels >> log2_packs) % kPixels, row = pixel / kWidth,
              column = pixel % kWidth;
    if (top_ + row >= shape_.height || left_ + column >= shape_.width) return true;
    first += (row * target.row_stride + column) * size;
    for (int channel = threadIdx.x >> log2_packs; channel < channels_;
         channel += kThreads >> log2_packs) {
      *reinterpret_cast<uint4*>(first + channel * target.channel_stride * size) = {};
    }
    return true;
  }

  // Adjacent lanes take adjacent pixels or adjacent channels, whichever makes the stores coalesce.
  template <typename T>
  __device__ __forceinline__ void write(bool zeros) const {
    const roi::FeatureMap& target = problem_.target;
    T* const first = static_cast<T*>(target.address) + corner();
    const auto sum = [&](int channel, int pixel) {
      return zeros ? A(0) : shared_.sums[channel][pixel];
    };
    const int rows = min(shape_.height - top_, kHeight),
              columns = min(shape_.width - left_, kWidth);
    if (target.column_stride == 1) {
      const int pixel = threadIdx.x % kPixels, row = pixel / kWidth, column = pixel % kWidth;
      if (row >= rows || column >= columns) return;
      constexpr int step = kThreads / kPixels;
      T* element =
          first + row * target.row_stride + column + threadIdx.x / kPixels * target.channel_stride;
#pragma unroll 8
      for (int channel = threadIdx.x / kPixels; channel < channels_; channel += step) {
        *element = T(sum(channel, pixel));
        element += step * target.channel_stride;
      }
    } else {
      for (int channel = threadIdx.x; channel < channels_; channel += kThreads) {
        for (int row = 0; row < rows; ++row) {
          T* element = first + channel * target.channel_stride + row * target.row_stride;
#pragma unroll 8
          for (int column = 0; column < columns; ++column, element += target.column_stride) {
            *element = T(sum(channel, row * kWidth + column));
          }
        }
      }
    }
  }

  const GatherParams<Boxes>& problem_;
  const roi::Shape& shape_;
  Shared& shared_;
  const TileTask& task_;
  const int plane_, top_, left_, first_channel_, channels_;
};

}  // namespace cvops::cuda
