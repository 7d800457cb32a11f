// For each tap, the product of the pairs' features and gradients. The pairs are first listed by
// tap, so that no step multiplies zeros. A warp then takes a square of one tap's weights over a
// range of rows, and the ranges' sums are added in a fixed order.
#include <algorithm>

#include "cuda/core/each.cuh"
#include "cuda/core/tensor_cores.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

constexpr int kSegment = 1024, kPairsAStep = 16;

// For each segment of rows and each tap: (source, row), padded to whole steps with -1.
struct Lists {
  int2* pairs;
  int* steps;
  int taps, room;

  __device__ int64_t number(int64_t segment, int tap) const { return segment * taps + tap; }
};

// A block turns a few rows of up to 32 taps at a time, and each warp then lists one tap.
__global__ __launch_bounds__(kWarp* kWarp) void list_pairs(const int* table, int64_t rows,
                                                           unsigned sources, Lists lists) {
  constexpr int kRows = 256;
  __shared__ int entries[kRows][kWarp + 1];
  const int warp = threadIdx.x / kWarp, lane = lane_in_warp(), first_tap = blockIdx.y * kWarp;
  const int64_t number = lists.number(blockIdx.x, first_tap + warp),
                start = int64_t(blockIdx.x) * kSegment;
  const bool has_tap = first_tap + warp < lists.taps;
  int2* list = lists.pairs + number * lists.room;
  int count = 0;
  for (int64_t first = start; first < min(start + kSegment, rows); first += kRows) {
    int fetched[kRows / kWarp];
    for (int i = 0; i < kRows / kWarp; ++i) {
      const int64_t row = first + i * kWarp + warp;
      fetched[i] = row < rows && first_tap + lane < lists.taps
                       ? __ldg(table + row * lists.taps + first_tap + lane)
                       : -1;
    }
    __syncthreads();
    for (int i = 0; i < kRows / kWarp; ++i) entries[i * kWarp + warp][lane] = fetched[i];
    __syncthreads();
    for (int i = lane; i < kRows && has_tap; i += kWarp) {
      const unsigned source = entries[i][warp], paired = lanes_where(source < sources);
      if (source < sources)
        list[count + __popc(paired & earlier_lanes())] = {int(source), int(first + i)};
      count += __popc(paired);
    }
  }
  if (!has_tap) return;
  if (lane < (-count & (kPairsAStep - 1))) list[count + lane] = {-1, -1};
  if (lane == 0) lists.steps[number] = ceil_div(count, kPairsAStep);
}

// A lane's adjacent channels of one row.
template <typename T, int Width>
struct alignas(Width * sizeof(T) < 16 ? Width * sizeof(T) : 16) Channels {
  unsigned words[Width * sizeof(T) / 4];

  __device__ __forceinline__ static Channels read(const T* rows, int row, int stride, int first) {
    return row >= 0 && first < stride
               ? *reinterpret_cast<const Channels*>(rows + int64_t(row) * stride + first)
               : Channels{};
  }
  __device__ __forceinline__ Working<T> operator[](int i) const {
    return Working<T>(reinterpret_cast<const T*>(words)[i]);
  }
};

// One channel of a lane's four pairs.
template <typename T, int Width>
__device__ __forceinline__ void along_pairs(const Channels<T, Width> (&rows)[4], int c,
                                            Factor<T> (&factors)[sizeof(T)]) {
  for (int i = 0; i < sizeof(T); ++i) {
    if constexpr (sizeof(T) == 4) {
      factors[i] = rows[i].words[c];
    } else {
      factors[i] = __byte_perm(rows[2 * i].words[c / 2], rows[2 * i + 1].words[c / 2],
                               c % 2 ? 0x7632 : 0x5410);
    }
  }
}

template <typename T>
struct Problem {
  const T *features, *grad;
  int inputs, outputs;  // the rows' lengths, which are whole packs
  Lists lists;
  Working<T>* sums;  // (range, tap, inputs, outputs)
  int segments, ranges, squares_across, squares;
};

// Lane 4 g + t has input channels Width g + i, and output channels Width (2 t + h) + j, in
// sums[i / 2][j][2 (i % 2) + h].
template <typename T, int Width>
__global__ __launch_bounds__(256) void multiply_pairs(const __grid_constant__ Problem<T> p) {
  using C = Channels<T, Width>;
  const int64_t task = int64_t(blockIdx.x) * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int square = task % p.squares, tap = task / p.squares % p.lists.taps, lane = lane_in_warp();
  const int64_t range = task / p.squares / p.lists.taps;
  if (range >= p.ranges) return;
  const int input = (square / p.squares_across * 8 + lane / 4) * Width;
  const int corner = square % p.squares_across * 8 * Width, output = corner + lane % 4 * 2 * Width;
  Working<T> sums[Width / 2][Width][4] = {};
  for (int64_t segment = p.segments * range / p.ranges, end = p.segments * (range + 1) / p.ranges;
       segment < end; ++segment) {
    const int steps = p.lists.steps[p.lists.number(segment, tap)];
    const int2* pairs = p.lists.pairs + p.lists.number(segment, tap) * p.lists.room;
    if constexpr (kHasTensorCores<T>) {
      if (steps == 0) continue;
      // Rows are asked for one step ahead, and their numbers two.
      int4 numbers[2];
      C features[4], grads[4];
      const auto ask_for_numbers = [&](int step) {
        const auto* own = reinterpret_cast<const int4*>(pairs + min(step, steps - 1) * kPairsAStep +
                                                        lane % 4 * 4);
        numbers[0] = __ldg(own), numbers[1] = __ldg(own + 1);
      };
      const auto ask_for_rows = [&] {
        for (int i = 0; i < 4; ++i) {
          const int4 two = numbers[i / 2];
          features[i] = C::read(p.features, i % 2 ? two.z : two.x, p.inputs, input);
          grads[i] = C::read(p.grad, i % 2 ? two.w : two.y, p.outputs, corner + lane / 4 * Width);
        }
      };
      ask_for_numbers(0), ask_for_rows(), ask_for_numbers(1);
      CVOPS_ROLLED for (int step = 0; step < steps; ++step) {
        Factor<T> left[Width][sizeof(T)], right[Width][sizeof(T)];
        for (int c = 0; c < Width; ++c)
          along_pairs(features, c, left[c]), along_pairs(grads, c, right[c]);
        ask_for_rows(), ask_for_numbers(step + 2);
#pragma unroll
        for (int j = 0; j < Width; ++j) {
          for (int i = 0; i < Width; i += 2)
            add_product(sums[i / 2][j], left[i], left[i + 1], right[j]);
        }
      }
    } else {
#pragma unroll 4
      for (int k = 0; k < steps * kPairsAStep; ++k) {
        const C left = C::read(p.features, pairs[k].x, p.inputs, input);
        for (int h = 0; h < 2; ++h) {
          const C right = C::read(p.grad, pairs[k].y, p.outputs, output + h * Width);
          for (int i = 0; i < Width; ++i) {
            for (int j = 0; j < Width; ++j) sums[i / 2][j][i % 2 * 2 + h] += left[i] * right[j];
          }
        }
      }
    }
  }
  struct alignas(Width * sizeof(Working<T>) < 16 ? 8 : 16) Row {
    Working<T> of[Width];
  };
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    for (int h = 0; h < 2; ++h) {
      Row row;
      for (int j = 0; j < Width; ++j) row.of[j] = sums[i / 2][j][i % 2 * 2 + h];
      const int64_t place =
          ((range * p.lists.taps + tap) * p.inputs + input + i) * p.outputs + output + h * Width;
      if (input < p.inputs && output + h * Width < p.outputs)
        *reinterpret_cast<Row*>(p.sums + place) = row;
    }
  }
}

int tuned(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// A few lanes share each weight, as there may be hundreds of ranges.
template <typename T>
void add_ranges(const Context& context, Problem<T> p, const Tensor& result) {
  const int64_t inputs = result.sizes[1], outputs = result.sizes[2], count = result.numel();
  const int64_t range_stride = int64_t(p.lists.taps) * p.inputs * p.outputs;
  const int lanes = p.ranges > 32 ? 4 : 1, weights_a_warp = kWarp / lanes;
  for_each(context, ceil_div(count, weights_a_warp) * kWarp,
           [=, target = result.data<T>()] __device__(int64_t thread) {
    const int64_t i =
        min(thread / kWarp * weights_a_warp + (lane_in_warp() & (weights_a_warp - 1)), count - 1);
    const int64_t row = i / outputs,
                  place = (row / inputs * p.inputs + row % inputs) * p.outputs + i % outputs;
    Working<T> sum = 0;
#pragma unroll 8
    for (int range = lane_in_warp() / weights_a_warp; range < p.ranges; range += lanes)
      sum += __ldg(p.sums + range * range_stride + place);
    for (int step = weights_a_warp; step < kWarp; step *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, step);
    target[i] = T(sum);
  });
}

template <typename T, int Width>
void run(const Context& context, const Tensor& features, const Tensor& grad, const Tensor& table,
         const Tensor& result) {
  const int64_t rows = table.sizes[0], segments = ceil_div(rows, kSegment);
  const int taps = table.sizes[1], inputs = features.sizes[1], outputs = grad.sizes[1];
  const int across = ceil_div(outputs, 8 * Width), squares = ceil_div(inputs, 8 * Width) * across;
  const int room = std::min<int64_t>(ceil_div(rows, kPairsAStep) * kPairsAStep, kSegment);
  // Taps differ in their pairs, so the GPU is filled several times over.
  const int64_t wanted = int64_t(multiprocessors(context)) *
                         (Width == 8   ? 8
                          : Width == 4 ? 16
                                       : 32) *
                         tuned("TUNE_WAVES", 3);
  const int64_t ranges = std::min(ceil_div(wanted, int64_t(taps) * squares), segments);
  Tensor pairs = Tensor::dense(Dtype::int64, {segments, taps, room});
  Tensor steps = Tensor::dense(Dtype::int32, {segments, taps});
  Tensor sums = Tensor::dense(working_dtype(grad.dtype), {ranges, taps, inputs, outputs});
  context.allocate({&pairs, &steps, &sums});
  const Problem<T> p{features.data<T>(),
                     grad.data<T>(),
                     inputs,
                     outputs,
                     {pairs.data<int2>(), steps.data<int>(), taps, room},
                     sums.data<Working<T>>(),
                     int(segments),
                     int(ranges),
                     across,
                     squares};
  launch(context, list_pairs, {segments, kWarp * kWarp, 0, ceil_div(taps, kWarp)},
         table.data<const int>(), rows, unsigned(features.sizes[0]), p.lists);
  const int warps = std::clamp(squares, 2, tuned("TUNE_GWARPS", 8));
  launch(context, multiply_pairs<T, Width>,
         {ceil_div(ranges * taps * squares, warps), warps * kWarp}, p);
  add_ranges(context, p, result);
}

// The rows of `features` and `grad` are whole, aligned packs, and may be longer than the result's
// sides.
void sparse_weight_gradient(const Context& context, const Tensor& features, const Tensor& grad,
                            const Tensor& table, const Tensor& result) {
  if (result.numel() == 0) return;
  const int64_t narrower = std::min(features.sizes[1], grad.sizes[1]);
  with_float_type(features.dtype, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (sizeof(T) == 2) {
      if (narrower > 32) return run<T, 8>(context, features, grad, table, result);
    }
    if constexpr (sizeof(T) < 8) {
      if (narrower > 16) return run<T, 4>(context, features, grad, table, result);
    }
    run<T, 2>(context, features, grad, table, result);
  });
}
CVOPS_KERNEL(sparse_weight_gradient);

}  // namespace
}  // namespace cvops::cuda
