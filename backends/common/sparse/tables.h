// Building the tables of pairs, on both native backends.
#pragma once

#include <algorithm>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

using namespace sparse;

// The lowest row of each site. A slot has a row in its low bits and more of the key's hash in the
// rest, so that a search reads a key only where it will almost surely match.
struct SiteHash {
  static constexpr unsigned kFree = ~0u;
  unsigned* slots;
  const int64_t* keys;
  unsigned last_slot, row_mask;

  CVOPS_INLINE static uint64_t mixed(uint64_t key) {
    key *= 0x9e3779b97f4a7c15;
    key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
    return key ^ key >> 32;
  }
  CVOPS_INLINE bool holds(unsigned slot, uint64_t hash, int64_t key) const {
    return (slot ^ unsigned(hash >> 32)) <= row_mask && keys[slot & row_mask] == key;
  }

  CVOPS_DEVICE void insert(unsigned row) const {
    const uint64_t hash = mixed(keys[row]);
    const unsigned own = (unsigned(hash >> 32) & ~row_mask) | row;
    for (unsigned i = hash & last_slot;; i = (i + 1) & last_slot) {
      const unsigned slot = swap_if_equal(slots + i, kFree, own);
      if (slot == kFree) return;
      if (holds(slot, hash, keys[row])) return lower_to(slots + i, own, slot);
    }
  }

  CVOPS_INLINE int find(int64_t key) const {
    const uint64_t hash = mixed(key);
    for (unsigned i = hash & last_slot;; i = (i + 1) & last_slot) {
      const unsigned slot = slots[i];
      if (slot == kFree) return kNoPair;
      if (holds(slot, hash, key)) return slot & row_mask;
    }
  }
};

// The geometry is the transposed one, of stride 1, that leads from an output to its inputs. With
// odd kernels pairs come in twos, so half of the taps are searched.
void sparse_neighbours(const Context& context, const Tensor& indices, const Tensor& result,
                       const Options& options) {
  const Geometry g(indices, options);
  const int row_bits = bits_for(g.rows);
  Tensor all_keys = Tensor::dense(Dtype::int64, {g.rows});
  Tensor slots = Tensor::dense(Dtype::int32, {int64_t(1) << std::min(row_bits + 2, 32)});
  context.allocate({&all_keys, &slots});
  fill_bytes(context, slots, 0xff);
  fill_bytes(context, result, 0xff);
  int64_t* keys = all_keys.data<int64_t>();
  const SiteHash hash{slots.data<unsigned>(), keys, unsigned(slots.numel() - 1),
                      (1u << row_bits) - 1};
  int centre = 0, *table = result.data<int>();
  for (const Axis& axis : g.axes) centre = centre * axis.kernel + axis.kernel / 2;
  const bool is_symmetric = g.taps % 2;

  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) { keys[row] = g.key_of(g.site(row)); });
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    if (keys[row] >= 0 && (row == 0 || keys[row] != keys[row - 1])) hash.insert(row);
  });
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    table[row * g.taps + centre] = keys[row] < 0 ? kBadSite : row;
    if (keys[row] < 0 || hash.find(keys[row]) != row) return;
    g.for_each_pair(g.site(row), is_symmetric ? centre : g.taps, [&](int tap, int64_t key) {
      const int64_t other = hash.find(key);
      if (other < 0) return;
      table[row * g.taps + tap] = other;
      if (is_symmetric) table[(other + 1) * g.taps - 1 - tap] = row;
    });
  });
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
    g.for_each_pair(g.site(row), g.taps, [&](int, uint64_t key) {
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
    g.for_each_pair(g.site(row), g.taps, [&](int tap, uint64_t key) {
      const int64_t out_row = totals[key / 64] - count_bits(words[key / 64] >> key % 64);
      lower_to(table + out_row * g.taps + tap, row, unsigned(kNoPair));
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
