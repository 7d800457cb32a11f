// Sums and means of a few channels by index, which cost less than a sort would, and the gradient of
// any sum or mean by index.
#pragma once

#include "cpu/segments/lanes.h"

// This header needs the names that the one above defines.
#include "common/segments/schedule.h"

namespace cvops::cpu {
namespace {

// Reduces the groups [first, last) of one entry of the batch. `totals` has a row for each group,
// with its sums and then its size. They are float64, which large map coordinates need.
template <int Channels>
CVOPS_NOINLINE void sum_group_range(const float* input, const Indices index, int rows, int first,
                                    int last, bool is_mean, double* totals, float* output) {
  constexpr int kColumns = Channels + 1, kBlock = 256;
  std::fill(totals + int64_t(first) * kColumns, totals + int64_t(last) * kColumns, 0);
  for (int begin = 0; begin < rows; begin += kBlock) {
    // A branch on whether a row is in the range would be mispredicted, so the rows are listed
    // first.
    int members[kBlock], count = 0;
    for (int row = begin, end = std::min(begin + kBlock, rows); row < end; ++row)
      members[count] = row, count += uint64_t(index[row]) - first < uint64_t(last - first);
    for (int i = 0; i < count; ++i) {
      const int64_t row = members[i];
      double* total = totals + index[row] * kColumns;
      for (int c = 0; c < Channels; ++c) total[c] += input[row * Channels + c];
      total[Channels] += 1;
    }
  }
  for (int64_t group = first; group < last; ++group) {
    const double* total = totals + group * kColumns;
    const double scale = is_mean ? 1 / std::max(total[Channels], 1.0) : 1;
    for (int c = 0; c < Channels; ++c) output[group * Channels + c] = total[c] * scale;
  }
}

// A thread owns a range of groups, and scans the whole index for their rows. So the order of each
// sum is that of the rows, with any number of threads.
bool sum_without_sorting(const Context& context, const GroupedShape& shape, const Tensor& input,
                         const Tensor& index, const Tensor& output, bool is_mean,
                         bool /*deterministic*/) {
  constexpr decltype(&sum_group_range<1>) kByChannels[] = {sum_group_range<1>, sum_group_range<2>,
                                                           sum_group_range<3>, sum_group_range<4>};
  const int64_t channels = shape.channels;
  if (input.dtype != Dtype::float32 || channels < 1 || channels > int64_t(std::size(kByChannels)))
    return false;
  Tensor totals = Tensor::dense(Dtype::float64, {shape.batch, shape.count, channels + 1});
  context.allocate({&totals});
  parallel_region(context, shape.batch, shape.count, input.numel() + totals.numel(),
                  [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t b, int64_t first, int64_t last) {
      kByChannels[channels - 1](input.data<float>() + b * shape.rows * channels, Indices(index),
                                shape.rows, first, last, is_mean,
                                totals.data<double>() + b * totals.strides[0],
                                output.data<float>() + b * shape.count * channels);
    });
  });
  return true;
}

// Gives each row its group's gradient, which for a mean is divided by the group's size.
void repeat_by_index(const Context& context, const GroupedShape& shape, const Tensor& grad,
                     const Tensor& index, const Tensor& grad_input, bool is_mean) {
  const Indices groups(index);
  Tensor counted;
  if (is_mean) {
    counted = Tensor::dense(Dtype::int32, {shape.count + 1});
    context.allocate({&counted});
    int* sizes = counted.data<int>();
    std::fill_n(sizes, shape.count + 1, 0);
    for (int row = 0; row < shape.rows; ++row)
      ++sizes[std::min<uint64_t>(groups[row], shape.count)];
  }
  dispatch_lanes(grad.dtype, shape.channels, [&](auto lanes) {
    using L = decltype(lanes);
    using T = typename L::Stored;
    for_each(context, shape.batch, shape.rows,
             [shape, groups, sizes = counted.data<int>(), source = grad.data<T>(),
              target = grad_input.data<T>()](int64_t b, int64_t row) {
      const int64_t group = groups[row], channels = shape.channels;
      for (int64_t c = 0; c < channels; c += L::kChannels) {
        const int count = std::min<int64_t>(channels - c, L::kChannels);
        typename L::Values share{};
        if (uint64_t(group) < uint64_t(shape.count)) {
          share = L::load(source + (b * shape.count + group) * channels + c, count);
          if (sizes) share = share / typename L::Scalar(sizes[group]);
        }
        L::store(target + (b * shape.rows + row) * channels + c, share, count);
      }
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
