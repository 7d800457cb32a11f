"""The extension of erikwijmans/Pointnet2_PyTorch."""

from cvops.compat import Adapter

adapter = Adapter("pointnet2", "The extension `pointnet2_ops._ext`.")
adapter.extension("pointnet2_ops._ext", contents=f"{__name__}.extension")
