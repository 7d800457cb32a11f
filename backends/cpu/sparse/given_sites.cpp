#include "cpu/core/portable.h"

// These kernels are written once for both backends, on what the header above supplies.
#include "common/sparse/between.h"
#include "common/sparse/unbounded.h"
