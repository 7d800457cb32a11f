// Deformable attention's result, and the gradients of its locations and weights. The lanes of a
// group each locate one point, and then read the rows of all those points together.
#include "cuda/attention_walk.cuh"

namespace cvops::cuda {
namespace {

// A point's top left pixel, with a low bit for each corner that is on the map.
template <typename A>
__device__ __forceinline__ int corners_of(const Round<A>& round) {
  const auto [height, width, start] = round.level;
  int corners = (start + round.cell.row * width + round.cell.column) * (1 << kCorners);
  for (int c = 0; c < kCorners; ++c) corners |= round.cell.has(c, height, width) << c;
  return corners;
}

// Loads the rows of each lane's point in turn. Corners off the map read as zeros, and so does
// everything for a lane beyond the last channel.
template <typename T, typename Layout>
class RowReader {
 public:
  using Row = Pack<T, Layout::kWidth>;

  __device__ RowReader(const Problem& p, const T* first, bool in_row, Level own)
      : first_(first),
        step_(p.row_stride / Layout::kWidth),
        own_row_step_(own.width * step_),
        in_row_(in_row),
        levels_come_in_fours_(p.points % 4 == 0) {}

  __device__ __forceinline__ void load(int lane, int corners, Row (&rows)[kCorners]) {
    if (lane % 4 == 0 || !levels_come_in_fours_) row_step_ = Layout::from_lane(own_row_step_, lane);
    const unsigned top = (corners >> kCorners) * step_, bottom = top + row_step_;
    const unsigned mask = in_row_ ? corners : 0;
    for (int c = 0; c < kCorners; ++c) {
      rows[c] =
          Row::load_if(mask & 1 << c, Row::at(first_, (c / 2 ? bottom : top) + c % 2 * step_));
    }
  }

 private:
  const T* first_;
  unsigned step_, own_row_step_, row_step_;  // in packs
  bool in_row_, levels_come_in_fours_;
};

// sums += weight * sample, for the first `count` points of a round. Shuffles take turns with loads
// in L1, which is the limit, so the points pass through shared memory in half as many turns.
template <typename T, typename Layout>
__device__ __forceinline__ void add_round(const Round<float>& round, int count,
                                          RowReader<T, Layout> reader,
                                          float (&sums)[Layout::kWidth]) {
  struct alignas(16) Sample {
    int corners;
    float across, top, bottom;
  };
  __shared__ Sample samples[kWalkThreads];
  const float down = round.cell.down;
  __syncwarp();
  samples[threadIdx.x] = {corners_of(round), round.cell.across, round.weight * (1 - down),
                          round.weight * down};
  __syncwarp();
#pragma unroll
  for (int lane = 0; lane < Layout::kLanes; ++lane) {
    // In a long round, this also keeps more loads from moving ahead than there are registers.
    if (Layout::kLanes > 4 && lane % 2 == 0 && lane >= count) break;
    const Sample sample = samples[threadIdx.x - Layout::lane() + lane];
    Pack<T, Layout::kWidth> rows[kCorners];
    reader.load(lane, sample.corners, rows);
    for (int c = 0; c < kCorners; ++c) {
      const float factor =
          (c / 2 ? sample.bottom : sample.top) * (c % 2 ? sample.across : 1 - sample.across);
      for (int i = 0; i < Layout::kWidth; ++i) sums[i] += factor * rows[c][i];
    }
  }
}

// float64 is for checking, so it rounds step by step as plain PyTorch does.
template <typename Layout>
__device__ __forceinline__ void add_round(const Round<double>& round, int count,
                                          RowReader<double, Layout> reader, double (&sums)[1]) {
  for (int lane = 0; lane < min(count, Layout::kLanes); ++lane) {
    Pack<double, 1> rows[kCorners];
    reader.load(lane, Layout::from_lane(corners_of(round), lane), rows);
    const double across = Layout::from_lane(round.cell.across, lane);
    const double down = Layout::from_lane(round.cell.down, lane);
    double sample = 0;
    for (int c = 0; c < kCorners; ++c)
      sample += rounded_product(attention::share(c, down, across), rows[c][0]);
    sums[0] += rounded_product(Layout::from_lane(round.weight, lane), sample);
  }
}

// blockIdx.y picks the channels, for rows longer than a group covers.
template <typename T, typename G, typename Layout>
__global__ void __launch_bounds__(kWalkThreads, 1)
    attend(Problem p, Schedule schedule, const T* value, Points<G> points, T* output) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const Walk<Layout, G> walk(p, schedule, points);
  const int channel = blockIdx.y * Layout::kChannels + Layout::lane() * Layout::kWidth;
  const bool in_row = channel < p.channels;
  value += walk.value_offset() + channel;
  output += walk.image_offset(p.channels);
  A sums[Layout::kWidth] = {};
  walk.template for_each_round<A>([&](const Round<A>& round) {
    const int remaining = p.points_per_query - round.first;
    add_round(round, remaining, RowReader<T, Layout>(p, value, in_row, round.level), sums);
    if (remaining > Layout::kLanes) return;  // the query has more rounds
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

// Either gradient may be null.
template <typename T, typename G, typename Layout>
__global__ void __launch_bounds__(kWalkThreads, 1)
    differentiate_points(Problem p, Schedule schedule, const T* value, Points<G> points,
                         const T* grad_output, G* grad_locations, G* grad_weights) {
  using A = Working<T>;
  using Row = Pack<T, Layout::kWidth>;
  const Walk<Layout, G> walk(p, schedule, points);
  value += walk.value_offset();
  grad_output += walk.image_offset(p.channels);
  walk.template for_each_round<A>([&](const Round<A>& round) {
    const int corners = corners_of(round);
    Dots<A> dots;
#pragma unroll 1
    for (int base = 0; base < p.channels; base += Layout::kChannels) {
      const int channel = base + Layout::lane() * Layout::kWidth;
      const bool in_row = channel < p.channels;
      const Row grad = Row::load_if(in_row, grad_output + (round.row * p.channels + channel));
      RowReader<T, Layout> reader(p, value + channel, in_row, round.level);
      const Dots<A> more = sum_to_owners<Layout::kLanes>(0, [&](int lane) {
        Row rows[kCorners];
        reader.load(lane, Layout::from_lane(corners, lane), rows);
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
    if (grad_locations) {
      grad_locations[2 * i] = G(walk.valid ? gradient.x : NAN);
      grad_locations[2 * i + 1] = G(walk.valid ? gradient.y : NAN);
    }
    if (grad_weights) grad_weights[i] = G(walk.valid ? gradient.weight : NAN);
  });
}

// Calls body(T, G, Layout, schedule, grid) for these tensors.
template <typename Body>
void with_variant(const Context& context, const Problem& p, const Tensor& value,
                  const Tensor& locations, const Tensor& rows, Body body) {
  if (p.batch == 0 || p.queries == 0 || p.heads == 0) return;
  with_float_type(value.dtype, [&](auto feature) {
    using T = decltype(feature);
    with_geometry_type<T>(locations.dtype, [&](auto geometry) {
      with_row_layout<T>(p.channels, {value.address, rows.address}, [&](auto layout) {
        const Schedule s = make_schedule<T, decltype(layout)>(context, p);
        body(feature, geometry, layout, s, Grid{s.blocks(p), kWalkThreads, p.shared_bytes()});
      });
    });
  });
}

void ms_deform_attn_forward(const Context& context, const Tensor& value, const Tensor& shapes,
                            const Tensor& starts, const Tensor& locations, const Tensor& weights,
                            const Tensor& output) {
  const Problem p(value, shapes, starts, locations);
  with_variant(context, p, value, locations, output,
               [&](auto feature, auto geometry, auto layout, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    using G = decltype(geometry);
    grid.slices = ceil_div(p.channels, decltype(layout)::kChannels);
    launch(context, attend<T, G, decltype(layout)>, grid, p, schedule, value.data<T>(),
           Points<G>::of(locations, weights), output.data<T>());
  });
}
CVOPS_KERNEL(ms_deform_attn_forward);

void ms_deform_attn_point_gradients(const Context& context, const Tensor& value,
                                    const Tensor& shapes, const Tensor& starts,
                                    const Tensor& locations, const Tensor& weights,
                                    const Tensor& grad_output, const Tensor& grad_locations,
                                    const Tensor& grad_weights) {
  const Problem p(value, shapes, starts, locations);
  with_variant(context, p, value, locations, grad_output,
               [&](auto feature, auto geometry, auto layout, Schedule schedule, Grid grid) {
    using T = decltype(feature);
    using G = decltype(geometry);
    launch(context, differentiate_points<T, G, decltype(layout)>, grid, p, schedule,
           value.data<T>(), Points<G>::of(locations, weights), grad_output.data<T>(),
           grad_locations.data<G>(), grad_weights.data<G>());
  });
}
CVOPS_KERNEL(ms_deform_attn_point_gradients);

}  // namespace
}  // namespace cvops::cuda
