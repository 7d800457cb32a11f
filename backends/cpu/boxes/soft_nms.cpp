// Soft-NMS on the CPU. Each iteration keeps the box with the highest score and lowers the scores of
// the boxes that overlap it, so one thread does all of it. A tournament tree finds the highest
// score, and a k-d tree finds the overlapping boxes, so an iteration does not visit the others.
//
// Ties go to the earliest position in a list of the boxes. That list is reordered exactly as mmcv
// reorders its own, so ties are broken the same way.
#include <algorithm>

#include "common/boxes/candidates.h"
#include "common/boxes/scores.h"
#include "cpu/boxes/kd_tree.h"

namespace cvops::cpu {
namespace {

using namespace boxes;

CVOPS_CHOICES(Method, naive, linear, gaussian);

struct DecayOptions {
  double threshold, sigma, min_score;
  Method method;
  int64_t offset;
};

// Holds a score for each position in the list, and finds the earliest position with the highest
// one. An update takes logarithmic time.
template <typename A>
class TournamentTree {
 public:
  TournamentTree(const A* scores, int64_t count) {
    while (leaves_ < count) leaves_ *= 2;
    nodes_.resize(2 * leaves_, kEmpty);
    for (int64_t position = 0; position < count; ++position)
      nodes_[leaves_ + position] = {comparable(scores[position]), position};
    for (int64_t node = leaves_ - 1; node > 0; --node) nodes_[node] = winner_below(node);
  }

  int64_t best() const { return nodes_[1].position; }
  A operator[](int64_t position) const { return nodes_[leaves_ + position].score; }
  void set(int64_t position, A score) { update(position, {score, position}); }
  void erase(int64_t position) { update(position, kEmpty); }

 private:
  struct Entry {
    A score;
    int64_t position;
  };
  // An empty position has the score NaN, which loses even to minus infinity.
  static constexpr Entry kEmpty{NAN, -1};

  Entry winner_below(int64_t node) const {
    const A earlier = nodes_[2 * node].score, later = nodes_[2 * node + 1].score;
    return nodes_[2 * node + (later > earlier || std::isnan(earlier))];
  }

  void update(int64_t position, Entry entry) {
    nodes_[leaves_ + position] = entry;
    for (int64_t node = (leaves_ + position) / 2; node > 0; node /= 2) {
      const Entry winner = winner_below(node);
      if (winner.position == nodes_[node].position && winner.score == nodes_[node].score) break;
      nodes_[node] = winner;
    }
  }

  int64_t leaves_ = 1;
  std::vector<Entry> nodes_;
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
        remaining_(end_),
        box_at_(end_),
        position_of_(end_) {
    remaining_.fill(end_, [&](int64_t i) {
      return AxisAligned<A>(boxes.data<A>() + 4 * i, criterion_.option);
    });
    for (int64_t position = 0; position < end_; ++position) {
      box_at_[position] = remaining_.slot_of(position), position_of_[box_at_[position]] = position;
      if (is_below_min_score(position)) to_drop_.push_back(box_at_[position]);
    }
  }

  int64_t run(int64_t max_kept, int64_t* kept, A* decayed) {
    for (; begin_ < end_ && begin_ < max_kept; ++begin_) {
      const int64_t position = scores_.best(), winner = box_at_[position];
      if (is_below_min_score(position)) break;  // This can happen only in the first iteration.
      kept[begin_] = remaining_.number_at(winner), decayed[begin_] = scores_[position];
      replace(position, begin_);
      decay_around(winner);
      drop_low_scores();
    }
    return begin_;
  }

 private:
  // For an IoU u below this, 1 - u rounds to 1, and so does exp(-u * u / sigma) for any sigma in
  // use.
  static constexpr double kMinOverlap = 1e-20;

  double least_overlap_that_decays() const {
    if (method_ == Method::naive) return threshold_;
    return std::max<double>(method_ == Method::linear ? threshold_ : 0, kMinOverlap);
  }

  bool is_below_min_score(int64_t position) const { return !(scores_[position] >= min_score_); }

  // Removes the box at `position`, and fills the gap with the box at `from`, which is an end of the
  // list.
  void replace(int64_t position, int64_t from) {
    remaining_.remove(box_at_[position]);
    box_at_[position] = box_at_[from], position_of_[box_at_[from]] = position;
    scores_.set(position, scores_[from]), scores_.erase(from);
  }

  void decay_around(int64_t winner) {
    remaining_.for_each_near(remaining_[winner], criterion_, [&](int64_t box) {
      if (labels_ && labels_[remaining_.number_at(box)] != labels_[remaining_.number_at(winner)])
        return;
      const int64_t position = position_of_[box];
      const A overlap = remaining_[winner].overlap(remaining_[box], criterion_.offset);
      scores_.set(position, scores_[position] * factor(overlap));
      if (is_below_min_score(position)) to_drop_.push_back(box);
    });
  }

  A factor(A overlap) const {
    // This is computed in float64, because the last bit of float32's exp differs between libraries.
    if (method_ == Method::gaussian) return std::exp(-(double(overlap) * overlap) / sigma_);
    return overlap < threshold_ ? 1 : method_ == Method::linear ? 1 - overlap : 0;
  }

  void drop_low_scores() {
    std::sort(to_drop_.begin(), to_drop_.end(),
              [&](int64_t a, int64_t b) { return position_of_[a] < position_of_[b]; });
    for (const int64_t box : to_drop_) {
      if (!remaining_.has(box)) continue;
      for (const int64_t position = position_of_[box];
           position < end_ && is_below_min_score(position);)
        replace(position, --end_);
    }
    to_drop_.clear();
  }

  const A threshold_;
  const double sigma_;
  const A min_score_;
  const Method method_;
  const Criterion<AxisAligned<A>> criterion_;
  const int64_t* labels_;
  int64_t begin_ = 0, end_;
  TournamentTree<A> scores_;
  KdTree<AxisAligned<A>> remaining_;
  std::vector<int64_t> box_at_, position_of_, to_drop_;  // These identify a box by its slot.
};

CVOPS_OP(soft_nms, (kept, decayed_scores), const Plan& plan, Arg<kFloat, 2> boxes,
         Arg<kFloat, 1> scores, OptionalArg<kInteger, 1> classes, double iou_threshold,
         int64_t max_num, int64_t offset, double sigma, double min_score, Method method) {
  const int64_t most_kept =
      check_candidates(plan, boxes, 4, scores, classes, iou_threshold, max_num);
  require_number(plan, "min_score", min_score);
  plan.require_range("offset", offset, 0, 1);
  plan.require(method != Method::gaussian || sigma > 0,
               {"sigma is ", sigma, "; expected a positive number"});
  const Dtype dtype = common_dtype({boxes, scores});
  dispatch_working_type(dtype, [&](auto number) {
    using A = decltype(number);
    SoftSuppression<A> suppression(plan.dense(boxes, dtype), plan.dense(scores, dtype),
                                   plan.dense(classes, Dtype::int64),
                                   {iou_threshold, sigma, min_score, method, offset});
    const Tensor kept = plan.scratch(Dtype::int64, {most_kept});
    const Tensor decayed = plan.scratch(dtype, {most_kept});
    const int64_t count = suppression.run(most_kept, kept.data<int64_t>(), decayed.data<A>());
    output_first(plan, 0, Dtype::int64, kept, count);
    output_first(plan, 1, scores.dtype, decayed, count);
  });
}

}  // namespace
}  // namespace cvops::cpu
