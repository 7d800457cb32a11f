// A packed copy of a few channels of a feature map: in the working type, and channels-last, so that
// reading a pixel is one vector load. It plays the part of a GEMM's packed panel.
#pragma once

#include "cpu/roi/packing.h"
#include "cpu/roi/schedule.h"

namespace cvops::cpu {

// The unit of work of a thread: one channel vector's worth of a plane's channels. A plane's last
// slice may have fewer.
struct ChannelSlice {
  int plane, first_channel, channels;

  static ChannelSlice numbered(int64_t number, const roi::Shape& shape, int slice_channels) {
    const int slices = ceil_div(shape.channels, slice_channels),
              first = number % slices * slice_channels;
    return {int(number / slices), first, std::min(shape.channels - first, slice_channels)};
  }

  StridedChannels row_of(const roi::FeatureMap& map, int y, int x) const {
    const int64_t first = map.start_of(plane) + first_channel * map.channel_stride +
                          y * map.row_stride + x * map.column_stride;
    return {map.address, map.dtype, first, map.channel_stride, map.column_stride, channels};
  }

  // Locates a range's bins in the output or its gradient, which is contiguous or channels-last.
  StridedChannels bins_of(const Tensor& result, const roi::Shape& shape,
                          const BinRange& range) const {
    const bool channels_last = result.strides[1] == 1;
    const int64_t bins = shape.bins_per_box(), channel_stride = channels_last ? 1 : bins;
    const int64_t stride = channels_last ? shape.channels : 1;
    const int64_t first =
        range.box * bins * shape.channels + first_channel * channel_stride + range.first * stride;
    return {result.address, result.dtype, first, channel_stride, stride, channels};
  }
};

// Only the pixels in the footprint are ever read or written. One extra pixel of zeros follows the
// last, and SampleCorners points the samples that lie off the map at it.
template <typename A>
class PackedSlice {
 public:
  PackedSlice(const roi::Shape& shape, const Footprint& footprint, int slice_channels)
      : footprint_(footprint),
        height_(shape.height),
        width_(shape.width),
        slice_channels_(slice_channels),
        data_((int64_t(height_) * width_ + 1) * slice_channels, footprint.use()) {
    std::fill_n(at(height_, 0), slice_channels, A(0));
  }

  A* data() const { return data_.data(); }

  void clear(int plane) const {
    footprint_.for_each_interval(plane, 0, height_, [&](int y, int x, int count, bool used) {
      if (used) std::fill_n(at(y, x), int64_t(count) * slice_channels_, A(0));
    });
  }

  void read(const roi::FeatureMap& map, ChannelSlice slice, int first_row, int end_row) const {
    footprint_.for_each_interval(slice.plane, first_row, end_row,
                                 [&](int y, int x, int count, bool used) {
      if (used) cpu::read(slice.row_of(map, y, x), at(y, x), slice_channels_, count);
    });
  }

  // Unpacks the whole slice into a dense tensor, and writes zeros outside the footprint.
  void write(const roi::FeatureMap& map, ChannelSlice slice) const {
    const bool planar = map.column_stride == 1;
    int64_t written = 0;
    footprint_.for_each_interval(slice.plane, 0, height_, [&](int y, int x, int count, bool used) {
      static constexpr A zeros[ChannelVector<A>::kChannels] = {};
      if (!used && planar) return;
      cpu::write(used ? at(y, x) : zeros, used ? slice_channels_ : 0, slice.row_of(map, y, x),
                 count);
      const int64_t first = int64_t(y) * width_ + x;
      if (planar) zero_gap(map, slice, std::exchange(written, first + count), first);
    });
    if (planar) zero_gap(map, slice, written, int64_t(height_) * width_);
  }

 private:
  // Zeroes the pixels from `first` up to `end` with one memset per channel, however many rows they
  // span, because long fills are much faster than short ones.
  static void zero_gap(const roi::FeatureMap& map, ChannelSlice slice, int64_t first, int64_t end) {
    if (first == end) return;
    const int64_t size = size_of(map.dtype), start = slice.row_of(map, 0, 0).first + first;
    for (int c = 0; c < slice.channels; ++c) {
      char* gap = static_cast<char*>(map.address) + (start + c * map.channel_stride) * size;
      std::memset(gap, 0, (end - first) * size);
    }
  }

  A* at(int y, int x) const { return data() + (int64_t(y) * width_ + x) * slice_channels_; }

  const Footprint& footprint_;
  const int height_, width_, slice_channels_;
  Buffer<A> data_;
};

}  // namespace cvops::cpu
