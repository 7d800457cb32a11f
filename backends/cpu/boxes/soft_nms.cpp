// Soft suppression. A round touches only the boxes that its winner meets. Ties go to the earliest
// place in a list, which is reordered just as mmcv does it.
#include <algorithm>

#include "cpu/boxes/tree.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

CVOPS_CHOICES(Method, naive, linear, gaussian);

CVOPS_OPTIONS(DecayOptions, {
  double threshold, sigma, min_score;
  Method method;
  int64_t offset;
});

// The scores at the places of a list, and the earliest place with the highest.
template <typename A>
class Tournament {
 public:
  Tournament(const A* scores, int64_t count) {
    while (leaves_ < count) leaves_ *= 2;
    nodes_.resize(2 * leaves_, kNobody);
    for (int64_t place = 0; place < count; ++place)
      nodes_[leaves_ + place] = {scores[place], place};
    for (int64_t node = leaves_ - 1; node > 0; --node) nodes_[node] = winner_below(node);
  }

  int64_t best() const { return nodes_[1].place; }
  A operator[](int64_t place) const { return nodes_[leaves_ + place].score; }
  void set(int64_t place, A score) { replay(place, {score, place}); }
  void vacate(int64_t place) { replay(place, kNobody); }

 private:
  struct Entrant {
    A score;
    int64_t place;
  };
  // NaN beats nothing, not even minus infinity.
  static constexpr Entrant kNobody{NAN, -1};

  Entrant winner_below(int64_t node) const {
    const A earlier = nodes_[2 * node].score, later = nodes_[2 * node + 1].score;
    return nodes_[2 * node + (later > earlier || std::isnan(earlier))];
  }

  void replay(int64_t place, Entrant entrant) {
    nodes_[leaves_ + place] = entrant;
    for (int64_t node = (leaves_ + place) / 2; node > 0; node /= 2) {
      const Entrant winner = winner_below(node);
      if (winner.place == nodes_[node].place && winner.score == nodes_[node].score) break;
      nodes_[node] = winner;
    }
  }

  int64_t leaves_ = 1;
  std::vector<Entrant> nodes_;
};

template <typename A>
class SoftSuppression {
 public:
  SoftSuppression(const Tensor& boxes, const Tensor& scores, const Tensor& classes,
                  const DecayOptions& options)
      : threshold_(options.threshold),
        sigma_(options.sigma),
        min_score_(options.min_score),
        method_(options.method),
        criterion_(least_overlap_that_decays(), options.offset, true),
        labels_(classes.data<int64_t>()),
        end_(scores.numel()),
        scores_(scores.data<A>(), end_),
        waiting_(end_),
        box_at_(end_),
        place_of_(end_) {
    waiting_.fill(
        end_, [&](int64_t i) { return Upright<A>(boxes.data<A>() + 4 * i, criterion_.option); });
    for (int64_t place = 0; place < end_; ++place) {
      box_at_[place] = waiting_.slot_of(place), place_of_[box_at_[place]] = place;
      if (is_weak(place)) weak_.push_back(box_at_[place]);
    }
  }

  int64_t run(int64_t most, int64_t* kept, A* decayed) {
    for (; begin_ < end_ && begin_ < most; ++begin_) {
      const int64_t place = scores_.best(), winner = box_at_[place];
      if (is_weak(place)) break;  // only the first can be
      kept[begin_] = waiting_.number_at(winner), decayed[begin_] = scores_[place];
      replace(place, begin_);
      decay_around(winner);
      drop_the_weak();
    }
    return begin_;
  }

 private:
  // Below this, 1 - u is 1, and so is exp(-u * u / sigma) for any sigma in use.
  static constexpr double kLeastOverlap = 1e-20;

  double least_overlap_that_decays() const {
    if (method_ == Method::naive) return threshold_;
    return std::max<double>(method_ == Method::linear ? threshold_ : 0, kLeastOverlap);
  }

  bool is_weak(int64_t place) const { return !(scores_[place] >= min_score_); }

  // The box at `place` leaves, and the one at an end of the list fills the gap.
  void replace(int64_t place, int64_t from) {
    waiting_.remove(box_at_[place]);
    box_at_[place] = box_at_[from], place_of_[box_at_[from]] = place;
    scores_.set(place, scores_[from]), scores_.vacate(from);
  }

  void decay_around(int64_t winner) {
    waiting_.for_each_near(waiting_[winner], criterion_, [&](int64_t box) {
      if (labels_ && labels_[waiting_.number_at(box)] != labels_[waiting_.number_at(winner)])
        return;
      const int64_t place = place_of_[box];
      const A overlap = waiting_[winner].overlap(waiting_[box], criterion_.offset);
      scores_.set(place, scores_[place] * factor(overlap));
      if (is_weak(place)) weak_.push_back(box);
    });
  }

  A factor(A overlap) const {
    // Rounded from float64, since float32's last bit differs between libraries.
    if (method_ == Method::gaussian) return std::exp(-(double(overlap) * overlap) / sigma_);
    return overlap < threshold_ ? 1 : method_ == Method::linear ? 1 - overlap : 0;
  }

  void drop_the_weak() {
    std::sort(weak_.begin(), weak_.end(),
              [&](int64_t a, int64_t b) { return place_of_[a] < place_of_[b]; });
    for (const int64_t box : weak_) {
      if (!waiting_.has(box)) continue;
      for (const int64_t place = place_of_[box]; place < end_ && is_weak(place);)
        replace(place, --end_);
    }
    weak_.clear();
  }

  const A threshold_;
  const double sigma_;
  const A min_score_;
  const Method method_;
  const Criterion<Upright<A>> criterion_;
  const int64_t* labels_;
  int64_t begin_ = 0, end_;
  Tournament<A> scores_;
  BoxTree<Upright<A>> waiting_;
  std::vector<int64_t> box_at_, place_of_, weak_;  // a box goes by its slot in the tree
};

// `count` is how many of `kept` and `decayed` it filled.
CVOPS_KERNEL(soft_nms, const Context& context, Arg<kWideFloat, 2> boxes, Arg<kSame, 1> scores,
             OptionalArg<kInt64, 1> classes, Arg<kInt64, 1> kept, Arg<kSame, 1> decayed,
             DecayOptions options, int64_t& count) {
  with_working_type(boxes.dtype, [&](auto number) {
    using A = decltype(number);
    SoftSuppression<A> suppression(boxes, scores, classes, options);
    count = suppression.run(kept.numel(), kept.data<int64_t>(), decayed.data<A>());
  });
}

}  // namespace
}  // namespace cvops::cpu
