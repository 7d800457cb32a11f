// tin_shift on CUDA: a copy of each segment, in the widest words that the alignment allows.

#include "common/rearrange/tin_shift.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128, kWordsPerThread = 4;

// Each warp copies up to 128 words of one segment. The work is divided by warp, not by block, so
// that small segments do not leave whole warps idle.
template <typename Word>
__global__ __launch_bounds__(kThreads) void copy_segments(const shifting::Segments segments,
                                                          int64_t warps_per_segment,
                                                          const Word* __restrict__ input,
                                                          Word* __restrict__ output) {
  const int64_t warp = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize,
                segment = warp / warps_per_segment;
  if (segment >= segments.count) return;
  const int64_t size = segments.bytes / sizeof(Word), source = segments.source_of(segment);
  const int64_t first =
      (warp - segment * warps_per_segment) * kWarpSize * kWordsPerThread + threadIdx.x % kWarpSize;
  Word words[kWordsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (source >= 0 && first + i * kWarpSize < size)
      words[i] = __ldcs(input + source * size + first + i * kWarpSize);
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (first + i * kWarpSize < size)
      __stcs(output + segment * size + first + i * kWarpSize, words[i]);
  }
}

// `input` and `output` are (clips, frames, channels, H * W), and `shift` is (clips, groups). All
// are contiguous. `direction` is 1 for the forward pass and -1 for the backward pass.
CVOPS_KERNEL(tin_shift, const Context& context, Arg<kFloat, 4> input, Arg<kIndex, 2> shift,
             Arg<kSame, 4> output, int64_t direction) {
  const shifting::Segments segments(input, shift, direction);
  const auto copy_as = [&](auto word) {
    using Word = decltype(word);
    const int64_t warps_per_segment =
        ceil_div<int64_t>(segments.bytes / sizeof(Word), kWarpSize * kWordsPerThread);
    const Grid grid{ceil_div(segments.count * warps_per_segment, kThreads / kWarpSize), kThreads};
    launch(context, copy_segments<Word>, grid, segments, warps_per_segment,
           input.data<const Word>(), output.data<Word>());
  };
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(input.address) | segments.bytes;
  if (alignment % 16 == 0) return copy_as(uint4{});
  if (alignment % 8 == 0) return copy_as(uint2{});
  if (alignment % 4 == 0) return copy_as(unsigned{});
  copy_as(uint16_t{});
}

}  // namespace
}  // namespace cvops::cuda
