// A float32 deformable convolution with few outputs, whose columns would take longer to write and
// read than to multiply. A block takes a patch of positions. In each step it samples eight channels
// at one tap into shared memory, and multiplies those of the step before while the loads fly.
#pragma once

#include "common/convolution/geometry.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/rows.cuh"

namespace cvops::cuda::conv::fused {

using namespace cvops::conv;
using Quad = Pack<float, 4>;

// An octet of channels is one sector of memory. Each thread has 8 x 8 sums of the patch's.
constexpr int kOctet = 8, kOutputs = 64, kRows = 8, kColumns = 16, kPositions = kRows * kColumns;
constexpr int kThreads = 128;
// Two lanes share a sample, so a thread has two positions, half a patch apart.
constexpr int kSamples = 2, kHalfPatch = kPositions / 2;

// (octets, pixels, 8): the samples of a patch then read few cache lines, and use all of each.
__global__ void pack_octets(const float* input, int64_t channel_stride, int64_t pixel_stride,
                            int64_t image_stride, int64_t pixels, int octets, int64_t count,
                            float* packed) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, item = thread / 2;
  if (item >= count) return;
  const int64_t plane = item / pixels, channel = plane % octets * kOctet + thread % 2 * 4;
  input += plane / octets * image_stride + channel * channel_stride + item % pixels * pixel_stride;
  float values[4];
  for (int i = 0; i < 4; ++i) values[i] = __ldcs(input + i * channel_stride);
  reinterpret_cast<float4*>(packed)[thread] = {values[0], values[1], values[2], values[3]};
}

// (octets, taps, 8, kOutputs), with zeros for the outputs that there are not.
__global__ void pack_weights(const float* weight, int outputs, int channels, int taps,
                             int64_t count, float* packed) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  const int output = i % kOutputs, row = i / kOutputs, step = row / kOctet;
  const int channel = step / taps * kOctet + row % kOctet;
  packed[i] =
      output < outputs ? weight[(int64_t(output) * channels + channel) * taps + step % taps] : 0;
}

struct Problem {
  Shape<2> shape;
  const float *packed, *offset, *mask, *weights, *bias;
  float* output;
  FastDivisor by_patches_across, by_patches_down, by_octets_a_group;

  __device__ int64_t image() const { return blockIdx.x / by_patches_across / by_patches_down; }
  __device__ int top() const { return blockIdx.x / by_patches_across % by_patches_down * kRows; }
  __device__ int left() const { return blockIdx.x % by_patches_across * kColumns; }
};

struct alignas(16) Step {
  float samples[kOctet][kPositions + 4];  // padded, so that two lanes of a sample differ in bank
  float weights[kOctet][kOutputs];
};

// A thread's part in filling each step: by octet, and then by tap.
class Sampler {
 public:
  __device__ __forceinline__ explicit Sampler(const Problem& p)
      : p_(p),
        pixels_(p.packed + p.image() * p.shape.channels * p.shape.pixels + threadIdx.x % 2 * 4) {
    for (int s = 0; s < kSamples; ++s) {
      const int place = threadIdx.x / 2 + s * kHalfPatch;
      row_[s] = min(p.top() + place / kColumns, p.shape.output_sides[0] - 1);
      column_ = min(p.left() + place % kColumns, p.shape.output_sides[1] - 1);
    }
    load_offsets();
  }

  __device__ __forceinline__ void start_loads(int step) {
    const Shape<2>& shape = p_.shape;
    for (int s = 0; s < kSamples; ++s) {
      const Sample<float, 2> sample{
          {{int(shape.origin(0, row_[s]) + tap_.reach[0]), shift_[s][0], shape.sides[0]},
           {int(shape.origin(1, column_) + tap_.reach[1]), shift_[s][1], shape.sides[1]}}};
      for (int c = 0; c < 4; ++c) {
        const float* pixel = Quad::at(pixels_, 2u * sample.pixel(c, shape.sides));
        corners_[s][c] = Quad::load_if(sample.inside(), pixel);
        shares_[s][c] = sample.weight(c, zero_unless(sample.inside(), mask_[s]));
      }
    }
    weights_ = Quad::load(Quad::at(p_.weights, step * kThreads + threadIdx.x));
    tap_.advance(shape);
    if (tap_.number == shape.taps) tap_ = {}, ++octet_, pixels_ += int64_t(shape.pixels) * kOctet;
    if (octet_ * kOctet < shape.channels) load_offsets();
  }

  __device__ __forceinline__ void finish(Step& step) const {
    for (int s = 0; s < kSamples; ++s) {
      for (int i = 0; i < 4; ++i) {
        float sum = 0;
        for (int c = 0; c < 4; ++c) sum += shares_[s][c] * corners_[s][c][i];
        step.samples[threadIdx.x % 2 * 4 + i][threadIdx.x / 2 + s * kHalfPatch] = sum;
      }
    }
    reinterpret_cast<Quad*>(step.weights)[threadIdx.x] = weights_;
  }

 private:
  __device__ __forceinline__ void load_offsets() {
    const Shape<2>& shape = p_.shape;
    const int64_t group = p_.image() * shape.deform_groups + octet_ / p_.by_octets_a_group;
    const int64_t first = (group * shape.taps + tap_.number) * shape.positions;
    for (int s = 0; s < kSamples; ++s) {
      const int position = row_[s] * shape.output_sides[1] + column_;
      shift_[s][0] = __ldcs(p_.offset + 2 * first + position);
      shift_[s][1] = __ldcs(p_.offset + 2 * first + (position + shape.positions));
      mask_[s] = p_.mask ? __ldcs(p_.mask + first + position) : 1;
    }
  }

  const Problem& p_;
  const float* pixels_;
  int row_[kSamples], column_, octet_ = 0;
  Tap<2> tap_;
  float shift_[kSamples][2], mask_[kSamples], shares_[kSamples][4];
  Quad corners_[kSamples][4], weights_;
};

// Two runs of four positions, by two runs of four outputs. Each lane shares its positions with one
// neighbour and its outputs with another, which halves the cost of reading shared memory.
class Sums {
 public:
  __device__ __forceinline__ void add(const Step& step) {
#pragma unroll
    for (int k = 0; k < kOctet; ++k) {
      Quad samples[2], weights[2];
      for (int run = 0; run < 2; ++run) {
        samples[run] = *reinterpret_cast<const Quad*>(&step.samples[k][position(run)]);
        weights[run] = *reinterpret_cast<const Quad*>(&step.weights[k][output(4 * run)]);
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
      const int o = output(i / 2), place = position(i % 2);
      const int row = p.top() + place / kColumns, column = p.left() + place % kColumns;
      if (o >= p.shape.outputs || row >= height) continue;
      float (&values)[4] = sums_[i / 2][i % 2];
      for (float& value : values) value += p.bias ? p.bias[o] : 0;
      float* target =
          p.output + ((p.image() * p.shape.outputs + o) * height + row) * width + column;
      if (width % 4 == 0) {
        if (column < width) Quad::store(target, values);
      } else {
        for (int j = 0; j < 4; ++j) {
          if (column + j < width) target[j] = values[j];
        }
      }
    }
  }

 private:
  // Bits 1, 2, 3 and 5 of the thread's number choose the positions, and the others the outputs.
  __device__ static int position(int run) {
    return 4 * (threadIdx.x / 2 % 8 + threadIdx.x / 32 % 2 * 8) + run * kHalfPatch;
  }
  __device__ static int output(int i) {
    const int first = threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2 + threadIdx.x / 64 * 4;
    return 4 * first + i / 4 * (kOutputs / 2) + i % 4;
  }

  float sums_[8][2][4] = {};
};

// Three blocks leave a thread 168 registers, for its sums and a step's loads.
__global__ __launch_bounds__(kThreads, 3) void convolve_patches(const __grid_constant__ Problem p) {
  __shared__ Step steps[2];
  Sampler sampler(p);
  Sums sums;
  const int count = p.shape.channels / kOctet * p.shape.taps;
  sampler.start_loads(0);
  sampler.finish(steps[0]);
  __syncthreads();
  CVOPS_ROLLED
  for (int step = 1; step < count; ++step) {
    sampler.start_loads(step);
    sums.add(steps[(step - 1) % 2]);
    sampler.finish(steps[step % 2]);
    __syncthreads();
  }
  sums.add(steps[(count - 1) % 2]);
  sums.write(p);
}

// The input is dense in either layout, and the rest contiguous.
inline void convolve(const Context& context, const Shape<2>& shape, const Tensor& input,
                     bool channels_last, const Tensor& offset, const Tensor& mask,
                     const Tensor& weight, const Tensor& bias, const Tensor& output) {
  const int octets = shape.channels / kOctet, across = ceil_div(shape.output_sides[1], kColumns),
            down = ceil_div(shape.output_sides[0], kRows);
  Tensor packed = Tensor::dense(Dtype::float32, {input.numel()});
  Tensor weights = Tensor::dense(Dtype::float32, {shape.channels, shape.taps, kOutputs});
  context.allocate({&packed, &weights});
  launch(context, pack_weights, {ceil_div(weights.numel(), kThreads), kThreads},
         weight.data<const float>(), shape.outputs, shape.channels, shape.taps, weights.numel(),
         weights.data<float>());
  const int64_t count = input.numel() / kOctet, pixels = shape.pixels, channels = shape.channels;
  launch(context, pack_octets, {ceil_div(2 * count, kThreads), kThreads}, input.data<const float>(),
         channels_last ? 1 : pixels, channels_last ? channels : 1, channels * pixels, pixels,
         octets, count, packed.data<float>());
  const Problem problem{shape,
                        packed.data<float>(),
                        offset.data<float>(),
                        mask.data<float>(),
                        weights.data<float>(),
                        bias.data<float>(),
                        output.data<float>(),
                        FastDivisor(across),
                        FastDivisor(down),
                        FastDivisor(octets / shape.deform_groups)};
  launch(context, convolve_patches, {input.sizes[0] * down * across, kThreads}, problem);
}

}  // namespace cvops::cuda::conv::fused
