// The gradients of a deformable convolution. A task is one slice of channels over one band of an
// image's positions, and has sums of its own, which are then added in a fixed order. For each tile:
//
//   the columns' gradient  = grad' x weight
//   a corner's gradient   += its weight x that
//   offset's and mask's    = the interpolation's derivatives, applied to <that, each corner>
//   the weight's gradient += grad x columns
#include "cpu/deform_conv_tile.h"

namespace cvops::cpu::conv {
namespace {

// One cache line of float32, which keeps a slice's weights and their gradient in the second cache.
constexpr int kWidestSlice = 16;

struct Gradients {
  const Tensor &input, &offset, &mask, &weight;
  bool of_geometry() const { return bool(offset) || bool(mask); }
  bool of_samples() const { return bool(input) || of_geometry(); }
};

// What the tasks read and write.
template <typename A, int Rank>
class Sums {
 public:
  const Shape<Rank>& shape;
  const Gradients& wanted;
  const std::vector<Slice> slices;
  const int64_t count, outputs, inputs, tiles, bands;

  Sums(const Context& context, const Shape<Rank>& shape, const Gradients& wanted)
      : shape(shape),
        wanted(wanted),
        slices(slices_of(shape, kWidestSlice)),
        count(slices.size()),
        outputs(shape.outputs / shape.groups),
        inputs(shape.channels / shape.groups),
        tiles(ceil_div(shape.positions, kTile)),
        bands(bands_for(context.threads)),
        matrix_size_(outputs * pitch(*std::max_element(slices.begin(), slices.end(), narrower))),
        weights_(wanted.of_samples() ? count * matrix_size_ : 0),
        of_weight_(wanted.weight ? bands * count * matrix_size_ : 0),
        of_pixels_(wanted.input ? bands * shape.channels * shape.pixels : 0),
        of_geometry_(wanted.of_geometry() ? count * shape.taps * (Rank + 1) * shape.positions : 0) {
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
  // A row of positions for each axis, and one for the mask.
  A* of_geometry(int64_t slice, int tap) const {
    return &of_geometry_[(slice * shape.taps + tap) * (Rank + 1) * shape.positions];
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

  void write_pixels(int64_t image, const Slice& slice, int first, int pixels) const {
    const Pixels<A> total = of_pixels(slice, 0);
    for (int64_t band = 1; band < bands; ++band) {
      add(of_pixels(slice, band)[first], total[first], pixels * slice.width);
    }
    with_stored_type<A>(wanted.input, [&](auto stored) {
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

  void write_geometry(int64_t image, int deform_group, int tap) const {
    const int64_t positions = shape.positions, width = shape.channels / shape.deform_groups;
    const int64_t plane = (image * shape.deform_groups + deform_group) * shape.taps + tap;
    const auto write = [&](A* target, int64_t first_row, int64_t rows) {
      int64_t i = std::partition_point(slices.begin(), slices.end(), [&](const Slice& slice) {
        return slice.first < deform_group * width;
      }) - slices.begin();
      std::copy_n(of_geometry(i, tap) + first_row * positions, rows * positions, target);
      while (++i < count && slices[i].deform_group == deform_group) {
        add(of_geometry(i, tap) + first_row * positions, target, rows * positions);
      }
    };
    if (wanted.offset) write(wanted.offset.template data<A>() + plane * Rank * positions, 0, Rank);
    if (wanted.mask) write(wanted.mask.template data<A>() + plane * positions, Rank, 1);
  }

 private:
  static bool narrower(const Slice& a, const Slice& b) { return a.width < b.width; }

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

  A* filter(const Tensor& weight, const Slice& slice, int64_t output) const {
    const int64_t row = slice.group * outputs + output;
    return weight.data<A>() + (row * inputs + slice.first % inputs) * shape.taps;
  }

  const int64_t matrix_size_;
  const Buffer<A> weights_, of_weight_, of_pixels_, of_geometry_;
};

template <typename A, int Rank>
class Task {
 public:
  Task(const Sums<A, Rank>& sums, const Tensor& offset, const Tensor& mask, const Tensor& grad)
      : sums_(sums),
        shape_(sums.shape),
        wanted_(sums.wanted),
        grad_(grad),
        tile_(shape_, offset, mask),
        pitch_(pitch_for<A>(kWidestSlice * shape_.taps)),
        columns_(kTile * pitch_),
        upstream_(sums.outputs * kTile) {
    std::fill_n(columns_.data(), kTile * pitch_, A(0));  // stale subnormals would be slow
  }

  void run(const Images<A>& images, int64_t image, int64_t number, int64_t band) {
    const Slice& slice = sums_.slices[number];
    const Pixels<A> pixels = images.of(image, slice), of_pixels = sums_.of_pixels(slice, band);
    const int outputs = sums_.outputs, depth = slice.width * shape_.taps;
    const int64_t pitch = sums_.pitch(slice);
    if (wanted_.input) std::fill_n(of_pixels.first, int64_t(slice.width) * shape_.pixels, A(0));
    if (wanted_.weight && image == 0)
      std::fill_n(sums_.of_weight(number, band), outputs * pitch, A(0));
    const int last = (band + 1) * sums_.tiles / sums_.bands;
    for (int tile = band * sums_.tiles / sums_.bands; tile < last; ++tile) {
      tile_.move_to(image, tile);
      tile_.locate(slice.deform_group);
      load_upstream(image, slice.group);
      if (wanted_.of_samples()) {
        multiply<A>({tile_.size(), depth, outputs, upstream_.data(), 1, kTile,
                     sums_.weights(number), pitch, kPanelWidth<A>, columns_.data(), pitch_, false});
      }
      for (Tap<Rank> tap; tap.number < shape_.taps; tap.advance(shape_)) {
        A* column = &columns_[tap.number * slice.width];
        if (wanted_.input) scatter(tile_[tap.number], column, slice.width, of_pixels);
        if (!wanted_.of_geometry()) continue;
        resample(tile_[tap.number], column, slice.width, pixels);
        write_slopes(tap, sums_.of_geometry(number, tap.number) + tile_.first());
      }
      if (!wanted_.weight) continue;
      if (!wanted_.of_geometry()) tile_.sample(pixels, slice.width, columns_.data(), pitch_);
      multiply<A>({outputs, depth, tile_.size(), upstream_.data(), kTile, 1, columns_.data(),
                   pitch_, kPanelWidth<A>, sums_.of_weight(number, band), pitch, true});
    }
  }

 private:
  static constexpr int kCorners = 1 << Rank;
  using Corners = typename Tile<A, Rank>::Corners;

  void load_upstream(int64_t image, int group) {
    const int64_t positions = shape_.positions, outputs = sums_.outputs, size = tile_.size();
    with_stored_type<A>(grad_, [&](auto stored) {
      const auto* source = grad_.data<decltype(stored)>() + image * shape_.outputs * positions;
      if (grad_.strides[1] == 1) {
        source += int64_t(tile_.first()) * shape_.outputs + group * outputs;
        return copy_transposed(source, shape_.outputs, upstream_.data(), kTile, size, outputs);
      }
      source += group * outputs * positions + tile_.first();
      for (int64_t o = 0; o < outputs; ++o, source += positions) {
        convert(source, &upstream_[o * kTile], size);
        prefetch(source + size, kTile);  // there are too many rows for the hardware to follow
      }
    });
  }

  CVOPS_NOINLINE void scatter(const Corners& corners, const A* columns, int width,
                              Pixels<A> sums) const {
    const int64_t size = tile_.size(), pitch = pitch_;
    for_each_block<A>(width, [&](auto block, int64_t channel) CVOPS_INLINE_LAMBDA {
      for (int i = 0; i < size; ++i) {
        if (corners.pixel[0][i] < 0) continue;
        Vector<A> terms[block.kVectors];
        for (int v = 0; v < block.kVectors; ++v) {
          terms[v] = block.read(columns + i * pitch + channel, v);
        }
#pragma GCC unroll 8
        for (int c = 0; c < kCorners; ++c) {
          A* sum = sums[corners.pixel[c][i]] + channel;
          const Vector<A> weight = broadcast(corners.weight[c][i]);
          for (int v = 0; v < block.kVectors; ++v) {
            block.write(sum, v, multiply_add(terms[v], weight, block.read(sum, v)));
          }
        }
      }
    });
  }

  // Takes each corner's dot product with the column's gradient, and puts the column in its place.
  CVOPS_NOINLINE void resample(const Corners& corners, A* columns, int width, Pixels<A> pixels) {
    const int64_t size = tile_.size(), pitch = pitch_;
    std::fill_n(dots_[0], kTile * kCorners, A(0));
    for_each_block<A>(width, [&](auto block, int64_t channel) CVOPS_INLINE_LAMBDA {
      for (int i = 0; i < size; ++i) {
        A* column = columns + i * pitch + channel;
        Vector<A> sums[block.kVectors] = {};
        for (int first = 0; first < kCorners && corners.pixel[0][i] >= 0; first += 4) {
          Vector<A> products[4] = {};
#pragma GCC unroll 4
          for (int c = 0; c < 4; ++c) {
            const A* pixel = pixels[corners.pixel[first + c][i]] + channel;
            const Vector<A> weight = broadcast(corners.weight[first + c][i]);
            for (int v = 0; v < block.kVectors; ++v) {
              const Vector<A> values = block.read(pixel, v);
              sums[v] = multiply_add(values, weight, sums[v]);
              products[c] = multiply_add(values, block.read(column, v), products[c]);
            }
          }
          add_lane_sums(products, &dots_[i][first]);
        }
        for (int v = 0; v < block.kVectors; ++v) block.write(column, v, sums[v]);
      }
    });
  }

  CVOPS_NOINLINE void write_slopes(const Tap<Rank>& tap, A* target) const {
    const int64_t positions = shape_.positions;
    tile_.for_each_sample(tap,
                          [&](int i, const Sample<A, Rank>& sample, A mask) CVOPS_INLINE_LAMBDA {
#pragma GCC unroll 3
      for (int axis = 0; axis < Rank; ++axis) {
        target[axis * positions + i] =
            zero_unless(sample.inside(), mask * sample.interpolate(dots_[i], axis));
      }
      target[Rank * positions + i] = zero_unless(sample.inside(), sample.interpolate(dots_[i]));
    });
  }

  const Sums<A, Rank>& sums_;
  const Shape<Rank>& shape_;
  const Gradients& wanted_;
  const Tensor& grad_;
  Tile<A, Rank> tile_;
  const int64_t pitch_;
  const Buffer<A> columns_, upstream_;
  A dots_[kTile][kCorners];
};

// Offset, mask, weight and their gradients are contiguous and in the working dtype.
void deform_conv_backward(const Context& context, const Tensor& input, const Tensor& offset,
                          const Tensor& mask, const Tensor& weight, const Numbers& numbers,
                          const Tensor& grad, const Tensor& grad_input, const Tensor& grad_offset,
                          const Tensor& grad_mask, const Tensor& grad_weight) {
  const Gradients wanted{grad_input, grad_offset, grad_mask, grad_weight};
  with_problem(input, numbers, [&](auto working, const auto& shape) {
    using A = decltype(working);
    constexpr int kRank = std::decay_t<decltype(shape)>::kRank;
    const Sums<A, kRank> sums(context, shape, wanted);
    Images<A> images(input, shape, sums.slices, 1);
    const int64_t elements = int64_t(shape.channels) * shape.pixels,
                  work = shape.positions * weight.numel();
    const int64_t runs = ceil_div(shape.pixels, kPixelsAtOnce);
    if (wanted.of_samples()) {
      for_each_in_parallel(context, sums.count, 4 * weight.numel(),
                           [&](int64_t slice) { sums.pack_weights(weight, slice); });
    }
    with_stored_type<A>(
        input, [&](auto stored) { prepare_output<decltype(stored)>(context, grad_input); });
    for (const Tensor* each : {&grad_offset, &grad_mask}) prepare_output<A>(context, *each);
    for (int64_t image = 0; image < input.sizes[0]; ++image) {
      if (wanted.of_geometry() || wanted.weight) images.load(context, image, 1);
      in_parallel(context, sums.count * sums.bands, 1, work, [&](WorkQueue& queue) {
        Task<A, kRank> task(sums, offset, mask, grad);
        queue.take([&](int64_t i, int64_t, int64_t) {
          task.run(images, image, i % sums.count, i / sums.count);
        });
      });
      for_each_in_parallel(context, wanted.input ? runs * sums.count : 0, elements, [&](int64_t i) {
        const int first = i / sums.count * kPixelsAtOnce;
        sums.write_pixels(image, sums.slices[i % sums.count], first,
                          std::min(kPixelsAtOnce, shape.pixels - first));
      });
      const int64_t planes = wanted.of_geometry() ? shape.deform_groups * shape.taps : 0;
      for_each_in_parallel(
          context, planes, sums.count * shape.taps * shape.positions,
          [&](int64_t i) { sums.write_geometry(image, i / shape.taps, i % shape.taps); });
    }
    for_each_in_parallel(context, wanted.weight ? sums.count : 0, 4 * weight.numel(),
                         [&](int64_t slice) { sums.write_weight(slice); });
  });
}
CVOPS_KERNEL(deform_conv_backward);

}  // namespace
}  // namespace cvops::cpu::conv
