// Reading features (B, C, N) at indices (B, M, K), with or without weights, and the adjoint. An
// index out of range reads NaN, and adds nothing.
#include <algorithm>

#include "cuda/core/copy.h"
#include "cuda/core/rows.cuh"
#include "cuda/points/ordered_sum.cuh"

namespace cvops::cuda {
namespace {

template <typename A>
struct Terms {
  const int* indices;
  const A* weights;  // absent for a plain read, which has one term
  int64_t channels, points, results, each;

  Terms(const Tensor& features, const Tensor& indices, const Tensor& weight)
      : indices(indices.data<int>()),
        weights(weight.data<A>()),
        channels(features.sizes[1]),
        points(features.sizes[2]),
        results(indices.sizes[1]),
        each(weight ? weight.sizes[2] : 1) {}

  // -1 if it is out of range.
  __device__ __forceinline__ int point(int64_t term) const {
    const int index = __ldg(indices + term);
    return unsigned(index) < unsigned(points) ? index : -1;
  }
  __device__ __forceinline__ A weight(int64_t term) const {
    return weights ? __ldg(weights + term) : 1;
  }
};

// Of neighbouring channels.
template <typename T>
struct alignas(kMaxLoadBytes) Entry {
  static constexpr int kWidth = kMaxLoadBytes / sizeof(T);
  T of[kWidth];

  __device__ __forceinline__ static Entry not_a_number() {
    Entry entry;
    for (T& value : entry.of) value = T(NAN);
    return entry;
  }
};

// Of one result's terms. read(point) gives an entry.
template <typename T, typename Read>
__device__ __forceinline__ Entry<T> weighted_sum(const Terms<Working<T>>& terms, int64_t result,
                                                 const Read& read) {
  using A = Working<T>;
  A sums[Entry<T>::kWidth] = {};
  const auto add = [&](int point, A weight) {
    const Entry<T> entry = point >= 0 ? read(point) : Entry<T>::not_a_number();
    for (int c = 0; c < entry.kWidth; ++c) sums[c] += A(entry.of[c]) * weight;
  };
  int64_t term = result * terms.each;
  const int64_t end = term + terms.each;
  CVOPS_ROLLED for (; term + 3 <= end; term += 3) {
    const int points[] = {terms.point(term), terms.point(term + 1), terms.point(term + 2)};
    const A weights[] = {terms.weight(term), terms.weight(term + 1), terms.weight(term + 2)};
    for (int k = 0; k < 3; ++k) add(points[k], weights[k]);
  }
  CVOPS_ROLLED for (; term < end; ++term) add(terms.point(term), terms.weight(term));
  Entry<T> sum;
  for (int c = 0; c < sum.kWidth; ++c) sum.of[c] = T(sums[c]);
  return sum;
}

constexpr int kReaders = 512;

// A block takes a strip of channels. If that is read often, it is first turned into a table in
// shared memory with an entry for each point, so that an index moves 16 bytes.
template <typename T, bool IsWeighted>
__global__ __launch_bounds__(kReaders) void read_points(const T* __restrict__ features,
                                                        const Terms<Working<T>> terms,
                                                        T* __restrict__ output, unsigned strips,
                                                        int64_t share, bool has_table) {
  using Entry = Entry<T>;
  constexpr int kWidth = Entry::kWidth;
  extern __shared__ uint4 memory[];
  Entry* table = reinterpret_cast<Entry*>(memory);
  const int64_t cloud = blockIdx.x / strips, channel = int64_t(blockIdx.x % strips) * kWidth;
  const int width = min(terms.channels - channel, int64_t(kWidth));
  features += (cloud * terms.channels + channel) * terms.points;
  output += (cloud * terms.channels + channel) * terms.results;
  const auto fetch = [&](int point) {
    Entry entry;
    for (int c = 0; c < kWidth; ++c)
      entry.of[c] = features[min(c, width - 1) * terms.points + point];
    return entry;
  };
  if (has_table) {
    for (int point = threadIdx.x; point < terms.points; point += kReaders)
      table[point] = fetch(point);
    __syncthreads();
  }
  const auto read = [&](int point) { return has_table ? table[point] : fetch(point); };
  const int64_t first = blockIdx.y * share, last = min(first + share, terms.results);
  const int64_t before = cloud * terms.results;
  int next =
      IsWeighted || first + threadIdx.x >= last ? 0 : terms.point(before + first + threadIdx.x);
  CVOPS_ROLLED for (int64_t i = first + threadIdx.x; i < last; i += kReaders) {
    Entry result;
    if constexpr (IsWeighted) {
      result = weighted_sum<T>(terms, before + i, read);
    } else {
      const int point = next;
      next = terms.point(before + min(i + kReaders, last - 1));
      result = point >= 0 ? read(point) : Entry::not_a_number();
    }
    for (int c = 0; c < kWidth; ++c) {
      if (c < width) __stcs(output + c * terms.results + i, result.of[c]);
    }
  }
}

constexpr int kTileEntries = 8, kTileResults = 32;

// For clouds too large for a table, turned into rows (B, N, entries). A block turns a tile back.
template <typename T>
__global__ __launch_bounds__(kTileEntries* kTileResults) void read_rows(
    const Entry<T>* __restrict__ rows, const Terms<float> terms, T* __restrict__ output,
    unsigned entries, unsigned strips, unsigned tiles) {
  __shared__ Entry<T> tile[kTileResults][kTileEntries + 1];
  const int64_t cloud = blockIdx.x / strips / tiles, strip = blockIdx.x % strips;
  const int64_t first = int64_t(blockIdx.x / strips % tiles) * kTileResults;
  const int result = threadIdx.x / kTileEntries, entry = threadIdx.x % kTileEntries;
  if (first + result < terms.results && strip * kTileEntries + entry < entries) {
    rows += cloud * terms.points * entries + strip * kTileEntries + entry;
    tile[result][entry] = weighted_sum<T>(terms, cloud * terms.results + first + result,
                                          [&](int64_t point) { return rows[point * entries]; });
  }
  __syncthreads();
  const Entry<T> own = tile[threadIdx.x % kTileResults][threadIdx.x / kTileResults];
  const int64_t channel = (strip * kTileEntries + threadIdx.x / kTileResults) * own.kWidth;
  const int64_t i = first + threadIdx.x % kTileResults;
  output += (cloud * terms.channels + channel) * terms.results + i;
  for (int c = 0; c < own.kWidth; ++c) {
    if (i < terms.results && channel + c < terms.channels)
      __stcs(output + c * terms.results, own.of[c]);
  }
}

template <typename T>
void read_as_rows(const Context& context, const Tensor& features, Terms<float> terms, T* output) {
  const int64_t clouds = features.sizes[0], entries = ceil_div(terms.channels, Entry<T>::kWidth);
  const int64_t strips = ceil_div(entries, kTileEntries);
  const int64_t tiles = ceil_div(terms.results, kTileResults);
  Tensor rows = Tensor::dense(features.dtype, {clouds, terms.points, entries * Entry<T>::kWidth});
  context.allocate({&rows});
  transpose(context, features, rows.narrow(2, 0, terms.channels));
  launch(context, read_rows<T>, {clouds * tiles * strips, kTileEntries * kTileResults},
         rows.data<const Entry<T>>(), terms, output, unsigned(entries), unsigned(strips),
         unsigned(tiles));
}

CVOPS_KERNEL(gather_points, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> output) {
  if (output.numel() == 0) return;
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Terms<Working<T>> terms(features, indices, weight);
    const int64_t strips = ceil_div(terms.channels, kMaxLoadBytes / sizeof(T));
    const int64_t blocks = features.sizes[0] * strips, table_bytes = terms.points * kMaxLoadBytes;
    const int64_t wanted = ceil_div<int64_t>(4 * sm_count(context), blocks);
    int64_t parts = std::min(wanted, ceil_div(terms.results, kReaders));
    const int64_t tables_worth_filling = terms.results * terms.each / (terms.points + 1);
    const bool has_table =
        table_bytes <= max_shared_bytes(context) && 8 * tables_worth_filling >= parts;
    if constexpr (sizeof(T) < 8) {
      if (!has_table && terms.points > 0 && tables_worth_filling > 0 && 2 * strips >= kTileEntries)
        return read_as_rows(context, features, terms, output.data<T>());
    }
    if (has_table) parts = std::min(parts, tables_worth_filling);
    const int64_t share = ceil_div(terms.results, parts * kWarpSize) * kWarpSize;
    launch(context, weight ? read_points<T, true> : read_points<T, false>,
           {blocks, kReaders, size_t(has_table ? table_bytes : 0), int(parts)},
           features.data<const T>(), terms, output.data<T>(), unsigned(strips), share, has_table);
  });
}

constexpr int kAdders = 256, kRun = 8, kMaxQuads = 16, kMaxResults = 512;

// A block turns a tile of the gradient, so that an atomic adds a quad of channels to sums (B, N,
// C'). A thread takes a run of results, and first joins those that read one point, as a ball's
// padding does.
template <typename T>
__global__ __launch_bounds__(kAdders) void add_to_points(const T* __restrict__ grad,
                                                         const Terms<float> terms, float4* sums,
                                                         int quads, int length, unsigned tiles) {
  extern __shared__ float4 tile[];
  const int64_t cloud = blockIdx.x / tiles, first = int64_t(blockIdx.x % tiles) * length;
  const int64_t all_quads = ceil_div(terms.channels, 4),
                first_quad = int64_t(slice_of_block()) * quads;
  const int stride = quads | 1, count = min(terms.results - first, int64_t(length));
  grad += cloud * terms.channels * terms.results + first;
#pragma unroll 4
  for (int i = threadIdx.x; i < quads * length; i += kAdders) {
    const int result = i & (length - 1), quad = i >> (__ffs(length) - 1);
    float values[4];
    for (int c = 0; c < 4; ++c) {
      const int64_t channel = min((first_quad + quad) * 4 + c, terms.channels - 1);
      values[c] = float(__ldcs(grad + channel * terms.results + min(result, count - 1)));
    }
    tile[result * stride + quad] = {values[0], values[1], values[2], values[3]};
  }
  __syncthreads();
  const int quad = threadIdx.x & (quads - 1), start = threadIdx.x / quads * kRun;
  if (first_quad + quad >= all_quads || start >= count) return;
  sums += cloud * terms.points * all_quads + first_quad + quad;
  for (int64_t k = 0; k < terms.each; ++k) {
    int points[kRun];
    float weights[kRun], joined[4] = {};
    for (int i = 0; i < kRun; ++i) {
      const int64_t term =
          (cloud * terms.results + first + min(start + i, count - 1)) * terms.each + k;
      points[i] = start + i < count ? terms.point(term) : -1, weights[i] = terms.weight(term);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float4 value = tile[(start + i) * stride + quad];
      joined[0] += value.x * weights[i], joined[1] += value.y * weights[i];
      joined[2] += value.z * weights[i], joined[3] += value.w * weights[i];
      if (i + 1 < kRun && points[i + 1] == points[i]) continue;
      if (points[i] >= 0) atomic_add(&sums[points[i] * all_quads].x, joined);
      for (float& each : joined) each = 0;
    }
  }
}

// For add_in_order, over a gradient (B, M, C).
template <typename T>
struct OrderedTerms {
  Terms<Working<T>> terms;
  const T* rows;

  __device__ int64_t group(int64_t term) const {
    const int point = terms.point(term);
    return point < 0 ? -1 : term / (terms.results * terms.each) * terms.points + point;
  }
  __device__ Working<T> value(int term, int64_t channel) const {
    return Working<T>(rows[term / int(terms.each) * terms.channels + channel]) * terms.weight(term);
  }
};

CVOPS_KERNEL(scatter_to_points, const Context& context, Arg<kFloat, 3> grad,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> result,
             bool deterministic) {
  if (result.numel() == 0 || indices.numel() == 0) return fill_with_zeros(context, result);
  const int64_t clouds = grad.sizes[0], channels = grad.sizes[1], points = result.sizes[2];
  const bool is_ordered = needs_fixed_order(deterministic, grad.dtype, indices.numel());
  const int64_t all_quads = ceil_div(channels, 4);
  Tensor sums = Tensor::dense(working_dtype(grad.dtype),
                              {clouds, points, is_ordered ? channels : 4 * all_quads});
  Tensor rows =
      is_ordered ? Tensor::dense(grad.dtype, {clouds, grad.sizes[2], channels}) : Tensor{};
  context.allocate({&sums, &rows});
  fill_with_zeros(context, sums);
  with_float_type(grad.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Terms<Working<T>> terms(result, indices, weight);
    if (is_ordered) {
      transpose(context, grad, rows);
      add_in_order(context, OrderedTerms<T>{terms, rows.data<T>()}, indices.numel(),
                   sums.data<Working<T>>(), clouds * points, channels);
    } else if constexpr (sizeof(T) < 8) {
      const int quads = std::min<int64_t>(int64_t(1) << bits_for(all_quads - 1), kMaxQuads);
      const int length = std::min(kAdders / quads * kRun, kMaxResults);
      const int64_t tiles = ceil_div(terms.results, length);
      launch(context, add_to_points<T>,
             {clouds * tiles, kAdders, length * (quads | 1) * sizeof(float4),
              int(ceil_div(all_quads, quads))},
             grad.data<const T>(), terms, sums.data<float4>(), quads, length, unsigned(tiles));
    }
  });
  transpose(context, sums.narrow(2, 0, channels), result);
}

// Here channels come last: features (B, N, C) and grad (B, M, C). A few lanes share a term.
template <typename T>
void multiply_rows(const Context& context, const Tensor& features, const Tensor& indices,
                   const T* grad, Working<T>* sums) {
  using A = Working<T>;
  constexpr int kLanes = 8;
  const int64_t points = features.sizes[1], channels = features.sizes[2];
  const int64_t results = indices.sizes[1], each = indices.sizes[2];
  for_each(
      context, indices.numel() * kLanes,
      [=, rows = features.data<const T>(), numbers = indices.data<int>()] __device__(int64_t i) {
    const int64_t term = i / kLanes, result = term / each, point = numbers[term];
    const bool is_valid = point >= 0 && point < points;
    const T* row = rows + (result / results * points + point) * channels;
    A sum = is_valid ? 0 : NAN;
    for (int64_t c = i % kLanes; is_valid && c < channels; c += kLanes)
      sum += A(row[c]) * A(grad[result * channels + c]);
    const unsigned lanes = 0xffu << (threadIdx.x % kWarpSize / kLanes * kLanes);
    for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(lanes, sum, step);
    if (i % kLanes == 0) sums[term] = sum;
  });
}

CVOPS_KERNEL(weight_gradient, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 3> indices, Arg<kSame, 3> grad, Arg<kWorking, 3> sums) {
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    multiply_rows(context, features, indices, grad.data<const T>(), sums.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda
