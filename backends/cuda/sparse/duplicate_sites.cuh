// Sums the rows of each duplicate site, which is a site that several rows have.
//
// Most tensors have none, but the host cannot know that without synchronising. So this is one
// cooperative launch with a block on each SM. The blocks first check the owners together, and
// usually exit at once. Otherwise they go through several phases of grid-stride loops, with
// grid-wide barriers between them.
#pragma once

#include "cuda/core/cooperative.cuh"
#include "cuda/core/portable.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::duplicate_sites {

constexpr int kThreads = 512;

// Each duplicate site gets a slot for its sum. `Sum` is twice as wide as the rows' dtype, so the
// order of the atomics rarely shows in the rounded result.
template <typename Sum>
struct SiteSums {
  DynamicFloatView<float> rows;
  const int* owners;
  int64_t count, channels;
  Sum* sums;        // (slot, channel), for at most count / 2 slots
  int* slots;       // for each row, its slot if it owns a duplicate site, or else -1
  int* slot_count;  // the number of slots in use, which is 0 if there are no duplicates
  int* votes;       // for each block, whether it has seen a row that is not an owner

  // An invalid entry of `owners` counts as the row itself.
  __device__ int64_t owner_of(int64_t row) const {
    return unsigned(owners[row]) < row ? owners[row] : row;
  }
  __device__ int max_slots() const { return count / 2; }
};

// Calls body(i) for this thread's part of [0, count).
template <typename Body>
__device__ __forceinline__ void grid_stride_loop(int64_t count, const Body& body) {
  const int64_t threads = int64_t(gridDim.x) * kThreads;
  CVOPS_NO_UNROLL for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += threads)
      body(i);
}

// Returns, to every thread of the grid, whether any row is not its own owner.
template <typename Sum>
__device__ bool has_duplicates(const SiteSums<Sum>& s) {
  bool is_duplicate = false;
#pragma unroll 4
  for (int64_t row = blockIdx.x * kThreads + threadIdx.x; row < s.count;
       row += gridDim.x * kThreads)
    is_duplicate |= s.owner_of(row) != row;
  is_duplicate = __syncthreads_or(is_duplicate);
  if (threadIdx.x == 0) s.votes[blockIdx.x] = is_duplicate;
  if (threadIdx.x == 0 && blockIdx.x == 0) *s.slot_count = 0;
  grid_sync();
  for (int block = threadIdx.x; block < gridDim.x; block += kThreads)
    is_duplicate |= s.votes[block];
  return __syncthreads_or(is_duplicate);
}

// Clears the scratch, gives each duplicate site a slot, and adds the sites' rows into the slots.
template <typename Sum>
__device__ void accumulate(const SiteSums<Sum>& s) {
  constexpr int kClaimed = -2, kRowsPerThread = 32;
  grid_stride_loop(s.count, [&](int64_t row) { s.slots[row] = -1; });
  grid_stride_loop(s.max_slots() * s.channels, [&](int64_t i) { s.sums[i] = 0; });
  grid_sync();
  grid_stride_loop(s.count, [&](int64_t row) {
    int* slot = s.slots + s.owner_of(row);
    if (s.owner_of(row) == row || __ldcg(slot) != -1 || atomicCAS(slot, -1, kClaimed) != -1) return;
    const int new_slot = atomicAdd(s.slot_count, 1);
    atomicExch(slot, new_slot < s.max_slots() ? new_slot : kClaimed);  // Bad owners can overflow.
  });
  grid_sync();
  // A thread sums consecutive rows of one site before it issues an atomic, since padding rows on a
  // single site can be most of a tensor.
  grid_stride_loop(ceil_div(s.count, kRowsPerThread) * s.channels, [&](int64_t i) {
    const int64_t first = i / s.channels * kRowsPerThread, channel = i % s.channels;
    int current_slot = -1;
    Sum sum = 0;
    CVOPS_NO_UNROLL for (int64_t row = first; row < min(first + kRowsPerThread, s.count); ++row) {
      const int slot = __ldcg(s.slots + s.owner_of(row));
      if (slot < 0) continue;
      if (slot != current_slot && current_slot >= 0)
        atomicAdd(s.sums + current_slot * s.channels + channel, sum), sum = 0;
      current_slot = slot, sum += s.rows[row * s.channels + channel];
    }
    if (current_slot >= 0) atomicAdd(s.sums + current_slot * s.channels + channel, sum);
  });
  grid_sync();
}

template <typename Sum, typename Finish>
__global__ __launch_bounds__(kThreads) void sum_duplicates_kernel(SiteSums<Sum> s, Finish finish) {
  if (!has_duplicates(s)) return;
  accumulate(s);
  finish(s);
}

// Launches the kernel. If there are duplicates, every thread then calls finish(a SiteSums). `rows`
// (N, C) is contiguous and not float64, and `scratch` has as many bytes as it does. Returns the
// device address of `SiteSums::slot_count`.
template <typename Finish>
const int* sum_duplicates(const Context& context, const Tensor& rows, const Tensor& owners,
                          void* scratch, Finish finish) {
  const int64_t count = rows.sizes[0], blocks = sm_count(context);
  Tensor counters = Tensor::dense(Dtype::int32, {count + 1 + blocks});
  context.allocate({&counters});
  int *slots = counters.data<int>(), *slot_count = slots + count;
  const auto run = [&](auto* sums) {
    using Sum = std::remove_pointer_t<decltype(sums)>;
    launch_cooperative(context, sum_duplicates_kernel<Sum, Finish>, {blocks, kThreads},
                       SiteSums<Sum>{DynamicFloatView<float>(rows), owners.data<int>(), count,
                                     rows.sizes[1], sums, slots, slot_count, slot_count + 1},
                       finish);
  };
  rows.dtype == Dtype::float32 ? run(static_cast<double*>(scratch))
                               : run(static_cast<float*>(scratch));
  return slot_count;
}

}  // namespace cvops::cuda::duplicate_sites
