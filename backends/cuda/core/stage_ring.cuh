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

// One thread's position in the ring.
class StageRing {
 public:
  // Every thread of the block constructs one, which synchronises them. A stage is full after
  // `arrivals` calls of `commit_copies` and `expect_bytes`, once their copies have landed.
  __device__ __forceinline__ StageRing(void* barriers, int stages, int arrivals, int consumer_warps)
      : barriers_(__cvta_generic_to_shared(barriers)), stages_(stages) {
    if (threadIdx.x < 2 * stages) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                       barriers_ + 8 * threadIdx.x),
                   "r"(threadIdx.x % 2 ? consumer_warps : arrivals)
                   : "memory");
    }
    __syncthreads();
  }

  __device__ __forceinline__ int stage() const { return stage_; }

  // ---- For producers

  __device__ __forceinline__ void wait_until_empty() const { wait(empty(), phase_ ^ 1); }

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
  __device__ __forceinline__ static void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // ---- For consumers, whose warps call these as a whole

  __device__ __forceinline__ void wait_until_full() const {
    wait(full(), phase_);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (lane_id() == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty()) : "memory");
    advance();
  }

 private:
  __device__ __forceinline__ unsigned full() const {
    return barriers_ + stage_ * kBarrierBytesPerStage;
  }
  __device__ __forceinline__ unsigned empty() const { return full() + 8; }
  __device__ __forceinline__ void advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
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
