// The loop over the taps of DCNv3 and DCNv4, and the division of output pixels among blocks. An
// output pixel's position tells roughly where it samples, so a block can take neighbouring pixels
// without the sorted list that attention needs.
#pragma once

#include "common/attention/taps.h"
#include "cuda/attention/lane_group.cuh"
#include "cuda/attention/schedule.cuh"

namespace cvops::cuda {

struct Pixel {
  int row, column;
};

// Numbers a map's pixels column by column within bands of `Rows` rows, so that consecutive numbers
// form a compact patch.
template <int Rows>
class PatchOrder {
 public:
  PatchOrder(int height, int width)
      : width_(width),
        rows_in_full_bands_(height / Rows * Rows),
        by_band_size_(int64_t(width) * Rows),
        by_last_rows_(height % Rows) {}

  __device__ __forceinline__ Pixel operator[](unsigned index) const {
    const int top = index / by_band_size_ * Rows;
    const unsigned within = index - top * width_;
    if (top < rows_in_full_bands_) return {top + int(within % Rows), int(within / Rows)};
    return {top + int(within % by_last_rows_), int(within / by_last_rows_)};
  }

 private:
  int width_, rows_in_full_bands_;
  FastDivisor by_band_size_, by_last_rows_;
};

struct TapProblem : Sizes {
  attention::Taps taps;
  float scale = taps.scale;
  FastDivisor by_window_rows{taps.y.taps}, by_queries{queries}, by_heads{heads};

  explicit TapProblem(const attention::Taps& taps)
      : Sizes{taps.batch,
              taps.level.area(),
              taps.groups,
              int(taps.channels),
              taps.output_height * taps.output_width,
              1,
              taps.count},
        taps(taps) {}

  __device__ int query_at(Pixel pixel) const {
    return pixel.row * taps.output_width + pixel.column;
  }

  template <typename A>
  __device__ __forceinline__ A offset_scale() const {
    return std::is_same_v<A, float> ? scale : A(taps.scale);
  }

  // Turns a tap's stored offset into its position in pixels.
  template <typename A>
  __device__ __forceinline__ Point<A> resolve(Point<A> point, Pixel pixel, int tap) const {
    const unsigned window_index = taps.window_index(tap);
    const A x = taps.x.from_centre(window_index / by_window_rows),
            y = taps.y.from_centre(window_index % by_window_rows);
    return {
        attention::tap_position<A>(taps.x.window_centre(pixel.column), x, point.x,
                                   offset_scale<A>()),
        attention::tap_position<A>(taps.y.window_centre(pixel.row), y, point.y, offset_scale<A>()),
        point.weight};
  }
};

// The offsets and masks, or their gradients, for features of type T. Unlike attention's locations,
// an (x, y) pair need not be aligned.
template <typename T>
struct TapValues {
  using Loaded = Point<typename MixedPrecisionView<T>::Bits>;
  MixedPrecisionView<T> offsets, masks;

  static TapValues of(const attention::Taps& taps, const Tensor& offset, const Tensor& mask) {
    return {MixedPrecisionView<T>(offset), MixedPrecisionView<T>(taps.masks(offset, mask))};
  }

  // Returns the values of one query and head. `query` counts through the whole batch.
  __device__ __forceinline__ TapValues from(const TapProblem& p, unsigned query,
                                            unsigned head) const {
    const auto by = [&](attention::PointStrides strides) {
      return uint64_t(query) * unsigned(strides.query) + head * unsigned(strides.head);
    };
    return {offsets.from(by(p.taps.offset_strides)), masks.from(by(p.taps.mask_strides))};
  }

  __device__ __forceinline__ Loaded load(unsigned tap) const {
    return {offsets.load(2 * tap), offsets.load(2 * tap + 1), masks.load(tap)};
  }
  __device__ __forceinline__ Point<Working<T>> value(Loaded tap) const {
    return {offsets.value(tap.x), offsets.value(tap.y), offsets.value(tap.weight)};
  }
};

constexpr int kTapThreads = 256;

// A block takes a patch of output pixels (queries), for as many groups (heads) as share a cache
// line.
struct TapSchedule {
  int heads_per_block, queries_per_block;
  unsigned queries;  // This counts the whole batch.
  FastDivisor by_heads_per_block, by_head_groups;
  PatchOrder<4> patch_order;

  TapSchedule(const TapProblem& p, int lanes, int bytes_per_head)
      : heads_per_block(heads_per_cache_line(p, bytes_per_head)),
        queries_per_block(kTapThreads / lanes / heads_per_block),
        queries(p.batch * p.queries),
        by_heads_per_block(heads_per_block),
        by_head_groups(p.heads / heads_per_block),
        patch_order(p.taps.output_height, p.taps.output_width) {}

  int64_t blocks(const TapProblem& p) const {
    return ceil_div<int64_t>(queries, queries_per_block) * (p.heads / heads_per_block);
  }
};

// Gives a lane group its one query and head, and loops over that query's taps.
template <typename Layout, typename T>
class TapIterator {
 public:
  bool active;           // A group past the last query still joins its warp's shuffles.
  unsigned head, query;  // The query counts through the whole batch.

  __device__ TapIterator(const TapProblem& p, const TapSchedule& s) : p_(p) {
    const unsigned group = threadIdx.x / Layout::kLanes;
    const unsigned index =
        blockIdx.x / s.by_head_groups * s.queries_per_block + group / s.by_heads_per_block;
    const unsigned within = min(index, s.queries - 1);
    active = index < s.queries;
    head = blockIdx.x % s.by_head_groups * s.heads_per_block + group % s.by_heads_per_block;
    image_ = within / p.by_queries;
    pixel_ = s.patch_order[within - image_ * p.queries];
    query = image_ * p.queries + p.query_at(pixel_);
  }

  // These return the offsets of this head's first input row, and of its output row.
  __device__ int64_t value_offset() const {
    return uint64_t(image_) * (p_.pixels * p_.row_stride) + head * p_.channels;
  }
  __device__ int64_t output_offset() const {
    return uint64_t(query) * p_.row_stride + head * p_.channels;
  }

  // Calls body(LanePoint) for each batch of Layout::kLanes taps, loading the next batch ahead.
  template <typename Body>
  __device__ __forceinline__ void for_each_point_batch(TapValues<T> values, Body body) const {
    using A = Working<T>;
    if (p_.points == 0) return;
    values = values.from(p_, query, head);
    auto next = values.load(min(Layout::lane(), p_.points - 1));
#pragma unroll 1
    for (int first = 0; first < p_.points; first += Layout::kLanes) {
      const int tap = first + Layout::lane();
      const Point<A> point = p_.resolve(values.value(next), pixel_, min(tap, p_.points - 1));
      next = values.load(min(tap + Layout::kLanes, p_.points - 1));
      const Level level = p_.taps.level;
      const Cell<A> cell(attention::InPixels{}, point.x, point.y, level.height,
                         tap < p_.points ? level.width : 0);
      body(LanePoint<A>{0, active, first, level, cell, zero_unless(cell.inside, point.weight)});
    }
  }

 private:
  const TapProblem& p_;
  unsigned image_;
  Pixel pixel_;
};

}  // namespace cvops::cuda
