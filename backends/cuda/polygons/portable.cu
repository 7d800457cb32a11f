#include "cuda/core/portable.cuh"
#include "cuda/polygons/float32.cuh"

// These headers hold portable kernels, which need the names that the headers above define.
#include "common/polygons/point_sets.h"
#include "common/polygons/rotated_iou.h"
