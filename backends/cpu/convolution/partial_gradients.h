// The partial gradients of a deformable convolution's tasks, and their reduction in a fixed order.
//
// An image's tiles are split into bands, so that there are enough tasks for all threads, and each
// (channel slice, band) has its own sums. For the offset and mask (the "geometry"), sums for a
// whole image would be many times the size of the input. So the work goes in phases, each of which
// covers the next few tiles of every band, and those sums are reduced after each phase.
#pragma once

#include "cpu/convolution/tile.h"

namespace cvops::cpu::conv {

// A slice is one cache line of float32, which keeps its weights and their gradient in L2.
constexpr int kMaxSliceWidth = 16;

// The gradient tensors to write. The absent ones are not computed.
struct Gradients {
  const Tensor &input, &offset, &mask, &weight;
  bool needs_geometry() const { return bool(offset) || bool(mask); }
  bool needs_grad_columns() const { return bool(input) || needs_geometry(); }
};

template <typename A, int Rank>
class PartialGradients {
 public:
  const Shape<Rank>& shape;
  const Gradients& wanted;
  const std::vector<ChannelSlice> slices;
  // `count` is the number of slices. `outputs` and `inputs` are the channels of one group.
  const int64_t count, max_width, outputs, inputs, tiles, bands, tiles_per_phase;

  PartialGradients(const Context& context, const Shape<Rank>& shape, const Gradients& wanted)
      : shape(shape),
        wanted(wanted),
        slices(slices_of(shape, kMaxSliceWidth)),
        count(slices.size()),
        max_width(max_width_of(slices)),
        outputs(shape.outputs / shape.groups),
        inputs(shape.channels / shape.groups),
        tiles(ceil_div(shape.positions, kTile)),
        bands(choose_bands(context.threads)),
        tiles_per_phase(choose_tiles_per_phase()),
        matrix_size_(outputs * pitch_for<A>(max_width * shape.taps)),
        weights_(wanted.needs_grad_columns() ? count * matrix_size_ : 0),
        grad_weight_sums_(wanted.weight ? bands * count * matrix_size_ : 0),
        grad_input_sums_(wanted.input ? bands * shape.channels * shape.pixels : 0,
                         bands > kFewBands ? Use::sparse : Use::dense),
        grad_geometry_sums_(wanted.needs_geometry() ? geometry_size_per_tile() * tiles_per_phase
                                                    : 0),
        touched_(count * bands) {}

  int64_t phases() const { return ceil_div(ceil_div(tiles, bands), tiles_per_phase); }
  IndexRange tiles_of(int64_t band, int64_t phase) const {
    const int64_t first = band * tiles / bands + phase * tiles_per_phase;
    return {int(first), int(std::min(first + tiles_per_phase, (band + 1) * tiles / bands))};
  }

  // A slice's weights, and their gradient, have a row for each output channel, ordered by tap and
  // then by input channel. This is the distance between rows.
  int64_t pitch(const ChannelSlice& slice) const { return pitch_for<A>(slice.width * shape.taps); }
  A* weights(int64_t slice) const { return &weights_[slice * matrix_size_]; }
  A* grad_weight_sums(int64_t slice, int64_t band) const {
    return &grad_weight_sums_[(slice * bands + band) * matrix_size_];
  }
  SlicePixels<A> grad_input_sums(const ChannelSlice& slice, int64_t band) const {
    return {&grad_input_sums_[(band * shape.channels + slice.first) * shape.pixels], slice.width};
  }
  // Returns a row over the phase's positions for each axis of the offset, and one for the mask.
  Strided<A> grad_geometry_sums(int64_t slice, int64_t band, int tap) const {
    const int64_t row = tiles_per_phase * max_tile_size(shape);
    return {&grad_geometry_sums_[((slice * bands + band) * shape.taps + tap) * (Rank + 1) * row],
            row};
  }

  // A band's samples seldom stray far from it, so only the range of pixels that they touch is
  // zeroed and reduced. Band 0 is zeroed whole, because the other bands are added into it.
  void start_image(int64_t slice, int64_t band) const {
    touched_[slice * bands + band] = {};
    if (band == 0) touch_pixels(slice, band, {0, shape.pixels});
  }

  // Extends a task's range of touched pixels to include `more`, and zeroes what is new.
  void touch_pixels(int64_t slice, int64_t band, IndexRange more) const {
    if (more.size() == 0) return;
    IndexRange& used = touched_[slice * bands + band];
    if (used.size() == 0) used = {more.first, more.first};
    const SlicePixels<A> sums = grad_input_sums(slices[slice], band);
    for (const IndexRange part :
         {IndexRange{more.first, used.first}, IndexRange{used.end, more.end}}) {
      std::fill_n(sums[part.first], part.size() * sums.stride, A(0));
    }
    used = {std::min(used.first, more.first), std::max(used.end, more.end)};
  }

  void pack_weights(const Tensor& weight, int64_t slice_index) const {
    const ChannelSlice& slice = slices[slice_index];
    std::fill_n(weights(slice_index), outputs * pitch(slice), A(0));
    for (int64_t o = 0; o < outputs; ++o) {
      copy_transposed(filter(weight, slice, o), shape.taps, weights(slice_index) + o * pitch(slice),
                      slice.width, slice.width, shape.taps);
    }
  }

  // The three write_ methods reduce the partial sums, and store them in the gradient's own layout.
  void write_grad_weight(int64_t slice_index) const {
    const ChannelSlice& slice = slices[slice_index];
    A* total = grad_weight_sums(slice_index, 0);
    for (int64_t band = 1; band < bands; ++band) {
      add(grad_weight_sums(slice_index, band), total, outputs * pitch(slice));
    }
    for (int64_t o = 0; o < outputs; ++o) {
      copy_transposed(total + o * pitch(slice), slice.width, filter(wanted.weight, slice, o),
                      shape.taps, shape.taps, slice.width);
    }
  }

  void write_grad_input(int64_t image, int64_t slice_index, int first, int pixels) const {
    const ChannelSlice& slice = slices[slice_index];
    const SlicePixels<A> total = grad_input_sums(slice, 0);
    for (int64_t band = 1; band < bands; ++band) {
      const IndexRange used = touched_[slice_index * bands + band];
      const IndexRange part{std::max(used.first, first), std::min(used.end, first + pixels)};
      add(grad_input_sums(slice, band)[part.first], total[part.first], part.size() * slice.width);
    }
    dispatch_stored_type<A>(wanted.input.dtype, [&](auto stored) {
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

  void write_grad_geometry(int64_t image, int deform_group, int tap, int64_t phase) const {
    const int64_t positions = shape.positions, width = shape.channels / shape.deform_groups;
    const int64_t plane = (image * shape.deform_groups + deform_group) * shape.taps + tap;
    const int64_t first_slice =
        std::partition_point(slices.begin(), slices.end(), [&](const ChannelSlice& slice) {
      return slice.first < deform_group * width;
    }) - slices.begin();
    const auto write = [&](A* plane, int row) {
      for (int64_t band = 0; band < bands; ++band) {
        const IndexRange span = tiles_of(band, phase);
        const int64_t first = int64_t(span.first) * kTile;
        const int64_t length = std::min(int64_t(span.size()) * kTile, positions - first);
        if (length <= 0) continue;
        std::copy_n(grad_geometry_sums(first_slice, band, tap)[row], length, plane + first);
        for (int64_t i = first_slice + 1; i < count && slices[i].deform_group == deform_group;
             ++i) {
          add(grad_geometry_sums(i, band, tap)[row], plane + first, length);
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

  // Returns the fewest bands with which the threads are busy for at least 85% of the time.
  int64_t choose_bands(int threads) const {
    int64_t bands = 1;
    while (bands < tiles && count * bands * 100 < ceil_div(count * bands, threads) * threads * 85) {
      ++bands;
    }
    return bands;
  }

  int64_t geometry_size_per_tile() const {
    return count * bands * shape.taps * (Rank + 1) * max_tile_size(shape);
  }

  // The geometry's sums may take twice an image's size, or 2^18 elements (about an L2 cache) if
  // more.
  int64_t choose_tiles_per_phase() const {
    const int64_t all = ceil_div(tiles, bands);
    const int64_t budget = std::max<int64_t>(2 * int64_t(shape.channels) * shape.pixels, 1 << 18);
    return wanted.needs_geometry() ? std::clamp<int64_t>(budget / geometry_size_per_tile(), 1, all)
                                   : all;
  }

  A* filter(const Tensor& weight, const ChannelSlice& slice, int64_t output) const {
    const int64_t row = slice.group * outputs + output;
    return weight.data<A>() + (row * inputs + slice.first % inputs) * shape.taps;
  }

  const int64_t matrix_size_;
  const Buffer<A> weights_, grad_weight_sums_, grad_input_sums_, grad_geometry_sums_;
  // This holds the valid range of each task's grad_input_sums.
  mutable std::vector<IndexRange> touched_;
};

}  // namespace cvops::cpu::conv
