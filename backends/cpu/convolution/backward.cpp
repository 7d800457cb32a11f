// The gradients of a deformable convolution on the CPU.
//
// A task takes one slice of channels over one band (a range of tiles) of an image's positions. It
// adds to partial gradients of its own, which are then summed in a fixed order, so there are no
// atomics. For each tile it computes:
//
//   grad_columns           = grad_output^T x weight                       (GEMM)
//   grad_input[corner]    += corner's weight * grad_columns               (col2im)
//   grad_offset, grad_mask   from <grad_columns, input[corner]> of each corner
//   grad_weight           += grad_output x columns                        (GEMM)
#include "cpu/convolution/partial_gradients.h"

namespace cvops::cpu::conv {
namespace {

// One thread's scratch buffers, and the code of a task.
template <typename A, int Rank>
class BackwardWorker {
 public:
  BackwardWorker(const PartialGradients<A, Rank>& sums, const Tensor& offset, const Tensor& mask,
                 const Tensor& grad)
      : sums_(sums),
        shape_(sums.shape),
        wanted_(sums.wanted),
        grad_(grad),
        tile_(shape_, offset, mask),
        pitch_(pitch_for<A>(sums.max_width * shape_.taps)),
        max_tile_size_(max_tile_size(shape_)),
        columns_(max_tile_size_ * pitch_),
        grad_tile_(sums.outputs * max_tile_size_) {
    std::fill_n(columns_.data(), max_tile_size_ * pitch_, A(0));  // Stale subnormals would be slow.
  }

  void run(const Images<A>& images, int64_t image, int64_t slice_index, int64_t band,
           int64_t phase) {
    const ChannelSlice& slice = sums_.slices[slice_index];
    const SlicePixels<A> pixels = images.of(image, slice),
                         grad_input_sums = sums_.grad_input_sums(slice, band);
    const int outputs = sums_.outputs, depth = slice.width * shape_.taps;
    const int64_t pitch = sums_.pitch(slice);
    if (wanted_.input && phase == 0) sums_.start_image(slice_index, band);
    if (wanted_.weight && image == 0 && phase == 0)
      std::fill_n(sums_.grad_weight_sums(slice_index, band), outputs * pitch, A(0));
    const IndexRange tiles = sums_.tiles_of(band, phase);
    for (int tile = tiles.first; tile < tiles.end; ++tile) {
      tile_.move_to(image, tile);
      tile_.locate(slice.deform_group);
      if (wanted_.input && band > 0) sums_.touch_pixels(slice_index, band, tile_.touched_pixels());
      load_grad_tile(image, slice.group);
      if (wanted_.needs_grad_columns()) {
        gemm<A>({tile_.size(), depth, outputs, grad_tile_.data(), 1, max_tile_size_,
                 sums_.weights(slice_index), pitch, kPanelWidth<A>, columns_.data(), pitch_,
                 false});
      }
      for (Tap<Rank> tap; tap.index < shape_.taps; tap.advance(shape_)) {
        A* column = &columns_[tap.index * slice.width];
        if (wanted_.input) col2im(tile_[tap.index], column, slice.width, grad_input_sums);
        if (!wanted_.needs_geometry()) continue;
        corner_dots_and_im2col(tile_[tap.index], column, slice.width, pixels);
        const Strided<A> rows = sums_.grad_geometry_sums(slice_index, band, tap.index);
        write_geometry_gradients(tap, rows[0] + (tile - tiles.first) * kTile, rows.stride);
      }
      if (!wanted_.weight) continue;
      if (!wanted_.needs_geometry()) tile_.im2col(pixels, slice.width, columns_.data(), pitch_);
      gemm<A>({outputs, depth, tile_.size(), grad_tile_.data(), max_tile_size_, 1, columns_.data(),
               pitch_, kPanelWidth<A>, sums_.grad_weight_sums(slice_index, band), pitch, true});
    }
  }

 private:
  static constexpr int kCorners = 1 << Rank;
  using Corners = typename Tile<A, Rank>::Corners;

  // Copies the tile's part of grad_output to grad_tile_, as (the group's outputs, positions).
  void load_grad_tile(int64_t image, int group) {
    const int64_t positions = shape_.positions, outputs = sums_.outputs, size = tile_.size();
    dispatch_stored_type<A>(grad_.dtype, [&](auto stored) {
      const auto* source = grad_.data<decltype(stored)>() + image * shape_.outputs * positions;
      if (grad_.strides[1] == 1) {
        source += int64_t(tile_.first()) * shape_.outputs + group * outputs;
        return copy_transposed(source, shape_.outputs, grad_tile_.data(), max_tile_size_, size,
                               outputs);
      }
      source += group * outputs * positions + tile_.first();
      for (int64_t o = 0; o < outputs; ++o, source += positions) {
        convert(source, &grad_tile_[o * max_tile_size_], size);
        prefetch(source + size, kTile);  // The hardware cannot follow this many rows.
      }
    });
  }

  // Adds one tap's part of grad_columns to the input's gradient, at each sample's corners.
  CVOPS_NOINLINE void col2im(const Corners& corners, const A* columns, int width,
                             SlicePixels<A> sums) const {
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

  // For one tap, takes the dot product of grad_columns with each corner. While the corners are
  // loaded, it also overwrites grad_columns with the columns, for the weight's gradient.
  CVOPS_NOINLINE void corner_dots_and_im2col(const Corners& corners, A* columns, int width,
                                             SlicePixels<A> pixels) {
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

  // Writes one tap's gradients from dots_: a row for the offset along each axis, then one for the
  // mask.
  CVOPS_NOINLINE void write_geometry_gradients(const Tap<Rank>& tap, A* target,
                                               int64_t pitch) const {
    tile_.for_each_sample(tap,
                          [&](int i, const Sample<A, Rank>& sample, A mask) CVOPS_INLINE_LAMBDA {
#pragma GCC unroll 3
      for (int axis = 0; axis < Rank; ++axis) {
        target[axis * pitch + i] =
            zero_unless(sample.inside(), mask * sample.interpolate(dots_[i], axis));
      }
      target[Rank * pitch + i] = zero_unless(sample.inside(), sample.interpolate(dots_[i]));
    });
  }

  const PartialGradients<A, Rank>& sums_;
  const Shape<Rank>& shape_;
  const Gradients& wanted_;
  const Tensor& grad_;
  Tile<A, Rank> tile_;
  const int64_t pitch_, max_tile_size_;
  const Buffer<A> columns_, grad_tile_;
  A dots_[kTile][kCorners];
};

// The inputs are as in deform_conv_forward, and each gradient is shaped like its tensor and may be
// absent. grad is contiguous or channels-last, as is grad_input. The other gradients are
// contiguous. Images are processed one at a time, which keeps the scratch to a few copies of one
// image.
CVOPS_KERNEL(deform_conv_backward, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kWorking, 4, 5> offset, OptionalArg<kWorking, 4, 5> mask,
             Arg<kWorking, 4, 5> weight, Arg<kSame, 4, 5> grad, OptionalArg<kSame, 4, 5> grad_input,
             OptionalArg<kWorking, 4, 5> grad_offset, OptionalArg<kWorking, 4, 5> grad_mask,
             OptionalArg<kWorking, 4, 5> grad_weight, ShapeOptions options) {
  const Gradients wanted{grad_input, grad_offset, grad_mask, grad_weight};
  with_problem(input, offset, weight, options, [&](auto working, const auto& shape) {
    using A = decltype(working);
    constexpr int kRank = std::decay_t<decltype(shape)>::kRank;
    const PartialGradients<A, kRank> sums(context, shape, wanted);
    Images<A> images(input, shape, sums.slices, 1);
    const int64_t elements = int64_t(shape.channels) * shape.pixels,
                  work = shape.positions * weight.numel();
    const int64_t pixel_blocks = ceil_div(shape.pixels, kPixelsAtOnce);
    if (wanted.needs_grad_columns()) {
      parallel_for(context, sums.count, 4 * weight.numel(),
                   [&](int64_t slice) { sums.pack_weights(weight, slice); });
    }
    prefault_output(context, grad_input);
    prefault_output(context, grad_offset);
    prefault_output(context, grad_mask);
    for (int64_t image = 0; image < input.sizes[0]; ++image) {
      if (wanted.needs_geometry() || wanted.weight) images.load(context, image, 1);
      for (int64_t phase = 0; phase < sums.phases(); ++phase) {
        parallel_region(context, sums.count * sums.bands, 1, work, [&](WorkQueue& queue) {
          BackwardWorker<A, kRank> task(sums, offset, mask, grad);
          queue.for_each_range([&](int64_t i, int64_t, int64_t) {
            task.run(images, image, i % sums.count, i / sums.count, phase);
          });
        });
        const int64_t planes = wanted.needs_geometry() ? shape.deform_groups * shape.taps : 0;
        parallel_for(context, planes, sums.count * shape.taps * shape.positions, [&](int64_t i) {
          sums.write_grad_geometry(image, i / shape.taps, i % shape.taps, phase);
        });
      }
      parallel_for(context, wanted.input ? pixel_blocks * sums.count : 0, elements, [&](int64_t i) {
        const int first = i / sums.count * kPixelsAtOnce;
        sums.write_grad_input(image, i % sums.count, first,
                              std::min(kPixelsAtOnce, shape.pixels - first));
      });
    }
    parallel_for(context, wanted.weight ? sums.count : 0, 4 * weight.numel(),
                 [&](int64_t slice) { sums.write_grad_weight(slice); });
  });
}

}  // namespace
}  // namespace cvops::cpu::conv
