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

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMaxWarpRows = 16;
// With more lanes to a row, a slab's weights and inputs would crowd each other out of the L1 cache.
constexpr int kMaxLanes = 16;

template <typename T>
constexpr int kWidth = kMaxLoadBytes / sizeof(T);

// How the channels are cut into slabs, one of which a block computes. A slab has whole groups that
// fill whole packs, and some or all of each group's outputs. It takes `lanes` lanes for a row.
struct Slabs {
  int all_groups, inputs, all_outputs;  // the layer's groups, and the channels of each
  int groups, packs, outputs, lanes;    // those of a slab
  int count, along_outputs;

  Slabs(const Tensor& weight, int width)
      : all_groups(weight.sizes[2]), inputs(weight.sizes[1]), all_outputs(weight.sizes[3]) {
    const auto evenly = [](int total, int most) { return ceil_div(total, ceil_div(total, most)); };
    // A unit is the fewest groups that end where a pack does.
    const int unit_groups = width / std::gcd(inputs, width),
              unit_packs = unit_groups * inputs / width;
    if (unit_packs < 1 || unit_packs > kWarpSize) reject("the groups do not fit a warp");
    const int max_lanes = std::max(kMaxLanes, unit_packs);
    outputs = evenly(all_outputs, max_lanes / unit_packs);
    // A slab narrower than the widest can leave fewer of a warp's lanes idle.
    const int all_units = ceil_div(all_groups, unit_groups), unit_lanes = unit_packs * outputs;
    const auto warps_per_row = [&](int units) {
      return double(ceil_div(all_units, units)) / (kWarpSize / (units * unit_lanes));
    };
    const int most = max_lanes / unit_lanes;
    int units = evenly(all_units, most);
    for (int fewer = units - 1; 3 * fewer >= most; --fewer) {
      if (warps_per_row(fewer) < warps_per_row(units)) units = fewer;
    }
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

// How a lane's sums reach the output.
enum class Store {
  directly,     // They are a pack of the output, as in a depthwise layer of whole packs.
  interleaved,  // No group lies across packs, so a lane adds up its own, and the slab sorts them.
  across_lanes  // The lanes share their sums, and each adds up some groups.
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
  int row_packs, taps, pass_rows, passes;
  Slabs slabs;
  FastDivisor by_slabs, by_lanes, by_pass_rows, by_outputs, by_along_outputs;
  Store store;
  bool is_mirrored;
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

template <typename T>
struct alignas(kMaxLoadBytes) LaneSums {
  Working<T> values[kWidth<T>];
};

// The next two functions store a slab's part of `row`, unless that is null. The whole warp must
// call them. `slot` is a lane's place among those of its row, and `shared` is its own scratch.

template <typename T>
__device__ __forceinline__ void store_interleaved(const Params<T>& p, unsigned slab, unsigned slot,
                                                  LaneSums<T>& sums, LaneSums<T>* shared, T* row) {
  const Slabs& s = p.slabs;
  for (int step = 1; step < kWidth<T>; step *= 2) {
    for (int c = 0; c < kWidth<T> && step < s.inputs; c += 2 * step)
      sums.values[c] += sums.values[c + step];
  }
  const unsigned pack = slot / p.by_outputs, pack_groups = kWidth<T> >> (__ffs(s.inputs) - 1);
  T *sorted = reinterpret_cast<T*>(shared - slot),
    *next = sorted + pack * (pack_groups - 1) * s.outputs + slot;
  __syncwarp();
#pragma unroll
  for (int c = 0; c < kWidth<T>; ++c) {
    if (row && (c & (s.inputs - 1)) == 0) *next = T(sums.values[c]), next += s.outputs;
  }
  __syncwarp();
  if (!row) return;
  const int first = slab * s.groups * s.outputs, channels = s.all_groups * s.outputs,
            count = min(s.groups * s.outputs, channels - first);
  if ((first | count | channels) % kWidth<T> == 0) {
    if (slot * kWidth<T> < count)
      __stcs(reinterpret_cast<uint4*>(row + first) + slot, reinterpret_cast<uint4*>(sorted)[slot]);
    return;
  }
#pragma unroll
  for (int c = 0, i = slot; c < kWidth<T>; ++c, i += s.lanes) {
    if (i < count) row[first + i] = sorted[i];
  }
}

template <typename T>
__device__ __forceinline__ void store_across_lanes(const Params<T>& p, unsigned slab, unsigned slot,
                                                   const LaneSums<T>& sums, LaneSums<T>* shared,
                                                   T* row) {
  const Slabs& s = p.slabs;
  __syncwarp();
  *shared = sums;
  __syncwarp();
  if (!row) return;
  const int first_group = slab / p.by_along_outputs * s.groups,
            first_output = slab % p.by_along_outputs * s.outputs;
  const int count = min(s.groups, s.all_groups - first_group) * s.outputs;
  row += first_group * s.all_outputs + first_output, shared -= slot;
  CVOPS_NO_UNROLL for (unsigned i = slot; i < count; i += s.lanes) {
    const unsigned group = i / p.by_outputs, output = i - group * s.outputs;
    Working<T> sum = 0;
    CVOPS_NO_UNROLL for (unsigned c = group * s.inputs; c < (group + 1) * s.inputs; ++c) {
      sum += shared[c / kWidth<T> * s.outputs + output].values[c % kWidth<T>];
    }
    if (first_output + output < s.all_outputs) row[group * s.all_outputs + output] = T(sum);
  }
}

// A warp computes a few rows of a slab, in passes of as many rows as its lanes can share. In
// each pass a block's warps have adjacent rows, so they find each other's inputs in the L1 cache.
template <typename T>
__global__ __launch_bounds__(kThreads, 4) void convolve(const __grid_constant__ Params<T> p) {
  using P = Pack<T, kWidth<T>>;
  extern __shared__ uint4 memory[];
  const Slabs& s = p.slabs;
  const unsigned lane = lane_id(), slab = blockIdx.x % p.by_slabs;
  const unsigned lane_pass = lane / p.by_pass_rows;
  const int64_t block_pass = int64_t(blockIdx.x / p.by_slabs) * p.passes + lane_pass;
  const int64_t position =
      (block_pass * kWarps + threadIdx.x / kWarpSize - lane_pass) * p.pass_rows + lane;
  const int warp_row = lane_pass >= p.passes || position >= p.rows ? -1
                       : p.order                                   ? __ldg(p.order + position)
                                                                   : position;
  const bool has_duplicates = p.duplicate_sites && __ldg(p.duplicate_sites);
  const bool is_stale = ballot(p.votes && __ldg(reinterpret_cast<const unsigned*>(p.votes) + lane));

  const unsigned pass_rows = p.pass_rows, row_in_pass = lane / p.by_lanes,
                 slot = lane - row_in_pass * s.lanes;
  const unsigned pack = slab / p.by_along_outputs * s.packs + slot / p.by_outputs;
  // A lane beyond the end of the row reads the last pack, and its sums are never stored.
  const char* features = reinterpret_cast<const char*>(
      (has_duplicates ? p.source_with_duplicates : p.source).features + min(pack, p.row_packs - 1));
  RowLists lists = p.source.lists;
  if (has_duplicates) lists.quads = p.source_with_duplicates.lists.quads;
  const T* weights = p.weights + (int64_t(slab) * (p.taps + 1) * s.lanes + slot) * kWidth<T>;

  // A pass loads the first quad of the next one, and each step loads the next quad of its own.
  int next_row;
  uint4 next_quad;
  const auto start_pass = [&](unsigned first) {
    next_row = shuffle(warp_row, first + row_in_pass);
    if (row_in_pass >= pass_rows || first + row_in_pass >= kWarpSize) next_row = -1;
    next_quad = {RowLists::kEnd, RowLists::kEnd, RowLists::kEnd, RowLists::kEnd};
    if (next_row >= 0) next_quad = __ldg(lists.first_quad(next_row));
  };
  start_pass(0);
  CVOPS_NO_UNROLL for (unsigned first = 0; first < p.passes * pass_rows; first += pass_rows) {
    const int row = next_row;
    uint4 quad = next_quad;
    start_pass(first + pass_rows);
    const P bias = P::load(P::at(weights, p.taps * s.lanes));
    LaneSums<T> sums;
    for (int c = 0; c < kWidth<T>; ++c) sums.values[c] = bias[c];
    const uint4* quads = lists.first_quad(row);
    CVOPS_NO_UNROLL for (bool has_more = RowLists::is_pair(quad.x); has_more;) {
      const unsigned pairs[] = {quad.x, quad.y, quad.z, quad.w};
      P x[RowLists::kQuad], w[RowLists::kQuad];
      for (int i = 0; i < RowLists::kQuad; ++i) {
        const uint64_t offset =
            uint64_t(lists.in_row(pairs[i])) * unsigned(p.row_packs * kMaxLoadBytes);
        x[i] =
            P::load_if(RowLists::is_pair(pairs[i]), reinterpret_cast<const T*>(features + offset));
      }
      if ((has_more = RowLists::is_pair(quad.w))) quad = __ldg(quads += lists.quad_stride);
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
    LaneSums<T>* shared = reinterpret_cast<LaneSums<T>*>(memory) + threadIdx.x;
    if (p.store == Store::directly) {
      if (row >= 0 && pack < p.row_packs) P::store(target + pack * kWidth<T>, sums.values);
    } else if (p.store == Store::interleaved) {
      store_interleaved(p, slab, slot, sums, shared, row < 0 ? nullptr : target);
    } else {
      store_across_lanes(p, slab, slot, sums, shared, row < 0 ? nullptr : target);
    }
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
      int count = 0;
      CVOPS_NO_UNROLL for (int i = 0; RowLists::is_pair(old.lists.at(row, i)); ++i) {
        const unsigned pair = old.lists.at(row, i), in_row = old.lists.in_row(pair);
        if (in_row != row && !is_owner) continue;
        const int slot = in_row == row ? -1 : __ldcg(s.slots + in_row);
        new_lists.at(row, count++) =
            slot < 0 ? pair : new_lists.pair(s.count + slot, old.lists.tap(pair));
      }
      CVOPS_NO_UNROLL for (int i = 0; i < RowLists::end_marks(count); ++i) {
        new_lists.at(row, count + i) = RowLists::kEnd;
      }
    });
    grid_sync();  // The copy below overwrites the sums' scratch.
    grid_stride_loop(s.count * packs, [&](int64_t i) { new_rows[i] = old.features[i]; });
  }
};

void pad_rows(const Context& context, const uint16_t* source, int64_t rows, int length,
              uint4* target) {
  constexpr int kWords = kMaxLoadBytes / sizeof(uint16_t);
  const int packs = ceil_div(length, kWords);
  for_each<2>(context, rows, packs, [=] __device__(int64_t row, int pack) {
    alignas(kMaxLoadBytes) uint16_t words[kWords];
    const uint16_t* first = source + row * length + pack * kWords;
    for (int i = 0; i < kWords; ++i) words[i] = load_if(pack * kWords + i < length, first + i);
    target[row * packs + pack] = *reinterpret_cast<uint4*>(words);
  });
}

// Copies contiguous `rows` to `padded`, whose rows are filled up with zeros to whole packs.
CVOPS_KERNEL(pad_sparse_rows, const Context& context, Arg<kFloat, 2> rows, Arg<kSame, 2> padded) {
  pad_rows(context, rows.data<uint16_t>(), rows.sizes[0],
           rows.sizes[1] * size_of(rows.dtype) / sizeof(uint16_t), padded.data<uint4>());
}

// For G groups of I inputs and O outputs each, computes `output` (M, G * O) from `features`
// (N, G * I), `weight` (K, I, G, O) and `bias` (G * O). The weight may have any strides, and the
// rest are contiguous. The rows of `features` are padded to whole, aligned packs. I is from 1 to
// 32.
//
// `lists` and `order` come from row_lists.cu. The other arguments are those of sparse_conv in
// convolution.cu.
CVOPS_KERNEL(sparse_grouped_conv, const Context& context, Arg<kFloat, 2> features,
             Arg<kSame, 4> weight, Arg<kInt32, 3> lists, OptionalArg<kSame, 1> bias,
             OptionalArg<kInt32, 1> order, OptionalArg<kInt32, 1> owners,
             OptionalArg<kIndex, 2> indices, OptionalArg<kIndex, 2> expected_indices,
             Arg<kSame, 2> output, bool is_mirrored) {
  if (output.numel() == 0) return;
  const int64_t rows = output.sizes[0];
  const int taps = weight.sizes[0], width = kMaxLoadBytes / size_of(features.dtype),
            row_packs = features.sizes[1] / width;
  const Slabs slabs(weight, width);
  // With few rows, a warp takes fewer of them, so that there are warps enough to fill the GPU.
  constexpr int kWarpsWanted = 128;
  const int pass_rows = kWarpSize / slabs.lanes;
  const int64_t shared_rows = rows * slabs.count / (kWarpsWanted * sm_count(context));
  const int passes = std::max<int>(std::min<int64_t>(shared_rows, kMaxWarpRows) / pass_rows, 1);

  Tensor packed = Tensor::dense(weight.dtype, {slabs.count, taps + 1, slabs.lanes, width}), votes,
         new_rows, new_lists;
  if (indices) votes = Tensor::dense(Dtype::uint8, {kVotes});
  if (owners) {
    new_rows = Tensor::dense(features.dtype, {rows + rows / 2, features.sizes[1]});
    new_lists = Tensor::dense(Dtype::int32, {rows, lists.sizes[1], RowLists::kQuad});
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
  const bool is_depthwise = slabs.inputs == 1 && slabs.all_outputs == 1;
  const Store store = is_depthwise && slabs.all_groups % width == 0           ? Store::directly
                      : width % slabs.inputs == 0 && slabs.along_outputs == 1 ? Store::interleaved
                                                                              : Store::across_lanes;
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
                      pass_rows,
                      passes,
                      slabs,
                      FastDivisor(slabs.count),
                      FastDivisor(slabs.lanes),
                      FastDivisor(pass_rows),
                      FastDivisor(slabs.outputs),
                      FastDivisor(slabs.along_outputs),
                      store,
                      is_mirrored};
    const int64_t blocks = indices ? kVotes : ceil_div(packed.numel(), kPrepareThreads);
    launch(context, prepare<T>, {std::min<int64_t>(blocks, kVotes), kPrepareThreads}, p,
           Tensor(weight), bias.data<const T>(), Indices(indices), Indices(expected_indices),
           indices.numel());
    launch(context, convolve<T>,
           {ceil_div(rows, kWarps * passes * pass_rows) * slabs.count, kThreads,
            store == Store::directly ? 0 : kThreads * sizeof(LaneSums<T>)},
           p);
  });
}

}  // namespace
}  // namespace cvops::cuda
