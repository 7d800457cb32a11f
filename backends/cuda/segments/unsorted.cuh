// Sums and means by index with atomics, which spare them a sort, and their gradient.
#pragma once

#include "cuda/segments/lanes.cuh"
#include "cuda/segments/team.cuh"

// This header needs the names that those above define.
#include "common/segments/schedule.h"

namespace cvops::cuda {
namespace {

__device__ __forceinline__ void add_to(float* sums, Quad<float> values) {
  atomic_add(sums, values.lanes);
}

template <typename A>
__device__ __forceinline__ void add_to(A* sum, float value) {
  atomicAdd(sum, A(value));
}

// Shared memory has no vector atomics.
template <typename A, typename Values>
__device__ __forceinline__ void add_to_shared(A* sums, const Values& values) {
  for (int i = 0; i < sizeof(Values) / sizeof(float); ++i)
    atomicAdd(sums + i, A(reinterpret_cast<const float*>(&values)[i]));
}

// Atomics on one address run in turn, so a group with many rows would hold up the whole grid. Each
// block therefore keeps a few such groups' sums in shared memory, and adds them to the result once.
// A group has one possible slot, and the first to claim a slot keeps it.
template <typename Total>
struct HotGroups {
  static constexpr int kMaxSlots = 32, kTotals = 2048;

  int owners[kMaxSlots];  // -1 for a free slot
  Total totals[kTotals];  // (slots, columns)

  // There is no slot if not even one row fits.
  static int slots_for(int64_t columns) { return std::min<int64_t>(kTotals / columns, kMaxSlots); }

  // The hash separates groups at regular distances, such as the padding of each scene of a batch.
  __device__ __forceinline__ static int slot_of(int group, int slots) {
    return __umulhi(group * 0x9e3779b9u, slots);
  }

  __device__ __forceinline__ void clear() {
    if (threadIdx.x < kMaxSlots) owners[threadIdx.x] = -1;
    for (int i = threadIdx.x; i < kTotals; i += Team::kThreads) totals[i] = 0;
  }

  __device__ __forceinline__ bool holds(int slot, int group, bool claims) {
    const int owner = static_cast<volatile int*>(owners)[slot];
    if (owner >= 0 || !claims) return owner == group;
    const int earlier = atomicCAS(owners + slot, -1, group);
    return earlier < 0 || earlier == group;
  }

  __device__ __forceinline__ void flush(Total* sums, int slots, int columns) const {
    __syncthreads();
    CVOPS_NO_UNROLL for (int i = threadIdx.x; i < slots * columns; i += Team::kThreads) {
      const int64_t group = owners[i / columns];
      if (group >= 0) atomicAdd(sums + group * columns + i % columns, totals[i]);
    }
  }
};

// A sum is kept in float32. A mean is kept in float64, which large map coordinates need, and has an
// extra column that counts the rows. For three channels, a row then adds to one 32-byte sector.
template <typename L, bool IsMean>
struct AtomicSum {
  using T = typename L::Stored;
  using Values = typename L::Values;
  using Total = std::conditional_t<IsMean, double, float>;
  static constexpr bool kSumsAreOutput = std::is_same_v<T, Total>;
  static constexpr int kRowsPerThread = 8;

  GroupedShape shape;
  const T* input;
  Indices index;
  Total* sums;  // (batch, count, columns())
  T* output;
  int hot_slots;

  CVOPS_INLINE int64_t columns() const { return shape.channels + IsMean; }
  CVOPS_INLINE int64_t packs() const { return columns() / L::kChannels; }
  CVOPS_INLINE int runs() const { return ceil_div(shape.rows, kRowsPerThread); }

  __device__ __forceinline__ void run() const {
    using Zeros = std::conditional_t<L::kChannels == 4, float4, Total>;
    __shared__ HotGroups<Total> hot;
    hot.clear();
    Team::for_each(shape.batch * shape.count * packs(),
                   [&](int64_t i) { reinterpret_cast<Zeros*>(sums)[i] = Zeros{}; });
    Team::sync();
    Team::for_each(shape.batch, runs(), packs(), [&](int64_t b, int run, int64_t pack) {
      add_rows(b, run * kRowsPerThread, pack * L::kChannels, hot);
    });
    hot.flush(sums, hot_slots, columns());
    if constexpr (!kSumsAreOutput) {
      Team::sync();
      Team::for_each(shape.batch, shape.count, shape.channels / L::kChannels,
                     [&](int64_t b, int group, int64_t pack) {
        finish(b * shape.count + group, pack * L::kChannels);
      });
    }
  }

  // A thread first adds up its own rows of the same group. Such a repeat marks the group as hot.
  __device__ __forceinline__ void add_rows(int64_t b, int first, int64_t column,
                                           HotGroups<Total>& hot) const {
    const T* source = input + b * shape.rows * shape.channels + column;
    int groups[kRowsPerThread];
    Values values[kRowsPerThread];
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = min(first + i, shape.rows - 1);
      const int64_t group = index[row];
      const bool is_count = IsMean && column == shape.channels;
      values[i] = is_count ? Values(1) : L::load(source + row * shape.channels, L::kChannels);
      groups[i] = row == first + i ? group : -1;
      // A bad index makes the first group NaN.
      if (group < -1 || group >= shape.count) groups[i] = 0, values[i] = NAN;
    }
    Total* target = sums + b * shape.count * columns() + column;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      bool repeats = false;
#pragma unroll
      for (int later = i + 1; later < kRowsPerThread; ++later) {
        if (groups[later] == groups[i])
          values[i] = values[i] + values[later], groups[later] = -1, repeats = true;
      }
      if (groups[i] < 0) continue;
      const int slot = hot.slot_of(groups[i], hot_slots);
      if (hot_slots && hot.holds(slot, groups[i], repeats)) {
        add_to_shared(hot.totals + slot * int(columns()) + int(column), values[i]);
      } else {
        add_to(target + groups[i] * columns(), values[i]);
      }
    }
  }

  __device__ __forceinline__ void finish(int64_t row, int64_t channel) const {
    const Total* totals = sums + row * columns();
    Values result =
        *reinterpret_cast<const std::conditional_t<IsMean, Total, Values>*>(totals + channel);
    if constexpr (IsMean) result /= fmaxf(totals[shape.channels], 1);
    L::store(output + row * shape.channels + channel, result, L::kChannels);
  }
};

template <typename L, bool IsMean>
void sum_atomically(const Context& context, const GroupedShape& shape, const Tensor& input,
                    const Tensor& index, const Tensor& output) {
  using Phases = AtomicSum<L, IsMean>;
  using T = typename L::Stored;
  Tensor sums = output;
  if (!Phases::kSumsAreOutput) {
    sums = Tensor::dense(IsMean ? Dtype::float64 : Dtype::float32,
                         {shape.batch, shape.count, shape.channels + IsMean});
    context.allocate({&sums});
  }
  using Total = typename Phases::Total;
  // In a batch the atomics already spread over its entries.
  const int hot_slots = shape.batch > 1 ? 0 : HotGroups<Total>::slots_for(shape.channels + IsMean);
  const Phases phases{
      shape, input.data<T>(), Indices(index), sums.data<Total>(), output.data<T>(), hot_slots};
  const int64_t tasks = shape.batch * std::max(phases.runs(), shape.count) * phases.packs();
  launch_team(context, Team::blocks_for(context, tasks), phases);
}

bool sum_without_sorting(const Context& context, const GroupedShape& shape, const Tensor& input,
                         const Tensor& index, const Tensor& output, bool is_mean,
                         bool deterministic) {
  // The atomics of large groups would wait for each other, and those of wide means are slow.
  constexpr int kMaxAverageSize = 1024, kMaxMeanChannels = 4;
  if (deterministic || size_of(input.dtype) == 8 || output.numel() == 0) return false;
  if (shape.rows / shape.count > kMaxAverageSize) return false;
  if (is_mean) {
    if (input.dtype != Dtype::float32 || shape.channels > kMaxMeanChannels) return false;
    sum_atomically<ScalarLanes<float>, true>(context, shape, input, index, output);
    return true;
  }
  dispatch_lanes(input.dtype, shape.channels, [&](auto lanes) {
    if constexpr (std::is_same_v<typename decltype(lanes)::Scalar, float>)
      sum_atomically<decltype(lanes), false>(context, shape, input, index, output);
  });
  return true;
}

// Gives each row its group's gradient, which for a mean is divided by the group's size.
template <typename L>
struct RepeatByIndex {
  using T = typename L::Stored;

  GroupedShape shape;
  const T* grad;
  Indices index;
  int* sizes;  // null for a sum
  T* grad_input;

  __device__ __forceinline__ int group_of(int64_t row) const {
    const int64_t group = row < shape.rows ? index[row] : -1;
    return uint64_t(group) < uint64_t(shape.count) ? group : -1;
  }

  __device__ __forceinline__ void run() const {
    if (sizes) count_rows();
    Team::for_each(shape.batch, shape.rows, shape.channels / L::kChannels,
                   [&](int64_t b, int row, int64_t pack) {
      const int64_t channel = pack * L::kChannels;
      typename L::Values share{};
      if (const int group = group_of(row); group >= 0) {
        share = L::load(grad + (b * shape.count + group) * shape.channels + channel, L::kChannels);
        if (sizes) share = share / typename L::Scalar(sizes[group]);
      }
      L::store(grad_input + (b * shape.rows + row) * shape.channels + channel, share, L::kChannels);
    });
  }

  // Of a warp's lanes that have the same group, the last one counts them all.
  __device__ __forceinline__ void count_rows() const {
    Team::for_each(shape.count, [&](int64_t group) { sizes[group] = 0; });
    Team::sync();
    Team::for_each(ceil_div(shape.rows, kWarpSize) * kWarpSize, [&](int64_t row) {
      const int group = group_of(row);
      const unsigned peers = __match_any_sync(kFullMask, group);
      if (group >= 0 && peers >> lane_id() == 1) atomicAdd(sizes + group, __popc(peers));
    });
    Team::sync();
  }
};

void repeat_by_index(const Context& context, const GroupedShape& shape, const Tensor& grad,
                     const Tensor& index, const Tensor& grad_input, bool is_mean) {
  Tensor sizes;
  if (is_mean) sizes = Tensor::dense(Dtype::int32, {shape.count}), context.allocate({&sizes});
  dispatch_lanes(grad.dtype, shape.channels, [&](auto lanes) {
    using L = decltype(lanes);
    using T = typename L::Stored;
    const int64_t tasks = std::max(grad_input.numel() / L::kChannels, sizes.numel());
    launch_team(context, Team::blocks_for(context, tasks),
                RepeatByIndex<L>{shape, grad.data<T>(), Indices(index), sizes.data<int>(),
                                 grad_input.data<T>()});
  });
}

}  // namespace
}  // namespace cvops::cuda
