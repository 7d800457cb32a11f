#include "cpu/core/portable.h"

// These headers hold portable kernels, which need the names that the header above defines.
#include "common/polygons/point_sets.h"
#include "common/polygons/rotated_iou.h"
