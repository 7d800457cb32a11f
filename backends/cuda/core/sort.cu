// Implements sort.h. Small sorts use cooperative_sort.cuh, unless the GPU refuses its launch. Other
// sorts and all scans use CUB.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/core/cooperative_sort.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {

// Sorts between the two buffers of each pair, and returns the index of those that hold the result.
static int sort_with_cub(const Context& context, cub::DoubleBuffer<unsigned> keys,
                         cub::DoubleBuffer<int> values, int count, int bits) {
  size_t bytes = 0;
  check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, keys, values, count, 0, bits));
  Tensor workspace = Tensor::dense(Dtype::uint8, {int64_t(bytes)});
  context.allocate({&workspace});
  check(cub::DeviceRadixSort::SortPairs(workspace.address, bytes, keys, values, count, 0, bits,
                                        stream_of(context)));
  return values.selector;
}

static void copy_values(const Context& context, int* target, const int* source, int count) {
  check(cudaMemcpyAsync(target, source, count * sizeof(int), cudaMemcpyDeviceToDevice,
                        stream_of(context)));
}

RadixSorter::RadixSorter(const Context& context, int64_t count) : count_(count) {
  if (count > INT_MAX) reject("it would sort 2^31 items or more; split the batch");
  using namespace cooperative_sort;
  const int items = ceil_div<int64_t>(count, sm_count(context) * kThreads);
  items_per_thread_ = items <= kMaxItems ? items : 0;
  Tensor lists = Tensor::dense(Dtype::int32, {4, ceil_div(count, 64) * 64});
  histograms_ = Tensor::dense(Dtype::int16, {sm_count(context), kBins});
  context.allocate({&lists, &histograms_});
  keys = lists.data<unsigned>(), spare_keys_ = keys + lists.strides[0];
  values = lists.data<int>() + 2 * lists.strides[0], spare_values_ = values + lists.strides[0];
}

void RadixSorter::sort(const Context& context, int bits, int* sorted_values) {
  using namespace cooperative_sort;
  const auto swap_buffers = [&] { std::swap(keys, spare_keys_), std::swap(values, spare_values_); };
  const bool is_sorted = bits == 0 || count_ < 2;
  if (items_per_thread_ && !is_sorted) {
    const int passes = ceil_div(bits, kWidestDigit);
    const Problem problem{{keys, spare_keys_},
                          {values, spare_values_},
                          histograms_.data<uint16_t>(),
                          count_,
                          items_per_thread_,
                          passes,
                          ceil_div(bits, passes),
                          bits,
                          nullptr,
                          sorted_values};
    const Grid grid{ceil_div(count_, items_per_thread_ * kThreads), kThreads, 0, 1, true};
    if (try_launch(context, cooperative_sort::sort, grid, problem)) {
      if (passes % 2) swap_buffers();
      if (sorted_values) values = sorted_values;
      return;
    }
  }
  if (!is_sorted &&
      sort_with_cub(context, {keys, spare_keys_}, {values, spare_values_}, count_, bits) == 1)
    swap_buffers();
  if (!sorted_values) return;
  copy_values(context, sorted_values, values, count_);
  values = sorted_values;
}

constexpr int kTileItems = 2;  // for each thread

int RadixSorter::tile_size(const Context& context) {
  return sm_count(context) * cooperative_sort::kThreads * kTileItems;
}

void RadixSorter::sort_tiles_if(const Context& context, const int* is_needed, unsigned* tile_keys) {
  using namespace cooperative_sort;
  // An even number of passes leaves the values in their original buffer.
  constexpr int kPasses = 4;
  for (int64_t first = 0, tile = tile_size(context); first < count_; first += tile) {
    const int count = std::min(tile, count_ - first);
    const Problem p{{tile_keys + first, spare_keys_ + first},
                    {values + first, spare_values_ + first},
                    histograms_.data<uint16_t>(),
                    count,
                    kTileItems,
                    kPasses,
                    32 / kPasses,
                    32,
                    is_needed};
    const Grid grid{ceil_div(count, kTileItems * kThreads), kThreads, 0, 1, true};
    if (try_launch(context, cooperative_sort::sort, grid, p)) continue;
    // CUB cannot read the flag, so it always sorts.
    if (sort_with_cub(context, {p.keys[0], p.keys[1]}, {p.values[0], p.values[1]}, count, 32) == 1)
      copy_values(context, p.values[0], p.values[1], count);
  }
}

void inclusive_scan(const Context& context, int* values, int64_t count) {
  if (count > INT_MAX) reject("it would count 2^31 items or more; split the batch");
  if (count < 2) return;
  size_t bytes = 0;
  check(cub::DeviceScan::InclusiveSum(nullptr, bytes, values, values, int(count)));
  Tensor workspace = Tensor::dense(Dtype::uint8, {int64_t(bytes)});
  context.allocate({&workspace});
  check(cub::DeviceScan::InclusiveSum(workspace.address, bytes, values, values, int(count),
                                      stream_of(context)));
}

}  // namespace cvops::cuda
