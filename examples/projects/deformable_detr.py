"""fundamentalvision/Deformable-DETR: ResNet-50, on an image of 800 x 1,066."""

from types import SimpleNamespace
from unittest import mock

import torch
import torchvision
from _compare import DEVICE, compare, unsettle
from models import backbone, deformable_detr, deformable_transformer, position_encoding
from models.ops.functions.ms_deform_attn_func import ms_deform_attn_core_pytorch as core
from models.ops.modules import ms_deform_attn

resnet = torchvision.models.resnet50(zero_init_residual=True, norm_layer=backbone.FrozenBatchNorm2d)
positions = position_encoding.PositionEmbeddingSine(128, normalize=True)
body = backbone.Joiner(backbone.BackboneBase(resnet, True, True), positions)
transformer = deformable_transformer.DeformableTransformer(return_intermediate_dec=True)
model = unsettle(deformable_detr.DeformableDETR(body, transformer, 91, 300, 4)).eval()
image = torch.rand(3, 800, 1066, device=DEVICE)
plain = SimpleNamespace(
    apply=lambda value, shapes, starts, locations, weights, step: core(
        value, shapes, locations, weights
    )
)
compare(
    "Deformable DETR",
    model,
    lambda: model([image])["pred_logits"],
    lambda: mock.patch.object(ms_deform_attn, "MSDeformAttnFunction", plain),
)
