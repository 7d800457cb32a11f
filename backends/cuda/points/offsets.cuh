// Turns the offsets of a ragged batch into ends that kernels can trust.
#pragma once

#include <utility>

#include "common/core/indices.h"
#include "cuda/points/clouds.cuh"

namespace cvops::cuda {

// A warp takes one tensor of offsets. Nothing has checked them, so it drops the first, which should
// be 0, and writes the running maximum of the rest. Clouds::range limits them to the rows.
static __global__ __launch_bounds__(2 * kWarpSize) void rising_ends(Indices offsets,
                                                                    Indices other_offsets,
                                                                    int64_t count, int64_t* ends) {
  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  if (warp) offsets = other_offsets;
  int64_t before = 0;
  for (int64_t i = lane; i - lane < count; i += kWarpSize) {
    int64_t end = max(offsets[min(i + 1, count)], before);
    for (int step = 1; step < kWarpSize; step *= 2)
      end = max(end, shuffle(end, max(lane - step, 0)));
    before = shuffle(end, kWarpSize - 1);
    if (i < count) ends[warp * count + i] = end;
  }
}

// Returns the ends (B) for two tensors of offsets (B + 1), in scratch memory. A spare entry is
// allocated so that the pointers are not null even with no clouds.
static std::pair<Tensor, Tensor> ends_of(const Context& context, const Tensor& offsets,
                                         const Tensor& other_offsets) {
  const int64_t count = offsets.sizes[0] - 1;
  if (count < 0 || other_offsets.sizes[0] != count + 1) reject("offsets must have B + 1 entries");
  Tensor ends = Tensor::dense(Dtype::int64, {2 * count + 1});
  context.allocate({&ends});
  launch(context, rising_ends, {1, 2 * kWarpSize}, Indices(offsets), Indices(other_offsets), count,
         ends.data<int64_t>());
  return {ends.narrow(0, 0, count), ends.narrow(0, count, count)};
}

}  // namespace cvops::cuda
