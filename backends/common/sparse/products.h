// What the plans of the ops that move features by a rulebook share. convolution_plans.cpp defines
// these functions.
#pragma once

#include "common/core/plan_parts.h"

namespace cvops::sparse {

constexpr int64_t kMostTaps = 1 << 16, kMostChannels = 1 << 24;

// ---- Checks

// Rulebooks name rows by int32.
void require_int32_rows(const Plan& plan, const char* name, const Tensor& tensor);
// Only the shape is checked. The kernels take an entry that is too large as no pair.
void require_table(const Plan& plan, const Tensor& table);
// Checks the arguments that tie a convolution to its input's sites. The last three may be absent.
void require_sites(const Plan& plan, const Tensor& features, const Tensor& table, bool is_symmetric,
                   const Tensor& owners, const Tensor& indices, const Tensor& expected_indices);

// ---- Memory

// Returns features (N, C) in the layout that the convolutions' kernels need. On the CPU that is
// contiguous float32 or float64. On CUDA each row is a whole number of aligned 16-byte packs, so
// the channels are padded with zeros.
Tensor as_rows(const Plan& plan, const Tensor& features);

// Creates the op's first output, and has fill(target) compute it. The CPU's kernels write no 16-bit
// floats, so there the target may be float32 scratch, which is rounded afterwards.
template <typename Fill>
void fill_output(const Plan& plan, Dtype dtype, const Sizes& sizes, const Fill& fill) {
  write_output(plan, 0, dtype, sizes, plan.is_cuda() ? dtype : working_dtype(dtype), fill);
}

// A tensor that is derived from a rulebook, and which Python keeps between calls (cache.py). A
// private op takes it as an optional argument, and returns it as an output if it had to build it.
struct Cached {
  static constexpr int kNoOutput = -1;
  Tensor tensor;
  int output = kNoOutput;

  // Calls build(target) unless the tensor is known.
  template <typename Build>
  Tensor get(const Plan& plan, const Sizes& sizes, const Build& build) {
    if (tensor) return tensor;
    tensor = output == kNoOutput ? plan.scratch(Dtype::int32, sizes)
                                 : plan.output(output, Dtype::int32, sizes);
    build(tensor);
    return tensor;
  }
};

// ---- The implicit GEMM

// output[m] = bias + the sum over the taps k of rows[table[m, k]] @ weight[k].
struct Product {
  // `rows` come from `as_rows`, and the others may have any strides. `weight` is (*kernel, I, O),
  // or with `outputs_first` (O, *kernel, I). The CPU needs it and `bias` in the dtype of `rows`.
  Tensor rows, weight, bias, table;
  // If these two differ, the rulebook is stale and the whole output is NaN.
  Tensor indices, expected_indices;
  bool outputs_first = false;
  bool is_mirrored = false;  // This reverses the weight's taps.

  // The rest is for CUDA alone. `sparse_conv` in cuda/sparse/convolution.cu describes it.
  Tensor order, owners;
  double busy_share = 1;
  int64_t groups = 1;
};

// `output` (M, O) is contiguous, and has the dtype of `product.rows`.
void multiply(const Plan& plan, const Product& product, const Tensor& output);

// Whether the CPU finds that a rulebook was built for other indices. CUDA's kernels look
// themselves.
bool is_stale(const Plan& plan, const Tensor& indices, const Tensor& expected_indices);

// The arguments of `sparse_conv_backward` in cuda/sparse/convolution.cu, which describes them.
struct Gradients {
  Tensor grad, weight;
  bool outputs_first = false;
  int64_t groups = 1;
  Tensor grad_features, reverse, order, owners;
  bool is_mirrored = false;
  Tensor grad_weight, rows, table;
  Cached pair_lists;
};

void compute_gradients_on_cuda(const Plan& plan, Gradients gradients);

}  // namespace cvops::sparse
