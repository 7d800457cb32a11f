#include "common/sparse/pooling.h"
#include "common/sparse/tables.h"
