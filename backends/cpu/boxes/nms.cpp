// Greedy non-maximum suppression (NMS) on the CPU. Threads take whole classes, which are
// independent. Within a class the boxes are visited by descending score. Each kept box finds the
// boxes that it may suppress in a k-d tree, so it is not compared with all of them.
#include <unordered_map>
#include <vector>

#include "common/boxes/candidates.h"
#include "common/boxes/scores.h"
#include "cpu/boxes/kd_tree.h"
#include "cpu/core/parallel.h"
#include "cpu/core/radix_sort.h"

namespace cvops::cpu {
namespace {

using namespace boxes;
using Ranks = std::vector<int64_t>;  // positions in `order`

// The rough cost of one box in multiply-adds, which decides whether to use threads.
constexpr int64_t kWorkPerBox = 512;
// How many boxes ahead of the current one to prefetch.
constexpr int kPrefetchDistance = 8;

template <typename A>
int64_t sort_candidates(const A* scores, int64_t count, double threshold, int64_t* order) {
  std::vector<KeyedRow> items;
  items.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    if (threshold <= 0 || scores[i] > A(threshold)) items.push_back({descending_key(scores[i]), i});
  }
  radix_sort(items, 8 * sizeof(A));
  for (const KeyedRow item : items) *order++ = item.row;
  return items.size();
}

// Lists the indices of `scores` (N) in `order` (N), as common/boxes/scores.h defines it. Both are
// contiguous. If `threshold` is positive, only the scores above it are candidates.
CVOPS_KERNEL(sort_scores, const Context& context, Arg<kFloat32Or64, 1> scores, Arg<kInt64, 1> order,
             double threshold, int64_t& candidates) {
  const auto sort = [&](const auto* values) {
    candidates = sort_candidates(values, scores.numel(), threshold, order.data<int64_t>());
  };
  scores.dtype == Dtype::float64 ? sort(scores.data<double>()) : sort(scores.data<float>());
}

std::vector<Ranks> ranks_by_class(const Tensor& order, const Tensor& classes) {
  std::vector<Ranks> groups;
  if (!classes) {
    Ranks& all = groups.emplace_back(order.numel());
    std::iota(all.begin(), all.end(), 0);
    return groups;
  }
  std::unordered_map<int64_t, size_t> group_of_label;
  for (int64_t rank = 0; rank < order.numel(); ++rank) {
    const int64_t label = classes.data<int64_t>()[order.data<int64_t>()[rank]];
    const size_t number = group_of_label.try_emplace(label, groups.size()).first->second;
    (number < groups.size() ? groups[number] : groups.emplace_back()).push_back(rank);
  }
  return groups;
}

// Runs NMS on one class, until it has kept `max_kept` boxes.
template <typename Box>
void suppress_class(KdTree<Box>& remaining, const Ranks& ranks, const Criterion<Box>& criterion,
                    int64_t max_kept, int64_t* keepers) {
  for (size_t i = 0; i < ranks.size() && max_kept > 0; ++i) {
    if (i + kPrefetchDistance < ranks.size())
      remaining.prefetch_near(remaining.slot_of(i + kPrefetchDistance));
    const int64_t slot = remaining.slot_of(i);
    if (!remaining.has(slot)) continue;
    remaining.remove(slot), keepers[ranks[i]] = ranks[i], --max_kept;
    remaining.for_each_near(remaining[slot], criterion, [&](int64_t other) {
      if (criterion.suppresses(remaining[slot], remaining[other]))
        remaining.remove(other), keepers[ranks[remaining.number_at(other)]] = ranks[i];
    });
  }
}

// `boxes` is (N, 4, 5 or 8) and `classes` is (N). `order` is (M), and lists the indices of the
// candidates by descending score. All are contiguous. The indices of the kept boxes go to `kept`,
// whose length limits them, and `count` is their number.
//
// `keepers` is (M). For each rank, it receives the rank of the first box that suppressed this one,
// or its own rank if it was kept. Once a class alone has filled `kept`, its remaining boxes get -1.
CVOPS_KERNEL(nms_with_keepers, const Context& context, Arg<kFloat32Or64, 2> boxes,
             Arg<kInt64, 1> order, OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept,
             Arg<kInt64, 1> keepers, CriterionOptions options, int64_t& count) {
  const std::vector<Ranks> groups = ranks_by_class(order, classes);
  const int64_t *indices = order.data<int64_t>(), size = order.numel(), max_kept = kept.numel();
  int64_t* keeper_at = keepers.data<int64_t>();
  std::fill_n(keeper_at, size, -1);
  size_t largest = 0;
  for (const Ranks& ranks : groups) largest = std::max(largest, ranks.size());
  with_box_type(boxes, [&](auto kind) {
    using Box = decltype(kind);
    const Criterion<Box> criterion(options);
    const auto* rows = boxes.data<typename Box::A>();
    parallel_region(context, groups.size(), 1, size * kWorkPerBox, [&](WorkQueue& queue) {
      KdTree<Box> remaining(largest);
      queue.for_each_range([&](int64_t group, int64_t, int64_t) {
        const Ranks& ranks = groups[group];
        remaining.fill(ranks.size(), [&](int64_t i) {
          return Box(rows + indices[ranks[i]] * Box::kColumns, criterion.option);
        });
        suppress_class(remaining, ranks, criterion, max_kept, keeper_at);
      });
    });
  });
  int64_t total = 0;
  for (int64_t rank = 0; rank < size && total < max_kept; ++rank) {
    kept.data<int64_t>()[total] = indices[rank];
    total += keeper_at[rank] == rank;
  }
  count = total;
}

// Takes the same arguments as nms_with_keepers, for callers that do not need `keepers`.
CVOPS_KERNEL(nms, const Context& context, Arg<kFloat32Or64, 2> boxes, Arg<kInt64, 1> order,
             OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept, CriterionOptions options,
             int64_t& count) {
  const Buffer<int64_t> scratch(order.numel());
  const Tensor keepers = Tensor::dense(Dtype::int64, {order.numel()}, scratch.data());
  nms_with_keepers(context, boxes, order, classes, kept, {keepers}, options, count);
}

CVOPS_OP(nms_match, (order, keepers), const Plan& plan, Arg<kFloat, 2> dets, double iou_threshold) {
  const int64_t count = dets.sizes[0];
  plan.require_shape("dets", dets, {count, 5});
  require_number(plan, "iou_threshold", iou_threshold);
  const Dtype dtype = working_dtype(dets.dtype);
  const Tensor order = plan.output(0, Dtype::int64, {count});
  plan.launch("sort_scores", {plan.dense(selected(dets, 1, 4), dtype), order},
              {{"threshold", 0.0}});
  plan.launch("nms_with_keepers",
              {plan.dense(dets.narrow(1, 0, 4), dtype),
               order,
               {},
               plan.scratch(Dtype::int64, {count}),
               plan.output(1, Dtype::int64, {count})},
              {{"threshold", iou_threshold}, {"box_option", 0}, {"inclusive", true}});
}

}  // namespace
}  // namespace cvops::cpu
