// A hash table from a site's key to its owner, which is the lowest row at that site. Both native
// backends compile this file.
#pragma once

#include <algorithm>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

using namespace sparse;

constexpr uint64_t kBadKey = ~uint64_t(0);  // the key of a row whose site is out of range

// The table uses open addressing, with a fixed probe stride. Eight consecutive keys, which are
// neighbours along the last axis, start in the same 32-byte sector of slots, so nearby lookups
// share memory traffic.
//
// A slot holds a row in its low bits, and a tag of further hash bits in the rest. A lookup reads
// the row's full key only if the tag matches, and then the key almost always does.
struct SiteHash {
  static constexpr unsigned kEmptySlot = ~0u, kProbeStride = 9;
  unsigned* slots;
  const uint64_t* keys;
  unsigned slot_mask, row_mask;

  struct Probe {
    unsigned position, tag;
  };
  CVOPS_INLINE Probe probe_for(uint64_t key) const {
    uint64_t hash = key / 8 * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return {(unsigned(hash >> 32) ^ unsigned(key % 8)) & slot_mask,
            (unsigned(hash) + (unsigned(key) << 29)) & ~row_mask};
  }
  CVOPS_INLINE bool matches(unsigned slot, unsigned tag, uint64_t key) const {
    return (slot ^ tag) <= row_mask && keys[slot & row_mask] == key;
  }

  // Many threads may insert at once. Among rows with equal keys, atomic_min keeps the lowest.
  CVOPS_DEVICE void insert(unsigned row) const {
    for (auto [position, tag] = probe_for(keys[row]);;
         position = (position + kProbeStride) & slot_mask) {
      const unsigned slot = atomic_cas(slots + position, kEmptySlot, tag | row);
      if (slot == kEmptySlot) return;
      if (matches(slot, tag, keys[row])) return atomic_min(slots + position, tag | row, slot);
    }
  }

  // Returns the owner of the site with this key, or kNoPair.
  CVOPS_INLINE int find(uint64_t key) const {
    for (auto [position, tag] = probe_for(key);; position = (position + kProbeStride) & slot_mask) {
      const unsigned slot = slots[position];
      if (slot == kEmptySlot) return kNoPair;
      if (matches(slot, tag, key)) return slot & row_mask;
    }
  }

  // Returns the owner of a row of the hashed tensor. A row with a bad site owns itself.
  CVOPS_INLINE int owner_of(int row) const { return keys[row] == kBadKey ? row : find(keys[row]); }
};

struct alignas(16) EmptySlots {
  unsigned slots[4] = {SiteHash::kEmptySlot, SiteHash::kEmptySlot, SiteHash::kEmptySlot,
                       SiteHash::kEmptySlot};
};

// Builds the table in scratch memory, with one loop for the keys and one for the insertions.
//
// Here a key is a row-major index in a grid that has a margin as wide as the padding on each axis.
// So a submanifold layer's tap adds the same delta to every key, and a neighbour beyond an edge
// lands in the margin, where it finds no site. The deltas of the `taps` taps are stored in `keys`
// after the rows' keys.
inline SiteHash hash_sites(const Context& context, const Geometry& g, int taps) {
  const int row_bits = bits_for(g.rows);
  Tensor key_storage = Tensor::dense(Dtype::int64, {g.rows + taps});
  Tensor slots = Tensor::dense(Dtype::int32, {int64_t(1) << std::min(row_bits + 2, 32)});
  context.allocate({&key_storage, &slots});
  uint64_t* keys = key_storage.data<uint64_t>();
  const SiteHash hash{slots.data<unsigned>(), keys, unsigned(slots.numel() - 1),
                      (1u << row_bits) - 1};
  const int64_t key_count = key_storage.numel(), slot_quads = slots.numel() / 4;
  for_each(context, std::max(key_count, slot_quads), [=] CVOPS_DEVICE(int64_t i) {
    // Clearing the slots here saves CUDA a launch.
    if (i < slot_quads) reinterpret_cast<EmptySlots*>(hash.slots)[i] = {};
    if (i >= key_count) return;
    const Site site = i < g.rows ? g.site(i) : Site{};
    uint64_t key = site.batch_index;
    int tap_divisor = taps;
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = g.axes[a];
      int x = site.coords[a];
      if (i >= g.rows)
        x = int(i - g.rows) / (tap_divisor /= axis.kernel) % axis.kernel * axis.dilation -
            axis.padding;
      key = key * (axis.size + axis.padding) + x;
    }
    keys[i] = site.batch_index < 0 ? kBadKey : key;
  });
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    // A row that repeats the previous row's site cannot be the owner, so it is skipped.
    if (keys[row] != kBadKey && (row == 0 || keys[row] != keys[row - 1])) hash.insert(row);
  });
  return hash;
}

}  // namespace
}  // namespace CVOPS_BACKEND
