#include "common/polygons/point_sets.h"
#include "common/polygons/rotated_iou.h"
