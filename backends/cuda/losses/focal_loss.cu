// The entry points of the sigmoid and softmax focal losses on CUDA. common/losses/README.md shows
// which kernel runs when.
#include "cuda/losses/sigmoid.cuh"
#include "cuda/losses/softmax.cuh"

namespace cvops::cuda::focal {
namespace {

// input is (N, C), contiguous and aligned to 16 bytes. target (N,) and weight (C,) are contiguous.
// With `sums`, which is scratch for the partial sums, output is a scalar. Without it, output is (N,
// C).
CVOPS_KERNEL(sigmoid_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 2> output, LossOptions options) {
  forward<Sigmoid>(context, input, target, weight, sums, output, options);
}

// grad is a scalar or (N, C), and grad_input is (N, C). Both are contiguous and aligned as input
// is.
CVOPS_KERNEL(sigmoid_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 2> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Sigmoid>(context, input, target, weight, grad, grad_input, options);
}

// The tensors are as for the sigmoid loss, except that an unreduced output is (N,).
CVOPS_KERNEL(softmax_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 1> output, LossOptions options) {
  forward<Softmax>(context, input, target, weight, sums, output, options);
}

// grad is a scalar or (N,). grad_input is (N, C), contiguous and aligned as input is.
CVOPS_KERNEL(softmax_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 1> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Softmax>(context, input, target, weight, grad, grad_input, options);
}

}  // namespace
}  // namespace cvops::cuda::focal
