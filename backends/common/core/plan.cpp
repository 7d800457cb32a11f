#include "common/core/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/core/library.h"
#include "common/core/plan_parts.h"
#include "common/core/signature.h"

namespace cvops {
namespace {

// Faulting a large CPU tensor in by 4 KiB pages takes longer than most kernels take to fill it.
void ask_for_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (device_type() != kDLCPU || tensor.bytes() < int64_t(2 * kHugePage)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.address);
  const uintptr_t first = ceil_div(start, kHugePage) * kHugePage;
  const uintptr_t last = (start + tensor.bytes()) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Returns the first value that is out of range, or null.
template <typename Integer>
const Integer* find_outside(const Tensor& tensor, int64_t lowest, int64_t highest) {
  using Unsigned = std::make_unsigned_t<Integer>;
  const Integer *first = tensor.data<Integer>(), *last = first + tensor.numel();
  lowest = std::max<int64_t>(lowest, std::numeric_limits<Integer>::min());
  highest = std::min<int64_t>(highest, std::numeric_limits<Integer>::max());
  if (lowest > highest) return first == last ? nullptr : first;
  const auto is_outside = [low = Unsigned(lowest), high = Unsigned(highest)](Integer x) {
    return Unsigned(x) - low > high - low;
  };
  // A block of a fixed length has no branch, so the compiler vectorises it.
  constexpr int kBlock = 64;
  for (; last - first >= kBlock; first += kBlock) {
    Unsigned count = 0;
    for (int i = 0; i < kBlock; ++i) count += is_outside(first[i]);
    if (count) break;
  }
  const Integer* found = std::find_if(first, last, is_outside);
  return found == last ? nullptr : found;
}

}  // namespace

// ---- Options

Option::Option(const char* name, bool flag) : Option(name, int64_t(flag)) { type = CVOPS_FLAG; }
Option::Option(const char* name, int64_t integer) : Option(name, &integer, 1) {}
Option::Option(const char* name, double number) : Option(name, &number, 1) {}
Option::Option(const char* name, const Sizes& integers)
    : Option(name, integers.items, integers.length) {}

Option::Option(const char* name, const char* text) : CvopsOption{name, CVOPS_TEXT, 1} {
  value.text = text;
}

Option::Option(const char* name, const int64_t* integers, int length)
    : CvopsOption{name, CVOPS_INTEGERS, length} {
  std::copy_n(integers, length, value.integers);
}

Option::Option(const char* name, const double* numbers, int length)
    : CvopsOption{name, CVOPS_NUMBERS, length} {
  std::copy_n(numbers, length, value.numbers);
}

Options::Options(std::initializer_list<Option> options) {
  if (options.size() > CVOPS_MAX_OPTIONS) fail("cvops: a plan passed too many options");
  for (const Option& option : options) items[count++] = option;
}

Options Options::operator+(const Options& more) const {
  Options both = more;
  for (const CvopsOption* option = items; option < items + count; ++option) {
    const auto replaces = [&](const CvopsOption& x) { return !std::strcmp(x.name, option->name); };
    if (std::any_of(more.items, more.items + more.count, replaces)) continue;
    if (both.count == CVOPS_MAX_OPTIONS) fail("cvops: a plan passed too many options");
    both.items[both.count++] = *option;
  }
  return both;
}

// ---- Settings

bool Plan::allows_tf32(const Tensor& features) const {
  return features.dtype == Dtype::float32 && is_cuda() && host->setting &&
         host->setting(host->user, CVOPS_ALLOWS_TF32);
}

bool Plan::is_deterministic() const {
  return !host->setting || host->setting(host->user, CVOPS_IS_DETERMINISTIC);
}

int64_t Plan::constant(const char* name) const { return constant_named(name); }

// ---- Checks

Printable::Printable(Dtype dtype) : Printable(name_of(dtype)) {}

void Plan::refuse(std::initializer_list<Printable> message) const {
  std::string text = std::string(op_.name) + ": ";
  for (const Printable& piece : message) {
    if (piece.kind_ == Printable::Kind::text) text += piece.text_;
    if (piece.kind_ == Printable::Kind::integer) text += std::to_string(piece.integer_);
    if (piece.kind_ == Printable::Kind::number) {
      char digits[32];
      std::snprintf(digits, sizeof(digits), "%g", piece.number_);
      text += digits;
    }
    if (piece.kind_ == Printable::Kind::list) {
      text += "(";
      for (int i = 0; i < piece.list_.length; ++i)
        text += (i ? ", " : "") + std::to_string(piece.list_.items[i]);
      text += ")";
    }
  }
  reject(text.c_str());
}

void Plan::require_shape(const char* name, const Tensor& tensor, const Sizes& shape) const {
  if (!tensor) return;
  require(tensor.dims == shape.length,
          {name, " has shape ", tensor, "; expected ", shape.length, " axes"});
  Sizes expected = shape;
  for (int axis = 0; axis < shape.length; ++axis) {
    if (shape.items[axis] == kAnySize) expected.items[axis] = tensor.sizes[axis];
  }
  require(std::equal(expected.items, expected.items + shape.length, tensor.sizes),
          {name, " has shape ", tensor, "; expected ", expected});
}

void Plan::require_range(const char* name, int64_t value, int64_t lowest, int64_t highest) const {
  if (value >= lowest && value <= highest) return;
  if (highest == INT64_MAX)
    refuse({name, " has the value ", value, "; expected at least ", lowest});
  if (lowest == INT64_MIN) refuse({name, " has the value ", value, "; expected at most ", highest});
  refuse({name, " has the value ", value, "; expected ", lowest, " to ", highest});
}

void Plan::require_finite(const char* name, double value) const {
  require(std::isfinite(value), {name, " is ", value, "; expected a finite number"});
}

bool are_within(const Tensor& indices, int64_t lowest, int64_t highest) {
  return indices.dtype == Dtype::int64 ? !find_outside<int64_t>(indices, lowest, highest)
                                       : !find_outside<int32_t>(indices, lowest, highest);
}

void Plan::require_values(const char* name, const Tensor& indices, int64_t lowest,
                          int64_t highest) const {
  if (is_cuda() || !indices) return;
  if (indices.dtype == Dtype::int64) {
    if (const auto* bad = find_outside<int64_t>(indices, lowest, highest))
      require_range(name, *bad, lowest, highest);
  } else if (const auto* bad = find_outside<int32_t>(indices, lowest, highest)) {
    require_range(name, *bad, lowest, highest);
  }
}

void Plan::require_all_outputs() const {
  if (!op_.is_private && created_outputs_ != (1u << op_.output_count) - 1)
    fail("cvops: a plan has left an output out");
}

// ---- Memory

Tensor Plan::unallocated(Dtype dtype, const Sizes& sizes, Layout layout) const {
  // No machine has this much memory, and sums of several such sizes cannot overflow.
  constexpr int64_t kMostElements = int64_t(1) << 52;
  const bool has_negative =
      std::any_of(sizes.items, sizes.items + sizes.length, [](int64_t x) { return x < 0; });
  require(!has_negative && sizes.product() <= kMostElements,
          {"the arguments ask for a tensor of shape ", sizes, ", which cannot exist"});
  return dense_view(nullptr, dtype, sizes, layout);
}

Tensor Plan::output(int index, Dtype dtype, const Sizes& sizes, Layout layout) const {
  if (index >= op_.output_count || created_outputs_ >> index & 1)
    fail("cvops: a plan has created an output twice, or one that its op lacks");
  created_outputs_ |= 1u << index;
  Tensor tensor = unallocated(dtype, sizes, layout);
  DLTensor wanted = as_dlpack(tensor, device);
  if (layout == Layout::contiguous) wanted.strides = nullptr;
  require(host->allocate_output, {"the host has no allocate_output"});
  if (host->allocate_output(host->user, index, &wanted)) throw std::bad_alloc();
  if (tensor.numel()) tensor.address = wanted.data;
  ask_for_huge_pages(tensor);
  return tensor;
}

Tensor Plan::scratch(Dtype dtype, const Sizes& sizes, Layout layout) const {
  Tensor tensor = unallocated(dtype, sizes, layout);
  allocate({&tensor});
  ask_for_huge_pages(tensor);
  return tensor;
}

Tensor Plan::dense(const Tensor& tensor, Dtype dtype, Layout layout) const {
  if (!tensor) return tensor;
  if (tensor.dtype == dtype && is_dense(tensor, layout))
    return dense_view(tensor.address, dtype, Sizes::of(tensor), layout);
  const Tensor target = scratch(dtype, Sizes::of(tensor), layout);
  copy(tensor, target);
  return target;
}

Tensor Plan::aligned(const Tensor& tensor, Dtype dtype, Layout layout) const {
  const Tensor source = dense(tensor, dtype, layout);
  if (reinterpret_cast<uintptr_t>(source.address) % 16 == 0) return source;
  const Tensor target = scratch(dtype, Sizes::of(tensor), layout);
  copy(source, target);
  return target;
}

Tensor Plan::as_indices(const Tensor& tensor) const {
  return dense(tensor, tensor.dtype == Dtype::int32 ? Dtype::int32 : Dtype::int64);
}

Tensor Plan::as_portable(const Tensor& tensor) const {
  return dense(tensor, is_cuda() ? tensor.dtype : working_dtype(tensor.dtype));
}

Dtype common_dtype(std::initializer_list<Tensor> tensors) {
  const auto is_wide = [](const Tensor& x) { return x && x.dtype == Dtype::float64; };
  return std::any_of(tensors.begin(), tensors.end(), is_wide) ? Dtype::float64 : Dtype::float32;
}

Dtype geometry_dtype(const Tensor& features, std::initializer_list<Tensor> tensors) {
  const auto differs = [&](const Tensor& x) { return x && x.dtype != features.dtype; };
  return std::any_of(tensors.begin(), tensors.end(), differs) ? working_dtype(features.dtype)
                                                              : features.dtype;
}

// ---- Work

// The kernel gets the axes in the order of the target's memory, and merged wherever both tensors
// allow it. So it sees a dense copy as one row, and a change of layout as a batch of transposes.
void Plan::copy(const Tensor& source, const Tensor& target) const {
  if (source.dims != target.dims ||
      !std::equal(source.sizes, source.sizes + source.dims, target.sizes))
    fail("cvops: a plan has copied between tensors of different shapes");
  if (target.numel() == 0) return;
  Tensor from{source.address, source.dtype, 0}, to{target.address, target.dtype, 0};
  for (unsigned taken = 0;;) {
    int axis = -1;  // the outermost one that is left
    for (int each = 0; each < target.dims; ++each) {
      if (taken >> each & 1 || target.sizes[each] == 1) continue;
      if (axis < 0 || target.strides[each] > target.strides[axis]) axis = each;
    }
    if (axis < 0) break;
    taken |= 1u << axis;
    const int64_t size = target.sizes[axis];
    const bool merges = to.dims > 0 && from.strides[to.dims - 1] == size * source.strides[axis] &&
                        to.strides[to.dims - 1] == size * target.strides[axis];
    if (!merges) to.sizes[to.dims++] = 1;
    const int last = to.dims - 1;
    from.sizes[last] = to.sizes[last] *= size;
    from.strides[last] = source.strides[axis], to.strides[last] = target.strides[axis];
  }
  from.dims = to.dims;
  if (to.dims == 0) from = reshaped(from, {1}), to = reshaped(to, {1});

  const bool can_transpose =
      to.dtype == from.dtype && (only(to.dtype) & (is_cuda() ? kFloat : kFloat32));
  if (can_transpose && (to.dims == 2 || to.dims == 3) && is_dense(to)) {
    // Narrow matrices would leave most of a transposing tile empty.
    constexpr int64_t kShortestSide = 8;
    const Sizes batch = (to.dims == 2 ? Sizes{1} : Sizes{}) + Sizes::of(to);
    const Tensor matrices = permuted(expanded(from, batch), {0, 2, 1});
    if (is_dense(matrices) && std::min(batch.items[1], batch.items[2]) >= kShortestSide) {
      launch("transposed", {dense(matrices), reshaped(to, batch)});
      return;
    }
  }
  launch("copy_strided", {from, to});
}

void Plan::fill_bytes(const Tensor& tensor, int byte) const {
  const Tensor bytes = dense_view(tensor.address, Dtype::uint8, {tensor.bytes()});
  if (tensor.numel()) launch("set_bytes", {bytes}, {{"byte", byte}});
}

void Plan::multiply(const Tensor& left, const Tensor& right, const Tensor& product) const {
  const DLTensor views[] = {as_dlpack(left, device), as_dlpack(right, device),
                            as_dlpack(product, device)};
  require(host->multiply, {"the host has no multiply"});
  if (host->multiply(host->user, &views[0], &views[1], &views[2]))
    fail("cvops: the host's matrix product failed");
}

Results Plan::launch(const char* kernel, std::initializer_list<Tensor> tensors,
                     const Options& options) const {
  if (tensors.size() > CVOPS_MAX_TENSORS) fail("cvops: a plan passed too many tensors");
  DLTensor views[CVOPS_MAX_TENSORS];
  const DLTensor* given[CVOPS_MAX_TENSORS];
  int count = 0;
  for (const Tensor& tensor : tensors) {
    given[count] = tensor ? &(views[count] = as_dlpack(tensor, device)) : nullptr;
    ++count;
  }
  CvopsOutcome outcome;
  launch_kernel(kernel, *this, given, count, options.items, options.count, outcome);
  Results results{};
  std::copy_n(outcome.results, outcome.result_count, results.items);
  return results;
}

}  // namespace cvops
