// The CPU's part of common/segments/kernels.h: a counting sort, and the loop of tasks.
#include "cpu/segments/unsorted.h"

// This header needs the names that the one above defines.
#include "common/segments/passes.h"

namespace cvops::cpu {
namespace {

const int* sort_by_group(const Context& context, const Tensor& index, int64_t count,
                         Tensor& offsets) {
  const int rows = index.sizes[0];
  Tensor sorted = Tensor::dense(Dtype::int32, {rows + kPrefetchDistance});
  offsets = Tensor::dense(Dtype::int32, {count + 3});
  context.allocate({&sorted, &offsets});
  const auto group_of = [groups = Indices(index), count](int row)
                            CVOPS_INLINE_LAMBDA { return std::min<uint64_t>(groups[row], count); };
  // Each group's size is counted two entries late. After the scan its start is then one entry late,
  // and advancing that to its end leaves the next group's start in the right place.
  int *starts = offsets.data<int>(), *order = sorted.data<int>();
  std::fill_n(starts, count + 3, 0);
  for (int row = 0; row < rows; ++row) ++starts[group_of(row) + 2];
  inclusive_scan(context, starts, count + 3);
  for (int row = 0; row < rows; ++row) order[starts[group_of(row) + 1]++] = row;
  std::fill_n(order + rows, kPrefetchDistance, 0);
  return order;
}

// Runs the items [first, last) of a round for one entry of the batch. A task is found once for all
// its packs.
template <typename Round>
CVOPS_NOINLINE void run_items(const Round& round, int64_t b, int first, int last,
                              int64_t first_pack, int64_t last_pack) {
  const Round job = round;  // The compiler can see that no store aliases a local copy's members.
  for (int item = first; item < last; ++item) {
    if (const Task task = job.find(item); !task.is_idle) {
      for (int64_t pack = first_pack; pack < last_pack; ++pack) job.run(task, b, pack);
    }
  }
}

constexpr int kMaxBlock = 256;  // the most items that a thread takes at a time

// With a few rows of one pack, as in coordinates and labels, most of the time would go to
// mispredicting where each segment ends. So segments of the same length are run together.
template <typename Pass>
CVOPS_NOINLINE void run_narrow_segments(const FirstRound<Pass>& round, int64_t b, int first,
                                        int last) {
  constexpr int kLengths = 16;  // The last list also takes all longer segments.
  FirstRound<Pass> job = round;
  job.segments.order = nullptr;  // It is null already, but now the compiler knows.
  int counts[kLengths] = {};
  uint8_t lists[kLengths][kMaxBlock];
  for (int segment = first; segment < last; ++segment) {
    const Task task = job.short_segment(segment);
    const int list = std::min(task.end - task.begin, kLengths - 1);
    lists[list][counts[list]++] = segment - first;
  }
  for (int list = 0; list < kLengths; ++list) {
    for (int i = 0; i < counts[list]; ++i) {
      if (const Task task = job.short_segment(first + lists[list][i]); !task.is_idle)
        job.run(task, b, 0);
    }
  }
}

template <typename Round>
void run_block(const Round& round, int64_t b, int first, int last, int64_t first_pack,
               int64_t last_pack) {
  if constexpr (Round::kHasShortSegments) {
    if (round.packs == 1 && !round.segments.order && first >= round.chunk_items)
      return run_narrow_segments(round, b, first - round.chunk_items, last - round.chunk_items);
  }
  run_items(round, b, first, last, first_pack, last_pack);
}

struct Team {
  const Context& context;

  // Each call of for_each_task already waits for its threads.
  void sync() const {}

  // Threads take blocks of items as they become free, since tasks differ in length.
  template <typename Job>
  void for_each_task(int64_t batch, int items, int64_t packs, const Job& job) const {
    constexpr int kWorkPerTask = 256;
    const int64_t tasks = batch * items;
    const int64_t block = std::clamp<int64_t>(tasks / (16 * context.threads), 1, kMaxBlock);
    parallel_region(context, ceil_div(tasks, block), packs, tasks * packs * kWorkPerTask,
                    [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t number, int64_t first_pack, int64_t last_pack) {
        const int64_t end = std::min((number + 1) * block, tasks);
        for (int64_t task = number * block; task < end;) {
          const int first = task % items, last = std::min<int64_t>(items, first + end - task);
          run_block(job, task / items, first, last, first_pack, last_pack);
          task += last - first;
        }
      });
    });
  }
};

template <typename Pass>
void run_pass(const Context& context, const Segments& segments, const Pass& pass) {
  uint64_t longest = 0;
  for (int64_t i = 0; i < segments.count; ++i) longest = max_of(longest, segments.length(i));
  if (!segments.are_valid(longest)) reject("the offsets fall, or leave the rows");
  Plan<Pass> plan(segments, pass);
  Tensor no_scratch;
  if (longest > kChunk) plan.allocate(context, &no_scratch);
  run_rounds(Team{context}, plan, longest);
}

// A sum waits only for memory, which is faster when more of a row is read at a time.
void run_pass(const Context& context, const Segments& segments,
              const Sum<VectorLanes<float>>& sum) {
  if (segments.channels % WideLanes::kChannels)
    return run_pass<Sum<VectorLanes<float>>>(context, segments, sum);
  run_pass(context, segments, Sum<WideLanes>{sum.input, sum.output, sum.is_mean});
}

}  // namespace
}  // namespace cvops::cpu

#include "common/segments/kernels.h"
