// Moving pixels or bins between a tensor of any dtype and lines of the working type. These are the
// only RoI loops that are compiled for each dtype, but for those that read a map in place.
#pragma once

#include "cpu/core/transpose.h"
#include "cpu/roi/line.h"

namespace cvops::cpu {

// Some channels of consecutive pixels or bins, as a tensor stores them.
struct Stored {
  void* address;
  Dtype dtype;
  int64_t first, channel_stride, stride;
  int channels;

  template <typename T>
  T* at(int channel, int64_t i) const {
    return static_cast<T*>(address) + first + channel * channel_stride + i * stride;
  }
};

// Whole vectors change dtype, so quads pass through a buffer of the stored one.
constexpr int kQuadsAtOnce = 128;

template <typename T>
void read_quads(const Stored& source, float* values, int count) {
  constexpr int kWidth = Quad::kChannels;
  const auto in_use = FourFloats{0, 1, 2, 3} < float(source.channels);
  const int64_t stride = source.stride;
  for (int start = 0; start < count; start += kQuadsAtOnce) {
    const int size = std::min(count - start, kQuadsAtOnce);
    const T* rows[kWidth];
    T piece[kQuadsAtOnce * kWidth];
    for (int c = 0; c < kWidth; ++c)
      rows[c] = source.at<T>(std::min(c, source.channels - 1), start);
    for (int i = 0; i < size; ++i) {
      for (int c = 0; c < kWidth; ++c) piece[i * kWidth + c] = rows[c][i * stride];
    }
    convert(piece, values + start * kWidth, size * kWidth);
    FourFloats* quads = reinterpret_cast<FourFloats*>(values) + start;
    for (int i = 0; i < size; ++i) quads[i] = in_use ? quads[i] : FourFloats{};
  }
}

template <typename T>
void write_quads(const float* values, const Stored& target, int count) {
  constexpr int kWidth = Quad::kChannels;
  const int64_t stride = target.stride;
  for (int start = 0; start < count; start += kQuadsAtOnce) {
    const int size = std::min(count - start, kQuadsAtOnce);
    T piece[kQuadsAtOnce * kWidth];
    convert(values + start * kWidth, piece, size * kWidth);
    for (int c = 0; c < target.channels; ++c) {
      T* row = target.at<T>(c, start);
      for (int i = 0; i < size; ++i) row[i * stride] = piece[i * kWidth + c];
    }
  }
}

// Each of `count` items gets `pitch` values, of which those beyond its channels are zeros.
template <typename A>
CVOPS_NOINLINE void read(const Stored source, A* values, int pitch, int count) {
  with_stored_type<A>(source.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<A, float>) {
      if (pitch == Quad::kChannels) return read_quads<T>(source, values, count);
    }
    if (source.channels < pitch) std::fill_n(values, int64_t(count) * pitch, A(0));
    if (source.stride == 1) {
      return copy_transposed(source.at<const T>(0, 0), source.channel_stride, values, pitch,
                             source.channels, count);
    }
    for (int i = 0; i < count; ++i, values += pitch) {
      T gathered[Line<A>::kChannels];
      const T* line = source.channel_stride == 1 ? source.at<T>(0, i) : gathered;
      for (int c = 0; line == gathered && c < source.channels; ++c)
        gathered[c] = *source.at<T>(c, i);
      convert(line, values, source.channels);
    }
  });
}

// With a pitch of 0, all items get the same values.
template <typename A>
CVOPS_NOINLINE void write(const A* values, int pitch, const Stored target, int count) {
  with_stored_type<A>(target.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<A, float>) {
      if (pitch == Quad::kChannels) return write_quads<T>(values, target, count);
    }
    if (target.stride == 1) {
      return copy_transposed(values, pitch, target.at<T>(0, 0), target.channel_stride, count,
                             target.channels);
    }
    for (int i = 0; i < count; ++i, values += pitch) {
      T converted[Line<A>::kChannels];
      T* line = target.channel_stride == 1 ? target.at<T>(0, i) : converted;
      convert(values, line, target.channels);
      for (int c = 0; line == converted && c < target.channels; ++c) *target.at<T>(c, i) = line[c];
    }
  });
}

}  // namespace cvops::cpu
