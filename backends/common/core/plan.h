// How an op declares its plan: the function that checks a whole forward pass's arguments, converts
// layouts and dtypes, asks the host for the outputs, and launches kernels. Every host runs the same
// plan, so it must trust nothing of its arguments beyond their declared dtypes and ranks.
//
//   CVOPS_OP(scale, (output), const Plan& plan, Arg<kFloat, 2> input, OptionalArg<kFloat, 1> gain,
//            int64_t power) {
//     plan.require_shape("gain", gain, {input.sizes[1]});
//     plan.require_range("power", power, 1, 8);
//     const Tensor output = plan.output(0, input.dtype, Sizes::of(input));
//     plan.launch("scale", {plan.dense(input), plan.dense(gain, working_dtype(input.dtype)),
//     output},
//                 {{"power", power}});
//   }
//
// The name and the parameters are those of the op's schema in ops/, in its order. The parentheses
// name the outputs. A plan is host code with no SIMD, so one in common/ is compiled once for all of
// the libraries, and finds their kernels by name.
#pragma once

#include "common/core/kernel.h"
#include "common/core/views.h"

namespace cvops {

// One of a kernel's options, written as {"threshold", 0.5} or {"size", {rows, columns}}.
struct Option : CvopsOption {
  Option(const char* name, bool flag);
  Option(const char* name, int integer) : Option(name, int64_t(integer)) {}
  Option(const char* name, int64_t integer);
  Option(const char* name, double number);
  Option(const char* name, const char* text);
  Option(const char* name, const Sizes& integers);
  Option(const char* name, std::initializer_list<int64_t> integers)
      : Option(name, Sizes(integers)) {}
  Option(const char* name, const int64_t* integers, int length);
  Option(const char* name, const double* numbers, int length);
  template <typename Item, int Shortest, int Longest>
  Option(const char* name, const List<Item, Shortest, Longest>& list)
      : Option(name, list.items, list.length) {}
};

struct Options {
  CvopsOption items[CVOPS_MAX_OPTIONS];
  int count = 0;

  Options() {}  // This leaves the items uninitialised, as "= default" would not.
  Options(std::initializer_list<Option> options);
  // Returns both sets of options. Of two that have the same name, the one in `more` is kept.
  Options operator+(const Options& more) const;
};

// A piece of an error message, which is formatted only if the error is raised.
class Printable {
 public:
  Printable(const char* text) : kind_(Kind::text), text_(text) {}
  template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
  Printable(Integer integer) : kind_(Kind::integer), integer_(integer) {}
  Printable(double number) : kind_(Kind::number), number_(number) {}
  Printable(Dtype dtype);
  Printable(const Sizes& sizes) : kind_(Kind::list), list_{sizes.items, sizes.length} {}
  // A tensor is printed as its shape.
  Printable(const Tensor& tensor) : kind_(Kind::list), list_{tensor.sizes, tensor.dims} {}
  template <int Shortest, int Longest>
  Printable(const IntList<Shortest, Longest>& list)
      : kind_(Kind::list), list_{list.items, list.length} {}

 private:
  friend class Plan;
  struct Integers {
    const int64_t* items;
    int length;
  };
  enum class Kind { text, integer, number, list } kind_;
  union {
    const char* text_;
    int64_t integer_;
    double number_;
    Integers list_;
  };
};

// What a kernel returns through its int64_t& parameters, in their order.
struct Results {
  int64_t items[CVOPS_MAX_RESULTS];
  int64_t operator[](int index) const { return items[index]; }
};

// In `require_shape`, this stands for any size.
constexpr int64_t kAnySize = -1;

class Plan : public Context {
 public:
  Plan(const Context& context, const CvopsOp& op) : Context(context), op_(op) {}

  bool is_cuda() const { return device_type() == kDLCUDA; }
  // Whether the host lets products of this tensor round their factors to TF32.
  bool allows_tf32(const Tensor& features) const;
  bool is_deterministic() const;
  // Returns an integer that this library exports by CVOPS_CONSTANT.
  int64_t constant(const char* name) const;

  // ---- Checks. Each message begins with the op's name. An absent tensor passes them all.

  // Write the message as {"rois has ", rois.sizes[1], " columns; expected 5"}.
  [[noreturn]] void refuse(std::initializer_list<Printable> message) const;
  void require(bool holds, std::initializer_list<Printable> message) const {
    if (!holds) refuse(message);
  }
  void require_shape(const char* name, const Tensor& tensor, const Sizes& shape) const;
  // These ranges include both ends.
  void require_range(const char* name, int64_t value, int64_t lowest, int64_t highest) const;
  template <int Shortest, int Longest>
  void require_range(const char* name, const IntList<Shortest, Longest>& list, int64_t lowest,
                     int64_t highest) const {
    for (int i = 0; i < list.length; ++i) require_range(name, list.items[i], lowest, highest);
  }
  void require_finite(const char* name, double value) const;
  // Checks the values of a contiguous int32 or int64 tensor, on the CPU only. On CUDA that would
  // wait for the stream, so there the kernels themselves must be safe from bad values.
  void require_values(const char* name, const Tensor& indices, int64_t lowest,
                      int64_t highest) const;

  // ---- Memory. Scratch lasts until the plan returns, or until the ScratchScope around it ends.

  // Has the host create an uninitialised output. Its sizes may come from an earlier kernel.
  Tensor output(int index, Dtype dtype, const Sizes& sizes,
                Layout layout = Layout::contiguous) const;
  Tensor scratch(Dtype dtype, const Sizes& sizes, Layout layout = Layout::contiguous) const;

  // These return the tensor dense in that dtype and layout, as a scratch copy only if one is
  // needed. An absent tensor stays absent.
  Tensor dense(const Tensor& tensor, Layout layout = Layout::contiguous) const {
    return dense(tensor, tensor.dtype, layout);
  }
  Tensor dense(const Tensor& tensor, Dtype dtype, Layout layout = Layout::contiguous) const;
  // The same, at an address that suits 16-byte loads.
  Tensor aligned(const Tensor& tensor, Dtype dtype, Layout layout = Layout::contiguous) const;
  // A contiguous int32 or int64 tensor, as `Indices` in indices.h reads it.
  Tensor as_indices(const Tensor& tensor) const;
  // A contiguous tensor for the kernels of portable.h: on the CPU, 16-bit floats become float32.
  Tensor as_portable(const Tensor& tensor) const;

  // ---- Work

  // Copies between tensors of the same shape, and of any strides and dtypes.
  void copy(const Tensor& source, const Tensor& target) const;
  // Sets every byte of a dense tensor: 0 gives zeros, and 0xff gives -1 or NaN.
  void fill_bytes(const Tensor& tensor, int byte) const;
  // The host's batched matrix product. See `multiply` in cvops_kernels.h.
  void multiply(const Tensor& left, const Tensor& right, const Tensor& product) const;
  // Runs a kernel of this library, and frees the scratch that it took. {} is an absent tensor.
  Results launch(const char* kernel, std::initializer_list<Tensor> tensors,
                 const Options& options = {}) const;

  // The library calls this after the plan has returned.
  void require_all_outputs() const;

 private:
  Tensor unallocated(Dtype dtype, const Sizes& sizes, Layout layout) const;

  const CvopsOp& op_;
  mutable unsigned created_outputs_ = 0;  // a bit for each
};

// Frees the scratch that was taken during its lifetime, which keeps a long plan's peak memory low.
class ScratchScope {
 public:
  explicit ScratchScope(const Context& context);
  ScratchScope(const ScratchScope&) = delete;
  ~ScratchScope();

 private:
  const Context& context_;
  size_t earlier_blocks_;
};

// The dtype that holds all these floats without rounding: float64 if any has it, or else float32.
Dtype common_dtype(std::initializer_list<Tensor> tensors);

// The dtype in which kernels take geometry beside these features. It is the features' own if all of
// the tensors have it, and otherwise the working dtype, so that float32 is not rounded to 16 bits.
Dtype geometry_dtype(const Tensor& features, std::initializer_list<Tensor> tensors);

// For static initialisers. `outputs` is the text of their names, in parentheses.
bool export_op(const Kernel& plan, const char* outputs, bool is_private);

}  // namespace cvops

#define CVOPS_DECLARE_OP(name, outputs, is_private, ...)                                       \
  void name##_plan(__VA_ARGS__);                                                               \
  const bool name##_op_is_exported = ::cvops::export_op(                                       \
      ::cvops::describe<name##_plan>(#name, #__VA_ARGS__, name##_plan), #outputs, is_private); \
  void name##_plan(__VA_ARGS__)

#define CVOPS_OP(name, outputs, ...) CVOPS_DECLARE_OP(name, outputs, false, __VA_ARGS__)

// A plan that only cvops' Python calls, such as a backward pass that shares its forward pass's
// preparation. It may trust its arguments, and an output that it does not create is None.
#define CVOPS_PRIVATE_OP(name, outputs, ...) CVOPS_DECLARE_OP(name, outputs, true, __VA_ARGS__)
