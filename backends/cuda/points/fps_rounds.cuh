// Farthest point sampling for large float32 clouds of up to three dimensions. A block samples one
// cloud, in rounds of up to 256 samples, so it needs neither clusters nor a cooperative launch.
//
// A round applies the last round's samples to the points near them (fps_tree.cuh), and collects the
// points whose keys still exceed a threshold. Those compete to be the next samples
// (fps_contest.cuh). The threshold is a guess, which affects only the speed.
#pragma once

#include "cuda/points/fps_contest.cuh"

namespace cvops::cuda::fps_rounds {

// Keeps the threshold so far below the greatest key that about kWanted points exceed it. A key's
// high bits are nearly the logarithm of a distance, so a fixed width is a fixed ratio of distances.
// Where many distances tie, the width shrinks to a range of low bits.
struct Window {
  // These are factors of about 1.005, 1.09 and 2 in squared distance.
  static constexpr float kNarrow = 0x1p48f, kInitial = 0x1p52f, kWidest = 0x1p55f;
  static constexpr int kWanted = kMaxEntrants * 3 / 4;
  SampleKey threshold = kNoKeyAbove;
  float width = kInitial;

  // No point at distance 0 may exceed the threshold.
  __device__ void place_below(SampleKey bound) {
    const SampleKey lowest = key_of(0, ~0u);
    threshold = bound - min(SampleKey(width), bound - lowest);
  }
  // Follows a round that had `count` entrants, with these sorted keys.
  __device__ void adapt(int count, const SampleKey* keys) {
    if (count > kWanted)
      width = keys[0] - keys[kWanted];
    else if (count > 0)
      width = fminf(width * fminf(rsqrtf(count * (1.f / kWanted)), 3), kWidest);
    // A run of ties has probably ended, and the next distance may be far below.
    if (count < kWanted / 8) width = fmaxf(width, kNarrow);
  }
  // Follows a round whose `count` entrants did not fit. The sorted keys of a few of them suggest a
  // better threshold. They are no fair sample, so the window is also at least halved.
  __device__ void narrow(int count, const SampleKey* keys, SampleKey greatest) {
    threshold =
        max(keys[max(kWanted * kMaxEntrants / count, 1)], greatest - (greatest - threshold) / 2);
    width = greatest - threshold;
  }
};

__global__ __launch_bounds__(kThreads) void fps_kernel(const float* rows, int num_dims,
                                                       RaggedBatch batch, Head head, Forest forest,
                                                       int* samples) {
  __shared__ KeyList list;
  __shared__ Contest contest;
  // Node has an initialiser, which a shared variable may not.
  __shared__ uint4 bucket_memory[kMaxBuckets * sizeof(Node) / sizeof(uint4)];
  __shared__ uint8_t near[kWarps][kMaxEntrants];
  __shared__ int next_bucket;
  const SamplingJob job = batch.job(blockIdx.x);
  if (head.size(job) == job.num_samples) return;
  rows += job.first_row * num_dims, samples += job.first_sample;
  const Tree tree(forest, blockIdx.x, job);
  const int warp = threadIdx.x / kWarpSize;
  Node* buckets = reinterpret_cast<Node*>(bucket_memory);
  for (int bucket = warp; bucket < tree.num_buckets; bucket += kWarps) {
    const Node node = tree.leaves_of(bucket).warp_union();
    if (lane_id() == 0) buckets[bucket] = node;
  }
  if (threadIdx.x == 0) samples[0] = 0, list.count = 0, next_bucket = kWarps;
  __syncthreads();

  Window window;
  int taken = max(head.size(job), 1);
  for (int num_new = 0; taken < job.num_samples; taken += num_new) {
    // Buckets differ in their work, so a warp takes another whenever it is free.
    for (int bucket = warp; bucket < tree.num_buckets;) {
      const int next = lane_id() == 0 ? atomicAdd(&next_bucket, 1) : 0;
      update_bucket(tree, bucket, buckets[bucket], contest.winners, num_new, near[warp],
                    window.threshold, list);
      bucket = shuffle(next, 0);
      __syncwarp();
    }
    __syncthreads();
    const int count = list.count;
    const bool fits = count <= KeyList::kCapacity;
    contest.sort(list, fits ? count : kMaxEntrants, rows, num_dims, job.tie_break);
    if (threadIdx.x == 0) list.count = 0, next_bucket = kWarps;

    if (count > 0 && fits) {
      const auto outcome =
          contest.decide(count, window.threshold, job.num_samples - taken, samples + taken);
      num_new = outcome.num_winners;
      window.adapt(count, contest.keys), window.place_below(outcome.bound);
      continue;
    }
    // The threshold was too high or too low, so this round takes no sample.
    SampleKey greatest = 0;
    for (int bucket = lane_id(); bucket < tree.num_buckets; bucket += kWarpSize)
      greatest = max(greatest, buckets[bucket].key);
    greatest = warp_max(greatest);
    if (distance_of(greatest) == 0) break;
    if (fits)
      window.adapt(0, contest.keys), window.place_below(greatest);
    else
      window.narrow(count, contest.keys, greatest);
    num_new = 0;
    __syncthreads();
  }
  // As in the other kernels, point 0 fills the slots that remain when all distances are 0.
  for (unsigned i = taken + threadIdx.x; i < job.num_samples; i += kThreads) samples[i] = 0;
}

// Takes the samples that `head` has left.
inline void run(const Context& context, const float* rows, int num_dims, RaggedBatch batch,
                Head head, int* samples) {
  const Clouds& clouds = batch.clouds;
  const int* order = hilbert::sorted_order(context, rows, num_dims, clouds);
  const int64_t entries = clouds.rows / kWarpSize + clouds.count;
  Tensor chunks = Tensor::dense(Dtype::uint8, {entries, sizeof(Chunk)});
  Tensor leaves = Tensor::dense(Dtype::uint8, {entries, sizeof(Node)});
  context.allocate({&chunks, &leaves});
  const Forest forest{chunks.data<Chunk>(), leaves.data<Node>()};
  // The leaves are filled by the whole GPU, with several blocks for each cloud.
  Grid fill_grid{clouds.count, 256};
  fill_grid.slices = std::min(ceil_div<int64_t>(8 * sm_count(context), clouds.count),
                              ceil_div(clouds.max_points, fill_grid.threads));
  launch(context, fill_leaves, fill_grid, rows, num_dims, batch, head, order, samples, forest);
  launch(context, fps_kernel, {clouds.count, kThreads}, rows, num_dims, batch, head, forest,
         samples);
}

}  // namespace cvops::cuda::fps_rounds
