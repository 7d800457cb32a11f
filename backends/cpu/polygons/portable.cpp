#include "cpu/core/portable.h"

// These kernels are written once for both backends, on what the header above supplies.
#include "common/polygons/point_sets.h"
#include "common/polygons/rotated_iou.h"
