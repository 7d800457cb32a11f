// A hash table from a site to its owner, the lowest row at that site. Both native backends.
#pragma once

#include <algorithm>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

using namespace sparse;

constexpr uint64_t kOutside = ~uint64_t(0);  // the key of a row whose site is out of range

// Eight cells along the last axis share a sector of slots. A slot has a row in its low bits and
// more of the key's hash in the rest, so that a search reads a key only where it will almost surely
// match.
struct SiteHash {
  static constexpr unsigned kFree = ~0u, kStride = 9;
  unsigned* slots;
  const uint64_t* keys;
  unsigned last_slot, row_mask;

  struct Probe {
    unsigned place, mark;
  };
  CVOPS_INLINE Probe probe_for(uint64_t key) const {
    uint64_t hash = key / 8 * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return {(unsigned(hash >> 32) ^ unsigned(key % 8)) & last_slot,
            (unsigned(hash) + (unsigned(key) << 29)) & ~row_mask};
  }
  CVOPS_INLINE bool holds(unsigned slot, unsigned mark, uint64_t key) const {
    return (slot ^ mark) <= row_mask && keys[slot & row_mask] == key;
  }

  CVOPS_DEVICE void insert(unsigned row) const {
    for (auto [place, mark] = probe_for(keys[row]);; place = (place + kStride) & last_slot) {
      const unsigned slot = atomic_cas(slots + place, kFree, mark | row);
      if (slot == kFree) return;
      if (holds(slot, mark, keys[row])) return atomic_min(slots + place, mark | row, slot);
    }
  }

  CVOPS_INLINE int find(uint64_t key) const {
    for (auto [place, mark] = probe_for(key);; place = (place + kStride) & last_slot) {
      const unsigned slot = slots[place];
      if (slot == kFree) return kNoPair;
      if (holds(slot, mark, key)) return slot & row_mask;
    }
  }

  // The key of the row must be among `keys`.
  CVOPS_INLINE int owner_of(int row) const { return keys[row] == kOutside ? row : find(keys[row]); }
};

// Keys are places in a grid with a margin as wide as the padding. So a submanifold layer's tap
// moves every key by the same step, and what falls off an edge finds no site. The steps of so many
// taps follow the rows' keys.
inline SiteHash hash_sites(const Context& context, const Geometry& g, int taps) {
  const int row_bits = bits_for(g.rows);
  Tensor all_keys = Tensor::dense(Dtype::int64, {g.rows + taps});
  Tensor slots = Tensor::dense(Dtype::int32, {int64_t(1) << std::min(row_bits + 2, 32)});
  context.allocate({&all_keys, &slots});
  fill_bytes(context, slots, 0xff);
  uint64_t* keys = all_keys.data<uint64_t>();
  const SiteHash hash{slots.data<unsigned>(), keys, unsigned(slots.numel() - 1),
                      (1u << row_bits) - 1};
  for_each(context, g.rows + taps, [=] CVOPS_DEVICE(int64_t i) {
    const Site site = i < g.rows ? g.site(i) : Site{};
    uint64_t key = site.scene;
    int later_taps = taps;
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = g.axes[a];
      int x = site.at[a];
      if (i >= g.rows)
        x = int(i - g.rows) / (later_taps /= axis.kernel) % axis.kernel * axis.dilation -
            axis.padding;
      key = key * (axis.size + axis.padding) + x;
    }
    keys[i] = site.scene < 0 ? kOutside : key;
  });
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    if (keys[row] != kOutside && (row == 0 || keys[row] != keys[row - 1])) hash.insert(row);
  });
  return hash;
}

}  // namespace
}  // namespace CVOPS_BACKEND
