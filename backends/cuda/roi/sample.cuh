// The CUDA RoI kernels that divide the work by bins: the forward pass, the argmax of max pooling,
// and the gradient with respect to each bin's offset.
//
// A thread takes one bin and a few channels. In a channels-last map, eight adjacent lanes share a
// bin, so that their loads coalesce. In any other layout each lane has its own bin, and adjacent
// lanes read nearby pixels. blockIdx.x selects the bins, and the other axes a slice of channels.
#pragma once

#include <algorithm>

#include "cuda/roi/large_bins.cuh"

namespace cvops::cuda::sampling {

constexpr int kThreads = 128;
// Max pooling's bins share their edge pixels and do little arithmetic, so larger blocks get more
// hits in L1.
template <typename Boxes>
constexpr int kPoolingThreads = Boxes::Bin::kAverages ? kThreads : 2 * kThreads;

// Returns the mask of the lanes that share this thread's bin.
template <int Lanes>
__device__ __forceinline__ unsigned bin_lane_mask() {
  return ((1u << Lanes) - 1) << threadIdx.x % kWarpSize / Lanes * Lanes;
}

template <typename Reader>
Grid grid_for(const roi::Shape& shape, int threads = kThreads) {
  return {ceil_div(shape.bins(), threads / Reader::kLanes), threads, 0,
          ceil_div(shape.channels, Reader::kSlice)};
}

template <int Lanes, typename Bin, typename Visit>
__device__ __forceinline__ void for_each_patch(const Bin& bin, roi::RowSplit split,
                                               const Visit& visit) {
  bin.for_each_patch(visit, split);
}

// Computing an upright bin's weights takes longer than loading its pixels. So each lane that shares
// the bin computes one pixel pair, half of them along x and half along y. They exchange the pairs
// through shared memory, and then all visit that square of patches.
template <int Lanes, typename Visit, std::enable_if_t<(Lanes > 1), bool> = true>
__device__ __forceinline__ void for_each_patch(const roi::UprightBin<float>& bin,
                                               roi::RowSplit split, const Visit& visit) {
  struct alignas(16) PixelPair : roi::PixelPair<float> {};
  __shared__ PixelPair lane_pairs[kThreads];
  constexpr int kSide = Lanes / 2;
  const int lane = threadIdx.x % Lanes, bottom = split.end(bin.y.pairs()), right = bin.x.pairs();
  roi::Axis<float> axis = bin.y;
  if (lane < kSide) axis = bin.x;
  CVOPS_NO_UNROLL
  for (int top = split.begin(bin.y.pairs()), left = 0; top < bottom && left < right;) {
    const int rows = min(bottom - top, kSide), columns = min(right - left, kSide);
    const int pair = (lane < kSide ? left : top) + lane % kSide;
    if (pair < axis.pairs()) lane_pairs[threadIdx.x] = {axis.pair(pair)};
    __syncwarp(bin_lane_mask<Lanes>());
    const PixelPair *x_pairs = lane_pairs + threadIdx.x - lane, *y_pairs = x_pairs + kSide;
    // A single flat loop keeps the warp converged even if its bins have different shapes.
    CVOPS_NO_UNROLL
    for (int patches = rows * columns, column = 0; patches > 0; --patches) {
      const PixelPair y = *y_pairs, x = x_pairs[column];
      if (++column == columns) column = 0, ++y_pairs;
      visit(y, x);
    }
    __syncwarp(bin_lane_mask<Lanes>());
    if ((left += kSide) >= right) left = 0, top += kSide;
  }
}

// Pools this thread's channels over some rows of a bin. The maximum of an empty bin is 0.
template <typename Bin, typename Reader>
__device__ __forceinline__ auto pooled(const Bin& bin, roi::RowSplit split, const Reader& read) {
  typename Reader::Read result{};
  if constexpr (Bin::kAverages) {
    for_each_patch<Reader::kLanes>(bin, split, [&](const auto& y, const auto& x) {
      const auto a = read(y.low, x.low), b = read(y.low, x.high);
      const auto c = read(y.high, x.low), d = read(y.high, x.high);
      result.add(a, y.low_weight * x.low_weight);
      result.add(b, y.low_weight * x.high_weight);
      result.add(c, y.high_weight * x.low_weight);
      result.add(d, y.high_weight * x.high_weight);
    });
    return rounded_product(result, bin.scale);
  } else {
    for (auto& value : result.of) value = bin.samples() ? -INFINITY : 0;
    const auto consider = [&](const auto& values, int) {
      for (int i = 0; i < Reader::kChannels; ++i)
        result.of[i] = max_or_nan(result.of[i], values.of[i]);
    };
    bin.for_each_candidate_reversed(read, consider, split);
    return result;
  }
}

// The occupancy that pool_bins asks for in __launch_bounds__. Without it, the compiler would either
// save registers by waiting for each load in turn, or spend them on the code for large bins.
template <typename T, typename Reader, typename Boxes>
constexpr int kMinThreadsPerSm =
    Reader::kLanes == 1                             ? 0
    : std::is_same_v<Boxes, roi::PixelBoxes<float>> ? std::min(1280, kMaxThreadsPerSm)
    : sizeof(T) == 4                                ? 1024
                                                    : 768;

// The forward pass. A block pools Threads / kLanes consecutive bins for one slice of channels.
template <typename T, typename Reader, typename Boxes, int Threads = kPoolingThreads<Boxes>>
__global__ void __launch_bounds__(Threads, kMinThreadsPerSm<T, Reader, Boxes> / Threads)
    pool_bins(roi::FeatureMap map, NumberedBins<Boxes> bins, T* output) {
  using A = Working<T>;
  using Bin = typename Boxes::Bin;
  const roi::Shape& shape = bins.boxes.shape;
  constexpr int kLanes = Reader::kLanes, kBins = Threads / kLanes;
  // Loads coalesce along channels but stores along bins, so results are transposed in shared
  // memory.
  constexpr bool kStages = kLanes > 1 || kSplitsLargeBins<Boxes>;
  __shared__ T staged[kStages ? Reader::kSlice : 1][kBins + 4 / sizeof(T)];
  const auto is_on_another_level = [&](unsigned number) {
    return std::is_same_v<Boxes, roi::UprightBoxes<A, true>> &&
           bins.boxes.is_on_another_level(min(number, shape.bins() - 1) / bins.bins_per_box);
  };
  if (bins.boxes.is_level() &&
      __syncthreads_and(is_on_another_level(blockIdx.x * kBins + threadIdx.x % kBins)))
    return;
  const auto store = [&](unsigned number, int first_channel, const auto& value_of) {
    if (is_on_another_level(number)) return;
    const int first = slice_of_block() * Reader::kSlice + first_channel;
    T* target =
        output + number % bins.bins_per_box +
        (int64_t(number / bins.bins_per_box) * shape.channels + first) * shape.bins_per_box();
    for (int i = 0; i < Reader::kChannels; ++i, target += int64_t(kLanes) * shape.bins_per_box()) {
      if (first + i * kLanes < shape.channels) __stcs(target, value_of(i));
    }
  };
  const auto work = [&](unsigned, const Bin& bin, roi::RowSplit split) {
    return pooled(bin, split, Reader(map, bin.plane, shape.channels, slice_of_block()));
  };
  const auto merge = [](A a, A b) { return Bin::kAverages ? a + b : max_or_nan(a, b); };
  const auto finish = [&](unsigned number, const Bin& bin, const typename Reader::Read& result) {
    const auto value_of = [&](int i) { return T(bin.plane < 0 ? NAN : result.of[i]); };
    if constexpr (!kStages) {
      store(number, 0, value_of);
    } else {
      for (int i = 0; i < Reader::kChannels; ++i)
        staged[Reader::channel(0, i)][number % kBins] = value_of(i);
    }
  };
  for_bins_of_block<kLanes, Threads>(bins, work, merge, finish);
  const unsigned bin_in_block = threadIdx.x % kBins, channel = threadIdx.x / kBins;
  if (const unsigned number = blockIdx.x * kBins + bin_in_block; kStages && number < shape.bins()) {
    store(number, channel, [&](int i) { return staged[channel + i * kLanes][bin_in_block]; });
  }
}

// The running maximum and argmax of one channel.
template <typename A>
struct Best {
  A value;
  int argmax;

  __device__ bool is_unset() const { return value == -INFINITY && argmax == roi::kNoArgmax; }
};

// Finds the argmax of each bin and channel for the backward pass, so that the forward pass need not
// save it. `argmaxes` is (bins, pitch), where pitch is the channels rounded up to a multiple of 8.
template <typename T, typename Reader, typename Boxes>
__global__ __launch_bounds__(kThreads) void find_argmax(roi::FeatureMap map,
                                                        NumberedBins<Boxes> bins, int* argmaxes,
                                                        int pitch) {
  using One = Best<Working<T>>;
  using Bests = Values<One, Reader::kChannels>;
  using Bin = typename Boxes::Bin;
  const int channels = bins.boxes.shape.channels;
  const auto work = [&](unsigned, const Bin& bin, roi::RowSplit split) {
    Bests best;
    for (One& each : best.of) each = {-INFINITY, roi::kNoArgmax};
    const auto consider = [&](const auto& values, int candidate) {
      for (int i = 0; i < Reader::kChannels; ++i) {
        if (values.of[i] >= best.of[i].value || isnan(values.of[i]))
          best.of[i] = {values.of[i], candidate};
      }
    };
    bin.for_each_candidate_reversed(Reader(map, bin.plane, channels, slice_of_block()), consider,
                                    split);
    return best;
  };
  const auto merge = [](One a, One b) {
    return !isnan(a.value) && (!(b.value <= a.value) || a.is_unset()) ? b : a;
  };
  const auto write = [&](unsigned number, const Bin&, const Bests& best) {
    constexpr bool in_fours = (Reader::kLanes == 1 ? Reader::kChannels : Reader::kWidth) % 4 == 0;
    for (int i = 0; i < Reader::kChannels; i += in_fours ? 4 : 1) {
      const int channel = Reader::channel(slice_of_block(), i);
      if (channel >= channels) continue;
      int* target = argmaxes + int64_t(number) * pitch + channel;
      if constexpr (in_fours) {
        *reinterpret_cast<int4*>(target) = {best.of[i].argmax, best.of[i + 1].argmax,
                                            best.of[i + 2].argmax, best.of[i + 3].argmax};
      } else {
        *target = best.of[i].argmax;
      }
    }
  };
  for_bins_of_block<Reader::kLanes, kThreads>(bins, work, merge, write);
}

// Computes each bin's gradient with respect to its offset. A block sums over every gridDim.y-th
// slice of channels, and the lanes of a bin reduce by shuffles. `terms` is (gridDim.y, bins, 2),
// with x before y, and reduce_offset_terms adds it up.
template <typename T, typename Reader, typename Boxes>
__global__ __launch_bounds__(kThreads, Reader::kLanes == 1 ? 0
                                       : sizeof(T) == 4
                                           ? 7
                                           : 6) void sum_offset_terms(roi::FeatureMap map,
                                                                      NumberedBins<Boxes> bins,
                                                                      BinGradients<Working<T>> grad,
                                                                      Working<T>* terms) {
  using A = Working<T>;
  using Bin = typename Boxes::Bin;
  const roi::Shape& shape = bins.boxes.shape;
  const auto work = [&](unsigned number, const Bin& bin, roi::RowSplit split) {
    const char* bin_grad = grad[number];
    A by_y = 0, by_x = 0;
    for (int slice = blockIdx.y; slice * Reader::kSlice < shape.channels; slice += gridDim.y) {
      const Reader read(map, bin.plane, shape.channels, slice);
      const auto exists = [&](int i) { return Reader::channel(slice, i) < shape.channels; };
      typename Reader::Read upstream;
      for (int i = 0; i < Reader::kChannels; ++i) {
        const T* element = reinterpret_cast<const T*>(grad.at(bin_grad, Reader::channel(slice, i)));
        upstream.of[i] = exists(i) ? A(__ldg(element)) : 0;
      }
      const auto dot = [&](int y, int x) {
        const auto values = read(y, x);
        A sum = 0;
        for (int i = 0; i < Reader::kChannels; ++i) {
          if (exists(i)) sum += values.of[i] * upstream.of[i];
        }
        return sum;
      };
      const auto add = [&](const auto& y, const auto& x, const auto& dy, const auto& dx) {
        const A a = dot(y.low, x.low), b = dot(y.low, x.high);
        const A c = dot(y.high, x.low), d = dot(y.high, x.high);
        by_y += dy.high_weight * (x.low_weight * (c - a) + x.high_weight * (d - b));
        by_x += dx.high_weight * (y.low_weight * (b - a) + y.high_weight * (d - c));
      };
      bin.for_each_sample(add, split);
    }
    return Values<A, 2>{by_x, by_y};
  };
  const auto write = [&](unsigned number, const Bin& bin, Values<A, 2> sums) {
    for (int distance = Reader::kLanes / 2; distance > 0; distance /= 2) {
      for (A& sum : sums.of) sum += __shfl_xor_sync(bin_lane_mask<Reader::kLanes>(), sum, distance);
    }
    if (threadIdx.x % Reader::kLanes > 0) return;
    A* target = terms + (int64_t(blockIdx.y) * shape.bins() + number) * 2;
    target[0] = sums.of[0] * bin.scale * bin.x_gain;
    target[1] = sums.of[1] * bin.scale * bin.y_gain;
  };
  for_bins_of_block<Reader::kLanes, kThreads>(bins, work, [](A a, A b) { return a + b; }, write);
}

// Calls body(a value of the map's dtype, Type<ChannelReader>, NumberedBins).
template <typename Body>
void with_bins(const Tensor& input, const roi::Problem& problem, const Body& body) {
  dispatch_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    roi::with_boxes<Working<T>>(problem, [&](const auto& boxes) {
      const auto with_reader = [&](auto reader) { body(value, reader, NumberedBins(boxes)); };
      with_channel_reader<T, std::decay_t<decltype(boxes)>>(input, problem.shape, with_reader);
    });
  });
}

inline void write_result(const Context& context, const Tensor& input, const roi::Problem& problem,
                         const Tensor& output) {
  with_bins(input, problem, [&](auto value, auto reader, auto bins) {
    using T = decltype(value);
    using Reader = typename decltype(reader)::type;
    using Boxes = decltype(bins.boxes);
    launch(context, pool_bins<T, Reader, Boxes>,
           grid_for<Reader>(problem.shape, kPoolingThreads<Boxes>),
           roi::FeatureMap(input, problem.shape), bins, output.data<T>());
  });
}

inline void write_argmax(const Context& context, const Tensor& input, const roi::Problem& problem,
                         const Tensor& argmaxes) {
  with_bins(input, problem, [&](auto value, auto reader, auto bins) {
    using Reader = typename decltype(reader)::type;
    using Boxes = decltype(bins.boxes);
    if constexpr (!Boxes::Bin::kAverages) {
      launch(context, find_argmax<decltype(value), Reader, Boxes>, grid_for<Reader>(problem.shape),
             roi::FeatureMap(input, problem.shape), bins, argmaxes.data<int>(),
             int(argmaxes.sizes[1]));
    }
  });
}

// `terms` is (chunks of channels, bins, 2), with any number of chunks.
inline void write_offset_terms(const Context& context, const Tensor& input,
                               const roi::Problem& problem, const Tensor& grad,
                               const Tensor& terms) {
  with_bins(input, problem, [&](auto value, auto reader, auto bins) {
    using T = decltype(value);
    using Reader = typename decltype(reader)::type;
    using Boxes = decltype(bins.boxes);
    if constexpr (Boxes::kHasOffsets) {
      Grid grid = grid_for<Reader>(problem.shape);
      grid.slices = terms.sizes[0];
      launch(context, sum_offset_terms<T, Reader, Boxes>, grid,
             roi::FeatureMap(input, problem.shape), bins,
             BinGradients<Working<T>>(grad, problem.shape), terms.data<Working<T>>());
    }
  });
}

}  // namespace cvops::cuda::sampling
