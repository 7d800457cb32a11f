// col2im for 2-D deformable convolution, on samples that are sorted as attention/cell_sort.cuh
// describes. The samples of a patch of output positions crowd on few pixels, so this needs several
// times fewer atomics than adding each sample to its corners.
#pragma once

#include "cuda/convolution/im2col.cuh"
#include "cuda/convolution/patches.cuh"

namespace cvops::cuda::conv::patches {

// With more than 32 channels in a deformable group, the kernel is "fused": it does all that col2im
// does, with a cell's corners in registers. With fewer, a warp has so many lane groups that one of
// them changes cells at almost every step. The kernel then only adds the input's gradient, and it
// is faster to leave the rest to col2im.
template <typename Layout>
constexpr bool kIsFused = Layout::kChannels > 32;
// The fused kernel needs 128 registers.
template <typename Layout>
constexpr int kBlocksPerSm = kIsFused<Layout> ? 1 : 2;

// One lane's channels of a pixel and the one below it: the sums of their gradients and, if Fused,
// their values.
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

// Goes through the sorted samples, and adds to the input's gradient. If fused, it also overwrites
// the columns' gradient with the columns if that is wanted, and leaves each sample's dots in
// `sorted`. Each lane group takes an equal range of the samples, with its lanes along the channels.
template <typename Layout, typename T>
__device__ __forceinline__ void add_samples(const Chunk<T, 2>& chunk, const Patch& patch,
                                            SortedPatch& sorted, int size, const T* input,
                                            T* columns, const Col2imOutputs<T>& wanted) {
  using Lanes = scattering::AtomicLayout<Layout>;
  using Row = Pack<T, Lanes::kWidth>;
  using Word = typename Row::Word;
  constexpr bool kFused = kIsFused<Layout>;
  constexpr int kInFlight = 4;
  const int within_group = patch.slice * Layout::kChannels + Lanes::first_channel();
  const int channel = patch.deform_group * chunk.deform_group_width + within_group,
            channels = chunk.deform_group_width - within_group;
  const int64_t first_pixel = chunk.first_pixel(patch.image, channel);
  PixelPair<T, Lanes, kFused> even(chunk.shape, input + first_pixel,
                                   wanted.grad_input + first_pixel, channels),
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

  // The gradients of a batch of samples are loaded before any is used. The fused kernel has few
  // warps to hide the latency, so it loads them a whole batch ahead.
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
        batch.grads[k][pack] = {kFused ? __ldcg(address) : __ldg(address)};
      }
    }
    return batch;
  };
  Batch next;
  if (kFused) next = load(0);
#pragma unroll 1
  for (int base = 0; base < count; base += kInFlight) {
    const Batch batch = kFused ? next : load(base);
    if (kFused) next = load(base + kInFlight);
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
      for (int pack = 0; kFused && pack < Lanes::kPacks; ++pack) {
        if (wanted.columns & (base + k < own) & (pack * Lanes::kStep < channels))
          Row::store(column_of(batch.sources[k], pack), sample[pack]);
      }
    }
    if (kFused) store_sums<Lanes::kLanes>(dots, 4 * (own - base), sorted.dots + 4 * (first + base));
  }
  even.move_to(kNowhere), odd.move_to(kNowhere);
}

// A block takes one patch, and Layout::kChannels channels of one deformable group.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Layout>)
    sorted_col2im(const __grid_constant__ Chunk<T, 2> chunk, const Patching p, const T* input,
                  T* columns, const Col2imOutputs<T> wanted) {
  __shared__ SortedPatch sorted;
  const Patch patch(p);
  int slots[kSamplesPerThread];
  const int size = sort_patch(chunk, p, patch, sorted, slots);
  add_samples<Layout>(chunk, patch, sorted, size, input, columns, wanted);
  if (!kIsFused<Layout>) return;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kSamplesPerThread; ++k) {
    // The sample is located again, because the loop above needs the registers. The empty asm keeps
    // the compiler from holding on to the first result.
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

// Computes the gradients that this kernel serves, and removes them from `grads`. Its offsets into a
// tensor have 32 bits.
template <typename T, int Rank>
void take_gradients(const Context& context, const Chunk<T, Rank>& chunk, const Tensor& input,
                    const Tensor& columns, Gradients& grads) {
  if constexpr (Rank == 2 && sizeof(T) <= 4) {
    if (!grads.input || chunk.shape.taps > kMaxSamples || !chunk.has_packs_of(4, input) ||
        std::max(columns.numel(), input.numel()) > INT_MAX)
      return;
    const auto run = [&](auto layout) {
      using Layout = decltype(layout);
      const Patching p(chunk, Layout::kChannels, kBlocksPerSm<Layout> * sm_count(context));
      const Gradients taken = kIsFused<Layout> ? grads : Gradients{grads.input};
      with_outputs<T>(context, taken, p.slices, [&](const Col2imOutputs<T>& wanted) {
        launch(context, sorted_col2im<T, Layout>, {p.blocks, kThreads}, chunk, p,
               input.data<const T>(), columns.data<T>(), wanted);
      });
      grads.input = {};
      if (kIsFused<Layout>) grads = {};
    };
    const int width = chunk.deform_group_width;
    if (width <= 8) return run(RowLayout<4, 2>{});
    if (width <= 16) return run(RowLayout<4, 4>{});
    if (width <= 32) return run(RowLayout<4, 8>{});
    if (width <= 64) return run(RowLayout<4, 16>{});
    run(RowLayout<4, 32>{});
  }
}

}  // namespace cvops::cuda::conv::patches
