#include "common/sparse/moving.h"
#include "common/sparse/tables.h"
