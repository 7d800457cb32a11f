// A tile of consecutive output positions: the corners and weights of their samples, for every tap
// of one deformable group, and the im2col that uses them. Both CPU passes work tile by tile.
#pragma once

#include "cpu/convolution/images.h"
#include "cpu/core/matrix.h"

namespace cvops::cpu::conv {

// This is a multiple of the GEMM microkernel's rows, and of the lanes of any SIMD vector.
constexpr int kTile = 48;

// Scratch is sized by this and not by kTile, because a small map may have very many channels.
template <int Rank>
int max_tile_size(const Shape<Rank>& shape) {
  return std::min(kTile, shape.positions);
}

// A half-open range of pixels or tiles.
struct IndexRange {
  int first = 0, end = 0;

  int size() const { return std::max(end - first, 0); }
};

template <typename A, int Rank>
class Tile {
 public:
  static constexpr int kCorners = 1 << Rank;

  // The samples of one tap. Positions are innermost, so that their geometry vectorises.
  struct Corners {
    int pixel[kCorners][kTile];  // Corner 0 is -1 for a sample outside the map.
    A weight[kCorners][kTile];
  };

  Tile(const Shape<Rank>& shape, const Tensor& offset, const Tensor& mask)
      : shape_(shape), offset_(offset.data<A>()), mask_(mask.data<A>()), taps_(shape.taps) {
    std::fill_n(ones_, kTile, A(1));
  }

  int first() const { return first_; }
  int size() const { return size_; }
  const Corners& operator[](int tap) const { return taps_[tap]; }

  void move_to(int64_t image, int tile) {
    image_ = image, first_ = tile * kTile, deform_group_ = -1;
    size_ = std::min(kTile, shape_.positions - first_);
    int index[Rank];
    for (int axis = Rank - 1, rest = first_; axis >= 0; rest /= shape_.output_sides[axis--]) {
      index[axis] = rest % shape_.output_sides[axis];
    }
    for (int i = 0; i < size_; ++i) {
      for (int axis = 0; axis < Rank; ++axis) origin_[axis][i] = shape_.origin(axis, index[axis]);
      for (int axis = Rank - 1; axis >= 0 && ++index[axis] == shape_.output_sides[axis]; --axis) {
        index[axis] = 0;
      }
    }
  }

  // Computes the corners and weights of all taps, unless they are already those of this group.
  void locate(int deform_group) {
    if (deform_group == deform_group_) return;
    deform_group_ = deform_group;
    int sides[Rank];
    std::copy_n(shape_.sides, Rank, sides);
    for (Tap<Rank> tap; tap.index < shape_.taps; tap.advance(shape_)) {
      Corners& corners = taps_[tap.index];
      for_each_sample(tap, [&](int i, const Sample<A, Rank>& sample, A mask) CVOPS_INLINE_LAMBDA {
#pragma GCC unroll 8
        for (int c = 0; c < kCorners; ++c) {
          corners.pixel[c][i] = sample.pixel(c, sides) | -int(c == 0 && !sample.inside());
          corners.weight[c][i] = sample.weight(c, mask);
        }
      });
    }
  }

  // Returns a range that contains every pixel that the located samples touch.
  IndexRange touched_pixels() const {
    unsigned first = shape_.pixels;  // As unsigned, the -1 of an outside sample never wins.
    int last = -1;
    for (int tap = 0; tap < shape_.taps; ++tap) {
      const auto& pixel = taps_[tap].pixel;
      for (int i = 0; i < size_; ++i) {
        first = std::min<unsigned>(first, pixel[0][i]);
        last = std::max(last, pixel[kCorners - 1][i] | pixel[0][i] >> 31);
      }
    }
    return {int(first), last + 1};
  }

  // Calls body(index in the tile, sample, mask) for one tap, in a loop that the compiler
  // vectorises.
  template <typename Body>
  CVOPS_INLINE void for_each_sample(const Tap<Rank> tap, const Body& body) const {
    const int64_t positions = shape_.positions, size = size_;
    const int64_t plane = (image_ * shape_.deform_groups + deform_group_) * shape_.taps + tap.index;
    const A* offsets = offset_ + plane * Rank * positions + first_;
    const A* masks = mask_ ? mask_ + plane * positions + first_ : ones_;
    int sides[Rank];
    std::copy_n(shape_.sides, Rank, sides);
    CVOPS_INDEPENDENT_ITERATIONS
    for (int i = 0; i < size; ++i) {
      Sample<A, Rank> sample;
#pragma GCC unroll 3
      for (int axis = 0; axis < Rank; ++axis) {
        const int base = origin_[axis][i] + tap.displacement[axis];
        sample.along[axis] = {base, offsets[axis * positions + i], sides[axis]};
      }
      body(i, sample, masks[i]);
    }
  }

  // Writes a row of `columns` for each position: the slice's channels at the first tap, then at the
  // second, and so on.
  void im2col(SlicePixels<A> pixels, int width, A* columns, int64_t row_stride) const {
    for_each_block<A>(width, [&](auto block, int64_t channel) {
      for (int tap = 0; tap < shape_.taps; ++tap) {
        const SlicePixels<A> source{pixels.first + channel, pixels.stride};
        im2col_tap(block, taps_[tap], size_, source, columns + tap * width + channel, row_stride);
      }
    });
  }

 private:
  template <typename Block>
  CVOPS_NOINLINE static void im2col_tap(Block block, const Corners& corners, int size,
                                        SlicePixels<A> pixels, A* column, int64_t row_stride) {
    for (int i = 0; i < size; ++i, column += row_stride) {
      Vector<A> sums[Block::kVectors] = {};
      if (corners.pixel[0][i] >= 0) {
#pragma GCC unroll 8
        for (int c = 0; c < kCorners; ++c) {
          const A* pixel = as_base_address(pixels[corners.pixel[c][i]]);
          const Vector<A> weight = broadcast(corners.weight[c][i]);
          for (int v = 0; v < Block::kVectors; ++v) {
            sums[v] = add_product(c == 0, block.read(pixel, v), weight, sums[v]);
          }
        }
      }
      for (int v = 0; v < Block::kVectors; ++v) block.write(column, v, sums[v]);
    }
  }

  const Shape<Rank>& shape_;
  const A *const offset_, *const mask_;
  const Buffer<Corners> taps_;
  int64_t image_ = 0;
  int first_ = 0, size_ = 0, deform_group_ = -1;
  int origin_[Rank][kTile];
  A ones_[kTile];
};

// Rounds a row's length up to an odd number of cache lines, so that a matrix's rows spread over the
// cache's sets.
template <typename A>
int64_t pitch_for(int64_t count) {
  constexpr int64_t line = kCacheLine / sizeof(A);
  return (ceil_div(count, line) | 1) * line;
}

}  // namespace cvops::cpu::conv
