// The boxes that suppression has yet to settle, filed so that a winner meets only those like it.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/boxes/sieve.h"
#include "cpu/core/memory.h"

namespace cvops::cpu {

// A k-d tree over (x1, y1, x2, y2), whose nodes are vectors. A leaf has a box in each lane, and any
// other node the cell of a child. Nodes are numbered tier by tier, from the leaves to the root, and
// a slot is a lane of a node.
template <typename Box>
class BoxTree {
  using A = typename Box::A;
  static constexpr int kWidth = kLanes<A>;

 public:
  explicit BoxTree(int64_t capacity)
      : entries_(2 * capacity),
        leaves_(ceil_div(capacity, kWidth)),
        cells_(ceil_div(ceil_div(capacity, kWidth), kWidth - 1) + kMaxTiers),
        slots_(capacity),
        found_(capacity + 1),
        nodes_(ceil_div(capacity, kWidth) + 1) {}

  // Forgets all, and takes box_of(0) to box_of(count - 1), which keep those numbers.
  template <typename BoxOf>
  void fill(int64_t count, const BoxOf& box_of) {
    for (int64_t i = 0; i < count; ++i) entries_[i] = {box_of(i), i};
    arrange(entries_.data(), entries_.data() + count, count, true);
    tiers_.clear(), present_.clear();
    std::fill_n(leaves_.data(), add_tier(count), typename Sieve<Box>::Boxes{});
    for (int64_t slot = 0; slot < count; ++slot) {
      slots_[entries_[slot].number] = slot;
      Sieve<Box>::set(leaves_[slot / kWidth], slot % kWidth, entries_[slot].box);
    }
    for (int64_t size = ceil_div(count, kWidth); size > 1;) size = add_cells(size);
  }

  int64_t slot_of(int64_t number) const { return slots_[number]; }
  int64_t number_at(int64_t slot) const { return entries_[slot].number; }
  const Box& operator[](int64_t slot) const { return entries_[slot].box; }
  bool has(uint64_t slot) const { return present_[slot / kWidth] >> slot % kWidth & 1; }

  void prefetch_near(uint64_t slot) const {
    if (has(slot)) prefetch(&entries_[slot], 1), prefetch(&leaves_[slot / kWidth], 1);
  }

  void remove(uint64_t slot) {
    for (const int64_t first : tiers_) {
      if (present_[first + slot / kWidth] &= ~(1u << slot % kWidth)) break;
      slot /= kWidth;
    }
  }

  // Calls visit(slot) for each remaining box for which the criterion may hold. It may remove any.
  template <typename Visit>
  void for_each_near(const Box& box, const boxes::Criterion<Box>& criterion, const Visit& visit) {
    const Sieve<Box> sieve(box, criterion);
    int64_t count = 1;
    found_[0] = 0;
    for (size_t tier = tiers_.size() - 1; tier > 0; --tier)
      count = descend(tier, count, sieve, cells_of(tier));
    count = descend(0, count, sieve, leaves_.data());
    for (int64_t i = 0; i < count; ++i) visit(found_[i]);
  }

 private:
  using Bounds = boxes::Bounds<A>;
  static constexpr int kMaxTiers = 64;
  // So few boxes are scanned sooner than sorted.
  static constexpr int kFewBoxes = 128;
  // A cut makes this many parts, along an axis that it picks from a sample.
  static constexpr int kParts = 4, kSample = 16, kMaxBuckets = 256;

  struct Entry {
    Box box;
    int64_t number;
  };

  struct Passed {
    int64_t node;
    unsigned lanes;
  };

  struct Axis {
    A Bounds::* side;
    A least, most;
  };

  template <typename Node>
  CVOPS_INLINE int64_t descend(int tier, int64_t count, const Sieve<Box>& sieve,
                               const Node* nodes) {
    // The tests come first and without a branch, so that they and their loads overlap.
    const uint16_t* present = &present_[tiers_[tier]];
    Passed* end = nodes_.data();
    for (int64_t i = 0; i < count; ++i) {
      *end = {found_[i], sieve(nodes[found_[i]]) & present[found_[i]]};
      end += end->lanes != 0;
    }
    count = 0;
    for (const Passed* each = nodes_.data(); each < end; ++each) {
      for (unsigned lanes = each->lanes; lanes; lanes &= lanes - 1)
        found_[count++] = each->node * kWidth + __builtin_ctz(lanes);
    }
    return count;
  }

  // The side that varies most, measured in the boxes' own widths or heights.
  static Axis widest_axis(const Entry* entries, int64_t count) {
    BoxCell<A> cell{entries->box.bounds, entries->box.bounds};
    A widths = 0, heights = 0;
    for (int i = 0; i < kSample; ++i) {
      const Bounds& b = entries[i * count / kSample].box.bounds;
      widen(cell, {b, b}), widths += b.x2 - b.x1, heights += b.y2 - b.y1;
    }
    const auto spread = [&](A Bounds::* side) {
      const bool across = side == &Bounds::x1 || side == &Bounds::x2;
      return (cell.most.*side - cell.least.*side) * std::fabs(across ? heights : widths);
    };
    const auto side = std::max({&Bounds::x1, &Bounds::y1, &Bounds::x2, &Bounds::y2},
                               [&](auto a, auto b) { return spread(a) < spread(b); });
    return {side, cell.least.*side, cell.most.*side};
  }

  // Sorts by counting, from one array to the other. A rough order affects only speed.
  static void arrange(Entry* from, Entry* to, int64_t count, bool ends_in_from, bool whole = true) {
    if (count <= (whole ? kFewBoxes : kWidth)) {
      if (!ends_in_from) std::copy_n(from, count, to);
      return;
    }
    const Axis axis = widest_axis(from, count);
    const int buckets = std::min<int64_t>(count / 2, kMaxBuckets);
    const A scale = buckets / max_of(axis.most - axis.least, A(1e-10));
    const auto bucket = [&](const Entry& entry) {
      return int(
          min_of(max_of((entry.box.bounds.*axis.side - axis.least) * scale, A(0)), A(buckets - 1)));
    };
    int64_t places[kMaxBuckets];
    std::fill_n(places, buckets, 0);
    for (int64_t i = 0; i < count; ++i) ++places[bucket(from[i])];
    std::exclusive_scan(places, places + buckets, places, int64_t(0));
    for (int64_t i = 0; i < count; ++i) to[places[bucket(from[i])]++] = from[i];
    int64_t part = kWidth;
    while (part * kParts < count) part *= kParts;
    for (int64_t first = 0; first < count; first += part)
      arrange(to + first, from + first, std::min(part, count - first), !ends_in_from, false);
  }

  static void widen(BoxCell<A>& cell, const BoxCell<A>& other) {
    for (const auto side : {&Bounds::x1, &Bounds::y1, &Bounds::x2, &Bounds::y2, &Bounds::area}) {
      cell.least.*side = min_of(cell.least.*side, other.least.*side);
      cell.most.*side = max_of(cell.most.*side, other.most.*side);
    }
  }

  BoxCell<Vector<A>>* cells_of(int tier) const { return &cells_[tiers_[tier] - tiers_[1]]; }

  BoxCell<A> cell_at(int tier, int64_t slot) const {
    if (tier == 0) return {entries_[slot].box.bounds, entries_[slot].box.bounds};
    const auto& [least, most] = cells_of(tier)[slot / kWidth];
    return {lane_of<A>(least, slot % kWidth), lane_of<A>(most, slot % kWidth)};
  }

  // Each of these two returns the number of nodes in its new tier.
  int64_t add_tier(int64_t slots) {
    tiers_.push_back(present_.size());
    present_.insert(present_.end(), slots / kWidth, (1u << kWidth) - 1);
    if (slots % kWidth) present_.push_back((1u << slots % kWidth) - 1);
    return ceil_div(slots, kWidth);
  }

  int64_t add_cells(int64_t children) {
    const int below = tiers_.size() - 1;
    const int64_t size = add_tier(children);
    auto* nodes = cells_of(below + 1);
    nodes[size - 1] = BoxCell<Vector<A>>{};
    for (int64_t child = 0; child < children; ++child) {
      BoxCell<A> cell = cell_at(below, child * kWidth);
      for (int lane = 1; present_[tiers_[below] + child] >> lane; ++lane)
        widen(cell, cell_at(below, child * kWidth + lane));
      set_lane(nodes[child / kWidth].least, child % kWidth, cell.least);
      set_lane(nodes[child / kWidth].most, child % kWidth, cell.most);
    }
    return size;
  }

  Buffer<Entry> entries_;  // by slot, and as many again for sorting
  Buffer<typename Sieve<Box>::Boxes> leaves_;
  Buffer<BoxCell<Vector<A>>> cells_;
  Buffer<int64_t> slots_, found_;
  Buffer<Passed> nodes_;
  std::vector<int64_t> tiers_;     // the first node of each
  std::vector<uint16_t> present_;  // for each node, a bit for each lane with a box left in it
};

}  // namespace cvops::cpu
