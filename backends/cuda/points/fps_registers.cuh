// Farthest point sampling for float32 clouds of up to three dimensions that fit in the registers of
// up to eight thread blocks. The main loop then reads no points from global memory.
//
// An exchange between the warps costs several times what a sample does, so one exchange serves a
// round of samples. Each of up to 64 groups of lanes nominates its farthest point, and the warps
// agree on a bound for all other points. Every warp then samples among the nominees alone, for as
// long as the winner exceeds that bound. Distances only shrink, so no other point could have won.
//
// The points are dealt to the groups in rotation, in the order of TieBreak. So even where distances
// tie, as on a lattice, the next few samples are likely to be in different groups.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/points/fps_exchange.cuh"

namespace cvops::cuda::fps_registers {

// A slot is the registers for one point of a thread. Slots are updated kSlotsAtOnce at a time.
constexpr int kMaxSlots = 32, kSlotsAtOnce = 4;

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

// Each `blocks` blocks sample one cloud, and each thread holds `slots` points and their
// distances. Registers cannot be indexed by a variable, so shared memory has a copy of the points,
// from which a thread reads its farthest one. The copy leaves out slot 0, so that kMaxSlots fit on
// a GPU with 99 KB.
//
// Without the second launch bound, the compiler saves registers at the cost of a longer iteration.
template <int MaxSlots, typename Batch>
__global__ void __launch_bounds__(kThreads, MaxSlots < kMaxSlots ? 3 : 1)
    fps_kernel(const float* rows, int num_dims, Batch batch, Head head, int64_t first_cloud,
               int slots, int blocks, GlobalMailboxes* global_mailboxes, int* samples) {
  extern __shared__ float4 memory[];
  Mailboxes& mailboxes = *reinterpret_cast<Mailboxes*>(memory);
  auto* copies = reinterpret_cast<Point<float>*>(&mailboxes + 1);
  const int64_t cloud = first_cloud + blockIdx.x / blocks;
  const SamplingJob job = batch.job(cloud);
  const TieBreak tie_break = job.tie_break;
  const int count = job.count, num_samples = head.size(job);
  if constexpr (Batch::kIsRagged) {
    if (num_samples == 0) return;
    slots = ceil_div<int>(tie_break.positions(), blocks * kThreads);
  }
  const int thread = blockIdx.x % blocks * kThreads + threadIdx.x, lane = lane_id();
  rows += job.first_row * num_dims, samples += job.first_sample;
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
  mailboxes.init(blocks);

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
                       global_mailboxes + cloud);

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
  const int synced = mailboxes.sync(blocks);
  for (unsigned i = thread; thread < synced && i < num_samples; i += synced)
    samples[i] =
        i > 0 && i < taken ? tie_break.index_at(groups.position_of(__ldcg(samples + i))) : 0;
}

// How clouds of up to `positions` positions each are spread over this GPU's blocks.
class Layout {
 public:
  Layout(const Context& context, int64_t clouds, int64_t positions)
      : clouds_(clouds),
        has_clusters_(compiled_architecture(context) >= 90),
        // Clusters cannot use every SM, so only seven eighths of them are counted.
        sms_(has_clusters_ ? sm_count(context) * 7 / 8 : sm_count(context)) {
    max_slots = std::min<int>(kMaxSlots,
                              (max_shared_bytes(context) - sizeof(Mailboxes)) / kBytesPerSlot + 1);
    const int64_t total_slots = ceil_div(positions, kThreads);
    if (total_slots > max_slots * kMaxBlocks) return;
    // For a small cloud, the exchange between further blocks would cost more than they save.
    const int64_t useful_blocks =
        has_clusters_ ? (total_slots > kSlotsAtOnce ? kMaxBlocks : 1)
                      : (total_slots > 2 * kSlotsAtOnce ? total_slots / kSlotsAtOnce : 1);
    blocks = std::max(ceil_div(total_slots, max_slots),
                      std::min<int64_t>({sms_ / clouds, useful_blocks, kMaxBlocks}));
    slots = ceil_div(total_slots, blocks);
  }

  // Returns how many of a cloud's samples this kernel should take, which may be none or all. Here
  // every sample costs the same, whereas the kernel of rounds starts slowly and then overtakes.
  int max_samples(int64_t num_samples) const {
    if (blocks == 0) return 0;
    // These are measured. Costs are in units of the time that a slot adds to a sample.
    constexpr int kCostOfSample = 16, kCostOfGlobalMailboxes = 6, kCostOfHead = 8192;
    constexpr int kMinHead = 64, kHeadsToBreakEven = 6;
    static_assert(kCostOfHead / kCostOfSample <= Head::kMaxPartial);
    const int cost = kCostOfSample + slots + (is_cooperative() ? kCostOfGlobalMailboxes : 0);
    // With several blocks for each cloud, a batch may need more waves than in the other kernel.
    const int head =
        kCostOfHead / cost * ceil_div(clouds_, sms_) / ceil_div(clouds_ * blocks, sms_);
    if (std::min<int64_t>(num_samples, blocks * slots * kThreads) <= kHeadsToBreakEven * head)
      return INT_MAX;
    return head < kMinHead ? 0 : head;
  }

  // Returns `head`, or an empty one if the GPU refuses to run a cloud's blocks at the same time.
  template <typename Kernel, typename Batch>
  Head try_run(const Context& context, Kernel kernel, const Tensor& points, Batch batch, Head head,
               int* samples) const {
    if (head.max_samples == 0) return {};
    Grid grid{0, kThreads, sizeof(Mailboxes) + (slots - 1) * kBytesPerSlot};
    grid.cluster = has_clusters_ ? blocks : 1, grid.is_cooperative = is_cooperative();
    Tensor mailboxes = Tensor::dense(Dtype::uint8, {clouds_, sizeof(GlobalMailboxes)});
    if (grid.is_cooperative) context.allocate({&mailboxes}), fill_with_zeros(context, mailboxes);
    // All blocks of a cooperative launch must be resident, so a large batch takes several.
    const int64_t at_once = grid.is_cooperative ? std::max(sms_ / blocks, 1) : clouds_;
    for (int64_t first = 0; first < clouds_; first += at_once) {
      grid.blocks = std::min(at_once, clouds_ - first) * blocks;
      if (!try_launch(context, kernel, grid, points.data<const float>(),
                      int(points.sizes[points.dims - 1]), batch, head, first, slots, blocks,
                      mailboxes.data<GlobalMailboxes>(), samples))
        return {};
    }
    return head;
  }

  int max_slots, slots = 0, blocks = 0;  // There are no blocks if the clouds are too large.

 private:
  bool is_cooperative() const { return blocks > 1 && !has_clusters_; }

  static constexpr int kBytesPerSlot = kThreads * sizeof(Point<float>);
  int64_t clouds_;
  bool has_clusters_;
  int sms_;
};

// Takes the samples at which this kernel is the faster, and returns which those are.
inline Head run(const Context& context, const Tensor& cloud, const Tensor& samples) {
  const EqualBatch batch(cloud.sizes[1], samples.sizes[1]);
  const Layout layout(context, cloud.sizes[0], batch.tie_break.positions());
  return layout.try_run(
      context, layout.slots <= 8 ? fps_kernel<8, EqualBatch> : fps_kernel<kMaxSlots, EqualBatch>,
      cloud, batch, {batch.count, layout.max_samples(batch.num_samples)}, samples.data<int>());
}

// Does the same for a ragged batch. If its largest clouds are likely not to fit, it takes no
// samples, because the other kernel would have to wait for it.
inline Head run(const Context& context, const Tensor& points, RaggedBatch batch, int* samples) {
  // TieBreak rounds a cloud's positions up to a multiple of this.
  constexpr int kRounding = 1024;
  const auto positions_for = [](int64_t count) { return ceil_div(count, kRounding) * kRounding; };
  Layout layout(context, batch.clouds.count, positions_for(likely_max_count(batch.clouds)));
  const int max_samples = layout.max_samples(likely_max_count(batch.samples));
  if (max_samples == 0) return {};
  // A cloud uses only the slots that it needs, so there is room for the largest that may come.
  layout.slots = std::min<int64_t>(
      layout.max_slots, ceil_div(positions_for(batch.clouds.rows), layout.blocks * kThreads));
  const int max_count = layout.slots * layout.blocks * kThreads / kRounding * kRounding;
  return layout.try_run(context, fps_kernel<kMaxSlots, RaggedBatch>, points, batch,
                        {max_count, max_samples}, samples);
}

}  // namespace cvops::cuda::fps_registers
