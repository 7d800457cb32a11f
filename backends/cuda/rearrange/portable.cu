#include "common/rearrange/orientations.h"
