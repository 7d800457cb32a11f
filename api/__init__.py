"""Fast, exact computer-vision operators for PyTorch, on any device."""

import cvops._cores  # first, before torch is imported
import cvops.backends  # noqa: F401 (adds the built-in backends)
from cvops._paths import declare_ops as _declare_ops
from cvops.ops.attention.dcnv3 import DCNv3, dcnv3
from cvops.ops.attention.dcnv4 import DCNv4, dcnv4
from cvops.ops.attention.multi_scale_deform_attn import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
    ms_deform_attn,
    multi_scale_deformable_attn_pytorch,
)
from cvops.ops.boxes.bbox import bbox_overlaps
from cvops.ops.boxes.box_iou_rotated import box_iou_rotated
from cvops.ops.boxes.nms import batched_nms, nms, nms_match, nms_rotated, soft_nms
from cvops.ops.convolution.deform_conv import (
    DeformConv2d,
    DeformConv2dFunction,
    DeformConv2dPack,
    DeformConv3d,
    convert_old_dcn_keys,
    deform_conv2d,
    deform_conv3d,
)
from cvops.ops.convolution.masked_conv import MaskedConv2d, MaskedConv2dFunction, masked_conv2d
from cvops.ops.convolution.modulated_deform_conv import (
    ModulatedDeformConv2d,
    ModulatedDeformConv2dFunction,
    ModulatedDeformConv2dPack,
    modulated_deform_conv2d,
)
from cvops.ops.filters.bias_act import bias_act
from cvops.ops.filters.carafe import (
    CARAFE,
    CARAFEFunction,
    CARAFENaive,
    CARAFEPack,
    carafe,
    carafe_naive,
)
from cvops.ops.filters.fused_bias_leakyrelu import (
    FusedBiasLeakyReLU,
    FusedBiasLeakyReLUFunction,
    fused_bias_leakyrelu,
)
from cvops.ops.filters.upfirdn2d import downsample2d, filter2d, upfirdn2d, upsample2d
from cvops.ops.losses.focal_loss import (
    SigmoidFocalLoss,
    SigmoidFocalLossFunction,
    SoftmaxFocalLoss,
    SoftmaxFocalLossFunction,
    sigmoid_focal_loss,
    softmax_focal_loss,
)
from cvops.ops.rearrange.psa_mask import PSAMask, PSAMaskFunction, psa_mask
from cvops.ops.rearrange.tin_shift import TINShift, TINShiftFunction, tin_shift
from cvops.ops.roi.deform_roi_pool import (
    DeformRoIPool,
    DeformRoIPoolFunction,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
    deform_roi_pool,
)
from cvops.ops.roi.roi_align import RoIAlign, RoIAlignFunction, roi_align
from cvops.ops.roi.roi_align_rotated import (
    RoIAlignRotated,
    RoIAlignRotatedFunction,
    roi_align_rotated,
)
from cvops.ops.roi.roi_pool import RoIPool, RoIPoolFunction, roi_pool
from cvops.registry import BackendError, BackendWarning, explain, use_backend

_declare_ops()

__version__ = "0.1.0"

__all__ = [
    "CARAFE",
    "BackendError",
    "BackendWarning",
    "CARAFEFunction",
    "CARAFENaive",
    "CARAFEPack",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dFunction",
    "DeformConv2dPack",
    "DeformConv3d",
    "DeformRoIPool",
    "DeformRoIPoolFunction",
    "DeformRoIPoolPack",
    "FusedBiasLeakyReLU",
    "FusedBiasLeakyReLUFunction",
    "MaskedConv2d",
    "MaskedConv2dFunction",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformRoIPoolPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "PSAMask",
    "PSAMaskFunction",
    "RoIAlign",
    "RoIAlignFunction",
    "RoIAlignRotated",
    "RoIAlignRotatedFunction",
    "RoIPool",
    "RoIPoolFunction",
    "SigmoidFocalLoss",
    "SigmoidFocalLossFunction",
    "SoftmaxFocalLoss",
    "SoftmaxFocalLossFunction",
    "TINShift",
    "TINShiftFunction",
    "batched_nms",
    "bbox_overlaps",
    "bias_act",
    "box_iou_rotated",
    "carafe",
    "carafe_naive",
    "convert_old_dcn_keys",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "deform_conv3d",
    "deform_roi_pool",
    "downsample2d",
    "explain",
    "filter2d",
    "fused_bias_leakyrelu",
    "masked_conv2d",
    "modulated_deform_conv2d",
    "ms_deform_attn",
    "multi_scale_deformable_attn_pytorch",
    "nms",
    "nms_match",
    "nms_rotated",
    "psa_mask",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "sigmoid_focal_loss",
    "soft_nms",
    "softmax_focal_loss",
    "tin_shift",
    "upfirdn2d",
    "upsample2d",
    "use_backend",
]
