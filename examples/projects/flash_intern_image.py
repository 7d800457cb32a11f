"""OpenGVLab/DCNv4, from `classification/`: FlashInternImage-T. It has no plain version.

With `../DCNv4_op` on PYTHONPATH the layers are the project's own, and otherwise cvops'.
"""

import torch
from _compare import compare, unsettle
from models.flash_intern_image import FlashInternImage

model = FlashInternImage(channels=64, depths=[4, 4, 18, 4], groups=[4, 8, 16, 32])
images = torch.randn(2, 3, 224, 224)
compare("FlashInternImage-T", unsettle(model).eval(), lambda: model(images), None)
