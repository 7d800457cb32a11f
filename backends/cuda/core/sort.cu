// Implements sort.h. Small sorts use cooperative_sort.cuh, and large sorts and all scans use CUB.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/core/cooperative_sort.cuh"
#include "cuda/core/sort.h"

namespace cvops::cuda {

RadixSorter::RadixSorter(const Context& context, int64_t count) : count_(count) {
  if (count > INT_MAX) reject("it would sort 2^31 items or more; split the batch");
  using namespace cooperative_sort;
  const int items = ceil_div<int64_t>(count, sm_count(context) * kThreads);
  items_per_thread_ = items <= kMaxItems ? items : 0;
  size_t bytes = sm_count(context) * kBins * sizeof(uint16_t);
  if (!items_per_thread_) {
    cub::DoubleBuffer<unsigned> no_keys;
    cub::DoubleBuffer<int> no_values;
    check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, no_keys, no_values, count_));
  }
  Tensor lists = Tensor::dense(Dtype::int32, {4, ceil_div(count, 64) * 64});
  workspace_ = Tensor::dense(Dtype::uint8, {int64_t(bytes)});
  context.allocate({&lists, &workspace_});
  keys = lists.data<unsigned>(), spare_keys_ = keys + lists.strides[0];
  values = lists.data<int>() + 2 * lists.strides[0], spare_values_ = values + lists.strides[0];
}

void RadixSorter::sort(const Context& context, int bits, int* sorted_values) {
  const bool is_sorted = bits == 0 || count_ < 2;
  if (items_per_thread_ && !is_sorted) {
    using namespace cooperative_sort;
    const int passes = ceil_div(bits, kWidestDigit);
    launch(context, cooperative_sort::sort,
           {ceil_div(count_, items_per_thread_ * kThreads), kThreads, 0, 1, true},
           Problem{{keys, spare_keys_},
                   {values, spare_values_},
                   workspace_.data<uint16_t>(),
                   count_,
                   items_per_thread_,
                   passes,
                   ceil_div(bits, passes),
                   bits,
                   nullptr,
                   sorted_values});
    if (passes % 2) std::swap(keys, spare_keys_), std::swap(values, spare_values_);
    if (sorted_values) values = sorted_values;
    return;
  }
  if (!is_sorted) {
    cub::DoubleBuffer<unsigned> both_keys(keys, spare_keys_);
    cub::DoubleBuffer<int> both_values(values, spare_values_);
    size_t bytes = workspace_.bytes();
    check(cub::DeviceRadixSort::SortPairs(workspace_.address, bytes, both_keys, both_values, count_,
                                          0, bits, stream_of(context)));
    keys = both_keys.Current(), spare_keys_ = both_keys.Alternate();
    values = both_values.Current(), spare_values_ = both_values.Alternate();
  }
  if (!sorted_values) return;
  check(cudaMemcpyAsync(sorted_values, values, count_ * sizeof(int), cudaMemcpyDeviceToDevice,
                        stream_of(context)));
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
  Tensor histograms = Tensor::dense(Dtype::int16, {sm_count(context), kBins});
  context.allocate({&histograms});
  for (int64_t first = 0, tile = tile_size(context); first < count_; first += tile) {
    const int count = std::min(tile, count_ - first);
    launch(context, cooperative_sort::sort,
           {ceil_div(count, kTileItems * kThreads), kThreads, 0, 1, true},
           Problem{{tile_keys + first, spare_keys_ + first},
                   {values + first, spare_values_ + first},
                   histograms.data<uint16_t>(),
                   count,
                   kTileItems,
                   kPasses,
                   32 / kPasses,
                   32,
                   is_needed});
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
