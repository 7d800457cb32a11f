// filtered_lrelu on CUDA. A warp moves down a vertical strip of the upsampled grid, 128 columns
// wide, of which each lane has four. At each step a lane upsamples a 4 x 4 tile, applies the
// activation, and adds the tile to the downsampling filter's accumulators. The upsampled values
// never reach global memory, and warps never wait for each other. Neighbouring strips overlap,
// because each result reads a whole filter's width of columns.
#include "cuda/core/portable.cuh"
#include "cuda/core/rows.cuh"
#include "cuda/filters/filtered_lrelu.cuh"

namespace cvops::cuda {
namespace {

using namespace resampling;

__device__ __forceinline__ float activated(const Problem& p, float u) {
#if __CUDA_ARCH__ >= 860
  // This clamps in one instruction. It takes the smaller magnitude, and keeps the sign and NaN.
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(u) : "f"(u < 0 ? u * p.slope : u), "f"(p.clamp));
  return u;
#else
  return p.activated(u);
#endif
}

// One warp computes `rows_per_warp` rows of one strip of one plane. The template arguments are the
// factors for upsampling the input, for upsampling the output's gradient, and for downsampling.
// GradUp is 0 in the forward pass. Is2d says that the op's `filter_down` is 2-D. That filter
// downsamples in the forward pass, and upsamples the output's gradient in the backward pass.
template <int Up, int GradUp, int Down, bool Is2d>
__global__ __launch_bounds__(
    kWarps* kWarpSize, GradUp&& Is2d ? 2
                       : GradUp || Is2d
                           ? 3
                           : 4) void filtered_lrelu_kernel(const __grid_constant__ Problem p) {
  using Input = Upsampler<Up, false, 0>;
  using Output = Downsampler<Down, Is2d && !GradUp>;
  constexpr int kStepsToFill = kTapsPerPhase / Input::kPerStep;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize,
                 warp_in_plane = warp % p.warps_per_plane;
  const int64_t plane = warp / p.warps_per_plane;
  if (plane >= p.planes) return;
  const int top = warp_in_plane / p.across * p.rows_per_warp,
            left = warp_in_plane % p.across * Output::kColumns;
  const int bottom = min(top + p.rows_per_warp, p.height), x = left + lane_id() * Output::kPerStep;
  const int columns = lane_id() < Output::kLanes ? p.width - x : 0;
  Input input(p, p.input, plane, top * Down, left * Down, kStepsToFill);
  auto grad = [&] {
    if constexpr (GradUp) {
      return Upsampler<GradUp, Is2d, 1>(p, p.grad, plane, top * Down, left * Down, kStepsToFill);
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
  CVOPS_NO_UNROLL for (int i = 0; i < kStepsToFill; ++i) advance();
  int64_t position = (plane * p.height + top - Output::kLag) * p.width + x;
  CVOPS_NO_UNROLL for (int y = top - Output::kLag; y < bottom;
                       y += Output::kPerStep, position += Output::kPerStep * p.width) {
    advance();
    LaneTile tile, grad_tile;
    input.make(tile);
    if constexpr (GradUp) grad.make(grad_tile);
    for (int i = 0; i < kTileSize * kTileSize; ++i) {
      float& u = tile[i / kTileSize][i % kTileSize];
      if constexpr (GradUp) {
        const float g = grad_tile[i / kTileSize][i % kTileSize];
        u = p.is_clamped(u) ? 0 : u < 0 ? g * p.slope : g;
      } else {
        u = activated(p, u);
      }
    }
    float results[Output::kPerStep][Output::kPerStep];
    output.add(tile, results);
    p.type.with_type([&](auto stored) {
      for (int i = 0; i < Output::kPerStep; ++i) {
        auto* target = static_cast<decltype(stored)*>(p.result) + position + i * p.width;
        const int wanted = unsigned(y + i - top) < bottom - top ? columns : 0;
        for (int j = 0; j < Output::kPerStep; ++j) {
          store_if(j < wanted, target + j, decltype(stored)(results[i][j]));
          sum += j < wanted ? results[i][j] : 0;
        }
      }
    });
  }
  if (GradUp && p.sums) p.sums[warp] = warp_reduce_sum(sum);
}

// A warp must fill its filters' history before it produces a result, so short pieces of a strip
// waste work. This cuts the strips into only as many pieces as it takes to balance the GPU's load.
int choose_rows_per_warp(const Context& context, int64_t strips, int height) {
  constexpr int kWarpsWanted = 96, kMinRows = 16;
  const int64_t bands = ceil_div<int64_t>(sm_count(context) * kWarpsWanted, strips);
  // A warp also steps through kLag rows, which is odd. So an odd count makes whole steps of two
  // rows.
  return std::max<int>(ceil_div<int64_t>(height, bands), kMinRows) | 1;
}

// `input` is (N, C, H, W) and `bias` is (C). `filter_up` is (12) or (24), and `filter_down` is (12)
// or (12, 12). Without `grad`, `result` is the output, (N, C, H', W'). With `grad`, which has the
// output's shape, `result` is the input's gradient, and `bias_grad` (C) may be given too. All
// tensors are contiguous.
CVOPS_KERNEL(filtered_lrelu, const Context& context, Arg<kFloat & ~kFloat64, 4> input,
             Arg<kFloat32, 1> filter_up, Arg<kFloat32, 1, 2> filter_down,
             OptionalArg<kFloat32, 1> bias, OptionalArg<kSame, 4> grad, Arg<kSame, 4> result,
             OptionalArg<kFloat32, 1> bias_grad, FilteredReluOptions options) {
  if (result.numel() == 0) return fill_with_zeros(context, bias_grad);
  const auto common =
      FilteredRelu<float>::create(input, filter_up, filter_down, bias, grad, result, options);
  const bool upsamples_by_four = common.input.filter.factor == 4, is_2d = filter_down.dims == 2;
  const int64_t across =
      ceil_div(common.width, upsamples_by_four && grad ? Downsampler<4, false>::kColumns
                                                       : Downsampler<2, false>::kColumns);
  const int64_t images = input.sizes[0], channels = input.sizes[1], planes = images * channels;
  const int rows = choose_rows_per_warp(context, planes * across, common.height);
  const int64_t warps_in_plane = across * ceil_div(common.height, rows);
  if (planes * warps_in_plane > INT_MAX) fail("the input needs more than 2^31 warps");
  Tensor partial_sums =
      bias_grad ? Tensor::dense(Dtype::float32, {images, channels, warps_in_plane}) : Tensor{};
  context.allocate({&partial_sums});
  const auto forward = upsamples_by_four ? filtered_lrelu_kernel<4, 0, 2, false>
                       : is_2d           ? filtered_lrelu_kernel<2, 0, 2, true>
                                         : filtered_lrelu_kernel<2, 0, 2, false>;
  const auto backward = upsamples_by_four ? filtered_lrelu_kernel<4, 2, 4, false>
                        : is_2d           ? filtered_lrelu_kernel<2, 2, 2, true>
                                          : filtered_lrelu_kernel<2, 2, 2, false>;
  launch(context, grad ? backward : forward,
         {ceil_div(planes * warps_in_plane, kWarps), kWarps * kWarpSize},
         Problem{common,
                 {input.dtype},
                 result.address,
                 partial_sums.data<float>(),
                 rows,
                 FastDivisor(across),
                 FastDivisor(warps_in_plane),
                 planes});
  // One warp per channel adds up the partial sums of the bias's gradient, in a fixed order.
  for_each(context, bias_grad.numel() * kWarpSize,
           [=, sums = partial_sums.data<float>(),
            totals = bias_grad.data<float>()] __device__(int64_t thread) {
    double sum = 0;
    for (int64_t image = 0; image < images; ++image) {
#pragma unroll 4
      for (int64_t i = lane_id(); i < warps_in_plane; i += kWarpSize)
        sum += sums[(image * channels + thread / kWarpSize) * warps_in_plane + i];
    }
    totals[thread / kWarpSize] = warp_reduce_sum(sum);
  });
}

}  // namespace
}  // namespace cvops::cuda
