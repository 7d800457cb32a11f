// Compiles for CUDA the RoI kernels that are written once for both backends.
#include "cuda/roi/precise_bins.cuh"

// These depend on the header above, so they must be included after it.
#include "common/roi/border.h"
#include "common/roi/feature_taps.h"
#include "common/roi/levels.h"
#include "common/roi/precise.h"
