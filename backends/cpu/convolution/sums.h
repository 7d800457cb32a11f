// The partial gradients of a deformable convolution, and how they are added in a fixed order.
//
// Each slice of channels has sums for each band of an image's tiles. Those of the offset and mask
// would be many times the input, so they hold one round: the next few tiles of every band.
#pragma once

#include "cpu/convolution/tile.h"

namespace cvops::cpu::conv {

// One cache line of float32, which keeps a slice's weights and their gradient in the second cache.
constexpr int kWidestSlice = 16;

struct Gradients {
  const Tensor &input, &offset, &mask, &weight;
  bool of_geometry() const { return bool(offset) || bool(mask); }
  bool of_samples() const { return bool(input) || of_geometry(); }
};

template <typename A, int Rank>
class Sums {
 public:
  const Shape<Rank>& shape;
  const Gradients& wanted;
  const std::vector<Slice> slices;
  const int64_t count, widest, outputs, inputs, tiles, bands, tiles_a_round;

  Sums(const Context& context, const Shape<Rank>& shape, const Gradients& wanted)
      : shape(shape),
        wanted(wanted),
        slices(slices_of(shape, kWidestSlice)),
        count(slices.size()),
        widest(widest_of(slices)),
        outputs(shape.outputs / shape.groups),
        inputs(shape.channels / shape.groups),
        tiles(ceil_div(shape.positions, kTile)),
        bands(bands_for(context.threads)),
        tiles_a_round(tiles_that_fit()),
        matrix_size_(outputs * pitch_for<A>(widest * shape.taps)),
        weights_(wanted.of_samples() ? count * matrix_size_ : 0),
        of_weight_(wanted.weight ? bands * count * matrix_size_ : 0),
        of_pixels_(wanted.input ? bands * shape.channels * shape.pixels : 0,
                   bands > kFewBands ? Use::sparse : Use::dense),
        of_geometry_(wanted.of_geometry() ? geometry_a_tile() * tiles_a_round : 0),
        in_use_(count * bands) {}

  int64_t rounds() const { return ceil_div(ceil_div(tiles, bands), tiles_a_round); }
  Span tiles_of(int64_t band, int64_t round) const {
    const int64_t first = band * tiles / bands + round * tiles_a_round;
    return {int(first), int(std::min(first + tiles_a_round, (band + 1) * tiles / bands))};
  }

  // A slice's weights, and their gradient, have a row for each output, by tap and channel.
  int64_t pitch(const Slice& slice) const { return pitch_for<A>(slice.width * shape.taps); }
  A* weights(int64_t slice) const { return &weights_[slice * matrix_size_]; }
  A* of_weight(int64_t slice, int64_t band) const {
    return &of_weight_[(slice * bands + band) * matrix_size_];
  }
  Pixels<A> of_pixels(const Slice& slice, int64_t band) const {
    return {&of_pixels_[(band * shape.channels + slice.first) * shape.pixels], slice.width};
  }
  // A row of the round's positions for each axis, and one for the mask.
  Strided<A> of_geometry(int64_t slice, int64_t band, int tap) const {
    const int64_t row = tiles_a_round * longest_tile(shape);
    return {&of_geometry_[((slice * bands + band) * shape.taps + tap) * (Rank + 1) * row], row};
  }

  // A band's samples seldom stray far, so only the pixels that they reach are zeroed and added.
  void start_image(int64_t slice, int64_t band) const {
    in_use_[slice * bands + band] = {};
    if (band == 0) use_pixels(slice, band, {0, shape.pixels});
  }

  void use_pixels(int64_t slice, int64_t band, Span more) const {
    if (more.size() == 0) return;
    Span& used = in_use_[slice * bands + band];
    if (used.size() == 0) used = {more.first, more.first};
    const Pixels<A> sums = of_pixels(slices[slice], band);
    for (const Span part : {Span{more.first, used.first}, Span{used.end, more.end}}) {
      std::fill_n(sums[part.first], part.size() * sums.stride, A(0));
    }
    used = {std::min(used.first, more.first), std::max(used.end, more.end)};
  }

  void pack_weights(const Tensor& weight, int64_t number) const {
    const Slice& slice = slices[number];
    std::fill_n(weights(number), outputs * pitch(slice), A(0));
    for (int64_t o = 0; o < outputs; ++o) {
      copy_transposed(filter(weight, slice, o), shape.taps, weights(number) + o * pitch(slice),
                      slice.width, slice.width, shape.taps);
    }
  }

  void write_weight(int64_t number) const {
    const Slice& slice = slices[number];
    A* total = of_weight(number, 0);
    for (int64_t band = 1; band < bands; ++band) {
      add(of_weight(number, band), total, outputs * pitch(slice));
    }
    for (int64_t o = 0; o < outputs; ++o) {
      copy_transposed(total + o * pitch(slice), slice.width, filter(wanted.weight, slice, o),
                      shape.taps, shape.taps, slice.width);
    }
  }

  void write_pixels(int64_t image, int64_t number, int first, int pixels) const {
    const Slice& slice = slices[number];
    const Pixels<A> total = of_pixels(slice, 0);
    for (int64_t band = 1; band < bands; ++band) {
      const Span used = in_use_[number * bands + band];
      const Span part{std::max(used.first, first), std::min(used.end, first + pixels)};
      add(of_pixels(slice, band)[part.first], total[part.first], part.size() * slice.width);
    }
    with_stored_type<A>(wanted.input.dtype, [&](auto stored) {
      const int64_t channels = shape.channels, plane = shape.pixels;
      auto* target = wanted.input.template data<decltype(stored)>() + image * channels * plane;
      if (wanted.input.strides[1] != 1) {
        return copy_transposed(total[first], slice.width, target + slice.first * plane + first,
                               plane, pixels, slice.width);
      }
      for (int pixel = first; pixel < first + pixels; ++pixel) {
        convert(total[pixel], target + pixel * channels + slice.first, slice.width);
      }
    });
  }

  void write_geometry(int64_t image, int deform_group, int tap, int64_t round) const {
    const int64_t positions = shape.positions, width = shape.channels / shape.deform_groups;
    const int64_t plane = (image * shape.deform_groups + deform_group) * shape.taps + tap;
    const int64_t first_slice =
        std::partition_point(slices.begin(), slices.end(), [&](const Slice& slice) {
      return slice.first < deform_group * width;
    }) - slices.begin();
    const auto write = [&](A* plane, int row) {
      for (int64_t band = 0; band < bands; ++band) {
        const Span span = tiles_of(band, round);
        const int64_t first = int64_t(span.first) * kTile;
        const int64_t length = std::min(int64_t(span.size()) * kTile, positions - first);
        if (length <= 0) continue;
        std::copy_n(of_geometry(first_slice, band, tap)[row], length, plane + first);
        for (int64_t i = first_slice + 1; i < count && slices[i].deform_group == deform_group;
             ++i) {
          add(of_geometry(i, band, tap)[row], plane + first, length);
        }
      }
    };
    for (int axis = 0; axis < Rank && wanted.offset; ++axis) {
      write(wanted.offset.template data<A>() + (plane * Rank + axis) * positions, axis);
    }
    if (wanted.mask) write(wanted.mask.template data<A>() + plane * positions, Rank);
  }

 private:
  static constexpr int kFewBands = 2;

  static void add(const A* __restrict__ terms, A* __restrict__ totals, int64_t count) {
    for (int64_t i = 0; i < count; ++i) totals[i] += terms[i];
  }

  // The fewest with which the threads are busy for at least 85% of the time.
  int64_t bands_for(int threads) const {
    int64_t bands = 1;
    while (bands < tiles && count * bands * 100 < ceil_div(count * bands, threads) * threads * 85) {
      ++bands;
    }
    return bands;
  }

  int64_t geometry_a_tile() const {
    return count * bands * shape.taps * (Rank + 1) * longest_tile(shape);
  }

  // In twice an image, or in the second-level cache.
  int64_t tiles_that_fit() const {
    const int64_t all = ceil_div(tiles, bands);
    const int64_t room = std::max<int64_t>(2 * int64_t(shape.channels) * shape.pixels, 1 << 18);
    return wanted.of_geometry() ? std::clamp<int64_t>(room / geometry_a_tile(), 1, all) : all;
  }

  A* filter(const Tensor& weight, const Slice& slice, int64_t output) const {
    const int64_t row = slice.group * outputs + output;
    return weight.data<A>() + (row * inputs + slice.first % inputs) * shape.taps;
  }

  const int64_t matrix_size_;
  const Buffer<A> weights_, of_weight_, of_pixels_, of_geometry_;
  mutable std::vector<Span> in_use_;  // of each task's of_pixels
};

}  // namespace cvops::cpu::conv
