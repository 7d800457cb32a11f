// A cloud as the sampler of fps_rounds.cuh keeps it in scratch memory. Its Hilbert order is cut
// into leaves, and up to 32 leaves make a bucket. Each of those has a bounding box and the greatest
// key of its points, so a new sample visits only the few leaves in which it may lower a distance.
#pragma once

#include "cuda/points/fps_batches.cuh"
#include "cuda/points/hilbert_sort.cuh"

namespace cvops::cuda::fps_rounds {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize, kMaxBuckets = 512;

// A lane updates four points with vector loads, so a team of eight lanes updates a chunk.
constexpr int kPointsPerLane = 4, kTeamSize = kWarpSize / kPointsPerLane;
constexpr int kTeams = kWarpSize / kTeamSize;

__device__ __forceinline__ Point<float> point_of(float4 stored) {
  return {{stored.x, stored.y, stored.z}};
}

template <typename Value>
struct alignas(16) Quad {
  Value values[kPointsPerLane];
};

// Consecutive points of the sorted cloud, with their squared distances to the nearest sample. The
// low bits of a point's key are the complement of its position in the order of TieBreak.
struct Chunk {
  Quad<float> coords[3][kTeamSize], distances[kTeamSize];
  Quad<unsigned> low_bits[kTeamSize];
};

// A leaf or a bucket.
struct alignas(16) Node {
  SampleKey key;
  Bounds<float> bounds;

  // Returns whether this sample may lower the distance of one of the node's points.
  __device__ __forceinline__ bool is_near(float4 sample) const {
    return bounds.min_distance(point_of(sample)) < distance_of(key);
  }
  __device__ __forceinline__ Node warp_union() const {
    Node all{warp_max(key), bounds};
    all.bounds.warp_union();
    return all;
  }
};

// The scratch memory of a batch. Each array has an entry for every 32 rows, and one more for each
// cloud.
struct Forest {
  Chunk* chunks;
  Node* leaves;
};

// One cloud's part of the forest. A leaf is one chunk, unless that would make too many buckets.
struct Tree {
  Chunk* chunks;
  Node* leaves;
  int num_chunks, chunks_per_leaf, num_leaves, leaves_per_bucket, num_buckets;

  __device__ Tree(Forest forest, int64_t cloud, const SamplingJob& job) {
    const int64_t first = job.first_row / kWarpSize + cloud;
    chunks = forest.chunks + first, leaves = forest.leaves + first;
    num_chunks = ceil_div<unsigned>(job.count, kWarpSize);
    chunks_per_leaf = ceil_div(num_chunks, kMaxBuckets * kWarpSize);
    num_leaves = ceil_div(num_chunks, chunks_per_leaf);
    // Smaller buckets give every warp some work.
    leaves_per_bucket = min(ceil_div(num_leaves, kWarps), kWarpSize);
    num_buckets = ceil_div(num_leaves, leaves_per_bucket);
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_chunk(int leaf, Body body) const {
    const int end = min((leaf + 1) * chunks_per_leaf, num_chunks);
    CVOPS_NO_UNROLL for (int chunk = leaf * chunks_per_leaf; chunk < end; ++chunk) body(chunk);
  }

  // Returns one of the bucket's leaves in each lane. Lanes beyond them get an empty node.
  __device__ __forceinline__ Node leaves_of(int bucket) const {
    const int leaf = bucket * leaves_per_bucket + lane_id();
    return lane_id() < leaves_per_bucket && leaf < num_leaves ? leaves[leaf] : Node{};
  }
};

// A warp fills a leaf, with the distances to the samples of `head`, or else to the first sample,
// which is point 0. Padding and points that are not finite get the distance 0, so they are never
// taken.
__global__ void fill_leaves(const float* rows, int num_dims, RaggedBatch batch, Head head,
                            const int* order, const int* samples, Forest forest) {
  __shared__ float4 taken[Head::kMaxPartial];
  const SamplingJob job = batch.job(blockIdx.x);
  if (head.size(job) == job.num_samples) return;
  const Tree tree(forest, blockIdx.x, job);
  const int num_taken = max(head.size(job), 1), lane = lane_id();
  for (int i = threadIdx.x; i < num_taken; i += blockDim.x) {
    const int index = i > 0 ? samples[job.first_sample + i] : 0;
    const auto sample = Point<float>::read(rows, job.first_row + index, num_dims);
    taken[i] = {sample.coords[0], sample.coords[1], sample.coords[2]};
  }
  __syncthreads();

  for (int leaf = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize; leaf < tree.num_leaves;
       leaf += gridDim.y * blockDim.x / kWarpSize) {
    Node node{};
    tree.for_each_chunk(leaf, [&](int index) {
      const int i = index * kWarpSize + lane;
      const auto [point, row] = hilbert::SortedPoint<float>::read(
          rows, order[job.first_row + min(i, job.count - 1)], num_dims);
      const unsigned low_bits = ~job.tie_break.position_of(row - job.first_row);
      float distance = i < job.count && point.is_finite() ? INFINITY : 0;
      Node own{key_of(distance, low_bits)};
      own.bounds.extend(point, point), own = own.warp_union();
      CVOPS_NO_UNROLL for (int first = 0; first < num_taken; first += kWarpSize) {
        unsigned near = ballot(first + lane < num_taken && own.is_near(taken[first + lane]));
        for (; near; near &= near - 1) {
          const Point<float> sample = point_of(taken[first + __ffs(near) - 1]);
          distance = fminf(distance, squared_distance(point, sample));
        }
        own.key = warp_max(key_of(distance, low_bits));
      }
      node.key = max(node.key, own.key), node.bounds.extend(own.bounds.low, own.bounds.high);

      Chunk& chunk = tree.chunks[index];
      const int quad = lane / kPointsPerLane, slot = lane % kPointsPerLane;
      for (int c = 0; c < 3; ++c) chunk.coords[c][quad].values[slot] = point.coords[c];
      chunk.distances[quad].values[slot] = distance, chunk.low_bits[quad].values[slot] = low_bits;
    });
    if (lane == 0) tree.leaves[leaf] = node;
  }
}

// The keys that exceed a threshold, in shared memory and in no order.
struct KeyList {
  static constexpr int kCapacity = 512;
  SampleKey keys[kCapacity];
  int count;  // This goes on rising when the list is full.

  __device__ __forceinline__ void add_above(SampleKey threshold,
                                            const SampleKey (&offered)[kPointsPerLane]) {
    int added = 0;
    for (const SampleKey key : offered) added += key > threshold;
    unsigned slot = atomicAdd(&count, added);
    for (const SampleKey key : offered) {
      if (key > threshold && slot < kCapacity) keys[slot] = key;
      slot += key > threshold;
    }
  }
};

// A team lowers the distances in a leaf by the samples `samples[near[i]]`, for each bit i of
// `applied`. It lists the keys that still exceed `threshold`, and each lane returns its greatest.
__device__ __forceinline__ SampleKey update_leaf(const Tree& tree, int leaf, const float4* samples,
                                                 const uint8_t* near, unsigned applied,
                                                 SampleKey threshold, KeyList& list) {
  const int team_lane = lane_id() % kTeamSize;
  SampleKey greatest = 0;
  tree.for_each_chunk(leaf, [&](int index) {
    Chunk& chunk = tree.chunks[index];
    const Quad<float> x = chunk.coords[0][team_lane], y = chunk.coords[1][team_lane],
                      z = chunk.coords[2][team_lane];
    const Quad<unsigned> low_bits = chunk.low_bits[team_lane];
    Quad<float> distances = chunk.distances[team_lane];
    const auto point = [&](int i) { return Point<float>{{x.values[i], y.values[i], z.values[i]}}; };
    for (unsigned left = applied; left; left &= left - 1) {
      const Point<float> sample = point_of(samples[near[__ffs(left) - 1]]);
      for (int i = 0; i < kPointsPerLane; ++i)
        distances.values[i] = fminf(distances.values[i], squared_distance(point(i), sample));
    }
    if (applied) chunk.distances[team_lane] = distances;
    SampleKey keys[kPointsPerLane];
    for (int i = 0; i < kPointsPerLane; ++i)
      keys[i] = key_of(distances.values[i], low_bits.values[i]), greatest = max(greatest, keys[i]);
    if (greatest > threshold) list.add_above(threshold, keys);
  });
  return greatest;
}

// A warp applies new samples to a bucket, whose node it updates. It lists the keys that still
// exceed `threshold`. `near` is the warp's room for the indices of the samples near the bucket.
__device__ __forceinline__ void update_bucket(const Tree& tree, int bucket, Node& bucket_node,
                                              const float4* samples, int num_samples, uint8_t* near,
                                              SampleKey threshold, KeyList& list) {
  const int lane = lane_id(), first_leaf = bucket * tree.leaves_per_bucket;
  Node node = bucket_node;
  int num_near = 0;
  CVOPS_NO_UNROLL for (int i = lane; i - lane < num_samples; i += kWarpSize) {
    const bool is_near = i < num_samples && node.is_near(samples[i]);
    const unsigned lanes = ballot(is_near);
    if (is_near) near[num_near + __popc(lanes & lanemask_lt())] = i;
    num_near += __popc(lanes);
  }
  if (num_near == 0 && node.key <= threshold) return;

  // The samples are applied 32 at a time, so that a set of them is a mask of bits.
  node = tree.leaves_of(bucket);
  bool is_visited = false;
  do {
    __syncwarp();
    unsigned applied = 0;
#pragma unroll 2
    for (int i = 0; i < min(num_near, kWarpSize); ++i)
      applied |= unsigned(node.is_near(samples[near[i]])) << i;
    const SampleKey limit = num_near <= kWarpSize ? threshold : kNoKeyAbove;
    const bool is_pending = applied || node.key > limit;
    unsigned pending = ballot(is_pending);
    // Each step gives the next four leaves to the four teams.
    for (int turn = is_pending ? __popc(pending & lanemask_lt()) : -1; pending; turn -= kTeams) {
      unsigned from_own = 0;
      for (int team = 0; team < kTeams; ++team, pending &= pending - 1)
        from_own = team == lane / kTeamSize ? pending : from_own;
      const int owner = __ffs(from_own) - 1;
      const unsigned its_applied = shuffle(applied, owner);
      SampleKey key = 0;
      if (owner >= 0)
        key = update_leaf(tree, first_leaf + owner, samples, near, its_applied, limit, list);
      for (int step = 1; step < kTeamSize; step *= 2)
        key = max(key, __shfl_xor_sync(kFullMask, key, step));
      key = shuffle(key, turn * kTeamSize);
      if (turn >= 0 && turn < kTeams) node.key = key, is_visited = true;
    }
    near += kWarpSize, num_near -= kWarpSize;
  } while (num_near > 0);
  if (is_visited) tree.leaves[first_leaf + lane].key = node.key;
  const SampleKey greatest = warp_max(node.key);
  if (lane == 0) bucket_node.key = greatest;
}

}  // namespace cvops::cuda::fps_rounds
