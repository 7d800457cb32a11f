// The grid of a voxelization. Its sizes and limits are rounded to the points' working type, A.
#pragma once

#include <cmath>

#include "common/core/kernel.h"

namespace cvops {

CVOPS_OPTIONS(VoxelGridOptions, {
  FloatList<3> size;
  FloatList<6> range;
});

template <typename A>
struct VoxelGrid {
  A size[3], low[3], cells[3];  // along x, y and z

  explicit VoxelGrid(const VoxelGridOptions& options) {
    for (int axis = 0; axis < 3; ++axis) {
      const A side = options.size[axis], start = options.range[axis];
      size[axis] = side, low[axis] = start;
      cells[axis] = std::round((A(options.range[axis + 3]) - start) / side);
    }
  }

  // Returns the cell of a coordinate along one axis, or -1 if it is outside. This must be a true
  // division, because multiplying by the reciprocal would move points that lie on a cell's face.
  CVOPS_INLINE int cell(A value, int axis) const {
    const A position = (value - low[axis]) / size[axis];
    return ((position >= 0) & (position < cells[axis])) ? position : A(-1);
  }
};

}  // namespace cvops
