// Both focal losses; common/losses/README.md is the map.
#include "cuda/losses/sigmoid.cuh"
#include "cuda/losses/softmax.cuh"

namespace cvops::cuda::focal {
namespace {

CVOPS_KERNEL(sigmoid_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 2> output, LossOptions options) {
  forward<Sigmoid>(context, input, target, weight, sums, output, options);
}

CVOPS_KERNEL(sigmoid_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 2> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Sigmoid>(context, input, target, weight, grad, grad_input, options);
}

CVOPS_KERNEL(softmax_focal_loss_forward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, OptionalArg<kFloat64, 1> sums,
             Arg<kSame, 0, 1> output, LossOptions options) {
  forward<Softmax>(context, input, target, weight, sums, output, options);
}

CVOPS_KERNEL(softmax_focal_loss_backward, const Context& context, Arg<kFloat, 2> input,
             Arg<kInt64, 1> target, OptionalArg<kWorking, 1> weight, Arg<kSame, 0, 1> grad,
             Arg<kSame, 2> grad_input, LossOptions options) {
  backward<Softmax>(context, input, target, weight, grad, grad_input, options);
}

}  // namespace
}  // namespace cvops::cuda::focal
