#include "common/convolution/masked.h"
