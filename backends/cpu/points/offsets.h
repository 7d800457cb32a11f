// The offsets that delimit the clouds of a ragged batch.
#pragma once

#include <vector>

#include "common/core/indices.h"

namespace cvops::cpu {

// Copies `offsets` (B + 1). The plan has checked that they rise from 0 to the number of rows.
inline std::vector<int64_t> read_offsets(const Tensor& offsets) {
  std::vector<int64_t> values(offsets.sizes[0]);
  for (size_t i = 0; i < values.size(); ++i) values[i] = Indices(offsets)[i];
  return values;
}

}  // namespace cvops::cpu
