// What the RoI kernels share: the numbering of bins, and a thread's channels of a pixel.
#pragma once

#include "common/roi/boxes.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {

// Bins are numbered box by box, row by row.
template <typename Boxes>
struct NumberedBins {
  explicit NumberedBins(const Boxes& boxes)
      : boxes(boxes), bins_per_box(boxes.shape.bins_per_box()), columns(boxes.shape.columns) {}

  Boxes boxes;
  FastDivisor bins_per_box, columns;

  __device__ __forceinline__ typename Boxes::Bin operator[](unsigned number) const {
    const unsigned in_box = number % bins_per_box;
    return boxes.bin(number / bins_per_box, in_box / columns, in_box % columns);
  }
};

// The result's gradient, which is contiguous or channels-last.
template <typename A>
class BinGradients {
 public:
  using Bits = typename AnyFloat<A>::Bits;

  BinGradients(const Tensor& grad, const roi::Shape& shape)
      : type_{grad.dtype}, data_(grad.data<char>()), bins_per_box_(shape.bins_per_box()) {
    const int64_t size = size_of(grad.dtype), bins = shape.bins_per_box();
    bin_stride_ = size * (grad.strides[1] == 1 ? shape.channels : 1);
    channel_stride_ = size * (grad.strides[1] == 1 ? 1 : bins);
    box_gap_ = bins * (size * shape.channels - bin_stride_);
  }

  // A bin's first channel.
  __device__ __forceinline__ const char* operator[](unsigned number) const {
    return data_ + uint64_t(number) * bin_stride_ + number / bins_per_box_ * box_gap_;
  }
  __device__ __forceinline__ const char* at(const char* bin, unsigned channel) const {
    return bin + uint64_t(channel) * channel_stride_;
  }
  __device__ __forceinline__ Bits load(const char* bin, unsigned channel) const {
    return type_.load(at(bin, channel));
  }
  __device__ __forceinline__ A value(Bits bits) const { return type_.value(bits); }
  __device__ __forceinline__ A of(const char* bin, unsigned channel) const {
    return value(load(bin, channel));
  }

 private:
  AnyFloat<A> type_;
  const char* data_;
  FastDivisor bins_per_box_;
  unsigned bin_stride_, channel_stride_;  // in bytes
  int64_t box_gap_;
};

template <typename A, int N>
struct Values {
  using Item = A;
  static constexpr int kCount = N;
  A of[N];

  __device__ __forceinline__ void add(const Values& other, A weight) {
    for (int i = 0; i < N; ++i) of[i] += weight * other.of[i];
  }
  __device__ __forceinline__ friend Values operator+(Values a, const Values& b) {
    for (int i = 0; i < N; ++i) a.of[i] += b.of[i];
    return a;
  }
  __device__ __forceinline__ friend Values rounded_product(Values a, A factor) {
    for (int i = 0; i < N; ++i) a.of[i] = cvops::rounded_product(a.of[i], factor);
    return a;
  }
};

// Lanes neighbouring lanes share a bin, and each reads Packs packs of Width channels. Together they
// cover a slice of the channels, and the grid's last axis counts slices: the GPU then works through
// one slice of the map at a time, which stays in L2.
template <typename T, int Lanes, int Width, int Packs>
class ChannelReader {
 public:
  static constexpr int kLanes = Lanes, kWidth = Width, kChannels = Width * Packs,
                       kSlice = Lanes * kChannels;
  using Read = Values<Working<T>, kChannels>;

  __device__ __forceinline__ ChannelReader(const roi::FeatureMap& map, int plane, int channels,
                                           int slice)
      : row_stride_(map.row_stride), column_stride_(map.column_stride) {
    const int64_t stride = Lanes == 1 ? map.channel_stride : 1;
    const T* first = map.plane<const T>(max(plane, 0));
    // Channels beyond the last are read as the last, and never written.
    for (int pack = 0; pack < Packs; ++pack) {
      first_[pack] =
          first + min(channel(slice, pack * Width), (channels - 1) / Width * Width) * stride;
    }
  }

  // This thread's ith.
  __device__ __forceinline__ static int channel(int slice, int i) {
    return slice * kSlice + (i / Width * Lanes + threadIdx.x % Lanes) * Width + i % Width;
  }

  __device__ __forceinline__ Read operator()(unsigned y, unsigned x) const {
    const unsigned pixel = y * row_stride_ + x * column_stride_;
    Read values;
    for (int pack = 0; pack < Packs; ++pack) {
      const auto loaded = Pack<T, Width>::load(Pack<T, 1>::at(first_[pack], pixel));
      for (int i = 0; i < Width; ++i) values.of[pack * Width + i] = loaded[i];
    }
    return values;
  }

 private:
  const T* first_[Packs];
  unsigned row_stride_, column_stride_;
};

// About as many threads as a large GPU holds.
constexpr int64_t kThreadsInFlight = 1 << 18;

// Passes a type to a generic lambda.
template <typename Named>
struct Type {
  using type = Named;
};

// Calls body with the reader that suits the map's layout. float64 is for checking, and gets one.
// More channels a thread would share the geometry's cost, but crowd each other out of L1.
template <typename T, typename Body>
void with_channel_reader(const Tensor& map, const roi::Shape& shape, const Body& body) {
  if constexpr (!std::is_same_v<T, double>) {
    constexpr int width = kMaxLoadBytes / sizeof(T);
    const int64_t strides = map.strides[0] | map.strides[2] | map.strides[3];
    if (map.strides[1] == 1 && shape.regions == 1 && shape.channels >= 2 * width &&
        reinterpret_cast<uintptr_t>(map.address) % kMaxLoadBytes == 0 && strides % width == 0 &&
        (shape.classes == 1 || shape.channels % width == 0)) {
      return body(Type<ChannelReader<T, 8, width, 2>>{});
    }
    // The bins of a box with regions read many planes, of which L2 holds only one channel.
    if (shape.regions == 1 && int64_t(shape.bins()) * shape.channels > kThreadsInFlight) {
      return body(Type<ChannelReader<T, 1, 1, 4>>{});
    }
  }
  body(Type<ChannelReader<T, 1, 1, 1>>{});
}

}  // namespace cvops::cuda
