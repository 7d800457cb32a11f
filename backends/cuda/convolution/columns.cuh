// The columns of a deformable convolution, and the way back from their gradient.
#pragma once

#include "cuda/convolution/chunk.cuh"

namespace cvops::cuda::conv {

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
__device__ __forceinline__ void sample(const Shape<Rank>& shape, const Walk<T, Rank>& walk,
                                       const T* pixels, Working<T> (&sums)[Width]) {
  if (!walk.sample.inside()) return;
  Corners<Width, T, Rank>(pixels, shape, walk.sample).interpolate(walk.sample, walk.mask, sums);
}

template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void sample_columns(const Chunk<T, Rank> chunk,
                                                                   const Tiling tiling,
                                                                   const T* input, T* columns,
                                                                   int spare) {
  const Work<Rank> work(chunk, tiling, Width);
  if (!work.exists) return;
  input += chunk.first_pixel(work.position.image, work.channel);
  columns += chunk.column(work.position.image, work.position.number, work.channel, spare);
  // Spare columns get a one and zeros, by which the product picks up a bias.
  for (int i = work.channel; i < spare; i += chunk.shape.channels) {
    T* const first = columns + (chunk.shape.channels * chunk.shape.taps - work.channel);
    Working<T> unit[Width] = {Working<T>(i == 0)};
    Pack<T, Width>::store(first + i, unit);
  }
  Walk<T, Rank> walk(chunk, work.position, work.deform_group);
  do {
    Working<T> sums[Width] = {};
    sample(chunk.shape, walk, input, sums);
    Pack<T, Width>::store(columns, sums);
    columns += chunk.group_width;
  } while (walk.next());
}

// For groups of one pack, which is less than a sector: stored tap by tap, each would make L2 fetch
// the rest. The lanes of a position instead hand all their taps round, and store them in order.
template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void sample_narrow_columns(
    const Chunk<T, Rank> chunk, const Tiling tiling, const T* input, T* columns) {
  using Word = typename Pack<T, Width>::Word;
  extern __shared__ uint4 room[];
  const Work<Rank> work(chunk, tiling, Width);
  if (!work.exists) return;
  const int lane = threadIdx.x % Tiling::kLanes, taps = chunk.shape.taps;
  Word* staged = reinterpret_cast<Word*>(room) + (threadIdx.x - lane) * taps;
  input += chunk.first_pixel(work.position.image, work.channel);
  Walk<T, Rank> walk(chunk, work.position, work.deform_group);
  do {
    Working<T> sums[Width] = {};
    sample(chunk.shape, walk, input, sums);
    Pack<T, Width> pack;
    for (int i = 0; i < Width; ++i) reinterpret_cast<T*>(&pack)[i] = T(sums[i]);
    staged[lane * taps + walk.tap.number] = pack.word;
  } while (walk.next());
  __syncwarp(((1u << Tiling::kLanes) - 1) << (threadIdx.x % kWarpSize - lane));
  columns += chunk.column(work.position.image, work.position.number, work.channel - lane * Width);
  for (int i = lane; i < Tiling::kLanes * taps; i += Tiling::kLanes)
    __stcs(reinterpret_cast<Word*>(columns) + i, staged[i]);
}

template <typename T>
struct Results {
  Working<T>* of_input;
  // With a leading axis for the shares of a deformable group, which add_shares adds up.
  Planes<T> of_offset, of_mask;
  int64_t offset_share_stride, mask_share_stride;
  bool columns;
};

template <int Width, typename T, int Rank>
__device__ __forceinline__ void scatter(const Shape<Rank>& shape, const Walk<T, Rank>& walk,
                                        const Pack<T, Width>& upstream, float* sums) {
#pragma unroll
  for (int c = 0; c < 1 << Rank; ++c) {
    const float weight = walk.sample.weight(c, walk.mask);
    if (weight == 0) continue;  // three corners of four, while a Pack's offsets are whole
    float terms[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) terms[i] = weight * upstream[i];
    const unsigned pixel = walk.sample.pixel(c, shape.sides);
    atomic_add(sums + uint64_t(pixel) * unsigned(shape.channels), terms);
  }
}

// Reads the columns' gradient, passes it on to the input, offsets and mask, and leaves the columns
// in its place for the weight's gradient.
template <int Width, typename T, int Rank>
__global__ __launch_bounds__(Tiling::kThreads) void pull_back(const Chunk<T, Rank> chunk,
                                                              const Tiling tiling, const T* input,
                                                              T* columns, const Results<T> wanted) {
  using A = Working<T>;
  using Word = typename Pack<T, Width>::Word;
  const Work<Rank> work(chunk, tiling, Width);
  const int image = work.position.image, position = work.position.number;
  const int64_t first_pixel = chunk.first_pixel(image, work.channel);
  const int first_plane = work.deform_group * chunk.shape.taps;
  const bool of_geometry = bool(wanted.of_offset) || bool(wanted.of_mask);
  const bool leads = work.exists && (threadIdx.x & (tiling.team() - 1)) == 0;
  int64_t offset_at = work.share * wanted.offset_share_stride +
                      wanted.of_offset.at(image, first_plane * Rank, position);
  int64_t mask_at =
      work.share * wanted.mask_share_stride + wanted.of_mask.at(image, first_plane, position);
  columns += chunk.column(image, position, work.channel);

  Walk<T, Rank> walk(chunk, work.position, work.deform_group);
  do {
    A sums[Width] = {}, slopes[Rank + 1] = {};
    if (work.exists && walk.sample.inside()) {
      const Pack<T, Width> upstream{__ldcs(reinterpret_cast<const Word*>(columns))};
      if (of_geometry || wanted.columns) {
        const Corners<Width, T, Rank> corners(input + first_pixel, chunk.shape, walk.sample);
        corners.interpolate(walk.sample, walk.mask, sums);
        A dots[1 << Rank] = {};
#pragma unroll
        for (int c = 0; c < 1 << Rank; ++c) {
#pragma unroll
          for (int i = 0; i < Width; ++i) dots[c] += upstream[i] * corners.of[c][i];
        }
#pragma unroll
        for (int axis = 0; axis < Rank; ++axis) {
          slopes[axis] = walk.mask * walk.sample.interpolate(dots, axis);
        }
        slopes[Rank] = walk.sample.interpolate(dots);
      }
      if constexpr (std::is_same_v<A, float>) {
        if (wanted.of_input) scatter(chunk.shape, walk, upstream, wanted.of_input + first_pixel);
      }
    }
    if (work.exists && wanted.columns) Pack<T, Width>::store(columns, sums);
    columns += chunk.group_width;
    if (!of_geometry) continue;
    CVOPS_ROLLED
    for (int distance = 1; distance < tiling.team(); distance *= 2) {
#pragma unroll
      for (A& slope : slopes) slope += __shfl_xor_sync(kFullMask, slope, distance);
    }
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis, offset_at += wanted.of_offset.plane_stride) {
      if (leads && wanted.of_offset) wanted.of_offset.set(offset_at, slopes[axis]);
    }
    if (leads && wanted.of_mask) wanted.of_mask.set(mask_at, slopes[Rank]);
    mask_at += wanted.of_mask.plane_stride;
  } while (walk.next());
}

template <typename T, int Rank>
void launch_sampling(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                     const Tensor& columns, int spare) {
  with_pack<8>(chunk, input, [&](auto width) {
    const Tiling tiling(chunk, width);
    if constexpr (width > 1 && Rank == 2) {
      constexpr size_t kMaxShared = 48 << 10;
      Grid grid = tiling.grid;
      grid.shared_bytes = sizeof(T) * width * Tiling::kThreads * chunk.shape.taps;
      if (chunk.group_width == width && tiling.packs % Tiling::kLanes == 0 &&
          grid.shared_bytes <= kMaxShared) {
        return launch(context, sample_narrow_columns<width, T, Rank>, grid, chunk, tiling,
                      input.data<const T>(), columns.data<T>());
      }
    }
    launch(context, sample_columns<width, T, Rank>, tiling.grid, chunk, tiling,
           input.data<const T>(), columns.data<T>(), spare);
  });
}

// `terms` is (shares, images, planes, positions).
template <typename T>
__global__ void add_shares(const Working<T>* terms, int shares, int64_t count, int planes,
                           int positions, const Planes<T> target) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, row = i / positions;
  if (i >= count) return;
  Working<T> sum = 0;
  for (int share = 0; share < shares; ++share) sum += terms[share * count + i];
  target.set(target.at(row / planes, row % planes, i - row * positions), sum);
}

// Any of the three gradients may be absent. That of the input is added to.
template <typename T, int Rank>
void launch_pull_back(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                      const Tensor& columns, const Tensor& of_input, const Tensor& of_offset,
                      const Tensor& of_mask, bool leave_columns) {
  // Packs of four in any dtype, so that the atomics of neighbouring lanes are contiguous.
  with_pack<4>(chunk, input, [&](auto width) {
    const Tiling tiling(chunk, width);
    const auto terms_of = [&](const Tensor& target) {
      if (!target || tiling.shares == 1) return target;
      return Tensor::dense(working_dtype(input.dtype),
                           {tiling.shares, target.sizes[0], target.sizes[1], target.sizes[2]});
    };
    Tensor offset_terms = terms_of(of_offset), mask_terms = terms_of(of_mask);
    context.allocate({&offset_terms, &mask_terms});
    const Results<T> wanted{of_input.data<Working<T>>(), Planes<T>(offset_terms),
                            Planes<T>(mask_terms),       offset_terms.strides[0],
                            mask_terms.strides[0],       leave_columns};
    launch(context, pull_back<width, T, Rank>, tiling.grid, chunk, tiling, input.data<const T>(),
           columns.data<T>(), wanted);
    const auto add_up = [&](const Tensor& terms, const Tensor& target) {
      launch(context, add_shares<T>, {ceil_div(target.numel(), Tiling::kThreads), Tiling::kThreads},
             terms.data<const Working<T>>(), tiling.shares, target.numel(), int(target.sizes[1]),
             chunk.positions, Planes<T>(target));
    };
    if (tiling.shares > 1) add_up(offset_terms, of_offset), add_up(mask_terms, of_mask);
  });
}

}  // namespace cvops::cuda::conv
