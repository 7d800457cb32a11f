// The deformable im2col and col2im kernels. Tiling in chunk.cuh describes how they divide the work.
#pragma once

#include "cuda/convolution/chunk.cuh"

namespace cvops::cuda::conv {

// Loads one pack of channels from each corner of a sample.
template <int Width, typename T, int Rank>
struct Corners {
  using A = Working<T>;
  static constexpr int kCount = 1 << Rank;
  Pack<T, Width> of[kCount];

  __device__ Corners(const T* pixels, const Shape<Rank>& shape, const Sample<A, Rank>& sample) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const unsigned packs = sample.pixel(c, shape.sides);
      of[c] = Pack<T, Width>::load(pixels + uint64_t(packs) * unsigned(shape.channels));
    }
  }

  __device__ void interpolate(const Sample<A, Rank>& sample, A mask, A (&sums)[Width]) const {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const A weight = sample.weight(c, mask);
#pragma unroll
      for (int i = 0; i < Width; ++i) sums[i] += weight * of[c][i];
    }
  }
};

template <int Width, typename T, int Rank>
__device__ __forceinline__ void sample(const Shape<Rank>& shape,
                                       const TapIterator<T, Rank>& iterator, const T* pixels,
                                       Working<T> (&sums)[Width]) {
  if (!iterator.sample.inside()) return;
  Corners<Width, T, Rank>(pixels, shape, iterator.sample)
      .interpolate(iterator.sample, iterator.mask, sums);
}

// Writes the chunk's im2col matrix. A thread takes one output position and one pack of channels,
// and loops over the taps. The input is channels-last, so neighbouring lanes load and store
// neighbouring addresses.
template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void im2col(const Chunk<T, Rank> chunk,
                                                           const Tiling tiling, const T* input,
                                                           T* columns, int bias_columns) {
  const ThreadWork<Rank> work(chunk, tiling, Width);
  if (!work.exists) return;
  input += chunk.first_pixel(work.position.image, work.channel);
  columns += chunk.column(work.position.image, work.position.index, work.channel, bias_columns);
  // The bias columns get a one followed by zeros, so that the GEMM adds the bias.
  for (int i = work.channel; i < bias_columns; i += chunk.shape.channels) {
    T* const first = columns + (chunk.shape.channels * chunk.shape.taps - work.channel);
    Working<T> unit[Width] = {Working<T>(i == 0)};
    Pack<T, Width>::store(first + i, unit);
  }
  TapIterator<T, Rank> iterator(chunk, work.position, work.deform_group);
  do {
    Working<T> sums[Width] = {};
    sample(chunk.shape, iterator, input, sums);
    Pack<T, Width>::store(columns, sums);
    columns += chunk.group_width;
  } while (iterator.next());
}

// Does the same as im2col, for convolution groups that are one pack wide. A pack is smaller than a
// 32-byte sector, so storing tap by tap would make L2 fetch the rest of each sector. Instead the
// lanes of a position stage all their taps in shared memory, and store them coalesced.
template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void im2col_narrow_groups(const Chunk<T, Rank> chunk,
                                                                         const Tiling tiling,
                                                                         const T* input,
                                                                         T* columns) {
  using Word = typename Pack<T, Width>::Word;
  extern __shared__ uint4 shared_memory[];
  const ThreadWork<Rank> work(chunk, tiling, Width);
  if (!work.exists) return;
  const int lane = threadIdx.x % Tiling::kLanes, taps = chunk.shape.taps;
  Word* staged = reinterpret_cast<Word*>(shared_memory) + (threadIdx.x - lane) * taps;
  input += chunk.first_pixel(work.position.image, work.channel);
  TapIterator<T, Rank> iterator(chunk, work.position, work.deform_group);
  do {
    Working<T> sums[Width] = {};
    sample(chunk.shape, iterator, input, sums);
    Pack<T, Width> pack;
    for (int i = 0; i < Width; ++i) reinterpret_cast<T*>(&pack)[i] = T(sums[i]);
    staged[lane * taps + iterator.tap.index] = pack.word;
  } while (iterator.next());
  __syncwarp(((1u << Tiling::kLanes) - 1) << (threadIdx.x % kWarpSize - lane));
  columns += chunk.column(work.position.image, work.position.index, work.channel - lane * Width);
  for (int i = lane; i < Tiling::kLanes * taps; i += Tiling::kLanes)
    __stcs(reinterpret_cast<Word*>(columns) + i, staged[i]);
}

// What col2im writes. The absent gradients are not computed.
template <typename T>
struct Col2imOutputs {
  Working<T>* grad_input;
  // These have a leading axis for the splits of a deformable group, which sum_splits reduces.
  Planes<T> grad_offset, grad_mask;
  int64_t offset_split_stride, mask_split_stride;
  bool columns;  // If true, the columns overwrite their gradient.
};

// Adds one sample's gradient to its corners with atomics.
template <int Width, typename T, int Rank>
__device__ __forceinline__ void scatter(const Shape<Rank>& shape,
                                        const TapIterator<T, Rank>& iterator,
                                        const Pack<T, Width>& grad_column, float* sums) {
#pragma unroll
  for (int c = 0; c < 1 << Rank; ++c) {
    const float weight = iterator.sample.weight(c, iterator.mask);
    if (weight == 0) continue;  // Integer offsets, as in a new layer, zero three of four corners.
    float terms[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) terms[i] = weight * grad_column[i];
    const unsigned pixel = iterator.sample.pixel(c, shape.sides);
    atomic_add(sums + uint64_t(pixel) * unsigned(shape.channels), terms);
  }
}

// Turns the gradient of the im2col matrix into those of the input, offsets and mask. A thread takes
// one output position and one pack of channels, and loops over the taps. It adds to the input's
// gradient with float32 atomics. The offset's and mask's gradients are sums over channels, which a
// lane group reduces with shuffles.
//
// The kernel has loaded the corners anyway, so it can also overwrite the gradient with the columns
// themselves. That saves a second im2col for the weight's gradient.
template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void col2im(const Chunk<T, Rank> chunk,
                                                           const Tiling tiling, const T* input,
                                                           T* columns,
                                                           const Col2imOutputs<T> wanted) {
  using A = Working<T>;
  using Word = typename Pack<T, Width>::Word;
  const ThreadWork<Rank> work(chunk, tiling, Width);
  const int image = work.position.image, position = work.position.index;
  const int64_t first_pixel = chunk.first_pixel(image, work.channel);
  const int first_plane = work.deform_group * chunk.shape.taps;
  const bool needs_geometry = bool(wanted.grad_offset) || bool(wanted.grad_mask);
  const bool is_writer = work.exists && (threadIdx.x & (tiling.lane_group_size() - 1)) == 0;
  int64_t offset_at = work.split * wanted.offset_split_stride +
                      wanted.grad_offset.at(image, first_plane * Rank, position);
  int64_t mask_at =
      work.split * wanted.mask_split_stride + wanted.grad_mask.at(image, first_plane, position);
  columns += chunk.column(image, position, work.channel);

  TapIterator<T, Rank> iterator(chunk, work.position, work.deform_group);
  do {
    A sums[Width] = {}, derivatives[Rank + 1] = {};
    if (work.exists && iterator.sample.inside()) {
      const Pack<T, Width> grad_column{__ldcs(reinterpret_cast<const Word*>(columns))};
      if (needs_geometry || wanted.columns) {
        const Corners<Width, T, Rank> corners(input + first_pixel, chunk.shape, iterator.sample);
        corners.interpolate(iterator.sample, iterator.mask, sums);
        A dots[1 << Rank] = {};
#pragma unroll
        for (int c = 0; c < 1 << Rank; ++c) {
#pragma unroll
          for (int i = 0; i < Width; ++i) dots[c] += grad_column[i] * corners.of[c][i];
        }
#pragma unroll
        for (int axis = 0; axis < Rank; ++axis) {
          derivatives[axis] = iterator.mask * iterator.sample.interpolate(dots, axis);
        }
        derivatives[Rank] = iterator.sample.interpolate(dots);
      }
      if constexpr (std::is_same_v<A, float> && Width <= 4) {
        if (wanted.grad_input)
          scatter(chunk.shape, iterator, grad_column, wanted.grad_input + first_pixel);
      }
    }
    if (work.exists && wanted.columns) Pack<T, Width>::store(columns, sums);
    columns += chunk.group_width;
    if (!needs_geometry) continue;
    CVOPS_NO_UNROLL
    for (int distance = 1; distance < tiling.lane_group_size(); distance *= 2) {
#pragma unroll
      for (A& derivative : derivatives)
        derivative += __shfl_xor_sync(kFullMask, derivative, distance);
    }
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis, offset_at += wanted.grad_offset.plane_stride) {
      if (is_writer && wanted.grad_offset) wanted.grad_offset.set(offset_at, derivatives[axis]);
    }
    if (is_writer && wanted.grad_mask) wanted.grad_mask.set(mask_at, derivatives[Rank]);
    mask_at += wanted.grad_mask.plane_stride;
  } while (iterator.next());
}

template <typename T, int Rank>
void launch_im2col(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                   const Tensor& columns, int bias_columns) {
  with_pack<8>(chunk, input, [&](auto width) {
    const Tiling tiling(chunk, width);
    if constexpr (width > 1 && Rank == 2) {
      constexpr size_t kMaxShared = 48 << 10;
      Grid grid = tiling.grid;
      grid.shared_bytes = sizeof(T) * width * Tiling::kThreads * chunk.shape.taps;
      if (chunk.group_width == width && tiling.packs % Tiling::kLanes == 0 &&
          grid.shared_bytes <= kMaxShared) {
        return launch(context, im2col_narrow_groups<width, T, Rank>, grid, chunk, tiling,
                      input.data<const T>(), columns.data<T>());
      }
    }
    launch(context, im2col<width, T, Rank>, tiling.grid, chunk, tiling, input.data<const T>(),
           columns.data<T>(), bias_columns);
  });
}

// Sums `terms` (splits, images, planes, positions) over its first axis, with a thread per element
// of the target.
template <typename T>
__global__ void sum_splits(const Working<T>* terms, int splits, int64_t count, int planes,
                           int positions, const Planes<T> target) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, row = i / positions;
  if (i >= count) return;
  Working<T> sum = 0;
  for (int split = 0; split < splits; ++split) sum += terms[split * count + i];
  target.set(target.at(row / planes, row % planes, i - row * positions), sum);
}

// A chunk's gradients, of which any may be absent. The input's is (images, pixels, channels) and is
// added to. The others are overwritten, as is the columns' gradient if `leaves_columns`.
struct Gradients {
  Tensor input, offset, mask;
  bool leaves_columns;
};

// Calls run(Col2imOutputs) for a kernel that divides each deformable group's channels into
// `splits`, and then sums the splits' terms.
template <typename T, typename Run>
void with_outputs(const Context& context, const Gradients& grads, int splits, const Run& run) {
  const auto terms_of = [&](const Tensor& target) {
    if (!target || splits == 1) return target;
    return Tensor::dense(working_dtype(target.dtype),
                         {splits, target.sizes[0], target.sizes[1], target.sizes[2]});
  };
  Tensor offset_terms = terms_of(grads.offset), mask_terms = terms_of(grads.mask);
  context.allocate({&offset_terms, &mask_terms});
  run(Col2imOutputs<T>{grads.input.data<Working<T>>(), Planes<T>(offset_terms),
                       Planes<T>(mask_terms), offset_terms.strides[0], mask_terms.strides[0],
                       grads.leaves_columns});
  const auto sum_into = [&](const Tensor& terms, const Tensor& target) {
    launch(context, sum_splits<T>, {ceil_div(target.numel(), Tiling::kThreads), Tiling::kThreads},
           terms.data<const Working<T>>(), splits, target.numel(), int(target.sizes[1]),
           int(target.sizes[2]), Planes<T>(target));
  };
  if (splits > 1) sum_into(offset_terms, grads.offset), sum_into(mask_terms, grads.mask);
}

template <typename T, int Rank>
void launch_col2im(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                   const Tensor& columns, const Gradients& grads) {
  const auto run = [&](auto width) {
    const Tiling tiling(chunk, width);
    with_outputs<T>(context, grads, tiling.splits, [&](const Col2imOutputs<T>& wanted) {
      launch(context, col2im<decltype(width)::value, T, Rank>, tiling.grid, chunk, tiling,
             input.data<const T>(), columns.data<T>(), wanted);
    });
  };
  // Atomics need packs of four channels even in 16 bits, so that neighbouring lanes share a sector.
  grads.input ? with_pack<4>(chunk, input, run) : with_pack<Rank == 2 ? 8 : 4>(chunk, input, run);
}

}  // namespace cvops::cuda::conv
