// Voxelization on the CPU. Voxels are numbered in the order of their first points. A hash table of
// the occupied cells stands in for a dense grid, so the grid's size does not matter.
#include "common/voxels/grid.h"
#include "cpu/core/memory.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

struct Cell {
  int z, y, x;
  bool operator==(const Cell& other) const {
    return !((z ^ other.z) | (y ^ other.y) | (x ^ other.x));
  }
};

// Transposes a chunk of points at a time, so that the compiler can vectorise the divisions.
template <typename A>
void find_cells(const A* points, int64_t stride, int64_t count, const VoxelGridOptions& options,
                Cell* cells) {
  constexpr int kChunk = 256;
  const VoxelGrid<A> grid(options);
  for (int64_t first = 0; first < count; first += kChunk) {
    const int length = std::min<int64_t>(kChunk, count - first);
    A values[3][kChunk];
    int coords[3][kChunk];
    for (int i = 0; i < length; ++i) {
      for (int axis = 0; axis < 3; ++axis) values[axis][i] = points[(first + i) * stride + axis];
    }
    for (int axis = 0; axis < 3; ++axis) {
      for (int i = 0; i < length; ++i) coords[axis][i] = grid.cell(values[axis][i], axis);
    }
    for (int i = 0; i < length; ++i) {
      const int outside = (coords[0][i] | coords[1][i] | coords[2][i]) >> 31;
      cells[first + i] = {coords[2][i] | outside, coords[1][i] | outside, coords[0][i] | outside};
    }
  }
}

// Writes to `cells` (N, 3) each point's cell as (z, y, x), or -1 in all three if it is outside.
// `points` (N, 3 or more) needs a stride of 1 along its columns. The threads divide the points.
CVOPS_KERNEL(voxel_cells, const Context& context, Arg<kFloat32Or64, 2> points, Arg<kInt32, 2> cells,
             VoxelGridOptions options) {
  dispatch_working_type(points.dtype, [&](auto number) {
    parallel_region(context, 1, points.sizes[0], 8 * points.sizes[0], [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
        find_cells(points.data<decltype(number)>() + first * points.strides[0], points.strides[0],
                   last - first, options, cells.data<Cell>() + first);
      });
    });
  });
}

// A hash table from a cell to its voxel, with open addressing and linear probing.
class VoxelHash {
 public:
  struct Entry {
    Cell cell;
    int voxel;  // -1 while the entry is free
  };

  explicit VoxelHash(int64_t max_voxels)
      : bits_(65 - __builtin_clzll(max_voxels | 1)), entries_(int64_t(1) << bits_) {
    std::memset(entries_.data(), -1, sizeof(Entry) << bits_);
  }

  void prefetch_entry(Cell cell) const { __builtin_prefetch(&entries_[hash(cell)]); }

  // Returns the cell's entry, or the free one where it would be inserted.
  Entry& operator[](Cell cell) const {
    uint64_t position = hash(cell);
    while (int(entries_[position].voxel >= 0) & !(entries_[position].cell == cell))
      position = (position + 1) & ((uint64_t(1) << bits_) - 1);
    return entries_[position];
  }

 private:
  uint64_t hash(Cell cell) const {
    const uint64_t mixed =
        cell.x * 0x9e3779b97f4a7c15 + cell.y * 0xc2b2ae3d27d4eb4f + cell.z * 0xd6e8feb86659fd93;
    return (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> (64 - bits_);
  }

  int bits_;  // The table is at most half full.
  Buffer<Entry> entries_;
};

// Starts a new voxel at each new cell of `cells` (N, 3), until `cell_of_voxel` (V, 3) is full. It
// writes each point's voxel, or -1, to `voxel_of_point` (N), and returns the number of `voxels`. It
// runs on one thread, since the order of the points decides the numbering. All are contiguous.
CVOPS_KERNEL(open_voxels, const Context& context, Arg<kInt32, 2> cells,
             Arg<kInt32, 1> voxel_of_point, Arg<kInt32, 2> cell_of_voxel, int64_t& voxels) {
  constexpr int kPrefetchDistance = 16;
  const int64_t points = cells.sizes[0], max_voxels = cell_of_voxel.sizes[0];
  const Cell* point_cells = cells.data<Cell>();
  const VoxelHash voxel_hash(max_voxels);
  int count = 0;
  for (int64_t i = 0; i < points; ++i) {
    voxel_hash.prefetch_entry(point_cells[std::min(i + kPrefetchDistance, points - 1)]);
    VoxelHash::Entry& entry = voxel_hash[point_cells[i]];
    if (entry.voxel < 0 && point_cells[i].x >= 0 && count < max_voxels) {
      cell_of_voxel.data<Cell>()[count] = point_cells[i];
      entry = {point_cells[i], count++};
    }
    voxel_of_point.data<int>()[i] = entry.voxel;
  }
  voxels = count;
}

// Writes each voxel's first points to `slots` (V, max points), padded with -1, and their number to
// `counts` (V). All are contiguous. A thread owns a range of voxels and scans all of
// `voxel_of_point` (N), which keeps the points in order without atomics.
CVOPS_KERNEL(fill_slots, const Context& context, Arg<kInt32, 1> voxel_of_point,
             Arg<kInt32, 2> slots, Arg<kInt32, 1> counts) {
  const int64_t width = slots.sizes[1], points = voxel_of_point.numel();
  parallel_region(context, 1, slots.sizes[0], slots.numel() / 8, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t, int64_t first, int64_t last) {
      int *filled = counts.data<int>(), *slot_data = slots.data<int>();
      std::fill(filled + first, filled + last, 0);
      std::fill(slot_data + first * width, slot_data + last * width, -1);
      for (int64_t i = 0; i < points; ++i) {
        const int voxel = voxel_of_point.data<int>()[i];
        if (voxel >= first && voxel < last && filled[voxel] < width)
          slot_data[voxel * width + filled[voxel]++] = i;
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
