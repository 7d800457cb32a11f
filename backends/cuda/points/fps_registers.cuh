// Farthest point sampling for float32 clouds of up to three dimensions that fit in the registers of
// a thread block, or from sm_90 on, of a thread block cluster. The main loop then reads no global
// memory.
//
// An exchange between the warps costs several times what a sample does, so one exchange serves a
// round of samples. Each of up to 64 groups of lanes nominates its farthest point, and the warps
// agree on a bound for all other points. Every warp then samples among the nominees alone, for as
// long as the winner exceeds that bound. Distances only shrink, so no other point could have won.
//
// The points are dealt to the groups in rotation, in the order of TieBreak. So even where distances
// tie, as on a lattice, the next few samples are likely to be in different groups.
#pragma once

#include <cstdlib>

#include "cuda/core/copy.h"
#include "cuda/points/fps_batches.cuh"

namespace cvops::cuda::fps_registers {

// A slot is the registers for one point of a thread. Slots are updated kSlotsAtOnce at a time.
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxSlots = 32, kLargestCluster = 8;
constexpr int kSlotsAtOnce = 4, kMaxGroups = 2 * kWarpSize;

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

// What a group tells all warps. A message is sent as two vectors of 16 bytes.
struct alignas(16) Nominee {
  SampleKey key;
  SampleKey bound;  // No point of the group's warp has a greater key, except for its nominees.
  Point<float> point;

  __device__ __forceinline__ void apply(const Point<float>& sample) {
    key = key_of(fminf(distance_of(key), squared_distance(point, sample)), unsigned(key));
  }
};

// Without clusters, a nominee crosses global memory as four words. The top bit of each is a stamp,
// which flips whenever its buffer is used again, so a word needs no fence.
constexpr int kWordsPerNominee = 4;
static_assert(kMaxGroups * kWordsPerNominee == kThreads);

// Each group sends its nominee to the shared memory of every block in its cluster. Even and odd
// rounds use separate buffers, so a round waits only once.
struct Mailboxes {
  Nominee nominees[2][kMaxGroups];
  uint64_t barriers[2];

  __device__ static unsigned address_of(const void* data) { return __cvta_generic_to_shared(data); }

  __device__ static void cluster_sync(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    __syncthreads();
  }

  __device__ void init(int blocks) {
    if (threadIdx.x < 2 * kMaxGroups) (&nominees[0][0])[threadIdx.x] = {};
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address_of(barriers + threadIdx.x)));
#endif
    cluster_sync(blocks);
  }

  // Sends this group's nominee, and returns once all groups' have arrived. A single block needs
  // only __syncthreads. A cluster uses st.async to distributed shared memory, and an mbarrier that
  // counts the bytes received.
  __device__ __forceinline__ void exchange(int blocks, int round, Groups groups, int thread,
                                           const Nominee& nominee, volatile uint64_t* words) {
    Nominee& destination = nominees[round % 2][thread >> groups.bits];
    if (blocks == 1) {
      if (groups.lane_in_group() == 0) destination = nominee;
      return __syncthreads();
    }
    if (words) {
      words += round % 2 * kThreads;
      const uint64_t stamp = uint64_t(~round >> 1 & 1) << 63;
      const int part = groups.lane_in_group();
      const float* xyz = nominee.point.coords;
      const uint64_t z = bits_of(xyz[2]);
      const uint64_t sent = part == 0   ? nominee.key
                            : part == 1 ? nominee.bound
                            : part == 2 ? bits_of(xyz[0]) | (z & 0xffff) << 32
                                        : bits_of(xyz[1]) | z >> 16 << 32;
      if (part < kWordsPerNominee)
        words[(thread >> groups.bits) * kWordsPerNominee + part] = sent | stamp;
      uint64_t word = 0;
      if (threadIdx.x < groups.count * kWordsPerNominee) {
        do word = words[threadIdx.x] ^ stamp;
        while (word >> 63);
      }
      const uint64_t next = __shfl_down_sync(kFullMask, word, 1);
      auto* halves = reinterpret_cast<ulonglong2*>(nominees[round % 2]);
      if (threadIdx.x % 4 == 0) halves[threadIdx.x / 2] = {word, next};
      if (threadIdx.x % 4 == 2)
        halves[threadIdx.x / 2] = {unsigned(word) | next << 32, word >> 32 | next >> 32 << 16};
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
#endif
  }
};

// All the nominees of a round. Lane i has those of the groups i and i + 32.
struct Election {
  struct Winner {
    SampleKey key;
    Point<float> point;
  };

  Nominee low, high;

  __device__ __forceinline__ Winner winner() const {
    const bool is_high = high.key > low.key;
    const SampleKey key = warp_max(is_high ? high.key : low.key);
    Point<float> point;
    for (int c = 0; c < 3; ++c)
      point.coords[c] = is_high ? high.point.coords[c] : low.point.coords[c];
    return {key, point.from_lane(~unsigned(key) % kWarpSize)};
  }
};

// A cluster of `blocks` blocks samples one cloud, and each thread holds `slots` points and their
// distances. Registers cannot be indexed by a variable, so shared memory has a copy of the points,
// from which a thread reads its farthest one. The copy leaves out slot 0, so that kMaxSlots fit on
// a GPU with 99 KB.
template <int MaxSlots, typename Batch>
__global__ __launch_bounds__(kThreads) void fps_kernel(const float* rows, int num_dims, Batch batch,
                                                       int slots, int blocks, int* samples,
                                                       int64_t first_cloud, uint64_t* words) {
  extern __shared__ float4 memory[];
  Mailboxes& mailboxes = *reinterpret_cast<Mailboxes*>(memory);
  auto* copies = reinterpret_cast<Point<float>*>(&mailboxes + 1);
  const auto [first_row, first_sample, count, num_samples, tie_break] =
      batch.job(first_cloud + blockIdx.x / blocks);
  if (words) words += (first_cloud + blockIdx.x / blocks) * 2 * kThreads;
  if constexpr (Batch::kIsRagged) {
    if (num_samples == 0) return;
    slots = ceil_div<int>(tie_break.positions(), blocks * kThreads);
  }
  const int thread = blockIdx.x % blocks * kThreads + threadIdx.x, lane = lane_id();
  rows += first_row * num_dims, samples += first_sample;
  const Groups groups(blocks);
  Point<float> points[MaxSlots];
  float min_distance[MaxSlots];
#pragma unroll
  for (int slot = 0; slot < MaxSlots; ++slot) {
    const unsigned position = groups.position_of(groups.ticket_of(thread, slot));
    const unsigned index = slot < slots ? tie_break.index_at(position) : ~0u;
    points[slot] = Point<float>::read(rows, index < count ? index : 0, num_dims);
    // Unused slots and non-finite points get the distance 0, so they never beat the first point.
    min_distance[slot] = index < count && points[slot].is_finite() ? INFINITY : 0;
    if (slot > 0 && slot < slots) copies[(slot - 1) * kThreads + threadIdx.x] = points[slot];
  }
  mailboxes.init(words ? 1 : blocks);

  const auto for_each_slot = [&](auto body) {
#pragma unroll
    for (int slot = 0; slot < MaxSlots; ++slot) {
      if (slot && slot % kSlotsAtOnce == 0 && slot >= slots) break;
      body(slot);
    }
  };
  const auto apply = [&](const Point<float>& sample) {
    for_each_slot([&](int slot) {
      min_distance[slot] = fminf(min_distance[slot], squared_distance(points[slot], sample));
    });
  };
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
    Point<float> own_best = points[0];
    if (best_slot > 0) own_best = copies[(best_slot - 1) * kThreads + threadIdx.x];
    const SampleKey own_key = key_of(farthest, ~groups.ticket_of(thread, best_slot));
    const SampleKey best_key = groups.group_max(own_key);
    // The runner-up's slot is not known. If it ties, it comes after the best one's.
    const SampleKey next_key =
        key_of(runner_up, runner_up == farthest ? ~groups.ticket_of(thread, best_slot + 1) : ~0u);
    mailboxes.exchange(blocks, round, groups, thread,
                       {best_key, warp_max(own_key == best_key ? next_key : own_key),
                        own_best.from_lane(groups.lane_of(~unsigned(best_key)))},
                       words);

    const Nominee* nominees = mailboxes.nominees[round % 2];
    Election election{nominees[lane], nominees[lane + kWarpSize]};
    Election::Winner winner = election.winner();
    // The bound also keeps a point at distance 0 from winning.
    const SampleKey bound =
        max(warp_max(max(election.low.bound, election.high.bound)), key_of(0, ~0u));
    if (distance_of(winner.key) == 0) break;
    do {
      if (thread == 0) samples[taken] = ~unsigned(winner.key);
      const Point<float> sample = winner.point;
      election.low.apply(sample), election.high.apply(sample);
      winner = election.winner();
      apply(sample);
    } while (++taken < num_samples && winner.key > bound);
  }
  // The loop stored tickets, which now become indices. If it stopped because all distances were 0,
  // point 0 fills the rest.
  mailboxes.cluster_sync(words ? 1 : blocks);
  if (thread >= kThreads) return;
  for (int i = thread; i < num_samples; i += kThreads)
    samples[i] =
        i > 0 && i < taken ? tie_break.index_at(groups.position_of(__ldcg(samples + i))) : 0;
}

// How the clouds are spread over this GPU's blocks.
class Layout {
 public:
  explicit Layout(const Context& context)
      : max_slots(std::min<int>(
            kMaxSlots, (max_shared_bytes(context) - sizeof(Mailboxes)) / kBytesPerSlot + 1)),
        has_clusters_(compiled_architecture(context) >= 90 && !getenv("K_MAIL")),
        // Clusters cannot use every SM, so only seven eighths of them are counted.
        sms_(has_clusters_ ? sm_count(context) * 7 / 8 : sm_count(context)) {}

  // Returns how many blocks should share each of `clouds` clouds of `total_slots` times kThreads
  // positions, or 0 if they are too large.
  int blocks_for(int64_t clouds, int64_t total_slots) const {
    if (total_slots > max_slots * kLargestCluster) return 0;
    // If a thread's slots fit in one update, further blocks only add to the cost of an exchange.
    const int useful_blocks =
        total_slots > (has_clusters_ ? kSlotsAtOnce : 4 * kSlotsAtOnce) ? kLargestCluster : 1;
    return std::max(ceil_div(total_slots, max_slots),
                    std::min<int64_t>(sms_ / clouds, useful_blocks));
  }

  // Returns false if the GPU refuses to run a cloud's blocks at the same time.
  template <typename Kernel, typename Batch>
  bool try_run(const Context& context, Kernel kernel, const Tensor& points, Batch batch,
               int64_t clouds, int blocks, int slots, int* samples) const {
    Grid grid{0, kThreads, sizeof(Mailboxes) + (slots - 1) * kBytesPerSlot};
    grid.cluster = has_clusters_ ? blocks : 1, grid.is_cooperative = grid.cluster < blocks;
    Tensor words = Tensor::dense(Dtype::int64, {clouds, 2, kThreads});
    if (grid.is_cooperative) context.allocate({&words}), fill_with_zeros(context, words);
    const int64_t at_once = grid.is_cooperative ? std::max(sms_ / blocks, 1) : clouds;
    for (int64_t first = 0; first < clouds; first += at_once) {
      grid.blocks = std::min(at_once, clouds - first) * blocks;
      if (!try_launch(context, kernel, grid, points.data<const float>(),
                      int(points.sizes[points.dims - 1]), batch, slots, blocks, samples, first,
                      grid.is_cooperative ? words.data<uint64_t>() : nullptr))
        return false;
    }
    return true;
  }

  const int max_slots;

 private:
  static constexpr int kBytesPerSlot = kThreads * sizeof(Point<float>);
  bool has_clusters_;
  int sms_;
};

// Runs the kernel and returns true, or returns false if the clouds are too large for it or
// the launch is refused.
inline bool run(const Context& context, const Tensor& cloud, const Tensor& samples) {
  const EqualBatch batch(cloud.sizes[1], samples.sizes[1]);
  const int64_t total_slots = ceil_div(batch.tie_break.positions(), kThreads);
  const Layout layout(context);
  const int blocks = layout.blocks_for(cloud.sizes[0], total_slots);
  if (blocks == 0) return false;
  const int slots = ceil_div(total_slots, blocks);
  return layout.try_run(context,
                        slots <= 8 ? fps_kernel<8, EqualBatch> : fps_kernel<kMaxSlots, EqualBatch>,
                        cloud, batch, cloud.sizes[0], blocks, slots, samples.data<int>());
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
  const bool has_run = layout.try_run(context, fps_kernel<kMaxSlots, RaggedBatch>, points, batch,
                                      batch.clouds.count, blocks, slots, samples);
  return has_run ? batch.max_count : 0;
}

}  // namespace cvops::cuda::fps_registers
