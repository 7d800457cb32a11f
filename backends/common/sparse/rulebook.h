// Builds rulebooks (MinkowskiEngine's kernel maps). Both native backends compile this file.
//
// A rulebook is (M, K) int32. Entry (m, k) is the input row that output row m reads at kernel
// offset (tap) k, or -1. In every kernel here `indices` is (N, 1 + axes), and all tensors are
// contiguous. One call of a loop's body is a thread on CUDA.
#pragma once

#include "common/sparse/site_hash.h"

namespace CVOPS_BACKEND {
namespace {

// Writes to `result` (N) each row's owner, the lowest row at the same site.
CVOPS_KERNEL(sparse_owners, const Context& context, Arg<kIndex, 2> indices, Arg<kInt32, 1> result,
             sparse::GridOptions options) {
  const Geometry g(indices, options);
  for_each(context, g.rows,
           [hash = hash_sites(context, g, 0), owners = result.data<int>()] CVOPS_DEVICE(
               int64_t row) { owners[row] = hash.owner_of(row); });
}

// Builds a submanifold layer's rulebook in `result` (N, K) by hash lookups, and writes each row's
// owner to `owner_of_row` (N). A row's centre tap names the row itself, or is kBadSite. Its other
// taps name owners.
CVOPS_KERNEL(sparse_neighbours, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt32, 2> result, Arg<kInt32, 1> owner_of_row, sparse::GridOptions grid_options,
             sparse::KernelOptions kernel_options) {
  const Geometry g(indices, grid_options, kernel_options);
  const int taps = g.taps;
  const SiteHash hash = hash_sites(context, g, taps);
  const uint64_t *keys = hash.keys, *tap_deltas = keys + g.rows;
  int centre = 0, *rulebook = result.data<int>(), *owners = owner_of_row.data<int>();
  for (const Axis& axis : g.axes) centre = centre * axis.kernel + axis.kernel / 2;
#ifdef __CUDACC__
  // A thread looks up one (row, tap). The centre tap's lookup finds the row's owner.
  for_each(context, g.rows, taps, [=] CVOPS_DEVICE(int64_t row, int tap) {
    const bool is_bad = keys[row] == kBadKey;
    const int found = is_bad ? kNoPair : hash.find(keys[row] + tap_deltas[tap]);
    rulebook[row * taps + tap] = tap != centre ? found : is_bad ? kBadSite : row;
    if (tap == centre) owners[row] = is_bad ? row : found;
  });
#else
  // A call takes a whole row. If the kernel's sides are odd the rulebook is symmetric, so it looks
  // up half of the taps and writes each pair in both directions. A GPU would lose more by those
  // scattered writes than it saves.
  fill_bytes(context, result, 0xff);
  for_each(context, g.rows, [=, rows = g.rows](int64_t row) {
    const int taps_to_search = taps % 2 ? centre : taps;
    for (int tap = 0; tap <= centre && row + 4 < rows; ++tap)
      __builtin_prefetch(hash.slots + hash.probe_for(keys[row + 4] + tap_deltas[tap]).position);
    owners[row] = hash.owner_of(row);
    rulebook[row * taps + centre] = keys[row] == kBadKey ? kBadSite : row;
    for (int tap = 0; tap < taps_to_search && owners[row] == row && keys[row] != kBadKey; ++tap) {
      const int64_t neighbour = hash.find(keys[row] + tap_deltas[tap]);
      rulebook[row * taps + tap] = neighbour;
      if (neighbour >= 0 && taps % 2) rulebook[(neighbour + 1) * taps - 1 - tap] = row;
    }
  });
  // The other rows of a duplicate site copy their owner's neighbours.
  for_each(context, g.rows, [=](int64_t row) {
    if (owners[row] == row) return;
    std::copy_n(rulebook + int64_t(owners[row]) * taps, taps, rulebook + row * taps);
    rulebook[row * taps + centre] = row;
  });
#endif
}

// Finds the lowest `row` whose site is out of range, or -1, and its index in `column`. It
// synchronises to return them.
CVOPS_KERNEL(find_bad_sparse_site, const Context& context, Arg<kIndex, 2> indices,
             sparse::GridOptions options, int64_t column, int64_t& row, int64_t& index) {
  constexpr unsigned kNone = ~0u;
  const Geometry g(indices, options);
  Tensor lowest = Tensor::dense(Dtype::int32, {1});
  context.allocate({&lowest});
  fill_bytes(context, lowest, 0xff);
  for_each(context, g.rows, [=, target = lowest.data<unsigned>()] CVOPS_DEVICE(int64_t i) {
    if (g.site(i).batch_index < 0) atomic_min(target, i, kNone);
  });
  int found, narrow;
  copy_to_host(context, &found, lowest.address, sizeof(found));
  if ((row = found) < 0) return;
  const int64_t place = row * g.columns + column;
  if (indices.dtype == Dtype::int64)
    return copy_to_host(context, &index, indices.data<int64_t>() + place, sizeof(index));
  copy_to_host(context, &narrow, indices.data<int>() + place, sizeof(narrow));
  index = narrow;
}

// Writes to `result` the rows that are not their own owners, in order. It has room for just those.
CVOPS_KERNEL(list_repeated_sites, const Context& context, Arg<kInt32, 1> owner_of_row,
             Arg<kInt32, 1> result) {
  const int64_t rows = owner_of_row.sizes[0];
  Tensor prefix_counts = Tensor::dense(Dtype::int32, {rows});
  context.allocate({&prefix_counts});
  int *prefix = prefix_counts.data<int>(), *owners = owner_of_row.data<int>();
  for_each(context, rows, [=] CVOPS_DEVICE(int64_t row) { prefix[row] = owners[row] != row; });
  inclusive_scan(context, prefix, rows);
  for_each(context, rows, [=, repeats = result.data<int>()] CVOPS_DEVICE(int64_t row) {
    if (owners[row] != row) repeats[prefix[row] - 1] = row;
  });
}

// Turns the key of each output site into a row of `out_indices` (M, 1 + axes).
void unravel_keys(const Context& context, const Geometry& g, const uint64_t* keys,
                  const Tensor& out_indices) {
  for_each(context, out_indices.sizes[0],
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

struct Counts {
  int outputs, duplicates, bad_sites;
};

// The first half of building a regular or transposed layer's rulebook. It finds the output sites,
// and synchronises to return their count so that the host can allocate.
//
// A call takes one input row, writes its owner to `owner_of_row` (N), and sets a bit in `bitmap`
// (W + 1) for each output cell that the row feeds. The bitmap's last word is scratch.
// `prefix_counts` (W + 2) gets the inclusive scan of the words' popcounts, which numbers the output
// sites in sorted order without a sort. Its last three entries form a `Counts`, so one copy brings
// the host all three results: the number of output sites, of rows that are not owners, and of rows
// whose site is out of range.
CVOPS_KERNEL(mark_sparse_sites, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt64, 1> bitmap, Arg<kInt32, 1> prefix_counts, Arg<kInt32, 1> owner_of_row,
             sparse::GridOptions grid_options, sparse::KernelOptions kernel_options, int64_t& sites,
             int64_t& duplicates, int64_t& bad_sites) {
  Counts counts;
  const Geometry g(indices, grid_options, kernel_options);
  const SiteHash hash = hash_sites(context, Geometry(indices, grid_options), 0);
  const int64_t length = bitmap.numel() - 1;
  uint64_t* words = bitmap.data<uint64_t>();
  int *prefix = prefix_counts.data<int>(), *owners = owner_of_row.data<int>();
  Counts* device_counts = reinterpret_cast<Counts*>(prefix + length - 1);
  int *duplicate_count = reinterpret_cast<int*>(words + length), *bad_count = duplicate_count + 1;
  fill_bytes(context, bitmap, 0);
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    if (hash.keys[row] == kBadKey) atomic_increment(bad_count);
    if ((owners[row] = hash.owner_of(row)) != row) return void(atomic_increment(duplicate_count));
    g.for_each_pair(g.site(row), [&](int, uint64_t key) {
      atomic_or(words + key / 64, uint64_t(1) << key % 64);
    });
  });
  for_each(context, length, [=] CVOPS_DEVICE(int64_t i) {
    prefix[i] = popcount(words[i]);
    if (i == 0) device_counts->duplicates = *duplicate_count, device_counts->bad_sites = *bad_count;
  });
  inclusive_scan(context, prefix, length);
  copy_to_host(context, &counts, device_counts, sizeof(counts));
  sites = unsigned(counts.outputs), duplicates = counts.duplicates, bad_sites = counts.bad_sites;
}

// The second half, which reads what mark_sparse_sites wrote. It fills `out_indices` (M, 1 + axes)
// with the sorted output sites, and `result` (M, K) with the rulebook.
CVOPS_KERNEL(pair_sparse_sites, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt64, 1> bitmap, Arg<kInt32, 1> prefix_counts, Arg<kInt32, 1> owner_of_row,
             Arg<kInt32, 2> out_indices, Arg<kInt32, 2> result, sparse::GridOptions grid_options,
             sparse::KernelOptions kernel_options) {
  const Geometry g(indices, grid_options, kernel_options);
  const uint64_t* words = bitmap.data<uint64_t>();
  const int* prefix = prefix_counts.data<int>();
  Tensor out_keys = Tensor::dense(Dtype::int64, {result.sizes[0]});
  context.allocate({&out_keys});
  uint64_t* keys = out_keys.data<uint64_t>();
  fill_bytes(context, result, 0xff);
  // Each owner writes itself into the output rows that it feeds. An output's row is the number of
  // set bits before its own.
  for_each(context, g.rows,
           [=, owners = owner_of_row.data<int>(),
            rulebook = result.data<int>()] CVOPS_DEVICE(int64_t row) {
    if (owners[row] != row) return;
    g.for_each_pair(g.site(row), [&](int tap, uint64_t key) {
      const int64_t out_row = prefix[key / 64] - popcount(words[key / 64] >> key % 64);
      rulebook[out_row * g.taps + tap] = row;
    });
  });
  // Each word of the bitmap lists the keys of its set bits.
  for_each(context, bitmap.numel() - 1, [=] CVOPS_DEVICE(int64_t i) {
    for (uint64_t bits = words[i]; bits; bits &= bits - 1)
      keys[prefix[i] - popcount(bits)] = i * 64 + popcount(~bits & (bits - 1));
  });
  unravel_keys(context, g, keys, out_indices);
}

// Inverts the rulebook `forward` (M, K) into `result` (N, K), which has the output row that each
// input row feeds at each tap. No tap reads a row twice, so the scattered writes never collide.
CVOPS_KERNEL(reverse_sparse_table, const Context& context, Arg<kIndex, 2> forward,
             Arg<kInt32, 2> result) {
  const int64_t rows = result.sizes[0], taps = result.sizes[1];
  fill_bytes(context, result, 0xff);
  for_each<4>(context, forward.sizes[0], taps,
              [=, rulebook = Indices(forward), reverse = result.data<int>()] CVOPS_DEVICE(
                  int64_t row, int64_t tap) {
    const int64_t in_row = rulebook[row * taps + tap];
    if (in_row >= 0 && in_row < rows) reverse[in_row * taps + tap] = row;
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
