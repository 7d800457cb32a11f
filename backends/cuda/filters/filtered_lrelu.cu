// A warp walks down a strip of the fine grid, on which each lane has four columns. A step makes
// four rows of it, activates them and adds them to the results' sums, all in registers.
#include "cuda/core/portable.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/filters/filtered_lrelu.cuh"

namespace cvops::cuda {
namespace {

using namespace resampling;

__device__ __forceinline__ float activated(const Problem& p, float u) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(u) : "f"(u < 0 ? u * p.slope : u), "f"(p.clamp));
  return u;
#else
  return p.activated(u);
#endif
}

// Forward, the first upsampling is the only one, and GradUp is 0.
template <int Up, int GradUp, int Down, bool IsSquare>
__global__ __launch_bounds__(kWarps* kWarpSize,
                             GradUp&& IsSquare    ? 2
                             : GradUp || IsSquare ? 3
                                                  : 4) void run(const __grid_constant__ Problem p) {
  using Input = Upsampler<Up, false, 0>;
  using Output = Downsampler<Down, IsSquare && !GradUp>;
  constexpr int kStepsToFill = kTapsAPhase / Input::kNew;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize,
                 number = warp % p.warps_a_plane;
  const int64_t plane = warp / p.warps_a_plane;
  if (plane >= p.planes) return;
  const int top = number / p.across * p.rows_a_warp, left = number % p.across * Output::kColumns;
  const int bottom = min(top + p.rows_a_warp, p.height), x = left + lane_id() * Output::kNew;
  const int columns = lane_id() < Output::kLanes ? p.width - x : 0;
  Input input(p, p.input, plane, top * Down, left * Down, kStepsToFill);
  auto grad = [&] {
    if constexpr (GradUp) {
      return Upsampler<GradUp, IsSquare, 1>(p, p.grad, plane, top * Down, left * Down,
                                            kStepsToFill);
    } else {
      return nullptr;
    }
  }();
  Output output(p.down);
  float sum = 0;
  const auto advance = [&] {
    input.advance();
    if constexpr (GradUp) grad.advance();
  };
  CVOPS_ROLLED for (int i = 0; i < kStepsToFill; ++i) advance();
  int64_t place = (plane * p.height + top - Output::kLag) * p.width + x;
  CVOPS_ROLLED for (int y = top - Output::kLag; y < bottom;
                    y += Output::kNew, place += Output::kNew * p.width) {
    advance();
    Fine fine, slopes;
    input.make(fine);
    if constexpr (GradUp) grad.make(slopes);
    for (int i = 0; i < kSide * kSide; ++i) {
      float& u = fine[i / kSide][i % kSide];
      if constexpr (GradUp) {
        const float g = slopes[i / kSide][i % kSide];
        u = p.is_clamped(u) ? 0 : u < 0 ? g * p.slope : g;
      } else {
        u = activated(p, u);
      }
    }
    float results[Output::kNew][Output::kNew];
    output.add(fine, results);
    p.type.with_type([&](auto stored) {
      for (int i = 0; i < Output::kNew; ++i) {
        auto* target = static_cast<decltype(stored)*>(p.result) + place + i * p.width;
        const int wanted = unsigned(y + i - top) < bottom - top ? columns : 0;
        for (int j = 0; j < Output::kNew; ++j) {
          store_if(j < wanted, target + j, decltype(stored)(results[i][j]));
          sum += j < wanted ? results[i][j] : 0;
        }
      }
    });
  }
  if (GradUp && p.sums) p.sums[warp] = warp_reduce_sum(sum);
}

// Each warp starts with some rows that give no result, so they are only as many as even out the
// GPU's load.
int rows_for_a_warp(const Context& context, int64_t strips, int height) {
  constexpr int kWarpsWanted = 96, kFewestRows = 16;
  const int64_t bands = ceil_div<int64_t>(sm_count(context) * kWarpsWanted, strips);
  return std::max<int>(ceil_div<int64_t>(height, bands), kFewestRows) | 1;
}

// With `grad`, `bias_grad` may be given too. Filters and biases are float32.
CVOPS_KERNEL(filtered_lrelu, const Context& context, Arg<kFloat & ~kFloat64, 4> input,
             Arg<kFloat32, 1> filter_up, Arg<kFloat32, 1, 2> filter_down,
             OptionalArg<kFloat32, 1> bias, OptionalArg<kSame, 4> grad, Arg<kSame, 4> result,
             OptionalArg<kFloat32, 1> bias_grad, FilteredReluOptions options) {
  if (result.numel() == 0) return fill_with_zeros(context, bias_grad);
  const auto shared =
      FilteredRelu<float>::of(input, filter_up, filter_down, bias, grad, result, options);
  const bool is_by_four = shared.input.filter.factor == 4, is_square = filter_down.dims == 2;
  const int64_t across =
      ceil_div(shared.width, is_by_four && grad ? Downsampler<4, false>::kColumns
                                                : Downsampler<2, false>::kColumns);
  const int64_t images = input.sizes[0], channels = input.sizes[1], planes = images * channels;
  const int rows = rows_for_a_warp(context, planes * across, shared.height);
  const int64_t each = across * ceil_div(shared.height, rows);
  if (planes * each > INT_MAX) fail("the input needs more than 2^31 warps");
  Tensor parts = bias_grad ? Tensor::dense(Dtype::float32, {images, channels, each}) : Tensor{};
  context.allocate({&parts});
  const auto forward = is_by_four  ? run<4, 0, 2, false>
                       : is_square ? run<2, 0, 2, true>
                                   : run<2, 0, 2, false>;
  const auto backward = is_by_four  ? run<4, 2, 4, false>
                        : is_square ? run<2, 2, 2, true>
                                    : run<2, 2, 2, false>;
  launch(context, grad ? backward : forward, {ceil_div(planes * each, kWarps), kWarps * kWarpSize},
         Problem{shared,
                 {input.dtype},
                 result.address,
                 parts.data<float>(),
                 rows,
                 FastDivisor(across),
                 FastDivisor(each),
                 planes});
  for_each(
      context, bias_grad.numel() * kWarpSize,
      [=, sums = parts.data<float>(), totals = bias_grad.data<float>()] __device__(int64_t thread) {
    double sum = 0;
    for (int64_t image = 0; image < images; ++image) {
#pragma unroll 4
      for (int64_t i = lane_id(); i < each; i += kWarpSize)
        sum += sums[(image * channels + thread / kWarpSize) * each + i];
    }
    totals[thread / kWarpSize] = warp_reduce_sum(sum);
  });
}

}  // namespace
}  // namespace cvops::cuda
