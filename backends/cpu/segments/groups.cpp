// The CPU's part of common/segments/kernels.h: SIMD packs, a counting sort, and the loop of tasks.
#include "cpu/core/portable.h"

// Some of these headers need the names that the header above defines.
#include "common/core/indices.h"
#include "common/segments/lanes.h"
#include "cpu/core/math.h"

namespace cvops::cpu {
namespace {

typedef int32_t Int32s __attribute__((vector_size(kVectorBytes)));

// T is float or one of the 16-bit floats.
template <typename T>
struct VectorLanes {
  using Stored = T;
  using Scalar = float;
  using Values = Floats;
  using Rows = Int32s;
  static constexpr int kChannels = kLanes<T>;

  CVOPS_INLINE static Floats load(const T* source, int count) {
    return count == kChannels ? cpu::load(source) : cpu::load(source, count);
  }
  CVOPS_INLINE static void store(T* target, Floats values, int count) {
    count == kChannels ? cpu::store(target, values) : cpu::store(target, values, count);
  }
  CVOPS_INLINE static void store_rows(int64_t* target, Int32s rows, int count) {
    int lanes[kChannels];
    std::memcpy(lanes, &rows, sizeof(rows));
    count == kChannels ? std::copy_n(lanes, kChannels, target) : std::copy_n(lanes, count, target);
  }
  CVOPS_INLINE static Floats exp(Floats values) { return Math::exp(values); }

  template <typename Mask, typename V>
  CVOPS_INLINE static V select(Mask condition, V chosen, V otherwise) {
    return condition ? chosen : otherwise;
  }
};

template <typename Body>
void dispatch_lanes(Dtype dtype, int64_t, const Body& body) {
  dispatch_float_type(dtype, [&](auto stored) {
    using T = decltype(stored);
    body(std::conditional_t<std::is_same_v<T, double>, ScalarLanes<T>, VectorLanes<T>>{});
  });
}

// The processor runs ahead by itself. But it cannot foresee the rows of a sorted index, and it
// follows the passes over a chunk's packs less well than one pass through memory.
constexpr int kRowsInFlight = 1, kPrefetchDistance = 16, kRowsAhead = 64;

CVOPS_INLINE void prefetch_row(const char* first, int64_t stride, const int* order, int position) {
  const int row = order ? order[position + kPrefetchDistance] : position + kRowsAhead;
  __builtin_prefetch(first + row * stride);
}

const int* sort_by_group(const Context& context, const Tensor& index, int64_t count,
                         Tensor& offsets) {
  const int rows = index.sizes[0];
  Tensor sorted = Tensor::dense(Dtype::int32, {rows + kPrefetchDistance});
  offsets = Tensor::dense(Dtype::int32, {count + 3});
  context.allocate({&sorted, &offsets});
  const auto group_of = [groups = Indices(index), count](int row)
                            CVOPS_INLINE_LAMBDA { return std::min<uint64_t>(groups[row], count); };
  // Each group's size is counted two entries late. After the scan its start is then one entry late,
  // and advancing that to its end leaves the next group's start in the right place.
  int *starts = offsets.data<int>(), *order = sorted.data<int>();
  std::fill_n(starts, count + 3, 0);
  for (int row = 0; row < rows; ++row) ++starts[group_of(row) + 2];
  inclusive_scan(context, starts, count + 3);
  for (int row = 0; row < rows; ++row) order[starts[group_of(row) + 1]++] = row;
  std::fill_n(order + rows, kPrefetchDistance, 0);
  return order;
}

// On the CPU, the op has already refused bad indices and offsets.
void mark_errors(const Context&, const Tensor&, const Tensor&, const Tensor&, int, int, int) {}

// Threads take blocks of items as they become free, since tasks differ in length. A task is found
// once for all its packs.
template <typename Job>
void for_each_task(const Context& context, int64_t batch, int items, int64_t packs,
                   const Job& job) {
  constexpr int kWorkPerTask = 256;
  const int64_t tasks = batch * items;
  const int64_t block = std::clamp<int64_t>(tasks / (16 * context.threads), 1, 256);
  parallel_region(context, ceil_div(tasks, block), packs, tasks * packs * kWorkPerTask,
                  [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t number, int64_t first_pack, int64_t last_pack) {
      // The compiler can see that no store aliases the members of a local copy.
      const Job local_job = job;
      int64_t b = number * block / items;
      int item = number * block % items;
      for (int64_t left = std::min(block, tasks - number * block); left > 0; --left) {
        if (const auto task = local_job.find(item); !task.is_idle) {
          for (int64_t pack = first_pack; pack < last_pack; ++pack) local_job.run(task, b, pack);
        }
        if (++item == items) item = 0, ++b;
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu

#include "common/segments/kernels.h"
