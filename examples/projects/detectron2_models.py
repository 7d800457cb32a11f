"""facebookresearch/detectron2: Mask R-CNN with deformable convolution, and a rotated R-CNN."""

import torch
from _compare import compare, unsettle
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, RotatedBoxes
from detectron2.utils.events import EventStorage

ROTATED = {
    "PROPOSAL_GENERATOR.NAME": "RRPN",
    "ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "RPN.BBOX_REG_WEIGHTS": (1.0, 1.0, 1.0, 1.0, 1.0),
    "ROI_HEADS.NAME": "RROIHeads",
    "ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0, 1.0),
    "MASK_ON": False,
}
upright = Boxes(torch.tensor([[20.0, 30, 120, 150]]))


def train(name: str, boxes: Boxes, options: dict[str, object]) -> None:
    settings = get_cfg()
    settings.merge_from_file("configs/Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml")
    for key, value in {"DEVICE": "cpu", "RESNETS.NORM": "GN", **options}.items():
        settings.merge_from_list([f"MODEL.{key}", value])
    model = unsettle(build_model(settings))
    truth = Instances((192, 256), gt_boxes=boxes, gt_classes=torch.tensor([1]))
    truth.gt_masks = BitMasks(torch.rand(1, 192, 256) > 0.5)
    batch = [{"image": torch.rand(3, 192, 256) * 255, "instances": truth}]
    with EventStorage():
        compare(name, model, lambda: torch.stack(list(model(batch).values())), None)
    model.eval()(batch)


train("Mask R-CNN, DCNv1", upright, {})
train("Mask R-CNN, DCNv2", upright, {"RESNETS.DEFORM_MODULATED": True})
train("rotated R-CNN", RotatedBoxes(torch.tensor([[90.0, 80, 100, 50, 30]])), ROTATED)
