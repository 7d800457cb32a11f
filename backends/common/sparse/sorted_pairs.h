// Builds a regular or transposed layer's rulebook by sorting its pairs by their output sites. That
// serves grids which are too large for the bitmap of rulebook.h. Both native backends compile this
// file, and each supplies `argsort_keys`. `indices` is (N, 1 + axes), and all tensors are
// contiguous.
#pragma once

#include "common/sparse/rulebook.h"

namespace CVOPS_BACKEND {
namespace {

// Writes to `order` the indices that sort the keys stably. No key has more than `bits` bits.
void argsort_keys(const Context& context, const uint64_t* keys, int64_t count, int bits,
                  int* order);

// The first step. It writes each row's owner to `owner_of_row` (N), and numbers the owners' pairs
// row by row. `pair_starts` (N + 3) gets each row's first number, and then a `Counts` whose first
// member is the number of pairs. It synchronises to return those counts.
CVOPS_KERNEL(count_sparse_pairs, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt32, 1> pair_starts, Arg<kInt32, 1> owner_of_row,
             sparse::GridOptions grid_options, sparse::KernelOptions kernel_options, int64_t& pairs,
             int64_t& duplicates, int64_t& bad_sites) {
  const Geometry g(indices, grid_options, kernel_options);
  const SiteHash hash = hash_sites(context, Geometry(indices, grid_options), 0);
  int *starts = pair_starts.data<int>(), *owners = owner_of_row.data<int>();
  Counts counts, *device_counts = reinterpret_cast<Counts*>(starts + g.rows);
  fill_bytes(context, pair_starts, 0);
  for_each(context, g.rows, [=] CVOPS_DEVICE(int64_t row) {
    if (hash.keys[row] == kBadKey) atomic_increment(&device_counts->bad_sites);
    if ((owners[row] = hash.owner_of(row)) != row)
      return void(atomic_increment(&device_counts->duplicates));
    int count = 0;
    g.for_each_pair(g.site(row), [&](int, uint64_t) { ++count; });
    starts[row + 1] = count;
  });
  inclusive_scan(context, starts, g.rows + 1);
  copy_to_host(context, &counts, device_counts, sizeof(counts));
  pairs = counts.outputs, duplicates = counts.duplicates, bad_sites = counts.bad_sites;
}

// The second step. It writes each pair's output row to `out_row_of_pair` (P), and synchronises to
// return the number M of output sites. The first M entries of `out_keys` (P) get their sorted keys.
CVOPS_KERNEL(sort_sparse_pairs, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt32, 1> pair_starts, Arg<kInt32, 1> out_row_of_pair, Arg<kInt64, 1> out_keys,
             sparse::GridOptions grid_options, sparse::KernelOptions kernel_options,
             int64_t key_bits, int64_t& sites) {
  const int64_t pairs = out_keys.sizes[0];
  if (pairs == 0) return;
  const Geometry g(indices, grid_options, kernel_options);
  Tensor key_storage = Tensor::dense(Dtype::int64, {pairs}),
         lists = Tensor::dense(Dtype::int32, {2, pairs});
  context.allocate({&key_storage, &lists});
  uint64_t* keys = key_storage.data<uint64_t>();
  int *order = lists.data<int>(), *prefix = order + pairs;
  for_each(context, g.rows, [=, starts = pair_starts.data<int>()] CVOPS_DEVICE(int64_t row) {
    int pair = starts[row];
    if (pair == starts[row + 1]) return;
    g.for_each_pair(g.site(row), [&](int, uint64_t key) { keys[pair++] = key; });
  });
  argsort_keys(context, keys, pairs, key_bits, order);
  for_each(context, pairs, [=] CVOPS_DEVICE(int64_t i) {
    prefix[i] = i == 0 || keys[order[i]] != keys[order[i - 1]];
  });
  inclusive_scan(context, prefix, pairs);
  for_each(context, pairs,
           [=, out_rows = out_row_of_pair.data<int>(),
            distinct = out_keys.data<uint64_t>()] CVOPS_DEVICE(int64_t i) {
    out_rows[order[i]] = prefix[i] - 1;
    if (i == 0 || prefix[i] != prefix[i - 1]) distinct[prefix[i] - 1] = keys[order[i]];
  });
  int count;
  copy_to_host(context, &count, prefix + pairs - 1, sizeof(count));
  sites = count;
}

// The last step. It fills `out_indices` (M, 1 + axes) with the sorted output sites, and `result`
// (M, K) with the rulebook.
CVOPS_KERNEL(pair_sorted_sparse_sites, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt32, 1> pair_starts, Arg<kInt32, 1> out_row_of_pair, Arg<kInt64, 1> out_keys,
             Arg<kInt32, 2> out_indices, Arg<kInt32, 2> result, sparse::GridOptions grid_options,
             sparse::KernelOptions kernel_options) {
  const Geometry g(indices, grid_options, kernel_options);
  fill_bytes(context, result, 0xff);
  for_each(context, g.rows,
           [=, starts = pair_starts.data<int>(), out_rows = out_row_of_pair.data<int>(),
            rulebook = result.data<int>()] CVOPS_DEVICE(int64_t row) {
    int pair = starts[row];
    if (pair == starts[row + 1]) return;
    g.for_each_pair(g.site(row), [&](int tap, uint64_t) {
      rulebook[int64_t(out_rows[pair++]) * g.taps + tap] = row;
    });
  });
  unravel_keys(context, g, out_keys.data<uint64_t>(), out_indices);
}

}  // namespace
}  // namespace CVOPS_BACKEND
