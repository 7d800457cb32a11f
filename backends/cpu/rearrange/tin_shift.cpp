// tin_shift on the CPU: a memcpy or a memset for each segment.

#include "common/rearrange/tin_shift.h"

#include <cstring>

#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

// `input` and `output` are (clips, frames, channels, H * W), and `shift` is (clips, groups). All
// are contiguous. `direction` is 1 for the forward pass and -1 for the backward pass.
CVOPS_KERNEL(tin_shift, const Context& context, Arg<kFloat, 4> input, Arg<kIndex, 2> shift,
             Arg<kSame, 4> output, int64_t direction) {
  const shifting::Segments segments(input, shift, direction);
  const int64_t size = segments.bytes, total = segments.count * size;
  // Each thread writes one contiguous range of bytes, so that it faults in huge pages of its own.
  parallel_region(context, 1, total, total, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      for (int64_t count; first < last; first += count) {
        count = std::min(last - first, size - first % size);
        char* target = output.data<char>() + first;
        if (const int64_t source = segments.source_of(first / size); source >= 0) {
          std::memcpy(target, input.data<char>() + source * size + first % size, count);
        } else {
          std::memset(target, 0, count);
        }
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
