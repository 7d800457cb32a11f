// Deformable aggregation on CUDA. common/attention/aggregation.h explains the terms.
//
// A block serves one query, or a part of its places if there are few queries. Most places lie
// outside their camera's view, so the block first lists those that are seen, and its lane groups
// then share that list. Lanes run along the channels.
#include "common/attention/aggregation.h"
#include "cuda/attention/lane_group.cuh"
#include "cuda/core/copy.h"
#include "cuda/core/pack_width.cuh"
#include "cuda/core/warp.cuh"
#include "cuda/points/deterministic_sum.cuh"

namespace cvops::cuda {
namespace aggregation {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

// Describes the call as attention with a head for each group, and K * L levels.
inline Inputs as_attention(const Tensor& value, const Tensor& shapes, const Tensor& starts,
                           const Tensor& weights) {
  const int64_t batch = value.sizes[0], groups = weights.sizes[5];
  return {Tensor::dense(value.dtype, {batch, value.sizes[1], groups, value.sizes[2] / groups}),
          shapes, starts,
          Tensor::dense(weights.dtype,
                        {batch, weights.sizes[1], 1, starts.sizes[0], weights.sizes[2], 2})};
}

// Returns how many blocks share a query, so that a few long queries still fill the GPU.
inline int parts_of_query(const Context& context, int64_t queries, int64_t places) {
  constexpr int kBlocksPerSm = 4;
  const int64_t wanted = kBlocksPerSm * sm_count(context) / std::max<int64_t>(queries, 1);
  return std::max<int64_t>(std::min(wanted, places / kThreads), 1);
}

template <typename A>
struct Aggregation : Problem {
  const A *locations, *weights;
  int camera_levels, places;  // These are L, and the P * K places of a query.
  int parts, places_per_part;
  FastDivisor by_cameras, by_camera_levels, by_channels, by_parts;

  Aggregation(const Context& context, const Tensor& value, const Tensor& shapes,
              const Tensor& starts, const Tensor& locations, const Tensor& weights)
      : Problem(as_attention(value, shapes, starts, weights)),
        locations(locations.data<A>()),
        weights(weights.data<A>()),
        camera_levels(weights.sizes[4]),
        places(weights.sizes[2] * weights.sizes[3]),
        parts(parts_of_query(context, batch * queries, places)),
        places_per_part(ceil_div(int64_t(places), parts)),
        by_cameras(weights.sizes[3]),
        by_camera_levels(camera_levels),
        by_channels(channels),
        by_parts(parts) {}

  Grid grid() const { return {batch * queries * parts, kThreads, shared_bytes()}; }

  // These return the block's query, which counts through the batch, and its range of places.
  __device__ unsigned query() const { return blockIdx.x / by_parts; }
  __device__ int first_place() const {
    return min((blockIdx.x - query() * parts) * places_per_part, unsigned(places));
  }
  __device__ int last_place() const { return min(first_place() + places_per_part, places); }

  // These return offsets, for the block's query, into tensors like `value` and `weights`.
  __device__ int64_t image_offset() const {
    return int64_t(query() / queries) * pixels * row_stride;
  }
  __device__ int64_t weights_offset(int place, int level) const {
    return ((int64_t(query()) * places + place) * camera_levels + level) * heads;
  }
};

// Returns the least power of two that reaches `packs`, up to a whole warp.
inline int lanes_for(int64_t packs) {
  return 1 << bits_for(std::clamp<int64_t>(packs, 1, kWarpSize) - 1);
}

template <typename A>
struct Place {
  A x, y;
  int index;  // This counts through the query's (P, K).

  __device__ LanePoint<A> on_level(const Aggregation<A>& p, int level_index) const {
    const Level level =
        shared_levels[unsigned(index) % p.by_cameras * p.camera_levels + level_index];
    return {0, true, 0, level, Cell<A>(x, y, level.height, level.width), 0};
  }
};

// Calls body(list, count) with those of the block's places that are seen, in their order and
// at most kThreads at a time. All threads of the block must call it.
template <typename A, typename Body>
__device__ __forceinline__ void for_each_list(const Aggregation<A>& p, Body body) {
  __shared__ Place<A> list[kThreads];
  __shared__ int counts[kWarps];
  const A* locations = p.locations + 2 * int64_t(p.query()) * p.places;
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll 1
  for (int first = p.first_place(), last = p.last_place(); first < last; first += kThreads) {
    Place<A> place{0, 0, first + int(threadIdx.x)};
    if (place.index < last) {
      place.x = __ldg(locations + 2 * place.index);
      place.y = __ldg(locations + 2 * place.index + 1);
    }
    const bool is_seen = attention::is_seen(place.x, place.y);
    const unsigned seen = ballot(is_seen);
    if (lane_id() == 0) counts[warp] = __popc(seen);
    // After this barrier, no thread still reads the previous list.
    __syncthreads();
    int slot = __popc(seen & lanemask_lt()), count = 0;
    for (int other = 0; other < kWarps; ++other) {
      slot += other < warp ? counts[other] : 0;
      count += counts[other];
    }
    if (is_seen) list[slot] = place;
    __syncthreads();
    body(list, count);
  }
}

// Deals the block's samples out to groups of `lanes` lanes, and calls body(sample, its weights).
template <typename A, typename Body>
__device__ __forceinline__ void for_each_sample(const Aggregation<A>& p, int lanes, Body body) {
  const int lane_group = threadIdx.x / lanes, lane_groups = kThreads / lanes;
  for_each_list(p, [&](const Place<A>* list, int count) {
#pragma unroll 1
    for (int i = lane_group; i < count * p.camera_levels; i += lane_groups) {
      const int slot = unsigned(i) / p.by_camera_levels, level = i - slot * p.camera_levels;
      const Place<A> place = list[slot];
      const LanePoint<A> sample = place.on_level(p, level);
      if (sample.cell.inside) body(sample, p.weights + p.weights_offset(place.index, level));
    }
  });
}

// Each lane group sums some samples in registers, and the groups' sums are then added in a fixed
// order. If a row has more channels than a group covers, blockIdx.y selects the block of channels.
// If queries have several parts, the block writes its row of `part_sums` in place of the output.
template <typename T, int Width>
__global__ void __launch_bounds__(kThreads)
    write_output(Aggregation<Working<T>> p, int lanes, const T* value, T* output,
                 Working<T>* part_sums) {
  using A = Working<T>;
  using Row = Pack<T, Width>;
  const bool is_valid = load_levels(p);
  const unsigned channel = (blockIdx.y * lanes + threadIdx.x % lanes) * Width;
  const bool has_channels = channel < p.row_stride;
  const unsigned group = has_channels ? channel / p.by_channels : 0;
  value += p.image_offset() + channel;
  A sums[Width] = {};
  if (is_valid) {
    for_each_sample(p, lanes, [&](const LanePoint<A>& sample, const A* weights) {
      Row rows[kCorners];
      CornerOffsets::of<RowLayout<Width, kWarpSize>>(p, sample).load(p, value, has_channels, rows);
      const A weight = __ldg(weights + group);
      for (int c = 0; c < kCorners; ++c) {
        const A factor =
            weight * attention::bilinear_weight(c, sample.cell.frac_y, sample.cell.frac_x);
        for (int i = 0; i < Width; ++i) sums[i] += factor * rows[c][i];
      }
    });
  }
  __shared__ A partial_sums[Width][kThreads];
  for (int i = 0; i < Width; ++i) partial_sums[i][threadIdx.x] = sums[i];
  __syncthreads();
  if (threadIdx.x >= lanes || !has_channels) return;
#pragma unroll 1
  for (int other = threadIdx.x + lanes; other < kThreads; other += lanes) {
    for (int i = 0; i < Width; ++i) sums[i] += partial_sums[i][other];
  }
  for (A& sum : sums) sum = is_valid ? sum : NAN;
  const int64_t offset = int64_t(blockIdx.x) * p.row_stride + channel;
  p.parts > 1 ? Pack<A, Width>::store(part_sums + offset, sums) : Row::store(output + offset, sums);
}

template <typename T>
void add_parts(const Context& context, const Working<T>* part_sums, int parts,
               const Tensor& output) {
  const int64_t channels = output.sizes[2];
  for_each(context, output.sizes[0] * output.sizes[1], channels,
           [=, target = output.data<T>()] __device__(int64_t query, int64_t channel) {
    Working<T> sum = 0;
    for (int part = 0; part < parts; ++part)
      sum += part_sums[(query * parts + part) * channels + channel];
    target[query * channels + channel] = T(sum);
  });
}

// Fills the block's places in a gradient of `width` elements a place, unless that is null.
template <typename A>
__device__ void fill_own_part(const Aggregation<A>& p, A* gradient, int64_t width, A value) {
  if (!gradient) return;
  gradient += p.query() * int64_t(p.places) * width;
#pragma unroll 1
  for (int64_t i = p.first_place() * width + threadIdx.x; i < p.last_place() * width; i += kThreads)
    gradient[i] = value;
}

// A warp takes one place, and `lanes` of its lanes take each group of channels. A point's gradient
// is linear in its corners' dot products, so each lane computes it from its own channels, and the
// shuffles add the results. Either gradient may be null.
template <typename T, int Width>
__global__ void __launch_bounds__(kThreads)
    write_point_gradients(Aggregation<Working<T>> p, int lanes, const T* value,
                          const Working<T>* grad, Working<T>* grad_locations,
                          Working<T>* grad_weights) {
  using A = Working<T>;
  const bool is_valid = load_levels(p);
  // The barriers of for_each_list order these stores before those of the places that are seen.
  fill_own_part<A>(p, grad_locations, 2, is_valid ? 0 : NAN);
  fill_own_part<A>(p, grad_weights, int64_t(p.camera_levels) * p.heads, is_valid ? 0 : NAN);
  if (!is_valid) return;
  value += p.image_offset();
  grad += int64_t(p.query()) * p.row_stride;
  const int lane = lane_id() % lanes, lane_group = lane_id() / lanes,
            lane_groups = kWarpSize / lanes;
  for_each_list(p, [&](const Place<A>* list, int count) {
#pragma unroll 1
    for (int slot = threadIdx.x / kWarpSize; slot < count; slot += kWarps) {
      const Place<A> place = list[slot];
      A x = 0, y = 0;
#pragma unroll 1
      for (int level = 0; level < p.camera_levels; ++level) {
        const LanePoint<A> sample = place.on_level(p, level);
        const auto corners = CornerOffsets::of<RowLayout<Width, kWarpSize>>(p, sample);
        const int64_t offset = p.weights_offset(place.index, level);
#pragma unroll 1
        for (int first = 0; first < p.heads; first += lane_groups) {
          const int group = first + lane_group;
          const bool has_group = group < p.heads;
          const A weight = has_group ? __ldg(p.weights + offset + group) : 0;
          A dots[kCorners] = {};
#pragma unroll 1
          for (int i = lane * Width; has_group && i < p.channels; i += lanes * Width) {
            const int channel = group * p.channels + i;
            Pack<T, Width> rows[kCorners];
            corners.load(p, value + channel, true, rows);
            const auto upstream = Pack<A, Width>::load(grad + channel);
            for (int c = 0; c < kCorners; ++c) {
              for (int j = 0; j < Width; ++j) dots[c] += upstream[j] * rows[c][j];
            }
          }
          attention::PointGradient<A> gradient(sample.cell, sample.level.height, sample.level.width,
                                               weight, dots);
          x += gradient.x, y += gradient.y;
          for (int step = 1; step < lanes; step *= 2)
            gradient.weight += __shfl_xor_sync(kFullMask, gradient.weight, step);
          if (grad_weights && has_group && lane == 0)
            grad_weights[offset + group] = gradient.weight;
        }
      }
      x = warp_reduce_sum(x), y = warp_reduce_sum(y);
      if (grad_locations && lane_id() == 0) {
        A* target = grad_locations + 2 * (int64_t(p.query()) * p.places + place.index);
        target[0] = x, target[1] = y;
      }
    }
  });
}

// Adds one sample's share of `grad` to its corners, Width channels to an atomic.
template <int Width>
__device__ __forceinline__ void scatter_sample(const Aggregation<float>& p, int lanes,
                                               const LanePoint<float>& sample, const float* weights,
                                               const float* grad, float* grad_value) {
#pragma unroll 1
  for (unsigned channel = (threadIdx.x & lanes - 1) * Width; channel < p.row_stride;
       channel += lanes * Width) {
    const float weight = __ldg(weights + channel / p.by_channels);
    const auto upstream = Pack<float, Width>::load(grad + channel);
#pragma unroll
    for (int c = 0; c < kCorners; ++c) {
      if (!sample.cell.has_corner(c, sample.level.height, sample.level.width)) continue;
      const float factor =
          weight * attention::bilinear_weight(c, sample.cell.frac_y, sample.cell.frac_x);
      float terms[Width];
      for (int i = 0; i < Width; ++i) terms[i] = factor * upstream[i];
      atomic_add(grad_value + corner_pixel(sample.level, sample.cell, c) * p.row_stride + channel,
                 terms);
    }
  }
}

// Adds to grad_value with atomics. Before Hopper there are no vector atomics, and consecutive
// lanes take consecutive channels so that an instruction touches as few sectors as possible.
__global__ void __launch_bounds__(kThreads)
    add_value_gradient(Aggregation<float> p, int lanes, const float* grad, float* grad_value) {
  if (!load_levels(p)) return fill_with_nan(p, grad_value);
  grad += int64_t(p.query()) * p.row_stride;
  grad_value += p.image_offset();
  for_each_sample(p, lanes, [&](const LanePoint<float>& sample, const float* weights) {
#if __CUDA_ARCH__ >= 900
    if (p.channels % 4 == 0) return scatter_sample<4>(p, lanes, sample, weights, grad, grad_value);
#endif
    scatter_sample<1>(p, lanes, sample, weights, grad, grad_value);
  });
}

// The corners of all samples, as the terms of deterministic_sum. They count through (N, Q, P, K, L,
// corner). The level table is not yet checked, but that sum drops a term whose row is out of range.
template <typename A>
struct CornerTerms {
  Aggregation<A> p;
  const A* grad;
  FastDivisor by_places{p.places}, by_levels{p.levels};

  __device__ Cell<A> cell_of(unsigned sample, Level& level) const {
    const A* location = p.locations + 2 * (sample / p.by_camera_levels);
    const A x = __ldg(location), y = __ldg(location + 1);
    level = attention::is_seen(x, y) ? p.table[sample % by_levels] : Level{};
    return Cell<A>(x, y, level.height, level.width);
  }
  __device__ unsigned query_of(unsigned sample) const {
    return sample / p.by_camera_levels / by_places;
  }

  __device__ int64_t group(unsigned term) const {
    Level level;
    const Cell<A> cell = cell_of(term / kCorners, level);
    if (!cell.has_corner(term % kCorners, level.height, level.width)) return -1;
    const int64_t image = query_of(term / kCorners) / p.queries;
    return image * p.pixels + corner_pixel(level, cell, term % kCorners);
  }

  __device__ A value(unsigned term, unsigned channel) const {
    Level level;
    const unsigned sample = term / kCorners;
    const Cell<A> cell = cell_of(sample, level);
    return attention::bilinear_weight(term % kCorners, cell.frac_y, cell.frac_x) *
           __ldg(p.weights + int64_t(sample) * p.heads + channel / p.by_channels) *
           __ldg(grad + int64_t(query_of(sample)) * p.row_stride + channel);
  }
};

template <typename A>
__global__ void __launch_bounds__(kThreads) report_invalid_levels(Problem p, A* grad_value) {
  if (!load_levels(p)) fill_with_nan(p, grad_value);
}

}  // namespace aggregation

namespace {

using aggregation::Aggregation;
using aggregation::lanes_for;

// Computes output (N, Q, C) from value (N, S, C), the table of K * L levels, locations (N, Q, P, K,
// 2) and weights (N, Q, P, K, L, G). All but the table are contiguous.
CVOPS_KERNEL(aggregation_forward, const Context& context, Arg<kFloat, 3> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kWorking, 5> locations,
             Arg<kWorking, 6> weights, Arg<kSame, 3> output) {
  dispatch_pack_width(value.dtype, value.sizes[2] / weights.sizes[5],
                      {value.address, output.address}, [&](auto stored, auto width) {
    using T = decltype(stored);
    const Aggregation<Working<T>> p(context, value, shapes, starts, locations, weights);
    const int packs = value.sizes[2] / width, lanes = lanes_for(packs);
    Grid grid = p.grid();
    grid.slices = ceil_div(packs, lanes);
    Tensor part_sums = Tensor::dense(locations.dtype, {grid.blocks, value.sizes[2]});
    if (p.parts > 1) context.allocate({&part_sums});
    launch(context, aggregation::write_output<T, decltype(width)::value>, grid, p, lanes,
           value.data<T>(), output.data<T>(), part_sums.data<Working<T>>());
    if (p.parts > 1)
      aggregation::add_parts<T>(context, part_sums.data<Working<T>>(), p.parts, output);
  });
}

// Computes the gradients of the locations and weights from grad (N, Q, C).
CVOPS_KERNEL(aggregation_point_gradients, const Context& context, Arg<kFloat, 3> value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kWorking, 5> locations,
             Arg<kWorking, 6> weights, Arg<kWorking, 3> grad,
             OptionalArg<kWorking, 5> grad_locations, OptionalArg<kWorking, 6> grad_weights) {
  dispatch_pack_width(value.dtype, value.sizes[2] / weights.sizes[5], {value.address, grad.address},
                      [&](auto stored, auto width) {
    using T = decltype(stored);
    using A = Working<T>;
    const Aggregation<A> p(context, value, shapes, starts, locations, weights);
    launch(context, aggregation::write_point_gradients<T, decltype(width)::value>, p.grid(), p,
           lanes_for(p.channels / width), value.data<T>(), grad.data<A>(), grad_locations.data<A>(),
           grad_weights.data<A>());
  });
}

// Computes grad_value (N, S, C) from grad (N, Q, C). Both are aligned to 16 bytes if 4 divides C.
// In a fixed order, the batch must have fewer than 2^31 corners.
CVOPS_KERNEL(aggregation_value_gradient, const Context& context, Arg<kFloat32Or64, 3> grad_value,
             Arg<kInt64, 2> shapes, Arg<kInt64, 1> starts, Arg<kSame, 5> locations,
             Arg<kSame, 6> weights, Arg<kSame, 3> grad, bool deterministic) {
  if (grad_value.numel() == 0) return;
  fill_with_zeros(context, grad_value);
  const int64_t corners = kCorners * (weights.numel() / weights.sizes[5]);
  if (corners == 0) return;
  if (!needs_fixed_order(deterministic, grad.dtype, corners)) {
    const Aggregation<float> p(context, grad_value, shapes, starts, locations, weights);
    return launch(context, aggregation::add_value_gradient, p.grid(), p,
                  lanes_for(ceil_div(grad.sizes[2], 2)), grad.data<float>(),
                  grad_value.data<float>());
  }
  dispatch_working_type(grad.dtype, [&](auto number) {
    using A = decltype(number);
    const Aggregation<A> p(context, grad_value, shapes, starts, locations, weights);
    deterministic_sum(context, aggregation::CornerTerms<A>{p, grad.data<A>()}, corners,
                      grad_value.data<A>(), p.batch * p.pixels, p.row_stride);
    launch(context, aggregation::report_invalid_levels<A>,
           {sm_count(context), aggregation::kThreads, p.shared_bytes()}, Problem(p),
           grad_value.data<A>());
  });
}

}  // namespace
}  // namespace cvops::cuda
