"""OpenGVLab/InternImage, from `classification/`: InternImage-T on 8 images, or 64 on a GPU."""

from types import SimpleNamespace
from unittest import mock

import torch
from _compare import DEVICE, compare, unsettle
from models.intern_image import InternImage
from ops_dcnv3.functions import dcnv3_core_pytorch as core
from ops_dcnv3.modules import dcnv3

model = InternImage(channels=64, depths=[4, 4, 18, 4], groups=[4, 8, 16, 32], layer_scale=None)
images = torch.randn(64 if DEVICE == "cuda" else 8, 3, 224, 224, device=DEVICE)
plain = SimpleNamespace(apply=lambda *args: core(*args[:14], args[15]))
compare(
    "InternImage-T",
    unsettle(model).eval(),
    lambda: model(images),
    lambda: mock.patch.object(dcnv3, "DCNv3Function", plain),
)
