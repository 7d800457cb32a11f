// A thread's copy of four channels of a whole image, with channels innermost.
#pragma once

#include "common/roi_boxes.h"
#include "cpu/line.h"

namespace cvops::cpu {

// Up to four channels of consecutive pixels or bins, as a tensor stores them.
template <typename T>
struct StoredQuads {
  T* first;
  int64_t channel_stride, stride;
  int channels;

  // Spare lanes become zeros.
  void read(Quad* quads, int count) const {
    for_each_piece(count, [&](int start, int size, auto* piece) {
      const T* rows[kLanesOfAQuad];
      for (int c = 0; c < kLanesOfAQuad; ++c) rows[c] = at(std::min(c, channels - 1), start);
      for (int i = 0; i < size; ++i) {
        for (int c = 0; c < kLanesOfAQuad; ++c) piece[i * kLanesOfAQuad + c] = rows[c][i * stride];
      }
      convert(piece, reinterpret_cast<float*>(quads + start), size * kLanesOfAQuad);
      const auto in_use = FourFloats{0, 1, 2, 3} < float(channels);
      for (Quad* quad = quads + start; quad < quads + start + size; ++quad) {
        quad->of[0] = in_use ? quad->of[0] : FourFloats{};
      }
    });
  }

  void write(const Quad* quads, int count) const {
    for_each_piece(count, [&](int start, int size, auto* piece) {
      convert(reinterpret_cast<const float*>(quads + start), piece, size * kLanesOfAQuad);
      for (int c = 0; c < channels; ++c) {
        T* row = at(c, start);
        for (int i = 0; i < size; ++i) row[i * stride] = piece[i * kLanesOfAQuad + c];
      }
    });
  }

 private:
  static constexpr int kLanesOfAQuad = Quad::kChannels, kPiece = 128;

  T* at(int channel, int i) const { return first + channel * channel_stride + i * stride; }

  // Whole vectors change dtype, so quads pass through a buffer of the stored one.
  template <typename Body>
  CVOPS_INLINE static void for_each_piece(int count, const Body& body) {
    std::remove_const_t<T> piece[kPiece * kLanesOfAQuad];
    for (int start = 0; start < count; start += kPiece) {
      body(start, std::min(count - start, kPiece), piece);
    }
  }
};

// Some channels of one image: four, or the rest.
struct QuadSlice {
  int image, first_channel, channels;

  static int per_image(const roi::Shape& shape) {
    return ceil_div(shape.channels, Quad::kChannels);
  }

  static QuadSlice numbered(int64_t number, const roi::Shape& shape) {
    const int first = number % per_image(shape) * Quad::kChannels;
    return {int(number / per_image(shape)), first,
            std::min(shape.channels - first, Quad::kChannels)};
  }

  template <typename T>
  StoredQuads<T> row_of(const roi::Planes<T>& map, int y) const {
    T* first = map[image] + first_channel * map.channel_stride + y * map.row_stride;
    return {first, map.channel_stride, map.column_stride, channels};
  }

  // In a contiguous (boxes, channels, bins).
  template <typename T>
  StoredQuads<T> bins_of(T* result, const roi::Shape& shape, int box, int first_bin) const {
    T* first = result + (int64_t(box) * shape.channels + first_channel) * shape.bins_a_box();
    return {first + first_bin, shape.bins_a_box(), 1, channels};
  }
};

// After the last pixel comes one more, for samples that are off the map.
class QuadMap {
 public:
  explicit QuadMap(const roi::Shape& shape)
      : height_(shape.height), width_(shape.width), quads_(pixels() + 1) {}

  Quad* data() const { return quads_.data(); }
  CVOPS_INLINE Quad operator()(int y, int x) const { return quads_[y * width_ + x]; }

  void clear() const { std::fill_n(data(), pixels() + 1, Quad{}); }

  template <typename T>
  void read(const roi::Planes<const T>& map, QuadSlice slice) const {
    for (int y = 0; y < height_; ++y) slice.row_of(map, y).read(data() + y * width_, width_);
    quads_[pixels()] = Quad{};
  }

  template <typename T>
  void write(const roi::Planes<T>& map, QuadSlice slice) const {
    for (int y = 0; y < height_; ++y) slice.row_of(map, y).write(data() + y * width_, width_);
  }

 private:
  int pixels() const { return height_ * width_; }

  const int height_, width_;
  Buffer<Quad> quads_;
};

}  // namespace cvops::cpu
