// Searches among sites that lie in no grid, so their coordinates may be any int32 values, on any
// number of axes. Both native backends compile this file. All tensors are contiguous.
#pragma once

#include <algorithm>

#include "common/core/portable.h"
#include "common/sparse/geometry.h"

namespace CVOPS_BACKEND {
namespace {

// Returns a 64-bit digest of a row. It is linear, so the digest of a site plus an offset is the sum
// of their digests.
CVOPS_INLINE uint64_t digest_of(const int* row, int columns) {
  uint64_t digest = 0;
  for (int c = 0; c < columns; ++c) digest = digest * 0xc2b2ae3d27d4eb4f + int64_t(row[c]);
  return digest;
}

// An open-addressing table from a site to the lowest row at it. A slot holds a row in its low bits
// and a tag of hash bits in the rest. Different sites can have one digest, so a lookup whose tag
// matches goes on to compare the coordinates. Eight neighbours along the last axis start in the
// same 32 bytes of slots.
struct RowHash {
  static constexpr unsigned kEmptySlot = ~0u, kProbeStride = 9;
  unsigned* slots;
  const int* sites;
  int columns;
  unsigned slot_mask, row_mask;

  static Tensor storage_for(int64_t rows) {
    return Tensor::dense(Dtype::int32, {int64_t(1) << std::min(bits_for(rows) + 2, 32)});
  }
  RowHash(const Context& context, const Tensor& storage, const Tensor& rows)
      : slots(storage.data<unsigned>()),
        sites(rows.data<int>()),
        columns(rows.sizes[1]),
        slot_mask(storage.numel() - 1),
        row_mask((1u << bits_for(rows.sizes[0])) - 1) {
    fill_bytes(context, storage, 0xff);
  }

  struct Probe {
    unsigned position, tag;
  };
  CVOPS_INLINE Probe probe_for(uint64_t digest) const {
    uint64_t hash = digest / 8 * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return {(unsigned(hash >> 32) ^ unsigned(digest % 8)) & slot_mask,
            (unsigned(hash) + (unsigned(digest) << 29)) & ~row_mask};
  }
  CVOPS_INLINE const int* site(int64_t row) const { return sites + row * columns; }

  // Whether the row is at `wanted` plus `offset`, which may be null. The sum cannot wrap around.
  CVOPS_INLINE bool is_at(int64_t row, const int* wanted, const int* offset) const {
    bool is_equal = true;
    for (int c = 0; c < columns; ++c)
      is_equal &= site(row)[c] == int64_t(wanted[c]) + (offset ? offset[c] : 0);
    return is_equal;
  }

  // Many threads may insert at once. Among rows at one site, atomic_min keeps the lowest.
  CVOPS_DEVICE void insert(unsigned row) const {
    if (row > 0 && is_at(row - 1, site(row), nullptr)) return;  // It cannot be the lowest.
    for (auto [position, tag] = probe_for(digest_of(site(row), columns));;
         position = (position + kProbeStride) & slot_mask) {
      const unsigned slot = atomic_cas(slots + position, kEmptySlot, tag | row);
      if (slot == kEmptySlot) return;
      if ((slot ^ tag) <= row_mask && is_at(slot & row_mask, site(row), nullptr))
        return atomic_min(slots + position, tag | row, slot);
    }
  }

  CVOPS_INLINE int find(uint64_t digest, const int* wanted, const int* offset) const {
    for (auto [position, tag] = probe_for(digest);;
         position = (position + kProbeStride) & slot_mask) {
      const unsigned slot = slots[position];
      if (slot == kEmptySlot) return sparse::kNoPair;
      if ((slot ^ tag) <= row_mask && is_at(slot & row_mask, wanted, offset))
        return slot & row_mask;
    }
  }
};

// Fills `result` (M, K) with the lowest row of `sites` (N, C) that equals each row of `queries`
// (M, C) plus each row of `offsets` (K, C), or -1.
CVOPS_KERNEL(look_up_sites, const Context& context, Arg<kInt32, 2> sites, Arg<kInt32, 2> queries,
             Arg<kInt32, 2> offsets, Arg<kInt32, 2> result) {
  const int64_t count = sites.sizes[0], rows = queries.sizes[0], taps = offsets.sizes[0];
  Tensor slots = RowHash::storage_for(count);
  Tensor digest_storage = Tensor::dense(Dtype::int64, {rows + taps});
  context.allocate({&slots, &digest_storage});
  const RowHash hash(context, slots, sites);
  uint64_t* digests = digest_storage.data<uint64_t>();
  const int *wanted = queries.data<int>(), *shifts = offsets.data<int>(), columns = hash.columns;
  for_each(context, std::max(count, rows + taps), [=] CVOPS_DEVICE(int64_t i) {
    if (i < rows + taps)
      digests[i] =
          digest_of(i < rows ? wanted + i * columns : shifts + (i - rows) * columns, columns);
    if (i < count) hash.insert(i);
  });
  for_each(context, rows, taps,
           [=, rulebook = result.data<int>()] CVOPS_DEVICE(int64_t row, int64_t tap) {
    rulebook[row * taps + tap] = hash.find(digests[row] + digests[rows + tap],
                                           wanted + row * columns, shifts + tap * columns);
  });
}

// Rounds each column of `sites` (N, C) down to a multiple of its entry in `steps` (C), and numbers
// the distinct results in the order of their first rows. `total` (1) gets their number V. The first
// V rows of `cells` (N, C) and `first_rows` (N) get each one's coordinates and lowest row, and the
// rest repeat row 0. `cell_of_row` (N) gets each row's number. N is at least 1.
CVOPS_KERNEL(number_distinct_sites, const Context& context, Arg<kInt32, 2> sites,
             Arg<kInt32, 1> steps, Arg<kInt32, 2> cells, Arg<kInt32, 1> first_rows,
             Arg<kInt32, 1> cell_of_row, Arg<kInt32, 1> total) {
  const int64_t rows = sites.sizes[0], columns = sites.sizes[1];
  Tensor slots = RowHash::storage_for(rows), rounded = Tensor::dense(Dtype::int32, {rows, columns});
  Tensor prefix_counts = Tensor::dense(Dtype::int32, {rows});
  context.allocate({&slots, &rounded, &prefix_counts});
  const RowHash hash(context, slots, rounded);
  int *prefix = prefix_counts.data<int>(), *numbers = cell_of_row.data<int>();
  for_each(context, rows, columns,
           [=, given = sites.data<int>(), sizes = steps.data<int>(),
            target = rounded.data<int>()] CVOPS_DEVICE(int64_t row, int64_t c) {
    const int x = given[row * columns + c], rest = sizes[c] > 1 ? x % sizes[c] : 0;
    target[row * columns + c] = unsigned(x) - (rest < 0 ? rest + sizes[c] : rest);
  });
  for_each(context, rows, [=] CVOPS_DEVICE(int64_t row) { hash.insert(row); });
  // Until the last loop, `numbers` holds the lowest row of each row's cell.
  for_each(context, rows, [=] CVOPS_DEVICE(int64_t row) {
    numbers[row] = hash.find(digest_of(hash.site(row), columns), hash.site(row), nullptr);
    prefix[row] = numbers[row] == row;
  });
  inclusive_scan(context, prefix, rows);
  for_each(context, rows,
           [=, listed = cells.data<int>(), firsts = first_rows.data<int>(),
            count = total.data<int>()] CVOPS_DEVICE(int64_t row) {
    const auto list = [&](int64_t place, int source) {
      firsts[place] = source;
      for (int c = 0; c < columns; ++c) listed[place * columns + c] = hash.site(source)[c];
    };
    if (numbers[row] == row) list(prefix[row] - 1, row);
    if (row >= prefix[rows - 1]) list(row, 0);
    if (row == 0) *count = prefix[rows - 1];
    numbers[row] = prefix[numbers[row]] - 1;
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
