// Greedy suppression, a chunk of candidates at a time, in memory that is linear in their number.
// `screen` tests the chunk against the boxes kept before it and against itself, all in parallel.
// `settle` then finds which stay, and appends them. Both return at once when enough are kept.
// With classes, the kept boxes lie on shelves by label, and a candidate meets only its own shelf.
#include <algorithm>

#include "common/boxes/geometry.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

using namespace boxes;

// The largest block, which has a thread for each candidate.
constexpr int kChunk = 1024, kWords = kChunk / kWarpSize, kThreads = 128;
// With this many groups of kept boxes at once, the screen fills a large GPU.
constexpr int kMaxGroups = 256;
// Labels share a shelf if they are equal modulo this.
constexpr int kBuckets = kThreads;

template <typename Box>
struct alignas(16) Candidate {
  Box box;
  int64_t label;
};

using Count = unsigned long long;

struct Buckets {
  Count capacity[kBuckets], start[kBuckets], filled[kBuckets];
};

__device__ __forceinline__ int bucket_of(int64_t label) { return uint64_t(label) % kBuckets; }

struct alignas(16) Workspace {
  Buckets buckets;
  unsigned suppressors[kWords]
                      [kChunk];  // for each candidate, a bit for each earlier one of the chunk
  int suppressed[kChunk];        // by a box that was kept before
  int64_t count;                 // of the kept boxes
};

template <typename Box>
struct State {
  Workspace* work;
  Candidate<Box>*candidates, *kept;
  const int64_t* order;
  int64_t *kept_indices, *count;
  int64_t size, max_kept;
  bool has_classes;
};

// A shelf has room for all the candidates of its labels.
__global__ void count_buckets(Buckets* buckets, const int64_t* order, const int64_t* classes,
                              int64_t size) {
  __shared__ unsigned counts[kBuckets];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const int64_t position = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (position < size) atomicAdd(counts + bucket_of(classes[order[position]]), 1);
  __syncthreads();
  if (counts[threadIdx.x]) atomicAdd(buckets->capacity + threadIdx.x, Count(counts[threadIdx.x]));
}

template <typename Box>
__global__ void gather_candidates(const State<Box> s, const typename Box::A* boxes,
                                  const int64_t* classes, int option) {
  const int64_t position = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (position == 0) *s.count = 0;
  if (position < kChunk) s.work->suppressed[position] = 0;
  if (s.has_classes && position < kBuckets) {
    Buckets& buckets = s.work->buckets;
    Count start = 0;
    for (int i = 0; i < position; ++i) start += min(buckets.capacity[i], Count(s.max_kept));
    buckets.start[position] = start;
  }
  if (position >= s.size) return;
  const int64_t index = s.order[position];
  s.candidates[position] = {Box(boxes + index * Box::kColumns, option),
                            classes ? classes[index] : 0};
}

// A bit for each of up to 32 boxes that removes the candidate.
template <typename Box>
__device__ __forceinline__ unsigned suppressors_among(const Candidate<Box>* __restrict__ others,
                                                      int count, const Candidate<Box>& candidate,
                                                      const Criterion<Box>& criterion) {
  unsigned possible = 0, suppressors = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    possible |= unsigned(criterion.may_suppress(others[i].box.bounds, candidate.box.bounds) &
                         (others[i].label == candidate.label))
                << i;
  }
  // Put off, the exact tests of different lanes run side by side.
  for (; possible; possible &= possible - 1) {
    const int i = __ffs(possible) - 1;
    suppressors |= unsigned(criterion.suppresses(others[i].box, candidate.box)) << i;
  }
  return suppressors;
}

// The whole block tests one candidate against its shelf.
template <typename Box>
__device__ __forceinline__ void test_against_bucket(const State<Box>& s,
                                                    const Criterion<Box>& criterion, int64_t first,
                                                    int position) {
  if (first + position >= s.size) return;
  const Candidate<Box> candidate = s.candidates[first + position];
  const int bucket = bucket_of(candidate.label);
  const Candidate<Box>* others = s.kept + s.work->buckets.start[bucket];
  for (Count i = threadIdx.x, end = s.work->buckets.filled[bucket]; i < end; i += kThreads) {
    if (criterion.may_suppress(others[i].box.bounds, candidate.box.bounds) &&
        others[i].label == candidate.label && criterion.suppresses(others[i].box, candidate.box)) {
      s.work->suppressed[position] = 1;
      return;
    }
  }
}

// The first kWords slices of the grid take the chunk's own groups of 32, and the rest the kept
// boxes.
template <typename Box>
__global__ __launch_bounds__(kThreads) void test_chunk(const State<Box> s,
                                                       const Criterion<Box> criterion,
                                                       int64_t first) {
  const int position = blockIdx.x * kThreads + threadIdx.x, group = blockIdx.y;
  const int64_t count = *s.count;
  if (count >= s.max_kept) return;
  if (s.has_classes && group >= kWords)
    return test_against_bucket(s, criterion, first, (group - kWords) * gridDim.x + blockIdx.x);
  if (first + position >= s.size || (group < kWords && group > position / kWarpSize)) return;
  const Candidate<Box> candidate = s.candidates[first + position];
  if (group < kWords) {
    const Candidate<Box>* others = s.candidates + first + group * kWarpSize;
    s.work->suppressors[group][position] = suppressors_among(
        others, min(position - group * kWarpSize, kWarpSize), candidate, criterion);
    return;
  }
  for (int64_t i = (group - kWords) * kWarpSize; i < count; i += (gridDim.y - kWords) * kWarpSize) {
    if (suppressors_among(s.kept + i, min(count - i, int64_t(kWarpSize)), candidate, criterion)) {
      s.work->suppressed[position] = 1;
      return;
    }
  }
}

// A candidate stays if no earlier one that stays removes it. From any guess, each round of that
// rule settles at least one more; real chains are a few boxes long.
template <typename Box>
__global__ __launch_bounds__(kChunk) void resolve_chunk(const State<Box> s, int64_t first) {
  __shared__ unsigned keep_mask[kWords];
  const int position = threadIdx.x, warp = position / kWarpSize, lane = position % kWarpSize;
  const int64_t count = *s.count;
  if (count >= s.max_kept) return;
  const bool exists = first + position < s.size;
  unsigned suppressors[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    suppressors[i] = exists && i <= warp ? s.work->suppressors[i][position] : 0;
  const bool eligible = exists && !s.work->suppressed[position];
  s.work->suppressed[position] = 0;

  bool is_kept = eligible, changed;
  do {
    const unsigned word = __ballot_sync(kFullMask, is_kept);
    if (lane == 0) keep_mask[warp] = word;
    __syncthreads();
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) hits |= suppressors[i] & keep_mask[i];
    changed = is_kept != (eligible && !hits);
    is_kept ^= changed;
  } while (__syncthreads_or(changed));

  int through_warp = lane <= warp ? __popc(keep_mask[lane]) : 0;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    through_warp += __shfl_xor_sync(kFullMask, through_warp, distance);
  }
  const int64_t rank = count + through_warp - __popc(keep_mask[warp] >> lane);
  if (is_kept && rank < s.max_kept) {
    const Candidate<Box> candidate = s.candidates[first + position];
    Buckets& buckets = s.work->buckets;
    const int bucket = bucket_of(candidate.label);
    s.kept[s.has_classes ? buckets.start[bucket] + atomicAdd(buckets.filled + bucket, 1) : rank] =
        candidate;
    s.kept_indices[rank] = s.order[first + position];
  }
  if (position == kChunk - 1) *s.count = min(count + through_warp, s.max_kept);
}

template <typename Box>
int64_t suppress(const Context& context, const Tensor& boxes, const Tensor& order,
                 const Tensor& classes, const Criterion<Box>& criterion, const Tensor& kept) {
  const int64_t size = order.numel(), max_kept = kept.numel();
  const int64_t capacity = classes ? std::min(size, max_kept * kBuckets) : max_kept;
  Tensor workspace = Tensor::dense(Dtype::uint8, {sizeof(Workspace)});
  Tensor lists = Tensor::dense(Dtype::uint8, {size + capacity, sizeof(Candidate<Box>)});
  context.allocate({&workspace, &lists});
  Workspace* work = workspace.data<Workspace>();
  auto* candidates = lists.data<Candidate<Box>>();
  const State<Box> state{
      work,         candidates, candidates + size, order.data<int64_t>(), kept.data<int64_t>(),
      &work->count, size,       max_kept,          bool(classes)};
  if (classes) {
    check(cudaMemsetAsync(&work->buckets, 0, sizeof(Buckets), stream_of(context)));
    launch(context, count_buckets, {ceil_div(size, kThreads), kThreads}, &work->buckets,
           state.order, classes.data<const int64_t>(), size);
  }
  launch(context, gather_candidates<Box>,
         {ceil_div(std::max<int64_t>(size, kChunk), kThreads), kThreads}, state,
         boxes.data<const typename Box::A>(), classes.data<const int64_t>(), criterion.option);
  for (int64_t first = 0; first < size; first += kChunk) {
    int groups = std::min<int64_t>(ceil_div(std::min(first, max_kept), kWarpSize), kMaxGroups);
    if (classes && groups) groups = kThreads;  // a block for each candidate
    launch(context, test_chunk<Box>, {kChunk / kThreads, kThreads, 0, kWords + groups}, state,
           criterion, first);
    launch(context, resolve_chunk<Box>, {1, kChunk}, state, first);
  }
  int64_t count;
  copy_to_host(context, &count, state.count, sizeof(count));
  return count;
}

// `count` is how many of `kept` it filled. Reading it is the one synchronisation.
CVOPS_KERNEL(nms, const Context& context, Arg<kWideFloat, 2> boxes, Arg<kInt64, 1> order,
             OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept, CriterionOptions options,
             int64_t& count) {
  with_box_type(boxes, [&](auto box) {
    count = suppress(context, boxes, order, classes, Criterion<decltype(box)>(options), kept);
  });
}

}  // namespace
}  // namespace cvops::cuda
