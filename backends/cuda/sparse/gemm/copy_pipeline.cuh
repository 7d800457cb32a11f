// A pipeline of copies from global to shared memory, for a block whose warps all both copy and
// multiply. From Ampere on, the copies are asynchronous (cp.async) and fill a ring of stages.
// Turing passes them through registers into a single stage.
#pragma once

#include <algorithm>

#include "cuda/core/rows.cuh"

namespace cvops::cuda {

constexpr int kPackBytes = sizeof(uint4);
constexpr int kReservedSharedBytes = 1024;  // what the system takes for each resident block

// Returns how many stages a block can have if `blocks` of them are to share an SM. If even the
// fewest are too many for that, fewer blocks will be resident.
inline int count_pipeline_stages(const Context& context, int blocks, int stage_bytes,
                                 int other_bytes) {
  if (compiled_architecture(context) < 80) return 1;
  const int room = shared_bytes_per_sm(context) / blocks - kReservedSharedBytes - other_bytes;
  return std::clamp(room / stage_bytes, 2, 3);
}

// Returns its argument, in a way that the compiler cannot see through. It would otherwise save a
// register by working the value out again in every step. The whole warp must call this.
template <typename Value>
__device__ __forceinline__ Value in_register(Value value) {
  if constexpr (std::is_pointer_v<Value>) {
    return reinterpret_cast<Value>(in_register(reinterpret_cast<unsigned long long>(value)));
  } else {
    return __shfl_xor_sync(kFullMask, value, 0);
  }
}

// Returns `first` moved on by `count` times `bytes`.
__device__ __forceinline__ const uint4* moved_by(const uint4* first, unsigned count,
                                                 unsigned bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(count), "r"(bytes));
  return first;
}

// Shared memory is addressed in bytes, so that constant offsets become part of the instructions.
__device__ __forceinline__ uint4 load_shared(unsigned address) {
  uint4 pack;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "r"(address)
               : "memory");
  return pack;
}

// A stage is Copies * Threads packs of 16 bytes, and a thread's copy i fills its pack number
// i * Threads + threadIdx.x. So a swizzled stage comes from permuting the sources.
//
// The block calls `fill_ahead`, then `wait` and `fill` once for each step, and then `finish`. The
// argument `fetch` calls `copy` for each i, and moves on to the next step's sources. It runs ahead
// of the steps, and must want nothing beyond the last.
template <int Threads, int Copies>
class CopyPipeline {
 public:
  static constexpr int kStageBytes = Copies * Threads * kPackBytes;

  __device__ __forceinline__ CopyPipeline(uint4* memory, int stages)
      : memory_(memory), stages_(stages) {}

  template <typename Fetch>
  __device__ __forceinline__ void fill_ahead(Fetch fetch) {
    fill(fetch);
    if (kIsAsynchronous && stages_ > 2) fill(fetch);
  }

#if __CUDA_ARCH__ >= 800
  static constexpr bool kIsAsynchronous = true;

  // The pack becomes zeros unless `is_wanted`, and then its source need not exist.
  __device__ __forceinline__ void copy(int i, const uint4* source, bool is_wanted) {
    const unsigned target = __cvta_generic_to_shared(memory_ + i * Threads + threadIdx.x);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target + written_),
                 "l"(source), "r"(is_wanted ? kPackBytes : 0));
  }

  template <typename Fetch>
  __device__ __forceinline__ void fill(Fetch fetch) {
    fetch();
    asm volatile("cp.async.commit_group;" ::: "memory");
    written_ = next_stage();
  }

  // Returns the address of this step's stage. The barrier also frees the last step's, which `fill`
  // writes next.
  __device__ __forceinline__ unsigned wait() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (stages_ == 2) asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncthreads();
    return __cvta_generic_to_shared(memory_) + next_stage();
  }

  __device__ __forceinline__ void finish() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

 private:
  __device__ __forceinline__ unsigned next_stage() const {
    return written_ == (stages_ - 1) * kStageBytes ? 0 : written_ + kStageBytes;
  }

  unsigned written_ = 0;  // the offset of the stage to fill next
#else
  static constexpr bool kIsAsynchronous = false;

  __device__ __forceinline__ void copy(int i, const uint4* source, bool is_wanted) {
    in_flight_[i] = Pack<float, 4>::load_if(is_wanted, reinterpret_cast<const float*>(source)).word;
  }

  template <typename Fetch>
  __device__ __forceinline__ void fill(Fetch fetch) {
    fetch();
  }

  __device__ __forceinline__ unsigned wait() {
    __syncthreads();
    for (int i = 0; i < Copies; ++i) memory_[i * Threads + threadIdx.x] = in_flight_[i];
    __syncthreads();
    return __cvta_generic_to_shared(memory_);
  }

  __device__ __forceinline__ void finish() {}

 private:
  uint4 in_flight_[Copies];
#endif
  uint4* memory_;
  int stages_;
};

}  // namespace cvops::cuda
