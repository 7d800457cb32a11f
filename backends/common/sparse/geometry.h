// The geometry of a sparse convolution: which output site each kernel offset (tap) maps an input
// site to. A site is an occupied cell of the grid. README.md gives an overview.
#pragma once

#include "common/core/indices.h"
#include "common/core/kernel.h"

namespace cvops::sparse {

// The two special entries of a rulebook. kNoPair means that the tap has no input. kBadSite marks a
// row whose site is out of range, and makes its result NaN.
constexpr int kNoPair = -1, kBadSite = -2;

// Every grid is treated as 4-D. One with fewer axes gets leading axes of size 1.
constexpr int kAxes = 4;

struct Axis {
  int size = 1, out_size = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;

  // Returns the output coordinate that input coordinate `x` feeds through `tap`, or -1 if that is
  // outside the output or falls between strides.
  CVOPS_INLINE int64_t output_coordinate(int x, int tap, bool is_transposed) const {
    const int64_t shift = int64_t(tap) * dilation - padding;
    int64_t y = is_transposed ? int64_t(x) * stride + shift : x - shift;
    if (y < 0) return -1;
    if (!is_transposed && stride > 1) {
      const unsigned quotient = stride == 2 ? unsigned(y) / 2 : unsigned(y) / stride;
      if (quotient * stride != y) return -1;
      y = quotient;
    }
    return y < out_size ? y : -1;
  }
};

struct Site {
  int batch_index, coords[kAxes];  // The batch index is -1 if any index is out of range.
};

// The grid that the input's sites lie in.
CVOPS_OPTIONS(GridOptions, {
  int64_t batch;
  IntList<1, kAxes> shape;
});

CVOPS_OPTIONS(KernelOptions, {
  IntList<1, kAxes> out_shape, kernel, stride, padding, dilation;
  bool transposed;
});

// The input's sites, as `indices` (rows, columns) with the batch index in column 0, and the layer's
// window along each axis.
struct Geometry {
  Indices indices;
  int64_t rows;
  int columns, batch_size, taps = 1;
  bool is_transposed = false;
  Axis axes[kAxes];

  // This form has no kernel, so `for_each_pair` must not be used.
  Geometry(const Tensor& sites, const GridOptions& grid)
      : indices(sites), rows(sites.sizes[0]), columns(sites.sizes[1]), batch_size(grid.batch) {
    for (int i = 0; i < columns - 1; ++i) axes[kAxes + 1 - columns + i].size = grid.shape[i];
  }

  Geometry(const Tensor& sites, const GridOptions& grid, const KernelOptions& options)
      : Geometry(sites, grid) {
    is_transposed = options.transposed;
    for (int i = 0; i < columns - 1; ++i) {
      Axis& axis = axes[kAxes + 1 - columns + i];
      axis.out_size = options.out_shape[i], axis.kernel = options.kernel[i];
      axis.stride = options.stride[i], axis.padding = options.padding[i];
      axis.dilation = options.dilation[i];
      taps *= axis.kernel;
    }
  }

  CVOPS_INLINE Site site(int64_t row) const {
    const int64_t batch_index = indices[row * columns];
    bool is_valid = uint64_t(batch_index) < uint64_t(batch_size);
    Site site;
    for (int i = 0; i < kAxes; ++i) {
      const int column = i + columns - kAxes;
      const int64_t x = column > 0 ? indices[row * columns + column] : 0;
      is_valid &= uint64_t(x) < uint64_t(axes[i].size), site.coords[i] = x;
    }
    site.batch_index = is_valid ? batch_index : -1;
    return site;
  }

  // Returns the key of the nearest site in range, or -1 if the batch is empty.
  CVOPS_INLINE int64_t nearest_key(int64_t row) const {
    const auto clamped = [](int64_t x, int size) { return x >= size ? size - 1 : x < 0 ? 0 : x; };
    Site site{batch_size ? int(clamped(indices[row * columns], batch_size)) : -1};
    for (int i = kAxes + 1 - columns; i < kAxes; ++i)
      site.coords[i] = clamped(indices[row * columns + i + columns - kAxes], axes[i].size);
    return key_of(site);
  }

  // Returns the site's key, which is its row-major index in the dense grid, or -1 for a bad site.
  CVOPS_INLINE int64_t key_of(const Site& site) const {
    int64_t key = site.batch_index;
    for (int i = 0; i < kAxes && site.batch_index >= 0; ++i)
      key = key * axes[i].size + site.coords[i];
    return key;
  }

  // Calls body(tap, key of the output site) for each tap that lands in the output grid. The
  // template recursion makes one nested loop for each axis.
  template <int I = 0, typename Body>
  CVOPS_INLINE void for_each_pair(const Site& site, const Body& body, int tap = 0,
                                  int64_t key = 0) const {
    if constexpr (I == kAxes) {
      body(tap, key);
    } else {
      if (I == 0 && (key = site.batch_index) < 0) return;
      CVOPS_NO_UNROLL for (int a = 0; a < axes[I].kernel; ++a) {
        const int64_t y = axes[I].output_coordinate(site.coords[I], a, is_transposed);
        if (y >= 0)
          for_each_pair<I + 1>(site, body, tap * axes[I].kernel + a, key * axes[I].out_size + y);
      }
    }
  }
};

}  // namespace cvops::sparse
