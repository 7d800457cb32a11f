// Kernels with grid-wide barriers.
#pragma once

#include <cooperative_groups.h>

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

// A barrier for a one-dimensional cooperative grid. A lone block is launched in the ordinary way,
// which no GPU refuses, and so it cannot use the barrier of cooperative groups.
__device__ __forceinline__ void grid_sync() {
  gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
}

// Launches a cooperative kernel that is right with any number of blocks, as one with grid-stride
// loops is. It gets `grid.blocks` of them, or fewer if the GPU cannot run so many at once.
template <typename... Parameters, typename... Values>
void launch_cooperative(const Context& context, void (*kernel)(Parameters...), Grid grid,
                        Values... values) {
  grid.is_cooperative = true;
  while (!try_launch(context, kernel, grid, values...)) grid.blocks /= 2;
}

}  // namespace cvops::cuda
