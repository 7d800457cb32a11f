// Direct sparse convolution for narrow groups, for the forward pass and the features' gradient.
//
// Such a layer does few multiply-adds for each value that it gathers, so it is bound by memory and
// needs no tensor cores. A lane owns one pack (16 bytes of input channels) of one output row, and
// one of the outputs that each group has. It sums input times weight over the row's pairs, channel
// by channel. In a depthwise layer those sums are the result. Otherwise the sums of a group's input
// channels are added at the end, through shared memory.
#include <algorithm>
#include <numeric>

#include "common/core/indices.h"
#include "cuda/core/rows.cuh"
#include "cuda/sparse/duplicate_sites.cuh"
#include "cuda/sparse/row_lists.cuh"

namespace cvops::cuda {
namespace {

// ---- Plans, which depend only on the rulebook

constexpr int kListThreads = 256;

// A warp lists Rows rows, with Words loads of 32 entries in flight for each. A row's key is the
// lowest input row that it reads.
template <int Rows, int Words>
__global__ __launch_bounds__(kListThreads) void list_rows(const int* rulebook, int64_t rows,
                                                          int taps, unsigned in_rows,
                                                          RowLists lists, unsigned* keys,
                                                          int* row_indices) {
  const int64_t first = (int64_t(blockIdx.x) * kListThreads + threadIdx.x) / kWarpSize * Rows;
  const int lane = lane_id();
  int counts[Rows] = {}, lowest_entries[Rows] = {};
  unsigned lowest_rows[Rows];
  for (unsigned& row : lowest_rows) row = in_rows;
  CVOPS_NO_UNROLL for (int first_tap = lane; first_tap - lane < taps;
                       first_tap += Words * kWarpSize) {
    int entries[Rows][Words];
    for (int r = 0; r < Rows; ++r) {
      const int* row = rulebook + uint64_t(unsigned(min(first + r, rows - 1))) * unsigned(taps);
      for (int w = 0; w < Words; ++w)
        entries[r][w] = __ldg(row + min(first_tap + w * kWarpSize, taps - 1));
    }
    for (int r = 0; r < Rows; ++r) {
      for (int w = 0; w < Words; ++w) {
        const int entry = entries[r][w], tap = first_tap + w * kWarpSize;
        const bool is_pair = unsigned(entry) < in_rows && tap < taps && first + r < rows;
        const unsigned paired = ballot(is_pair);
        if (is_pair)
          lists.of(first + r)[counts[r] + __popc(paired & lanemask_lt())] = lists.pair(entry, tap);
        counts[r] += __popc(paired);
        lowest_entries[r] = min(lowest_entries[r], entry);
        lowest_rows[r] = min(lowest_rows[r], unsigned(entry));
      }
    }
  }
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    if (first + r >= rows) return;
    const bool is_bad = ballot(lowest_entries[r] < sparse::kNoPair);
    if (lane < RowLists::end_marks(counts[r]))
      lists.of(first + r)[counts[r] + lane] = is_bad ? RowLists::kBadEnd : RowLists::kEnd;
    if (!keys) continue;
    const unsigned key = warp_reduce_min(lowest_rows[r]);
    if (lane == 0) keys[first + r] = key, row_indices[first + r] = first + r;
  }
}

// Writes `lists` (M, K / 4 * 4 + 4) for a contiguous `rulebook` (M, K) over `in_rows` input rows.
// Pairs must fit in 32 bits with half as many rows again, which the sums of duplicate sites take.
//
// `order` (M) gets the rows sorted by the lowest input that each reads. Rows with the same key are
// neighbours of one site, and so share many inputs, however the sites were shuffled. Computing them
// together turns most gathers into hits in the L1 cache.
CVOPS_KERNEL(list_sparse_rows, const Context& context, Arg<kInt32, 2> rulebook,
             Arg<kInt32, 2> lists, OptionalArg<kInt32, 1> order, int64_t in_rows) {
  const int64_t rows = rulebook.sizes[0];
  const int taps = rulebook.sizes[1];
  if (rows == 0) return;
  if ((in_rows + in_rows / 2 + 2) << bits_for(taps - 1) > UINT_MAX)
    reject("the rulebook has too many rows and taps for pairs of 32 bits");
  const auto list = [&](unsigned* keys, int* row_indices) {
    const int warp_rows = taps <= kWarpSize ? 8 : 2;
    launch(context, taps <= kWarpSize ? list_rows<8, 1> : list_rows<2, 4>,
           {ceil_div(rows, kListThreads / kWarpSize * warp_rows), kListThreads},
           rulebook.data<const int>(), rows, taps, unsigned(in_rows), RowLists(lists, taps), keys,
           row_indices);
  };
  if (!order) return list(nullptr, nullptr);
  RadixSorter sorter(context, rows);
  list(sorter.keys, sorter.values);
  sorter.sort(context, std::max(bits_for(in_rows), 1));
  check(cudaMemcpyAsync(order.address, sorter.values, order.bytes(), cudaMemcpyDeviceToDevice,
                        stream_of(context)));
}

// ---- The convolution

constexpr int kMaxThreads = 512;

template <typename T>
constexpr int kWidth = kMaxLoadBytes / sizeof(T);

// How the channels are cut into slabs, one of which a block computes. A slab has whole groups that
// fill whole packs, and some or all of each group's outputs. It takes `lanes` lanes for a row.
struct Slabs {
  int all_groups, inputs, all_outputs;  // the layer's groups, and the channels of each
  int groups, packs, outputs, lanes;    // those of a slab
  int count, along_outputs;

  Slabs(const Tensor& weight, int width, int max_lanes)
      : all_groups(weight.sizes[2]), inputs(weight.sizes[1]), all_outputs(weight.sizes[3]) {
    const auto evenly = [](int total, int most) { return ceil_div(total, ceil_div(total, most)); };
    // A unit is the fewest groups that end where a pack does.
    const int unit_groups = width / std::gcd(inputs, width),
              unit_packs = unit_groups * inputs / width;
    if (unit_packs < 1 || unit_packs > kWarpSize) reject("the groups do not fit a warp");
    max_lanes = std::max(max_lanes, unit_packs);
    outputs = evenly(all_outputs, max_lanes / unit_packs);
    const int units = evenly(ceil_div(all_groups, unit_groups), max_lanes / (unit_packs * outputs));
    groups = std::min(units * unit_groups, all_groups), packs = ceil_div(groups * inputs, width);
    lanes = packs * outputs, along_outputs = ceil_div(all_outputs, outputs);
    count = ceil_div(all_groups, groups) * along_outputs;
  }
};

// The rows to gather, and the lists that name them.
struct Source {
  const uint4* features;
  RowLists lists;
};

// A byte for each block of `prepare`, which says whether it found the rulebook stale.
constexpr int kVotes = kWarpSize * sizeof(unsigned), kPrepareThreads = 1024;

template <typename T>
struct Params {
  Source source, source_with_duplicates;  // The second is read if *duplicate_sites is not 0.
  const int* duplicate_sites;
  T* weights;  // (slab, tap, lane, channel of the pack), with the bias as one more tap
  uint8_t* votes;
  const int* order;
  T* output;
  int64_t rows;
  int row_packs, taps, warp_rows;
  Slabs slabs;
  FastDivisor by_slabs, by_lanes, by_outputs, by_along_outputs;
  bool is_mirrored, stores_packs;
};

// Packs the weights and the bias, and compares the indices with those of the rulebook.
template <typename T>
__global__ __launch_bounds__(kPrepareThreads) void prepare(const __grid_constant__ Params<T> p,
                                                           const __grid_constant__ Tensor weight,
                                                           const T* bias, Indices found,
                                                           Indices expected, int64_t index_count) {
  const Slabs& s = p.slabs;
  const int64_t thread = blockIdx.x * kPrepareThreads + threadIdx.x,
                threads = gridDim.x * kPrepareThreads;
  const int tap_size = s.lanes * kWidth<T>, slab_size = (p.taps + 1) * tap_size;
  CVOPS_NO_UNROLL for (int64_t i = thread; i < int64_t(s.count) * slab_size; i += threads) {
    const int slab = i / slab_size, within = i % slab_size, tap = within / tap_size,
              lane = within % tap_size / kWidth<T>;
    const int channel = lane / s.outputs * kWidth<T> + within % kWidth<T>,
              input = channel % s.inputs;
    const int group = slab / s.along_outputs * s.groups + channel / s.inputs,
              output = slab % s.along_outputs * s.outputs + lane % s.outputs;
    T value = T(0.f);
    if (group < s.all_groups && output < s.all_outputs) {
      const int64_t *strides = weight.strides, source_tap = p.is_mirrored ? p.taps - 1 - tap : tap;
      const int64_t offset =
          source_tap * strides[0] + input * strides[1] + group * strides[2] + output * strides[3];
      if (tap < p.taps) {
        value = static_cast<const T*>(weight.address)[offset];
      } else if (bias && input == 0) {
        value = bias[group * s.all_outputs + output];
      }
    }
    p.weights[i] = value;
  }
  if (!p.votes) return;
  bool differs = false;
#pragma unroll 4
  for (int64_t i = thread; i < index_count; i += threads) differs |= found[i] != expected[i];
  differs = __syncthreads_or(differs);
  if (threadIdx.x == 0) p.votes[blockIdx.x] = differs;
}

// Adds the sums of each group's input channels, and stores the slab's part of a row. `sums` are
// those of the row's lanes, which take the outputs in turn.
template <typename T>
__device__ __forceinline__ void store_groups(const Params<T>& p, unsigned slab, int slot,
                                             const Working<T>* sums, T* row) {
  const Slabs& s = p.slabs;
  const int first_group = slab / p.by_along_outputs * s.groups,
            first_output = slab % p.by_along_outputs * s.outputs;
  const int count = min(s.groups, s.all_groups - first_group) * s.outputs;
  row += first_group * s.all_outputs + first_output;
  CVOPS_NO_UNROLL for (unsigned i = slot; i < count; i += s.lanes) {
    const unsigned group = i / p.by_outputs, output = i - group * s.outputs;
    Working<T> sum = 0;
    CVOPS_NO_UNROLL for (unsigned c = group * s.inputs; c < (group + 1) * s.inputs; ++c) {
      sum += sums[(c / kWidth<T> * s.outputs + output) * kWidth<T> + c % kWidth<T>];
    }
    if (first_output + output < s.all_outputs) row[group * s.all_outputs + output] = T(sum);
  }
}

template <typename T>
struct alignas(kMaxLoadBytes) LaneSums {
  Working<T> values[kWidth<T>];
};

// A warp computes up to 32 rows of a slab, in passes of as many rows as its lanes can share.
template <typename T>
__global__ __launch_bounds__(kMaxThreads, 2) void convolve(const __grid_constant__ Params<T> p) {
  using P = Pack<T, kWidth<T>>;
  extern __shared__ uint4 memory[];
  const Slabs& s = p.slabs;
  const unsigned lane = lane_id(), slab = blockIdx.x % p.by_slabs;
  const int64_t position =
      (int64_t(blockIdx.x / p.by_slabs) * blockDim.x + threadIdx.x) / kWarpSize * p.warp_rows +
      lane;
  const int warp_row = lane >= p.warp_rows || position >= p.rows ? -1
                       : p.order                                 ? __ldg(p.order + position)
                                                                 : position;
  const bool has_duplicates = p.duplicate_sites && __ldg(p.duplicate_sites);
  const bool is_stale = ballot(p.votes && __ldg(reinterpret_cast<const unsigned*>(p.votes) + lane));

  const unsigned pass_rows = unsigned(kWarpSize) / p.by_lanes, row_in_pass = lane / p.by_lanes,
                 slot = lane - row_in_pass * s.lanes;
  const unsigned pack = slab / p.by_along_outputs * s.packs + slot / p.by_outputs;
  // A lane beyond the end of the row reads the last pack, and its sums are never stored.
  const char* features = reinterpret_cast<const char*>(
      (has_duplicates ? p.source_with_duplicates : p.source).features + min(pack, p.row_packs - 1));
  RowLists lists = p.source.lists;
  if (has_duplicates) lists.pairs = p.source_with_duplicates.lists.pairs;
  const T* weights = p.weights + (int64_t(slab) * (p.taps + 1) * s.lanes + slot) * kWidth<T>;

  // A pass loads the first quad of the next one, and each step loads the next quad of its own.
  int next_row;
  uint4 next_quad;
  const auto start_pass = [&](unsigned first) {
    next_row = shuffle(warp_row, first + row_in_pass);
    if (row_in_pass >= pass_rows || first + row_in_pass >= kWarpSize) next_row = -1;
    next_quad = {RowLists::kEnd, RowLists::kEnd, RowLists::kEnd, RowLists::kEnd};
    if (next_row >= 0) next_quad = __ldg(reinterpret_cast<const uint4*>(lists.of(next_row)));
  };
  start_pass(0);
  CVOPS_NO_UNROLL for (unsigned first = 0; first < p.warp_rows; first += pass_rows) {
    const int row = next_row;
    uint4 quad = next_quad;
    start_pass(first + pass_rows);
    const P bias = P::load(P::at(weights, p.taps * s.lanes));
    LaneSums<T> sums;
    for (int c = 0; c < kWidth<T>; ++c) sums.values[c] = bias[c];
    const uint4* quads = reinterpret_cast<const uint4*>(lists.of(row));
    CVOPS_NO_UNROLL for (bool has_more = RowLists::is_pair(quad.x); has_more;) {
      const unsigned pairs[] = {quad.x, quad.y, quad.z, quad.w};
      P x[RowLists::kQuad], w[RowLists::kQuad];
      for (int i = 0; i < RowLists::kQuad; ++i) {
        const uint64_t offset =
            uint64_t(lists.in_row(pairs[i])) * unsigned(p.row_packs * kMaxLoadBytes);
        x[i] =
            P::load_if(RowLists::is_pair(pairs[i]), reinterpret_cast<const T*>(features + offset));
      }
      if ((has_more = RowLists::is_pair(quad.w))) quad = __ldg(++quads);
      for (int i = 0; i < RowLists::kQuad; ++i)
        w[i] =
            P::load_if(RowLists::is_pair(pairs[i]), P::at(weights, lists.tap(pairs[i]) * s.lanes));
      for (int i = 0; i < RowLists::kQuad; ++i) {
        for (int c = 0; c < kWidth<T>; ++c) sums.values[c] += x[i][c] * w[i][c];
      }
      has_more &= RowLists::is_pair(quad.x);
    }
    if (is_stale || (quad.w == RowLists::kBadEnd && !p.is_mirrored)) {
      for (auto& sum : sums.values) sum = NAN;
    }
    T* target = p.output + uint64_t(unsigned(row)) * unsigned(s.all_groups * s.all_outputs);
    if (p.stores_packs) {
      if (row >= 0 && pack < p.row_packs) P::store(target + pack * kWidth<T>, sums.values);
      continue;
    }
    LaneSums<T>* shared = reinterpret_cast<LaneSums<T>*>(memory) + threadIdx.x;
    __syncwarp();
    *shared = sums;
    __syncwarp();
    if (row >= 0) store_groups(p, slab, slot, reinterpret_cast<Working<T>*>(shared - slot), target);
  }
}

// Builds the source for the gradient of a submanifold layer's features when there are duplicate
// sites. Its rows are the given ones followed by the sites' sums. An owner gathers those sums from
// its neighbours, and any other row keeps only its own centre tap.
struct BuildGradientSource {
  Source old;
  int64_t packs;
  uint4* new_rows;
  DynamicFloatView<float> new_values;
  RowLists new_lists;

  template <typename Sum>
  __device__ void operator()(const duplicate_sites::SiteSums<Sum>& s) const {
    using duplicate_sites::grid_stride_loop;
    grid_stride_loop(min(__ldcg(s.slot_count), s.max_slots()) * s.channels, [&](int64_t i) {
      new_values.set(s.count * s.channels + i, __ldcg(s.sums + i));
    });
    grid_stride_loop(s.count, [&](int64_t row) {
      const bool is_owner = s.owner_of(row) == row;
      unsigned* list = new_lists.of(row);
      int count = 0;
      CVOPS_NO_UNROLL for (const unsigned* pair = old.lists.of(row); RowLists::is_pair(*pair);
                           ++pair) {
        const unsigned in_row = old.lists.in_row(*pair);
        if (in_row != row && !is_owner) continue;
        const int slot = in_row == row ? -1 : __ldcg(s.slots + in_row);
        list[count++] = slot < 0 ? *pair : new_lists.pair(s.count + slot, old.lists.tap(*pair));
      }
      for (int i = 0; i < RowLists::end_marks(count); ++i) list[count + i] = RowLists::kEnd;
    });
    cooperative_groups::this_grid().sync();  // The copy below overwrites the sums' scratch.
    grid_stride_loop(s.count * packs, [&](int64_t i) { new_rows[i] = old.features[i]; });
  }
};

// For G groups of I inputs and O outputs each, computes `output` (M, G * O) from `features`
// (N, G * I), `weight` (K, I, G, O) and `bias` (G * O). The weight may have any strides, and the
// rest are contiguous. The rows of `features` are padded to whole, aligned packs. I is from 1 to
// 32.
//
// `lists` and `order` come from list_sparse_rows. The other arguments are those of sparse_conv in
// convolution.cu.
CVOPS_KERNEL(sparse_grouped_conv, const Context& context, Arg<kFloat, 2> features,
             Arg<kSame, 4> weight, OptionalArg<kSame, 1> bias, Arg<kInt32, 2> lists,
             OptionalArg<kInt32, 1> order, OptionalArg<kInt32, 1> owners,
             OptionalArg<kIndex, 2> indices, OptionalArg<kIndex, 2> expected_indices,
             Arg<kSame, 2> output, bool is_mirrored, int64_t max_lanes, int64_t warps,
             int64_t max_warp_rows) {
  if (output.numel() == 0) return;
  const int64_t rows = output.sizes[0];
  const int taps = weight.sizes[0], width = kMaxLoadBytes / size_of(features.dtype),
            row_packs = features.sizes[1] / width;
  const Slabs slabs(weight, width, max_lanes);
  // With few rows, a warp takes fewer of them, so that there are warps enough to fill the GPU.
  constexpr int kWarpsWanted = 128;
  const int pass_rows = kWarpSize / slabs.lanes;
  const int64_t shared_rows = rows * slabs.count / (kWarpsWanted * sm_count(context));
  const int warp_rows =
      pass_rows * std::max<int>(std::min(shared_rows, max_warp_rows) / pass_rows, 1);

  Tensor packed = Tensor::dense(weight.dtype, {slabs.count, taps + 1, slabs.lanes, width}), votes,
         new_rows, new_lists;
  if (indices) votes = Tensor::dense(Dtype::uint8, {kVotes});
  if (owners) {
    new_rows = Tensor::dense(features.dtype, {rows + rows / 2, features.sizes[1]});
    new_lists = Tensor::dense(Dtype::int32, {rows, lists.sizes[1]});
  }
  context.allocate({&packed, &votes, &new_rows, &new_lists});
  const Source source{features.data<uint4>(), RowLists(lists, taps)},
      with_duplicates{new_rows.data<uint4>(), RowLists(new_lists, taps)};
  const int* duplicate_sites = nullptr;
  if (owners) {
    duplicate_sites = duplicate_sites::sum_duplicates(
        context, features, owners, new_rows.address,
        BuildGradientSource{source, row_packs, new_rows.data<uint4>(),
                            DynamicFloatView<float>(new_rows), with_duplicates.lists});
  }
  const bool stores_packs =
      slabs.inputs == 1 && slabs.all_outputs == 1 && slabs.all_groups % width == 0;
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Params<T> p{source,
                      with_duplicates,
                      duplicate_sites,
                      packed.data<T>(),
                      votes.data<uint8_t>(),
                      order.data<int>(),
                      output.data<T>(),
                      rows,
                      row_packs,
                      taps,
                      warp_rows,
                      slabs,
                      FastDivisor(slabs.count),
                      FastDivisor(slabs.lanes),
                      FastDivisor(slabs.outputs),
                      FastDivisor(slabs.along_outputs),
                      is_mirrored,
                      stores_packs};
    const int64_t blocks = indices ? kVotes : ceil_div(packed.numel(), kPrepareThreads);
    launch(context, prepare<T>, {std::min<int64_t>(blocks, kVotes), kPrepareThreads}, p,
           Tensor(weight), bias.data<const T>(), Indices(indices), Indices(expected_indices),
           indices.numel());
    const int threads = warps * kWarpSize;
    launch(context, convolve<T>,
           {ceil_div(rows, warps * warp_rows) * slabs.count, threads,
            stores_packs ? 0 : threads * sizeof(LaneSums<T>)},
           p);
  });
}

}  // namespace
}  // namespace cvops::cuda
