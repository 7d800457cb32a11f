"""The names and argument orders of the DCNv2 extension that many repositories carry a copy of."""

from cvops.ops.convolution.dcnv2_conv import (
    DeformConv2d,
    DeformConv2dPack,
    DeformConv3d,
    DeformConv3dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
    _DeformConv2d,
    _DeformConv3d,
    _ModulatedDeformConv2d,
)
from cvops.ops.convolution.dcnv2_original import DCN, DCNv2, dcn_v2_conv
from cvops.ops.roi.deform_psroi_pool import (
    DeformRoIPooling,
    DeformRoIPoolingPack,
    _DeformRoIPooling,
)

__all__ = [
    "DCN",
    "DCNPooling",
    "DCNv2",
    "DCNv2Pooling",
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformConv3d",
    "DeformConv3dPack",
    "DeformRoIPooling",
    "DeformRoIPoolingPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "_DeformConv2d",
    "_DeformConv3d",
    "_DeformRoIPooling",
    "_ModulatedDeformConv2d",
    "dcn_v2_conv",
    "dcn_v2_pooling",
]

DCNv2Pooling, DCNPooling, dcn_v2_pooling = DeformRoIPooling, DeformRoIPoolingPack, _DeformRoIPooling
