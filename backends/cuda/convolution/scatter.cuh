// col2im for 2-D deformable convolution, on samples that are sorted as attention/cell_sort.cuh
// describes. The samples of a patch of output positions crowd on few pixels, so this needs several
// times fewer atomics than adding each sample to its corners.
#pragma once

#include <cmath>

#include "cuda/attention/cell_sort.cuh"
#include "cuda/convolution/im2col.cuh"
#include "cuda/core/knob.h"

namespace cvops::cuda::conv::patches {

using scattering::kThreads;
// The larger the patch, the more of its samples share a cell. These fill 40 KiB of shared memory.
constexpr int kSamplesPerThread = 4, kMaxSamples = kThreads * kSamplesPerThread;

// A block takes all taps of a patch of rows x columns positions, for one image and one slice of a
// deformable group's channels. The slices of a patch are adjacent in the grid, because they read
// the same rows of the im2col matrix.
struct Patching {
  int rows, columns, slices;
  FastDivisor by_area, by_columns, by_kernel_width;
  FastDivisor by_slices, by_deform_groups, by_patches_across, by_patches_down;
  int64_t blocks;

  template <typename T>
  Patching(const Chunk<T, 2>& chunk, int slice_width, int wave) {
    // The patches are as large and as square as they can be, and divide the image evenly.
    const int area = std::max(1, kMaxSamples / chunk.shape.taps * knob("AREA", 100) / 100);
    const int side = std::max<int>(std::sqrt(area) + 1, area / chunk.rows_per_image);
    const int across = ceil_div(chunk.row_length, std::min(side, area));
    columns = ceil_div(chunk.row_length, across);
    slices = ceil_div(chunk.deform_group_width, slice_width);
    // Their height then shrinks for as long as the grid takes no more waves of blocks.
    const int64_t per_band = int64_t(chunk.images) * across * chunk.shape.deform_groups * slices;
    const int64_t waves =
        ceil_div<int64_t>(per_band * ceil_div(chunk.rows_per_image, area / columns), wave);
    rows = ceil_div<int64_t>(chunk.rows_per_image, waves * wave / per_band);
    const int down = ceil_div(chunk.rows_per_image, rows);
    by_area = FastDivisor(rows * columns), by_columns = FastDivisor(columns);
    by_kernel_width = FastDivisor(chunk.shape.kernel[1]), by_slices = FastDivisor(slices);
    by_deform_groups = FastDivisor(chunk.shape.deform_groups);
    by_patches_across = FastDivisor(across), by_patches_down = FastDivisor(down);
    blocks = per_band * down;
  }
};

// The part of the problem that falls to this block.
struct Patch {
  int slice, deform_group, left, top, image;

  __device__ explicit Patch(const Patching& p) {
    unsigned rest = blockIdx.x;
    const auto take = [&](const FastDivisor& count) {
      const int index = rest % count;
      rest = rest / count;
      return index;
    };
    slice = take(p.by_slices), deform_group = take(p.by_deform_groups);
    left = take(p.by_patches_across) * p.columns, top = take(p.by_patches_down) * p.rows;
    image = rest;
  }
};

// A patch's sample number i. They count through taps, rows and columns, so that the loads of their
// offsets coalesce.
struct PatchSample : Sample<float, 2> {
  bool exists;
  int tap, plane, position;
  float mask;

  template <typename T>
  __device__ __forceinline__ PatchSample(const Chunk<T, 2>& chunk, const Patching& p,
                                         const Patch& patch, unsigned i) {
    const Shape<2>& shape = chunk.shape;
    const int row = patch.top + i % p.by_area / p.by_columns,
              column = patch.left + i % p.by_area % p.by_columns;
    exists = i / p.by_area < shape.taps && row < chunk.rows_per_image && column < chunk.row_length;
    tap = exists ? i / p.by_area : 0, plane = patch.deform_group * shape.taps + tap;
    position = exists ? row * chunk.row_length + column : 0;
    mask = chunk.mask ? chunk.mask[chunk.mask.at(patch.image, plane, position)] : 1;
    const unsigned outputs[] = {unsigned(chunk.first_row + row), unsigned(column)},
                   taps[] = {tap / p.by_kernel_width, tap % p.by_kernel_width};
    for (int axis = 0; axis < 2; ++axis) {
      const float offset = chunk.offset[chunk.offset.at(patch.image, 2 * plane + axis, position)];
      const int base = shape.origin(axis, outputs[axis]) + taps[axis] * shape.dilation[axis];
      along[axis] = {base, offset, shape.sides[axis]};
    }
  }

  // Returns the upper corner in the first of the cell's columns that is on the map. It is negative
  // if that corner is above the map.
  __device__ int first_pixel(int width) const {
    return unsigned(along[0].cell) * width + along[1].index[0];
  }
};

// Neither this pixel nor the one below it is on any map.
constexpr int kNowhere = INT_MIN;

// A sorted sample. Of its two upper corners, one has an even index in the map and one an odd. The
// sums are kept by that parity, so that a step to the next cell leaves one column's in place. If
// only one of the cell's columns is on the map, it serves as both.
struct alignas(16) Record {
  float upper_weight, lower_weight, even_share;
  int first_pixel;
};

// A patch in shared memory. One more record, of a sample that is nowhere, pads the loop over them.
struct SortedPatch {
  union {
    alignas(16) int bins[scattering::kBins];
    Record records[kMaxSamples + 1];
    // Once a record is used, it makes way for the dot products of the sample's gradient with its
    // corners, by parity and row.
    float dots[4 * kMaxSamples];
  };
  // Each is twice the sample's row in its group's columns, plus 1 if the cell has two columns.
  unsigned sources[kMaxSamples + 1];
};

// Fills `sorted`, and returns the number of samples. `slots` receives this thread's places there.
template <typename T>
__device__ __forceinline__ int sort_patch(const Chunk<T, 2>& chunk, const Patching& p,
                                          const Patch& patch, SortedPatch& sorted,
                                          int (&slots)[kSamplesPerThread]) {
  const Shape<2>& shape = chunk.shape;
  Record records[kSamplesPerThread];
  unsigned sources[kSamplesPerThread];
  int bins[kSamplesPerThread];
#pragma unroll
  for (int k = 0; k < kSamplesPerThread; ++k) {
    const PatchSample s(chunk, p, patch, k * kThreads + threadIdx.x);
    const AxisCorners<float>&y = s.along[0], &x = s.along[1];
    const bool has_two = s.inside() && x.index[0] != x.index[1];
    const int pixel = s.first_pixel(shape.sides[1]);
    const float weight = has_two ? s.mask : s.mask * (x.weight[0] + x.weight[1]);
    const float share = !has_two ? 1 : pixel & 1 ? x.weight[1] : x.weight[0];
    records[k] = s.inside() ? Record{weight * y.weight[0], weight * y.weight[1], share, pixel}
                            : Record{0, 0, 0, kNowhere};
    sources[k] = 2u * (s.position * shape.groups * shape.taps + s.tap) + has_two;
    bins[k] = !s.exists    ? -1
              : s.inside() ? scattering::bin_of(y.cell, x.cell)
                           : scattering::kBins - 1;
  }
  const int size = scattering::sort_by_bin(sorted.bins, bins, slots);
  for (int k = 0; k < kSamplesPerThread; ++k) {
    if (bins[k] >= 0) sorted.records[slots[k]] = records[k], sorted.sources[slots[k]] = sources[k];
  }
  if (threadIdx.x == 0)
    sorted.records[kMaxSamples] = {0, 0, 0, kNowhere}, sorted.sources[kMaxSamples] = 0;
  __syncthreads();
  return size;
}

// One lane's channels of a pixel and the one below it: the sums of their gradients, and their
// values.
template <typename T, typename Lanes, bool Fused>
class PixelPair {
 public:
  static constexpr int kPacks = Lanes::kPacks, kWidth = Lanes::kWidth;
  using Values = typename Lanes::Sums;

  // The pointers are at the lane's first channel of the image, and `channels` exist from there on.
  __device__ PixelPair(const Shape<2>& shape, const T* input, float* sums, int channels)
      : shape_(shape), input_(input), target_(sums), channels_(channels) {}

  // If the pixel is another, flushes the sums with atomics, and loads the new values.
  __device__ __forceinline__ void move_to(int pixel) {
    const bool moves = pixel != pixel_;
    if (Fused && !moves) return;
    const unsigned step = unsigned(shape_.channels) / kWidth;
    Pack<T, kWidth> loaded[2][kPacks];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned next = pixel + unsigned(row * shape_.sides[1]);
      for (int pack = 0; Fused && pack < kPacks; ++pack) {
        loaded[row][pack] = Pack<T, kWidth>::load_if(
            (next < shape_.pixels) & (pack * Lanes::kStep < channels_),
            Pack<T, kWidth>::at(input_, next * step) + pack * Lanes::kStep);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned last = pixel_ + unsigned(row * shape_.sides[1]);
      if (moves & (last < shape_.pixels) & (channels_ > 0))
        Lanes::add(Pack<float, kWidth>::at(target_, last * step), sums_[row], channels_);
    }
    for_each([&](int row, int pack, int i) {
      sums_[row][pack][i] = moves ? 0 : sums_[row][pack][i];
      if constexpr (Fused) values_[row][pack][i] = loaded[row][pack][i];
    });
    pixel_ = pixel;
  }

  // Adds a sample's gradient to the sums, the pixels to `sample`, and their products to `dots`.
  __device__ __forceinline__ void add(const Record& record, float share,
                                      const Pack<T, kWidth> (&grad)[kPacks], Values& sample,
                                      float* dots) {
    const float weights[] = {record.upper_weight * share, record.lower_weight * share};
    for_each([&](int row, int pack, int i) {
      sums_[row][pack][i] += weights[row] * grad[pack][i];
      sample[pack][i] += weights[row] * values_[row][pack][i];
      dots[row] += grad[pack][i] * values_[row][pack][i];
    });
  }

 private:
  template <typename Body>
  __device__ __forceinline__ static void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < 2 * kPacks * kWidth; ++i)
      body(i / (kPacks * kWidth), i / kWidth % kPacks, i % kWidth);
  }

  const Shape<2>& shape_;
  const T* input_;
  float* target_;
  int channels_, pixel_ = kNowhere;
  Values sums_[2] = {}, values_[2] = {};
};

// Sums each of `values` over a lane group, and stores the first `count` sums at `target`. Each of
// the first steps leaves a lane half of its values, which saves most of the shuffles.
template <int Lanes, int Count>
__device__ __forceinline__ void store_sums(float (&values)[Count], int count, float* target) {
  const int lane = threadIdx.x % Lanes;
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const bool is_odd = lane & distance;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      if (2 * i * distance >= Count || distance >= Count) continue;
      const float even = values[2 * i], odd = values[2 * i + 1];
      values[i] = (is_odd ? odd : even) + __shfl_xor_sync(kFullMask, is_odd ? even : odd, distance);
    }
    if (distance >= Count) values[0] += __shfl_xor_sync(kFullMask, values[0], distance);
  }
  __syncwarp();  // The lanes have read what `target` held.
#pragma unroll
  for (int i = 0; i * Lanes < Count; ++i) {
    if (i * Lanes + lane < min(count, Count)) target[i * Lanes + lane] = values[i];
  }
}

// Goes through the sorted samples. It adds to the input's gradient, overwrites the columns'
// gradient with the columns if that is wanted, and leaves each sample's dots in `sorted`. Each lane
// group takes an equal range of the samples, with its lanes along the channels.
template <typename Layout, bool Fused, int kInFlight, bool Ahead, typename T>
__device__ __forceinline__ void add_samples(const Chunk<T, 2>& chunk, const Patch& patch,
                                            SortedPatch& sorted, int size, const T* input,
                                            T* columns, const Col2imOutputs<T>& wanted) {
  using Lanes = scattering::AtomicLayout<Layout>;
  using Row = Pack<T, Lanes::kWidth>;
  using Word = typename Row::Word;
  const int within_group = patch.slice * Layout::kChannels + Lanes::first_channel();
  const int channel = patch.deform_group * chunk.deform_group_width + within_group,
            channels = chunk.deform_group_width - within_group;
  const int64_t first_pixel = chunk.first_pixel(patch.image, channel);
  PixelPair<T, Lanes, Fused> even(chunk.shape, input + first_pixel, wanted.grad_input + first_pixel,
                                  channels),
      odd = even;
  // A pack beyond the group's channels reads the last one's gradient, and stores nothing.
  T* packs[Lanes::kPacks];
  for (int pack = 0; pack < Lanes::kPacks; ++pack) {
    const int offset = min(pack * Lanes::kStep, channels - Lanes::kWidth);
    packs[pack] = columns + chunk.column(patch.image, 0, channel + offset);
  }
  const auto column_of = [&](unsigned source, int pack) {
    return Row::at(packs[pack], source / 2 * (unsigned(chunk.group_width) / Lanes::kWidth));
  };
  // The count is odd, so that the groups of a warp read different shared memory banks.
  const int count = ceil_div(size, kThreads / Lanes::kLanes) | 1;
  const int first = threadIdx.x / Lanes::kLanes * count, own = min(count, size - first);
  const auto slot_of = [&](int i) { return i < own ? first + i : kMaxSamples; };

  // The gradients of a batch of samples are loaded while the batch before it is added.
  struct Batch {
    unsigned sources[kInFlight];
    Row grads[kInFlight][Lanes::kPacks];
  };
  const auto load = [&](int base) {
    Batch batch;
    for (int k = 0; k < kInFlight; ++k) {
      batch.sources[k] = sorted.sources[slot_of(base + k)];
      for (int pack = 0; pack < Lanes::kPacks; ++pack) {
        const auto address = reinterpret_cast<const Word*>(column_of(batch.sources[k], pack));
        batch.grads[k][pack] = {Fused ? __ldcg(address) : __ldg(address)};
      }
    }
    return batch;
  };
  Batch next;
  if (Ahead) next = load(0);
#pragma unroll 1
  for (int base = 0; base < count; base += kInFlight) {
    const Batch batch = Ahead ? next : load(base);
    if (Ahead) next = load(base + kInFlight);
    float dots[4 * kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (k > 0 && base + k >= count) break;
      const Record record = sorted.records[slot_of(base + k)];
      const int left = record.first_pixel, right = left + batch.sources[k] % 2;
      even.move_to(left & 1 ? right : left);
      odd.move_to(left & 1 ? left : right);
      typename Lanes::Sums sample = {};
      even.add(record, record.even_share, batch.grads[k], sample, dots + 4 * k);
      odd.add(record, 1 - record.even_share, batch.grads[k], sample, dots + 4 * k + 2);
      for (int pack = 0; Fused && pack < Lanes::kPacks; ++pack) {
        if (wanted.columns & (base + k < own) & (pack * Lanes::kStep < channels))
          Row::store(column_of(batch.sources[k], pack), sample[pack]);
      }
    }
    if (Fused) store_sums<Lanes::kLanes>(dots, 4 * (own - base), sorted.dots + 4 * (first + base));
  }
  even.move_to(kNowhere), odd.move_to(kNowhere);
}

// Does what col2im does, for a patch.
template <typename T, typename Layout, bool Fused, int Blocks, int InFlight>
__global__ void __launch_bounds__(kThreads, Blocks)
    sorted_col2im(const __grid_constant__ Chunk<T, 2> chunk, const Patching p, const T* input,
                  T* columns, const Col2imOutputs<T> wanted) {
  __shared__ SortedPatch sorted;
  const Patch patch(p);
  int slots[kSamplesPerThread];
  const int size = sort_patch(chunk, p, patch, sorted, slots);
  add_samples<Layout, Fused, InFlight, Blocks == 1>(chunk, patch, sorted, size, input, columns,
                                                    wanted);
  if (!Fused) return;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kSamplesPerThread; ++k) {
    // The sample is located again, because the loop above needs the registers.
    unsigned i = k * kThreads + threadIdx.x;
    asm volatile("" : "+r"(i));
    const PatchSample s(chunk, p, Patch(p), i);
    if (!s.exists) continue;
    const int parity = s.first_pixel(chunk.shape.sides[1]) & 1;
    float dots[4];
    for (int c = 0; c < 4; ++c) dots[c] = sorted.dots[4 * slots[k] + 2 * (c % 2 ^ parity) + c / 2];
    for (int axis = 0; axis < 2 && wanted.grad_offset; ++axis) {
      wanted.grad_offset.set(patch.slice * wanted.offset_split_stride +
                                 wanted.grad_offset.at(patch.image, 2 * s.plane + axis, s.position),
                             s.inside() ? s.mask * s.interpolate(dots, axis) : 0);
    }
    if (wanted.grad_mask) {
      wanted.grad_mask.set(patch.slice * wanted.mask_split_stride +
                               wanted.grad_mask.at(patch.image, s.plane, s.position),
                           s.inside() ? s.interpolate(dots) : 0);
    }
  }
}

// Computes the gradients that this kernel serves, and removes them from `grads`.
template <typename T, int Rank>
void take_gradients(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                    const Tensor& columns, Gradients& grads) {
  if constexpr (Rank == 2 && sizeof(T) <= 4) {
    if (!grads.input || chunk.shape.taps > kMaxSamples || !chunk.has_packs_of(4, input) ||
        std::max(columns.numel(), input.numel()) > INT_MAX || !knob("SORT", 1))
      return;
    const auto run = [&](auto kernel, int slice_width, bool fused, int per_sm) {
      const Patching p(chunk, slice_width, knob("FILL", 1) ? per_sm * sm_count(context) : 1);
      with_outputs<T>(context, fused ? grads : Gradients{grads.input}, p.slices,
                      [&](const Col2imOutputs<T>& wanted) {
        launch(context, kernel, {p.blocks, kThreads}, chunk, p, input.data<const T>(),
               columns.data<T>(), wanted);
      });
      grads.input = {};
      if (fused) grads = {};
    };
    const int width = chunk.deform_group_width;
#define V(n, W, L, F, B, I) \
  case n:                   \
    return run(sorted_col2im<T, RowLayout<W, L>, F, B, I>, W * L, F, B);
    switch (knob("V", width <= 8 ? 1 : width <= 16 ? 3 : width <= 32 ? 5 : width <= 64 ? 6 : 7)) {
      V(0, 4, 2, false, 2, 4)
      V(1, 4, 2, true, 1, 4) V(2, 4, 4, false, 2, 4) V(3, 4, 4, true, 1, 4) V(4, 4, 8, false, 2, 4)
          V(5, 4, 8, true, 1, 4) V(6, 4, 16, true, 1, 4) V(7, 4, 32, true, 1, 4)
              V(8, 4, 32, true, 2, 2)
    }
  }
}

}  // namespace cvops::cuda::conv::patches
