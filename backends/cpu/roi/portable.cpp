#include "common/roi/border.h"
#include "common/roi/precise.h"
