// Bird's-eye pooling on CUDA. Consecutive threads have consecutive packs of channels, so each row
// is one coalesced load. common/bev/README.md has the plan.
#include "common/bev/points.h"
#include "cuda/core/copy.h"
#include "cuda/core/each.cuh"
#include "cuda/core/pack_width.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {
namespace bev_pooling {

// The sorted points are cut into chunks. A chunk whose points all have one target is summed ahead,
// so a thread adds fewer than two chunks of single points, however crowded its target is.
constexpr int kChunk = 128;
// A thread issues this many loads before it waits for the first.
constexpr int kLoadsInFlight = 4;

// The points, stably sorted by target. Those of target t are [starts[t], starts[t + 1]).
template <typename A>
struct SortedPoints {
  const unsigned* targets;
  bev::Term<A>* terms;
  int* starts;
  A* chunk_sums;
};

template <typename A>
SortedPoints<A> sort_by_target(const Context& context, bev::Points<A> points, int64_t channels) {
  RadixSorter pairs(context, points.count);
  for_each(context, points.count,
           [=, keys = pairs.keys, order = pairs.values] __device__(int64_t i) {
    keys[i] = points.target(i), order[i] = i;
  });
  pairs.sort(context, bits_for(points.target_count));

  const int64_t count = points.count, targets = points.target_count;
  Tensor terms = Tensor::dense(Dtype::uint8, {count, sizeof(bev::Term<A>)});
  Tensor starts = Tensor::dense(Dtype::int32, {targets + 1});
  Tensor chunk_sums = Tensor::dense(Dtype::uint8, {count / kChunk, channels, sizeof(A)});
  context.allocate({&terms, &starts, &chunk_sums});
  const SortedPoints<A> sorted{pairs.keys, terms.data<bev::Term<A>>(), starts.data<int>(),
                               chunk_sums.data<A>()};
  for_each(context, std::max(count, targets + 1), [=, order = pairs.values] __device__(int64_t i) {
    if (i < points.count && sorted.targets[i] < points.target_count)
      sorted.terms[i] = points.term(order[i]);
    if (i > points.target_count) return;
    unsigned low = 0, high = points.count;
    while (low < high) {
      const unsigned middle = (low + high) / 2;
      sorted.targets[middle] < i ? low = middle + 1 : high = middle;
    }
    sorted.starts[i] = low;
  });
  return sorted;
}

// Adds the terms [first, last) to `sums`. `input` points at this thread's channels of row 0.
template <typename T, int Width>
__device__ __forceinline__ void add_terms(const bev::Term<Working<T>>* terms, unsigned first,
                                          unsigned last, const T* input, int64_t channels,
                                          Working<T> (&sums)[Width]) {
  using A = Working<T>;
#pragma unroll 1
  for (; first < last; first += kLoadsInFlight) {
    bev::Term<A> batch[kLoadsInFlight];
    Pack<T, Width> rows[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      batch[j] = terms[min(first + j, last - 1)];
      if (first + j >= last) batch[j] = {-1, 0};
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j)
      rows[j] = Pack<T, Width>::load_if(batch[j].source >= 0, input + batch[j].source * channels);
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      for (int c = 0; c < Width; ++c) sums[c] += batch[j].weight * rows[j][c];
    }
  }
}

template <typename T, int Width>
void write_sums(const Context& context, SortedPoints<Working<T>> sorted, int64_t count,
                const T* input, T* output, int64_t targets, int64_t channels) {
  using A = Working<T>;
  for_each(context, count / kChunk, channels / Width, [=] __device__(int64_t chunk, int64_t pack) {
    const unsigned first = chunk * kChunk, target = sorted.targets[first];
    if (target == targets || target != sorted.targets[first + kChunk - 1]) return;
    A sums[Width] = {};
    add_terms(sorted.terms, first, first + kChunk, input + pack * Width, channels, sums);
    Pack<A, Width>::store(sorted.chunk_sums + chunk * channels + pack * Width, sums);
  });
  for_each(context, targets, channels / Width, [=] __device__(int64_t target, int64_t pack) {
    const unsigned first = sorted.starts[target], last = sorted.starts[target + 1];
    const unsigned first_chunk = (first + kChunk - 1) / kChunk, last_chunk = last / kChunk;
    const bool has_chunks = first_chunk < last_chunk;
    const T* source = input + pack * Width;
    A sums[Width] = {};
    add_terms(sorted.terms, first, has_chunks ? first_chunk * kChunk : last, source, channels,
              sums);
    if (has_chunks) {
#pragma unroll 4
      for (unsigned chunk = first_chunk; chunk < last_chunk; ++chunk) {
        const auto row = Pack<A, Width>::load(sorted.chunk_sums + chunk * channels + pack * Width);
        for (int c = 0; c < Width; ++c) sums[c] += row[c];
      }
      add_terms(sorted.terms, last_chunk * kChunk, last, source, channels, sums);
    }
    Pack<T, Width>::store(output + target * channels + pack * Width, sums);
  });
}

constexpr int kTile = 256, kSegment = 16, kPacksPerBlock = 256;

// A block takes a tile of consecutive points, and sorts it by target unless it is sorted already.
// A thread then sums one pack of channels over a segment of the tile, with one atomic add for each
// run of equal targets. `sums` must start as zeros.
template <typename T, int Width>
__global__ void __launch_bounds__(kTile)
    add_tiles(bev::Points<float> points, const T* input, float* sums, int64_t channels) {
  __shared__ unsigned targets[kTile];
  __shared__ bev::Term<float> terms[kTile];
  const int64_t point = int64_t(blockIdx.x) * kTile + threadIdx.x;
  const unsigned dropped = points.target_count;
  const unsigned target = point < points.count ? points.target(point) : dropped;
  const auto term = target < dropped ? points.term(point) : bev::Term<float>{-1, 0};
  targets[threadIdx.x] = target, terms[threadIdx.x] = term;
  __syncthreads();
  if (__syncthreads_or(threadIdx.x > 0 && targets[threadIdx.x - 1] > target)) {
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < kTile; ++other)
      rank += targets[other] < target + (other < threadIdx.x);
    __syncthreads();
    targets[rank] = target, terms[rank] = term;
    __syncthreads();
  }

  const int64_t first_pack = int64_t(slice_of_block()) * kPacksPerBlock;
  const int packs = min(channels / Width - first_pack, int64_t(kPacksPerBlock));
  for (int item = threadIdx.x; item < packs * (kTile / kSegment); item += kTile) {
    const int64_t channel = (first_pack + item % packs) * Width;
    const int start = item / packs * kSegment, end = start + kSegment;
    float run[Width] = {};
#pragma unroll 1
    for (int first = start; first < end && targets[first] < dropped; first += kLoadsInFlight) {
      Pack<T, Width> rows[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        const int source = terms[first + j].source;
        rows[j] = Pack<T, Width>::load_if(source >= 0, input + source * channels + channel);
      }
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        const int i = first + j;
        for (int c = 0; c < Width; ++c) run[c] += terms[i].weight * rows[j][c];
        if (targets[i] == dropped || (i + 1 < end && targets[i + 1] == targets[i])) continue;
        atomic_add(sums + targets[i] * channels + channel, run);
        for (float& sum : run) sum = 0;
      }
    }
  }
}

template <typename T, int Width>
void write_sums_by_atomics(const Context& context, bev::Points<float> points, const T* input,
                           const Tensor& output) {
  constexpr bool kIsNarrow = sizeof(T) < sizeof(float);
  const int64_t channels = output.sizes[1];
  Tensor sums = output;
  if (kIsNarrow) {
    sums = Tensor::dense(Dtype::float32, {points.target_count, channels});
    context.allocate({&sums});
  }
  fill_with_zeros(context, sums);
  launch(context, add_tiles<T, Width>,
         {ceil_div(points.count, kTile), kTile, 0, int(ceil_div(channels / Width, kPacksPerBlock))},
         points, input, sums.data<float>(), channels);
  if (kIsNarrow) convert_to_16_bits(context, sums, output);
}

constexpr int kDotThreads = 256, kDotLanes = 8;

struct DotProblem {
  Indices pixels, cells;
  int64_t count, pixel_count, cell_count, channels;
};

// A group of kDotLanes lanes takes the dot product of one point.
template <typename T, int Width>
__global__ void __launch_bounds__(kDotThreads)
    write_dots(DotProblem p, const T* features, const T* grad, Working<T>* dots) {
  using Row = Pack<T, Width>;
  const int64_t point = (int64_t(blockIdx.x) * kDotThreads + threadIdx.x) / kDotLanes;
  const int lane = threadIdx.x % kDotLanes;
  Working<T> sum = 0;
  if (point < p.count) {
    const int64_t pixel = p.pixels[point], cell = p.cells[point];
    const bool is_kept = bev::is_below(cell, p.cell_count);
    if (is_kept && bev::is_below(pixel, p.pixel_count)) {
#pragma unroll 2
      for (int64_t c = lane * Width; c < p.channels; c += kDotLanes * Width) {
        const Row a = Row::load(features + pixel * p.channels + c);
        const Row b = Row::load(grad + cell * p.channels + c);
        for (int i = 0; i < Width; ++i) sum += a[i] * b[i];
      }
    } else if (is_kept) {
      sum = NAN;
    }
  }
  for (int step = 1; step < kDotLanes; step *= 2) sum += __shfl_xor_sync(kFullMask, sum, step);
  if (point < p.count && lane == 0) dots[point] = sum;
}

}  // namespace bev_pooling

namespace {

// Sums weighted rows of `input` into `output`: the features into the cells, or if `transposed` the
// cells' gradient into the features'. All tensors are contiguous. With `fixed_order`, the sums
// repeat bit for bit.
CVOPS_KERNEL(bev_pool_sums, const Context& context, Arg<kFloat, 2> input, Arg<kWorking, 1> depth,
             Arg<kIndex, 1> feature_indices, Arg<kIndex, 1> depth_indices,
             Arg<kIndex, 1> cell_indices, Arg<kSame, 2> output, bool transposed, bool fixed_order) {
  if (output.numel() == 0) return;
  if (cell_indices.sizes[0] == 0) return fill_with_zeros(context, output);
  const int64_t channels = output.sizes[1];
  dispatch_pack_width(input.dtype, channels, {input.address, output.address},
                      [&](auto stored, auto width) {
    using T = decltype(stored);
    const bev::Points<Working<T>> points(input, depth, feature_indices, depth_indices, cell_indices,
                                         output, transposed);
    constexpr int kWidth = decltype(width)::value;
    if constexpr (sizeof(T) < sizeof(double)) {
      if (!fixed_order)
        return bev_pooling::write_sums_by_atomics<T, kWidth>(context, points, input.data<T>(),
                                                             output);
    }
    bev_pooling::write_sums<T, kWidth>(
        context, bev_pooling::sort_by_target(context, points, channels), points.count,
        input.data<T>(), output.data<T>(), points.target_count, channels);
  });
}

// Writes to `dots` (P, 1) the dot product of each point's features with its cell's gradient, or
// zero for a dropped point. All tensors are contiguous.
CVOPS_KERNEL(bev_pool_dots, const Context& context, Arg<kFloat, 2> features, Arg<kSame, 2> grad,
             Arg<kIndex, 1> feature_indices, Arg<kIndex, 1> cell_indices, Arg<kWorking, 2> dots) {
  using namespace bev_pooling;
  const DotProblem p{Indices(feature_indices), Indices(cell_indices), dots.sizes[0],
                     features.sizes[0],        grad.sizes[0],         grad.sizes[1]};
  dispatch_pack_width(grad.dtype, p.channels, {features.address, grad.address},
                      [&](auto stored, auto width) {
    using T = decltype(stored);
    launch(context, write_dots<T, decltype(width)::value>,
           {ceil_div(p.count * kDotLanes, kDotThreads), kDotThreads}, p, features.data<T>(),
           grad.data<T>(), dots.data<Working<T>>());
  });
}

}  // namespace
}  // namespace cvops::cuda
