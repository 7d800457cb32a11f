// Builds a large submanifold layer's rulebook, for a kernel without dilation.
//
// Most of a site's neighbouring cells are empty, and rulebook.h pays a random access to learn that
// of each. Here the hash table holds bricks of 2 x 4 x 4 cells, each with a mask of the cells that
// are occupied. A 3 x 3 x 3 window overlaps 4.5 bricks on average, and only its sites cost more.
#include <algorithm>

#include "common/sparse/geometry.h"
#include "cuda/core/portable.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda {
namespace {

using namespace sparse;

constexpr int kThreads = 256, kMaxTaps = 343;
constexpr uint64_t kNoBrick = ~uint64_t(0);

// A brick's side along an axis is 2 to this power.
CVOPS_INLINE constexpr int side_bits(int axis) { return axis < 2 ? axis : 2; }

// A slot of the table. Bytes of 0xff make an empty one.
struct alignas(16) Brick {
  uint64_t key;
  unsigned empty_cells;  // a bit for each cell, with the last axis fastest
  int first;             // where its sites start in `BrickTable::owners`

  __device__ __forceinline__ int position_of(int cell) const {
    return first + __popc(~empty_cells & ((1u << cell) - 1));
  }
};

// Open addressing with linear probing, at most half full.
struct BrickTable {
  Brick* slots;
  unsigned* owners;  // the lowest row at each site, brick by brick
  unsigned capacity;
  int bricks_along[kAxes];

  __device__ __forceinline__ uint64_t key_of(int batch_index, const int (&brick)[kAxes]) const {
    uint64_t key = batch_index;
    for (int a = 0; a < kAxes; ++a) key = key * unsigned(bricks_along[a]) + unsigned(brick[a]);
    return key;
  }
  __device__ __forceinline__ unsigned first_slot(uint64_t key) const {
    const uint64_t hash = key * 0x9e3779b97f4a7c15;
    return __umulhi(unsigned(hash >> 32 ^ hash >> 13) * 0x85ebca6b, capacity);
  }
  __device__ __forceinline__ unsigned after(unsigned slot) const {
    return slot + 1 == capacity ? 0 : slot + 1;
  }

  // Returns a brick with only empty cells if the table lacks the key.
  __device__ __forceinline__ Brick find(uint64_t key) const {
    for (unsigned slot = first_slot(key);; slot = after(slot)) {
      const uint4 words = __ldg(reinterpret_cast<const uint4*>(slots + slot));
      const Brick brick{uint64_t(words.y) << 32 | words.x, words.z, int(words.w)};
      if (brick.key == key || brick.key == kNoBrick) return brick;
    }
  }
};

// Where a row's site is in the table. `cell` is -1 for a row that cannot be an owner.
struct alignas(8) Place {
  unsigned slot;
  int16_t cell, has_inserted_brick;
};

// The first pass inserts the bricks, and marks their cells.
__global__ __launch_bounds__(kThreads) void insert_bricks(Geometry g, BrickTable table,
                                                          Place* places) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const Site site = g.site(min(row, g.rows - 1));
  int brick[kAxes], cell = 0;
  for (int a = 0; a < kAxes; ++a) {
    brick[a] = site.coords[a] >> side_bits(a);
    cell = cell << side_bits(a) | site.coords[a] & (1 << side_bits(a)) - 1;
  }
  const uint64_t key = site.batch_index < 0 ? kNoBrick : table.key_of(site.batch_index, brick);
  // Padding rows can be most of a tensor, and their atomics would queue up on one address.
  const uint64_t previous_key = __shfl_up_sync(kFullMask, key, 1);
  const int previous_cell = __shfl_up_sync(kFullMask, cell, 1);
  if (row >= g.rows) return;
  Place place{0, -1, false};
  if (key != kNoBrick && (lane_id() == 0 || key != previous_key || cell != previous_cell)) {
    for (place = {table.first_slot(key), int16_t(cell)};; place.slot = table.after(place.slot)) {
      const uint64_t found = atomicCAS(
          reinterpret_cast<unsigned long long*>(&table.slots[place.slot].key), kNoBrick, key);
      place.has_inserted_brick = found == kNoBrick;
      if (found == kNoBrick || found == key) break;
    }
    atomicAnd(&table.slots[place.slot].empty_cells, ~(1u << cell));
  }
  places[row] = place;
}

// The second pass gives each brick its run of `owners`. `last_taken` starts as -1.
__global__ __launch_bounds__(kThreads) void allot_runs(int64_t rows, BrickTable table,
                                                       const Place* places, int* last_taken) {
  __shared__ int block_count, block_start;
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const Place place = row < rows ? places[row] : Place{};
  Brick& brick = table.slots[place.slot];
  const int count = place.has_inserted_brick ? __popc(~brick.empty_cells) : 0;
  if (threadIdx.x == 0) block_count = 0;
  __syncthreads();
  const int offset = count ? atomicAdd(&block_count, count) : 0;
  __syncthreads();
  if (threadIdx.x == 0) block_start = atomicAdd(last_taken, block_count) + 1;
  __syncthreads();
  if (count) brick.first = block_start + offset;
}

// The bricks along one axis that a site's window overlaps, within the grid.
template <int Axis>
struct Span {
  static constexpr int kBits = side_bits(Axis), kSide = 1 << kBits;
  int corner, kernel, first, last;

  __device__ __forceinline__ Span(const Geometry& g, const Site& site)
      : corner(site.coords[Axis] - g.axes[Axis].padding),
        kernel(g.axes[Axis].kernel),
        first(max(corner, 0) >> kBits),
        last(min(corner + kernel, g.axes[Axis].size) - 1 >> kBits) {}

  // Returns the tap along the axis of a brick's first cell, which may lie outside the window.
  __device__ __forceinline__ int tap_at(int brick) const { return brick * kSide - corner; }

  // Returns the mask of the brick's cells whose coordinate along the axis is in the window.
  __device__ __forceinline__ unsigned cells_in(int brick) const {
    constexpr int kStride = 1 << 2 * (kAxes - 1 - Axis);
    constexpr unsigned kRepeats = Axis == 3 ? 0x11111111 : Axis == 2 ? 0x10001 : 1;
    const int before = max(-tap_at(brick), 0), end = min(kernel - tap_at(brick), kSide);
    return (~0u >> (32 - (end - before) * kStride) << before * kStride) * kRepeats;
  }
};

// The search. A block takes `block_rows` rows, and a row's threads take turns at its window's
// layers of bricks. They note where each neighbour's owner is in shared memory, from which the
// block then writes its part of the rulebook in one coalesced run.
__global__ __launch_bounds__(kThreads) void search_bricks(const __grid_constant__ Geometry g,
                                                          const __grid_constant__ BrickTable table,
                                                          int centre_tap, int block_rows,
                                                          int* rulebook, int* owner_of_row) {
  // A note is a position in `table.owners`, or kNoPair, or kBadSite, or kOwnRow less the row.
  constexpr int kOwnRow = -3;
  extern __shared__ int4 note_quads[];
  const int64_t first_row = int64_t(blockIdx.x) * block_rows;
  const int entries = min(g.rows - first_row, int64_t(block_rows)) * g.taps;
  const int local_row = threadIdx.x & (block_rows - 1);
  const int64_t row = first_row + local_row;
  const Site site = g.site(min(row, g.rows - 1));
  for (int i = threadIdx.x; 4 * i < entries; i += kThreads)
    note_quads[i] = {kNoPair, kNoPair, kNoPair, kNoPair};
  __syncthreads();

  int* notes = reinterpret_cast<int*>(note_quads) + local_row * g.taps;
  if (row < g.rows && site.batch_index < 0 && threadIdx.x < block_rows)
    notes[centre_tap] = kBadSite, owner_of_row[row] = row;
  const Span<0> ts(g, site);
  const Span<1> zs(g, site);
  const Span<2> ys(g, site);
  const Span<3> xs(g, site);
  const int last_t = row < g.rows && site.batch_index >= 0 ? ts.last : -1;
  CVOPS_NO_UNROLL for (int t = ts.first; t <= last_t; ++t) {
    CVOPS_NO_UNROLL for (int z = zs.first + threadIdx.x / block_rows; z <= zs.last;
                         z += kThreads / block_rows) {
      CVOPS_NO_UNROLL for (int y = ys.first; y <= ys.last; ++y) {
        const unsigned line_cells = zs.cells_in(z) & ys.cells_in(y);
        const uint64_t line_key = table.key_of(site.batch_index, {t, z, y, 0});
        int* line_notes =
            notes +
            ((ts.tap_at(t) * zs.kernel + zs.tap_at(z)) * ys.kernel + ys.tap_at(y)) * xs.kernel;
        CVOPS_NO_UNROLL for (int x = xs.first; x <= xs.last; ++x) {
          const Brick brick = table.find(line_key + x);
          for (unsigned cells = line_cells & xs.cells_in(x) & ~brick.empty_cells; cells;
               cells &= cells - 1) {
            const unsigned cell = __ffs(cells) - 1;
            line_notes[int(cell / 16 * ys.kernel + cell / 4 % 4) * xs.kernel + int(cell % 4) +
                       xs.tap_at(x)] = brick.position_of(cell);
          }
        }
      }
    }
  }
  __syncthreads();
  const bool has_owner = threadIdx.x < block_rows && row < g.rows && site.batch_index >= 0;
  const int owner = has_owner ? __ldg(table.owners + notes[centre_tap]) : 0;
  if (has_owner) notes[centre_tap] = kOwnRow - int(row);
  __syncthreads();

  const auto entry_for = [&](int note) {
    return note >= 0 ? int(__ldg(table.owners + note)) : note > kOwnRow ? note : kOwnRow - note;
  };
  rulebook += first_row * g.taps;
#pragma unroll 2
  for (int i = threadIdx.x; i < entries / 4; i += kThreads) {
    const int4 quad = note_quads[i];
    reinterpret_cast<int4*>(rulebook)[i] = {entry_for(quad.x), entry_for(quad.y), entry_for(quad.z),
                                            entry_for(quad.w)};
  }
  if (const int i = entries / 4 * 4 + threadIdx.x; i < entries)
    rulebook[i] = entry_for(reinterpret_cast<int*>(note_quads)[i]);
  if (has_owner) owner_of_row[row] = owner;
}

// Does what sparse_neighbours in rulebook.h does, with `result` aligned to 16 bytes. If the layer
// is not of its kind, it does nothing, and says so in `has_searched`.
CVOPS_KERNEL(sparse_neighbours_by_bricks, const Context& context, Arg<kIndex, 2> indices,
             Arg<kInt32, 2> result, Arg<kInt32, 1> owner_of_row, GridOptions grid_options,
             KernelOptions kernel_options, int64_t& has_searched) {
  const Geometry g(indices, grid_options, kernel_options);
  int centre_tap = 0;
  for (const Axis& axis : g.axes) centre_tap = centre_tap * axis.kernel + axis.kernel / 2;
  const auto is_dilated = [](const Axis& axis) { return axis.kernel > 1 && axis.dilation > 1; };
  has_searched = g.rows > 0 && g.rows < 1 << 30 && g.taps <= kMaxTaps &&
                 std::none_of(g.axes, g.axes + kAxes, is_dilated);
  if (!has_searched) return;

  // The slots, the owners and the counter after them are one tensor, so that one memset clears
  // them.
  const int64_t capacity = 2 * g.rows;
  Tensor memory = Tensor::dense(Dtype::int32, {4 * capacity + g.rows + 1}),
         place_memory = Tensor::dense(Dtype::int64, {g.rows});
  context.allocate({&memory, &place_memory});
  fill_bytes(context, memory, 0xff);
  BrickTable table{memory.data<Brick>(), memory.data<unsigned>() + 4 * capacity,
                   unsigned(capacity)};
  for (int a = 0; a < kAxes; ++a)
    table.bricks_along[a] = ceil_div(g.axes[a].size, 1 << side_bits(a));
  Place* places = place_memory.data<Place>();

  const Grid by_rows{ceil_div(g.rows, kThreads), kThreads};
  launch(context, insert_bricks, by_rows, g, table, places);
  launch(context, allot_runs, by_rows, g.rows, table, places,
         reinterpret_cast<int*>(table.owners + g.rows));
  for_each(context, g.rows, [=] __device__(int64_t row) {
    if (const Place place = places[row]; place.cell >= 0)
      atomicMin(table.owners + table.slots[place.slot].position_of(place.cell), unsigned(row));
  });
  const int block_rows = g.taps <= 32 ? 128 : g.taps <= 128 ? 64 : 32;
  launch(context, search_bricks,
         {ceil_div(g.rows, block_rows), kThreads, block_rows * g.taps * sizeof(int)}, g, table,
         centre_tap, block_rows, result.data<int>(), owner_of_row.data<int>());
}

}  // namespace
}  // namespace cvops::cuda
