// A thread's copy of one plane's line of channels, with channels innermost.
#pragma once

#include "cpu/line.h"
#include "cpu/roi_schedule.h"
#include "cpu/transpose.h"

namespace cvops::cpu {

// Some channels of one plane: as many as fill a line, or the rest.
struct Slice {
  int plane, first_channel, channels;

  template <typename A>
  static int per_plane(const roi::Shape& shape) {
    return ceil_div(shape.channels, Line<A>::kChannels);
  }

  template <typename A>
  static Slice numbered(int64_t number, const roi::Shape& shape) {
    const int first = number % per_plane<A>(shape) * Line<A>::kChannels;
    return {int(number / per_plane<A>(shape)), first,
            std::min(shape.channels - first, Line<A>::kChannels)};
  }
};

// Only the footprint's pixels are ever read or written, and one after the last, which a Sheet's
// samples off the map use.
template <typename A>
class Slab {
 public:
  static constexpr int kChannels = Line<A>::kChannels;

  Slab(const roi::Shape& shape, const Footprint& footprint)
      : footprint_(footprint),
        height_(shape.height),
        width_(shape.width),
        data_((int64_t(shape.height) * shape.width + 1) * kChannels) {
    std::memset(at(height_, 0), 0, kCacheLine);
  }

  A* data() const { return data_.data(); }
  Line<A>* lines() const { return reinterpret_cast<Line<A>*>(data()); }

  void clear(int plane) const {
    footprint_.for_each_stretch(plane, [&](int y, int x, int count, bool used) {
      if (used) std::memset(at(y, x), 0, count * kCacheLine);
    });
  }

  // Lanes beyond the slice's channels become zeros.
  template <typename T>
  void read(const roi::Planes<const T>& planes, Slice slice) const {
    if (slice.channels < kChannels) clear(slice.plane);
    const T* origin = planes[slice.plane] + slice.first_channel * planes.channel_stride;
    footprint_.for_each_stretch(slice.plane, [&](int y, int x, int count, bool used) {
      if (!used) return;
      const T* source = origin + y * planes.row_stride + x * planes.column_stride;
      if (planes.column_stride == 1) {
        return copy_transposed(source, planes.channel_stride, at(y, x), kChannels, slice.channels,
                               count);
      }
      for (int i = 0; i < count; ++i, source += planes.column_stride) {
        if (planes.channel_stride == 1) {
          convert(source, at(y, x + i), slice.channels);
        } else {
          T line[kChannels];
          for (int c = 0; c < slice.channels; ++c) line[c] = source[c * planes.channel_stride];
          convert(line, at(y, x + i), slice.channels);
        }
      }
    });
  }

  // Writes the whole slice of a dense tensor, with zeros outside the footprint.
  template <typename T>
  void write(const roi::Planes<T>& planes, Slice slice) const {
    T* origin = planes[slice.plane] + slice.first_channel * planes.channel_stride;
    if (planes.column_stride == 1) return write_planar(origin, planes.channel_stride, slice);
    footprint_.for_each_stretch(slice.plane, [&](int y, int x, int count, bool used) {
      T* target = origin + y * planes.row_stride + x * planes.column_stride;
      for (int i = 0; i < count; ++i, target += planes.column_stride) {
        const Line<A> line = used ? Line<A>::from(at(y, x + i)) : Line<A>{};
        if (planes.channel_stride == 1 && slice.channels == kChannels) {
          line.write_to(target);
        } else {
          T stored[kChannels];
          line.write_to(stored);
          for (int c = 0; c < slice.channels; ++c) target[c * planes.channel_stride] = stored[c];
        }
      }
    });
  }

 private:
  // Gaps are zeroed whole, however many rows they span: long fills are much the fastest.
  template <typename T>
  void write_planar(T* target, int64_t channel_stride, Slice slice) const {
    int64_t written = 0;
    const auto zero_up_to = [&](int64_t pixel) {
      for (int c = 0; c < slice.channels && written < pixel; ++c) {
        std::memset(target + c * channel_stride + written, 0, (pixel - written) * sizeof(T));
      }
    };
    footprint_.for_each_stretch(slice.plane, [&](int y, int x, int count, bool used) {
      if (!used) return;
      const int64_t first = int64_t(y) * width_ + x;
      zero_up_to(first);
      copy_transposed(at(y, x), kChannels, target + first, channel_stride, count, slice.channels);
      written = first + count;
    });
    zero_up_to(int64_t(height_) * width_);
  }

  A* at(int y, int x) const { return data() + (int64_t(y) * width_ + x) * kChannels; }

  const Footprint& footprint_;
  const int height_, width_;
  Buffer<A> data_;
};

// Lines of pixels that lie `stride` elements apart: a slab's, or those of a channels-last map.
template <typename T>
struct Pixels {
  const T* first;
  int64_t stride;
  int width;

  CVOPS_INLINE Line<Working<T>> operator[](int pixel) const {
    return Line<Working<T>>::from(first + pixel * stride);
  }
  CVOPS_INLINE Line<Working<T>> operator()(int y, int x) const { return (*this)[y * width + x]; }
};

}  // namespace cvops::cpu
