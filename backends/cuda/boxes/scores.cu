// Sorts the scores for NMS on CUDA. A few thousand are ranked by comparing all pairs, which takes
// one launch and no barrier. More are radix-sorted.
#include "common/boxes/scores.h"
#include "cuda/core/each.cuh"
#include "cuda/core/sort.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

using namespace boxes;

constexpr int kScoresPerWarp = 4;
// An SM compares this many pairs in about the time of a radix sort.
constexpr int64_t kPairsPerSm = 1 << 20;

// A warp takes a few consecutive scores, and its lanes count the scores that come before each.
void rank_by_counting(const Context& context, const float* scores, int count, int64_t* order) {
  for_each(context, ceil_div(count, kScoresPerWarp) * kWarpSize, [=] __device__(int thread) {
    const int first = thread / kWarpSize * kScoresPerWarp;
    float own[kScoresPerWarp];
    int ranks[kScoresPerWarp] = {};
    for (int i = 0; i < kScoresPerWarp; ++i) own[i] = comparable(scores[min(first + i, count - 1)]);
    int other = lane_id();
#pragma unroll 8
    for (; other < first; other += kWarpSize) {
      const float score = comparable(__ldg(scores + other));
      for (int i = 0; i < kScoresPerWarp; ++i) ranks[i] += score >= own[i];
    }
    if (other < count) {  // Only here can a lane meet the warp's own scores.
      const float score = comparable(__ldg(scores + other));
      for (int i = 0; i < kScoresPerWarp; ++i)
        ranks[i] += other < first + i ? score >= own[i] : score > own[i];
    }
#pragma unroll 8
    for (other += kWarpSize; other < count; other += kWarpSize) {
      const float score = __ldg(scores + other);
      for (int i = 0; i < kScoresPerWarp; ++i) ranks[i] += score > own[i];
    }
    for (int i = 0; i < kScoresPerWarp; ++i) {
      const int rank = warp_reduce_sum(ranks[i]);
      if (lane_id() == 0 && first + i < count) order[rank] = first + i;
    }
  });
}

// Sorts by 32 bits of the keys at a time, the lower ones first.
template <typename A>
void rank_by_radix_sort(const Context& context, const A* scores, int64_t count, int64_t* order) {
  RadixSorter pairs(context, count);
  for (int shift = 0; shift < 8 * int(sizeof(A)); shift += 32) {
    for_each(context, count, [=, keys = pairs.keys, rows = pairs.values] __device__(int64_t rank) {
      if (shift == 0) rows[rank] = rank;
      keys[rank] = descending_key(scores[rows[rank]]) >> shift;
    });
    pairs.sort(context, 32);
  }
  for_each(context, count,
           [=, rows = pairs.values] __device__(int64_t rank) { order[rank] = rows[rank]; });
}

// The scores that pass are at the front of the order, so one thread is at their boundary.
template <typename A>
int64_t count_above(const Context& context, const A* scores, const int64_t* order, int64_t count,
                    A threshold) {
  Tensor scratch = Tensor::dense(Dtype::int64, {1});
  context.allocate({&scratch});
  for_each(context, count + 1, [=, result = scratch.data<int64_t>()] __device__(int64_t rank) {
    const auto passes = [&](int64_t i) { return i < count && scores[order[i]] > threshold; };
    if ((rank == 0 || passes(rank - 1)) && !passes(rank)) *result = rank;
  });
  int64_t passing;
  copy_to_host(context, &passing, scratch.address, sizeof(passing));
  return passing;
}

// Lists the indices of `scores` (N) in `order` (N), as common/boxes/scores.h defines it. Both are
// contiguous. If `threshold` is positive, only the scores above it are candidates, and the kernel
// synchronises to count them.
CVOPS_KERNEL(sort_scores, const Context& context, Arg<kFloat32Or64, 1> scores, Arg<kInt64, 1> order,
             double threshold, int64_t& candidates) {
  const int64_t count = candidates = scores.numel();
  if (count == 0) return;
  dispatch_working_type(scores.dtype, [&](auto number) {
    using A = decltype(number);
    if (sizeof(A) == 4 && count <= kPairsPerSm * sm_count(context) / count) {
      rank_by_counting(context, scores.data<float>(), count, order.data<int64_t>());
    } else {
      rank_by_radix_sort(context, scores.data<A>(), count, order.data<int64_t>());
    }
    if (threshold > 0)
      candidates =
          count_above<A>(context, scores.data<A>(), order.data<int64_t>(), count, threshold);
  });
}

}  // namespace
}  // namespace cvops::cuda
