// Packs pixels or bins from a tensor of any dtype and layout into channel vectors of the working
// type, and unpacks them again. This keeps the build small: apart from the loops that read a
// channels-last map in place, these are the only RoI loops compiled for each dtype.
#pragma once

#include "cpu/core/transpose.h"
#include "cpu/roi/channel_vector.h"

namespace cvops::cpu {

// Some channels of consecutive items, which are pixels or bins, as a tensor stores them. `stride`
// is the distance between items. `first` and both strides count elements.
struct StridedChannels {
  void* address;
  Dtype dtype;
  int64_t first, channel_stride, stride;
  int channels;

  template <typename T>
  T* at(int channel, int64_t i) const {
    return static_cast<T*>(address) + first + channel * channel_stride + i * stride;
  }
};

// Dtype conversion works on whole SIMD registers, so FourChannels items are first interleaved in a
// buffer of the tensor's dtype, this many at a time.
constexpr int kItemsPerBatch = 128;

template <typename T>
void read_four_channels(const StridedChannels& source, float* values, int count) {
  constexpr int kWidth = FourChannels::kChannels;
  const auto in_use = FourFloats{0, 1, 2, 3} < float(source.channels);
  const int64_t stride = source.stride;
  for (int start = 0; start < count; start += kItemsPerBatch) {
    const int size = std::min(count - start, kItemsPerBatch);
    const T* rows[kWidth];
    T buffer[kItemsPerBatch * kWidth];
    for (int c = 0; c < kWidth; ++c)
      rows[c] = source.at<T>(std::min(c, source.channels - 1), start);
    for (int i = 0; i < size; ++i) {
      for (int c = 0; c < kWidth; ++c) buffer[i * kWidth + c] = rows[c][i * stride];
    }
    convert(buffer, values + start * kWidth, size * kWidth);
    FourFloats* items = reinterpret_cast<FourFloats*>(values) + start;
    for (int i = 0; i < size; ++i) items[i] = in_use ? items[i] : FourFloats{};
  }
}

template <typename T>
void write_four_channels(const float* values, const StridedChannels& target, int count) {
  constexpr int kWidth = FourChannels::kChannels;
  const int64_t stride = target.stride;
  for (int start = 0; start < count; start += kItemsPerBatch) {
    const int size = std::min(count - start, kItemsPerBatch);
    T buffer[kItemsPerBatch * kWidth];
    convert(values + start * kWidth, buffer, size * kWidth);
    for (int c = 0; c < target.channels; ++c) {
      T* row = target.at<T>(c, start);
      for (int i = 0; i < size; ++i) row[i * stride] = buffer[i * kWidth + c];
    }
  }
}

// Packs `count` items into `pitch` values each. Values past the source's channels are zeros.
template <typename A>
CVOPS_NOINLINE void read(const StridedChannels source, A* values, int pitch, int count) {
  dispatch_stored_type<A>(source.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<A, float>) {
      if (pitch == FourChannels::kChannels) return read_four_channels<T>(source, values, count);
    }
    if (source.channels < pitch) std::fill_n(values, int64_t(count) * pitch, A(0));
    if (source.stride == 1) {
      return copy_transposed(source.at<const T>(0, 0), source.channel_stride, values, pitch,
                             source.channels, count);
    }
    for (int i = 0; i < count; ++i, values += pitch) {
      T gathered[ChannelVector<A>::kChannels];
      const T* block = source.channel_stride == 1 ? source.at<T>(0, i) : gathered;
      for (int c = 0; block == gathered && c < source.channels; ++c)
        gathered[c] = *source.at<T>(c, i);
      convert(block, values, source.channels);
    }
  });
}

// Unpacks `count` items that lie `pitch` values apart. A pitch of 0 gives all the same values.
template <typename A>
CVOPS_NOINLINE void write(const A* values, int pitch, const StridedChannels target, int count) {
  dispatch_stored_type<A>(target.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<A, float>) {
      if (pitch == FourChannels::kChannels) return write_four_channels<T>(values, target, count);
    }
    if (target.stride == 1) {
      return copy_transposed(values, pitch, target.at<T>(0, 0), target.channel_stride, count,
                             target.channels);
    }
    for (int i = 0; i < count; ++i, values += pitch) {
      T converted[ChannelVector<A>::kChannels];
      T* block = target.channel_stride == 1 ? target.at<T>(0, i) : converted;
      convert(values, block, target.channels);
      for (int c = 0; block == converted && c < target.channels; ++c)
        *target.at<T>(c, i) = block[c];
    }
  });
}

}  // namespace cvops::cpu
