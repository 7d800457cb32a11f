// Sampling a cloud of up to three columns that fits in the registers of a block, or from sm_90 on
// of a cluster. Points lie in the order of preference, so the first of equals is always the right
// one.
#pragma once

#include "cuda/points/candidate.cuh"

namespace cvops::cuda::registers {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxSlots = 32, kLargestCluster = 8;
constexpr int kSlotsAtOnce = 4;

// Each warp posts its best point, as (distance, x, y, z), to every block of its cluster. Even and
// odd picks have boards of their own.
struct Boards {
  float4 posts[2][kLargestCluster * kWarps];
  uint64_t barriers[2];

  __device__ static unsigned address_of(const void* data) { return __cvta_generic_to_shared(data); }

  __device__ static void meet(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    __syncthreads();
  }

  __device__ void open(int blocks) {
    if (threadIdx.x < 2 * kLargestCluster * kWarps) (&posts[0][0])[threadIdx.x] = {};
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(barriers + threadIdx.x)));
#endif
    meet(blocks);
  }

  // Returns once all have posted.
  __device__ __forceinline__ void exchange(int blocks, int turn, int warp, float4 post) {
    float4& own = posts[turn % 2][warp];
    if (blocks == 1) {
      if (lane_id() == 0) own = post;
      return __syncthreads();
    }
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = address_of(barriers + turn % 2);
    if (lane_id() < blocks) {
      asm volatile(
          "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
          "  mapa.shared::cluster.u32 done, %1, %2;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          "      [to], {%3, %4, %5, %6}, [done]; }" ::"r"(address_of(&own)),
          "r"(barrier), "r"(lane_id()), "f"(post.x), "f"(post.y), "f"(post.z), "f"(post.w)
          : "memory");
    }
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(blocks * kWarps * int(sizeof(post)))
                   : "memory");
    }
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;"
        "  @!full bra again; }" ::"r"(barrier),
        "r"(turn / 2 % 2)
        : "memory");
#endif
  }
};

__device__ __forceinline__ int first_greatest_lane(unsigned bits) {
  return __ffs(ballot(bits == warp_reduce_max(bits))) - 1;
}

// Shared memory has a copy of the points, which can be read by a slot's number.
template <int MostSlots>
__global__ __launch_bounds__(kThreads) void sample(const float* rows, int columns, int count,
                                                   Preference preference, int slots, int blocks,
                                                   int* picks, int wanted) {
  extern __shared__ float4 memory[];
  Boards& boards = *reinterpret_cast<Boards*>(memory);
  auto* copies = reinterpret_cast<Point<float>*>(&boards + 1);
  const int64_t cloud = blockIdx.x / blocks;
  const int thread = blockIdx.x % blocks * kThreads + threadIdx.x, lane = lane_id();
  rows += cloud * count * columns, picks += cloud * wanted;
  Point<float> points[MostSlots];
  float nearest[MostSlots];
#pragma unroll
  for (int slot = 0; slot < MostSlots; ++slot) {
    const unsigned index = slot < slots ? preference.index_at(thread * slots + slot) : ~0u;
    points[slot] = Point<float>::read(rows, index < count ? index : 0, columns);
    nearest[slot] = index < count && points[slot].is_finite() ? INFINITY : 0;
    if (slot < slots) copies[slot * kThreads + threadIdx.x] = points[slot];
  }
  boards.open(blocks);

  auto latest = Point<float>::read(rows, 0, columns);
  for (int pick = 1; pick < wanted; ++pick) {
    float farthest = 0;
    int best_slot = 0;
#pragma unroll
    for (int slot = 0; slot < MostSlots; ++slot) {
      if (slot && slot % kSlotsAtOnce == 0 && slot >= slots) break;
      nearest[slot] = fminf(nearest[slot], squared_distance(points[slot], latest));
      best_slot = nearest[slot] > farthest ? slot : best_slot;
      farthest = fmaxf(farthest, nearest[slot]);
    }
    const Point<float> own = copies[best_slot * kThreads + threadIdx.x];
    const int best_lane = first_greatest_lane(bits_of(farthest));
    const Point<float> best = own.of_lane(best_lane);
    boards.exchange(blocks, pick - 1, thread / kWarpSize,
                    {shuffle(farthest, best_lane), best.at[0], best.at[1], best.at[2]});
    const float4 *pair = boards.posts[(pick - 1) % 2] + 2 * lane, even = pair[0], odd = pair[1];
    const float4 post = odd.x > even.x ? odd : even;
    const int poster = first_greatest_lane(bits_of(post.x));
    latest = Point<float>{{post.y, post.z, post.w}}.of_lane(poster);
    if (shuffle(2 * lane + (odd.x > even.x), poster) * kWarpSize + best_lane == thread)
      picks[pick] = thread * slots + best_slot;
  }
  boards.meet(blocks);
  for (int pick = thread; pick < wanted; pick += blocks * kThreads)
    picks[pick] = pick ? preference.index_at(__ldcg(picks + pick)) : 0;
}

// False if the clouds are too large.
inline bool run(const Context& context, const Tensor& cloud, const Tensor& picks) {
  // A meeting of blocks takes as long as this many slots.
  constexpr int kSlotsAMeeting = 4;
  constexpr int kBytesASlot = kThreads * sizeof(Point<float>);
  const Preference preference(cloud.sizes[1]);
  const int64_t all_slots = ceil_div(preference.places(), kThreads);
  const int room =
      std::min<int>(kMaxSlots, (max_shared_bytes(context) - sizeof(Boards)) / kBytesASlot);
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, sample<kMaxSlots>));
  const int largest = compiled.ptxVersion >= 90 ? kLargestCluster : 1;
  if (all_slots > room * largest) return false;
  // Clusters leave a few multiprocessors over.
  const int64_t spare = sm_count(context) * 7 / 8 / cloud.sizes[0];
  const int worthwhile =
      all_slots > kSlotsAMeeting + kSlotsAtOnce ? ceil_div(all_slots, kSlotsAtOnce) : 1;
  const int blocks =
      std::max(ceil_div(all_slots, room), std::min<int64_t>({spare, largest, worthwhile}));
  const int slots = ceil_div(all_slots, blocks);
  Grid grid{cloud.sizes[0] * blocks, kThreads, sizeof(Boards) + slots * kBytesASlot};
  grid.cluster = blocks;
  launch(context, slots <= 8 ? sample<8> : sample<kMaxSlots>, grid, cloud.data<const float>(),
         int(cloud.sizes[2]), int(cloud.sizes[1]), preference, slots, blocks, picks.data<int>(),
         int(picks.sizes[1]));
  return true;
}

}  // namespace cvops::cuda::registers
