#include "common/roi/border.h"
#include "common/roi/feature_taps.h"
#include "common/roi/levels.h"
#include "common/roi/precise.h"
