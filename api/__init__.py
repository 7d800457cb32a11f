"""Fast, exact computer-vision operators for PyTorch, on any device."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from cvops._command import needs_no_ops as _needs_no_ops
from cvops._paths import declare_ops as _declare_ops
from cvops._paths import lazy_submodules as _lazy_submodules

if not _needs_no_ops():
    import cvops.backends  # noqa: F401 (adds the built-in backends)
    from cvops._libraries import library_path
    from cvops.ops.attention.dcnv3 import DCNv3, dcnv3
    from cvops.ops.attention.dcnv4 import DCNv4, dcnv4
    from cvops.ops.attention.deformable_aggregation import deformable_aggregation
    from cvops.ops.attention.multi_scale_deform_attn import (
        MultiScaleDeformableAttention,
        MultiScaleDeformableAttnFunction,
        fused_ms_deform_attn,
        ms_deform_attn,
        multi_scale_deformable_attn_pytorch,
    )
    from cvops.ops.bev.bev_pool import bev_pool
    from cvops.ops.boxes.bbox import bbox_overlaps
    from cvops.ops.boxes.box_iou_rotated import box_iou_rotated
    from cvops.ops.boxes.nms import batched_nms, nms, nms_match, nms_quadri, nms_rotated, soft_nms
    from cvops.ops.boxes3d.iou3d import (
        boxes_iou3d,
        boxes_iou_bev,
        boxes_overlap_bev,
        nms3d,
        nms3d_normal,
        nms_bev,
        nms_normal_bev,
    )
    from cvops.ops.boxes3d.points_in_boxes import (
        points_in_boxes_all,
        points_in_boxes_cpu,
        points_in_boxes_part,
    )
    from cvops.ops.boxes3d.roiaware_pool3d import RoIAwarePool3d, RoIAwarePool3dFunction
    from cvops.ops.boxes3d.roipoint_pool3d import RoIPointPool3d, RoIPointPool3dFunction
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
    from cvops.ops.filters.correlation import Correlation
    from cvops.ops.filters.filtered_lrelu import filtered_lrelu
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
    from cvops.ops.masks.components import connected_components
    from cvops.ops.plain.cc_attention import CrissCrossAttention
    from cvops.ops.plain.conv2d_gradfix import conv2d, conv_transpose2d
    from cvops.ops.plain.corner_pool import CornerPool
    from cvops.ops.plain.deprecated_wrappers import Conv2d, ConvTranspose2d, Linear, MaxPool2d
    from cvops.ops.plain.info import get_compiler_version, get_compiling_cuda_version
    from cvops.ops.plain.point_sample import (
        SimpleRoIAlign,
        point_sample,
        rel_roi_point_to_rel_img_point,
    )
    from cvops.ops.plain.saconv import SAConv2d
    from cvops.ops.plain.sync_bn import SyncBatchNorm
    from cvops.ops.points.assign_score_withk import assign_score_withk
    from cvops.ops.points.ball_query import ball_query
    from cvops.ops.points.chamfer_distance import chamfer_distance
    from cvops.ops.points.cylinder_query import cylinder_query
    from cvops.ops.points.furthest_point_sample import (
        furthest_point_sample,
        furthest_point_sample_with_dist,
    )
    from cvops.ops.points.gather_points import gather_points
    from cvops.ops.points.group_points import GroupAll, QueryAndGroup, grouping_operation
    from cvops.ops.points.knn import knn
    from cvops.ops.points.points_sampler import PointsSampler
    from cvops.ops.points.ragged import ragged_ball_query, ragged_furthest_point_sample, ragged_knn
    from cvops.ops.points.three_interpolate import three_interpolate
    from cvops.ops.points.three_nn import three_nn
    from cvops.ops.points.voxel_query import voxel_query
    from cvops.ops.polygons.box_iou_quadri import box_iou_quadri
    from cvops.ops.polygons.convex_iou import convex_giou, convex_iou
    from cvops.ops.polygons.diff_iou_rotated import diff_iou_rotated_2d, diff_iou_rotated_3d
    from cvops.ops.polygons.min_area_polygons import min_area_polygons
    from cvops.ops.polygons.points_in_polygons import points_in_polygons
    from cvops.ops.rearrange.active_rotated_filter import active_rotated_filter
    from cvops.ops.rearrange.psa_mask import PSAMask, PSAMaskFunction, psa_mask
    from cvops.ops.rearrange.tin_shift import TINShift, TINShiftFunction, tin_shift
    from cvops.ops.roi.bezier_align import BezierAlign, bezier_align
    from cvops.ops.roi.border_align import BorderAlign, border_align
    from cvops.ops.roi.deform_roi_pool import (
        DeformRoIPool,
        DeformRoIPoolFunction,
        DeformRoIPoolPack,
        ModulatedDeformRoIPoolPack,
        deform_roi_pool,
    )
    from cvops.ops.roi.prroi_pool import PrRoIPool, prroi_pool
    from cvops.ops.roi.ps_roi_align import PSRoIAlign, ps_roi_align
    from cvops.ops.roi.ps_roi_pool import PSRoIPool, ps_roi_pool
    from cvops.ops.roi.pyramid_roi_align import pyramid_roi_align
    from cvops.ops.roi.riroi_align_rotated import RiRoIAlignRotated, riroi_align_rotated
    from cvops.ops.roi.roi_align import RoIAlign, RoIAlignFunction, roi_align
    from cvops.ops.roi.roi_align_rotated import (
        RoIAlignRotated,
        RoIAlignRotatedFunction,
        roi_align_rotated,
    )
    from cvops.ops.roi.roi_pool import RoIPool, RoIPoolFunction, roi_pool
    from cvops.ops.roi.rotated_feature_align import rotated_feature_align
    from cvops.ops.segments.reduce import scatter_reduce, segment_reduce
    from cvops.ops.segments.softmax import scatter_softmax, segment_softmax
    from cvops.ops.sparse.sparse_conv import (
        SparseConv2d,
        SparseConv3d,
        SparseConvTranspose2d,
        SparseConvTranspose3d,
        SparseInverseConv2d,
        SparseInverseConv3d,
        SubMConv2d,
        SubMConv3d,
    )
    from cvops.ops.sparse.sparse_conv_onto import SparseConvOnto
    from cvops.ops.sparse.sparse_fusion import fused_sparse_conv
    from cvops.ops.sparse.sparse_modules import SparseModule, SparseSequential
    from cvops.ops.sparse.sparse_pool import (
        SparseAvgPool2d,
        SparseAvgPool3d,
        SparseGlobalAvgPool,
        SparseGlobalMaxPool,
        SparseMaxPool2d,
        SparseMaxPool3d,
    )
    from cvops.ops.sparse.sparse_structure import SparseConvTensor, scatter_nd
    from cvops.ops.text.contour_expand import contour_expand
    from cvops.ops.text.pixel_group import pixel_group
    from cvops.ops.voxels.scatter_points import DynamicScatter, dynamic_scatter
    from cvops.ops.voxels.voxelize import Voxelization, voxelization
    from cvops.registry import BackendError, BackendWarning, explain, use_backend, use_onnx_nodes

    _declare_ops()

if not _TYPE_CHECKING:  # to which it would make every misspelt name an attribute
    __getattr__ = _lazy_submodules(__name__, "compat", "testing", "tools")

__version__ = "0.1.0"

__all__ = [
    "CARAFE",
    "BackendError",
    "BackendWarning",
    "BezierAlign",
    "BorderAlign",
    "CARAFEFunction",
    "CARAFENaive",
    "CARAFEPack",
    "Conv2d",
    "ConvTranspose2d",
    "CornerPool",
    "Correlation",
    "CrissCrossAttention",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dFunction",
    "DeformConv2dPack",
    "DeformConv3d",
    "DeformRoIPool",
    "DeformRoIPoolFunction",
    "DeformRoIPoolPack",
    "DynamicScatter",
    "FusedBiasLeakyReLU",
    "FusedBiasLeakyReLUFunction",
    "GroupAll",
    "Linear",
    "MaskedConv2d",
    "MaskedConv2dFunction",
    "MaxPool2d",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformRoIPoolPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "PSAMask",
    "PSAMaskFunction",
    "PSRoIAlign",
    "PSRoIPool",
    "PointsSampler",
    "PrRoIPool",
    "QueryAndGroup",
    "RiRoIAlignRotated",
    "RoIAlign",
    "RoIAlignFunction",
    "RoIAlignRotated",
    "RoIAlignRotatedFunction",
    "RoIAwarePool3d",
    "RoIAwarePool3dFunction",
    "RoIPointPool3d",
    "RoIPointPool3dFunction",
    "RoIPool",
    "RoIPoolFunction",
    "SAConv2d",
    "SigmoidFocalLoss",
    "SigmoidFocalLossFunction",
    "SimpleRoIAlign",
    "SoftmaxFocalLoss",
    "SoftmaxFocalLossFunction",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvOnto",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "SyncBatchNorm",
    "TINShift",
    "TINShiftFunction",
    "Voxelization",
    "active_rotated_filter",
    "assign_score_withk",
    "ball_query",
    "batched_nms",
    "bbox_overlaps",
    "bev_pool",
    "bezier_align",
    "bias_act",
    "border_align",
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "carafe",
    "carafe_naive",
    "chamfer_distance",
    "connected_components",
    "contour_expand",
    "conv2d",
    "conv_transpose2d",
    "convert_old_dcn_keys",
    "convex_giou",
    "convex_iou",
    "cylinder_query",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "deform_conv3d",
    "deform_roi_pool",
    "deformable_aggregation",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "downsample2d",
    "dynamic_scatter",
    "explain",
    "filter2d",
    "filtered_lrelu",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "fused_bias_leakyrelu",
    "fused_ms_deform_attn",
    "fused_sparse_conv",
    "gather_points",
    "get_compiler_version",
    "get_compiling_cuda_version",
    "grouping_operation",
    "knn",
    "library_path",
    "masked_conv2d",
    "min_area_polygons",
    "modulated_deform_conv2d",
    "ms_deform_attn",
    "multi_scale_deformable_attn_pytorch",
    "nms",
    "nms3d",
    "nms3d_normal",
    "nms_bev",
    "nms_match",
    "nms_normal_bev",
    "nms_quadri",
    "nms_rotated",
    "pixel_group",
    "point_sample",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "points_in_polygons",
    "prroi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "psa_mask",
    "pyramid_roi_align",
    "ragged_ball_query",
    "ragged_furthest_point_sample",
    "ragged_knn",
    "rel_roi_point_to_rel_img_point",
    "riroi_align_rotated",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "rotated_feature_align",
    "scatter_nd",
    "scatter_reduce",
    "scatter_softmax",
    "segment_reduce",
    "segment_softmax",
    "sigmoid_focal_loss",
    "soft_nms",
    "softmax_focal_loss",
    "three_interpolate",
    "three_nn",
    "tin_shift",
    "upfirdn2d",
    "upsample2d",
    "use_backend",
    "use_onnx_nodes",
    "voxel_query",
    "voxelization",
]
