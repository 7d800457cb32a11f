// The index arithmetic of tin_shift, which shifts each group of channels along the time axis. A
// segment is one group's channels in one frame. It is contiguous in memory and is copied whole.
// Segments are numbered by (clip, frame, group).
#pragma once

#include "common/core/kernel.h"

namespace cvops::shifting {

struct Segments {
  const void* shifts;
  bool wide_shifts;
  int64_t frames, groups, direction, count, bytes;

  Segments(const Tensor& input, const Tensor& shift, int64_t direction)
      : shifts(shift.address),
        wide_shifts(shift.dtype == Dtype::int64),
        frames(input.sizes[1]),
        groups(shift.sizes[1]),
        direction(direction),
        count(input.sizes[0] * frames * groups),
        bytes(input.sizes[2] / groups * input.sizes[3] * size_of(input.dtype)) {}

  // Returns the input segment that this output segment is a copy of, or -1 if it is zeros.
  CVOPS_INLINE int64_t source_of(int64_t segment) const {
    const int64_t frame = segment / groups % frames,
                  i = segment / groups / frames * groups + segment % groups;
    const int64_t shift = wide_shifts ? static_cast<const int64_t*>(shifts)[i]
                                      : static_cast<const int32_t*>(shifts)[i];
    if (shift <= -frames || shift >= frames) return -1;
    const int64_t source = frame - direction * shift;
    return source < 0 || source >= frames ? -1 : segment + (source - frame) * groups;
  }
};

}  // namespace cvops::shifting
