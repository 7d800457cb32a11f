#include "cpu/roi/precise_bins.h"

// These kernels are written once for both backends, on what the header above supplies.
#include "common/roi/border.h"
#include "common/roi/feature_taps.h"
#include "common/roi/levels.h"
#include "common/roi/precise.h"
