"""IDEA-Research/GroundingDINO: Swin-T. It downloads bert-base-uncased."""

import torch
from _compare import compare, originals, unsettle
from groundingdino.models import build_model
from groundingdino.models.GroundingDINO import ms_deform_attn
from groundingdino.util.slconfig import SLConfig

settings = SLConfig.fromfile("groundingdino/config/GroundingDINO_SwinT_OGC.py")
settings.use_checkpoint = settings.use_transformer_ckpt = False
model, images = unsettle(build_model(settings)).eval(), torch.rand(1, 3, 320, 416)
compare(
    "Grounding DINO",
    model,
    lambda: model(images, captions=["a cat . a dog ."])["pred_boxes"],
    originals((ms_deform_attn, "multi_scale_deformable_attn_pytorch")),
)
