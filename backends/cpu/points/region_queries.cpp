// The voxel and cylinder queries on the CPU. A query scans its candidates in order, a vector of
// them at a time, and stops when its slots are full. Threads take queries in small groups.
#include <limits>

#include "common/core/indices.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

constexpr int kQueriesPerTask = 32;

// Calls search(query, its `k` slots) for each query. That returns how many slots it has filled, and
// the rest get -1.
template <typename Search>
void for_each_query(const Context& context, const Tensor& hits, int64_t work_each, Search search) {
  const int64_t k = hits.sizes[hits.dims - 1], count = k ? hits.numel() / k : 0;
  parallel_for(context, ceil_div(count, kQueriesPerTask), count * (work_each + k),
               [&](int64_t task) {
    const int64_t first = task * kQueriesPerTask;
    for (int64_t query = first; query < std::min(first + kQueriesPerTask, count); ++query) {
      int* slots = hits.data<int>() + query * k;
      std::fill(slots + search(query, slots), slots + k, -1);
    }
  });
}

// The voxels [first, last) that a query visits along one axis.
struct Window {
  int64_t first, last;

  Window(int64_t middle, int64_t reach, int64_t size) {
    middle = std::clamp(middle, -reach - 1, size + reach);
    first = std::max<int64_t>(middle - reach, 0), last = std::min(middle + reach + 1, size);
  }
};

// Returns a bit for each of `count` entries of the table, set if the entry is not negative. Most
// voxels are empty, so this saves a branch for each.
CVOPS_INLINE unsigned occupied_voxels(const int* entries, int count) {
  const Floats bits = load(reinterpret_cast<const float*>(entries), count);
  return movemask(read_as<Uint32s>(&bits) < 1u << 31) & ((1u << count) - 1);
}

// For each of `queries` (M, 3), writes to `hits` (M, k) the first k of `points` (N, 3) within
// `radius`, among those that `table` (B, Z, Y, X) lists within `max_range` of its cell in `cells`
// (M, 4). Empty slots get -1. All are contiguous.
CVOPS_KERNEL(voxel_query, const Context& context, Arg<kFloat32Or64, 2> points, Arg<kInt32, 4> table,
             Arg<kSame, 2> queries, Arg<kIndex, 2> cells, Arg<kInt32, 2> hits, double radius,
             IntList<3> max_range) {
  const int64_t k = hits.sizes[1], *sizes = table.sizes;
  const int64_t window = (2 * max_range[0] + 1) * (2 * max_range[1] + 1) * (2 * max_range[2] + 1);
  const Indices cell(cells);
  dispatch_working_type(points.dtype, [&](auto number) {
    using A = decltype(number);
    const A limit = std::min(A(radius) * A(radius), std::numeric_limits<A>::max());
    for_each_query(context, hits, std::min(window, table.numel()), [&](int64_t query, int* slots) {
      const int64_t scene = cell[4 * query];
      int64_t found = 0;
      if (scene < 0 || scene >= sizes[0]) return found;
      const Window zs(cell[4 * query + 1], max_range[0], sizes[1]),
          ys(cell[4 * query + 2], max_range[1], sizes[2]),
          xs(cell[4 * query + 3], max_range[2], sizes[3]);
      const A* centre = queries.data<A>() + 3 * query;
      for (int64_t z = zs.first; z < zs.last; ++z) {
        for (int64_t y = ys.first; y < ys.last; ++y) {
          const int* line = table.data<int>() + ((scene * sizes[1] + z) * sizes[2] + y) * sizes[3];
          for (int64_t x = xs.first; x < xs.last; x += kLanes<float>) {
            const int count = std::min<int64_t>(kLanes<float>, xs.last - x);
            for (unsigned bits = occupied_voxels(line + x, count); bits; bits &= bits - 1) {
              const int64_t row = line[x + __builtin_ctz(bits)];
              if (row >= points.sizes[0]) continue;
              const A* point = points.data<A>() + 3 * row;
              const A dx = point[0] - centre[0], dy = point[1] - centre[1],
                      dz = point[2] - centre[2];
              slots[found] = row, found += dx * dx + dy * dy + dz * dz <= limit;
              if (found == k) return found;
            }
          }
        }
      }
      return found;
    });
  });
}

// For each cylinder of `centres` (B, M, 3) and `rotations` (B, M, 3, 3), writes to `hits` (B, M, k)
// the first k points inside it. `columns` (B, 3, N) has the points' coordinates. Empty slots get
// -1. All are contiguous.
CVOPS_KERNEL(cylinder_query, const Context& context, Arg<kFloat32Or64, 3> columns,
             Arg<kSame, 3> centres, Arg<kSame, 4> rotations, Arg<kInt32, 3> hits, double radius,
             double min_height, double max_height) {
  const int64_t count = columns.sizes[2], k = hits.sizes[2];
  dispatch_working_type(columns.dtype, [&](auto number) {
    using A = decltype(number);
    const A limit = A(radius) * A(radius), low = min_height, high = max_height;
    for_each_query(context, hits, 12 * count, [&](int64_t query, int* slots) {
      const A* xs = columns.data<A>() + query / hits.sizes[1] * 3 * count;
      A centre[3], r[9];
      std::copy_n(centres.data<A>() + 3 * query, 3, centre);
      std::copy_n(rotations.data<A>() + 9 * query, 9, r);
      int64_t found = 0;
      const auto scan = [&](auto part, int64_t first, unsigned lanes) CVOPS_INLINE_LAMBDA {
        const Vector<A> x = part.read(xs + first, 0) - centre[0],
                        y = part.read(xs + count + first, 0) - centre[1],
                        z = part.read(xs + 2 * count + first, 0) - centre[2];
        const Vector<A> v = x * r[1] + y * r[4] + z * r[7], w = x * r[2] + y * r[5] + z * r[8];
        if (!(lanes &= movemask(v * v + w * w < limit))) return;
        const Vector<A> u = x * r[0] + y * r[3] + z * r[6];
        for_each_bit(lanes & movemask(u > low) & movemask(u < high), [&](int lane) {
          if (found < k) slots[found++] = first + lane;
        });
      };
      int64_t first = 0;
      for (; first + kLanes<A> <= count && found < k; first += kLanes<A>)
        scan(ChannelBlock<1>{}, first, ~0u);
      if (const int rest = count - first; rest && found < k)
        scan(ChannelBlock<1, true>{rest}, first, (1u << rest) - 1);
      return found;
    });
  });
}

// Converts contiguous indices of any shape. They are clamped to [-1, 2^31 - 1], so that one beyond
// int32 does not wrap around to a real row.
CVOPS_KERNEL(clamp_to_int32, const Context& context, Arg<kInt64> indices, Arg<kInt32> narrow) {
  parallel_region(context, 1, indices.numel(), indices.numel(), [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      const int64_t* source = indices.data<int64_t>();
      std::transform(source + first, source + last, narrow.data<int>() + first,
                     [](int64_t index) { return std::clamp<int64_t>(index, -1, INT32_MAX); });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
