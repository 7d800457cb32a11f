// The geometry of each RoI op: how it divides a box into bins.
//
// Each op is a Boxes class, whose bin(box, row, column) returns one of the bins of bins.h. The CPU
// and CUDA kernels are templates over that class, so they are written once for all of the ops.
#pragma once

#include "common/core/kernel.h"
#include "common/roi/bins.h"

namespace cvops::roi {

// Settings relies on the order: the position-sensitive kinds come last.
CVOPS_CHOICES(Kind, avg, max, rotated, pool, position_sensitive, ps_align, ps_pool,
              ps_pool_skip_last);

// The options that plans.cpp passes to roi_forward and roi_backward.
CVOPS_OPTIONS(Options, {
  Kind kind;
  IntList<2> size;
  double scale, offset_gain;
  int64_t sampling_ratio, regions;
  bool aligned, clockwise, rounded, is_level;
});

// The options, narrowed to the types that the kernels use.
struct Settings {
  explicit Settings(const Options& options)
      : kind(options.kind),
        rows(options.size[0]),
        columns(options.size[1]),
        scale(options.scale),
        sampling_ratio(max_of<int64_t>(options.sampling_ratio, 0)),
        aligned(options.aligned),
        clockwise(options.clockwise),
        rounded(options.rounded),
        is_level(options.is_level),
        offset_gain(options.offset_gain),
        regions(options.regions) {}

  Kind kind;
  int rows, columns;
  double scale;
  int sampling_ratio;
  bool aligned, clockwise, rounded;
  // Whether the map is one level of a feature pyramid. If so, a NaN image index marks a box that
  // belongs to another level.
  bool is_level;
  double offset_gain;
  int regions;

  bool averages() const { return kind != Kind::max && kind != Kind::pool; }
  bool is_position_sensitive() const { return kind >= Kind::position_sensitive; }
  bool has_region_per_bin() const { return kind >= Kind::ps_align; }
};

// The sizes of a call. A plane is the feature map that one bin reads, and has `channels` channels.
//
// For most ops a plane is an image. Position-sensitive pooling divides each box into `regions`,
// which read different channels, and may have separate offsets for each of `classes`. There, each
// (image, class, region) is a plane of its own, and `boxes` counts each box once per class.
struct Shape {
  Shape(const Tensor& map, const Tensor& rois, const Tensor& offset, const Settings& settings)
      : images(map.sizes[0]),
        height(map.sizes[2]),
        width(map.sizes[3]),
        classes(offset ? offset.sizes[1] / 2 : 1),
        regions(settings.regions),
        channels(map.sizes[1] / classes / regions),
        boxes(rois.sizes[0] * classes),
        rows(settings.rows),
        columns(settings.columns) {}

  int images, height, width, classes, regions, channels;
  int boxes, rows, columns;

  CVOPS_INLINE int planes() const { return images * classes * regions; }
  CVOPS_INLINE int bins_per_box() const { return rows * columns; }
  CVOPS_INLINE int bins() const { return boxes * rows * columns; }
};

// The arguments of a call. `rois` and `offset` are contiguous, and have the map's working dtype.
struct Problem {
  Problem(const Tensor& map, const Tensor& rois, const Tensor& offset, const Options& options)
      : rois(rois), offset(offset), settings(options), shape(map, rois, offset, settings) {}

  // Describes the scratch for one Rotation per rotated box. Computing a sine and a cosine for every
  // bin would be too slow.
  Tensor shape_of_rotations() const {
    return settings.kind == Kind::rotated ? Tensor::dense(rois.dtype, {shape.boxes, 2}) : Tensor{};
  }

  const Tensor &rois, &offset;
  Settings settings;
  Shape shape;
  const void* rotations = nullptr;
};

// Views an (N, C, H, W) tensor of any strides and any float dtype as planes.
struct FeatureMap {
  FeatureMap(const Tensor& map, const Shape& shape)
      : address(map.address),
        dtype(map.dtype),
        channel_stride(map.strides[1] * shape.regions),
        row_stride(map.strides[2]),
        column_stride(map.strides[3]),
        image_stride_(map.strides[0]),
        class_stride_(channel_stride * shape.channels),
        region_stride_(map.strides[1]),
        classes_(shape.classes),
        regions_(shape.regions) {}

  void* address;
  Dtype dtype;
  int64_t channel_stride, row_stride, column_stride;

  // Returns the offset of a plane's first channel, in elements.
  CVOPS_INLINE int64_t start_of(int plane) const {
    if (classes_ * regions_ == 1) return plane * image_stride_;
    return plane / regions_ / classes_ * image_stride_ +
           plane / regions_ % classes_ * class_stride_ + plane % regions_ * region_stride_;
  }

  template <typename T>
  CVOPS_INLINE T* plane(int number) const {
    return static_cast<T*>(address) + start_of(number);
  }

 private:
  int64_t image_stride_, class_stride_, region_stride_;
  int classes_, regions_;
};

// All the samples of a bin, including those off the map.
template <typename A>
struct SampleGrid {
  Samples<A> y, x;

  CVOPS_INLINE A sample_weight() const { return 1 / max_of(A(y.count()) * A(x.count()), A(1)); }
};

// The base of every op's geometry.
template <typename A>
class Boxes {
 public:
  explicit Boxes(const Problem& problem)
      : shape(problem.shape),
        rois_(problem.rois.data<A>()),
        offset_(problem.offset.data<A>()),
        scale_(problem.settings.scale),
        offset_gain_(problem.settings.offset_gain),
        sampling_ratio_(problem.settings.sampling_ratio),
        aligned_(problem.settings.aligned),
        is_level_(problem.settings.is_level) {}

  using Number = A;
  static constexpr bool kHasOffsets = false;
  Shape shape;

  CVOPS_INLINE bool is_level() const { return is_level_; }
  // The kernels leave the output of such a box untouched, since another level's call writes it.
  CVOPS_INLINE bool is_on_another_level(int64_t box) const {
    return is_level_ && rois_[box * 5] != rois_[box * 5];
  }

 protected:
  // A box with a coordinate that is not finite, or beyond 2^22 pixels, pools to zeros.
  CVOPS_INLINE static bool usable(A a, A b, A c, A d) {
    constexpr A limit = 1 << 22;
    return std::fabs(a) <= limit && std::fabs(b) <= limit && std::fabs(c) <= limit &&
           std::fabs(d) <= limit;
  }

  CVOPS_INLINE int image_of(A index) const {
    return index > -1 && index < A(shape.images) ? static_cast<int>(index) : -1;
  }
  CVOPS_INLINE bool has_pixels(int image) const {
    return image >= 0 && shape.height > 0 && shape.width > 0;
  }

  CVOPS_INLINE A to_map(A coordinate) const {
    return rounded_product(coordinate, scale_) - (aligned_ ? A(0.5) : A(0));
  }
  CVOPS_INLINE A with_min_size(A extent) const { return aligned_ ? extent : max_of(extent, A(1)); }

  // Divides bin `number` of `bins` into equal intervals, and puts a sample at the middle of each.
  CVOPS_INLINE Samples<A> bin_samples(A start, A extent, int bins, int number) const {
    const A size = extent / A(bins);
    const int count = sampling_ratio_ > 0 ? sampling_ratio_ : max_of(-floor_to_int(-size), 0);
    return {start + rounded_product(A(number), size), size / A(max_of(count, 1)), A(0.5), 0, count};
  }

  const A *rois_, *offset_;
  A scale_, offset_gain_;
  int sampling_ratio_;
  bool aligned_, is_level_;
};

// The geometry of roi_align and deform_roi_pool.
template <typename A, bool Averages>
struct UprightBoxes : Boxes<A> {
  using Boxes<A>::Boxes;
  using Bin = std::conditional_t<Averages, UprightBin<A>, MaxSampleBin<A>>;
  static constexpr bool kHasOffsets = Averages;

  // The values that are the same for all bins of a box.
  struct BoxGeometry {
    int box, image;
    bool usable;
    A top, left, height, width, y_gain, x_gain;

    CVOPS_INLINE Point<A> to_map_point(A y, A x) const { return {y, x}; }
  };

  CVOPS_INLINE BoxGeometry geometry(int box) const {
    const A* roi = this->rois_ + int64_t(box) * 5;
    const int image = this->image_of(roi[0]);
    const A left = this->to_map(roi[1]), top = this->to_map(roi[2]);
    const A right = this->to_map(roi[3]), bottom = this->to_map(roi[4]);
    const bool usable = this->has_pixels(image) && this->usable(left, top, right, bottom);
    const A height = this->with_min_size(bottom - top), width = this->with_min_size(right - left);
    const A gain = this->offset_gain_;
    return {box, image, usable, top, left, height, width, gain * height, gain * width};
  }

  CVOPS_INLINE SampleGrid<A> grid(const BoxGeometry& geometry, int row, int column) const {
    const Shape& shape = this->shape;
    Samples<A> y = this->bin_samples(geometry.top, geometry.height, shape.rows, row);
    Samples<A> x = this->bin_samples(geometry.left, geometry.width, shape.columns, column);
    if (kHasOffsets && this->offset_) {
      const A* offset =
          this->offset_ + (int64_t(geometry.box) * 2 * shape.rows + row) * shape.columns;
      x.origin += rounded_product(geometry.x_gain, offset[column]);
      y.origin += rounded_product(geometry.y_gain, offset[shape.bins_per_box() + column]);
    }
    return {y, x};
  }

  CVOPS_INLINE Bin bin(int box, int row, int column) const {
    const BoxGeometry box_geometry = geometry(box);
    if (!box_geometry.usable) return {box_geometry.image};
    const SampleGrid<A> samples = grid(box_geometry, row, column);
    const Axis<A> y(samples.y, this->shape.height, 1), x(samples.x, this->shape.width, 1);
    if constexpr (Averages) {
      return {box_geometry.image, y, x, samples.sample_weight(), box_geometry.y_gain,
              box_geometry.x_gain};
    } else {
      return {box_geometry.image, y, x, samples.y.count(), samples.x.count()};
    }
  }
};

// The cosine and sine of a box's angle. They are computed in float64 and then rounded, because the
// last bit of float32's sine differs between math libraries.
template <typename A>
struct Rotation {
  A cos, sin;
  CVOPS_INLINE explicit Rotation(double angle) : cos(std::cos(angle)), sin(std::sin(angle)) {}
};

// The geometry of roi_align_rotated.
template <typename A>
struct RotatedBoxes : Boxes<A> {
  explicit RotatedBoxes(const Problem& problem)
      : Boxes<A>(problem),
        rotations_(static_cast<const Rotation<A>*>(problem.rotations)),
        direction_(problem.settings.clockwise ? -1 : 1) {}
  using Bin = RotatedBin<A>;

  struct BoxGeometry : Pose<A> {
    int image;
    bool usable;
    A height, width;
  };

  CVOPS_INLINE BoxGeometry geometry(int box) const {
    const A* roi = this->rois_ + int64_t(box) * 6;
    const int image = this->image_of(roi[0]);
    const A x = this->to_map(roi[1]), y = this->to_map(roi[2]);
    const A width = roi[3] * this->scale_, height = roi[4] * this->scale_;
    const bool usable = this->has_pixels(image) && this->usable(x, y, width, height) &&
                        std::fabs(roi[5]) < INFINITY;
    const Pose<A> pose{y, x, rotations_[box].cos, direction_ * rotations_[box].sin};
    return {pose, image, usable, this->with_min_size(height), this->with_min_size(width)};
  }

  CVOPS_INLINE SampleGrid<A> grid(const BoxGeometry& geometry, int row, int column) const {
    return {this->bin_samples(-geometry.height / 2, geometry.height, this->shape.rows, row),
            this->bin_samples(-geometry.width / 2, geometry.width, this->shape.columns, column)};
  }

  CVOPS_INLINE Bin bin(int box, int row, int column) const {
    const Shape& shape = this->shape;
    const BoxGeometry box_geometry = geometry(box);
    if (!box_geometry.usable) return {box_geometry.image};
    const SampleGrid<A> samples = grid(box_geometry, row, column);
    const A scale = samples.sample_weight();
    return {box_geometry.image, shape.height, shape.width, samples.y,
            samples.x,          box_geometry, scale};
  }

 private:
  const Rotation<A>* rotations_;
  A direction_;
};

// The geometry of roi_pool and roi_pool_rounded.
template <typename A>
struct PixelBoxes : Boxes<A> {
  explicit PixelBoxes(const Problem& problem)
      : Boxes<A>(problem), rounded_(problem.settings.rounded) {}
  using Bin = MaxPixelBin<A>;

  CVOPS_INLINE Bin bin(int box, int row, int column) const {
    const Shape& shape = this->shape;
    const A* roi = this->rois_ + int64_t(box) * 5;
    const int image = this->image_of(roi[0]);
    const Side y = side(roi[2], roi[4]), x = side(roi[1], roi[3]);
    if (image < 0 || !this->usable(x.start, y.start, x.end, y.end) || x.end <= x.start ||
        y.end <= y.start) {
      return {image};
    }
    const A height = (y.end - y.start) / A(shape.rows);
    const A width = (x.end - x.start) / A(shape.columns);
    return {image,
            shape.width,
            {max_of(edge(y.start, row, height, 1), 0),
             min_of(edge(y.start, row + 1, height, -1), shape.height),
             max_of(edge(x.start, column, width, 1), 0),
             min_of(edge(x.start, column + 1, width, -1), shape.width)}};
  }

 private:
  struct Side {
    A start, end;
  };

  CVOPS_INLINE Side side(A first, A last) const {
    if (!rounded_) return {this->to_map(first), this->to_map(last + 1)};
    const A start = std::round(this->to_map(first)), end = std::round(this->to_map(last));
    return {start, (end < start && end > -INFINITY ? start : end) + 1};
  }

  // Returns a bin's edge, rounded down if `sign` is 1 and up if it is -1. A rounded box's start is
  // an integer, and is added afterwards so that it causes no rounding error.
  CVOPS_INLINE int edge(A start, int number, A size, int sign) const {
    const A inside = (rounded_ ? 0 : start) + rounded_product(A(number), size);
    return sign * floor_to_int(sign * inside) + (rounded_ ? static_cast<int>(start) : 0);
  }

  bool rounded_;
};

// The geometry of deform_psroi_pool. A bin reads the plane of the region that it lies in, is moved
// by the offset of the part that it lies in, and averages only its samples on the map.
template <typename A>
struct PositionSensitiveBoxes : Boxes<A> {
  explicit PositionSensitiveBoxes(const Problem& problem)
      : Boxes<A>(problem),
        groups_(std::lround(std::sqrt(problem.settings.regions))),
        parts_(problem.offset.sizes[2]) {}
  using Bin = UprightBin<A>;
  static constexpr bool kHasOffsets = true;

  CVOPS_INLINE Bin bin(int box, int row, int column) const {
    const Shape& shape = this->shape;
    const int side = shape.rows;
    const A* roi = this->rois_ + int64_t(box / shape.classes) * 5;
    const int image = this->image_of(roi[0]);
    if (image < 0) return {image};
    const int region = row * groups_ / side * groups_ + column * groups_ / side;
    const int plane = (image * shape.classes + box % shape.classes) * shape.regions + region;
    const A left = this->to_map(std::round(roi[1])), top = this->to_map(std::round(roi[2]));
    const A right = this->to_map(std::round(roi[3]) + 1);
    const A bottom = this->to_map(std::round(roi[4]) + 1);
    if (!this->usable(left, top, right, bottom)) return {plane};
    const A height = max_of(bottom - top, A(0.1)), width = max_of(right - left, A(0.1));
    Samples<A> y = this->bin_samples(top, height, side, row),
               x = this->bin_samples(left, width, side, column);
    y.phase = x.phase = 0;
    const A y_gain = this->offset_gain_ * height, x_gain = this->offset_gain_ * width;
    if (this->offset_) {
      const int part = row * parts_ / side * parts_ + column * parts_ / side;
      const A* offset = this->offset_ + int64_t(box) * 2 * parts_ * parts_;
      x.origin += rounded_product(x_gain, offset[part]);
      y.origin += rounded_product(y_gain, offset[parts_ * parts_ + part]);
    }
    const Axis<A> rows(y, shape.height, 0.5), columns(x, shape.width, 0.5);
    return {plane, rows, columns, 1 / A(max_of(rows.count() * columns.count(), 1)), y_gain, x_gain};
  }

 private:
  int groups_, parts_;
};

// The geometry of ps_roi_align and ps_roi_pool. Every bin is a region of its own, so it reads a
// plane that no other bin of its box reads.
template <typename A>
struct RegionPerBinBoxes : Boxes<A> {
  explicit RegionPerBinBoxes(const Problem& problem)
      : Boxes<A>(problem),
        interpolates_(problem.settings.kind == Kind::ps_align),
        skipped_(problem.settings.kind == Kind::ps_pool_skip_last) {}
  using Bin = UprightBin<A>;

  CVOPS_INLINE Bin bin(int box, int row, int column) const {
    const Shape& shape = this->shape;
    const A* roi = this->rois_ + int64_t(box) * 5;
    const int image = this->image_of(roi[0]);
    if (image < 0) return {image};
    const int plane = image * shape.regions + row * shape.columns + column;
    const A left = corner(roi[1]), top = corner(roi[2]);
    const A right = corner(roi[3]), bottom = corner(roi[4]);
    if (!this->usable(left, top, right, bottom)) return {plane};
    const Side y = side(top, bottom, shape.rows, row, shape.height);
    const Side x = side(left, right, shape.columns, column, shape.width);
    return {plane, Axis<A>(y.samples, y.end_pixel, 1), Axis<A>(x.samples, x.end_pixel, 1),
            SampleGrid<A>{y.samples, x.samples}.sample_weight()};
  }

 private:
  // A bin's samples along y or x, which read only the pixels before end_pixel.
  struct Side {
    Samples<A> samples;
    int end_pixel;
  };

  CVOPS_INLINE A corner(A coordinate) const {
    return interpolates_ ? this->to_map(coordinate) : std::round(this->to_map(coordinate));
  }

  // ps_roi_pool averages whole pixels, which is the same as putting one sample on each. Its axis
  // ends where the bin does. Otherwise the last sample would read the next pixel with a weight of
  // zero, and a NaN there would reach the result.
  CVOPS_INLINE Side side(A start, A end, int bins, int number, int pixels) const {
    const A extent = this->with_min_size(end - start);
    if (interpolates_) return {this->bin_samples(start, extent, bins, number), pixels};
    const A size = extent / A(bins);
    const auto on_map = [&](int from_start) {
      return max_of(min_of(static_cast<int>(start) + from_start, pixels - skipped_), 0);
    };
    const int first = on_map(floor_to_int(rounded_product(A(number), size)));
    const int after = on_map(-floor_to_int(-rounded_product(A(number + 1), size)));
    return {{A(first), 1, 0, 0, after - first}, after};
  }

  bool interpolates_;
  // How many of the map's last rows and columns are left out: 0 or 1.
  int skipped_;
};

// Calls body(boxes) with the geometry class of the problem's op.
template <typename A, typename Body>
void with_boxes(const Problem& problem, const Body& body) {
  switch (problem.settings.kind) {
    case Kind::avg:
      return body(UprightBoxes<A, true>(problem));
    case Kind::max:
      return body(UprightBoxes<A, false>(problem));
    case Kind::rotated:
      return body(RotatedBoxes<A>(problem));
    case Kind::pool:
      return body(PixelBoxes<A>(problem));
    case Kind::position_sensitive:
      return body(PositionSensitiveBoxes<A>(problem));
    case Kind::ps_align:
    case Kind::ps_pool:
    case Kind::ps_pool_skip_last:
      return body(RegionPerBinBoxes<A>(problem));
  }
}

}  // namespace cvops::roi
