// Building the tables of pairs, on both native backends.
#pragma once

#include <algorithm>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

using namespace sparse;

// The lowest row of each site. Eight cells along the last axis share a sector of slots. A slot has
// a row in its low bits and more of the key's hash in the rest, so that a search reads a key only
// where it will almost surely match.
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
      const unsigned slot = swap_if_equal(slots + place, kFree, mark | row);
      if (slot == kFree) return;
      if (holds(slot, mark, keys[row])) return lower_to(slots + place, mark | row, slot);
    }
  }

  CVOPS_INLINE int find(uint64_t key) const {
    for (auto [place, mark] = probe_for(key);; place = (place + kStride) & last_slot) {
      const unsigned slot = slots[place];
      if (slot == kFree) return kNoPair;
      if (holds(slot, mark, key)) return slot & row_mask;
    }
  }
};

// Keys are places in a grid with a margin as wide as the kernel reaches. So a tap moves every key
// by the same step, and what falls off an edge finds no site.
void sparse_neighbours(const Context& context, const Tensor& indices, const Tensor& result,
                       const Options& options) {
  constexpr uint64_t kOutside = ~uint64_t(0);
  const Geometry g(indices, options);
  const int row_bits = bits_for(g.rows), taps = g.taps;
  Tensor all_keys = Tensor::dense(Dtype::int64, {g.rows + taps});
  Tensor slots = Tensor::dense(Dtype::int32, {int64_t(1) << std::min(row_bits + 2, 32)});
  Tensor own_entries = Tensor::dense(Dtype::int32, {g.rows});
  context.allocate({&all_keys, &slots, &own_entries});
  fill_bytes(context, slots, 0xff);
  uint64_t *keys = all_keys.data<uint64_t>(), *steps = keys + g.rows;
  const SiteHash hash{slots.data<unsigned>(), keys, unsigned(slots.numel() - 1),
                      (1u << row_bits) - 1};
  int centre = 0, *owners = own_entries.data<int>();
  for (const Axis& axis : g.axes) centre = centre * axis.kernel + axis.kernel / 2;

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
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    owners[row] = keys[row] == kOutside ? kBadSite : hash.find(keys[row]);
  });
#ifdef __CUDACC__
  for_each(context, g.rows, taps,
           [=, table = result.data<int>()] CVOPS_DEVICE(int64_t row, int tap) {
    const int owner = owners[row];
    table[row * taps + tap] = tap == centre  ? (owner < 0 ? kBadSite : row)
                              : owner == row ? hash.find(keys[row] + steps[tap])
                                             : kNoPair;
  });
#else
  // With odd kernels pairs come in twos. A GPU loses more by the scattered writes than it saves.
  fill_bytes(context, result, 0xff);
  for_each(context, g.rows, [=, table = result.data<int>(), rows = g.rows](int64_t row) {
    const int searched = taps % 2 ? centre : taps;
    for (int tap = 0; tap < searched && row + 4 < rows; ++tap)
      __builtin_prefetch(hash.slots + hash.probe_for(keys[row + 4] + steps[tap]).place);
    table[row * taps + centre] = owners[row] < 0 ? kBadSite : row;
    for (int tap = 0; tap < searched && owners[row] == row; ++tap) {
      const int64_t other = hash.find(keys[row] + steps[tap]);
      table[row * taps + tap] = other;
      if (other >= 0 && taps % 2) table[(other + 1) * taps - 1 - tap] = row;
    }
  });
#endif
}
CVOPS_KERNEL(sparse_neighbours);

// Sets a bit for each output site, and returns how many there are. `totals` counts those through
// each word, which so numbers them in sorted order.
int64_t mark_sparse_sites(const Context& context, const Tensor& indices, const Tensor& bitmap,
                          const Tensor& running_totals, const Options& options) {
  const Geometry g(indices, options);
  uint64_t* words = bitmap.data<uint64_t>();
  int count, *totals = running_totals.data<int>();
  fill_bytes(context, bitmap, 0);
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    g.for_each_pair(g.site(row), [&](int, uint64_t key) {
      set_bits(words + key / 64, uint64_t(1) << key % 64);
    });
  });
  for_each(context, bitmap.numel(),
           [=] CVOPS_DEVICE(int64_t i) { totals[i] = count_bits(words[i]); });
  accumulate(context, totals, bitmap.numel());
  copy_to_host(context, &count, totals + bitmap.numel() - 1, sizeof(count));
  return count;
}
CVOPS_KERNEL(mark_sparse_sites);

void pair_sparse_sites(const Context& context, const Tensor& indices, const Tensor& bitmap,
                       const Tensor& running_totals, const Tensor& out_indices,
                       const Tensor& result, const Options& options) {
  const Geometry g(indices, options);
  const uint64_t* words = bitmap.data<uint64_t>();
  const int* totals = running_totals.data<int>();
  Tensor out_keys = Tensor::dense(Dtype::int64, {result.sizes[0]});
  context.allocate({&out_keys});
  uint64_t* keys = out_keys.data<uint64_t>();
  fill_bytes(context, result, 0xff);
  for_each(context, g.rows, [=, table = result.data<unsigned>()] CVOPS_DEVICE(int64_t row) {
    g.for_each_pair(g.site(row), [&](int tap, uint64_t key) {
      const int64_t out_row = totals[key / 64] - count_bits(words[key / 64] >> key % 64);
      unsigned* entry = table + out_row * g.taps + tap;
      lower_to(entry, row, peek(entry));
    });
  });
  for_each(context, bitmap.numel(), [=] CVOPS_DEVICE(int64_t i) {
    for (uint64_t left = words[i]; left; left &= left - 1)
      keys[totals[i] - count_bits(left)] = i * 64 + count_bits(~left & (left - 1));
  });
  for_each(context, out_keys.numel(),
           [=, sites = out_indices.data<int>()] CVOPS_DEVICE(int64_t row) {
    uint64_t key = keys[row];
    for (int i = kAxes - 1; i >= 0; --i) {
      const int column = i + g.columns - kAxes;
      if (column > 0)
        sites[row * g.columns + column] = key % g.axes[i].out_size, key /= g.axes[i].out_size;
    }
    sites[row * g.columns] = key;
  });
}
CVOPS_KERNEL(pair_sparse_sites);

void reverse_sparse_table(const Context& context, const Tensor& forward, const Tensor& result) {
  const int64_t rows = result.sizes[0], taps = result.sizes[1];
  fill_bytes(context, result, 0xff);
  for_each<4>(context, forward.sizes[0], taps,
              [=, table = Indices(forward), reverse = result.data<int>()] CVOPS_DEVICE(
                  int64_t row, int64_t tap) {
    const int64_t other = table[row * taps + tap];
    if (other >= 0 && other < rows) reverse[other * taps + tap] = row;
  });
}
CVOPS_KERNEL(reverse_sparse_table);

}  // namespace
}  // namespace CVOPS_BACKEND
