// Compiles for the CPU the RoI kernels that are written once for both backends.
#include "cpu/roi/precise_bins.h"

// These depend on the header above, so they must be included after it.
#include "common/roi/border.h"
#include "common/roi/feature_taps.h"
#include "common/roi/levels.h"
#include "common/roi/precise.h"
