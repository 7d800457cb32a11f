"""erikwijmans/Pointnet2_PyTorch, from `pointnet2_ops_lib/`: down to 32 centres and back up."""

import torch
from _compare import compare
from pointnet2_ops.pointnet2_modules import PointnetFPModule, PointnetSAModuleMSG

down, up = PointnetSAModuleMSG(32, [0.5, 1], [8, 16], [[4, 8], [4, 8]]), PointnetFPModule([20, 8])
points, features = torch.randn(2, 500, 3), torch.randn(2, 4, 500, requires_grad=True)


def run() -> torch.Tensor:
    centres, pooled = down(points, features)
    return up(points, centres, features, pooled)


compare("PointNet++", torch.nn.ModuleList([down, up]), run, None)
