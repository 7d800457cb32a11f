// upfirdn2d: how threads share out the strips of the result, and how they store them.
#include <algorithm>

#include "cuda/core/rows.cuh"
#include "cuda/filters/upfirdn2d_general.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128;
// The most for which by_stretches stays within 48 KiB of shared memory.
constexpr int kMaxThreads = 352;

// Threads are numbered by band, and then along a row.
struct Threads {
  unsigned count;
  FastDivisor by_row;
};

template <typename T>
__global__ __launch_bounds__(kThreads) void by_columns(const __grid_constant__ Problem<T> p,
                                                       const __grid_constant__ Bands bands,
                                                       const Threads threads) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= threads.count) return;
  fill_by_columns(p, bands, Strip<T>(p, bands, thread / threads.by_row, thread % threads.by_row));
}

// Each thread stores its own results.
template <typename F, bool ChannelsLast, typename T>
__global__ __launch_bounds__(kThreads,
                             F::kBlocksAtOnce) void by_strips(const __grid_constant__ Problem<T> p,
                                                              const __grid_constant__ Bands bands,
                                                              const Threads threads) {
  struct alignas(sizeof(T) * F::kColumns) Results {
    T of[F::kColumns];
  };
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= threads.count) return;
  const unsigned band = thread / threads.by_row, element = thread % threads.by_row * F::kColumns;
  const auto store = [&](const auto& sums, T* target, int first, int last) {
#pragma unroll
    for (int s = 0; s < F::kClosed; ++s, target = plus_bytes(target, bands.output_row_bytes)) {
      Results results;
      for (int c = 0; c < F::kColumns; ++c) results.of[c] = T(sums[s][c]);
      if (s >= first && s < last) *reinterpret_cast<Results*>(target) = results;
    }
  };
  if (!walk_down<F>(p, bands, Strip<T>(p, bands, band, element), ChannelsLast ? p.unit : 1, store))
    fill_from_the_definition(p, bands, band, element, F::kColumns);
}

template <typename T>
constexpr int kWide = kMaxLoadBytes / sizeof(T);

template <typename T>
__device__ __forceinline__ int misalignment(const T* address) {
  return unsigned(reinterpret_cast<uintptr_t>(address)) / sizeof(T) % kWide<T>;
}

// By wide stores, but for the ends. The source and the target are equally misaligned.
template <typename T>
__device__ __forceinline__ void copy_run(const T* source, T* target, int count, int thread,
                                         int threads) {
  const int head = min((kWide<T> - misalignment(target)) % kWide<T>, count);
  const int tail = head + ((count - head) & -kWide<T>);
  CVOPS_ROLLED
  for (int i = head + thread * kWide<T>; i < tail; i += threads * kWide<T>)
    *reinterpret_cast<uint4*>(target + i) = *reinterpret_cast<const uint4*>(source + i);
  const int i = thread < head ? thread : tail + thread - head;
  if (i < count) target[i] = source[i];
}

// The elements of shared memory that one step of by_stretches may fill.
template <typename F, typename T>
__host__ __device__ int staging_size(int threads) {
  return F::kClosed * (threads * F::kColumns + kWide<T>);
}

// A store that covers part of a sector makes L2 fetch the rest. So if rows start anywhere, a block
// takes a stretch of a row, and passes its results through shared memory to store them aligned.
template <typename F, typename T>
__global__ __launch_bounds__(kMaxThreads,
                             2) void by_stretches(const __grid_constant__ Problem<T> p,
                                                  const __grid_constant__ Bands bands) {
  extern __shared__ uint4 room[];
  const int row = p.x.outputs, start = blockIdx.y * blockDim.x * F::kColumns;
  const int length = min(row - start, blockDim.x * F::kColumns), own = threadIdx.x * F::kColumns;
  const int pitch = length + (row - length) % kWide<T>, place = min(own, length - 1);
  const Strip<T> strip(p, bands, blockIdx.x, start + place);
  int half = 0;  // the two take turns, which spares a barrier
  const auto store = [&](const auto& sums, T* target, int first, int last) {
    target -= place, half ^= staging_size<F, T>(blockDim.x);
    T* staged = reinterpret_cast<T*>(room) + half + misalignment(target);
#pragma unroll
    for (int s = 0; s < F::kClosed; ++s) {
      for (int c = 0; c < F::kColumns; ++c) {
        if (own + c < length) staged[s * pitch + own + c] = T(sums[s][c]);
      }
    }
    __syncthreads();
    if (length == row && first < last) {
      return copy_run(staged + first * row, target + first * row, (last - first) * row, threadIdx.x,
                      blockDim.x);
    }
    CVOPS_ROLLED
    for (int s = first + threadIdx.x / kWarpSize; s < last; s += blockDim.x / kWarpSize)
      copy_run(staged + s * pitch, target + s * row, length, threadIdx.x % kWarpSize, kWarpSize);
  };
  const bool is_right = walk_down<F>(p, bands, strip, 1, store);
  __syncthreads();
  if (!is_right && own < length)
    fill_from_the_definition(p, bands, blockIdx.x, start + own, F::kColumns);
}

// A launch counts its threads in 31 bits, and a row has fewer than 2^24 elements.
constexpr int kMaxBands = 128;
// Shorter rows would leave too many threads of their last warp idle, and longer ones overflow.
constexpr int kShortestStretch = 100, kLongestStretchedRow = 1 << 23;

// Calls body(bands, their number) for as many planes at a time as a launch can take.
template <typename T, typename Body>
void for_each_launch(const Problem<T>& p, int height, int lead, const Body& body) {
  const int64_t count = ceil_div(p.y.outputs + lead, height), pixel_bytes = p.unit * sizeof(T);
  const int64_t at_once = INT_MAX / (count * p.x.outputs * p.unit);
  for (int64_t first = 0; first < p.planes; first += at_once) {
    body(Bands{height, lead, FastDivisor(count), FastDivisor(p.unit), first,
               p.x.pixels * pixel_bytes, p.x.outputs * pixel_bytes},
         std::min(at_once, p.planes - first) * count);
  }
}

template <typename T>
void launch_strips(const Context& context, void (*kernel)(Problem<T>, Bands, Threads),
                   const Problem<T>& p, int height, int lead, int64_t threads_a_row) {
  for_each_launch(p, height, lead, [&](const Bands& bands, int64_t count) {
    const Threads threads{unsigned(count * threads_a_row), FastDivisor(threads_a_row)};
    launch(context, kernel, {ceil_div(count * threads_a_row, kThreads), kThreads}, p, bands,
           threads);
  });
}

template <typename F, typename T>
void launch_stretches(const Context& context, const Problem<T>& p, int height, int lead) {
  const int threads_a_row = ceil_div(p.x.outputs, F::kColumns);
  const int stretches = ceil_div(threads_a_row, kMaxThreads);
  const int threads = ceil_div(threads_a_row, stretches * kWarpSize) * kWarpSize;
  const size_t shared_bytes = 2 * staging_size<F, T>(threads) * sizeof(T);
  for_each_launch(p, height, lead, [&](const Bands& bands, int64_t count) {
    launch(context, by_stretches<F, T>, {count, threads, shared_bytes, stretches}, p, bands);
  });
}

template <typename F, typename T>
int band_height(const Context& context, const Problem<T>& p, int lead) {
  const int64_t strips = ceil_div(p.planes * p.x.outputs * p.unit, F::kColumns),
                rows = p.y.outputs + lead;
  const int64_t to_fill_the_gpu = ceil_div<int64_t>(2048 * sm_count(context), strips);
  const int64_t bands =
      std::clamp(to_fill_the_gpu, ceil_div(rows, F::kLongestStrip), ceil_div(rows, 8));
  const int shortest = ceil_div(rows, std::min<int64_t>(bands, kMaxBands));
  return ceil_div(shortest + F::kOpen, F::kClosed) * F::kClosed - F::kOpen;
}

template <typename F, typename T>
bool try_form(const Context& context, const Problem<T>& p) {
  if (!F::serves(p)) return false;
  const int lead = (F::kUp - p.y.padding % F::kUp) % F::kUp,
            height = band_height<F>(context, p, lead);
  // With more arithmetic a byte than these have, the barriers cost more than they save.
  if constexpr (!F::kSeparable && (sizeof(T) * F::kColumns == 4 || F::kUp * F::kDown > 1)) {
    if (p.unit == 1 && p.x.outputs * sizeof(T) % kSectorBytes && p.x.outputs >= kShortestStretch &&
        p.x.outputs < kLongestStretchedRow) {
      return launch_stretches<F>(context, p, height, lead), true;
    }
  }
  if (p.x.outputs % F::kColumns) return false;
  auto kernel = by_strips<F, false, T>;
  if constexpr (F::kColumns == 1) {
    if (p.unit > 1) kernel = by_strips<F, true, T>;
  }
  return launch_strips(context, kernel, p, height, lead, p.x.outputs * p.unit / F::kColumns), true;
}

template <typename... Forms, typename T>
bool try_forms(const Context& context, const Problem<T>& p) {
  return (try_form<Forms>(context, p) || ...);
}

CVOPS_KERNEL(upfirdn2d, const Context& context, Arg<kFloat, 4> input, Arg<kWorking, 1, 2> filter,
             Arg<kSame, 4> output, resampling::ResamplingOptions options) {
  if (output.numel() == 0) return;
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    const Problem<T> p(input, filter, output, options);
    if constexpr (sizeof(T) == 2) {
      if (try_form<Form<1, 1, 4, false, 2>>(context, p)) return;
    }
    if constexpr (sizeof(T) < 8) {
      // StyleGAN2's filters, and StyleGAN3's, which have six taps a unit of the factor.
      if (try_forms<Form<1, 1, 4, false>, Form<2, 1, 4, false>, Form<1, 2, 4, false>,
                    Form<1, 1, 12, true>, Form<2, 1, 12, true>, Form<1, 2, 12, true>,
                    Form<4, 1, 24, true>, Form<1, 4, 24, true>>(context, p)) {
        return;
      }
    }
    const int rows = Column<T>::kOutputs * p.y.up;
    launch_strips(context, by_columns<T>, p, ceil_div(p.y.outputs, kMaxBands * rows) * rows, 0,
                  p.x.outputs * p.unit);
  });
}

}  // namespace
}  // namespace cvops::cuda
