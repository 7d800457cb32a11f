// Farthest point sampling for float32 clouds of up to three dimensions that fit in the registers of
// a thread block, or from sm_90 on, of a thread block cluster. The main loop then reads no global
// memory.
//
// Each thread holds a consecutive range of the points, in the order of TieBreak. So among equal
// distances the first slot, lane and warp always wins, and no ranks need to be compared.
#pragma once

#include "cuda/points/fps_batches.cuh"

namespace cvops::cuda::fps_registers {

// A slot is the registers for one point of a thread. Slots are updated in groups of kSlotGroup.
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxSlots = 32, kLargestCluster = 8;
constexpr int kSlotGroup = 4;

// Each warp sends its best point, as (distance, x, y, z), to the shared memory of every block in
// its cluster. Even and odd iterations use separate buffers, so an iteration waits only once.
struct Mailboxes {
  float4 messages[2][kLargestCluster * kWarps];
  uint64_t barriers[2];

  __device__ static unsigned address_of(const void* data) { return __cvta_generic_to_shared(data); }

  __device__ static void cluster_sync(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    __syncthreads();
  }

  __device__ void init(int blocks) {
    if (threadIdx.x < 2 * kLargestCluster * kWarps) (&messages[0][0])[threadIdx.x] = {};
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(barriers + threadIdx.x)));
#endif
    cluster_sync(blocks);
  }

  // Sends this warp's message, and returns once all warps' messages have arrived. A single block
  // needs only __syncthreads. A cluster uses st.async to distributed shared memory, and an mbarrier
  // that counts the bytes received.
  __device__ __forceinline__ void exchange(int blocks, int iteration, int warp, float4 message) {
    float4& destination = messages[iteration % 2][warp];
    if (blocks == 1) {
      if (lane_id() == 0) destination = message;
      return __syncthreads();
    }
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = address_of(barriers + iteration % 2);
    if (lane_id() < blocks) {
      asm volatile(
          "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
          "  mapa.shared::cluster.u32 done, %1, %2;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          "      [to], {%3, %4, %5, %6}, [done]; }" ::"r"(address_of(&destination)),
          "r"(barrier), "r"(lane_id()), "f"(message.x), "f"(message.y), "f"(message.z),
          "f"(message.w)
          : "memory");
    }
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(blocks * kWarps * int(sizeof(message)))
                   : "memory");
    }
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;"
        "  @!full bra again; }" ::"r"(barrier),
        "r"(iteration / 2 % 2)
        : "memory");
#endif
  }
};

// Returns the first lane that has the warp's largest value. Distances are not negative, so their
// bits have the same order as their values.
__device__ __forceinline__ int warp_argmax(unsigned bits) {
  return __ffs(ballot(bits == warp_reduce_max(bits))) - 1;
}

// A cluster of `blocks` blocks samples one cloud, and each thread holds `slots` points and their
// distances. Each iteration takes the argmax over a thread's slots, over the warp, and then over
// all warps' messages. Registers cannot be indexed by a variable, so shared memory has a copy of
// the points, from which a thread reads its best one.
template <int MaxSlots, typename Batch>
__global__ __launch_bounds__(kThreads) void fps_kernel(const float* rows, int num_dims, Batch batch,
                                                       int slots, int blocks, int* samples) {
  extern __shared__ float4 memory[];
  Mailboxes& mailboxes = *reinterpret_cast<Mailboxes*>(memory);
  auto* copies = reinterpret_cast<Point<float>*>(&mailboxes + 1);
  const auto [first_row, first_sample, count, num_samples, tie_break] =
      batch.job(blockIdx.x / blocks);
  if constexpr (Batch::kIsRagged) {
    if (num_samples == 0) return;
    slots = ceil_div<int>(tie_break.positions(), blocks * kThreads);
  }
  const int thread = blockIdx.x % blocks * kThreads + threadIdx.x, lane = lane_id();
  rows += first_row * num_dims, samples += first_sample;
  Point<float> points[MaxSlots];
  float min_distance[MaxSlots];
#pragma unroll
  for (int slot = 0; slot < MaxSlots; ++slot) {
    const unsigned index = slot < slots ? tie_break.index_at(thread * slots + slot) : ~0u;
    points[slot] = Point<float>::read(rows, index < count ? index : 0, num_dims);
    // Unused slots and non-finite points get the distance 0, so they never beat the first point.
    min_distance[slot] = index < count && points[slot].is_finite() ? INFINITY : 0;
    if (slot < slots) copies[slot * kThreads + threadIdx.x] = points[slot];
  }
  mailboxes.init(blocks);

  auto newest = Point<float>::read(rows, 0, num_dims);
  for (int iteration = 1; iteration < num_samples; ++iteration) {
    float farthest = 0;
    int best_slot = 0;
#pragma unroll
    for (int slot = 0; slot < MaxSlots; ++slot) {
      if (slot && slot % kSlotGroup == 0 && slot >= slots) break;
      min_distance[slot] = fminf(min_distance[slot], squared_distance(points[slot], newest));
      best_slot = min_distance[slot] > farthest ? slot : best_slot;
      farthest = fmaxf(farthest, min_distance[slot]);
    }
    const Point<float> thread_best = copies[best_slot * kThreads + threadIdx.x];
    const int best_lane = warp_argmax(bits_of(farthest));
    const Point<float> best = thread_best.from_lane(best_lane);
    mailboxes.exchange(
        blocks, iteration - 1, thread / kWarpSize,
        {shuffle(farthest, best_lane), best.coords[0], best.coords[1], best.coords[2]});
    // Every warp finds the winner for itself, with two of the up to 64 messages in each lane.
    const float4 *pair = mailboxes.messages[(iteration - 1) % 2] + 2 * lane, even = pair[0],
                 odd = pair[1];
    const float4 message = odd.x > even.x ? odd : even;
    const int winner_lane = warp_argmax(bits_of(message.x));
    newest = Point<float>{{message.y, message.z, message.w}}.from_lane(winner_lane);
    // Only the thread that holds the winner knows its slot, so that thread records the sample.
    if (shuffle(2 * lane + (odd.x > even.x), winner_lane) * kWarpSize + best_lane == thread)
      samples[iteration] = thread * slots + best_slot;
  }
  // The loop stored positions in TieBreak's order, which now become indices.
  mailboxes.cluster_sync(blocks);
  for (int iteration = thread; iteration < num_samples; iteration += blocks * kThreads)
    samples[iteration] = iteration ? tie_break.index_at(__ldcg(samples + iteration)) : 0;
}

// How the clouds are spread over this GPU's blocks.
class Layout {
 public:
  explicit Layout(const Context& context)
      : max_slots(std::min<int>(kMaxSlots,
                                (max_shared_bytes(context) - sizeof(Mailboxes)) / kBytesPerSlot)),
        // Clusters cannot use every SM, so only seven eighths of them are counted.
        sms_(sm_count(context) * 7 / 8) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, fps_kernel<kMaxSlots, EqualBatch>));
    max_cluster_ = compiled.ptxVersion >= 90 ? kLargestCluster : 1;
  }

  // Returns how many blocks should share each of `clouds` clouds of `total_slots` times kThreads
  // positions, or 0 if they are too large.
  int blocks_for(int64_t clouds, int64_t total_slots) const {
    // An exchange between blocks takes about as long as updating this many slots.
    constexpr int kSlotsPerSync = 4;
    if (total_slots > max_slots * max_cluster_) return 0;
    const int useful_blocks =
        total_slots > kSlotsPerSync + kSlotGroup ? ceil_div(total_slots, kSlotGroup) : 1;
    return std::max(ceil_div(total_slots, max_slots),
                    std::min<int64_t>({sms_ / clouds, max_cluster_, useful_blocks}));
  }

  static Grid grid(int64_t clouds, int blocks, int slots) {
    Grid grid{clouds * blocks, kThreads, sizeof(Mailboxes) + slots * kBytesPerSlot};
    grid.cluster = blocks;
    return grid;
  }

  const int max_slots;

 private:
  static constexpr int kBytesPerSlot = kThreads * sizeof(Point<float>);
  int sms_, max_cluster_;
};

// Runs the kernel and returns true, or returns false if the clouds are too large for it.
inline bool run(const Context& context, const Tensor& cloud, const Tensor& samples) {
  const EqualBatch batch(cloud.sizes[1], samples.sizes[1]);
  const int64_t total_slots = ceil_div(batch.tie_break.positions(), kThreads);
  const int blocks = Layout(context).blocks_for(cloud.sizes[0], total_slots);
  if (blocks == 0) return false;
  const int slots = ceil_div(total_slots, blocks);
  launch(context, slots <= 8 ? fps_kernel<8, EqualBatch> : fps_kernel<kMaxSlots, EqualBatch>,
         Layout::grid(cloud.sizes[0], blocks, slots), cloud.data<const float>(),
         int(cloud.sizes[2]), batch, slots, blocks, samples.data<int>());
  return true;
}

// Samples the clouds of up to some size, and returns that size. If the largest clouds are likely
// not to fit, it samples none and returns 0, because a second kernel would have to wait for it.
inline int64_t run(const Context& context, const Tensor& points, RaggedBatch batch, int* samples) {
  // TieBreak rounds a cloud's positions up to a multiple of this.
  constexpr int kRounding = 1024;
  const auto slots_for = [](int64_t count) {
    return ceil_div(count, kRounding) * (kRounding / kThreads);
  };
  const Layout layout(context);
  const int blocks = layout.blocks_for(batch.clouds.count, slots_for(batch.likely_max_count()));
  if (blocks == 0) return 0;
  const int slots =
      std::min<int64_t>(layout.max_slots, ceil_div(slots_for(batch.clouds.rows), blocks));
  batch.max_count = slots * blocks * kThreads / kRounding * kRounding;
  launch(context, fps_kernel<kMaxSlots, RaggedBatch>,
         Layout::grid(batch.clouds.count, blocks, slots), points.data<const float>(),
         int(points.sizes[1]), batch, slots, blocks, samples);
  return batch.max_count;
}

}  // namespace cvops::cuda::fps_registers
