// The boxes that suppression has kept, filed so that a candidate meets only those like it.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/box_list.h"

namespace cvops::cpu {

// Boxes with their places in the visiting order.
template <typename Box>
class PlacedBoxes {
 public:
  int64_t size() const { return places_.size(); }

  void push_back(const Box& box, int64_t place) {
    bounds_.push_back(box.bounds), boxes_.push_back(box), places_.push_back(place);
  }

  // Calls body(box, place) for each, and forgets them.
  template <typename Body>
  void drain(const Body& body) {
    for (int64_t i = 0; i < size(); ++i) body(boxes_[i], places_[i]);
    bounds_.clear(), boxes_.clear(), places_.clear();
  }

  // The place of the first that removes the box, or -1.
  CVOPS_INLINE int64_t remover_of(const Box& box, const boxes::Criterion<Box>& criterion) const {
    const auto repeated = bounds_.repeated(box.bounds);
    const int64_t found = bounds_.find(0, size(), [&](const auto& others) {
      return criterion.may_hold(others, repeated);
    }, [&](int64_t i) { return criterion.holds(boxes_[i], box); });
    return found < size() ? places_[found] : -1;
  }

 private:
  BoundsList<typename Box::A> bounds_;
  std::vector<Box> boxes_;
  std::vector<int64_t> places_;
};

// A k-d tree over (x1, y1, x2, y2) cuts the boxes into regions. A region's hull, given the least
// area within it, passes `may_hold` whenever one of its boxes does.
template <typename Box>
class BoxIndex {
  using A = typename Box::A;
  using Bounds = boxes::Bounds<A>;

 public:
  using Corners = std::array<A, 4>;
  static Corners corners_of(const Bounds& b) { return {b.x1, b.y1, b.x2, b.y2}; }

  // Makes regions with about `per_region` of the sample each.
  void divide(std::vector<Corners>& sample, size_t per_region) {
    size_t count = 1;
    while (count * per_region * 2 <= sample.size()) count *= 2;
    cuts_.resize(count), regions_.resize(count);
    cut(1, sample.data(), sample.data() + sample.size());
    hulls_.assign(count, {kNowhere, kNowhere, -kNowhere, -kNowhere, kNowhere * kNowhere});
    for (const Bounds& hull : hulls_) hull_list_.push_back(hull);
  }

  void insert(const Box& box, int64_t place) {
    const int64_t region = region_of(box.bounds);
    const Bounds &b = box.bounds, &h = hulls_[region];
    hulls_[region] = {lesser(h.x1, b.x1), lesser(h.y1, b.y1), greater(h.x2, b.x2),
                      greater(h.y2, b.y2), lesser(h.area, b.area)};
    hull_list_.set(region, hulls_[region]);
    regions_[region].push_back(box, place);
  }

  // The place of a box that removes this one, or -1. The earliest takes longer to find than any.
  CVOPS_NOINLINE int64_t remover_of(const Box& box, const boxes::Criterion<Box> criterion,
                                    bool earliest) const {
    const int64_t own = region_of(box.bounds);
    int64_t best = regions_[own].remover_of(box, criterion);
    if (best >= 0 && !earliest) return best;
    const auto repeated = hull_list_.repeated(box.bounds);
    hull_list_.find(0, hull_list_.size(), [&](const auto& hulls) {
      return criterion.may_hold(hulls, repeated);
    }, [&](int64_t region) {
      const int64_t found = region == own ? -1 : regions_[region].remover_of(box, criterion);
      if (found >= 0 && (best < 0 || found < best)) best = found;
      return best >= 0 && !earliest;
    });
    return best;
  }

 private:
  static constexpr A kNowhere = 2 * boxes::kFarthest;

  struct Cut {
    int axis;
    A value;
  };

  // Node n's halves are 2n and 2n + 1. Each is cut at the median of its widest axis.
  void cut(size_t node, Corners* begin, Corners* end) {
    if (node >= cuts_.size()) return;
    const auto by = [](int axis) {
      return [axis](const Corners& a, const Corners& b) { return a[axis] < b[axis]; };
    };
    Corners spreads;
    for (int axis = 0; axis < 4; ++axis) {
      const auto [least, most] = std::minmax_element(begin, end, by(axis));
      spreads[axis] = (*most)[axis] - (*least)[axis];
    }
    const int axis = std::max_element(spreads.begin(), spreads.end()) - spreads.begin();
    Corners* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, by(axis));
    cuts_[node] = {axis, (*middle)[axis]};
    cut(2 * node, begin, middle), cut(2 * node + 1, middle, end);
  }

  int64_t region_of(const Bounds& bounds) const {
    const Corners corners = corners_of(bounds);
    size_t node = 1;
    while (node < cuts_.size()) node = 2 * node + (corners[cuts_[node].axis] >= cuts_[node].value);
    return node - cuts_.size();
  }

  std::vector<Cut> cuts_;
  std::vector<PlacedBoxes<Box>> regions_;
  std::vector<Bounds> hulls_;
  BoundsList<A> hull_list_;
};

}  // namespace cvops::cpu
