// What the CUDA RoI kernels share: finding a bin from its index, and loading a thread's channels of
// the feature map and of the output's gradient.
#pragma once

#include "common/roi/boxes.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda {

// Indexes the bins of all boxes, box by box and then row by row.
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

// Reads the output's gradient, which is contiguous or channels-last. Its dtype is a run-time value,
// so that kernels need no template instance for each dtype.
template <typename A>
class BinGradients {
 public:
  using Bits = typename FloatDecoder<A>::Bits;

  BinGradients(const Tensor& grad, const roi::Shape& shape)
      : type_{grad.dtype}, data_(grad.data<char>()), bins_per_box_(shape.bins_per_box()) {
    const int64_t size = size_of(grad.dtype), bins = shape.bins_per_box();
    bin_stride_ = size * (grad.strides[1] == 1 ? shape.channels : 1);
    channel_stride_ = size * (grad.strides[1] == 1 ? 1 : bins);
    box_gap_ = bins * (size * shape.channels - bin_stride_);
  }

  // Returns the address of a bin's first channel.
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
  FloatDecoder<A> type_;
  const char* data_;
  FastDivisor bins_per_box_;
  // These and box_gap_ count bytes.
  unsigned bin_stride_, channel_stride_;
  int64_t box_gap_;
};

// A small array that a thread keeps in registers, usually with one value per channel.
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

// Loads a thread's channels of a pixel. A group of `Lanes` adjacent lanes shares a bin, and each
// lane makes `Packs` vector loads of `Width` channels. Together the group covers one slice of the
// channels. The slice is the grid's slowest axis, so the GPU works through one slice of the map at
// a time, which stays in L2.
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
    // Channels past the end are clamped to the last ones. Their results are never stored.
    for (int pack = 0; pack < Packs; ++pack) {
      first_[pack] =
          first + min(channel(slice, pack * Width), (channels - 1) / Width * Width) * stride;
    }
  }

  // Returns the index of this thread's ith channel in a slice.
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

// About as many threads as a large GPU keeps resident.
constexpr int64_t kThreadsInFlight = 1 << 18;

// Passes a type to a generic lambda.
template <typename Named>
struct Type {
  using type = Named;
};

// Calls body with the ChannelReader that suits the map's layout. float64 is mainly for gradient
// checks, so it gets only the simplest. More channels per thread would amortise the geometry
// further, but they would evict each other from L1.
template <typename T, typename Boxes, typename Body>
void with_channel_reader(const Tensor& map, const roi::Shape& shape, const Body& body) {
  // The wider readers need a single region, which RegionPerBinBoxes has only for a 1 x 1 output.
  if constexpr (!std::is_same_v<T, double> &&
                !std::is_same_v<Boxes, roi::RegionPerBinBoxes<float>>) {
    constexpr int width = kMaxLoadBytes / sizeof(T);
    const int64_t strides = map.strides[0] | map.strides[2] | map.strides[3];
    if (map.strides[1] == 1 && shape.regions == 1 && shape.channels >= 2 * width &&
        reinterpret_cast<uintptr_t>(map.address) % kMaxLoadBytes == 0 && strides % width == 0 &&
        (shape.classes == 1 || shape.channels % width == 0)) {
      return body(Type<ChannelReader<T, 8, width, 2>>{});
    }
    // With regions, a box's bins read many planes, and L2 holds only one channel of them all.
    // deform_psroi_pool usually has regions, and roi_align's max mode is rare.
    if constexpr (!std::is_same_v<Boxes, roi::PositionSensitiveBoxes<float>> &&
                  !std::is_same_v<Boxes, roi::UprightBoxes<float, false>>) {
      if (int64_t(shape.bins()) * shape.channels > kThreadsInFlight)
        return body(Type<ChannelReader<T, 1, 1, 4>>{});
    }
  }
  body(Type<ChannelReader<T, 1, 1, 1>>{});
}

}  // namespace cvops::cuda
