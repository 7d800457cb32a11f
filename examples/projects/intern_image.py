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


def without_the_step(*args: object) -> torch.Tensor:
    """The plain version takes the Function's arguments, but for `im2col_step`."""
    *shared, _im2col_step, remove_center = args
    return core(*shared, remove_center)


plain = SimpleNamespace(apply=without_the_step)
compare(
    "InternImage-T",
    unsettle(model).eval(),
    lambda: model(images),
    lambda: mock.patch.object(dcnv3, "DCNv3Function", plain),
)
