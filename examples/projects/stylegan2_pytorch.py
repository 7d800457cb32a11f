"""rosinality/stylegan2-pytorch: generator and discriminator, on 2 images, or 8 on a GPU."""

import importlib
import warnings

import torch
from _compare import DEVICE, compare, originals, unsettle
from op import fused_act

stylegan2 = importlib.import_module("model")  # which `_compare` has put within reach
warnings.filterwarnings("ignore", "conv2d_gradfix")
both = torch.nn.ModuleList([stylegan2.Generator(256, 512, 8), stylegan2.Discriminator(256)])
codes = [torch.randn(8 if DEVICE == "cuda" else 2, 512, device=DEVICE)]
plain = originals(
    (stylegan2, "upfirdn2d"), (stylegan2, "fused_leaky_relu"), (fused_act, "fused_leaky_relu")
)
# On a GPU the originals call the extension, and so cvops.
compare(
    "StyleGAN2",
    unsettle(both),
    lambda: both[1](both[0](codes)[0]),
    plain if DEVICE == "cpu" else None,
)
