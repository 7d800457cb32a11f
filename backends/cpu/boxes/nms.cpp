// Greedy suppression. Threads take whole classes, and each kept box removes those near it.
#include <unordered_map>
#include <vector>

#include "cpu/boxes/tree.h"
#include "cpu/core/parallel.h"

namespace cvops::cpu {
namespace {

using namespace boxes;
using Places = std::vector<int64_t>;  // in the visiting order

// The multiply-adds that settling a box is worth.
constexpr int64_t kWorkABox = 512;
// How many places ahead a box is fetched.
constexpr int kAhead = 8;

std::vector<Places> places_by_class(const Tensor& order, const Tensor& classes) {
  std::vector<Places> groups;
  if (!classes) {
    Places& all = groups.emplace_back(order.numel());
    std::iota(all.begin(), all.end(), 0);
    return groups;
  }
  std::unordered_map<int64_t, size_t> numbers;
  for (int64_t place = 0; place < order.numel(); ++place) {
    const int64_t label = classes.data<int64_t>()[order.data<int64_t>()[place]];
    const size_t number = numbers.try_emplace(label, groups.size()).first->second;
    (number < groups.size() ? groups[number] : groups.emplace_back()).push_back(place);
  }
  return groups;
}

template <typename Box>
void settle(BoxTree<Box>& waiting, const Places& places, const Criterion<Box>& criterion,
            int64_t most, int64_t* keepers) {
  for (size_t i = 0; i < places.size() && most > 0; ++i) {
    if (i + kAhead < places.size()) waiting.prefetch_near(waiting.slot_of(i + kAhead));
    const int64_t slot = waiting.slot_of(i);
    if (!waiting.has(slot)) continue;
    waiting.remove(slot), keepers[places[i]] = places[i], --most;
    waiting.for_each_near(waiting[slot], criterion, [&](int64_t other) {
      if (criterion.holds(waiting[slot], waiting[other]))
        waiting.remove(other), keepers[places[waiting.number_at(other)]] = places[i];
    });
  }
}

// `count` is how many of `kept` it filled. `keepers` gets for each place that of the first
// box which removed it, or its own. Once a class has filled `kept`, the rest of it is left alone.
CVOPS_KERNEL(nms_with_keepers, const Context& context, Arg<kWideFloat, 2> boxes,
             Arg<kInt64, 1> order, OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept,
             Arg<kInt64, 1> keepers, CriterionOptions options, int64_t& count) {
  const std::vector<Places> groups = places_by_class(order, classes);
  const int64_t *indices = order.data<int64_t>(), size = order.numel(), most = kept.numel();
  int64_t* keeper_at = keepers.data<int64_t>();
  std::fill_n(keeper_at, size, -1);
  size_t largest = 0;
  for (const Places& places : groups) largest = std::max(largest, places.size());
  with_box_type(boxes, [&](auto kind) {
    using Box = decltype(kind);
    const Criterion<Box> criterion(options);
    const auto* rows = boxes.data<typename Box::A>();
    in_parallel(context, groups.size(), 1, size * kWorkABox, [&](WorkQueue& queue) {
      BoxTree<Box> waiting(largest);
      queue.take([&](int64_t group, int64_t, int64_t) {
        const Places& places = groups[group];
        waiting.fill(places.size(), [&](int64_t i) {
          return Box(rows + indices[places[i]] * Box::kColumns, criterion.option);
        });
        settle(waiting, places, criterion, most, keeper_at);
      });
    });
  });
  int64_t total = 0;
  for (int64_t place = 0; place < size && total < most; ++place) {
    kept.data<int64_t>()[total] = indices[place];
    total += keeper_at[place] == place;
  }
  count = total;
}

CVOPS_KERNEL(nms, const Context& context, Arg<kWideFloat, 2> boxes, Arg<kInt64, 1> order,
             OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept, CriterionOptions options,
             int64_t& count) {
  const Buffer<int64_t> room(order.numel());
  const Tensor keepers = Tensor::dense(Dtype::int64, {order.numel()}, room.data());
  nms_with_keepers(context, boxes, order, classes, kept, {keepers}, options, count);
}

}  // namespace
}  // namespace cvops::cpu
