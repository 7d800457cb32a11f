"""NVlabs/stylegan3: the generators of StyleGAN3-T and StyleGAN2, in float32."""

import torch
from _compare import DEVICE, compare, originals, unsettle
from torch_utils.ops import bias_act, filtered_lrelu, upfirdn2d
from training import networks_stylegan2, networks_stylegan3

plain = originals(
    (bias_act, "bias_act"), (upfirdn2d, "upfirdn2d"), (filtered_lrelu, "filtered_lrelu")
)
batch, side, base, most = (4, 256, 16384, 512) if DEVICE == "cuda" else (2, 64, 4096, 128)
codes = torch.randn(batch, 512, device=DEVICE)
new, old = (
    unsettle(
        each.Generator(512, 0, 512, side, 3, channel_base=base, channel_max=most, num_fp16_res=0)
    )
    for each in (networks_stylegan3, networks_stylegan2)
)
compare("StyleGAN3", new, lambda: new(codes, None), plain)
compare("StyleGAN2", old, lambda: old(codes, None), plain)
