#include "common/rearrange/tin_shift.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128, kWordsAThread = 4;

// A warp copies one piece of a block, so that small blocks do not leave whole warps idle.
template <typename Word>
__global__ __launch_bounds__(kThreads) void copy_pieces(const shifting::Blocks blocks,
                                                        int64_t pieces,
                                                        const Word* __restrict__ input,
                                                        Word* __restrict__ output) {
  const int64_t warp = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize,
                block = warp / pieces;
  if (block >= blocks.count) return;
  const int64_t size = blocks.bytes / sizeof(Word), source = blocks.source_of(block);
  const int64_t first =
      (warp - block * pieces) * kWarpSize * kWordsAThread + threadIdx.x % kWarpSize;
  Word words[kWordsAThread] = {};
#pragma unroll
  for (int i = 0; i < kWordsAThread; ++i) {
    if (source >= 0 && first + i * kWarpSize < size)
      words[i] = __ldcs(input + source * size + first + i * kWarpSize);
  }
#pragma unroll
  for (int i = 0; i < kWordsAThread; ++i) {
    if (first + i * kWarpSize < size)
      __stcs(output + block * size + first + i * kWarpSize, words[i]);
  }
}

CVOPS_KERNEL(tin_shift, const Context& context, Arg<kFloat, 4> input, Arg<kIndex, 2> shift,
             Arg<kSame, 4> output, int64_t direction) {
  const shifting::Blocks blocks(input, shift, direction);
  const auto copy_as = [&](auto word) {
    using Word = decltype(word);
    const int64_t pieces =
        ceil_div<int64_t>(blocks.bytes / sizeof(Word), kWarpSize * kWordsAThread);
    const Grid grid{ceil_div(blocks.count * pieces, kThreads / kWarpSize), kThreads};
    launch(context, copy_pieces<Word>, grid, blocks, pieces, input.data<const Word>(),
           output.data<Word>());
  };
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(input.address) | blocks.bytes;
  if (alignment % 16 == 0) return copy_as(uint4{});
  if (alignment % 8 == 0) return copy_as(uint2{});
  if (alignment % 4 == 0) return copy_as(unsigned{});
  copy_as(uint16_t{});
}

}  // namespace
}  // namespace cvops::cuda
