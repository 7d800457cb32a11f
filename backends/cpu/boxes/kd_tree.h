// A spatial index of the boxes that NMS has not yet kept or suppressed. It lets a kept box find the
// boxes of similar position and size without testing all of them.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/boxes/prefilter.h"
#include "cpu/core/memory.h"

namespace cvops::cpu {

// A k-d tree over the points (x1, y1, x2, y2), with as many children per node as a SIMD vector has
// lanes. A leaf holds a box in each lane, and an inner node holds a child's cell in each lane.
// Nodes are numbered level by level, from the leaves to the root. A slot is one lane of one node,
// and a box is identified by its slot among the leaves.
template <typename Box>
class KdTree {
  using A = typename Box::A;
  static constexpr int kWidth = kLanes<A>;

 public:
  explicit KdTree(int64_t capacity)
      : entries_(2 * capacity),
        leaves_(ceil_div(capacity, kWidth)),
        cells_(ceil_div(ceil_div(capacity, kWidth), kWidth - 1) + kMaxLevels),
        slots_(capacity),
        found_(capacity + 1),
        nodes_(ceil_div(capacity, kWidth) + 1) {}

  // Rebuilds the tree from box_of(0) to box_of(count - 1). `slot_of` and `number_at` convert
  // between those numbers and slots.
  template <typename BoxOf>
  void fill(int64_t count, const BoxOf& box_of) {
    for (int64_t i = 0; i < count; ++i) entries_[i] = {box_of(i), i};
    partition(entries_.data(), entries_.data() + count, count, true);
    levels_.clear(), present_.clear();
    std::fill_n(leaves_.data(), add_level(count), typename Prefilter<Box>::Boxes{});
    for (int64_t slot = 0; slot < count; ++slot) {
      slots_[entries_[slot].number] = slot;
      Prefilter<Box>::set(leaves_[slot / kWidth], slot % kWidth, entries_[slot].box);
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
    for (const int64_t first : levels_) {
      if (present_[first + slot / kWidth] &= ~(1u << slot % kWidth)) break;
      slot /= kWidth;
    }
  }

  // Calls visit(slot) for each remaining box that `box` may suppress. The search is breadth-first
  // and ends before the first call, so `visit` may remove any box.
  template <typename Visit>
  void for_each_near(const Box& box, const boxes::Criterion<Box>& criterion, const Visit& visit) {
    const Prefilter<Box> prefilter(box, criterion);
    int64_t count = 1;
    found_[0] = 0;
    for (size_t level = levels_.size() - 1; level > 0; --level)
      count = descend(level, count, prefilter, cells_of(level));
    count = descend(0, count, prefilter, leaves_.data());
    for (int64_t i = 0; i < count; ++i) visit(found_[i]);
  }

 private:
  using Bounds = boxes::Bounds<A>;
  static constexpr int kMaxLevels = 64;
  // Up to this many boxes, scanning them all is faster than sorting them.
  static constexpr int kMinBoxesToSort = 128;
  // Each split makes up to kParts parts, along an axis that is chosen from kSample boxes.
  static constexpr int kParts = 4, kSample = 16, kMaxBuckets = 256;

  struct Entry {
    Box box;
    int64_t number;
  };

  struct Hit {
    int64_t node;
    unsigned lanes;
  };

  struct Axis {
    A Bounds::* side;
    A lower, upper;
  };

  template <typename Node>
  CVOPS_INLINE int64_t descend(int level, int64_t count, const Prefilter<Box>& prefilter,
                               const Node* nodes) {
    // All the tests come first, without a branch, so that they and their loads overlap in the
    // pipeline.
    const uint16_t* present = &present_[levels_[level]];
    Hit* end = nodes_.data();
    for (int64_t i = 0; i < count; ++i) {
      *end = {found_[i], prefilter(nodes[found_[i]]) & present[found_[i]]};
      end += end->lanes != 0;
    }
    count = 0;
    for (const Hit* each = nodes_.data(); each < end; ++each) {
      for (unsigned lanes = each->lanes; lanes; lanes &= lanes - 1)
        found_[count++] = each->node * kWidth + __builtin_ctz(lanes);
    }
    return count;
  }

  // Returns the coordinate that varies most over a sample, relative to the boxes' own widths or
  // heights.
  static Axis widest_axis(const Entry* entries, int64_t count) {
    BoxCell<A> cell{entries->box.bounds, entries->box.bounds};
    A widths = 0, heights = 0;
    for (int i = 0; i < kSample; ++i) {
      const Bounds& b = entries[i * count / kSample].box.bounds;
      widen(cell, {b, b}), widths += b.x2 - b.x1, heights += b.y2 - b.y1;
    }
    const auto spread = [&](A Bounds::* side) {
      const bool is_horizontal = side == &Bounds::x1 || side == &Bounds::x2;
      return (cell.upper.*side - cell.lower.*side) * std::fabs(is_horizontal ? heights : widths);
    };
    const auto side = std::max({&Bounds::x1, &Bounds::y1, &Bounds::x2, &Bounds::y2},
                               [&](auto a, auto b) { return spread(a) < spread(b); });
    return {side, cell.lower.*side, cell.upper.*side};
  }

  // Orders the entries for the tree by recursive counting sorts, which alternate between the two
  // arrays. The order is only approximate, which affects the speed but never the result.
  static void partition(Entry* from, Entry* to, int64_t count, bool ends_in_from,
                        bool is_root = true) {
    if (count <= (is_root ? kMinBoxesToSort : kWidth)) {
      if (!ends_in_from) std::copy_n(from, count, to);
      return;
    }
    const Axis axis = widest_axis(from, count);
    const int buckets = std::min<int64_t>(count / 2, kMaxBuckets);
    const A scale = buckets / max_of(axis.upper - axis.lower, A(1e-10));
    const auto bucket = [&](const Entry& entry) {
      return int(
          min_of(max_of((entry.box.bounds.*axis.side - axis.lower) * scale, A(0)), A(buckets - 1)));
    };
    int64_t offsets[kMaxBuckets];
    std::fill_n(offsets, buckets, 0);
    for (int64_t i = 0; i < count; ++i) ++offsets[bucket(from[i])];
    std::exclusive_scan(offsets, offsets + buckets, offsets, int64_t(0));
    for (int64_t i = 0; i < count; ++i) to[offsets[bucket(from[i])]++] = from[i];
    int64_t part = kWidth;
    while (part * kParts < count) part *= kParts;
    for (int64_t first = 0; first < count; first += part)
      partition(to + first, from + first, std::min(part, count - first), !ends_in_from, false);
  }

  static void widen(BoxCell<A>& cell, const BoxCell<A>& other) {
    for (const auto side : {&Bounds::x1, &Bounds::y1, &Bounds::x2, &Bounds::y2, &Bounds::area}) {
      cell.lower.*side = min_of(cell.lower.*side, other.lower.*side);
      cell.upper.*side = max_of(cell.upper.*side, other.upper.*side);
    }
  }

  BoxCell<Vector<A>>* cells_of(int level) const { return &cells_[levels_[level] - levels_[1]]; }

  BoxCell<A> cell_at(int level, int64_t slot) const {
    if (level == 0) return {entries_[slot].box.bounds, entries_[slot].box.bounds};
    const auto& [lower, upper] = cells_of(level)[slot / kWidth];
    return {lane_of<A>(lower, slot % kWidth), lane_of<A>(upper, slot % kWidth)};
  }

  // add_level and add_cells return the number of nodes in the new level.
  int64_t add_level(int64_t slots) {
    levels_.push_back(present_.size());
    present_.insert(present_.end(), slots / kWidth, (1u << kWidth) - 1);
    if (slots % kWidth) present_.push_back((1u << slots % kWidth) - 1);
    return ceil_div(slots, kWidth);
  }

  int64_t add_cells(int64_t children) {
    const int below = levels_.size() - 1;
    const int64_t size = add_level(children);
    auto* nodes = cells_of(below + 1);
    nodes[size - 1] = BoxCell<Vector<A>>{};
    for (int64_t child = 0; child < children; ++child) {
      BoxCell<A> cell = cell_at(below, child * kWidth);
      for (int lane = 1; present_[levels_[below] + child] >> lane; ++lane)
        widen(cell, cell_at(below, child * kWidth + lane));
      set_lane(nodes[child / kWidth].lower, child % kWidth, cell.lower);
      set_lane(nodes[child / kWidth].upper, child % kWidth, cell.upper);
    }
    return size;
  }

  Buffer<Entry> entries_;  // indexed by slot; the second half is scratch for sorting
  Buffer<typename Prefilter<Box>::Boxes> leaves_;
  Buffer<BoxCell<Vector<A>>> cells_;
  Buffer<int64_t> slots_, found_;
  Buffer<Hit> nodes_;
  std::vector<int64_t> levels_;    // the first node of each level
  std::vector<uint16_t> present_;  // for each node, a bit for each lane that still has a box
};

}  // namespace cvops::cpu
