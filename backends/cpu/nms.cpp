// Greedy suppression. A candidate meets only the kept boxes of its class. All threads screen a
// chunk of candidates against those kept before it, and one settles the survivors among themselves.
#include <unordered_map>

#include "cpu/box_list.h"
#include "cpu/parallel.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

// Longer chunks wake the threads less often, but leave more to the one.
constexpr int kChunk = 256, kCandidatesATask = 8;

template <typename Box>
struct KeptOfClass {
  BoundsList<typename Box::A> bounds;
  std::vector<Box> boxes;
  std::vector<int64_t> places;  // in the visiting order
};

template <typename Box>
struct Candidate {
  Box box;
  KeptOfClass<Box>* rivals;
  int64_t screened;  // how many of them it has met
  int64_t keeper;    // the place of the first that removes it, or -1

  CVOPS_NOINLINE void meet_the_rest(const Criterion<Box> criterion) {
    const auto repeated = rivals->bounds.repeated(box.bounds);
    const int64_t end = rivals->bounds.size();
    const int64_t found = rivals->bounds.find(screened, end, [&](const auto& others) {
      return criterion.may_hold(others, repeated);
    }, [&](int64_t i) { return criterion.holds(rivals->boxes[i], box); });
    screened = end, keeper = found < end ? rivals->places[found] : -1;
  }
};

// `keepers`, if given, gets for each place that of the box which removed it, or its own.
void nms(const Context& context, const Tensor& boxes, const Tensor& order, const Tensor& classes,
         const Numbers& options, const Tensor& kept, const Tensor& count, const Tensor& keepers) {
  with_box_type(boxes, [&](auto kind) {
    using Box = decltype(kind);
    const Criterion<Box> criterion(options);
    const int64_t* indices = order.data<int64_t>();
    std::unordered_map<int64_t, KeptOfClass<Box>> by_class;
    std::vector<Candidate<Box>> chunk;
    int64_t& total = *count.data<int64_t>() = 0;
    for (int64_t first = 0; first < order.numel() && total < kept.numel(); first += kChunk) {
      const int64_t size = std::min<int64_t>(kChunk, order.numel() - first);
      int64_t pairs = 0;
      chunk.clear();
      for (const int64_t* index = indices + first; index < indices + first + size; ++index) {
        const Box box(boxes.data<typename Box::A>() + *index * Box::kColumns, criterion.option);
        chunk.push_back({box, &by_class[classes ? classes.data<int64_t>()[*index] : 0], 0, -1});
        pairs += chunk.back().rivals->bounds.size();
      }
      for_each_in_parallel(context, ceil_div(size, kCandidatesATask), pairs * 4, [&](int64_t task) {
        const int64_t end = std::min(size, (task + 1) * kCandidatesATask);
        for (int64_t i = task * kCandidatesATask; i < end; ++i) chunk[i].meet_the_rest(criterion);
      });
      for (int64_t place = first; place < first + size && total < kept.numel(); ++place) {
        Candidate<Box>& candidate = chunk[place - first];
        if (candidate.keeper < 0) candidate.meet_the_rest(criterion);
        if (keepers)
          keepers.data<int64_t>()[place] = candidate.keeper < 0 ? place : candidate.keeper;
        if (candidate.keeper >= 0) continue;
        candidate.rivals->bounds.push_back(candidate.box.bounds);
        candidate.rivals->boxes.push_back(candidate.box);
        candidate.rivals->places.push_back(place);
        kept.data<int64_t>()[total++] = indices[place];
      }
    }
  });
}
CVOPS_KERNEL(nms);

}  // namespace
}  // namespace cvops::cpu
