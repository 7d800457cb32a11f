// Greedy suppression. A candidate meets only the kept boxes of its class. All threads screen a
// chunk of candidates against those kept before it, and one settles the survivors among themselves.
#include <unordered_map>

#include "cpu/box_index.h"
#include "cpu/parallel.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

// Longer chunks wake the threads less often, but leave more to the one.
constexpr int kChunk = 256, kCandidatesATask = 8;
// A region has some 256 candidates, of which a few vectors are kept. One in 32 tells its shape.
constexpr int kSampledOneIn = 32, kSamplesARegion = 8;
// The multiply-adds that screening a candidate is worth, at most.
constexpr int64_t kScreeningWork = 2048;

template <typename Box>
struct Class {
  int64_t members = 0, kept = 0;
  std::vector<typename BoxIndex<Box>::Corners> sample;
  BoxIndex<Box> earlier;    // kept before this chunk
  PlacedBoxes<Box> recent;  // kept within it
};

template <typename Box>
struct Candidate {
  Box box;
  Class<Box>* rivals;
  int64_t keeper;  // the place of a box that removes it, or -1
};

template <typename Box>
class Suppression {
 public:
  Suppression(const Tensor& boxes, const Tensor& order, const Tensor& classes,
              const Numbers& options)
      : criterion_(options),
        rows_(boxes.data<typename Box::A>()),
        order_(order.data<int64_t>()),
        size_(order.numel()) {
    for (int64_t place = 0; place < size_; ++place) {
      Class<Box>& group = classes_[classes ? classes.data<int64_t>()[order_[place]] : 0];
      class_at_.push_back(&group);
      if (++group.members % kSampledOneIn == 0)
        group.sample.push_back(BoxIndex<Box>::corners_of(box_at(place).bounds));
    }
    for (auto& [label, group] : classes_) group.earlier.divide(group.sample, kSamplesARegion);
  }

  // `keepers`, if given, gets for each place that of the first box which removed it, or its own.
  int64_t run(const Context& context, int64_t most, int64_t* kept, int64_t* keepers) {
    int64_t total = 0;
    for (int64_t first = 0; first < size_ && total < most; first += kChunk) {
      screen(context, first, keepers != nullptr);
      for (int64_t i = 0; i < int64_t(chunk_.size()) && total < most; ++i) {
        auto& [box, rivals, keeper] = chunk_[i];
        if (keeper < 0) keeper = rivals->recent.remover_of(box, criterion_);
        if (keepers) keepers[first + i] = keeper < 0 ? first + i : keeper;
        if (keeper >= 0) continue;
        rivals->recent.push_back(box, first + i), ++rivals->kept;
        kept[total++] = order_[first + i];
      }
      for (const Candidate<Box>& each : chunk_) {
        each.rivals->recent.drain(
            [&](const Box& box, int64_t place) { each.rivals->earlier.insert(box, place); });
      }
    }
    return total;
  }

 private:
  Box box_at(int64_t place) const {
    return {rows_ + order_[place] * Box::kColumns, criterion_.option};
  }

  void screen(const Context& context, int64_t first, bool earliest) {
    const int64_t size = std::min<int64_t>(kChunk, size_ - first);
    int64_t work = 0;
    chunk_.clear();
    for (int64_t place = first; place < first + size; ++place) {
      chunk_.push_back({box_at(place), class_at_[place], -1});
      work += std::min(chunk_.back().rivals->kept * 4, kScreeningWork);
    }
    for_each_in_parallel(context, ceil_div(size, kCandidatesATask), work, [&](int64_t task) {
      const int64_t end = std::min(size, (task + 1) * kCandidatesATask);
      for (int64_t i = task * kCandidatesATask; i < end; ++i)
        chunk_[i].keeper =
            chunk_[i].rivals->earlier.remover_of(chunk_[i].box, criterion_, earliest);
    });
  }

  const Criterion<Box> criterion_;
  const typename Box::A* rows_;
  const int64_t *order_, size_;
  std::unordered_map<int64_t, Class<Box>> classes_;
  std::vector<Class<Box>*> class_at_;
  std::vector<Candidate<Box>> chunk_;
};

void nms(const Context& context, const Tensor& boxes, const Tensor& order, const Tensor& classes,
         const Numbers& options, const Tensor& kept, const Tensor& count, const Tensor& keepers) {
  with_box_type(boxes, [&](auto kind) {
    Suppression<decltype(kind)> suppression(boxes, order, classes, options);
    *count.data<int64_t>() =
        suppression.run(context, kept.numel(), kept.data<int64_t>(), keepers.data<int64_t>());
  });
}
CVOPS_KERNEL(nms);

}  // namespace
}  // namespace cvops::cpu
