// CUDA's part of common/segments/kernels.h: a radix sort, and a kernel that runs all rounds of a
// pass.
#include "cuda/segments/unsorted.cuh"

namespace cvops::cuda {
namespace {

// A bad index sorts last, behind the rows in no group. It then makes the first offset bad.
const int* sort_by_group(const Context& context, const Tensor& index, int64_t count,
                         Tensor& offsets) {
  const int rows = index.sizes[0];
  offsets = Tensor::dense(Dtype::int32, {count + 1});
  context.allocate({&offsets});
  RadixSorter pairs(context, rows);
  for_each(context, rows,
           [=, groups = Indices(index), keys = pairs.keys,
            order = pairs.values] __device__(int64_t row) {
    const int64_t group = groups[row];
    keys[row] = group == -1 ? count : group < 0 || group >= count ? count + 1 : group;
    order[row] = row;
  });
  pairs.sort(context, bits_for(count + 1));
  for_each(context, count + 1,
           [=, keys = pairs.keys, starts = offsets.data<int>()] __device__(int64_t group) {
    int low = 0;
    for (int high = rows; low < high;) {
      const int middle = low + (high - low) / 2;
      const bool is_before = keys[middle] < group;
      low = is_before ? middle + 1 : low, high = is_before ? high : middle;
    }
    starts[group] = group == 0 && rows > 0 && keys[rows - 1] > count ? -1 : low;
  });
  return pairs.values;
}

template <typename Pass>
struct AllRounds {
  using T = typename Pass::T;

  Plan<Pass> plan;
  unsigned* longest_of_blocks;

  __device__ __forceinline__ void run() const {
    const Segments& all = plan.segments;
    unsigned longest = 0;
    Team::for_each(all.count, [&](int64_t segment) {
      longest = max(longest, unsigned(min_of<uint64_t>(all.length(segment), UINT_MAX)));
    });
    longest = Team::maximum(longest, longest_of_blocks);
    all.are_valid(longest) ? run_rounds(Team{}, plan, longest) : mark_as_bad();
  }

  // Floats become NaN, integers 0, and the winners' rows -1.
  __device__ __forceinline__ void mark_as_bad() const {
    const Segments& all = plan.segments;
    const Pass& pass = plan.pass;
    T* values = pass.by_row ? pass.by_row : pass.output;
    Team::for_each(all.batch * (pass.by_row ? all.rows : all.count) * all.channels, [&](int64_t i) {
      if (values) values[i] = T(std::is_integral_v<T> ? 0 : NAN);
      if (pass.winners) pass.winners[i] = -1;
    });
  }
};

template <typename Pass>
void run_pass(const Context& context, const Segments& segments, const Pass& pass) {
  Plan<Pass> plan(segments, pass);
  const int64_t tasks = segments.batch * (plan.chunks + segments.count) * plan.packs;
  if (tasks == 0) return;
  const int blocks = Team::blocks_for(context, tasks);
  Tensor longest_of_blocks = Tensor::dense(Dtype::int32, {blocks});
  plan.allocate(context, &longest_of_blocks);
  launch_team(context, blocks, AllRounds<Pass>{plan, longest_of_blocks.data<unsigned>()});
}

}  // namespace
}  // namespace cvops::cuda

#include "common/segments/kernels.h"
