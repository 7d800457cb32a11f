"""facebookresearch/Mask2Former: ResNet-50, with detectron2 on PYTHONPATH."""

from unittest import mock

import torch
from _compare import compare, unsettle
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects.deeplab import add_deeplab_config
from mask2former import add_maskformer2_config
from mask2former.modeling.pixel_decoder.ops.modules import ms_deform_attn

settings = get_cfg()
add_deeplab_config(settings)
add_maskformer2_config(settings)
settings.merge_from_file("configs/coco/instance-segmentation/maskformer2_R50_bs16_50ep.yaml")
settings.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.RESNETS.NORM", "GN"])
model, images = unsettle(build_model(settings)).eval(), torch.randn(1, 3, 256, 320)
compare(
    "Mask2Former",
    model,
    lambda: model.sem_seg_head(model.backbone(images))["aux_outputs"][0]["pred_masks"],
    # Any exception sends it to its plain version.
    lambda: mock.patch.object(ms_deform_attn, "MSDeformAttnFunction", None),
)
