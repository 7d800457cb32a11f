// The offsets that delimit the clouds of a ragged batch.
#pragma once

#include <algorithm>
#include <vector>

#include "common/core/indices.h"

namespace cvops::cpu {

// Copies `offsets` (B + 1), after checking that they rise from 0 to `rows`.
inline std::vector<int64_t> read_offsets(const Tensor& offsets, int64_t rows) {
  std::vector<int64_t> values(offsets.sizes[0]);
  for (size_t i = 0; i < values.size(); ++i) values[i] = Indices(offsets)[i];
  if (values.empty() || values[0] != 0 || values.back() != rows ||
      !std::is_sorted(values.begin(), values.end()))
    reject("offsets must rise from 0 to the number of rows");
  return values;
}

}  // namespace cvops::cpu
