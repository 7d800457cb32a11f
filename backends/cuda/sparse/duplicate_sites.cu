// The gradient of a submanifold layer's features where several rows have the same site.
#include "cuda/sparse/convolution.cuh"
#include "cuda/sparse/duplicate_sites.cuh"

namespace cvops::cuda {
namespace {

// Builds the gradient's operands. It runs as the last phase of
// duplicate_sites::sum_duplicates_kernel.
//
// Every row at a neighbouring site read the owner, so the owner must gather that site's summed
// gradient. `new_rows` is therefore a copy of the rows followed by those sums, and `new_rulebook`
// points at the sums where needed. A row that is not an owner was read only by itself, so it keeps
// only its centre tap.
struct BuildGradientOperands {
  const uint4* rows;
  const int* rulebook;
  int64_t packs, taps;
  uint4* new_rows;
  DynamicFloatView<float> new_values;
  int* new_rulebook;

  template <typename Sum>
  __device__ void operator()(const duplicate_sites::SiteSums<Sum>& s) const {
    using duplicate_sites::grid_stride_loop;
    grid_stride_loop(min(__ldcg(s.slot_count), s.max_slots()) * s.channels, [&](int64_t i) {
      new_values.set(s.count * s.channels + i, __ldcg(s.sums + i));
    });
    grid_stride_loop(s.count * taps, [&](int64_t i) {
      const int64_t row = i / taps;
      int in_row = rulebook[i] < s.count ? rulebook[i] : -1;
      if (in_row != row && in_row >= 0) {
        const int slot = __ldcg(s.slots + in_row);
        in_row = s.owner_of(row) != row ? -1 : slot < 0 ? in_row : s.count + slot;
      }
      new_rulebook[i] = in_row;
    });
    grid_sync();  // The copy below overwrites the sums' scratch.
    grid_stride_loop(s.count * packs, [&](int64_t i) { new_rows[i] = rows[i]; });
  }
};

}  // namespace

const int* handle_duplicate_sites(const Context& context, const Tensor& features,
                                  const Tensor& rulebook, const Tensor& owners,
                                  GatherSource& second_source) {
  const int64_t in_rows = rulebook.sizes[0] + rulebook.sizes[0] / 2;
  const int64_t packs = features.sizes[1] * size_of(features.dtype) / kMaxLoadBytes;
  if (in_rows > INT_MAX)
    reject("a submanifold layer's gradient has too many rows; split the batch");
  Tensor rows = Tensor::dense(features.dtype, {in_rows, features.sizes[1]});
  Tensor new_rulebook = Tensor::dense(Dtype::int32, {rulebook.numel()});
  context.allocate({&rows, &new_rulebook});
  second_source = {rows.data<uint4>(), new_rulebook.data<int>(), int(in_rows)};
  return duplicate_sites::sum_duplicates(
      context, features, owners, rows.address,
      BuildGradientOperands{features.data<uint4>(), rulebook.data<int>(), packs, rulebook.sizes[1],
                            rows.data<uint4>(), DynamicFloatView<float>(rows),
                            new_rulebook.data<int>()});
}

}  // namespace cvops::cuda
