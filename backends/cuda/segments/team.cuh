// Runs all phases of a pass in one cooperative launch. A reduction of 300,000 points keeps a GPU
// busy for about as long as the host takes to launch one kernel, so more launches would dominate.
#pragma once

#include <algorithm>

#include "cuda/core/cooperative.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

// The threads of a cooperative grid. Every thread must call every method.
struct Team {
  // Any GPU's SM can hold this many threads, with the 64 registers that the launch bounds leave.
  static constexpr int kThreads = 512, kBlocksPerSm = 2;

  // Returns the number of blocks for a pass whose widest phase has `tasks` tasks.
  static int blocks_for(const Context& context, int64_t tasks) {
    return std::clamp<int64_t>(ceil_div(tasks, kThreads), 1, kBlocksPerSm * sm_count(context));
  }

  __device__ __forceinline__ static unsigned rank() { return blockIdx.x * kThreads + threadIdx.x; }
  __device__ __forceinline__ static unsigned size() { return gridDim.x * kThreads; }
  __device__ __forceinline__ static void sync() { grid_sync(); }

  template <typename Body>
  __device__ __forceinline__ static void for_each(int64_t count, const Body& body) {
    CVOPS_NO_UNROLL for (int64_t i = rank(); i < count; i += size()) body(i);
  }

  // Calls body(b, item, pack). Adjacent threads take adjacent packs, so their accesses coalesce.
  template <typename Body>
  __device__ __forceinline__ static void for_each(int64_t batch, int items, int64_t packs,
                                                  const Body& body) {
    if (packs == 0) return;
    // Any divisor above size() gives the same quotients, and this one has only 32 bits.
    const unsigned divisor = packs > size() ? size() + 1 : packs;
    const unsigned row_step = size() / divisor, pack_step = size() % divisor;
    int64_t row = rank() / divisor, pack = rank() % divisor;
    CVOPS_NO_UNROLL while (row < batch * items) {
      const int64_t b = row < items ? 0 : row / items;
      body(b, int(row - b * items), pack);
      row += row_step, pack += pack_step;
      if (pack >= packs) ++row, pack -= packs;
    }
  }

  template <typename Job>
  __device__ __forceinline__ static void for_each_task(int64_t batch, int items, int64_t packs,
                                                       const Job& job) {
    for_each(batch, items, packs, [&](int64_t b, int item, int64_t pack) {
      const auto task = job.find(item);
      if (!task.is_idle) job.run(task, b, pack);
    });
  }

  // Returns the greatest `value` of all threads. `of_blocks` has room for a value from each block.
  // A kernel may call this only once.
  __device__ __forceinline__ static unsigned maximum(unsigned value, unsigned* of_blocks) {
    __shared__ unsigned of_warps[2][kThreads / kWarpSize];
    const auto maximum_in_block = [](unsigned value, unsigned* of_warps) {
      value = warp_reduce_max(value);
      if (lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = value;
      __syncthreads();
      return warp_reduce_max(of_warps[threadIdx.x % (kThreads / kWarpSize)]);
    };
    value = maximum_in_block(value, of_warps[0]);
    if (threadIdx.x == 0) of_blocks[blockIdx.x] = value;
    sync();
    CVOPS_NO_UNROLL for (int block = threadIdx.x; block < gridDim.x; block += kThreads) value =
        max(value, __ldcg(of_blocks + block));
    return maximum_in_block(value, of_warps[1]);
  }
};

template <typename Phases>
__global__ __launch_bounds__(Team::kThreads, Team::kBlocksPerSm) void team_kernel(
    const __grid_constant__ Phases phases) {
  phases.run();
}

// Calls phases.run() on every thread of a Team of at most `blocks` blocks.
template <typename Phases>
void launch_team(const Context& context, int blocks, const Phases& phases) {
  launch_cooperative(context, team_kernel<Phases>, {blocks, Team::kThreads}, phases);
}

}  // namespace
}  // namespace cvops::cuda
