"""CharlesShang/DCNv2: its layers, which have no plain version."""

import torch
from _compare import compare, unsettle
from dcn_v2 import DCN, DCNPooling

layers = torch.nn.ModuleList(
    [DCN(16, 16, 3, 1, 1, deformable_groups=2), DCNPooling(0.5, 7, 16, False, trans_std=0.1)]
)
maps, boxes = torch.randn(2, 16, 32, 32), torch.tensor([[0.0, 4, 6, 40, 50], [1, 9, 2, 30, 33]])
compare("DCNv2", unsettle(layers), lambda: layers[1](layers[0](maps), boxes), None)
