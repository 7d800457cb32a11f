// Deformable attention's points, binned by cell. A bin holds the place of its first record.
#pragma once

#include "cuda/attention.cuh"

namespace cvops::cuda {

// Bins are numbered by image, head, level and pixel. A point goes to its cell's top left pixel, or
// to the nearest one if that is off the map. Each level has one bin more, which marks its end.
struct Binning : Problem {
  using Problem::Problem;
  int bins_a_head = pixels + levels, point_count = batch * queries * heads * points_per_query;
  Divisor by_points_per_query{points_per_query}, by_heads{heads}, by_queries{queries},
      by_all_heads{batch * heads};
};

}  // namespace cvops::cuda
