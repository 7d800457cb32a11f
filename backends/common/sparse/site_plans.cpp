// The plans of the ops that take sites: those that build rulebooks, and the one that fills a dense
// grid.
#include <algorithm>
#include <numeric>
#include <string>

#include "common/sparse/geometry.h"
#include "common/sparse/products.h"

namespace cvops::sparse {
namespace {

using Axes = IntList<1, kAxes>;

constexpr int64_t kLongestSide = 1 << 30, kLongestStep = 1 << 14, kMostColumns = 64;
// Searching by bricks takes two more launches, which only a rulebook of this many entries repays.
constexpr int64_t kFewestEntriesByBricks = 1 << 21;
// A bitmap of the output grid may have a word for each input and tap, or this many if that is more.
constexpr int64_t kAffordableWords = 1 << 20;

Sizes sizes_of(const Axes& list) {
  Sizes sizes;
  std::copy_n(list.items, sizes.length = list.length, sizes.items);
  return sizes;
}

void require_axes(const Plan& plan, const char* name, const Axes& list, int axes, int64_t lowest,
                  int64_t highest) {
  const auto fits = [&](int64_t x) { return x >= lowest && x <= highest; };
  plan.require(list.length == axes && std::all_of(list.items, list.items + axes, fits),
               {name, " is ", list, "; expected ", axes, " values from ", lowest, " to ", highest});
}

// A batch of grids, checked.
struct Grid {
  int64_t batch;
  Axes shape;

  Grid(const Plan& plan, const char* name, int64_t batch_size, const Axes& sides, int axes)
      : batch(batch_size), shape(sides) {
    plan.require_range("batch_size", batch, 0, kLongestSide);
    require_axes(plan, name, shape, axes, 1, kLongestSide);
    plan.require(cells() < int64_t(1) << 62, {name, " is ", shape, " and batch_size ", batch,
                                              "; expected fewer than 2^62 cells"});
  }

  int64_t cells() const { return (Sizes{batch} + sizes_of(shape)).product(); }
  // Returns the members of `GridOptions` in geometry.h.
  Options options() const { return {{"batch", batch}, {"shape", shape}}; }

  // Checks the shape of the sites (N, 1 + axes) in this grid, and returns them contiguous.
  Tensor sites(const Plan& plan, const char* name, const Tensor& indices) const {
    plan.require_shape(name, indices, {kAnySize, 1 + shape.length});
    require_int32_rows(plan, name, indices);
    return plan.dense(indices);
  }

  // Refuses the first site that is out of range. On CUDA this waits for the stream.
  void require_inside(const Plan& plan, const char* name, const Tensor& sites) const {
    const auto first_bad_site = [&](int column) {
      return plan.launch("find_bad_sparse_site", {sites}, options() + Options{{"column", column}});
    };
    const int64_t row = first_bad_site(0)[0];
    if (row < 0) return;
    std::string site;
    for (int column = 0; column <= shape.length; ++column)
      site += (column ? ", " : "") + std::to_string(first_bad_site(column)[1]);
    plan.refuse({name, " has [", site.c_str(), "] in row ", row,
                 "; expected at least 0 and less than batch_size and the grid's shape, ",
                 Sizes{batch} + sizes_of(shape)});
  }
};

// A layer's window, checked.
struct Window {
  Axes kernel, stride, padding, dilation;
  int64_t taps;

  Window(const Plan& plan, int axes, const Axes& kernel_size, const Axes& stride,
         const Axes& padding, const Axes& dilation)
      : Window(plan, axes, kernel_size, dilation) {
    require_axes(plan, "stride", this->stride = stride, axes, 1, kLongestStep);
    require_axes(plan, "padding", this->padding = padding, axes, 0, kLongestStep);
  }

  // A submanifold layer's window is centred, and has a stride of 1.
  Window(const Plan& plan, int axes, const Axes& kernel_size, const Axes& dilation)
      : kernel(kernel_size), stride{{1, 1, 1, 1}, axes}, padding{{}, axes}, dilation(dilation) {
    require_axes(plan, "kernel_size", kernel, axes, 1, kMostTaps);
    taps = sizes_of(kernel).product();
    plan.require_range("the product of kernel_size", taps, 1, kMostTaps);
    require_axes(plan, "dilation", dilation, axes, 1, kLongestStep);
    for (int i = 0; i < axes; ++i) padding.items[i] = kernel[i] / 2 * dilation[i];
  }

  // Returns the members of `GridOptions` and `KernelOptions` in geometry.h.
  Options options(const Grid& from, const Grid& to, bool is_transposed) const {
    return {{"batch", from.batch},  {"shape", from.shape},        {"out_shape", to.shape},
            {"kernel", kernel},     {"stride", stride},           {"padding", padding},
            {"dilation", dilation}, {"transposed", is_transposed}};
  }

  // Returns the most outputs that one input can feed. The taps that land on a stride are periodic.
  int64_t most_pairs(bool is_transposed) const {
    int64_t pairs = 1;
    for (int i = 0; i < kernel.length; ++i)
      pairs *=
          ceil_div(kernel[i], is_transposed ? 1 : stride[i] / std::gcd(stride[i], dilation[i]));
    return pairs;
  }
};

// ---- Rulebooks

CVOPS_OP(sparse_neighbour_map, (table, owners), const Plan& plan, Arg<kIndex, 2> indices,
         int64_t batch_size, Axes spatial_shape, Axes kernel_size, Axes dilation) {
  const int axes = spatial_shape.length;
  const Grid grid(plan, "spatial_shape", batch_size, spatial_shape, axes);
  const Window window(plan, axes, kernel_size, dilation);
  // The hash table's keys number the cells of a grid that has margins.
  uint64_t cells = batch_size + 1;
  for (int i = 0; i < axes; ++i) {
    const uint64_t side = spatial_shape[i] + window.padding[i];
    plan.require(!__builtin_mul_overflow(cells, side, &cells) && cells <= uint64_t(1) << 63,
                 {"kernel_size=", kernel_size, " and dilation=", dilation,
                  " widen spatial_shape=", spatial_shape, " to more than 2^63 cells"});
  }
  const Tensor sites = grid.sites(plan, "indices", indices);
  if (!plan.is_cuda()) grid.require_inside(plan, "indices", sites);
  const Tensor table = plan.output(0, Dtype::int32, {sites.sizes[0], window.taps});
  const Tensor owners = plan.output(1, Dtype::int32, {sites.sizes[0]});
  const Options options = window.options(grid, grid, true);
  const bool is_large = plan.is_cuda() && table.numel() >= kFewestEntriesByBricks;
  if (is_large && plan.launch("sparse_neighbours_by_bricks", {sites, table, owners}, options)[0])
    return;
  plan.launch("sparse_neighbours", {sites, table, owners}, options);
}

CVOPS_OP(sparse_site_map, (out_indices, table, owners, repeats), const Plan& plan,
         Arg<kIndex, 2> indices, int64_t batch_size, Axes spatial_shape, Axes out_shape,
         Axes kernel_size, Axes stride, Axes padding, Axes dilation, bool transposed) {
  const int axes = spatial_shape.length;
  const Grid grid(plan, "spatial_shape", batch_size, spatial_shape, axes);
  const Grid out_grid(plan, "out_shape", batch_size, out_shape, axes);
  const Window window(plan, axes, kernel_size, stride, padding, dilation);
  const Tensor sites = grid.sites(plan, "indices", indices);
  const Options options = window.options(grid, out_grid, transposed);
  const int64_t rows = sites.sizes[0], most_pairs = rows * window.most_pairs(transposed);
  const int64_t words = out_grid.cells() / 64 + 1;
  const auto require_countable = [&](bool holds) {
    plan.require(holds, {"indices has ", rows, " rows, which kernel_size=", kernel_size,
                         " can spread to 2^31 outputs or more; split the batch"});
  };
  const Tensor owners = plan.output(2, Dtype::int32, {rows});
  const auto new_sites = [&](int64_t n) { return plan.output(0, Dtype::int32, {n, 1 + axes}); };
  const auto new_table = [&](int64_t n) { return plan.output(1, Dtype::int32, {n, window.taps}); };

  // Both routes begin with a kernel that also counts the rows which are repeats or out of range.
  constexpr int kRepeats = 1, kBadSites = 2;
  Results counts;
  if (const ScratchScope scope(plan); words <= std::max(rows * window.taps, kAffordableWords)) {
    require_countable(std::min(most_pairs, out_grid.cells()) <= UINT32_MAX);
    Tensor bitmap = Tensor::dense(Dtype::int64, {words + 1});
    Tensor prefix = Tensor::dense(Dtype::int32, {words + 2});
    plan.allocate({&bitmap, &prefix});
    counts = plan.launch("mark_sparse_sites", {sites, bitmap, prefix, owners}, options);
    if (counts[kBadSites]) grid.require_inside(plan, "indices", sites);
    require_countable(counts[0] <= INT32_MAX);
    plan.launch("pair_sparse_sites",
                {sites, bitmap, prefix, owners, new_sites(counts[0]), new_table(counts[0])},
                options);
  } else {  // The bitmap would outgrow the pairs, so those are sorted instead.
    require_countable(most_pairs <= INT32_MAX);
    const Tensor starts = plan.scratch(Dtype::int32, {rows + 3});
    counts = plan.launch("count_sparse_pairs", {sites, starts, owners}, options);
    if (counts[kBadSites]) grid.require_inside(plan, "indices", sites);
    Tensor out_rows = Tensor::dense(Dtype::int32, {counts[0]});
    Tensor out_keys = Tensor::dense(Dtype::int64, {counts[0]});
    plan.allocate({&out_rows, &out_keys});
    const int64_t count =
        plan.launch("sort_sparse_pairs", {sites, starts, out_rows, out_keys},
                    options + Options{{"key_bits", bits_for(out_grid.cells() - 1)}})[0];
    plan.launch("pair_sorted_sparse_sites",
                {sites, starts, out_rows, out_keys, new_sites(count), new_table(count)}, options);
  }
  const Tensor repeats = plan.output(3, Dtype::int32, {counts[kRepeats]});
  if (counts[kRepeats]) plan.launch("list_repeated_sites", {owners, repeats});
}

CVOPS_OP(sparse_map_between, (table, owners, out_owners), const Plan& plan, Arg<kIndex, 2> indices,
         int64_t batch_size, Axes spatial_shape, Arg<kIndex, 2> out_indices, Axes out_shape,
         Axes kernel_size, Axes stride, Axes padding, Axes dilation, bool transposed) {
  const int axes = spatial_shape.length;
  const Grid grid(plan, "spatial_shape", batch_size, spatial_shape, axes);
  const Grid out_grid(plan, "out_shape", batch_size, out_shape, axes);
  const Window window(plan, axes, kernel_size, stride, padding, dilation);
  const Tensor sites = grid.sites(plan, "indices", indices);
  const Tensor out_sites = out_grid.sites(plan, "out_indices", out_indices);
  if (!plan.is_cuda()) {
    grid.require_inside(plan, "indices", sites);
    out_grid.require_inside(plan, "among the output sites, out_indices", out_sites);
  }
  // The kernel walks from each output back to its inputs, so the two grids change places.
  plan.launch("pair_given_sites",
              {sites, out_sites, plan.output(0, Dtype::int32, {out_sites.sizes[0], window.taps}),
               plan.output(1, Dtype::int32, {sites.sizes[0]}),
               plan.output(2, Dtype::int32, {out_sites.sizes[0]})},
              window.options(out_grid, grid, !transposed));
}

CVOPS_OP(sparse_reverse, (output), const Plan& plan, Arg<kInt32, 2> table, Arg<kIndex, 2> sources) {
  require_table(plan, table);
  plan.launch(
      "reverse_sparse_table",
      {plan.dense(table), plan.output(0, Dtype::int32, {sources.sizes[0], table.sizes[1]})});
}

CVOPS_OP(sparse_order, (output), const Plan& plan, Arg<kInt32, 2> table) {
  require_table(plan, table);
  plan.launch("order_sparse_rows",
              {plan.dense(table), plan.output(0, Dtype::int32, {table.sizes[0]})});
}

// ---- Sites that lie in no grid

void require_unbounded(const Plan& plan, const Tensor& sites) {
  require_int32_rows(plan, "sites", sites);
  plan.require_range("C, the columns of sites,", sites.sizes[1], 1, kMostColumns);
}

CVOPS_OP(sparse_lookup, (output), const Plan& plan, Arg<kInt32, 2> sites, Arg<kInt32, 2> queries,
         Arg<kInt32, 2> offsets) {
  require_unbounded(plan, sites);
  require_int32_rows(plan, "queries", queries);
  plan.require_shape("queries", queries, {kAnySize, sites.sizes[1]});
  plan.require_shape("offsets", offsets, {kAnySize, sites.sizes[1]});
  plan.require_range("K, the rows of offsets,", offsets.sizes[0], 1, kMostTaps);
  plan.launch("look_up_sites",
              {plan.dense(sites), plan.dense(queries), plan.dense(offsets),
               plan.output(0, Dtype::int32, {queries.sizes[0], offsets.sizes[0]})});
}

CVOPS_OP(sparse_distinct, (cells, first_rows, cell_of_row, count), const Plan& plan,
         Arg<kInt32, 2> sites, Arg<kInt32, 1> steps) {
  require_unbounded(plan, sites);
  plan.require_shape("steps", steps, {sites.sizes[1]});
  const int64_t rows = sites.sizes[0];
  const Tensor cells = plan.output(0, Dtype::int32, Sizes::of(sites)),
               first_rows = plan.output(1, Dtype::int32, {rows}),
               cell_of_row = plan.output(2, Dtype::int32, {rows}),
               count = plan.output(3, Dtype::int32, {1});
  if (rows == 0) return plan.fill_bytes(count, 0);
  plan.launch("number_distinct_sites",
              {plan.dense(sites), plan.dense(steps), cells, first_rows, cell_of_row, count});
}

// ---- The dense grid

// On CUDA this says yes, to avoid waiting for the stream.
bool may_have_duplicates(const Plan& plan, const Tensor& owners) {
  if (plan.is_cuda()) return true;
  for (int64_t row = 0; row < owners.sizes[0]; ++row) {
    if (owners.data<int>()[row] != row) return true;
  }
  return false;
}

// Returns rows in which each owner has the sum over its site.
Tensor sums_by_site(const Plan& plan, const Tensor& rows, const Tensor& owners) {
  const Tensor sums = plan.scratch(working_dtype(rows.dtype), Sizes::of(rows));
  plan.launch("reduce_rows", {rows, owners, {}, sums},
              {{"kind", "sum"}, {"deterministic", plan.is_deterministic()}, {"wide", true}});
  return plan.dense(sums, rows.dtype);
}

CVOPS_OP(sparse_to_dense, (output), const Plan& plan, Arg<kFloat, 2> features,
         Arg<kIndex, 2> indices, int64_t batch_size, Axes spatial_shape, bool channels_first) {
  const Grid grid(plan, "spatial_shape", batch_size, spatial_shape, spatial_shape.length);
  const Tensor sites = grid.sites(plan, "indices", indices);
  plan.require_shape("features", features, {sites.sizes[0], kAnySize});
  if (!plan.is_cuda()) grid.require_inside(plan, "indices", sites);
  const Sizes batch{batch_size}, channels{features.sizes[1]}, sides = sizes_of(spatial_shape);
  const Tensor output = plan.output(0, features.dtype,
                                    batch + (channels_first ? channels + sides : sides + channels));
  if (output.numel() == 0) return;
  const Sizes area{sides.product()};
  const Tensor cells = channels_first
                           ? reshaped(output, batch + channels + area)
                           : permuted(reshaped(output, batch + area + channels), {0, 2, 1});
  const Options options = grid.options();
  const Tensor owners = plan.scratch(Dtype::int32, {sites.sizes[0]});
  plan.launch("sparse_owners", {sites, owners}, options);
  // CUDA's kernel sums duplicate sites with atomics, on a dtype twice as wide as the rows'.
  const bool kernel_sums =
      plan.is_cuda() && features.dtype != Dtype::float64 && !plan.is_deterministic();
  Tensor rows = plan.dense(features);
  if (!kernel_sums && may_have_duplicates(plan, owners)) rows = sums_by_site(plan, rows, owners);
  plan.launch("copy_sparse_cells", {rows, sites, owners, cells}, options);
  if (plan.is_cuda())
    plan.launch("finish_sparse_cells", {rows, sites, kernel_sums ? owners : Tensor{}, cells},
                options);
}

}  // namespace
}  // namespace cvops::sparse
