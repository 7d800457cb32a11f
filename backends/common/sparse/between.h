// Builds the rulebook between two given sets of sites. Both native backends compile this file.
#pragma once

#include "common/sparse/site_hash.h"

namespace CVOPS_BACKEND {
namespace {

// Fills `result` (M, K) with the owner among `indices` (N, 1 + axes) that each row of `out_indices`
// (M, 1 + axes) reads at each tap, and writes each side's owners. Only an owner among the outputs
// gets pairs, so no tap reads a row twice. A bad output has kBadSite at tap 0. A bad input could
// have been meant for any output, so then every row has.
//
// The options describe the way back, from the outputs' grid to the inputs'.
CVOPS_KERNEL(pair_given_sites, const Context& context, Arg<kIndex, 2> indices,
             Arg<kIndex, 2> out_indices, Arg<kInt32, 2> result, Arg<kInt32, 1> owner_of_input,
             Arg<kInt32, 1> owner_of_output, sparse::GridOptions grid_options,
             sparse::KernelOptions kernel_options) {
  GridOptions input_grid = grid_options;
  input_grid.shape = kernel_options.out_shape;
  const Geometry back(out_indices, grid_options, kernel_options);
  const SiteHash inputs = hash_sites(context, Geometry(indices, input_grid), 0);
  const SiteHash outputs = hash_sites(context, Geometry(out_indices, grid_options), 0);
  Tensor flag = Tensor::dense(Dtype::int32, {1});
  context.allocate({&flag});
  fill_bytes(context, flag, 0);
  fill_bytes(context, result, 0xff);
  int* has_bad_input = flag.data<int>();
  for_each(context, indices.sizes[0],
           [=, owners = owner_of_input.data<int>()] CVOPS_DEVICE(int64_t row) {
    owners[row] = inputs.owner_of(row);
    if (inputs.keys[row] == kBadKey) store_relaxed(has_bad_input, 1);
  });
  for_each_heavy(context, back.rows,
                 [=, owners = owner_of_output.data<int>(),
                  rulebook = result.data<int>()] CVOPS_DEVICE(int64_t row) {
    int* entries = rulebook + row * back.taps;
    if ((owners[row] = outputs.owner_of(row)) == row) {
      back.for_each_pair(back.site(row), [&](int tap, uint64_t key) {
        if (const int found = inputs.find(key); found >= 0) entries[tap] = found;
      });
    }
    if (*has_bad_input || outputs.keys[row] == kBadKey) entries[0] = kBadSite;
  });
}

}  // namespace
}  // namespace CVOPS_BACKEND
