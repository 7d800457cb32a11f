// The RoI kernels that start from the bins: the result, the winners of a maximum, and the
// derivative by a bin's offset. A thread takes one bin and some channels.
#pragma once

#include "cuda/roi/readers.cuh"

namespace cvops::cuda::sampling {

constexpr int kThreads = 128;
// The bins of a maximum share their edge pixels and do little else, so more of them meet in L1.
template <typename Boxes>
constexpr int kPoolingThreads = Boxes::Bin::kAverages ? kThreads : 2 * kThreads;

template <typename Reader, int Threads = kThreads>
__device__ __forceinline__ unsigned bin_of_thread() {
  return blockIdx.x * (Threads / Reader::kLanes) + threadIdx.x / Reader::kLanes;
}

template <typename Reader>
Grid grid_for(const roi::Shape& shape, int threads = kThreads) {
  return {ceil_div(shape.bins(), threads / Reader::kLanes), threads, 0,
          ceil_div(shape.channels, Reader::kSlice)};
}

template <int Lanes, typename Bin, typename Visit>
__device__ __forceinline__ void for_each_patch(const Bin& bin, const Visit& visit) {
  bin.for_each_patch(visit);
}

// Weighing an upright bin's pairs takes longer than reading them. So the lanes that share the bin
// weigh one each, half of them along x and half along y.
template <int Lanes, typename Visit>
__device__ __forceinline__ void for_each_patch(const roi::UprightBin<float>& bin,
                                               const Visit& visit) {
  if constexpr (Lanes > 1) {
    struct alignas(16) Pair : roi::Pair<float> {};
    __shared__ Pair of_lanes[kThreads];
    constexpr int kHalf = Lanes / 2;
    const int lane = threadIdx.x % Lanes, rows = bin.y.pairs(), columns = bin.x.pairs();
    if (rows <= kHalf && columns <= kHalf) {
      roi::Axis<float> axis = bin.y;
      if (lane < kHalf) axis = bin.x;
      if (lane % kHalf < axis.pairs()) of_lanes[threadIdx.x] = {axis.pair(lane % kHalf)};
      __syncwarp(((1u << Lanes) - 1) << (threadIdx.x % kWarp - lane));
      const Pair *of_x = of_lanes + threadIdx.x - lane, *of_y = of_x + kHalf;
      // One loop, so that the bins of a warp stay in step whatever their shapes.
      CVOPS_ROLLED
      for (int left = rows * columns, column = 0; left > 0; --left) {
        const Pair y = *of_y, x = of_x[column];
        if (++column == columns) column = 0, ++of_y;
        visit(y, x);
      }
      return;
    }
  }
  bin.for_each_patch(visit);
}

template <typename Bin, typename Reader>
__device__ __forceinline__ auto pooled(const Bin& bin, const Reader& read) {
  typename Reader::Read result{};
  if constexpr (Bin::kAverages) {
    for_each_patch<Reader::kLanes>(bin, [&](const auto& y, const auto& x) {
      const auto a = read(y.low, x.low), b = read(y.low, x.high);
      const auto c = read(y.high, x.low), d = read(y.high, x.high);
      result.add(a, y.low_weight * x.low_weight);
      result.add(b, y.low_weight * x.high_weight);
      result.add(c, y.high_weight * x.low_weight);
      result.add(d, y.high_weight * x.high_weight);
    });
    return rounded_product(result, bin.scale);
  } else {
    // fmax passes over NaN, so NaN remains only where there was no candidate.
    for (auto& value : result.of) value = NAN;
    bin.offer_backwards(read, [&](const auto& values, int) {
      for (int i = 0; i < Reader::kChannels; ++i) result.of[i] = fmax(result.of[i], values.of[i]);
    });
    for (auto& value : result.of) value = isnan(value) ? 0 : value;
    return result;
  }
}

// Left to aim at a full multiprocessor, the compiler saves registers by waiting for each load.
template <typename T, typename Reader>
constexpr int kThreadsAtOnce = sizeof(T) == 4 && Reader::kLanes > 1 ? 1024 : 0;

template <typename T, typename Reader, typename Boxes, int Threads = kPoolingThreads<Boxes>>
__global__ void __launch_bounds__(Threads, kThreadsAtOnce<T, Reader> / Threads)
    pool_bins(roi::Map map, NumberedBins<Boxes> bins, T* output) {
  const roi::Shape& shape = bins.boxes.shape;
  constexpr int kLanes = Reader::kLanes, kBins = Threads / kLanes;
  const auto bin = bins[min(bin_of_thread<Reader, Threads>(), shape.bins() - 1)];
  const Reader read(map, bin.plane, shape.channels, slice_of_block());
  const auto result = pooled(bin, read);
  T values[Reader::kChannels];
  for (int i = 0; i < Reader::kChannels; ++i) values[i] = T(bin.plane < 0 ? NAN : result.of[i]);

  // Lanes have run along channels, and must run along bins to store whole sectors.
  const int own_bin = threadIdx.x % kBins, own_channel = threadIdx.x / kBins;
  if constexpr (kLanes > 1) {
    __shared__ T staged[Reader::kSlice][kBins + 4 / sizeof(T)];
    for (int i = 0; i < Reader::kChannels; ++i) {
      staged[read.channel(i) % Reader::kSlice][threadIdx.x / kLanes] = values[i];
    }
    __syncthreads();
    for (int i = 0; i < Reader::kChannels; ++i)
      values[i] = staged[own_channel + i * kLanes][own_bin];
  }
  const unsigned number = blockIdx.x * kBins + own_bin;
  if (number >= shape.bins()) return;
  const int first = slice_of_block() * Reader::kSlice + own_channel;
  output += (int64_t(number / bins.bins_a_box) * shape.channels + first) * shape.bins_a_box() +
            number % bins.bins_a_box;
  for (int i = 0; i < Reader::kChannels; ++i, output += int64_t(kLanes) * shape.bins_a_box()) {
    if (first + i * kLanes < shape.channels) __stcs(output, values[i]);
  }
}

// `winners` is (bins, pitch), and its rows hold the channels rounded up to a multiple of 8.
template <typename T, typename Reader, typename Boxes>
__global__ __launch_bounds__(kThreads) void find_winners(roi::Map map, NumberedBins<Boxes> bins,
                                                         int* winners, int pitch) {
  const roi::Shape& shape = bins.boxes.shape;
  const unsigned number = bin_of_thread<Reader>();
  if (number >= shape.bins()) return;
  const auto bin = bins[number];
  Working<T> best[Reader::kChannels];
  int winner[Reader::kChannels];
  for (int i = 0; i < Reader::kChannels; ++i) best[i] = -INFINITY, winner[i] = roi::kNoWinner;
  const Reader read(map, bin.plane, shape.channels, slice_of_block());
  bin.offer_backwards(read, [&](const auto& values, int candidate) {
    for (int i = 0; i < Reader::kChannels; ++i) {
      if (values.of[i] >= best[i]) best[i] = values.of[i], winner[i] = candidate;
    }
  });
  winners += int64_t(number) * pitch;
  constexpr bool in_fours = (Reader::kLanes == 1 ? Reader::kChannels : Reader::kWidth) % 4 == 0;
  for (int i = 0; i < Reader::kChannels; i += in_fours ? 4 : 1) {
    if (read.channel(i) >= shape.channels) continue;
    if constexpr (in_fours) {
      *reinterpret_cast<int4*>(winners + read.channel(i)) = {winner[i], winner[i + 1],
                                                             winner[i + 2], winner[i + 3]};
    } else {
      winners[read.channel(i)] = winner[i];
    }
  }
}

// `terms` is (gridDim.y, bins, 2), and gets each block's share as (x, y).
template <typename T, typename Reader, typename Boxes>
__global__ __launch_bounds__(kThreads) void sum_slopes(roi::Map map, NumberedBins<Boxes> bins,
                                                       BinGradients<Working<T>> grad,
                                                       Working<T>* terms) {
  using A = Working<T>;
  const roi::Shape& shape = bins.boxes.shape;
  const unsigned number = min(bin_of_thread<Reader>(), shape.bins() - 1);
  const auto bin = bins[number];
  const char* own = grad[number];
  A by_y = 0, by_x = 0;
  for (int slice = blockIdx.y; slice * Reader::kSlice < shape.channels; slice += gridDim.y) {
    const Reader read(map, bin.plane, shape.channels, slice);
    typename Reader::Read upstream;
    for (int i = 0; i < Reader::kChannels; ++i) {
      upstream.of[i] = read.channel(i) < shape.channels ? grad.of(own, read.channel(i)) : 0;
    }
    const auto dot = [&](int y, int x) {
      const auto values = read(y, x);
      A sum = 0;
      for (int i = 0; i < Reader::kChannels; ++i) {
        if (read.channel(i) < shape.channels) sum += values.of[i] * upstream.of[i];
      }
      return sum;
    };
    bin.for_each_sample([&](const auto& y, const auto& x, const auto& dy, const auto& dx) {
      const A a = dot(y.low, x.low), b = dot(y.low, x.high);
      const A c = dot(y.high, x.low), d = dot(y.high, x.high);
      by_y += dy.high_weight * (x.low_weight * (c - a) + x.high_weight * (d - b));
      by_x += dx.high_weight * (y.low_weight * (b - a) + y.high_weight * (d - c));
    });
  }
  for (int distance = Reader::kLanes / 2; distance > 0; distance /= 2) {
    by_y += __shfl_xor_sync(kWholeWarp, by_y, distance);
    by_x += __shfl_xor_sync(kWholeWarp, by_x, distance);
  }
  if (threadIdx.x % Reader::kLanes == 0 && bin_of_thread<Reader>() == number) {
    terms += (int64_t(blockIdx.y) * shape.bins() + number) * 2;
    terms[0] = by_x * bin.scale * bin.x_gain;
    terms[1] = by_y * bin.scale * bin.y_gain;
  }
}

// Calls body(a value of the map's type, the reader's type, the bins).
template <typename Body>
void with_bins(const Tensor& input, const roi::Problem& problem, const Body& body) {
  with_float_type(input.dtype, [&](auto value) {
    using T = decltype(value);
    roi::with_boxes<Working<T>>(problem, [&](const auto& boxes) {
      with_channel_reader<T>(input, problem.shape,
                             [&](auto reader) { body(value, reader, NumberedBins(boxes)); });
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
           grid_for<Reader>(problem.shape, kPoolingThreads<Boxes>), roi::Map(input, problem.shape),
           bins, output.data<T>());
  });
}

inline void write_winners(const Context& context, const Tensor& input, const roi::Problem& problem,
                          const Tensor& winners) {
  with_bins(input, problem, [&](auto value, auto reader, auto bins) {
    using Reader = typename decltype(reader)::type;
    using Boxes = decltype(bins.boxes);
    if constexpr (!Boxes::Bin::kAverages) {
      launch(context, find_winners<decltype(value), Reader, Boxes>, grid_for<Reader>(problem.shape),
             roi::Map(input, problem.shape), bins, winners.data<int>(), int(winners.sizes[1]));
    }
  });
}

// `terms` is (any number of shares, bins, 2).
inline void write_slopes(const Context& context, const Tensor& input, const roi::Problem& problem,
                         const Tensor& grad, const Tensor& terms) {
  with_bins(input, problem, [&](auto value, auto reader, auto bins) {
    using T = decltype(value);
    using Reader = typename decltype(reader)::type;
    using Boxes = decltype(bins.boxes);
    if constexpr (Boxes::kMovable) {
      Grid grid = grid_for<Reader>(problem.shape);
      grid.slices = terms.sizes[0];
      launch(context, sum_slopes<T, Reader, Boxes>, grid, roi::Map(input, problem.shape), bins,
             BinGradients<Working<T>>(grad, problem.shape), terms.data<Working<T>>());
    }
  });
}

}  // namespace cvops::cuda::sampling
