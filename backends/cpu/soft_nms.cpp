// Soft suppression. Each round scans the waiting boxes in vectors, and touches only those that the
// winner meets. Ties go to the earliest place in the list, which is reordered just as mmcv does it.
#include <algorithm>

#include "cpu/box_list.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

enum class Method { naive, linear, gaussian };

template <typename A>
class SoftSuppression {
 public:
  SoftSuppression(const Tensor& boxes, const Tensor& scores, const Tensor& classes,
                  const Numbers& options)
      : threshold_(options.at(0)),
        offset_(options.at(1)),
        sigma_(options.at(2)),
        min_score_(options.at(3)),
        method_(Method(int(options.at(4)))),
        // Gaussian decay starts at any overlap.
        criterion_(method_ == Method::gaussian ? kLeastOverlap : options[0], options[1], true),
        end_(scores.numel()),
        scores_(scores.data<A>(), scores.data<A>() + end_) {
    scores_.resize(end_ + kLanes<A>, -INFINITY);
    for (int64_t i = 0; i < end_; ++i) {
      items_.push_back(
          {{boxes.data<A>() + 4 * i, int(offset_)}, i, classes ? classes.data<int64_t>()[i] : 0});
      bounds_.push_back(items_.back().box.bounds);
    }
  }

  int64_t run(int64_t most, int64_t* kept, A* decayed) {
    for (; begin_ < end_ && begin_ < most; ++begin_) {
      const int64_t place = best_place();
      const Item winner = items_[place];
      kept[begin_] = winner.index, decayed[begin_] = scores_[place];
      move(begin_, place);
      decay(winner);
      drop_the_weak();
    }
    return begin_;
  }

 private:
  // Below this, exp(-u * u / sigma) is 1 for any sigma in use.
  static constexpr double kLeastOverlap = 1e-20;

  struct Item {
    Upright<A> box;
    int64_t index, label;
  };

  void move(int64_t from, int64_t to) {
    items_[to] = items_[from], scores_[to] = scores_[from];
    bounds_.set(to, items_[to].box.bounds);
  }

  // Scores beyond the end are minus infinity.
  int64_t best_place() const {
    Vector<A> largest = load(&scores_[begin_]);
    for (int64_t i = begin_; i < end_; i += kLanes<A>)
      largest = greater(load(&scores_[i]), largest);
    A best = largest[0];
    for (int lane = 1; lane < kLanes<A>; ++lane) best = greater(largest[lane], best);
    return first_from(begin_, [&](Vector<A> scores) { return scores == best; });
  }

  template <typename Test>
  int64_t first_from(int64_t place, const Test& test) const {
    for (; place < end_; place += kLanes<A>) {
      if (const unsigned hits = true_lanes(test(load(&scores_[place]))))
        return place + __builtin_ctz(hits);
    }
    return end_;
  }

  void decay(const Item& winner) {
    const auto repeated = bounds_.repeated(winner.box.bounds);
    const auto may_decay = [&, criterion = criterion_](const auto& others) {
      return criterion.may_hold(repeated, others);
    };
    bounds_.find(begin_ + 1, end_, may_decay, [&](int64_t i) {
      if (items_[i].label == winner.label)
        scores_[i] *= factor(winner.box.overlap(items_[i].box, offset_));
      return false;
    });
  }

  A factor(A overlap) const {
    // Rounded from float64, since float32's last bit differs between libraries.
    if (method_ == Method::gaussian) return std::exp(-(double(overlap) * overlap) / sigma_);
    return overlap < threshold_ ? 1 : method_ == Method::linear ? 1 - overlap : 0;
  }

  void drop_the_weak() {
    const auto is_weak = [least = min_score_](Vector<A> scores) { return ~(scores >= least); };
    for (int64_t i = begin_ + 1; (i = first_from(i, is_weak)) < end_;) {
      move(--end_, i);
      scores_[end_] = -INFINITY;
    }
  }

  const A threshold_, offset_;
  const double sigma_;
  const A min_score_;
  const Method method_;
  const Criterion<Upright<A>> criterion_;
  int64_t begin_ = 0, end_;
  std::vector<A> scores_;
  std::vector<Item> items_;
  BoundsList<A> bounds_;
};

void soft_nms(const Context&, const Tensor& boxes, const Tensor& scores, const Tensor& classes,
              const Numbers& options, const Tensor& kept, const Tensor& decayed,
              const Tensor& count) {
  const auto run = [&](auto number) {
    using A = decltype(number);
    SoftSuppression<A> suppression(boxes, scores, classes, options);
    *count.data<int64_t>() = suppression.run(kept.numel(), kept.data<int64_t>(), decayed.data<A>());
  };
  boxes.dtype == Dtype::float64 ? run(double{}) : run(float{});
}
CVOPS_KERNEL(soft_nms);

}  // namespace
}  // namespace cvops::cpu
