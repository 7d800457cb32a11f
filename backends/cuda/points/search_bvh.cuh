// knn and ball query in up to three dimensions, by searching a 32-ary bounding volume hierarchy
// (BVH), so that a warp tests all of a node's children at once.
//
// A leaf is 32 consecutive points in Hilbert order, and a higher node is 32 consecutive nodes of
// the level below. The tree is therefore implicit, and needs no pointers. All clouds share one
// tree, and a query keeps to the range of its own cloud.
#pragma once

#include "cuda/points/hilbert_sort.cuh"
#include "cuda/points/warp_top_k.cuh"

namespace cvops::cuda::bvh {

constexpr int kMaxLevels = 6, kWarps = 4, kBitsPerLevel = 5;

// A node has its points' bounding box and lowest row, which together bound their keys from below.
template <typename A>
struct alignas(16) Node {
  Bounds<A> bounds;
  unsigned min_index = ~0u;
};

template <typename A>
struct Bvh {
  const A* rows;
  hilbert::SortedPoint<A>* entries;
  Node<A>* nodes;
  int starts[kMaxLevels + 1];  // where each level begins in `nodes`, from the leaves up

  CVOPS_INLINE int size_of(int level) const { return starts[level + 1] - starts[level]; }
};

// Stores the union of the nodes that the warp's lanes hold.
template <typename A>
__device__ __forceinline__ void store_union(Node<A> node, Node<A>* target) {
  node.bounds.warp_union();
  node.min_index = warp_reduce_min(node.min_index);
  if (lane_id() == 0) *target = node;
}

// Sorts the points, and builds the levels bottom up with one launch for each and a warp for each
// node. It stops at the level where one cloud's nodes fit in a warp.
template <typename A>
Bvh<A> build(const Context& context, const A* rows, int num_dims, Clouds clouds) {
  const int* order = hilbert::sorted_order(context, rows, num_dims, clouds);
  Bvh<A> tree{rows};
  int levels = 0;
  for (int64_t size = clouds.rows, per_cloud = clouds.max_points;
       levels == 0 || per_cloud >= kWarpSize; ++levels) {
    size = ceil_div(size, kWarpSize), per_cloud = ceil_div(per_cloud, kWarpSize);
    tree.starts[levels + 1] = tree.starts[levels] + size;
  }
  Tensor entries = Tensor::dense(Dtype::uint8, {clouds.rows, sizeof(hilbert::SortedPoint<A>)});
  Tensor nodes = Tensor::dense(Dtype::uint8, {tree.starts[levels], sizeof(Node<A>)});
  context.allocate({&entries, &nodes});
  tree.entries = entries.data<hilbert::SortedPoint<A>>(), tree.nodes = nodes.data<Node<A>>();
  for_each(context, int64_t(tree.size_of(0)) * kWarpSize, [=] __device__(int64_t position) {
    Node<A> node;
    if (position < clouds.rows) {
      const auto entry = tree.entries[position] =
          hilbert::SortedPoint<A>::read(rows, order[position], num_dims);
      node.bounds.extend(entry.point, entry.point), node.min_index = entry.index;
    }
    store_union(node, tree.nodes + position / kWarpSize);
  });
  for (int level = 1; level < levels; ++level) {
    const int count = tree.size_of(level - 1);
    Node<A>*children = tree.nodes + tree.starts[level - 1], *parents = children + count;
    for_each(context, tree.size_of(level) * kWarpSize, [=] __device__(int64_t child) {
      store_union(child < count ? children[child] : Node<A>{}, parents + child / kWarpSize);
    });
  }
  return tree;
}

// A warp takes one query and searches depth first, entering the child with the lowest bound first.
// Each lane holds the bound of one of 32 sibling nodes, or one point of a leaf. `stack` keeps, for
// each level, the bounds of the siblings that are still to be visited.
template <typename A>
__global__ __launch_bounds__(kWarps* kWarpSize) void traverse(const Search<A> search,
                                                              const __grid_constant__ Bvh<A> tree) {
  __shared__ Key<A> stack[kMaxLevels][kWarps * kWarpSize];
  const int64_t query = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (query >= search.query_clouds.rows) return;
  const int lane = lane_id();
  const auto centre = Point<A>::read(search.queries, query, search.num_dims);
  const Range range = search.clouds.range(search.query_clouds.cloud_of(query));
  const unsigned first = range.first, last = range.last - 1;
  const auto node_of = [](unsigned position, int level) {
    return position >> kBitsPerLevel * (level + 1);
  };
  const bool has_answer = range.first < range.last && centre.is_finite();
  int top = 0;
  while (has_answer && node_of(last, top) - node_of(first, top) >= kWarpSize) ++top;

  const auto node_key = [&](int level, unsigned node) {
    if (node < node_of(first, level) || node > node_of(last, level)) return Key<A>::none();
    const Node<A> loaded = tree.nodes[tree.starts[level] + node];
    return search.lower_bound(loaded.bounds.min_distance(centre), loaded.min_index);
  };
  for (WarpTopK<A> top_k; !top_k.is_done; top_k.finish_pass(search, query, first)) {
    if (!has_answer) continue;
    // Ball query wants the lowest indices. If a ball holds much of the cloud, scanning from the
    // cloud's start fills it sooner than visiting all its leaves. The scan stops at the first 32
    // points that have no hit.
    for (bool has_hits = search.is_ball; has_hits && !top_k.worst.exists();) {
      const unsigned index = max(top_k.min_index(), first) + lane;
      const auto point = Point<A>::read(tree.rows, min(index, last), search.num_dims);
      const Key<A> key =
          search.key_of(index <= last ? squared_distance(point, centre) : NAN, index);
      top_k.offer(search, key);
      top_k.min_index() = index - lane + kWarpSize;
      has_hits = ballot(key.exists());
    }
    if (top_k.worst.exists()) continue;
    unsigned first_sibling = node_of(first, top);  // the node that lane 0 holds
    Key<A> key = node_key(top, first_sibling + lane);
    for (int level = top;;) {
      const bool is_eligible = key < top_k.worst;
      if (!ballot(is_eligible)) {
        if (level++ == top) break;
        key = stack[level][threadIdx.x];
        first_sibling =
            level == top ? node_of(first, top) : first_sibling / kWarpSize / kWarpSize * kWarpSize;
        continue;
      }
      const int chosen = search.closest_lane(is_eligible, key);
      if (lane == chosen) key = Key<A>::none();
      const unsigned child = (first_sibling + chosen) * kWarpSize + lane;
      if (level > 0) {
        stack[level][threadIdx.x] = key;
        key = node_key(--level, child), first_sibling = child - lane;
        continue;
      }
      const hilbert::SortedPoint<A> entry = tree.entries[min(child, last)];
      const A distance =
          child >= first && child <= last ? squared_distance(entry.point, centre) : NAN;
      top_k.offer(search, search.key_of(distance, entry.index));
    }
  }
}

template <typename A>
void search_in(const Context& context, const A* rows, const Search<A>& search) {
  launch(context, traverse<A>, {ceil_div(search.query_clouds.rows, kWarps), kWarps * kWarpSize},
         search, build(context, rows, search.num_dims, search.clouds));
}

}  // namespace cvops::cuda::bvh
