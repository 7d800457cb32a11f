#include "cpu/core/portable.h"

// These kernels are written once for both backends, on what the header above supplies.
#include "common/sparse/dense.h"
#include "common/sparse/pooling.h"
#include "common/sparse/rulebook.h"
