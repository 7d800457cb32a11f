// Greedy non-maximum suppression (NMS) on CUDA. The candidates are taken by descending score in
// chunks of 1,024, so memory is linear in their number and there is no N x N mask. Each chunk takes
// two launches. `test_chunk` tests the chunk against the boxes kept so far and against itself, in
// parallel. `resolve_chunk` then decides which candidates are kept, and appends them. Both return
// immediately if enough boxes are already kept.
//
// With classes, the kept boxes are stored in hash buckets by label, and a candidate is tested only
// against its own bucket.
#include <algorithm>

#include "cuda/boxes/float32.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {
namespace {

using namespace boxes;

// A chunk is as large as the largest thread block, because resolve_chunk has a thread per
// candidate.
constexpr int kChunk = 1024, kWords = kChunk / kWarpSize, kThreads = 128;
// Testing this many groups of 32 kept boxes at once fills a large GPU.
constexpr int kMaxGroups = 256;
// Labels that are equal modulo kBuckets share a bucket.
constexpr int kBuckets = kThreads;

template <typename Box>
struct alignas(16) Candidate {
  Box box;
  int64_t label;
};

using Count = unsigned long long;

// Each bucket is a range of State::kept. `capacity` counts the candidates that fall in it, `start`
// is where its range begins, and `filled` counts the boxes kept in it so far.
struct Buckets {
  Count capacity[kBuckets], start[kBuckets], filled[kBuckets];
};

__device__ __forceinline__ int bucket_of(int64_t label) { return uint64_t(label) % kBuckets; }

struct alignas(16) Workspace {
  Buckets buckets;
  // For each candidate, this has a bit for each earlier candidate of the chunk that would suppress
  // it.
  unsigned suppressors[kWords][kChunk];
  int suppressed[kChunk];  // whether a box kept from an earlier chunk suppresses the candidate
  int64_t count;           // the number of boxes kept so far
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

// Counts the candidates in each bucket, which is the capacity that the bucket needs. Each thread
// takes one candidate, and each block builds its histogram in shared memory first.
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

// Each thread builds one candidate, in score order, so that a box's sine, cosine and bounding box
// are computed only once. The first threads also reset the workspace and compute where each bucket
// starts. `option` is the offset of axis-aligned boxes, or whether angles are clockwise.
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

// Returns a bit for each of up to 32 boxes that suppresses the candidate.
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
  // The exact tests are deferred to this loop, so that the lanes run theirs together instead of
  // diverging in the loop above.
  for (; possible; possible &= possible - 1) {
    const int i = __ffs(possible) - 1;
    suppressors |= unsigned(float32::suppresses(criterion, others[i].box, candidate.box)) << i;
  }
  return suppressors;
}

// The whole block tests one candidate against the kept boxes in its bucket.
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
        others[i].label == candidate.label &&
        float32::suppresses(criterion, others[i].box, candidate.box)) {
      s.work->suppressed[position] = 1;
      return;
    }
  }
}

// Runs all the IoU tests for the chunk that starts at `first`. A thread tests one candidate against
// groups of 32 boxes. For blockIdx.y below kWords, the group is part of the chunk itself, and the
// result is one word of `suppressors`. The other blocks divide the kept boxes among them and set
// `suppressed`. With classes, each of those blocks takes one candidate instead.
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

// One block, with a thread per candidate, decides which of the chunk are kept. A candidate is kept
// if no earlier kept candidate suppresses it. The block applies that rule to all candidates at once
// until nothing changes. Each iteration makes at least one more candidate final, and real chains of
// suppression are only a few boxes long. A prefix count of the kept candidates then gives their
// positions in the output.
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

  // This counts the chunk's kept candidates in this warp and the earlier ones.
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
    if (classes && groups) groups = kThreads;  // This gives one block to each candidate.
    launch(context, test_chunk<Box>, {kChunk / kThreads, kThreads, 0, kWords + groups}, state,
           criterion, first);
    launch(context, resolve_chunk<Box>, {1, kChunk}, state, first);
  }
  int64_t count;
  copy_to_host(context, &count, state.count, sizeof(count));
  return count;
}

// `boxes` is (N, 4, 5 or 8) and `classes` is (N). `order` is (M), and lists the indices of the
// candidates by descending score. All are contiguous. The indices of the kept boxes go to `kept`,
// whose length limits them, and `count` is their number. Reading `count` is the only
// synchronisation with the host.
CVOPS_KERNEL(nms, const Context& context, Arg<kFloat32Or64, 2> boxes, Arg<kInt64, 1> order,
             OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept, CriterionOptions options,
             int64_t& count) {
  with_box_type(boxes, [&](auto box) {
    const Criterion<float32::DeviceBox<decltype(box)>> criterion(options);
    count = suppress(context, boxes, order, classes, criterion, kept);
  });
}

}  // namespace
}  // namespace cvops::cuda
