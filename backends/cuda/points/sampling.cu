// Farthest point sampling. Each pick waits for the one before, so the kernels keep that chain
// short: a warp's best is one instruction, and a block's is one barrier more.
#include "cuda/points/curve.cuh"

namespace cvops::cuda {
namespace {

// mmcv's order among ties: by the reversed low bits of the index, and then by the rest.
class Preference {
 public:
  explicit Preference(int64_t count) : bits_(std::min(bits_for(count) - 1, kMostBits)) {}
  __device__ __forceinline__ unsigned rank_of(unsigned index) const {
    return __brev(index & ((1u << bits_) - 1)) >> 1 | index >> bits_;
  }
  __device__ __forceinline__ unsigned index_of(unsigned rank) const {
    return (__brev(rank << 1) & ((1u << kMostBits) - 1)) | (rank & (~0u >> (kMostBits + 1)))
                                                               << bits_;
  }

 private:
  static constexpr int kMostBits = 10;
  int bits_;
};

template <typename A>
struct Candidate {
  Bits<A> distance = 0;
  unsigned rank = ~0u >> 1;  // the last of 31 bits

  __device__ __forceinline__ bool beats(const Candidate& other) const {
    return distance > other.distance || (distance == other.distance && rank < other.rank);
  }
  __device__ __forceinline__ Candidate of_lane(int lane) const {
    return {from_lane(distance, lane), from_lane(rank, lane)};
  }
  __device__ __forceinline__ int best_lane() const {
    const bool is_farthest = distance == greatest_in_warp(distance);
    unsigned lanes = lanes_where(is_farthest);
    if (lanes & (lanes - 1))
      lanes = lanes_where(is_farthest & (rank == least_in_warp(is_farthest ? rank : ~0u)));
    return __ffs(lanes) - 1;
  }
};

// ---- Any distance, to every point at each pick

template <typename A>
struct Coordinates {
  using Number = A;
  const A *rows, *planes;
  int64_t columns, plane_stride, count;

  __device__ A at_first(int64_t cloud, int64_t point) const {
    bool is_finite = true;
    for (int64_t c = 0; c < columns; ++c)
      is_finite &= isfinite(planes[c * plane_stride + cloud * count + point]);
    return is_finite ? INFINITY : 0;
  }
  __device__ __forceinline__ void expect(int64_t cloud, int pick) const {
    for (int64_t c = threadIdx.x; c < columns; c += blockDim.x)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(rows + (cloud * count + pick) * columns + c));
  }
  __device__ __forceinline__ A between(int64_t cloud, int pick, int64_t point) const {
    const A *row = rows + (cloud * count + pick) * columns, *own = planes + cloud * count + point;
    const auto term = [&](int64_t c) {
      return squared(__ldg(own + c * plane_stride) - __ldg(row + c));
    };
    if (columns == 3) return term(0) + term(1) + term(2);
    A sum = 0;
#pragma unroll 16
    for (int64_t c = 0; c < columns; ++c) sum += term(c);
    return sum;
  }
  __device__ __forceinline__ static Bits<A> ordered(A square) { return bits_of(square); }
};

template <typename T>
struct Matrix {
  using Number = Working<T>;
  const T* distances;
  int64_t count;

  __device__ Number at_first(int64_t, int64_t) const { return INFINITY; }
  __device__ void expect(int64_t, int) const {}
  __device__ Number between(int64_t cloud, int pick, int64_t point) const {
    return Number(distances[(cloud * count + pick) * count + point]);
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
__device__ __forceinline__ Candidate<float> best_of_team(Candidate<float> own, int team, int pick,
                                                         volatile uint64_t* boards) {
  volatile uint64_t* board = boards + (blockIdx.x / team * 2 + pick % 2) * team;
  const uint64_t stamp = pick % 3 + 1;
  if (threadIdx.x == 0)
    board[blockIdx.x % team] = stamp << 62 | uint64_t(own.distance) << 31 | own.rank;
  uint64_t post;
  do post = board[min(lane_in_warp(), team - 1)];
  while (lanes_where(post >> 62 != stamp));
  own = {unsigned(post >> 31) & INT_MAX, unsigned(post) & INT_MAX};
  return own.of_lane(own.best_lane());
}

template <typename Source, typename A = typename Source::Number>
__global__ __launch_bounds__(1024) void sample_all(const Source source, Preference preference,
                                                   A* nearest, int* picks, int wanted, int team,
                                                   uint64_t* boards) {
  __shared__ Bits<A> distances[2][kWarp];
  __shared__ unsigned ranks[2][kWarp];
  const int64_t cloud = blockIdx.x / team;
  const unsigned first = blockIdx.x % team * blockDim.x + threadIdx.x, step = team * blockDim.x;
  nearest += cloud * source.count, picks += cloud * wanted;
  for (unsigned i = first; i < source.count; i += step) nearest[i] = source.at_first(cloud, i);
  for (int pick = 0, latest = 0;;) {
    if (first == 0) picks[pick] = latest;
    if (++pick == wanted) return;
    if (team > 1) source.expect(cloud, latest);
    Candidate<A> best;
    for (unsigned i = first; i < source.count; i += step) {
      const A before = nearest[i], distance = source.between(cloud, latest, i);
      if (distance < before) nearest[i] = distance;
      const Candidate<A> own{Source::ordered(distance < before ? distance : before),
                             preference.rank_of(i)};
      if (own.beats(best)) best = own;
    }
    if (lane_in_warp() == best.best_lane()) {
      distances[pick % 2][threadIdx.x / kWarp] = best.distance;
      ranks[pick % 2][threadIdx.x / kWarp] = best.rank;
    }
    __syncthreads();
    best = {};
    if (lane_in_warp() < blockDim.x / kWarp)
      best = {distances[pick % 2][lane_in_warp()], ranks[pick % 2][lane_in_warp()]};
    best = best.of_lane(best.best_lane());
    if constexpr (std::is_same_v<Source, Coordinates<float>>) {
      if (team > 1) best = best_of_team(best, team, pick, boards);
    }
    latest = preference.index_of(best.rank);
  }
}

template <typename Source>
void sample_with(const Context& context, Source source, const Tensor& picks, int team = 1) {
  using A = typename Source::Number;
  const int64_t clouds = picks.sizes[0];
  Tensor nearest = Tensor::dense(Dtype::uint8, {clouds * source.count * int(sizeof(A))});
  Tensor boards = Tensor::dense(Dtype::int64, {team > 1 ? clouds : 0, 2, team});
  context.allocate({&nearest, &boards});
  fill_with_zeros(context, boards);
  const int threads = std::min<int64_t>(ceil_div(source.count, team * kWarp) * kWarp,
                                        getenv("TUNE_ALL") ? atoi(getenv("TUNE_ALL")) : 1024);
  launch(context, sample_all<Source>, {clouds * team, threads, 0, 1, team > 1}, source,
         Preference(source.count), nearest.data<A>(), picks.data<int>(), int(picks.sizes[1]), team,
         boards.data<uint64_t>());
}

// ---- Up to three columns, to the points that a pick can bring nearer

// A thread keeps the bounds and the best point of a leaf, which is a run along the curve. Its warp
// visits the leaf when a pick is near enough. Neighbouring leaves have different warps.
__global__ __launch_bounds__(1024) void sample_leaves(const float* rows, int columns, int count,
                                                      const int* order, Preference preference,
                                                      float4* points, unsigned* ranks, int* picks,
                                                      int wanted) {
  using P = Point<float>;
  __shared__ uint2 keys[2][kWarp];
  __shared__ float4 places[2][kWarp];
  const int lane = lane_in_warp(), warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int64_t first_row = int64_t(blockIdx.x) * count;
  order += first_row, points += first_row, ranks += first_row,
      picks += int64_t(blockIdx.x) * wanted;
  const unsigned length = ceil_div<unsigned>(count, blockDim.x * kWarp) * kWarp;
  const auto first_of = [&](int owner) { return (owner * warps + warp) * length; };
  const auto end_of = [&](int owner) { return min(first_of(owner) + length, unsigned(count)); };

  // A point's fourth number is its distance to the nearest pick.
  Bounds<float> bounds;
  for (int owner = 0; owner < kWarp; ++owner) {
    Bounds<float> leaf;
    for (unsigned i = first_of(owner) + lane; i < end_of(owner); i += kWarp) {
      const auto [point, row] = curve::Entry<float>::read(rows, order[i], columns);
      points[i] = {point.at[0], point.at[1], point.at[2], point.is_finite() ? INFINITY : 0};
      ranks[i] = preference.rank_of(row - first_row);
      leaf.include(point, point);
    }
    leaf.include_warp();
    if (lane == owner) bounds = leaf;
  }

  Candidate<float> best;
  P best_point{}, latest = P::read(rows, first_row, columns);
  bool is_best_of_warp = false;
  if (threadIdx.x == 0) picks[0] = 0;
  for (int pick = 1; pick < wanted; ++pick) {
    const unsigned near =
        lanes_where(pick == 1 || bounds.least_distance(latest) < number_of(best.distance));
    for (unsigned left = near; left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      Candidate<float> found;
      P found_point{};
#pragma unroll 2
      for (unsigned i = first_of(owner) + lane, end = end_of(owner); i < end; i += kWarp) {
        const float4 stored = points[i];
        const P point{{stored.x, stored.y, stored.z}};
        const float distance = fminf(stored.w, squared_distance(point, latest));
        const Candidate<float> own{bits_of(distance), ranks[i]};
        if (own.beats(found)) found = own, found_point = point;
        if (distance < stored.w) points[i].w = distance;
      }
      const int finder = found.best_lane();
      found = found.of_lane(finder), found_point = found_point.of_lane(finder);
      if (lane == owner) best = found, best_point = found_point;
    }
    if (near) is_best_of_warp = lane == best.best_lane();
    if (is_best_of_warp) {
      keys[pick % 2][warp] = {best.distance, best.rank};
      places[pick % 2][warp] = {best_point.at[0], best_point.at[1], best_point.at[2]};
    }
    __syncthreads();
    const uint2 key = keys[pick % 2][min(lane, warps - 1)];
    const int winner =
        Candidate<float>{lane < warps ? key.x : 0, lane < warps ? key.y : ~0u}.best_lane();
    const float4 place = places[pick % 2][winner];
    latest = {{place.x, place.y, place.z}};
    if (threadIdx.x == winner) picks[pick] = preference.index_of(key.y);
  }
}

void sample_along_curve(const Context& context, const Tensor& cloud, const Tensor& picks) {
  const Clouds clouds = Clouds::of(cloud);
  const int count = cloud.sizes[1], columns = cloud.sizes[2];
  const int* order = curve::order_of(context, cloud.data<const float>(), columns, clouds);
  Tensor points = Tensor::dense(Dtype::float32, {clouds.rows, 4});
  Tensor ranks = Tensor::dense(Dtype::int32, {clouds.rows});
  context.allocate({&points, &ranks});
  const int threads = std::min<int64_t>(ceil_div<int64_t>(count, kWarp * kWarp) * kWarp,
                                        getenv("TUNE_LEAF") ? atoi(getenv("TUNE_LEAF")) : 1024);
  launch(context, sample_leaves, {clouds.count, threads}, cloud.data<const float>(), columns, count,
         order, Preference(count), points.data<float4>(), ranks.data<unsigned>(), picks.data<int>(),
         int(picks.sizes[1]));
}

// ---- The choice

bool is_trivial(const Context& context, const Tensor& cloud, const Tensor& picks) {
  if (picks.numel() && cloud.sizes[1]) return false;
  return fill_with_zeros(context, picks), true;
}

// How many blocks share a cloud. A meeting takes as long as one block takes over this many values.
int team_for(const Context& context, const Tensor& cloud) {
  constexpr int64_t kValuesAMeeting = 1 << 15;
  const int64_t values = cloud.sizes[1] * cloud.sizes[2];
  if (cloud.dtype != Dtype::float32 || values < 2 * kValuesAMeeting) return 1;
  const int64_t most =
      std::min(multiprocessors(context) / cloud.sizes[0], ceil_div(cloud.sizes[1], kWarp));
  return std::clamp<int64_t>(most, 1, getenv("TUNE_TEAM") ? atoi(getenv("TUNE_TEAM")) : kWarp);
}

void sample_points(const Context& context, const Tensor& cloud, const Tensor& picks) {
  const int kFewestForLeaves = getenv("TUNE_TREE") ? atoi(getenv("TUNE_TREE")) : 2048;
  if (is_trivial(context, cloud, picks)) return;
  const int64_t count = cloud.sizes[1], columns = cloud.sizes[2], rows = cloud.sizes[0] * count;
  if (cloud.dtype == Dtype::float32 && columns <= 3 && count > kFewestForLeaves) {
    return curve::for_each_part(cloud, [&](int64_t first, int64_t clouds) {
      sample_along_curve(context, cloud.narrow(0, first, clouds), picks.narrow(0, first, clouds));
    });
  }
  with_working_type(cloud.dtype, [&](auto number) {
    using A = decltype(number);
    const A *points = cloud.data<A>(), *planes = planes_of(context, points, rows, columns);
    sample_with(context, Coordinates<A>{points, planes, columns, rows, count}, picks,
                team_for(context, cloud));
  });
}
CVOPS_KERNEL(sample_points);

void sample_by_distances(const Context& context, const Tensor& distances, const Tensor& picks) {
  if (is_trivial(context, distances, picks)) return;
  with_float_type(distances.dtype, [&](auto stored) {
    using T = decltype(stored);
    sample_with(context, Matrix<T>{distances.data<T>(), distances.sizes[1]}, picks);
  });
}
CVOPS_KERNEL(sample_by_distances);

}  // namespace
}  // namespace cvops::cuda
