// Sampling by any distance: of wide rows, in float64, or from a matrix. A pick visits every point.
#pragma once

#include "cuda/core/copy.h"
#include "cuda/points/candidate.cuh"

namespace cvops::cuda::any {

template <typename A>
struct Coordinates {
  using Number = A;
  const A *rows, *planes;
  int64_t columns, plane_stride, count;

  // Where each thread has one point, and there is room, the block keeps them in shared memory.
  size_t bytes_to_keep(int threads, int team) const {
    const size_t bytes = threads * columns * sizeof(A);
    return count <= threads * team && bytes <= 40 * 1024 ? bytes : 0;
  }
  __device__ void keep(int64_t cloud, int64_t point) {
    extern __shared__ uint4 memory[];
    A* own = reinterpret_cast<A*>(memory) + threadIdx.x;
    for (int64_t c = 0; c < columns && point < count; ++c)
      own[c * blockDim.x] = planes[c * plane_stride + cloud * count + point];
    planes = own - (cloud * count + point), plane_stride = blockDim.x;
  }

  __device__ A at_first(int64_t cloud, int64_t point) const {
    bool is_finite = true;
    for (int64_t c = 0; c < columns; ++c)
      is_finite &= isfinite(planes[c * plane_stride + cloud * count + point]);
    return is_finite ? INFINITY : 0;
  }

  // The block fetches the pick's row at once, where each thread would wait for it piece by piece.
  __device__ __forceinline__ const A* row_of(int64_t cloud, int pick) const {
    constexpr int kLongest = 512;
    __shared__ A staged[kLongest];
    const A* row = rows + (cloud * count + pick) * columns;
    if (columns > kLongest) return row;
    for (int c = threadIdx.x; c < columns; c += blockDim.x) staged[c] = row[c];
    __syncthreads();
    return staged;
  }
  __device__ __forceinline__ A distance(const A* row, int64_t cloud, int64_t point) const {
    constexpr int kAtOnce = 16;
    const A* own = planes + cloud * count + point;
    A sum = 0;
    int64_t left = columns;
    CVOPS_ROLLED for (; left >= kAtOnce; left -= kAtOnce, row += kAtOnce) {
      A differences[kAtOnce];
      for (int c = 0; c < kAtOnce; ++c, own += plane_stride) differences[c] = *own - row[c];
      for (const A difference : differences) sum += squared(difference);
    }
#pragma unroll 4
    for (int c = 0; c < left; ++c, own += plane_stride) sum += squared(*own - row[c]);
    return sum;
  }
  __device__ __forceinline__ static Bits<A> ordered(A square) { return bits_of(square); }
};

template <typename T>
struct Matrix {
  using Number = Working<T>;
  const T* distances;
  int64_t count;

  size_t bytes_to_keep(int, int) const { return 0; }
  __device__ void keep(int64_t, int64_t) {}
  __device__ Number at_first(int64_t, int64_t) const { return INFINITY; }
  __device__ const T* row_of(int64_t cloud, int pick) const {
    return distances + (cloud * count + pick) * count;
  }
  __device__ Number distance(const T* row, int64_t, int64_t point) const {
    return Number(__ldg(row + point));
  }
  // These may be negative. Adding 0 makes the two zeros one.
  __device__ static Bits<Number> ordered(Number distance) {
    constexpr Bits<Number> kSign = ~(~Bits<Number>(0) >> 1);
    const Bits<Number> bits = bits_of(distance + 0);
    return bits & kSign ? ~bits : bits | kSign;
  }
};

// Blocks that share a cloud post their candidates, and read everyone's. A post carries a stamp
// beside its 62 bits, so it needs no fence. Even and odd picks have boards of their own.
__device__ __forceinline__ unsigned best_of_team(Candidate<float> own, int team, int pick,
                                                 volatile uint64_t* boards) {
  __shared__ unsigned best_rank;
  if (threadIdx.x < kWarpSize) {
    volatile uint64_t* board = boards + (blockIdx.x / team * 2 + pick % 2) * team;
    const uint64_t stamp = pick % 3 + 1;
    if (threadIdx.x == 0)
      board[blockIdx.x % team] = stamp << 62 | uint64_t(own.distance) << 31 | own.rank;
    uint64_t post;
    do post = board[min(lane_id(), team - 1)];
    while (ballot(post >> 62 != stamp));
    own = {unsigned(post >> 31) & INT_MAX, unsigned(post) & INT_MAX};
    if (lane_id() == own.best_lane()) best_rank = own.rank;
  }
  __syncthreads();
  return best_rank;
}

// A thread keeps the distances of its first few points in registers, and the rest in `spilled`.
template <typename Source, typename A = typename Source::Number>
__global__ __launch_bounds__(1024) void sample(Source source, bool keeps, Preference preference,
                                               A* spilled, int* picks, int wanted, int team,
                                               uint64_t* boards) {
  constexpr int kHeld = std::is_same_v<Source, Coordinates<A>> ? 1 : 4;
  __shared__ Bits<A> distances[2][kWarpSize];
  __shared__ unsigned ranks[2][kWarpSize];
  const int64_t cloud = blockIdx.x / team;
  const unsigned first = blockIdx.x % team * blockDim.x + threadIdx.x, step = team * blockDim.x;
  spilled += cloud * source.count, picks += cloud * wanted;
  if (keeps) source.keep(cloud, first);
  A held[kHeld];
  const auto for_each_point = [&](auto body) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (first + k * step < source.count) body(first + k * step, held[k]);
    }
    CVOPS_ROLLED for (unsigned i = first + kHeld * step; i < source.count; i += step)
        body(i, spilled[i]);
  };
  for_each_point([&](unsigned i, A& nearest) { nearest = source.at_first(cloud, i); });
  for (int pick = 0, latest = 0;;) {
    if (first == 0) picks[pick] = latest;
    if (++pick == wanted) return;
    const auto* row = source.row_of(cloud, latest);
    Candidate<A> best;
    for_each_point([&](unsigned i, A& nearest) {
      A least = nearest;
      if (const A distance = source.distance(row, cloud, i); distance < least)
        nearest = least = distance;
      const Candidate<A> own{Source::ordered(least), preference.rank_of(i)};
      if (own.beats(best)) best = own;
    });
    if (lane_id() == best.best_lane()) {
      distances[pick % 2][threadIdx.x / kWarpSize] = best.distance;
      ranks[pick % 2][threadIdx.x / kWarpSize] = best.rank;
    }
    __syncthreads();
    best = {};
    if (lane_id() < blockDim.x / kWarpSize)
      best = {distances[pick % 2][lane_id()], ranks[pick % 2][lane_id()]};
    best = best.of_lane(best.best_lane());
    if constexpr (std::is_same_v<Source, Coordinates<float>>) {
      if (team > 1) best.rank = best_of_team(best, team, pick, boards);
    }
    latest = preference.index_of(best.rank);
  }
}

template <typename Source>
void run(const Context& context, Source source, const Tensor& picks, int team = 1) {
  using A = typename Source::Number;
  const int64_t clouds = picks.sizes[0];
  Tensor spilled = Tensor::dense(Dtype::uint8, {clouds * source.count * int(sizeof(A))});
  Tensor boards = Tensor::dense(Dtype::int64, {team > 1 ? clouds : 0, 2, team});
  context.allocate({&spilled, &boards});
  fill_with_zeros(context, boards);
  const int threads = std::min<int64_t>(ceil_div(source.count, team * kWarpSize) * kWarpSize, 1024);
  const size_t kept = source.bytes_to_keep(threads, team);
  launch(context, sample<Source>, {clouds * team, threads, kept, 1, team > 1}, source, kept > 0,
         Preference(source.count), spilled.data<A>(), picks.data<int>(), int(picks.sizes[1]), team,
         boards.data<uint64_t>());
}

// How many blocks share a cloud. A meeting takes as long as one block takes over this many values.
inline int team_for(const Context& context, const Tensor& cloud) {
  constexpr int64_t kValuesAMeeting = 1 << 15;
  const int64_t values = cloud.sizes[1] * cloud.sizes[2];
  if (cloud.dtype != Dtype::float32 || values < 2 * kValuesAMeeting) return 1;
  const int64_t most =
      std::min(sm_count(context) / cloud.sizes[0], ceil_div(cloud.sizes[1], kWarpSize));
  return std::clamp<int64_t>(most, 1, kWarpSize);
}

}  // namespace cvops::cuda::any
