// upfirdn2d on CUDA. Each plane of the output is cut into bands of rows. A thread computes a strip,
// which is one or two columns of one band, and consecutive threads take consecutive columns so that
// their accesses coalesce. This file has the three kernels, and chooses among them.
#include <algorithm>

#include "cuda/core/rows.cuh"
#include "cuda/filters/upfirdn2d_general.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128;
// This is the largest block for which staged_kernel stays within 48 KiB of shared memory.
constexpr int kMaxThreads = 352;

// The threads of a launch are numbered along a row first, and then by band.
struct Threads {
  unsigned count;
  FastDivisor by_row;
};

// The kernel for any filter, factors and dtype (see upfirdn2d_general.cuh). A thread takes one
// strip.
template <typename T>
__global__ __launch_bounds__(kThreads) void general_kernel(const __grid_constant__ Problem<T> p,
                                                           const __grid_constant__ Bands bands,
                                                           const Threads threads) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= threads.count) return;
  filter_strip_general(p, bands,
                       Strip<T>(p, bands, thread / threads.by_row, thread % threads.by_row));
}

// The kernel for the filters of class F. A thread slides down one strip with its taps and sums in
// registers (see upfirdn2d_strip.cuh), and stores its own results.
template <typename F, bool ChannelsLast, typename T>
__global__ __launch_bounds__(kThreads, F::kMinBlocksPerSm) void strip_kernel(
    const __grid_constant__ Problem<T> p, const __grid_constant__ Bands bands,
    const Threads threads) {
  struct alignas(sizeof(T) * F::kColumns) Results {
    T values[F::kColumns];
  };
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= threads.count) return;
  const unsigned band = thread / threads.by_row, element = thread % threads.by_row * F::kColumns;
  const auto store = [&](const auto& sums, T* target, int first, int last) {
#pragma unroll
    for (int s = 0; s < F::kFinished; ++s, target = plus_bytes(target, bands.output_row_bytes)) {
      Results results;
      for (int c = 0; c < F::kColumns; ++c) results.values[c] = T(sums[s][c]);
      if (s >= first && s < last) *reinterpret_cast<Results*>(target) = results;
    }
  };
  if (!filter_strip<F>(p, bands, Strip<T>(p, bands, band, element), ChannelsLast ? p.pixel_size : 1,
                       store))
    recompute_strip(p, bands, band, element, F::kColumns);
}

template <typename T>
constexpr int kPerStore = kMaxLoadBytes / sizeof(T);

template <typename T>
__device__ __forceinline__ int misalignment(const T* address) {
  return unsigned(reinterpret_cast<uintptr_t>(address)) / sizeof(T) % kPerStore<T>;
}

// The threads together copy `count` elements, with 16-byte stores except at the two ends. The
// source and the target must be equally misaligned.
template <typename T>
__device__ __forceinline__ void copy_aligned(const T* source, T* target, int count, int thread,
                                             int threads) {
  const int head = min((kPerStore<T> - misalignment(target)) % kPerStore<T>, count);
  const int tail = head + ((count - head) & -kPerStore<T>);
  CVOPS_NO_UNROLL
  for (int i = head + thread * kPerStore<T>; i < tail; i += threads * kPerStore<T>)
    *reinterpret_cast<uint4*>(target + i) = *reinterpret_cast<const uint4*>(source + i);
  const int i = thread < head ? thread : tail + thread - head;
  if (i < count) target[i] = source[i];
}

// Returns how many elements of shared memory one step of staged_kernel may fill.
template <typename F, typename T>
__host__ __device__ int staging_size(int threads) {
  return F::kFinished * (threads * F::kColumns + kPerStore<T>);
}

// Like strip_kernel, but for output rows that do not start on a 32-byte sector. A store that covers
// only part of a sector makes L2 fetch the rest. So a block takes consecutive strips of one band,
// stages each step's results in shared memory, and writes them with aligned stores.
template <typename F, typename T>
__global__ __launch_bounds__(kMaxThreads,
                             2) void staged_kernel(const __grid_constant__ Problem<T> p,
                                                   const __grid_constant__ Bands bands) {
  extern __shared__ uint4 staging[];
  const int row = p.x.outputs, start = blockIdx.y * blockDim.x * F::kColumns;
  const int length = min(row - start, blockDim.x * F::kColumns),
            thread_column = threadIdx.x * F::kColumns;
  const int pitch = length + (row - length) % kPerStore<T>,
            clamped_column = min(thread_column, length - 1);
  const Strip<T> strip(p, bands, blockIdx.x, start + clamped_column);
  int buffer_offset = 0;  // Double buffering saves a barrier per step.
  const auto store = [&](const auto& sums, T* target, int first, int last) {
    target -= clamped_column, buffer_offset ^= staging_size<F, T>(blockDim.x);
    T* staged = reinterpret_cast<T*>(staging) + buffer_offset + misalignment(target);
#pragma unroll
    for (int s = 0; s < F::kFinished; ++s) {
      for (int c = 0; c < F::kColumns; ++c) {
        if (thread_column + c < length) staged[s * pitch + thread_column + c] = T(sums[s][c]);
      }
    }
    __syncthreads();
    if (length == row && first < last) {
      return copy_aligned(staged + first * row, target + first * row, (last - first) * row,
                          threadIdx.x, blockDim.x);
    }
    CVOPS_NO_UNROLL
    for (int s = first + threadIdx.x / kWarpSize; s < last; s += blockDim.x / kWarpSize)
      copy_aligned(staged + s * pitch, target + s * row, length, threadIdx.x % kWarpSize,
                   kWarpSize);
  };
  const bool is_valid = filter_strip<F>(p, bands, strip, 1, store);
  __syncthreads();
  if (!is_valid && thread_column < length)
    recompute_strip(p, bands, blockIdx.x, start + thread_column, F::kColumns);
}

// A launch counts its threads in 31 bits. A row has fewer than 2^24 elements, so a plane may have
// up to 2^7 bands.
constexpr int kMaxBands = 128;
// staged_kernel takes rows within these lengths. Shorter rows would leave too many lanes of the
// last warp idle, and longer ones would overflow its indices.
constexpr int kMinStagedRow = 100, kMaxStagedRow = 1 << 23;

// Calls body(bands, number of bands) for as many planes at a time as one launch can take.
template <typename T, typename Body>
void for_each_launch(const Problem<T>& p, int height, int lead_rows, const Body& body) {
  const int64_t count = ceil_div(p.y.outputs + lead_rows, height),
                pixel_bytes = p.pixel_size * sizeof(T);
  const int64_t planes_per_launch = INT_MAX / (count * p.x.outputs * p.pixel_size);
  for (int64_t first = 0; first < p.planes; first += planes_per_launch) {
    body(Bands{height, lead_rows, FastDivisor(count), FastDivisor(p.pixel_size), first,
               p.x.pixels * pixel_bytes, p.x.outputs * pixel_bytes},
         std::min(planes_per_launch, p.planes - first) * count);
  }
}

template <typename T>
void launch_strips(const Context& context, void (*kernel)(Problem<T>, Bands, Threads),
                   const Problem<T>& p, int height, int lead_rows, int64_t threads_per_row) {
  for_each_launch(p, height, lead_rows, [&](const Bands& bands, int64_t count) {
    const Threads threads{unsigned(count * threads_per_row), FastDivisor(threads_per_row)};
    launch(context, kernel, {ceil_div(count * threads_per_row, kThreads), kThreads}, p, bands,
           threads);
  });
}

template <typename F, typename T>
void launch_staged(const Context& context, const Problem<T>& p, int height, int lead_rows) {
  const int threads_per_row = ceil_div(p.x.outputs, F::kColumns);
  const int blocks_per_row = ceil_div(threads_per_row, kMaxThreads);
  const int threads = ceil_div(threads_per_row, blocks_per_row * kWarpSize) * kWarpSize;
  const size_t shared_bytes = 2 * staging_size<F, T>(threads) * sizeof(T);
  for_each_launch(p, height, lead_rows, [&](const Bands& bands, int64_t count) {
    launch(context, staged_kernel<F, T>, {count, threads, shared_bytes, blocks_per_row}, p, bands);
  });
}

// Chooses the rows per band: few enough to give the GPU enough threads, and rounded so that a strip
// takes a whole number of steps.
template <typename F, typename T>
int band_height(const Context& context, const Problem<T>& p, int lead_rows) {
  const int64_t strips = ceil_div(p.planes * p.x.outputs * p.pixel_size, F::kColumns),
                rows = p.y.outputs + lead_rows;
  const int64_t to_fill_the_gpu = ceil_div<int64_t>(2048 * sm_count(context), strips);
  const int64_t bands =
      std::clamp(to_fill_the_gpu, ceil_div(rows, F::kLongestStrip), ceil_div(rows, 8));
  const int shortest = ceil_div(rows, std::min<int64_t>(bands, kMaxBands));
  return ceil_div(shortest + F::kPending, F::kFinished) * F::kFinished - F::kPending;
}

// Launches a kernel for the filter class F and returns true, or returns false if F does not fit.
template <typename F, typename T>
bool try_filter_class(const Context& context, const Problem<T>& p) {
  if (!F::supports(p)) return false;
  const int lead_rows = (F::kUp - p.y.padding % F::kUp) % F::kUp,
            height = band_height<F>(context, p, lead_rows);
  // The other classes do more arithmetic per byte, and there staging's barriers cost more than they
  // save.
  if constexpr (!F::kSeparable && (sizeof(T) * F::kColumns == 4 || F::kUp * F::kDown > 1)) {
    if (p.pixel_size == 1 && p.x.outputs * sizeof(T) % kSectorBytes &&
        p.x.outputs >= kMinStagedRow && p.x.outputs < kMaxStagedRow) {
      return launch_staged<F>(context, p, height, lead_rows), true;
    }
  }
  if (p.x.outputs % F::kColumns) return false;
  auto kernel = strip_kernel<F, false, T>;
  if constexpr (F::kColumns == 1) {
    if (p.pixel_size > 1) kernel = strip_kernel<F, true, T>;
  }
  return launch_strips(context, kernel, p, height, lead_rows,
                       p.x.outputs * p.pixel_size / F::kColumns),
         true;
}

template <typename... FilterClasses, typename T>
bool try_filter_classes(const Context& context, const Problem<T>& p) {
  return (try_filter_class<FilterClasses>(context, p) || ...);
}

// `input` is (N, C, H, W) and `output` is (N, C, H', W'). Both are contiguous, or both
// channels-last if that option is set. `filter` is contiguous: (rows, columns), or (taps) to apply
// along both axes.
CVOPS_KERNEL(upfirdn2d, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 1, 2> filter,
             Arg<kSame, 4> output, resampling::ResamplingOptions options) {
  if (output.numel() == 0) return;
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> p(input, filter, output, options);
    if constexpr (sizeof(T) == 2) {
      if (try_filter_class<FilterClass<1, 1, 4, false, 2>>(context, p)) return;
    }
    if constexpr (sizeof(T) < 8) {
      // These are StyleGAN2's 4 x 4 filters, and StyleGAN3's separable filters of 12 and 24 taps.
      if (try_filter_classes<FilterClass<1, 1, 4, false>, FilterClass<2, 1, 4, false>,
                             FilterClass<1, 2, 4, false>, FilterClass<1, 1, 12, true>,
                             FilterClass<2, 1, 12, true>, FilterClass<1, 2, 12, true>,
                             FilterClass<4, 1, 24, true>, FilterClass<1, 4, 24, true>>(context,
                                                                                       p)) {
        return;
      }
    }
    const int rows = Column<T>::kOutputs * p.y.up;
    launch_strips(context, general_kernel<T>, p, ceil_div(p.y.outputs, kMaxBands * rows) * rows, 0,
                  p.x.outputs * p.pixel_size);
  });
}

}  // namespace
}  // namespace cvops::cuda
