// The input gradient of a tile in position-sensitive pooling, where there are many planes, each
// with few channels and few bins.
//
// The tile is large, 16 x 32 pixels, so that one search for bins serves many pixels. Each thread
// owns a segment of four pixels of a row, and computes the weights of the bins that overlap it.
#pragma once

#include "cuda/roi/search.cuh"

namespace cvops::cuda {

template <typename Boxes>
class ManyPlaneTile {
 public:
  using A = typename Boxes::Number;
  // A thread's sums, for kSlice channels of kSegment pixels, fill 64 registers.
  static constexpr int kThreads = 128, kSegment = 4, kWidth = 32,
                       kHeight = kThreads * kSegment / kWidth;
  static constexpr int kSlice = 64 / sizeof(A), kSumsPerThread = kSlice * kSegment;
  // This launch bound leaves each thread 128 registers.
  static constexpr int kMinBlocksPerSm = 4;
  using Search = BinSearch<kThreads>;
  struct Shared {
    typename Search::Shared search;
  };

  __device__ __forceinline__ ManyPlaneTile(const GatherParams<Boxes>& problem, Shared& shared,
                                           const TileTask& task)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        task_(task),
        plane_(problem.plane(task.tile)),
        top_(problem.top(task.tile)),
        left_(problem.left(task.tile)),
        y_(top_ + threadIdx.x * kSegment / kWidth),
        x_(left_ + threadIdx.x * kSegment % kWidth),
        first_channel_(blockIdx.y * kSlice),
        channels_(min(shape_.channels - first_channel_, kSlice)) {}

  __device__ __forceinline__ void gather(Search& search) {
    const int row = plane_ * shape_.height + y_;
    for (int count; (count = search.next()) > 0; __syncthreads()) {
      for (int i = 0; i < count; ++i) {
        const int bin = shared_.search.found[i];
        const roi::Rect rect = problem_.index.rects[bin];
        if (rect.top <= row && row < rect.bottom && rect.left < x_ + kSegment && x_ < rect.right)
          add(bin);
      }
    }
    const auto own_sum = [&](int i) -> A& { return sums_[i / kSegment][i % kSegment]; };
    if (!problem_.hot_tiles.template merge<A, kThreads, kSumsPerThread>(task_, own_sum)) return;
    FloatDecoder<A>{problem_.target.dtype}.with_type(
        [&](auto stored) { write<decltype(stored)>(); });
  }

 private:
  __device__ __forceinline__ void add(int number) {
    const auto bin = problem_.bins[number];
    const char* grad = problem_.grad[number];
    A weights[kSegment];
    bin.row_weights(y_, x_, weights);
    for (A& weight : weights) weight *= bin.scale;
    // A block visits its bins one after another, so it waits for every round trip to memory. The
    // loads of a batch of channels have no branch between them, and so are in flight together.
    constexpr int kBatch = 8;
#pragma unroll
    for (int first = 0; first < kSlice; first += kBatch) {
      if (first >= channels_) break;
      typename FloatDecoder<A>::Bits loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        loaded[k] = problem_.grad.load(grad, first_channel_ + min(first + k, channels_ - 1));
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const A upstream = problem_.grad.value(loaded[k]);
        // An infinity or NaN times a zero weight would put NaN in pixels that the bin does not
        // touch.
        for (int i = 0; i < kSegment; ++i) {
          if (weights[i] != 0) sums_[first + k][i] += weights[i] * upstream;
        }
      }
    }
  }

  template <typename T>
  __device__ __forceinline__ void write() const {
    if (y_ >= shape_.height) return;
    const roi::FeatureMap& target = problem_.target;
    T* segment = target.plane<T>(plane_) + first_channel_ * target.channel_stride +
                 y_ * target.row_stride + x_ * target.column_stride;
    struct alignas(sizeof(T) * kSegment) Segment {
      T of[kSegment];
    };
#pragma unroll
    for (int channel = 0; channel < kSlice; ++channel, segment += target.channel_stride) {
      if (channel >= channels_) break;
      Segment values;
      for (int i = 0; i < kSegment; ++i) values.of[i] = T(sums_[channel][i]);
      if (target.column_stride == 1 && x_ + kSegment <= shape_.width &&
          reinterpret_cast<uintptr_t>(segment) % sizeof(Segment) == 0) {
        *reinterpret_cast<Segment*>(segment) = values;
      } else {
        for (int i = 0; i < kSegment; ++i) {
          if (x_ + i < shape_.width) segment[i * target.column_stride] = values.of[i];
        }
      }
    }
  }

  const GatherParams<Boxes>& problem_;
  const roi::Shape& shape_;
  Shared& shared_;
  const TileTask& task_;
  const int plane_, top_, left_, y_, x_, first_channel_, channels_;
  A sums_[kSlice][kSegment] = {};
};

}  // namespace cvops::cuda
