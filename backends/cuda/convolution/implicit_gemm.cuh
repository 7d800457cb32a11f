// The float32 forward pass of a deformable convolution as an implicit GEMM, on CUDA cores. It
// serves layers with few output channels, whose im2col matrix would take longer to write and read
// than to multiply. Two small kernels first repack the input and the weights.
//
// A position is a pixel of the output, and a patch is a block's kRows x kColumns positions. The
// "outputs" are the output channels. The GEMM's depth (K) runs over input channels and taps.
#pragma once

#include "common/convolution/geometry.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda::conv::implicit {

using namespace cvops::conv;
using Float4 = Pack<float, 4>;

// A block's tile of the GEMM is kPositions x kOutputs, and advances kBlockK along the depth in each
// step. kBlockK float32 channels are one 32-byte sector.
constexpr int kBlockK = 8, kOutputs = 64, kRows = 8, kColumns = 16, kPositions = kRows * kColumns;
constexpr int kThreads = 128;
// Two lanes share a sample, with four channels each. So a thread samples two positions, which are
// half a patch apart. That is a whole number of rows, so the two are in the same column.
constexpr int kSamples = 2, kHalfPatch = kPositions / 2;

// Repacks the input as (images, channel blocks, pixels, 8), with four channels per thread. The
// samples of a patch then read few cache lines, and use all of each.
__global__ void pack_input(const float* input, int64_t channel_stride, int64_t pixel_stride,
                           int64_t image_stride, int64_t pixels, int channel_blocks, int64_t count,
                           float* packed) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, item = thread / 2;
  if (item >= count) return;
  const int64_t plane = item / pixels, channel = plane % channel_blocks * kBlockK + thread % 2 * 4;
  input += plane / channel_blocks * image_stride + channel * channel_stride +
           item % pixels * pixel_stride;
  float values[4];
  for (int i = 0; i < 4; ++i) values[i] = __ldcs(input + i * channel_stride);
  reinterpret_cast<float4*>(packed)[thread] = {values[0], values[1], values[2], values[3]};
}

// Repacks the weights as (channel blocks, taps, 8, kOutputs), with one element per thread. Output
// channels beyond the last are zeros.
__global__ void pack_weights(const float* weight, int outputs, int channels, int taps,
                             int64_t count, float* packed) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  const int output = i % kOutputs, row = i / kOutputs, step = row / kBlockK;
  const int channel = step / taps * kBlockK + row % kBlockK;
  packed[i] =
      output < outputs ? weight[(int64_t(output) * channels + channel) * taps + step % taps] : 0;
}

struct Problem {
  Shape<2> shape;
  const float *packed, *offset, *mask, *weights, *bias;
  float* output;
  FastDivisor by_patches_x, by_patches_y, by_blocks_per_deform_group;

  __device__ int64_t image() const { return blockIdx.x / by_patches_x / by_patches_y; }
  __device__ int top() const { return blockIdx.x / by_patches_x % by_patches_y * kRows; }
  __device__ int left() const { return blockIdx.x % by_patches_x * kColumns; }
};

// The operands of one step, in shared memory.
struct alignas(16) Stage {
  float samples[kBlockK][kPositions + 4];  // The padding avoids bank conflicts between lanes.
  float weights[kBlockK][kOutputs];
};

// A thread's part in filling the stages. Steps go through all taps of one block of channels, and
// then on to the next block.
class Im2colLoader {
 public:
  __device__ __forceinline__ explicit Im2colLoader(const Problem& p)
      : p_(p),
        pixels_(p.packed + p.image() * p.shape.channels * p.shape.pixels + threadIdx.x % 2 * 4) {
    for (int s = 0; s < kSamples; ++s) {
      const int index_in_patch = threadIdx.x / 2 + s * kHalfPatch;
      // Positions beyond the output's edge are clamped. Their sums are never written.
      row_[s] = min(p.top() + index_in_patch / kColumns, p.shape.output_sides[0] - 1);
      column_ = min(p.left() + index_in_patch % kColumns, p.shape.output_sides[1] - 1);
    }
    load_offsets();
  }

  // Issues the global loads of a step's corners and weights, and of the next step's offsets.
  __device__ __forceinline__ void start_loads(int step) {
    const Shape<2>& shape = p_.shape;
    for (int s = 0; s < kSamples; ++s) {
      const Sample<float, 2> sample{
          {{int(shape.origin(0, row_[s]) + tap_.displacement[0]), offsets_[s][0], shape.sides[0]},
           {int(shape.origin(1, column_) + tap_.displacement[1]), offsets_[s][1], shape.sides[1]}}};
      for (int c = 0; c < 4; ++c) {
        const float* pixel = Float4::at(pixels_, 2u * sample.pixel(c, shape.sides));
        corners_[s][c] = Float4::load_if(sample.inside(), pixel);
        corner_weights_[s][c] = sample.weight(c, zero_unless(sample.inside(), mask_[s]));
      }
    }
    weights_ = Float4::load(Float4::at(p_.weights, step * kThreads + threadIdx.x));
    tap_.advance(shape);
    if (tap_.index == shape.taps)
      tap_ = {}, ++channel_block_, pixels_ += int64_t(shape.pixels) * kBlockK;
    if (channel_block_ * kBlockK < shape.channels) load_offsets();
  }

  // Interpolates the loaded corners, and stores the samples and weights to shared memory.
  __device__ __forceinline__ void store_stage(Stage& stage) const {
    for (int s = 0; s < kSamples; ++s) {
      for (int i = 0; i < 4; ++i) {
        float sum = 0;
        for (int c = 0; c < 4; ++c) sum += corner_weights_[s][c] * corners_[s][c][i];
        stage.samples[threadIdx.x % 2 * 4 + i][threadIdx.x / 2 + s * kHalfPatch] = sum;
      }
    }
    reinterpret_cast<Float4*>(stage.weights)[threadIdx.x] = weights_;
  }

 private:
  __device__ __forceinline__ void load_offsets() {
    const Shape<2>& shape = p_.shape;
    const int64_t group =
        p_.image() * shape.deform_groups + channel_block_ / p_.by_blocks_per_deform_group;
    const int64_t first = (group * shape.taps + tap_.index) * shape.positions;
    for (int s = 0; s < kSamples; ++s) {
      const int position = row_[s] * shape.output_sides[1] + column_;
      offsets_[s][0] = __ldcs(p_.offset + 2 * first + position);
      offsets_[s][1] = __ldcs(p_.offset + 2 * first + (position + shape.positions));
      mask_[s] = p_.mask ? __ldcs(p_.mask + first + position) : 1;
    }
  }

  const Problem& p_;
  const float* pixels_;
  int row_[kSamples], column_, channel_block_ = 0;
  Tap<2> tap_;
  float offsets_[kSamples][2], mask_[kSamples], corner_weights_[kSamples][4];
  Float4 corners_[kSamples][4], weights_;
};

// A thread's 8 x 8 register tile: two sets of four consecutive positions, by two sets of four
// consecutive outputs. Each lane shares its positions with one neighbour and its outputs with
// another, which halves the cost of reading shared memory.
class Accumulators {
 public:
  __device__ __forceinline__ void add(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < kBlockK; ++k) {
      Float4 samples[2], weights[2];
      for (int half = 0; half < 2; ++half) {
        samples[half] = *reinterpret_cast<const Float4*>(&stage.samples[k][position(half)]);
        weights[half] = *reinterpret_cast<const Float4*>(&stage.weights[k][output(4 * half)]);
      }
      for (int o = 0; o < 8; ++o) {
        for (int i = 0; i < 8; ++i)
          sums_[o][i / 4][i % 4] += weights[o / 4][o % 4] * samples[i / 4][i % 4];
      }
    }
  }

  __device__ __forceinline__ void write(const Problem& p) {
    const int height = p.shape.output_sides[0], width = p.shape.output_sides[1];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int o = output(i / 2), index_in_patch = position(i % 2);
      const int row = p.top() + index_in_patch / kColumns,
                column = p.left() + index_in_patch % kColumns;
      if (o >= p.shape.outputs || row >= height) continue;
      float (&values)[4] = sums_[i / 2][i % 2];
      for (float& value : values) value += p.bias ? p.bias[o] : 0;
      float* target =
          p.output + ((p.image() * p.shape.outputs + o) * height + row) * width + column;
      if (width % 4 == 0) {
        if (column < width) Float4::store(target, values);
      } else {
        for (int j = 0; j < 4; ++j) {
          if (column + j < width) target[j] = values[j];
        }
      }
    }
  }

 private:
  // Bits 1, 2, 3 and 5 of the thread's index choose the positions, and the others the outputs.
  __device__ static int position(int half) {
    return 4 * (threadIdx.x / 2 % 8 + threadIdx.x / 32 % 2 * 8) + half * kHalfPatch;
  }
  __device__ static int output(int i) {
    const int first = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2 + threadIdx.x / 64 * 4;
    return 4 * first + i / 4 * (kOutputs / 2) + i % 4;
  }

  float sums_[8][2][4] = {};
};

// A block computes all output channels of a patch of 8 x 16 positions. In each step it samples
// eight input channels at one tap into shared memory. That memory is double-buffered, so the block
// multiplies the previous step's operands while this step's loads are in flight.
//
// Three blocks per SM leave a thread 168 registers, for its accumulators and one step's loads.
__global__ __launch_bounds__(kThreads, 3) void implicit_gemm(const __grid_constant__ Problem p) {
  __shared__ Stage stages[2];
  Im2colLoader loader(p);
  Accumulators sums;
  const int count = p.shape.channels / kBlockK * p.shape.taps;
  loader.start_loads(0);
  loader.store_stage(stages[0]);
  __syncthreads();
  CVOPS_NO_UNROLL
  for (int step = 1; step < count; ++step) {
    loader.start_loads(step);
    sums.add(stages[(step - 1) % 2]);
    loader.store_stage(stages[step % 2]);
    __syncthreads();
  }
  sums.add(stages[(count - 1) % 2]);
  sums.write(p);
}

// The input is contiguous or channels-last, and the other tensors are contiguous.
inline void convolve(const Context& context, const Shape<2>& shape, const Tensor& input,
                     bool channels_last, const Tensor& offset, const Tensor& mask,
                     const Tensor& weight, const Tensor& bias, const Tensor& output) {
  const int channel_blocks = shape.channels / kBlockK,
            patches_x = ceil_div(shape.output_sides[1], kColumns),
            patches_y = ceil_div(shape.output_sides[0], kRows);
  Tensor packed = Tensor::dense(Dtype::float32, {input.numel()});
  Tensor weights = Tensor::dense(Dtype::float32, {shape.channels, shape.taps, kOutputs});
  context.allocate({&packed, &weights});
  launch(context, pack_weights, {ceil_div(weights.numel(), kThreads), kThreads},
         weight.data<const float>(), shape.outputs, shape.channels, shape.taps, weights.numel(),
         weights.data<float>());
  const int64_t count = input.numel() / kBlockK, pixels = shape.pixels, channels = shape.channels;
  launch(context, pack_input, {ceil_div(2 * count, kThreads), kThreads}, input.data<const float>(),
         channels_last ? 1 : pixels, channels_last ? channels : 1, channels * pixels, pixels,
         channel_blocks, count, packed.data<float>());
  const Problem problem{shape,
                        packed.data<float>(),
                        offset.data<float>(),
                        mask.data<float>(),
                        weights.data<float>(),
                        bias.data<float>(),
                        output.data<float>(),
                        FastDivisor(patches_x),
                        FastDivisor(patches_y),
                        FastDivisor(channel_blocks / shape.deform_groups)};
  launch(context, implicit_gemm, {input.sizes[0] * patches_y * patches_x, kThreads}, problem);
}

}  // namespace cvops::cuda::conv::implicit
