"""NVlabs/stylegan3: the generators of StyleGAN3-T and StyleGAN2, at 64 x 64."""

import torch
from _compare import compare, originals, unsettle
from torch_utils.ops import bias_act, filtered_lrelu, upfirdn2d
from training import networks_stylegan2, networks_stylegan3

plain = originals(
    (bias_act, "bias_act"), (upfirdn2d, "upfirdn2d"), (filtered_lrelu, "filtered_lrelu")
)
codes = torch.randn(2, 512)
new, old = (
    unsettle(each.Generator(512, 0, 512, 64, 3, channel_base=4096, channel_max=128))
    for each in (networks_stylegan3, networks_stylegan2)
)
compare("StyleGAN3", new, lambda: new(codes, None), plain)
compare("StyleGAN2", old, lambda: old(codes, None), plain)
