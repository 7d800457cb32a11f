// The geometry for computing the passes of common/filters/windows.h as banded matrix products.
//
// A patch is 4 x 8 pixels of one map, one pixel per lane. The pixels of the other map that its
// windows cover are visited in chunks of 4 x 16. The weights that link a patch to a chunk form a
// banded 32 x 64 matrix, which is stored in shared memory as a dense tile with zeros outside the
// band.
#pragma once

#include "common/filters/windows.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::windows {

constexpr int kRows = 4;  // the height of both a patch and a chunk
constexpr int kPatchColumns = 8, kChunkColumns = 16, kWarps = 4;

// One axis of a sub-lattice. With dilation, a window links only pixels that are a multiple of the
// dilation apart. So the pixels phase, phase + step, ... are treated as an undilated map of their
// own.
struct Axis {
  int phase, step, scale, radius, coarse;  // `coarse` is the lattice's length in coarse pixels

  __device__ Axis(int phase, int step, int side, const Windows& w)
      : phase(phase),
        step(step),
        scale(w.scale),
        radius(w.radius),
        coarse(step == 1 ? side : ceil_div(side - phase, step)) {}

  __device__ int count(bool is_fine) const { return is_fine ? coarse * scale : coarse; }
  __device__ bool has(int i, bool is_fine) const { return unsigned(i) < count(is_fine); }
  __device__ unsigned pixel(unsigned i) const { return i * step + phase; }
};

struct Range {
  int first, end;
};

struct Problem : Windows {
  FastDivisor by_scale, by_parts, by_x_phases, by_across, by_y_phases;
  int packs;  // 16-byte packs in one pixel's channels
  int64_t warps_per_group;
  bool patch_is_fine;

  // `parts` is the number of warps that share a patch.
  Problem(const Windows& w, bool patch_is_fine, int packs, int parts)
      : Windows(w), by_scale(w.scale), by_parts(parts), packs(packs), patch_is_fine(patch_is_fine) {
    const int times = patch_is_fine ? scale : 1, x_phases = std::min(dx, width),
              y_phases = std::min(dy, height);
    const int across = ceil_div(ceil_div(width, dx) * times, kPatchColumns);
    const int down = ceil_div(ceil_div(height, dy) * times, kRows);
    by_x_phases = FastDivisor(x_phases), by_across = FastDivisor(across),
    by_y_phases = FastDivisor(y_phases);
    warps_per_group = int64_t(parts) * x_phases * across * y_phases * down;
    if (warps_per_group > INT_MAX || groups > INT_MAX) fail("the input needs more than 2^31 warps");
  }

  Grid grid(int warps) const {
    return {ceil_div(warps_per_group, warps), warps * kWarpSize, 0, int(groups)};
  }
  __device__ int64_t area(bool is_fine) const {
    return is_fine ? height * width * scale * scale : height * width;
  }
};

// The patch that this warp works on. `part` says which of the patch's warps it is.
struct Patch {
  const Problem& p;
  int64_t group;
  unsigned warp_index, along_x, along_y;  // indices of the warp, its patch and its row of patches
  int part, top, left;
  Axis y, x;

  __device__ explicit Patch(const Problem& p)
      : p(p),
        group(slice_of_block()),
        warp_index(blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize),
        along_x(warp_index / p.by_parts),
        along_y(along_x / p.by_x_phases / p.by_across),
        part(warp_index % p.by_parts),
        top(along_y / p.by_y_phases * kRows),
        left(along_x / p.by_x_phases % p.by_across * kPatchColumns),
        y(along_y % p.by_y_phases, p.dy, p.height, p),
        x(along_x % p.by_x_phases, p.dx, p.width, p) {}

  __device__ bool exists() const {
    return group < p.groups && warp_index < p.warps_per_group && has(top, left, p.patch_is_fine);
  }
  __device__ bool has(int row, int column, bool is_fine) const {
    return y.has(row, is_fine) & x.has(column, is_fine);
  }
  __device__ unsigned pixel(int row, int column, bool is_fine) const {
    return y.pixel(row) * (is_fine ? p.width * p.scale : p.width) + x.pixel(column);
  }
  __device__ int coarse(unsigned fine) const { return fine / p.by_scale; }

  // Returns the rows (or columns) of the other map that are linked to `count` rows (or columns) of
  // the patch, starting at `first`. The range may extend outside the map.
  __device__ Range window_range(int first, int count) const {
    if (p.patch_is_fine)
      return {coarse(first) - p.radius, coarse(first + count - 1) + p.radius + 1};
    return {(first - p.radius) * p.scale, (first + count + p.radius) * p.scale};
  }
  __device__ Range clipped_window_range(int first, int count, const Axis& axis) const {
    const Range span = window_range(first, count);
    return {max(span.first, 0), min(span.end, axis.count(!p.patch_is_fine))};
  }

  // Loads 16 bytes of a pixel's channels, or zeros if they do not exist. `rows` points at the
  // group's channels-last data.
  __device__ __forceinline__ uint4 pack(const uint4* rows, int row, int column, bool is_fine,
                                        int index, bool is_wanted = true) const {
    const uint4* source = rows + uint64_t(pixel(row, column, is_fine)) * unsigned(p.packs) + index;
    return Pack<float, 4>::load_if(is_wanted & has(row, column, is_fine) & (index < p.packs),
                                   reinterpret_cast<const float*>(source))
        .word;
  }
};

// The taps that link a lane's fine pixel to a box of coarse pixels. All the lanes of a row take the
// same window column q at the same time, so their accesses to the weights coalesce.
struct TapRange {
  Range window_columns;  // the values of q that any lane of the warp needs
  int shift;             // q + shift is the column in the box
  int columns;           // the width of the box
  unsigned rows;         // a bit for each row of the box that is inside the window
  int64_t first, column_stride, row_stride;  // the offset and the strides within the weights

  // The fine pixels of the whole warp lie in `fine_columns`.
  __device__ __forceinline__ TapRange(const Patch& patch, int row, int column, Range fine_columns,
                                      int box_top, Range box) {
    const Problem& p = patch.p;
    window_columns = {max(box.first - patch.coarse(fine_columns.end - 1) + p.radius, 0),
                      min(box.end - patch.coarse(fine_columns.first) + p.radius, p.size)};
    shift = patch.coarse(column) - p.radius - box.first, columns = box.end - box.first;
    const int tap_row = box_top - patch.coarse(row) + p.radius;
    rows = 0;
    for (int i = 0; i < kRows; ++i)
      rows |= (patch.has(row, column, true) & (unsigned(tap_row + i) < p.size)) << i;
    column_stride = p.area(true), row_stride = p.size * column_stride;
    first = (patch.group * p.size + tap_row) * row_stride + patch.pixel(row, column, true);
  }

  __device__ __forceinline__ unsigned rows_at(int q) const {
    return (q < window_columns.end) & (unsigned(q + shift) < columns) ? rows : 0;
  }
  __device__ __forceinline__ int64_t index(int row, int q) const {
    return first + q * column_stride + row * row_stride;
  }
};

// The banded matrix, indexed by [pixel of the patch][pixel of the chunk]. The padding spreads the
// reads of an mma fragment over the banks.
template <typename T>
struct alignas(kMaxLoadBytes) BandTile {
  static constexpr int kPitch = kRows * kChunkColumns + 8;
  T values[kWarpSize][kPitch];
};

}  // namespace cvops::cuda::windows
