"""torchvision's Mask R-CNN, ResNet-50, on an image of 800 x 1,066 with 8 objects."""

import sys

import torch
from _compare import DEVICE, compare, report_times, without_torchvision_hook
from torchvision.models.detection import maskrcnn_resnet50_fpn

model = maskrcnn_resnet50_fpn(weights_backbone=None, box_score_thresh=0.0)
images, corners = [torch.rand(3, 800, 1066, device=DEVICE)], torch.rand(8, 2) * 500
truth = {
    "boxes": torch.cat([corners, corners + 30 + torch.rand(8, 2) * 250], 1),
    "labels": torch.arange(1, 9),
    "masks": torch.rand(8, 800, 1066).round().byte(),
}
truth = {name: each.to(DEVICE) for name, each in truth.items()}
compare(
    "Mask R-CNN",
    model,
    lambda: torch.stack(list(model(images, [truth]).values())),
    without_torchvision_hook,
)
if "--time" in sys.argv:
    report_times(
        "inference", torch.no_grad()(lambda: model.eval()(images)), without_torchvision_hook
    )
