// How the warps and blocks that share a cloud in fps_registers.cuh tell each other their farthest
// points. From sm_90 on, the blocks are a cluster, and write to each other's shared memory. Before
// that they are part of a cooperative launch, and write to global memory.
#pragma once

#include "cuda/points/fps_batches.cuh"

namespace cvops::cuda::fps_registers {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxBlocks = 8, kMaxGroups = 2 * kWarpSize;

// A point's ticket is kMaxGroups times its turn within its group, plus that group. Tickets rise
// with TieBreak's rank, and the low bits of a key are their complement.
struct Groups {
  int bits, count;  // A group has 2^bits lanes, which is more than there are blocks.

  __device__ explicit Groups(int blocks) {
    bits = 32 - __clz(blocks * (kThreads / kMaxGroups) - 1), count = blocks * kThreads >> bits;
  }

  __device__ int lane_in_group() const { return threadIdx.x & ((1 << bits) - 1); }
  __device__ unsigned ticket_of(int thread, int slot) const {
    return ((slot << bits) + lane_in_group()) * kMaxGroups + (thread >> bits);
  }
  // Returns the lane that holds one of this group's points.
  __device__ int lane_of(unsigned ticket) const {
    return lane_id() - lane_in_group() + (ticket / kMaxGroups & ((1 << bits) - 1));
  }
  __device__ unsigned position_of(unsigned ticket) const {
    return ticket / kMaxGroups * count + ticket % kMaxGroups;
  }

  // Returns the greatest key in this lane's group.
  __device__ __forceinline__ SampleKey group_max(SampleKey key) const {
    if (1 << bits == kWarpSize) return warp_max(key);
    for (int step = 1; step < 1 << bits; step *= 2)
      key = max(key, __shfl_xor_sync(kFullMask, key, step));
    return key;
  }
};

// What a group tells all warps. It is sent as two vectors of 16 bytes, or as four words.
struct alignas(16) Nominee {
  SampleKey key;
  SampleKey bound;  // No point of the group's warp has a greater key, except for its nominees.
  Point<float> point;

  __device__ __forceinline__ void apply(const Point<float>& sample) {
    key = key_of(fminf(distance_of(key), squared_distance(point, sample)), unsigned(key));
  }
};

// One cloud's mailboxes in global memory, which start as zeros. A word's top bit is a stamp that
// flips each time its buffer is used, so a word proves its own arrival and needs no fence.
struct GlobalMailboxes {
  static constexpr int kWords = 4;
  static_assert(kMaxGroups * kWords == kThreads);
  volatile uint64_t words[2][kThreads];

  // Four lanes of each group send its nominee. Each thread then waits for one word.
  __device__ __forceinline__ void exchange(int round, Groups groups, int thread,
                                           const Nominee& nominee, Nominee* received) {
    const uint64_t stamp = uint64_t(round / 2 % 2 == 0) << 63;
    // The keys' top bits are free. The coordinates' are not, so z is split between x and y.
    const float* xyz = nominee.point.coords;
    const uint64_t z = bits_of(xyz[2]);
    const int part = groups.lane_in_group();
    const uint64_t sent = part == 0   ? nominee.key
                          : part == 1 ? nominee.bound
                          : part == 2 ? bits_of(xyz[0]) | (z & 0xffff) << 32
                                      : bits_of(xyz[1]) | z >> 16 << 32;
    if (part < kWords) words[round % 2][(thread >> groups.bits) * kWords + part] = sent | stamp;

    uint64_t word = 0;
    if (threadIdx.x < groups.count * kWords) {
      do word = words[round % 2][threadIdx.x] ^ stamp;
      while (word >> 63);
    }
    const uint64_t next = __shfl_down_sync(kFullMask, word, 1);
    ulonglong2& half = reinterpret_cast<ulonglong2*>(received)[threadIdx.x / 2];
    if (threadIdx.x % kWords == 0) half = {word, next};
    if (threadIdx.x % kWords == 2)
      half = {unsigned(word) | next << 32, word >> 32 | next >> 32 << 16};
    __syncthreads();
  }
};

// A block's copy of all nominees, in shared memory. Even and odd rounds use separate buffers, so a
// round waits only once.
struct Mailboxes {
  Nominee nominees[2][kMaxGroups];
  uint64_t barriers[2];

  __device__ static unsigned address_of(const void* data) { return __cvta_generic_to_shared(data); }

  // Waits for the cluster if there is one, and otherwise for the block. It returns how many threads
  // that is.
  __device__ static int sync(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
    blocks = 1;
#endif
    __syncthreads();
    return blocks * kThreads;
  }

  __device__ void init(int blocks) {
    if (threadIdx.x < 2 * kMaxGroups) (&nominees[0][0])[threadIdx.x] = {};
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(barriers + threadIdx.x)));
#endif
    sync(blocks);
  }

  // Sends this group's nominee, and returns once all groups' have arrived. A single block needs
  // only __syncthreads. A cluster uses st.async to distributed shared memory, and an mbarrier that
  // counts the bytes received.
  __device__ __forceinline__ void exchange(int blocks, int round, Groups groups, int thread,
                                           const Nominee& nominee, GlobalMailboxes* global) {
    Nominee& destination = nominees[round % 2][thread >> groups.bits];
    if (blocks == 1) {
      if (groups.lane_in_group() == 0) destination = nominee;
      return __syncthreads();
    }
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = address_of(barriers + round % 2);
    if (groups.lane_in_group() < blocks) {
      const float* xyz = nominee.point.coords;
      asm volatile(
          "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
          "  mapa.shared::cluster.u32 done, %1, %2;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b64 [to], {%3, %4}, [done];"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          "      [to + 16], {%5, %6, %7, %7}, [done]; }" ::"r"(address_of(&destination)),
          "r"(barrier), "r"(groups.lane_in_group()), "l"(nominee.key), "l"(nominee.bound),
          "f"(xyz[0]), "f"(xyz[1]), "f"(xyz[2])
          : "memory");
    }
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(groups.count * int(sizeof(nominee)))
                   : "memory");
    }
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;"
        "  @!full bra again; }" ::"r"(barrier),
        "r"(round / 2 % 2)
        : "memory");
#else
    global->exchange(round, groups, thread, nominee, nominees[round % 2]);
#endif
  }
};

}  // namespace cvops::cuda::fps_registers
