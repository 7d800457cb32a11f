// Farthest point sampling for the large float32 clouds of a ragged batch, in up to three
// dimensions. Networks keep a fixed share of such a cloud, so a sample must not cost more as the
// cloud grows.
//
// A block samples one cloud. Its Hilbert order is cut into leaves, and up to 32 leaves make a
// bucket, which a thread describes in its registers. A sample visits only the buckets and leaves
// near it, so the time goes into waiting for memory. The block therefore takes many samples in each
// round, and its warps apply them side by side.
//
// That is exact. Each warp nominates its few farthest points, and gives a bound on all its others.
// One warp then samples among the nominees alone, for as long as the winner exceeds every bound.
// Distances only shrink, so no other point could have won.
#pragma once

#include "cuda/points/fps_batches.cuh"
#include "cuda/points/hilbert_sort.cuh"

namespace cvops::cuda::fps_old {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize, kNominees = 3;
constexpr int kMaxPicks = 32;  // in one round, so that a set of them is a mask of bits

__device__ __forceinline__ int first_bit(unsigned bits) { return __ffs(bits) - 1; }
__device__ __forceinline__ Point<float> point_of(float4 stored) {
  return {{stored.x, stored.y, stored.z}};
}

// The two greatest keys of a set of points, and the point that has the greatest.
struct Farthest {
  SampleKey best = 0, second = 0;
  Point<float> point = {};

  __device__ __forceinline__ void add(SampleKey key, const Point<float>& its_point) {
    second = max(second, min(best, key));
    if (key > best) best = key, point = its_point;
  }
  // Returns the same for the union of all the lanes' sets.
  __device__ __forceinline__ Farthest of_warp() const {
    const SampleKey greatest = warp_max(best);
    const int winner = first_bit(ballot(best == greatest));
    return {greatest, warp_max(lane_id() == winner ? second : best), point.from_lane(winner)};
  }
};

// A leaf or a bucket.
struct alignas(16) Node {
  Farthest farthest;
  Bounds<float> bounds;

  // Returns those of the `candidates` among the picks that may change a distance in this node.
  __device__ __forceinline__ unsigned near_picks(const float4* picks, unsigned candidates) const {
    unsigned found = 0;
    for (; candidates; candidates &= candidates - 1) {
      const int pick = first_bit(candidates);
      const bool is_near = bounds.min_distance(point_of(picks[pick])) < distance_of(farthest.best);
      found |= unsigned(is_near) << pick;
    }
    return found;
  }
};

// One cloud in scratch memory. A point's `w` is its squared distance to the nearest sample. Each
// point and each leaf is only ever touched by one thread, so none of this needs a fence.
struct SortedCloud {
  float4* points;
  unsigned* ranks;
  Node* leaves;
  unsigned count, leaf_size, num_leaves, leaves_per_bucket;

  // Consecutive buckets belong to different warps, which spreads a sample's work.
  __device__ __forceinline__ unsigned first_leaf_of(int owner_lane) const {
    return (owner_lane * kWarps + threadIdx.x / kWarpSize) * leaves_per_bucket;
  }
  __device__ __forceinline__ unsigned end_of(unsigned leaf) const {
    return min((leaf + 1) * leaf_size, count);
  }

  // The warp copies a leaf's points in sorted order, and returns its node.
  __device__ __forceinline__ Node fill_leaf(unsigned leaf, const float* rows, int num_dims,
                                            const int* order, const SamplingJob& job) const {
    Node node;
    CVOPS_NO_UNROLL for (unsigned i = leaf * leaf_size + lane_id(); i < end_of(leaf);
                         i += kWarpSize) {
      const auto [point, row] = hilbert::SortedPoint<float>::read(rows, order[i], num_dims);
      const float distance = point.is_finite() ? INFINITY : 0;
      const unsigned rank = job.tie_break.rank_of(row - job.first_row);
      points[i] = {point.coords[0], point.coords[1], point.coords[2], distance}, ranks[i] = rank;
      node.farthest.add(key_of(distance, ~rank), point), node.bounds.extend(point, point);
    }
    node.farthest = node.farthest.of_warp(), node.bounds.warp_union();
    return node;
  }

  // The warp applies a set of picks to a leaf's points.
  __device__ __forceinline__ Farthest update_leaf(unsigned leaf, const float4* picks,
                                                  unsigned applied) const {
    Farthest found;
    CVOPS_NO_UNROLL for (unsigned i = leaf * leaf_size + lane_id(); i < end_of(leaf);
                         i += kWarpSize) {
      const float4 stored = points[i];
      const unsigned rank = ranks[i];
      float distance = stored.w;
      for (unsigned left = applied; left; left &= left - 1)
        distance =
            fminf(distance, squared_distance(point_of(stored), point_of(picks[first_bit(left)])));
      if (distance < stored.w) points[i].w = distance;
      found.add(key_of(distance, ~rank), point_of(stored));
    }
    return found.of_warp();
  }

  // The warp applies a set of picks to a bucket, with one of its leaves in each lane.
  __device__ __forceinline__ Farthest update_bucket(int owner_lane, const float4* picks,
                                                    unsigned applied) const {
    const unsigned first_leaf = first_leaf_of(owner_lane), leaf = first_leaf + lane_id();
    Node node;
    if (lane_id() < leaves_per_bucket && leaf < num_leaves) node = leaves[leaf];
    const unsigned near_picks = node.near_picks(picks, applied);
    if (near_picks) prefetch(leaf);
    for (unsigned pending = ballot(near_picks); pending; pending &= pending - 1) {
      const int lane = first_bit(pending);
      const Farthest found = update_leaf(first_leaf + lane, picks, shuffle(near_picks, lane));
      if (lane_id() == lane) node.farthest = found;
    }
    if (near_picks) leaves[leaf].farthest = node.farthest;
    return node.farthest.of_warp();
  }

  // The warp visits leaves one by one, but can wait for all of them at once.
  __device__ __forceinline__ void prefetch(unsigned leaf) const {
    constexpr int kPointsPerLine = 128 / sizeof(float4);
    const auto fetch = [](const void* address) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
    };
    for (int i = 0; i < kWarpSize; i += kPointsPerLine)
      fetch(points + min(leaf * leaf_size + i, count - 1));
    fetch(ranks + leaf * leaf_size);
  }
};

// What the warps tell the first one, in shared memory.
struct Nominations {
  SampleKey keys[kNominees][kWarps], bounds[kWarps];
  Point<float> points[kNominees][kWarps];

  // Each lane brings one bucket. A nominated bucket's second key bounds its other points.
  __device__ __forceinline__ void nominate(const Farthest& bucket) {
    const int warp = threadIdx.x / kWarpSize;
    bool is_nominated = false;
#pragma unroll
    for (int i = 0; i < kNominees; ++i) {
      const SampleKey key = warp_max(is_nominated ? 0 : bucket.best);
      if (lane_id() == first_bit(ballot(!is_nominated && bucket.best == key)))
        keys[i][warp] = key, points[i][warp] = bucket.point, is_nominated = true;
    }
    const SampleKey bound = warp_max(is_nominated ? bucket.second : bucket.best);
    if (lane_id() == 0) bounds[warp] = bound;
  }

  // One warp takes up to `wanted` samples, with another warp's nominees in each lane. It returns
  // how many it has taken, which is 0 only if all distances are 0.
  __device__ __forceinline__ int choose(int wanted, TieBreak tie_break, float4* picks,
                                        int* samples) const {
    const SampleKey bound = warp_max(bounds[lane_id()]);
    SampleKey own_keys[kNominees];
    Point<float> own_points[kNominees];
#pragma unroll
    for (int i = 0; i < kNominees; ++i)
      own_keys[i] = keys[i][lane_id()], own_points[i] = points[i][lane_id()];
    for (int taken = 0; taken < wanted; ++taken) {
      Farthest own;
#pragma unroll
      for (int i = 0; i < kNominees; ++i) own.add(own_keys[i], own_points[i]);
      const SampleKey best = warp_max(own.best);
      if (best < bound || distance_of(best) == 0) return taken;
      const Point<float> pick = own.point.from_lane(first_bit(ballot(own.best == best)));
      if (lane_id() == 0) {
        picks[taken] = {pick.coords[0], pick.coords[1], pick.coords[2]};
        samples[taken] = tie_break.index_of(~unsigned(best));
      }
#pragma unroll
      for (int i = 0; i < kNominees; ++i) {
        const float distance =
            fminf(distance_of(own_keys[i]), squared_distance(own_points[i], pick));
        own_keys[i] = key_of(distance, unsigned(own_keys[i]));
      }
    }
    return wanted;
  }
};

// `leaves` has an entry for every 32 rows, and one more for each cloud.
__global__ __launch_bounds__(kThreads) void fps_kernel(const float* rows, int num_dims,
                                                       RaggedBatch batch, const int* order,
                                                       float4* points, unsigned* ranks,
                                                       Node* leaves, int* samples) {
  __shared__ Nominations nominations;
  __shared__ float4 picks[kMaxPicks];
  __shared__ int num_picks;
  const SamplingJob job = batch.job(blockIdx.x);
  if (job.num_samples == 0) return;
  samples += job.first_sample;
  const unsigned count = job.count,
                 leaf_size = ceil_div(count, kThreads * kWarpSize * kWarpSize) * kWarpSize,
                 num_leaves = ceil_div(count, leaf_size);
  const SortedCloud cloud{points + job.first_row,
                          ranks + job.first_row,
                          leaves + job.first_row / kWarpSize + blockIdx.x,
                          count,
                          leaf_size,
                          num_leaves,
                          ceil_div(num_leaves, kThreads)};

  Node bucket;
  CVOPS_NO_UNROLL for (int owner_lane = 0; owner_lane < kWarpSize; ++owner_lane) {
    const unsigned first_leaf = cloud.first_leaf_of(owner_lane);
    Node own;
    CVOPS_NO_UNROLL for (unsigned i = 0; i < cloud.leaves_per_bucket && first_leaf + i < num_leaves;
                         ++i) {
      const Node leaf = cloud.fill_leaf(first_leaf + i, rows, num_dims, order + job.first_row, job);
      if (lane_id() == i) cloud.leaves[first_leaf + i] = own = leaf;
    }
    own.farthest = own.farthest.of_warp(), own.bounds.warp_union();
    if (lane_id() == owner_lane) bucket = own;
  }
  if (threadIdx.x == 0) {
    const auto first = Point<float>::read(rows, job.first_row, num_dims);
    picks[0] = {first.coords[0], first.coords[1], first.coords[2]}, num_picks = 1, samples[0] = 0;
  }

  int written = 0;
  while (true) {
    __syncthreads();
    const int taken = num_picks;
    written += taken;
    if (taken == 0 || written == job.num_samples) break;
    const unsigned near_picks = bucket.near_picks(picks, ~0u >> (kMaxPicks - taken));
    const unsigned near_buckets = ballot(near_picks);
    for (unsigned pending = near_buckets; pending; pending &= pending - 1) {
      const int lane = first_bit(pending);
      const Farthest found = cloud.update_bucket(lane, picks, shuffle(near_picks, lane));
      if (lane_id() == lane) bucket.farthest = found;
    }
    if (near_buckets || written == 1) nominations.nominate(bucket.farthest);
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      const int chosen = nominations.choose(min(kMaxPicks, job.num_samples - written),
                                            job.tie_break, picks, samples + written);
      if (threadIdx.x == 0) num_picks = chosen;
    }
  }
  // As in the other kernels, point 0 fills the slots that remain when all distances are 0.
  for (int i = written + threadIdx.x; i < job.num_samples; i += kThreads) samples[i] = 0;
}

inline void run(const Context& context, const float* rows, int num_dims, RaggedBatch batch,
                int* samples) {
  const Clouds& clouds = batch.clouds;
  const int* order = hilbert::sorted_order(context, rows, num_dims, clouds);
  Tensor points = Tensor::dense(Dtype::float32, {clouds.rows, 4});
  Tensor ranks = Tensor::dense(Dtype::int32, {clouds.rows});
  Tensor leaves =
      Tensor::dense(Dtype::uint8, {clouds.rows / kWarpSize + clouds.count, sizeof(Node)});
  context.allocate({&points, &ranks, &leaves});
  launch(context, fps_kernel, {clouds.count, kThreads}, rows, num_dims, batch, order,
         points.data<float4>(), ranks.data<unsigned>(), leaves.data<Node>(), samples);
}

}  // namespace cvops::cuda::fps_old
