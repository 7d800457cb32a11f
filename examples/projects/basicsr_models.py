"""XPixelGroup/BasicSR: EDVR, StyleGAN2 and its own deformable layers."""

import torch
from _compare import compare, unsettle, without_torchvision_hook
from basicsr.archs import edvr_arch, stylegan2_arch
from basicsr.ops.dcn import DeformConvPack, ModulatedDeformConvPack

edvr, frames = unsettle(edvr_arch.EDVR()), torch.rand(1, 5, 3, 32, 32)
compare("EDVR", edvr, lambda: edvr(frames), without_torchvision_hook)

# Its fused activation has no plain version.
generator, codes = unsettle(stylegan2_arch.StyleGAN2Generator(64)), [torch.randn(2, 512)]
compare("StyleGAN2", generator, lambda: generator(codes)[0], None)

layers = torch.nn.Sequential(DeformConvPack(8, 8, 3, padding=1), ModulatedDeformConvPack(8, 8, 3))
maps = torch.randn(2, 8, 12, 10)
compare("deformable layers", unsettle(layers), lambda: layers(maps), None)
