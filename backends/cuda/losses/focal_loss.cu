// Both focal losses; common/losses/README.md is the map.
#include "cuda/losses/sigmoid.cuh"
#include "cuda/losses/softmax.cuh"

namespace cvops::cuda::focal {
namespace {

constexpr auto sigmoid_focal_loss_forward = forward<Sigmoid>;
constexpr auto sigmoid_focal_loss_backward = backward<Sigmoid>;
constexpr auto softmax_focal_loss_forward = forward<Softmax>;
constexpr auto softmax_focal_loss_backward = backward<Softmax>;
CVOPS_KERNEL(sigmoid_focal_loss_forward);
CVOPS_KERNEL(sigmoid_focal_loss_backward);
CVOPS_KERNEL(softmax_focal_loss_forward);
CVOPS_KERNEL(softmax_focal_loss_backward);

}  // namespace
}  // namespace cvops::cuda::focal
