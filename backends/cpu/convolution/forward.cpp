// The forward pass of deformable convolution on the CPU, as an implicit GEMM.
//
// A thread takes a tile of output positions. It runs im2col for a few channels of that tile, and
// multiplies those columns by their weights while they are still in cache, so the full im2col
// matrix never exists. SIMD lanes run along the input channels in im2col, and the output channels
// in the GEMM.
#include "cpu/convolution/tile.h"

namespace cvops::cpu::conv {
namespace {

// A slice is two cache lines of float32, so a sample's geometry is read once for four AVX2 vectors.
constexpr int kMaxSliceWidth = 32;
// Narrow slices are collected until the GEMM's depth (K) reaches this, to save passes over its
// output.
constexpr int kMinGemmDepth = 192;
// Small images are processed together up to this many elements, so that all threads have tiles.
constexpr int64_t kElementsAtOnce = 1 << 20;

// The weights, packed as the GEMM's right-hand operand. Each group has panels of output channels,
// whose rows are in the order of the im2col columns: by slice, then tap, then channel.
template <typename A>
class PackedWeights {
 public:
  template <int Rank>
  PackedWeights(const Context& context, const Tensor& weight, const Shape<Rank>& shape,
                const std::vector<ChannelSlice>& slices)
      : taps_(shape.taps),
        inputs_(shape.channels / shape.groups),
        outputs_(shape.outputs / shape.groups),
        width_(std::min<int64_t>(kPanelWidth<A>, round_up_to_lanes<A>(outputs_))),
        count_(ceil_div(outputs_, width_)),
        data_(shape.groups * count_ * stride()) {
    parallel_region(context, slices.size(), count_, 4 * weight.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t slice, int64_t first, int64_t last) {
        for (int64_t panel = first; panel < last; ++panel) pack(weight, slices[slice], panel);
      });
    });
  }

  int64_t width() const { return width_; }
  int64_t stride() const { return inputs_ * taps_ * width_; }

  A* of(const ChannelSlice& slice) const {
    return &data_[slice.group * count_ * stride() + slice.first % inputs_ * taps_ * width_];
  }

 private:
  void pack(const Tensor& weight, const ChannelSlice& slice, int64_t panel) const {
    const int64_t output = slice.group * outputs_ + panel * width_;
    const int outputs = std::min<int64_t>(width_, outputs_ - panel * width_);
    const A* source = weight.data<A>() + (output * inputs_ + slice.first % inputs_) * taps_;
    A* target = of(slice) + panel * stride();
    if (outputs < width_) std::fill_n(target, slice.width * taps_ * width_, A(0));
    for (int c = 0; c < slice.width; ++c) {
      copy_transposed(source + c * taps_, inputs_ * taps_, target + c * width_,
                      slice.width * width_, outputs, taps_);
    }
  }

  const int64_t taps_, inputs_, outputs_, width_, count_;
  const Buffer<A> data_;
};

// One thread's scratch buffers, and the code for one tile.
template <typename A, int Rank>
class ForwardWorker {
 public:
  ForwardWorker(const Shape<Rank>& shape, const Tensor& offset, const Tensor& mask,
                int max_slice_width)
      : shape_(shape),
        tile_(shape, offset, mask),
        columns_pitch_(pitch_for<A>(kMinGemmDepth + max_slice_width * shape.taps)),
        sums_pitch_(pitch_for<A>(shape.outputs + kLanes<A>)),
        columns_(max_tile_size(shape) * columns_pitch_),
        sums_(max_tile_size(shape) * sums_pitch_) {}

  // Computes a tile's outputs into sums_, as (positions, output channels). A group's last vector
  // may spill into the next group's channels, which are computed later and overwrite it.
  void convolve(const Images<A>& images, const PackedWeights<A>& panels,
                const std::vector<ChannelSlice>& slices, int64_t image, int tile) {
    const int inputs = shape_.channels / shape_.groups, outputs = shape_.outputs / shape_.groups;
    tile_.move_to(image, tile);
    const ChannelSlice* first_pending = slices.data();
    int depth = 0;
    for (const ChannelSlice& slice : slices) {
      tile_.locate(slice.deform_group);
      tile_.im2col(images.of(image, slice), slice.width, &columns_[depth], columns_pitch_);
      depth += slice.width * shape_.taps;
      if (depth < kMinGemmDepth && slice.end() % inputs != 0) continue;
      gemm<A>({tile_.size(), outputs, depth, columns_.data(), columns_pitch_, 1,
               panels.of(*first_pending), panels.width(), panels.stride(),
               &sums_[slice.group * outputs], sums_pitch_, first_pending->first % inputs != 0});
      first_pending = &slice + 1, depth = 0;
    }
  }

  // Adds the bias, and transposes the tile into the output.
  void write(const Tensor& bias, const Tensor& output, int64_t image) const {
    const int64_t outputs = shape_.outputs, positions = shape_.positions;
    for (int i = 0; bias && i < tile_.size(); ++i) {
      for (int64_t o = 0; o < outputs; ++o) sums_[i * sums_pitch_ + o] += bias.data<A>()[o];
    }
    dispatch_stored_type<A>(output.dtype, [&](auto stored) {
      auto* target = output.data<decltype(stored)>() + image * outputs * positions + tile_.first();
      copy_transposed(sums_.data(), sums_pitch_, target, positions, tile_.size(), outputs);
    });
  }

 private:
  const Shape<Rank>& shape_;
  Tile<A, Rank> tile_;
  const int64_t columns_pitch_, sums_pitch_;
  const Buffer<A> columns_, sums_;
};

// Computes the contiguous output (N, O, *out) from input (N, C, *in), which is contiguous or
// channels-last. With K taps, R spatial axes and G deformable groups, offset is (N, G * K * R,
// *out) and mask is (N, G * K, *out). weight is (O, C / groups, *kernel) and bias is (O,). These
// four are contiguous.
CVOPS_KERNEL(deform_conv_forward, const Context& context, Arg<kFloat, 4, 5> input,
             Arg<kWorking, 4, 5> offset, OptionalArg<kWorking, 4, 5> mask,
             Arg<kWorking, 4, 5> weight, OptionalArg<kWorking, 1> bias, Arg<kSame, 4, 5> output,
             ShapeOptions options) {
  with_problem(input, offset, weight, options, [&](auto working, const auto& shape) {
    using A = decltype(working);
    constexpr int kRank = std::decay_t<decltype(shape)>::kRank;
    const int64_t batch = input.sizes[0], tiles = ceil_div(shape.positions, kTile);
    const int64_t at_once = std::clamp<int64_t>(kElementsAtOnce * batch / input.numel(), 1, batch);
    const std::vector<ChannelSlice> slices = slices_of(shape, kMaxSliceWidth);
    const PackedWeights<A> panels(context, weight, shape, slices);
    Images<A> images(input, shape, slices, at_once);
    prefault_output(context, output);
    for (int64_t first = 0; first < batch; first += at_once) {
      const int64_t count = std::min(at_once, batch - first);
      images.load(context, first, count);
      // Neighbouring tiles read the same pixels, so a thread takes several if there are plenty.
      const int64_t tiles_per_task =
          std::clamp<int64_t>(count * tiles / (16 * context.threads), 1, 16);
      const int64_t work = count * shape.positions * weight.numel();
      parallel_region(context, ceil_div(count * tiles, tiles_per_task), tiles_per_task, work,
                      [&](WorkQueue& queue) {
        ForwardWorker<A, kRank> forward(shape, offset, mask, max_width_of(slices));
        queue.for_each_range([&](int64_t row, int64_t begin, int64_t end) {
          for (int64_t i = row * tiles_per_task + begin;
               i < std::min(row * tiles_per_task + end, count * tiles); ++i) {
            forward.convolve(images, panels, slices, first + i / tiles, i % tiles);
            forward.write(bias, output, first + i / tiles);
          }
        });
      });
    }
  });
}

}  // namespace
}  // namespace cvops::cpu::conv
