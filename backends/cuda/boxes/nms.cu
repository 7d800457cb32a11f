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
constexpr int kShelves = kThreads;

template <typename Box>
struct alignas(16) Candidate {
  Box box;
  int64_t label;
};

using Count = unsigned long long;

struct Shelves {
  Count room[kShelves], start[kShelves], filled[kShelves];
};

__device__ __forceinline__ int shelf_of(int64_t label) { return uint64_t(label) % kShelves; }

struct alignas(16) Workspace {
  Shelves shelves;
  unsigned removers[kWords][kChunk];  // for each candidate, a bit for each earlier one of the chunk
  int removed[kChunk];                // by a box that was kept before
  int64_t count;                      // of the kept boxes
};

template <typename Box>
struct State {
  Workspace* work;
  Candidate<Box>*candidates, *kept;
  const int64_t* order;
  int64_t *kept_indices, *count;
  int64_t size, most;
  bool shelved;
};

// A shelf has room for all the candidates of its labels.
__global__ void measure_shelves(Shelves* shelves, const int64_t* order, const int64_t* classes,
                                int64_t size) {
  __shared__ unsigned counts[kShelves];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const int64_t place = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (place < size) atomicAdd(counts + shelf_of(classes[order[place]]), 1);
  __syncthreads();
  if (counts[threadIdx.x]) atomicAdd(shelves->room + threadIdx.x, Count(counts[threadIdx.x]));
}

template <typename Box>
__global__ void line_up(const State<Box> s, const typename Box::A* boxes, const int64_t* classes,
                        int option) {
  const int64_t place = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (place == 0) *s.count = 0;
  if (place < kChunk) s.work->removed[place] = 0;
  if (s.shelved && place < kShelves) {
    Shelves& shelves = s.work->shelves;
    Count start = 0;
    for (int i = 0; i < place; ++i) start += min(shelves.room[i], Count(s.most));
    shelves.start[place] = start;
  }
  if (place >= s.size) return;
  const int64_t index = s.order[place];
  s.candidates[place] = {Box(boxes + index * Box::kColumns, option), classes ? classes[index] : 0};
}

// A bit for each of up to 32 boxes that removes the candidate.
template <typename Box>
__device__ __forceinline__ unsigned removers_among(const Candidate<Box>* __restrict__ others,
                                                   int count, const Candidate<Box>& own,
                                                   const Criterion<Box>& criterion) {
  unsigned suspects = 0, removers = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    suspects |= unsigned(criterion.may_hold(others[i].box.bounds, own.box.bounds) &
                         (others[i].label == own.label))
                << i;
  }
  // Put off, the exact tests of different lanes run side by side.
  for (; suspects; suspects &= suspects - 1) {
    const int i = __ffs(suspects) - 1;
    removers |= unsigned(criterion.holds(others[i].box, own.box)) << i;
  }
  return removers;
}

// The whole block tests one candidate against its shelf.
template <typename Box>
__device__ __forceinline__ void meet_shelf(const State<Box>& s, const Criterion<Box>& criterion,
                                           int64_t first, int place) {
  if (first + place >= s.size) return;
  const Candidate<Box> own = s.candidates[first + place];
  const int shelf = shelf_of(own.label);
  const Candidate<Box>* others = s.kept + s.work->shelves.start[shelf];
  for (Count i = threadIdx.x, end = s.work->shelves.filled[shelf]; i < end; i += kThreads) {
    if (criterion.may_hold(others[i].box.bounds, own.box.bounds) && others[i].label == own.label &&
        criterion.holds(others[i].box, own.box)) {
      s.work->removed[place] = 1;
      return;
    }
  }
}

// The first kWords slices of the grid take the chunk's own groups of 32, and the rest the kept
// boxes.
template <typename Box>
__global__ __launch_bounds__(kThreads) void screen(const State<Box> s,
                                                   const Criterion<Box> criterion, int64_t first) {
  const int place = blockIdx.x * kThreads + threadIdx.x, group = blockIdx.y;
  const int64_t count = *s.count;
  if (count >= s.most) return;
  if (s.shelved && group >= kWords)
    return meet_shelf(s, criterion, first, (group - kWords) * gridDim.x + blockIdx.x);
  if (first + place >= s.size || (group < kWords && group > place / kWarpSize)) return;
  const Candidate<Box> own = s.candidates[first + place];
  if (group < kWords) {
    const Candidate<Box>* others = s.candidates + first + group * kWarpSize;
    s.work->removers[group][place] =
        removers_among(others, min(place - group * kWarpSize, kWarpSize), own, criterion);
    return;
  }
  for (int64_t i = (group - kWords) * kWarpSize; i < count; i += (gridDim.y - kWords) * kWarpSize) {
    if (removers_among(s.kept + i, min(count - i, int64_t(kWarpSize)), own, criterion)) {
      s.work->removed[place] = 1;
      return;
    }
  }
}

// A candidate stays if no earlier one that stays removes it. From any guess, each round of that
// rule settles at least one more; real chains are a few boxes long.
template <typename Box>
__global__ __launch_bounds__(kChunk) void settle(const State<Box> s, int64_t first) {
  __shared__ unsigned staying[kWords];
  const int place = threadIdx.x, warp = place / kWarpSize, lane = place % kWarpSize;
  const int64_t count = *s.count;
  if (count >= s.most) return;
  const bool exists = first + place < s.size;
  unsigned removers[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    removers[i] = exists && i <= warp ? s.work->removers[i][place] : 0;
  const bool eligible = exists && !s.work->removed[place];
  s.work->removed[place] = 0;

  bool stays = eligible, changed;
  do {
    const unsigned word = __ballot_sync(kFullMask, stays);
    if (lane == 0) staying[warp] = word;
    __syncthreads();
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) hits |= removers[i] & staying[i];
    changed = stays != (eligible && !hits);
    stays ^= changed;
  } while (__syncthreads_or(changed));

  int through_warp = lane <= warp ? __popc(staying[lane]) : 0;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    through_warp += __shfl_xor_sync(kFullMask, through_warp, distance);
  }
  const int64_t rank = count + through_warp - __popc(staying[warp] >> lane);
  if (stays && rank < s.most) {
    const Candidate<Box> own = s.candidates[first + place];
    Shelves& shelves = s.work->shelves;
    const int shelf = shelf_of(own.label);
    s.kept[s.shelved ? shelves.start[shelf] + atomicAdd(shelves.filled + shelf, 1) : rank] = own;
    s.kept_indices[rank] = s.order[first + place];
  }
  if (place == kChunk - 1) *s.count = min(count + through_warp, s.most);
}

template <typename Box>
int64_t suppress(const Context& context, const Tensor& boxes, const Tensor& order,
                 const Tensor& classes, const Criterion<Box>& criterion, const Tensor& kept) {
  const int64_t size = order.numel(), most = kept.numel();
  const int64_t room = classes ? std::min(size, most * kShelves) : most;
  Tensor workspace = Tensor::dense(Dtype::uint8, {sizeof(Workspace)});
  Tensor lists = Tensor::dense(Dtype::uint8, {size + room, sizeof(Candidate<Box>)});
  context.allocate({&workspace, &lists});
  Workspace* work = workspace.data<Workspace>();
  auto* candidates = lists.data<Candidate<Box>>();
  const State<Box> state{work,
                         candidates,
                         candidates + size,
                         order.data<int64_t>(),
                         kept.data<int64_t>(),
                         &work->count,
                         size,
                         most,
                         bool(classes)};
  if (classes) {
    check(cudaMemsetAsync(&work->shelves, 0, sizeof(Shelves), stream_of(context)));
    launch(context, measure_shelves, {ceil_div(size, kThreads), kThreads}, &work->shelves,
           state.order, classes.data<const int64_t>(), size);
  }
  launch(context, line_up<Box>, {ceil_div(std::max<int64_t>(size, kChunk), kThreads), kThreads},
         state, boxes.data<const typename Box::A>(), classes.data<const int64_t>(),
         criterion.option);
  for (int64_t first = 0; first < size; first += kChunk) {
    int groups = std::min<int64_t>(ceil_div(std::min(first, most), kWarpSize), kMaxGroups);
    if (classes && groups) groups = kThreads;  // a block for each candidate
    launch(context, screen<Box>, {kChunk / kThreads, kThreads, 0, kWords + groups}, state,
           criterion, first);
    launch(context, settle<Box>, {1, kChunk}, state, first);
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
