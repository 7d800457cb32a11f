// The input gradient of a tile with few channels, such as an image's or a mask's.
//
// Here the geometry takes nearly all of the time, so it is what the lanes divide. A warp takes 32
// bins at a time. First each lane computes one bin's weights into shared memory, and then each lane
// sums those bins for one of the tile's 32 pixels.
#pragma once

#include "cuda/roi/search.cuh"
#include "cuda/roi/tile_weights.cuh"

namespace cvops::cuda {

template <typename Boxes>
class FewChannelTile : public SmallTile {
 public:
  using A = typename Boxes::Number;
  // Two warps divide the bins, or else the busiest tile would finish long after the others.
  static constexpr int kWarps = 2, kThreads = kWarps * kWarpSize, kMinBlocksPerSm = 16;
  // With four channels, a bin's gradients are one 16-byte load from shared memory.
  static constexpr int kSlice = 4;
  static constexpr int kSumsPerThread = kSlice;
  using Search = BinSearch<kThreads>;
  struct Shared {
    TileWeights<A> weights[kThreads];
    alignas(16) A grads[kThreads][kSlice];
    typename Search::Shared search;
  };

  __device__ __forceinline__ FewChannelTile(const GatherParams<Boxes>& problem, Shared& shared,
                                            const TileTask& task)
      : problem_(problem),
        shape_(problem.bins.boxes.shape),
        shared_(shared),
        task_(task),
        first_channel_(blockIdx.y * kSlice),
        channels_(min(shape_.channels - first_channel_, kSlice)) {}

  __device__ __forceinline__ void gather(Search& search) {
    for (int count; (count = search.next()) > 0;) {
      for (int first = first_of_warp(); first < count; first += kThreads) {
        add(shared_.search.found + first, min(count - first, kWarpSize));
      }
    }
    const auto own_sum = [&](int i) -> A& { return sums_[i]; };
    if (problem_.hot_tiles.template merge<A, kThreads, kSumsPerThread>(task_, own_sum)) write();
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ static int first_of_warp() { return threadIdx.x - lane(); }

  // Lanes past the last bin repeat that bin's weights, which are then not used.
  __device__ __forceinline__ void add(const int* bins, int count) {
    const int number = bins[min(lane(), count - 1)];
    const auto channel = [&](int i) { return first_channel_ + min(i, channels_ - 1); };
    typename BinGradients<A>::Bits grads[kSlice];
    for (int i = 0; i < kSlice; ++i)
      grads[i] = problem_.grad.load(problem_.grad[number], channel(i));
    TileWeights<A>& weights = shared_.weights[threadIdx.x];
    const auto bin = problem_.bins[number];
    if constexpr (Boxes::Bin::kAverages) {
      weights.compute_weights(bin, problem_.top(task_.tile), problem_.left(task_.tile));
      for (int i = 0; i < kSlice; ++i)
        shared_.grads[threadIdx.x][i] = problem_.grad.value(grads[i]);
      add_weighted(count, 0, kSlice);
    } else {
      int argmaxes[kSlice];
      for (int i = 0; i < kSlice; ++i)
        argmaxes[i] = __ldg(problem_.argmaxes_of(number) + channel(i));
      const int corner = problem_.top(task_.tile) * shape_.width + problem_.left(task_.tile);
#pragma unroll
      for (int i = 0; i < kSlice; ++i) {
        if (i >= channels_) break;
        weights.compute_argmax_weights(bin, argmaxes[i], corner, shape_.width);
        shared_.grads[threadIdx.x][i] = problem_.grad.value(grads[i]);
        add_weighted(count, i, i + 1);
      }
    }
  }

  __device__ __forceinline__ void add_weighted(int count, int first_channel, int end_channel) {
    __syncwarp();
#pragma unroll 4
    for (int bin = first_of_warp(); bin < first_of_warp() + count; ++bin) {
      const A weight = shared_.weights[bin].of[lane()];
      for (int i = first_channel; i < end_channel; ++i) {
        // An infinity or NaN times a zero weight would put NaN in pixels that the bin does not
        // touch.
        const A sum = sums_[i] + weight * shared_.grads[bin][i];
        sums_[i] = weight != 0 ? sum : sums_[i];
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void write() const {
    for (int i = 0; i < kSlice; ++i) shared_.grads[threadIdx.x][i] = sums_[i];
    __syncthreads();
    const int y = problem_.top(task_.tile) + lane() / kWidth,
              x = problem_.left(task_.tile) + lane() % kWidth;
    if (y >= shape_.height || x >= shape_.width) return;
    const roi::FeatureMap& target = problem_.target;
    const int64_t pixel = target.start_of(problem_.plane(task_.tile)) + y * target.row_stride +
                          x * target.column_stride;
    for (int i = threadIdx.x / kWarpSize; i < channels_; i += kWarps) {
      A sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += shared_.grads[warp * kWarpSize + lane()][i];
      FloatDecoder<A>{target.dtype}.with_type([&](auto stored) {
        using T = decltype(stored);
        static_cast<T*>(target.address)[pixel + (first_channel_ + i) * target.channel_stride] =
            T(sum);
      });
    }
  }

  const GatherParams<Boxes>& problem_;
  const roi::Shape& shape_;
  Shared& shared_;
  const TileTask& task_;
  const int first_channel_, channels_;
  A sums_[kSlice] = {};
};

}  // namespace cvops::cuda
