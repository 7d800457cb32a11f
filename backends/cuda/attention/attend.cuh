// Deformable attention's result, and the gradients of its locations and weights. The lanes of a
// group each locate one point, and then read the rows of all those points together.
#pragma once

#include "cuda/attention/walk.cuh"

namespace cvops::cuda::attending {

// Where a point's four rows are, in two words that are cheap to pass between lanes.
struct Corners {
  unsigned top_left;        // in packs, from the head's first row
  unsigned width_and_mask;  // a low bit for each corner that is on the map

  template <typename Layout, typename A>
  __device__ static Corners of(const Problem& p, const Round<A>& round) {
    const auto [height, width, start] = round.level;
    unsigned word = unsigned(width) << kCorners;
    for (int c = 0; c < kCorners; ++c) word |= round.cell.has(c, height, width) << c;
    return {(start + round.cell.row * width + round.cell.column) * (p.row_stride / Layout::kWidth),
            word};
  }

  template <typename Layout>
  __device__ __forceinline__ Corners from_lane(int lane) const {
    return {Layout::from_lane(top_left, lane), Layout::from_lane(width_and_mask, lane)};
  }

  // Corners off the map read as zeros, and so does everything for a lane beyond the last channel.
  template <typename T, int Width>
  __device__ __forceinline__ void load(const Problem& p, const T* first, bool in_row,
                                       Pack<T, Width> (&rows)[kCorners]) const {
    using Row = Pack<T, Width>;
    const unsigned step = p.row_stride / Width;
    const unsigned bottom_left = top_left + (width_and_mask >> kCorners) * step;
    const unsigned mask = in_row ? width_and_mask : 0;
    for (int c = 0; c < kCorners; ++c) {
      const unsigned place = (c / 2 ? bottom_left : top_left) + c % 2 * step;
      rows[c] = Row::load_if(mask & 1 << c, Row::at(first, place));
    }
  }
};

// sums += weight * sample. `top` and `bottom` are the weight's parts in the two rows of pixels.
template <typename Row, int Width>
__device__ __forceinline__ void add_sample(const Row (&rows)[kCorners], float across, float top,
                                           float bottom, float (&sums)[Width]) {
  for (int c = 0; c < kCorners; ++c) {
    const float factor = (c / 2 ? bottom : top) * (c % 2 ? across : 1 - across);
    for (int i = 0; i < Width; ++i) sums[i] += factor * rows[c][i];
  }
}

// Calls body(lane) for the lanes that have one of the `remaining` points, and perhaps for more.
template <typename Layout, typename Body>
__device__ __forceinline__ void for_each_lane(int remaining, Body body) {
#pragma unroll
  for (int lane = 0; lane < Layout::kLanes; ++lane) {
    // In a long round, this also keeps more loads from moving ahead than there are registers.
    if (Layout::kLanes > 4 && lane % 2 == 0 && lane >= remaining) break;
    body(lane);
  }
}

template <typename Layout, typename T, typename A>
__device__ __forceinline__ void add_by_shuffles(const Problem& p, const Round<A>& round,
                                                const T* value, bool in_row,
                                                A (&sums)[Layout::kWidth]) {
  const Corners corners = Corners::of<Layout>(p, round);
  for_each_lane<Layout>(p.points_per_query - round.first, [&](int lane) {
    Pack<T, Layout::kWidth> rows[kCorners];
    corners.from_lane<Layout>(lane).load(p, value, in_row, rows);
    const A across = Layout::from_lane(round.cell.across, lane);
    if constexpr (std::is_same_v<A, double>) {
      // float64 is for checking, so it rounds step by step as plain PyTorch does.
      const A down = Layout::from_lane(round.cell.down, lane);
      A sample = 0;
      for (int c = 0; c < kCorners; ++c) {
        sample += rounded_product(attention::share(c, down, across), rows[c][0]);
      }
      sums[0] += rounded_product(Layout::from_lane(round.weight, lane), sample);
    } else {
      const A top = Layout::from_lane(round.weight * (1 - round.cell.down), lane);
      const A bottom = Layout::from_lane(round.weight * round.cell.down, lane);
      add_sample(rows, across, top, bottom, sums);
    }
  });
}

// Long float32 rows are bound by L1, in which shuffles take turns with loads. One wide read of
// shared memory stands for four of them.
template <typename Layout>
__device__ __forceinline__ void add_by_shared_memory(const Problem& p, const Round<float>& round,
                                                     const float* value, bool in_row,
                                                     float (&sums)[Layout::kWidth]) {
  struct alignas(16) Located {
    Corners corners;
    float top, bottom;
  };
  __shared__ Located of_threads[kWalkThreads];
  const Located own{Corners::of<Layout>(p, round), round.weight * (1 - round.cell.down),
                    round.weight * round.cell.down};
  __syncwarp();
  of_threads[threadIdx.x] = own;
  __syncwarp();
  for_each_lane<Layout>(p.points_per_query - round.first, [&](int lane) {
    const Located point = of_threads[threadIdx.x - Layout::lane() + lane];
    Pack<float, Layout::kWidth> rows[kCorners];
    const float across = Layout::from_lane(round.cell.across, lane);
    point.corners.load(p, value, in_row, rows);
    add_sample(rows, across, point.top, point.bottom, sums);
  });
}

// blockIdx.y picks the channels, for rows longer than a group covers.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kWalkThreads, 1)
    attend(Problem p, Schedule schedule, const T* value, Points<T> points, T* output) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const Walk<Layout, T> walk(p, schedule, points);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool in_row = channel < p.channels;
  value += walk.value_offset() + channel;
  output += walk.image_offset(p.channels);
  A sums[Layout::kWidth] = {};
  constexpr bool kBoundByL1 = std::is_same_v<T, float> && Layout::kLanes == 8;
  walk.template for_each_round<kBoundByL1>([&](const Round<A>& round) {
    if constexpr (kBoundByL1) {
      add_by_shared_memory<Layout>(p, round, value, in_row, sums);
    } else {
      add_by_shuffles<Layout>(p, round, value, in_row, sums);
    }
    if (p.points_per_query - round.first > Layout::kLanes) return;  // the query has more rounds
    for (A& sum : sums) sum = walk.valid ? sum : NAN;
    if (round.active && in_row) Row::store(output + (round.row * p.channels + channel), sums);
    for (A& sum : sums) sum = 0;
  });
}

template <typename A>
struct Dots {
  A of[kCorners] = {};
};

// Every lane has a part of the dots of each of Span points. Sums the parts so that lane i ends with
// point i's: at each step two lanes swap the halves that the other will own. That takes Span - 1
// shuffles a corner, where summing each point alone would take Span * log2(Span).
template <int Span, typename PartOf>
__device__ __forceinline__ auto sum_to_owners(int first, PartOf part_of) {
  if constexpr (Span == 1) {
    return part_of(first);
  } else {
    auto dots = sum_to_owners<Span / 2>(first, part_of);
    const auto upper = sum_to_owners<Span / 2>(first + Span / 2, part_of);
    const bool owns_upper = threadIdx.x & Span / 2;
    for (int c = 0; c < kCorners; ++c) {
      const auto kept = owns_upper ? upper.of[c] : dots.of[c];
      const auto given = owns_upper ? dots.of[c] : upper.of[c];
      dots.of[c] = kept + __shfl_xor_sync(kWholeWarp, given, Span / 2);
    }
    return dots;
  }
}

// Either gradient may be absent.
template <typename T, typename Layout>
__global__ void __launch_bounds__(kWalkThreads, 1)
    differentiate_points(Problem p, Schedule schedule, const T* value, Points<T> points,
                         const T* grad_output, Points<T> gradients) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const Walk<Layout, T> walk(p, schedule, points);
  value += walk.value_offset();
  grad_output += walk.image_offset(p.channels);
  walk.for_each_round([&](const Round<A>& round) {
    const Corners corners = Corners::of<Layout>(p, round);
    Dots<A> dots;
#pragma unroll 1
    for (int base = 0; base < p.channels; base += Layout::kChannels) {
      const int channel = base + Layout::lane() * Layout::kWidth;
      const bool in_row = channel < p.channels;
      const Row grad = Row::load_if(in_row, grad_output + (round.row * p.channels + channel));
      const Dots<A> more = sum_to_owners<Layout::kLanes>(0, [&](int lane) {
        Row rows[kCorners];
        corners.from_lane<Layout>(lane).load(p, value + channel, in_row, rows);
        Dots<A> part;
        for (int c = 0; c < kCorners; ++c) {
          for (int i = 0; i < Layout::kWidth; ++i) part.of[c] += grad[i] * rows[c][i];
        }
        return part;
      });
      for (int c = 0; c < kCorners; ++c) dots.of[c] += more.of[c];
    }
    const int point = round.first + Layout::lane();
    if (!round.active || point >= p.points_per_query) return;
    const int64_t i =
        walk.image_offset(p.points_per_query) + (round.row * p.points_per_query + point);
    const attention::PointGradient<A> gradient(round.cell, round.level.height, round.level.width,
                                               round.weight, dots.of);
    if (gradients.locations) {
      gradients.locations.set(2 * i, walk.valid ? gradient.x : NAN);
      gradients.locations.set(2 * i + 1, walk.valid ? gradient.y : NAN);
    }
    if (gradients.weights) gradients.weights.set(i, walk.valid ? gradient.weight : NAN);
  });
}

// Calls body(T, Layout, schedule, grid) for these tensors.
template <typename Body>
void with_variant(const Context& context, const Problem& p, const Tensor& value, const Tensor& rows,
                  Body body) {
  if (p.batch == 0 || p.queries == 0 || p.heads == 0) return;
  with_float_type(value.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_row_layout<T>(p.channels, {value.address, rows.address}, [&](auto layout) {
      const Schedule s = make_schedule<T, decltype(layout)>(context, p);
      body(feature, layout, s, Grid{s.blocks(p), kWalkThreads, p.shared_bytes()});
    });
  });
}

inline void write_result(const Context& context, const Inputs& in, const Tensor& output) {
  const Problem p(in);
  with_variant(context, p, in.value, output,
               [&](auto feature, auto layout, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    grid.slices = ceil_div(p.channels, decltype(layout)::kChannels);
    launch(context, attend<T, decltype(layout)>, grid, p, schedule, in.value.data<T>(),
           Points<T>::of(in.locations, in.weights), output.data<T>());
  });
}

inline void write_point_gradients(const Context& context, const Inputs& in, const Tensor& grad,
                                  const Tensor& grad_locations, const Tensor& grad_weights) {
  const Problem p(in);
  with_variant(context, p, in.value, grad,
               [&](auto feature, auto layout, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    launch(context, differentiate_points<T, decltype(layout)>, grid, p, schedule,
           in.value.data<T>(), Points<T>::of(in.locations, in.weights), grad.data<T>(),
           Points<T>::of(grad_locations, grad_weights));
  });
}

}  // namespace cvops::cuda::attending
