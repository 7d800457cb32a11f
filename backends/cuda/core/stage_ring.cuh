// A ring of stages in shared memory, which producer warps fill by asynchronous copies and consumer
// warps multiply with wgmma. Each stage has two mbarriers, which say that it is full and that it is
// empty. Hopper only.
//
// The roles are apart because a consumer needs a proxy fence before wgmma may read a stage, and
// that fence waits for all of the thread's own loads. A warp with both roles could never have more
// than one stage in flight.
#pragma once

#include "cuda/core/warpgroup.cuh"

namespace cvops::cuda {

constexpr int kBarrierBytesPerStage = 16;

#if CVOPS_HAS_WARPGROUPS
// Starts a copy of 16 bytes to shared memory. It writes zeros if `is_wanted` is false.
__device__ __forceinline__ void cp_async(unsigned target, const void* source, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(is_wanted ? 16 : 0));
}

// The same for the bytes at `source + row * row_bytes`, but it does nothing unless `is_needed`. As
// C++, that condition would be a branch, and the address three instructions.
__device__ __forceinline__ void cp_async_row(bool is_needed, unsigned target, const void* source,
                                             unsigned row, unsigned row_bytes, bool is_wanted) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 a; setp.ne.b32 p, %0, 0; mad.wide.u32 a, %3, %4, %2;"
      "@p cp.async.cg.shared.global [%1], [a], 16, %5; }" ::"r"(int(is_needed)),
      "r"(target), "l"(source), "r"(row), "r"(row_bytes), "r"(is_wanted ? 16 : 0));
}

// One thread's position in the ring.
class StageRing {
 public:
  // Every thread of the block constructs one, which synchronises them. A stage is full after
  // `arrivals` calls of `commit_copies`, `expect_bytes` and `commit_stores`, once their copies have
  // landed. It is empty after `releases` calls of `release`.
  __device__ __forceinline__ StageRing(void* barriers, int stages, int arrivals, int releases)
      : barriers_(__cvta_generic_to_shared(barriers)), stages_(stages) {
    if (threadIdx.x < 2 * stages) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                       barriers_ + 8 * threadIdx.x),
                   "r"(threadIdx.x % 2 ? releases : arrivals)
                   : "memory");
    }
    __syncthreads();
  }

  __device__ __forceinline__ int stage() const { return stage_; }

  // ---- For producers

  __device__ __forceinline__ void wait_until_empty() const { wait(empty(stage_), phase_ ^ 1); }

  // Copies contiguous bytes by the tensor memory accelerator. `expect_bytes` must count them.
  __device__ __forceinline__ void copy_bulk(unsigned target, const void* source, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(target),
        "l"(source), "r"(bytes), "r"(full())
        : "memory");
  }
  __device__ __forceinline__ void expect_bytes(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp_async copies have landed, and moves on without waiting.
  __device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
    advance();
  }
  // Arrives after this thread's ordinary stores to the stage, and moves on.
  __device__ __forceinline__ void commit_stores() {
    arrive(full());
    advance();
  }
  __device__ __forceinline__ static void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // ---- For consumers

  __device__ __forceinline__ void wait_until_full() const { wait(full(), phase_); }

  // The whole warp calls this, before wgmma reads the stage.
  __device__ __forceinline__ void wait_until_full_for_wgmma() const {
    wait_until_full();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }

  __device__ __forceinline__ void release(int stage) const { arrive(empty(stage)); }

  // Releases a stage once for the whole warp.
  __device__ __forceinline__ void release_for_warp(int stage) const {
    __syncwarp();
    if (lane_id() == 0) release(stage);
  }

  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
  }

 private:
  __device__ __forceinline__ unsigned full() const {
    return barriers_ + stage_ * kBarrierBytesPerStage;
  }
  __device__ __forceinline__ unsigned empty(int stage) const {
    return barriers_ + stage * kBarrierBytesPerStage + 8;
  }
  __device__ __forceinline__ static void arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
  __device__ __forceinline__ static void wait(unsigned barrier, unsigned phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  unsigned barriers_, phase_ = 0;
  int stages_, stage_ = 0;
};
#endif

}  // namespace cvops::cuda
