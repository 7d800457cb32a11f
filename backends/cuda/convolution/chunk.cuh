// What the im2col and col2im kernels of deformable convolution share: the description of a chunk,
// the loop over taps, and the division of work among threads.
//
// A chunk is some whole images, or a band of one image's output rows. Its input is channels-last.
// Its im2col matrix has a row for each position, with columns ordered by group, tap and channel.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/convolution/geometry.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda::conv {

using namespace cvops::conv;

// The images and output positions that a chunk covers.
CVOPS_OPTIONS(PartOptions, { int64_t first_image, images, first_position, positions; });

// Cuts a chunk's views out of whole tensors.
struct ChunkRange : PartOptions {
  explicit ChunkRange(const PartOptions& options) : PartOptions(options) {}

  bool is_first() const { return first_image == 0 && first_position == 0; }

  // Views the chunk's images of contiguous maps as (images, channels, pixels).
  Tensor planes_of(const Tensor& maps) const {
    if (!maps) return {};
    const int64_t pixels = maps.numel() / maps.sizes[0] / maps.sizes[1];
    return Tensor::dense(maps.dtype, {maps.sizes[0], maps.sizes[1], pixels}, maps.address)
        .narrow(0, first_image, images);
  }

  // Does the same for maps of the output's size, and keeps only the chunk's positions.
  Tensor band_of(const Tensor& maps) const {
    return planes_of(maps).narrow(2, first_position, positions);
  }

  // Views the chunk's images as (images, pixels, channels). The view is of the plan's `copy` if
  // there is one, and otherwise of the maps, which must then be channels-last.
  Tensor rows_of(const Tensor& maps, const Tensor& copy) const {
    if (!maps) return {};
    const Tensor planes = planes_of(maps), &holder = copy ? copy : planes;
    return Tensor::dense(holder.dtype, {images, planes.sizes[2], planes.sizes[1]}, holder.address);
  }
};

// A chunk's offsets, masks or their gradients, as (images, planes, the chunk's positions).
template <typename T>
struct Planes : MixedPrecisionView<T> {
  int64_t image_stride, plane_stride;

  explicit Planes(const Tensor& tensor)
      : MixedPrecisionView<T>(tensor),
        image_stride(tensor ? tensor.strides[tensor.dims - 3] : 0),
        plane_stride(tensor ? tensor.strides[tensor.dims - 2] : 0) {}

  __device__ int64_t at(int image, int plane, int position) const {
    return image * image_stride + plane * plane_stride + position;
  }
};

// An output position of the chunk.
template <int Rank>
struct Position {
  int image, index;  // The index counts from the chunk's first position in that image.
  int origin[Rank];  // This is the input coordinate of the first tap.
};

template <typename T, int Rank>
struct Chunk {
  Shape<Rank> shape;
  Planes<T> offset, mask;
  // A row is a line of output positions along the last axis. In 3-D, rows count through the depth
  // too.
  int images, positions, first_row, rows_per_image, row_length;
  int group_width, deform_group_width;
  FastDivisor by_rows_per_image, by_height, by_group_width;

  Chunk(const Shape<Rank>& shape, const Tensor& offset, const Tensor& mask, int64_t first_position)
      : shape(shape),
        offset(offset),
        mask(mask),
        images(offset.sizes[0]),
        positions(offset.sizes[2]),
        first_row(first_position / shape.output_sides[Rank - 1]),
        rows_per_image(positions / shape.output_sides[Rank - 1]),
        row_length(shape.output_sides[Rank - 1]),
        group_width(shape.channels / shape.groups),
        deform_group_width(shape.channels / shape.deform_groups),
        by_rows_per_image(rows_per_image),
        by_height(shape.output_sides[Rank - 2]),
        by_group_width(group_width) {}

  // Returns whether vector loads of `width` channels are aligned, and never cross the boundary of a
  // group or of a deformable group.
  bool has_packs_of(int width, const Tensor& input) const {
    return std::gcd(group_width, deform_group_width) % width == 0 &&
           reinterpret_cast<uintptr_t>(input.address) % (width * sizeof(T)) == 0;
  }

  __device__ Position<Rank> position(int row, int column) const {
    Position<Rank> p;
    p.image = row / by_rows_per_image;
    row -= p.image * rows_per_image;
    p.index = row * row_length + column;
    row += first_row;
    if constexpr (Rank == 3) {
      p.origin[0] = shape.origin(0, row / by_height);
      row = row % by_height;
    }
    p.origin[Rank - 2] = shape.origin(Rank - 2, row);
    p.origin[Rank - 1] = shape.origin(Rank - 1, column);
    return p;
  }

  // Returns the index in the im2col matrix of a channel's first tap. Each further tap is
  // group_width elements later.
  __device__ int64_t column(int image, int position, int channel, int bias_columns = 0) const {
    const int group = channel / by_group_width;
    return (int64_t(image) * positions + position) * (shape.channels * shape.taps + bias_columns) +
           (channel + group * group_width * (shape.taps - 1));
  }

  __device__ int64_t first_pixel(int image, int channel) const {
    return int64_t(image) * shape.pixels * shape.channels + channel;
  }
};

// Iterates over the samples of one position and deformable group, tap by tap. It loads each tap's
// offset and mask one iteration ahead, to hide their latency.
template <typename T, int Rank>
class TapIterator {
 public:
  using A = Working<T>;
  Tap<Rank> tap;
  Sample<A, Rank> sample;
  A mask;

  __device__ TapIterator(const Chunk<T, Rank>& chunk, const Position<Rank>& position,
                         int deform_group)
      : chunk_(chunk),
        position_(position),
        offset_at_(chunk.offset.at(position.image, deform_group * chunk.shape.taps * Rank,
                                   position.index)),
        mask_at_(chunk.mask.at(position.image, deform_group * chunk.shape.taps, position.index)) {
    load();
    locate();
  }

  __device__ bool next() {
    tap.advance(chunk_.shape);
    if (tap.index == chunk_.shape.taps) return false;
    locate();
    return true;
  }

 private:
  __device__ void load() {
    for (int axis = 0; axis < Rank; ++axis, offset_at_ += chunk_.offset.plane_stride) {
      next_offset_[axis] = chunk_.offset[offset_at_];
    }
    if (chunk_.mask) next_mask_ = chunk_.mask[mask_at_];
    mask_at_ += chunk_.mask.plane_stride;
  }

  __device__ void locate() {
    for (int axis = 0; axis < Rank; ++axis) {
      const int base = position_.origin[axis] + tap.displacement[axis];
      sample.along[axis] = {base, next_offset_[axis], chunk_.shape.sides[axis]};
    }
    mask = next_mask_;
    if (tap.index + 1 < chunk_.shape.taps) load();
  }

  const Chunk<T, Rank>& chunk_;
  const Position<Rank> position_;
  int64_t offset_at_, mask_at_;
  A next_offset_[Rank], next_mask_ = 1;
};

// The launch geometry of im2col and col2im.
//
// A block takes a patch of kRows x kColumns output positions, whose samples then share L1. Each
// position has kLanes lanes, each with one pack (a vector load) of channels, and it takes `slices`
// blocks to cover all channels. A lane group is the 1 to 8 consecutive lanes that lie in the same
// deformable group, and so can reduce its offset's gradient with shuffles. A deformable group that
// is wider than that is divided among `splits` lane groups.
struct Tiling {
  static constexpr int kLanes = 8, kColumns = 8, kRows = 4, kThreads = kLanes * kColumns * kRows;
  int lane_group_bits = 0, packs, splits, slices, tiles_per_row;
  FastDivisor by_splits, by_slices, by_tiles_per_row;
  Grid grid;

  template <typename T, int Rank>
  Tiling(const Chunk<T, Rank>& chunk, int width) : packs(chunk.deform_group_width / width) {
    while (lane_group_size() < std::min(packs, kLanes)) ++lane_group_bits;
    splits = ceil_div(packs, lane_group_size());
    slices = ceil_div(chunk.shape.deform_groups * splits * lane_group_size(), kLanes);
    tiles_per_row = ceil_div(chunk.row_length, kColumns);
    by_splits = FastDivisor(splits), by_slices = FastDivisor(slices),
    by_tiles_per_row = FastDivisor(tiles_per_row);
    grid = {int64_t(ceil_div(chunk.images * chunk.rows_per_image, kRows)) * tiles_per_row * slices,
            kThreads};
  }

  CVOPS_INLINE int lane_group_size() const { return 1 << lane_group_bits; }
};

// The position and pack of channels that fall to this thread. A thread with no work gets valid
// indices all the same, so that it can take part in shuffles.
template <int Rank>
struct ThreadWork {
  Position<Rank> position;
  int deform_group, split, channel;
  bool exists;

  template <typename T>
  __device__ ThreadWork(const Chunk<T, Rank>& chunk, const Tiling& tiling, int width) {
    const unsigned tile = blockIdx.x / tiling.by_slices,
                   index_in_patch = threadIdx.x / Tiling::kLanes;
    const unsigned lane =
        (blockIdx.x - tile * tiling.slices) * Tiling::kLanes + threadIdx.x % Tiling::kLanes;
    const int row =
        tile / tiling.by_tiles_per_row * Tiling::kRows + index_in_patch / Tiling::kColumns;
    const int column =
        tile % tiling.by_tiles_per_row * Tiling::kColumns + index_in_patch % Tiling::kColumns;
    const unsigned lane_group = lane >> tiling.lane_group_bits;
    deform_group = lane_group / tiling.by_splits, split = lane_group - deform_group * tiling.splits;
    const int pack = (split << tiling.lane_group_bits) + (lane & (tiling.lane_group_size() - 1));
    exists = row < chunk.images * chunk.rows_per_image && column < chunk.row_length &&
             deform_group < chunk.shape.deform_groups && pack < tiling.packs;
    position = exists ? chunk.position(row, column) : chunk.position(0, 0);
    deform_group = exists ? deform_group : 0;
    channel = exists ? deform_group * chunk.deform_group_width + pack * width : 0;
  }
};

// Calls body with the widest pack that the chunk allows, of at most `Widest` channels.
template <int Widest, typename T, int Rank, typename Body>
void with_pack(const Chunk<T, Rank>& chunk, const Tensor& input, const Body& body) {
  if constexpr (sizeof(T) == 2 && Widest >= 8) {
    if (chunk.has_packs_of(8, input)) return body(std::integral_constant<int, 8>{});
  }
  if constexpr (sizeof(T) <= 4) {
    if (chunk.has_packs_of(4, input)) return body(std::integral_constant<int, 4>{});
  }
  body(std::integral_constant<int, 1>{});
}

// Calls body(chunk) with the Chunk of the input's dtype and rank. offset and mask are contiguous.
template <typename Body>
void with_chunk(const Tensor& input, const Tensor& offset, const Tensor& mask, const Tensor& weight,
                const ShapeOptions& options, const ChunkRange& part, const Body& body) {
  dispatch_float_type(input.dtype, [&](auto value) {
    with_shape(input, offset, weight, options, [&](const auto& shape) {
      using ShapeType = std::decay_t<decltype(shape)>;
      body(Chunk<decltype(value), ShapeType::kRank>(shape, part.band_of(offset), part.band_of(mask),
                                                    part.first_position));
    });
  });
}

}  // namespace cvops::cuda::conv
