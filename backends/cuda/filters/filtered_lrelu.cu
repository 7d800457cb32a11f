// A block takes a tile through every stage. A thread has one column of the fine grid, which it
// makes, activates and filters vertically in registers.
#include "common/core/portable.h"
#include "common/filters/filtered_lrelu.h"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;

template <int Down>
struct Tile {
  static constexpr int kTaps = Down * kTapsAPhase, kRows = 64 / Down,
                       kFineRows = (kRows - 1) * Down + kTaps;
  // A lane's results start four fine columns after the last lane's.
  static constexpr int kResultsALane = 4 / Down, kWindow = kTaps + 4 - Down,
                       kLanes = (kThreads - kWindow) / 4 + 1;
  static constexpr int kColumns = kLanes * kResultsALane;
};

struct Problem : FilteredRelu<float> {
  Dtype dtype;
  void* result;
  float* sums;  // of each warp's results, if wanted
  Divisor across, tiles;
};

// Calls visit(row, value) down this thread's column.
template <int Up, bool IsSquare, int Rows, typename Visit>
__device__ __forceinline__ void upsample(const Problem& p, const Upsampling<float>& s,
                                         int64_t plane, int top, int left, float* memory,
                                         Visit visit) {
  constexpr int kLines = ceil_div(Rows, Up) + kTapsAPhase, kWidth = kThreads / Up + 8,
                kAcross = IsSquare ? kTapsAPhase : 1;
  const int first_y = s.phase_at(top, s.top, Up).pixel,
            first_x = s.phase_at(left, s.left, Up).pixel;
  const float bias = s.bias ? s.bias[plane % p.channels] : 0;
  __syncthreads();
  AnyFloats<float>(s.maps, p.dtype).visit([&](const auto* maps) {
    maps += plane * s.height * s.width;
#pragma unroll 13
    for (int i = threadIdx.x; i < kLines * kWidth; i += kThreads) {
      const unsigned y = first_y + i / kWidth, x = first_x + i % kWidth;
      memory[i] = y < s.height && x < s.width ? float(__ldg(maps + (y * s.width + x))) + bias : 0;
    }
  });
  // Of seven lines, a phase reads the middle five, and the first or the last.
  const auto own = s.phase_at(left + threadIdx.x, s.left, Up);
  float across[kTapsAPhase], taps[Up][kTapsAPhase][kAcross];
  bool is_late[Up];
  for (int n = 0; n < kTapsAPhase; ++n) across[n] = s.filter(own.tap + Up * n);
#pragma unroll
  for (int r = 0; r < Up; ++r) {
    const auto phase = s.phase_at(top + r, s.top, Up);
    is_late[r] = r > 0 && phase.pixel > first_y;
    for (int m = 0; m < kTapsAPhase; ++m) {
      const int tap = phase.tap + Up * (is_late[r] ? (m + kTapsAPhase - 1) % kTapsAPhase : m);
      for (int n = 0; n < kAcross; ++n)
        taps[r][m][n] = (IsSquare ? s.filter(tap, own.tap + Up * n) : s.filter(tap)) * s.gain;
    }
  }
  __syncthreads();
  const float* column = memory + own.pixel - first_x;
  float lines[kLines][kAcross] = {};
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    for (int n = 0; n < kTapsAPhase; ++n) {
      if constexpr (IsSquare) {
        lines[line][n] = column[line * kWidth + n];
      } else {
        lines[line][0] += column[line * kWidth + n] * across[n];
      }
    }
    const int k = line - kTapsAPhase;
#pragma unroll
    for (int r = 0; r < Up; ++r) {
      if (k < 0 || k * Up + r >= Rows) continue;
      float sum = 0;
      for (int m = 0; m < kTapsAPhase; ++m) {
        for (int n = 0; n < kAcross; ++n)
          sum += taps[r][m][n] * (m == 0 && is_late[r] ? lines[line][n] : lines[k + m][n]);
      }
      visit(k * Up + r, sum);
    }
  }
}

// Forward, the first upsampling is the only one, and GradUp is 0.
template <int Up, int GradUp, int Down, bool IsSquare>
__global__ __launch_bounds__(kThreads, IsSquare&& GradUp
                                           ? 2
                                           : 4) void run(const __grid_constant__ Problem p) {
  using Shape = Tile<Down>;
  constexpr bool kIsSquareDown = IsSquare && !GradUp;
  constexpr int kKept = kIsSquareDown ? Shape::kFineRows : Shape::kRows,
                kRowsAWarp = Shape::kRows / kWarps;
  __shared__ alignas(16) float memory[(kKept > 32 ? kKept : 32) * kThreads];
  const int64_t plane = blockIdx.x / p.tiles;
  const unsigned tile = blockIdx.x % p.tiles;
  const int top = tile / p.across * Shape::kRows, left = tile % p.across * Shape::kColumns;
  float taps[Shape::kTaps], kept[kKept] = {};
  for (int t = 0; t < Shape::kTaps; ++t) taps[t] = p.down(t);
  const auto keep = [&](int row, float value) {
    if constexpr (kIsSquareDown) {
      kept[row] = value;
    } else {
      for (int t = row % Down; t < Shape::kTaps; t += Down) {
        if (row >= t && (row - t) / Down < kKept) kept[(row - t) / Down] += taps[t] * value;
      }
    }
  };
  if constexpr (GradUp == 0) {
    upsample<Up, false, Shape::kFineRows>(p, p.input, plane, top * Down, left * Down, memory,
                                          [&](int row, float u) { keep(row, p.activated(u)); });
  } else {
    unsigned is_negative[3] = {}, is_clamped[3] = {};
    upsample<Up, false, Shape::kFineRows>(p, p.input, plane, top * Down, left * Down, memory,
                                          [&](int row, float u) {
      if (u < 0) is_negative[row / 32] |= 1u << row % 32;
      if (p.is_clamped(u)) is_clamped[row / 32] |= 1u << row % 32;
    });
    upsample<GradUp, IsSquare, Shape::kFineRows>(p, p.grad, plane, top * Down, left * Down, memory,
                                                 [&](int row, float g) {
      if (is_negative[row / 32] >> row % 32 & 1) g *= p.slope;
      keep(row, is_clamped[row / 32] >> row % 32 & 1 ? 0 : g);
    });
  }
  __syncthreads();
  for (int row = 0; row < kKept; ++row) memory[row * kThreads + threadIdx.x] = kept[row];
  __syncthreads();

  const int lane = lane_in_warp(), first_row = threadIdx.x / kWarp * kRowsAWarp;
  float results[kRowsAWarp][Shape::kResultsALane] = {};
  const auto window_of = [&](int row) {
    struct alignas(16) {
      float of[ceil_div(Shape::kWindow, 4) * 4];
    } window;
    for (int i = 0; i < Shape::kWindow; i += 4)
      reinterpret_cast<float4*>(&window)[i / 4] = reinterpret_cast<float4*>(
          memory)[(row * kThreads + i) / 4 + min(lane, Shape::kLanes - 1)];
    return window;
  };
  const auto add = [&](int row, const auto& window, const float (&weights)[Shape::kTaps]) {
    for (int i = 0; i < Shape::kResultsALane; ++i) {
      for (int t = 0; t < Shape::kTaps; ++t)
        results[row][i] += weights[t] * window.of[i * Down + t];
    }
  };
  if constexpr (kIsSquareDown) {
    CVOPS_ROLLED for (int phase = 0; phase < Down; ++phase) {
      float weights[kTapsAPhase][Shape::kTaps];
      for (int m = 0; m < kTapsAPhase; ++m) {
        for (int t = 0; t < Shape::kTaps; ++t) weights[m][t] = p.down(phase + Down * m, t);
      }
#pragma unroll
      for (int line = 0; line < kRowsAWarp + kTapsAPhase - 1; ++line) {
        const auto window = window_of((first_row + line) * Down + phase);
#pragma unroll
        for (int m = 0; m < kTapsAPhase; ++m) {
          if (line >= m && line - m < kRowsAWarp) add(line - m, window, weights[m]);
        }
      }
    }
  } else {
#pragma unroll
    for (int row = 0; row < kRowsAWarp; ++row) add(row, window_of(first_row + row), taps);
  }

  float sum = 0;
  AnyFloats<float>(p.result, p.dtype).visit([&](auto* result) {
    result += plane * p.height * p.width;
    for (int row = 0; row < kRowsAWarp; ++row) {
      for (int i = 0; i < Shape::kResultsALane; ++i) {
        const int y = top + first_row + row, x = left + lane * Shape::kResultsALane + i;
        if (lane < Shape::kLanes && y < p.height && x < p.width)
          result[y * p.width + x] = results[row][i], sum += results[row][i];
      }
    }
  });
  if (GradUp && p.sums)
    p.sums[int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp] = sum_in_warp(sum);
}

// With `grad`, `bias_grad` may be given too. Filters and biases are float32.
void filtered_lrelu(const Context& context, const Tensor& input, const Tensor& filter_up,
                    const Tensor& filter_down, const Tensor& bias, const Tensor& grad,
                    const Tensor& result, const Tensor& bias_grad, const Options& options) {
  const auto shared =
      FilteredRelu<float>::of(input, filter_up, filter_down, bias, grad, result, options);
  const bool is_by_four = shared.input.filter.factor == 4, is_square = filter_down.dims == 2,
             is_narrow = is_by_four && grad;
  const int64_t across = ceil_div(shared.width, is_narrow ? Tile<4>::kColumns : Tile<2>::kColumns);
  const int64_t tiles =
      across * ceil_div(shared.height, is_narrow ? Tile<4>::kRows : Tile<2>::kRows);
  const int64_t images = input.sizes[0], channels = input.sizes[1], each = tiles * kWarps;
  Tensor parts = bias_grad ? Tensor::dense(Dtype::float32, {images, channels, each}) : Tensor{};
  context.allocate({&parts});
  const auto forward = is_by_four  ? run<4, 0, 2, false>
                       : is_square ? run<2, 0, 2, true>
                                   : run<2, 0, 2, false>;
  const auto backward = is_by_four  ? run<4, 2, 4, false>
                        : is_square ? run<2, 2, 2, true>
                                    : run<2, 2, 2, false>;
  launch(context, grad ? backward : forward, {images * channels * tiles, kThreads},
         Problem{shared, input.dtype, result.address, parts.data<float>(), Divisor(across),
                 Divisor(tiles)});
  for_each(
      context, bias_grad.numel() * kWarp,
      [=, sums = parts.data<float>(), totals = bias_grad.data<float>()] __device__(int64_t thread) {
    double sum = 0;
    for (int64_t image = 0; image < images; ++image) {
#pragma unroll 4
      for (int64_t i = lane_in_warp(); i < each; i += kWarp)
        sum += sums[(image * channels + thread / kWarp) * each + i];
    }
    totals[thread / kWarp] = sum_in_warp(sum);
  });
}
CVOPS_KERNEL(filtered_lrelu);

}  // namespace
}  // namespace cvops::cuda
