// Gathers features (B, C, N) at indices on CUDA, and scatter-adds the gradient back. A result is
// either one point's features (gather, grouping) or a weighted sum of K terms (three_interpolate).
// An index out of range reads NaN, and adds nothing to the gradient.
//
// In this layout a point's channels lie far apart, so the kernels transpose to channels-last where
// that pays. One index then moves 16 bytes.
#include <algorithm>

#include "cuda/core/copy.h"
#include "cuda/core/rows.cuh"
#include "cuda/points/deterministic_sum.cuh"

namespace cvops::cuda {
namespace {

// The indices and weights of all terms, with the problem's sizes.
template <typename A>
struct Terms {
  const int* indices;
  const A* weights;  // null for a plain gather, which has one term for each result
  int64_t channels, points, results, terms_per_result;

  Terms(const Tensor& features, const Tensor& indices, const Tensor& weight)
      : indices(indices.data<int>()),
        weights(weight.data<A>()),
        channels(features.sizes[1]),
        points(features.sizes[2]),
        results(indices.sizes[1]),
        terms_per_result(weight ? weight.sizes[2] : 1) {}

  // Returns the term's point, or -1 if its index is out of range.
  __device__ __forceinline__ int point(int64_t term) const {
    const int index = __ldg(indices + term);
    return unsigned(index) < unsigned(points) ? index : -1;
  }
  __device__ __forceinline__ A weight(int64_t term) const {
    return weights ? __ldg(weights + term) : 1;
  }
};

// Sixteen bytes of adjacent channels of one point.
template <typename T>
struct alignas(kMaxLoadBytes) ChannelPack {
  static constexpr int kWidth = kMaxLoadBytes / sizeof(T);
  T elements[kWidth];

  __device__ __forceinline__ static ChannelPack not_a_number() {
    ChannelPack pack;
    for (T& value : pack.elements) value = T(NAN);
    return pack;
  }
};

// Returns the weighted sum of one result's terms, where read(point) gives a ChannelPack. It takes
// three terms at a time, so that three_interpolate's loads are in flight together.
template <typename T, typename Read>
__device__ __forceinline__ ChannelPack<T> weighted_sum(const Terms<Working<T>>& terms,
                                                       int64_t result, const Read& read) {
  using A = Working<T>;
  A sums[ChannelPack<T>::kWidth] = {};
  const auto add = [&](int point, A weight) {
    const ChannelPack<T> pack = point >= 0 ? read(point) : ChannelPack<T>::not_a_number();
    for (int c = 0; c < pack.kWidth; ++c) sums[c] += A(pack.elements[c]) * weight;
  };
  int64_t term = result * terms.terms_per_result;
  const int64_t end = term + terms.terms_per_result;
  CVOPS_NO_UNROLL for (; term + 3 <= end; term += 3) {
    const int points[] = {terms.point(term), terms.point(term + 1), terms.point(term + 2)};
    const A weights[] = {terms.weight(term), terms.weight(term + 1), terms.weight(term + 2)};
    for (int k = 0; k < 3; ++k) add(points[k], weights[k]);
  }
  CVOPS_NO_UNROLL for (; term < end; ++term) add(terms.point(term), terms.weight(term));
  ChannelPack<T> sum;
  for (int c = 0; c < sum.kWidth; ++c) sum.elements[c] = T(sums[c]);
  return sum;
}

constexpr int kGatherThreads = 512;

// A block takes one pack of channels of one cloud (blockIdx.x) and a range of results (blockIdx.y),
// with a thread for each result so that the stores coalesce. If `is_staged`, it first transposes
// those channels of all points into shared memory, so that the random reads go there.
template <typename T, bool IsWeighted>
__global__ __launch_bounds__(kGatherThreads) void gather_channels_first(
    const T* __restrict__ features, const Terms<Working<T>> terms, T* __restrict__ output,
    unsigned channel_blocks, int64_t results_per_block, bool is_staged) {
  using ChannelPack = ChannelPack<T>;
  constexpr int kWidth = ChannelPack::kWidth;
  extern __shared__ uint4 memory[];
  ChannelPack* staged = reinterpret_cast<ChannelPack*>(memory);
  const int64_t cloud = blockIdx.x / channel_blocks,
                channel = int64_t(blockIdx.x % channel_blocks) * kWidth;
  const int width = min(terms.channels - channel, int64_t(kWidth));
  features += (cloud * terms.channels + channel) * terms.points;
  output += (cloud * terms.channels + channel) * terms.results;
  const auto fetch = [&](int point) {
    ChannelPack pack;
    for (int c = 0; c < kWidth; ++c)
      pack.elements[c] = features[min(c, width - 1) * terms.points + point];
    return pack;
  };
  if (is_staged) {
    for (int point = threadIdx.x; point < terms.points; point += kGatherThreads)
      staged[point] = fetch(point);
    __syncthreads();
  }
  const auto read = [&](int point) { return is_staged ? staged[point] : fetch(point); };
  const int64_t first = blockIdx.y * results_per_block,
                last = min(first + results_per_block, terms.results);
  const int64_t cloud_start = cloud * terms.results;
  int next = IsWeighted || first + threadIdx.x >= last
                 ? 0
                 : terms.point(cloud_start + first + threadIdx.x);
  CVOPS_NO_UNROLL for (int64_t i = first + threadIdx.x; i < last; i += kGatherThreads) {
    ChannelPack result;
    if constexpr (IsWeighted) {
      result = weighted_sum<T>(terms, cloud_start + i, read);
    } else {
      const int point = next;
      next = terms.point(cloud_start + min(i + kGatherThreads, last - 1));
      result = point >= 0 ? read(point) : ChannelPack::not_a_number();
    }
    for (int c = 0; c < kWidth; ++c) {
      if (c < width) __stcs(output + c * terms.results + i, result.elements[c]);
    }
  }
}

constexpr int kTilePacks = 8, kTileResults = 32;

// Gathers from features that were transposed to (B, N, packs), for clouds too large for shared
// memory. A block makes a tile of 32 results by 8 packs. It reads with adjacent threads on adjacent
// packs, and transposes the tile through shared memory so that the stores coalesce too.
template <typename T>
__global__ __launch_bounds__(kTilePacks* kTileResults) void gather_channels_last(
    const ChannelPack<T>* __restrict__ rows, const Terms<float> terms, T* __restrict__ output,
    unsigned packs, unsigned channel_blocks, unsigned tiles) {
  __shared__ ChannelPack<T> tile[kTileResults][kTilePacks + 1];
  const int64_t cloud = blockIdx.x / channel_blocks / tiles,
                channel_block = blockIdx.x % channel_blocks;
  const int64_t first = int64_t(blockIdx.x / channel_blocks % tiles) * kTileResults;
  const int result = threadIdx.x / kTilePacks, pack = threadIdx.x % kTilePacks;
  if (first + result < terms.results && channel_block * kTilePacks + pack < packs) {
    rows += cloud * terms.points * packs + channel_block * kTilePacks + pack;
    tile[result][pack] = weighted_sum<T>(terms, cloud * terms.results + first + result,
                                         [&](int64_t point) { return rows[point * packs]; });
  }
  __syncthreads();
  const ChannelPack<T> transposed = tile[threadIdx.x % kTileResults][threadIdx.x / kTileResults];
  const int64_t channel =
      (channel_block * kTilePacks + threadIdx.x / kTileResults) * transposed.kWidth;
  const int64_t i = first + threadIdx.x % kTileResults;
  output += (cloud * terms.channels + channel) * terms.results + i;
  for (int c = 0; c < transposed.kWidth; ++c) {
    if (i < terms.results && channel + c < terms.channels)
      __stcs(output + c * terms.results, transposed.elements[c]);
  }
}

template <typename T>
void transpose_and_gather(const Context& context, const Tensor& features, Terms<float> terms,
                          T* output) {
  const int64_t clouds = features.sizes[0],
                packs = ceil_div(terms.channels, ChannelPack<T>::kWidth);
  const int64_t channel_blocks = ceil_div(packs, kTilePacks);
  const int64_t tiles = ceil_div(terms.results, kTileResults);
  Tensor rows =
      Tensor::dense(features.dtype, {clouds, terms.points, packs * ChannelPack<T>::kWidth});
  context.allocate({&rows});
  transpose(context, features, rows.narrow(2, 0, terms.channels));
  launch(context, gather_channels_last<T>,
         {clouds * tiles * channel_blocks, kTilePacks * kTileResults},
         rows.data<const ChannelPack<T>>(), terms, output, unsigned(packs),
         unsigned(channel_blocks), unsigned(tiles));
}

// Computes `output` (B, C, M) from `features` (B, C, N) and `indices` (B, M), or `indices` and
// `weight` (B, M, K). All are contiguous.
CVOPS_KERNEL(gather_points, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> output) {
  if (output.numel() == 0) return;
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Terms<Working<T>> terms(features, indices, weight);
    const int64_t channel_blocks = ceil_div(terms.channels, kMaxLoadBytes / sizeof(T));
    const int64_t blocks = features.sizes[0] * channel_blocks,
                  staged_bytes = terms.points * kMaxLoadBytes;
    const int64_t wanted_parts = ceil_div<int64_t>(4 * sm_count(context), blocks);
    int64_t parts = std::min(wanted_parts, ceil_div(terms.results, kGatherThreads));
    // Each block that stages the features reads all the points, which pays only if the results read
    // them often enough.
    const int64_t reads_per_point = terms.results * terms.terms_per_result / (terms.points + 1);
    const bool is_staged =
        staged_bytes <= max_shared_bytes(context) && 8 * reads_per_point >= parts;
    if constexpr (sizeof(T) < 8) {
      if (!is_staged && terms.points > 0 && reads_per_point > 0 && 2 * channel_blocks >= kTilePacks)
        return transpose_and_gather(context, features, terms, output.data<T>());
    }
    if (is_staged) parts = std::min(parts, reads_per_point);
    const int64_t results_per_block = ceil_div(terms.results, parts * kWarpSize) * kWarpSize;
    launch(context, weight ? gather_channels_first<T, true> : gather_channels_first<T, false>,
           {blocks, kGatherThreads, size_t(is_staged ? staged_bytes : 0), int(parts)},
           features.data<const T>(), terms, output.data<T>(), unsigned(channel_blocks),
           results_per_block, is_staged);
  });
}

constexpr int kScatterThreads = 256, kResultsPerThread = 8, kMaxVec4s = 16, kMaxResults = 512;

// Adds the gradient (B, C, M) into channels-last `sums` (B, N, C padded to a multiple of 4).
//
// A block transposes a tile of `length` results by `vec4s` float4s of channels into shared memory.
// A thread then takes one float4 of eight consecutive results. It sums consecutive results that
// read the same point before it issues an atomic, because ball query pads with a repeated index.
template <typename T>
__global__ __launch_bounds__(kScatterThreads) void scatter_add_atomic(const T* __restrict__ grad,
                                                                      const Terms<float> terms,
                                                                      float4* sums, int vec4s,
                                                                      int length, unsigned tiles) {
  extern __shared__ float4 tile[];
  const int64_t cloud = blockIdx.x / tiles, first = int64_t(blockIdx.x % tiles) * length;
  const int64_t total_vec4s = ceil_div(terms.channels, 4),
                first_vec4 = int64_t(slice_of_block()) * vec4s;
  const int stride = vec4s | 1, count = min(terms.results - first, int64_t(length));
  grad += cloud * terms.channels * terms.results + first;
#pragma unroll 4
  for (int i = threadIdx.x; i < vec4s * length; i += kScatterThreads) {
    const int result = i & (length - 1), vec4 = i >> (__ffs(length) - 1);
    float values[4];
    for (int c = 0; c < 4; ++c) {
      const int64_t channel = min((first_vec4 + vec4) * 4 + c, terms.channels - 1);
      values[c] = float(__ldcs(grad + channel * terms.results + min(result, count - 1)));
    }
    tile[result * stride + vec4] = {values[0], values[1], values[2], values[3]};
  }
  __syncthreads();
  const int vec4 = threadIdx.x & (vec4s - 1), start = threadIdx.x / vec4s * kResultsPerThread;
  if (first_vec4 + vec4 >= total_vec4s || start >= count) return;
  sums += cloud * terms.points * total_vec4s + first_vec4 + vec4;
  for (int64_t k = 0; k < terms.terms_per_result; ++k) {
    int points[kResultsPerThread];
    float weights[kResultsPerThread], partial[4] = {};
    for (int i = 0; i < kResultsPerThread; ++i) {
      const int64_t term =
          (cloud * terms.results + first + min(start + i, count - 1)) * terms.terms_per_result + k;
      points[i] = start + i < count ? terms.point(term) : -1, weights[i] = terms.weight(term);
    }
#pragma unroll
    for (int i = 0; i < kResultsPerThread; ++i) {
      const float4 value = tile[(start + i) * stride + vec4];
      partial[0] += value.x * weights[i], partial[1] += value.y * weights[i];
      partial[2] += value.z * weights[i], partial[3] += value.w * weights[i];
      if (i + 1 < kResultsPerThread && points[i + 1] == points[i]) continue;
      if (points[i] >= 0) atomic_add(&sums[points[i] * total_vec4s].x, partial);
      for (float& sum : partial) sum = 0;
    }
  }
}

// Presents the terms to deterministic_sum, for a gradient that was transposed to (B, M, C).
template <typename T>
struct OrderedTerms {
  Terms<Working<T>> terms;
  const T* rows;

  __device__ int64_t group(int64_t term) const {
    const int point = terms.point(term);
    return point < 0 ? -1 : term / (terms.results * terms.terms_per_result) * terms.points + point;
  }
  __device__ Working<T> value(int term, int64_t channel) const {
    return Working<T>(rows[term / int(terms.terms_per_result) * terms.channels + channel]) *
           terms.weight(term);
  }
};

// The adjoint of gather_points: it computes `result` (B, C, N) from `grad` (B, C, M). All are
// contiguous. The sums are made channels-last, by atomics or in a fixed order, and then transposed.
CVOPS_KERNEL(scatter_to_points, const Context& context, Arg<kFloat, 3> grad,
             Arg<kInt32, 2, 3> indices, OptionalArg<kWorking, 3> weight, Arg<kSame, 3> result,
             bool deterministic) {
  if (result.numel() == 0 || indices.numel() == 0) return fill_with_zeros(context, result);
  const int64_t clouds = grad.sizes[0], channels = grad.sizes[1], points = result.sizes[2];
  const bool is_ordered = needs_fixed_order(deterministic, grad.dtype, indices.numel());
  const int64_t total_vec4s = ceil_div(channels, 4);
  Tensor sums = Tensor::dense(working_dtype(grad.dtype),
                              {clouds, points, is_ordered ? channels : 4 * total_vec4s});
  Tensor rows =
      is_ordered ? Tensor::dense(grad.dtype, {clouds, grad.sizes[2], channels}) : Tensor{};
  context.allocate({&sums, &rows});
  fill_with_zeros(context, sums);
  dispatch_float_type(grad.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Terms<Working<T>> terms(result, indices, weight);
    if (is_ordered) {
      transpose(context, grad, rows);
      deterministic_sum(context, OrderedTerms<T>{terms, rows.data<T>()}, indices.numel(),
                        sums.data<Working<T>>(), clouds * points, channels);
    } else if constexpr (sizeof(T) < 8) {
      const int vec4s = std::min<int64_t>(int64_t(1) << bits_for(total_vec4s - 1), kMaxVec4s);
      const int length = std::min(kScatterThreads / vec4s * kResultsPerThread, kMaxResults);
      const int64_t tiles = ceil_div(terms.results, length);
      launch(context, scatter_add_atomic<T>,
             {clouds * tiles, kScatterThreads, length * (vec4s | 1) * sizeof(float4),
              int(ceil_div(total_vec4s, vec4s))},
             grad.data<const T>(), terms, sums.data<float4>(), vec4s, length, unsigned(tiles));
    }
  });
  transpose(context, sums.narrow(2, 0, channels), result);
}

// Eight lanes compute each term's dot product, and combine their parts by shuffles.
template <typename T>
void dot_rows(const Context& context, const Tensor& features, const Tensor& indices, const T* grad,
              Working<T>* sums) {
  using A = Working<T>;
  constexpr int kLanes = 8;
  const int64_t points = features.sizes[1], channels = features.sizes[2];
  const int64_t results = indices.sizes[1], terms_per_result = indices.sizes[2];
  for_each(context, indices.numel() * kLanes,
           [=, rows = features.data<const T>(),
            point_indices = indices.data<int>()] __device__(int64_t i) {
    const int64_t term = i / kLanes, result = term / terms_per_result, point = point_indices[term];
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

// The gradient of the interpolation weights. Each of `sums` (B, M, K) is the dot product of a row
// of `features` (B, N, C), chosen by `indices` (B, M, K), and a row of `grad` (B, M, C). All are
// contiguous, with channels last.
CVOPS_KERNEL(weight_gradient, const Context& context, Arg<kFloat, 3> features,
             Arg<kInt32, 3> indices, Arg<kSame, 3> grad, Arg<kWorking, 3> sums) {
  dispatch_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    dot_rows(context, features, indices, grad.data<const T>(), sums.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda
