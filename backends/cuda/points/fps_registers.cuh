// Farthest point sampling for float32 clouds of up to three dimensions that fit in the registers of
// a thread block, or from sm_90 on, of a thread block cluster. The main loop then reads no global
// memory.
//
// Each thread holds a consecutive range of the points, in the order of TieBreak. So among equal
// distances the first slot, lane and warp always wins, and no ranks need to be compared.
//
// An exchange between the warps costs several times what a sample does, so one exchange serves a
// round of samples. Each of up to 64 groups of lanes nominates its farthest point, and the warps
// agree on a bound for all other points. Every warp then samples among the nominees alone, for as
// long as the winner exceeds that bound. Distances only shrink, so no other point could have won.
#pragma once

#include "cuda/points/fps_batches.cuh"

namespace cvops::cuda::fps_registers {

// A slot is the registers for one point of a thread. Slots are updated in groups of kSlotGroup.
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxSlots = 32, kLargestCluster = 8;
constexpr int kSlotGroup = 4;
constexpr int kMaxNominees = kLargestCluster * kWarps;

struct alignas(16) Nominee {
  Point<float> point;
  float distance;  // squared, to the nearest sample

  __device__ __forceinline__ void apply(const Point<float>& sample) {
    distance = fminf(distance, squared_distance(point, sample));
  }
};

// Each warp sends its nominees and its bound to the shared memory of every block in its cluster.
// Even and odd rounds use separate buffers, so a round waits only once.
struct Mailboxes {
  Nominee nominees[2][kMaxNominees];
  unsigned bounds[2][kLargestCluster * kWarps];
  uint64_t barriers[2];

  __device__ static unsigned address_of(const void* data) { return __cvta_generic_to_shared(data); }

  __device__ static void cluster_sync(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    __syncthreads();
  }

  __device__ void init(int blocks) {
    if (threadIdx.x < 2 * kMaxNominees)
      (&nominees[0][0])[threadIdx.x] = {}, (&bounds[0][0])[threadIdx.x] = 0;
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(barriers + threadIdx.x)));
#endif
    cluster_sync(blocks);
  }

  // Sends each group's nominee and the warp's bound, and returns once all warps' have arrived. A
  // group has 2^group_bits lanes, which is more than there are blocks. A single block needs only
  // __syncthreads. A cluster uses st.async to distributed shared memory, and an mbarrier that
  // counts the bytes received.
  __device__ __forceinline__ void exchange(int blocks, int round, int thread, int group_bits,
                                           const Nominee& nominee, unsigned bound) {
    Nominee& nominee_box = nominees[round % 2][thread >> group_bits];
    unsigned& bound_box = bounds[round % 2][thread / kWarpSize];
    const int lane_in_group = thread & ((1 << group_bits) - 1);
    if (blocks == 1) {
      if (lane_in_group == 0) nominee_box = nominee;
      if (lane_id() == 0) bound_box = bound;
      return __syncthreads();
    }
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = address_of(barriers + round % 2);
    const auto in_block = [&](unsigned address) {
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(lane_in_group));
      return address;
    };
    if (lane_in_group < blocks) {
      const float* xyz = nominee.point.coords;
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          "    [%0], {%2, %3, %4, %5}, [%1];" ::"r"(in_block(address_of(&nominee_box))),
          "r"(in_block(barrier)), "f"(xyz[0]), "f"(xyz[1]), "f"(xyz[2]), "f"(nominee.distance)
          : "memory");
    }
    if (lane_id() < blocks) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
              in_block(address_of(&bound_box))),
          "r"(in_block(barrier)), "r"(bound)
          : "memory");
    }
    if (threadIdx.x == 0) {
      const int bytes_per_block =
          (kThreads >> group_bits) * sizeof(nominee) + kWarps * sizeof(bound);
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(blocks * bytes_per_block)
                   : "memory");
    }
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], %1;"
        "  @!full bra again; }" ::"r"(barrier),
        "r"(round / 2 % 2)
        : "memory");
#endif
  }
};

// Returns the first lane that has the largest distance in this lane's group of 2^group_bits lanes.
// Distances are not negative, so their bits have the same order as their values.
__device__ __forceinline__ int farthest_lane(float distance, int group_bits) {
  const int group_size = 1 << group_bits, first_lane = lane_id() & -group_size;
  unsigned largest = bits_of(distance);
  if (group_size == kWarpSize) {
    largest = warp_reduce_max(largest);
  } else {
    for (int step = 1; step < group_size; step *= 2)
      largest = max(largest, __shfl_xor_sync(kFullMask, largest, step));
  }
  return first_lane + __ffs(ballot(bits_of(distance) == largest) >> first_lane) - 1;
}

// All the nominees of a round, two in each lane. The first are in the last lane, because finding a
// ballot's highest bit takes one instruction less than finding its lowest.
struct Election {
  struct Winner {
    Point<float> point;
    unsigned distance_bits;
    int group;
  };

  Nominee even, odd;

  __device__ static int first_group() { return 2 * (kWarpSize - 1 - lane_id()); }

  __device__ __forceinline__ Winner winner() const {
    const bool is_odd = odd.distance > even.distance;
    const unsigned own = max(bits_of(even.distance), bits_of(odd.distance));
    const unsigned largest = warp_reduce_max(own);
    const int lane = kWarpSize - 1 - __clz(ballot(own == largest));
    Point<float> point;
    for (int c = 0; c < 3; ++c)
      point.coords[c] = is_odd ? odd.point.coords[c] : even.point.coords[c];
    return {point.from_lane(lane), largest, shuffle(first_group() + is_odd, lane)};
  }
};

// A cluster of `blocks` blocks samples one cloud, and each thread holds `slots` points and their
// distances. Registers cannot be indexed by a variable, so shared memory has a copy of the points,
// from which a thread reads its farthest one.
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

  const auto for_each_slot = [&](auto body) {
#pragma unroll
    for (int slot = 0; slot < MaxSlots; ++slot) {
      if (slot && slot % kSlotGroup == 0 && slot >= slots) break;
      body(slot);
    }
  };
  const auto apply = [&](const Point<float>& sample) {
    for_each_slot([&](int slot) {
      min_distance[slot] = fminf(min_distance[slot], squared_distance(points[slot], sample));
    });
  };
  // The groups are the smallest of which there are at most kMaxNominees.
  const int group_bits = 32 - __clz(blocks * (kThreads / kMaxNominees) - 1);
  apply(Point<float>::read(rows, 0, num_dims));
  int taken = 1;
  for (int round = 0; taken < num_samples; ++round) {
    float farthest = 0, runner_up = 0;
    int best_slot = 0;
    for_each_slot([&](int slot) {
      best_slot = min_distance[slot] > farthest ? slot : best_slot;
      runner_up = fmaxf(runner_up, fminf(farthest, min_distance[slot]));
      farthest = fmaxf(farthest, min_distance[slot]);
    });
    const Point<float> own_best = copies[best_slot * kThreads + threadIdx.x];
    const int best_lane = farthest_lane(farthest, group_bits);
    const int nominated_group = lane == best_lane ? thread >> group_bits : -1;
    mailboxes.exchange(blocks, round, thread, group_bits,
                       {own_best.from_lane(best_lane), shuffle(farthest, best_lane)},
                       warp_reduce_max(bits_of(lane == best_lane ? runner_up : farthest)));

    const Nominee* pair = mailboxes.nominees[round % 2] + Election::first_group();
    Election election{pair[0], pair[1]};
    Election::Winner winner = election.winner();
    const unsigned* bounds = mailboxes.bounds[round % 2];
    const unsigned bound = warp_reduce_max(max(bounds[lane], bounds[lane + kWarpSize]));
    if (winner.distance_bits == 0) break;
    do {
      // Only the thread that holds the winner knows its slot, so that thread records the sample.
      if (winner.group == nominated_group) samples[taken] = thread * slots + best_slot;
      const Point<float> sample = winner.point;
      election.even.apply(sample), election.odd.apply(sample);
      winner = election.winner();
      apply(sample);
    } while (++taken < num_samples && winner.distance_bits > bound);
  }
  // The loop stored positions in TieBreak's order, which now become indices. If it stopped because
  // all distances were 0, point 0 fills the rest.
  mailboxes.cluster_sync(blocks);
  for (int i = thread; i < num_samples; i += blocks * kThreads)
    samples[i] = i > 0 && i < taken ? tie_break.index_at(__ldcg(samples + i)) : 0;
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
