// Searching up to three columns. A leaf is 32 points along the curve, and a node of each higher
// level is 32 of the level below. All clouds share one tree, and a query keeps to its own range.
#pragma once

#include "cuda/points/curve.cuh"
#include "cuda/points/selection.cuh"

namespace cvops::cuda::tree {

constexpr int kMaxLevels = 6, kWarps = 4, kBitsALevel = 5;

template <typename A>
struct alignas(16) Node {
  Bounds<A> bounds;
  unsigned least_number = ~0u;
};

template <typename A>
struct Tree {
  const A* rows;
  curve::Entry<A>* entries;
  Node<A>* nodes;
  int starts[kMaxLevels + 1];  // of each level among the nodes

  CVOPS_INLINE int size_of(int level) const { return starts[level + 1] - starts[level]; }
};

template <typename A>
__device__ __forceinline__ void store_union(Node<A> node, Node<A>* target) {
  node.bounds.include_warp();
  node.least_number = warp_reduce_min(node.least_number);
  if (lane_id() == 0) *target = node;
}

template <typename A>
Tree<A> build(const Context& context, const A* rows, int columns, Clouds clouds) {
  const int* order = curve::order_of(context, rows, columns, clouds);
  Tree<A> tree{rows};
  int levels = 0;
  for (int64_t size = clouds.rows, own = clouds.longest; levels == 0 || own >= kWarpSize;
       ++levels) {
    size = ceil_div(size, kWarpSize), own = ceil_div(own, kWarpSize);
    tree.starts[levels + 1] = tree.starts[levels] + size;
  }
  Tensor entries = Tensor::dense(Dtype::uint8, {clouds.rows, sizeof(curve::Entry<A>)});
  Tensor nodes = Tensor::dense(Dtype::uint8, {tree.starts[levels], sizeof(Node<A>)});
  context.allocate({&entries, &nodes});
  tree.entries = entries.data<curve::Entry<A>>(), tree.nodes = nodes.data<Node<A>>();
  for_each(context, int64_t(tree.size_of(0)) * kWarpSize, [=] __device__(int64_t place) {
    Node<A> node;
    if (place < clouds.rows) {
      const auto entry = tree.entries[place] = curve::Entry<A>::read(rows, order[place], columns);
      node.bounds.include(entry.point, entry.point), node.least_number = entry.number;
    }
    store_union(node, tree.nodes + place / kWarpSize);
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

// A warp for each query goes depth first, and into the most promising node first.
template <typename A>
__global__ __launch_bounds__(kWarps* kWarpSize) void walk(const Search<A> search,
                                                          const __grid_constant__ Tree<A> tree) {
  __shared__ Key<A> put_off[kMaxLevels][kWarps * kWarpSize];
  const int64_t query = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (query >= search.query_clouds.rows) return;
  const int lane = lane_id();
  const auto centre = Point<A>::read(search.queries, query, search.columns);
  const Range range = search.clouds.range(search.query_clouds.holding(query));
  const unsigned first = range.first, last = range.last - 1;
  const auto node_of = [](unsigned place, int level) { return place >> kBitsALevel * (level + 1); };
  const bool has_answer = range.first < range.last && centre.is_finite();
  int top = 0;
  while (has_answer && node_of(last, top) - node_of(first, top) >= kWarpSize) ++top;

  const auto look_at = [&](int level, unsigned node) {
    if (node < node_of(first, level) || node > node_of(last, level)) return Key<A>::none();
    const Node<A> own = tree.nodes[tree.starts[level] + node];
    return search.least_key(own.bounds.least_distance(centre), own.least_number);
  };
  for (Selection<A> selection; !selection.is_done; selection.end_round(search, query, first)) {
    if (!has_answer) continue;
    // A crowded ball is filled sooner from the cloud's start than from all of its leaves.
    for (bool has_hits = search.is_ball; has_hits && !selection.worst.exists();) {
      const unsigned number = max(selection.least_number(), first) + lane;
      const auto point = Point<A>::read(tree.rows, min(number, last), search.columns);
      const Key<A> key =
          search.key_of(number <= last ? squared_distance(point, centre) : NAN, number);
      selection.offer(search, key);
      selection.least_number() = number - lane + kWarpSize;
      has_hits = ballot(key.exists());
    }
    if (selection.worst.exists()) continue;
    unsigned siblings = node_of(first, top);  // the first of the nodes that the lanes hold
    Key<A> key = look_at(top, siblings + lane);
    for (int level = top;;) {
      const bool is_eligible = key < selection.worst;
      if (!ballot(is_eligible)) {
        if (level++ == top) break;
        key = put_off[level][threadIdx.x];
        siblings =
            level == top ? node_of(first, top) : siblings / kWarpSize / kWarpSize * kWarpSize;
        continue;
      }
      const int chosen = search.promising_lane(is_eligible, key);
      if (lane == chosen) key = Key<A>::none();
      const unsigned child = (siblings + chosen) * kWarpSize + lane;
      if (level > 0) {
        put_off[level][threadIdx.x] = key;
        key = look_at(--level, child), siblings = child - lane;
        continue;
      }
      const curve::Entry<A> entry = tree.entries[min(child, last)];
      const A square =
          child >= first && child <= last ? squared_distance(entry.point, centre) : NAN;
      selection.offer(search, search.key_of(square, entry.number));
    }
  }
}

template <typename A>
void search_in(const Context& context, const A* rows, const Search<A>& search) {
  launch(context, walk<A>, {ceil_div(search.query_clouds.rows, kWarps), kWarps * kWarpSize}, search,
         build(context, rows, search.columns, search.clouds));
}

}  // namespace cvops::cuda::tree
