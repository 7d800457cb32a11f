// The sums of windows.h as products of banded matrices. A warp has a patch of its own pixels, and
// goes through the other map's pixels within reach in chunks. The band between a patch and a chunk
// is laid out as a dense tile in shared memory.
#pragma once

#include "common/filters/windows.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::windows {

constexpr int kRows = 4;  // of a patch, and of a chunk
constexpr int kPatchColumns = 8, kChunkColumns = 16, kWarps = 4;

// Pixels that are a dilation apart meet only each other, so each such lattice is a map of its own.
struct Axis {
  int phase, step, scale, radius, coarse;  // the last counts the lattice's pixels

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
  int packs;  // in a pixel's row of channels
  int64_t warps_per_group;
  bool patch_is_fine;

  // So many warps share a patch.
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

// A warp's.
struct Patch {
  const Problem& p;
  int64_t group;
  unsigned warp_index, along_x, along_y;  // of the warp, its patch and its row of patches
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

  // The other map's rows or columns that so many of the patch's reach, on the map or not.
  __device__ Range window_range(int first, int count) const {
    if (p.patch_is_fine)
      return {coarse(first) - p.radius, coarse(first + count - 1) + p.radius + 1};
    return {(first - p.radius) * p.scale, (first + count + p.radius) * p.scale};
  }
  __device__ Range clipped_window_range(int first, int count, const Axis& axis) const {
    const Range span = window_range(first, count);
    return {max(span.first, 0), min(span.end, axis.count(!p.patch_is_fine))};
  }

  // 16 bytes of a pixel's channels, or zeros. `rows` is at the group's.
  __device__ __forceinline__ uint4 pack(const uint4* rows, int row, int column, bool is_fine,
                                        int index, bool is_wanted = true) const {
    const uint4* source = rows + uint64_t(pixel(row, column, is_fine)) * unsigned(p.packs) + index;
    return Pack<float, 4>::load_if(is_wanted & has(row, column, is_fine) & (index < p.packs),
                                   reinterpret_cast<const float*>(source))
        .word;
  }
};

// The taps that join a lane's fine pixel to a box of coarse pixels. All of a row's lanes take the
// same column q of the window at once, and so reach the weights in whole sectors.
struct TapRange {
  Range window_columns;                      // over the whole warp
  int shift;                                 // from q to the box's column
  int columns;                               // of the box
  unsigned rows;                             // a bit for each of the box's that is in reach
  int64_t first, column_stride, row_stride;  // among the weights

  // The warp's fine pixels lie in `among`.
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

// As (pixel of the patch, pixel of the chunk). The pitch spreads a quad's reads over the banks.
template <typename T>
struct alignas(kMaxLoadBytes) BandTile {
  static constexpr int kPitch = kRows * kChunkColumns + 8;
  T values[kWarpSize][kPitch];
};

}  // namespace cvops::cuda::windows
