"""A call of every public function and layer, for tests of the code around the operators.

A function that is an op's `OpRecord.function`, and a layer with a `LayerRecord`, come from those.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from support import RECORDS
from torch import nn, rand, randn

import cvops
from cvops.testing.record import layer_records


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class Call(NamedTuple):
    """`inputs(n)` gives the arguments for so many images, boxes or points."""

    module: Callable[[], nn.Module]
    inputs: Callable[[int], tuple]
    has_onnx_form: bool = True


def corners(n):
    return rand(n, 4).cumsum(1) * 4


def rotated(*shape):
    return rand(*shape, 5) * 3 + 0.5


def solids(*shape):
    return rand(*shape, 7) * 3 + 0.5


def maps(n, channels=4):
    return randn(n, channels, 7, 9)


def rois(n, columns):
    return nn.functional.pad(rand(n, columns) * 6 + 1, (1, 0))


def clouds(n):
    return rand(2, n + 4, 3), rand(2, n + 2, 3)


def scored(make):
    return lambda n: (make(n), rand(n))


def quadrilaterals(n):
    return cvops.diff_iou_rotated.box2corners(rotated(1, n))[0].flatten(1)


def pair(make, *shape):
    return lambda n: (make(*shape, n), make(*shape, n))


def with_filter(n):
    return maps(n), rand(3)


def by_index(n):
    return randn(n + 4, 2), torch.randint(-1, 3, (n + 4,))


def by_offsets(n):
    return randn(n + 4, 2), torch.randint(n + 5, (n,)).sort()[0]


def in_boxes(n):
    return rand(2, n + 2, 3) * 3, solids(2, n)


# By name: the arguments that are tensors, and then the others by keyword.
FUNCTIONS = {
    "active_rotated_filter": (
        lambda n: (randn(n, 2, 1, 1, 2), torch.tensor([[[[1, 2], [2, 1]]]], dtype=torch.int32)),
        {},
    ),
    "assign_score_withk": (
        lambda n: (
            rand(n, 5, 2, 3),
            rand(n, 6, 3, 4),
            rand(n, 6, 3, 4),
            torch.randint(6, (n, 5, 2)),
        ),
        {"aggregate": "max"},
    ),
    "bezier_align": (
        lambda n: (maps(2), rois(n, 16)),
        {"output_size": 2, "spatial_scale": 0.5, "sampling_ratio": 2},
    ),
    "border_align": (lambda n: (maps(n), rand(n, 5, 4) * 6), {"pool_size": 2}),
    "carafe_naive": (
        lambda n: (maps(n), rand(n, 9, 7, 9)),
        {"kernel_size": 3, "group_size": 1, "scale_factor": 1},
    ),
    "conv2d": (lambda n: (maps(n), randn(2, 4, 3, 3)), {}),
    "conv_transpose2d": (lambda n: (maps(n), randn(4, 2, 3, 3)), {}),
    "deform_conv2d": (lambda n: (maps(n), maps(n, 2), randn(6, 4, 1, 1)), {}),
    "deform_conv3d": (
        lambda n: (randn(n, 2, 5, 6, 7), randn(n, 3, 5, 6, 7), randn(4, 2, 1, 1, 1)),
        {},
    ),
    "downsample2d": (with_filter, {"gain": 0.5}),
    "filter2d": (with_filter, {"gain": 0.5}),
    "filtered_lrelu": (lambda n: (maps(n), rand(12), rand(12)), {"up": 2, "down": 2, "padding": 9}),
    "fused_bias_leakyrelu": (lambda n: (maps(n), randn(4)), {"negative_slope": 0.1}),
    "grouping_operation": (lambda n: (randn(n, 4, 6), torch.randint(6, (n, 5, 2))), {}),
    "modulated_deform_conv2d": (lambda n: (maps(n), maps(n, 2), maps(n, 1), randn(6, 4, 1, 1)), {}),
    "nms": (scored(corners), {"iou_threshold": 0.5}),
    "point_sample": (lambda n: (maps(n), rand(n, 5, 2)), {}),
    "pyramid_roi_align": (lambda n: (maps(2), rois(n, 4).cumsum(1)), {}),
    "rel_roi_point_to_rel_img_point": (lambda n: (corners(n), rand(n, 5, 2)), {"img": (7, 9)}),
    "riroi_align_rotated": (
        lambda n: (maps(2), rois(n, 5)),
        {"out_size": 2, "spatial_scale": 0.5, "num_samples": 2, "num_orientations": 2},
    ),
    "rotated_feature_align": (
        lambda n: (maps(n), rotated(n, 7, 9)),
        {"spatial_scale": 0.5, "points": 5},
    ),
    "scatter_reduce": (by_index, {"reduce": "max", "num_groups": 3}),
    "scatter_softmax": (by_index, {"num_groups": 3}),
    "segment_reduce": (by_offsets, {"reduce": "mean"}),
    "segment_softmax": (by_offsets, {}),
    "upsample2d": (with_filter, {"gain": 0.5}),
    "ball_query": (clouds, {}),
    "batched_nms": (
        lambda n: (rotated(n), rand(n), torch.randint(2, (n,))),
        {"nms_cfg": {"type": "nms_rotated", "iou_threshold": 0.5}},
    ),
    "box_iou_quadri": (pair(quadrilaterals), {}),
    "boxes_iou3d": (pair(solids), {}),
    "boxes_overlap_bev": (pair(solids), {}),
    "chamfer_distance": (clouds, {}),
    "convex_giou": (lambda n: (rand(n, 18) * 3, quadrilaterals(n)), {}),
    "convex_iou": (lambda n: (rand(n, 18) * 3, quadrilaterals(n)), {}),
    "diff_iou_rotated_2d": (pair(rotated, 2), {}),
    "diff_iou_rotated_3d": (pair(solids, 2), {}),
    "dynamic_scatter": (lambda n: (randn(n, 4), torch.randint(2, (n, 3))), {"reduce_type": "mean"}),
    "knn": (clouds, {}),
    "min_area_polygons": (lambda n: (rand(n, 18),), {}),
    "nms3d": (scored(solids), {"iou_threshold": 0.5}),
    "nms3d_normal": (scored(solids), {"iou_threshold": 0.5}),
    "nms_quadri": (scored(quadrilaterals), {"iou_threshold": 0.5}),
    "nms_rotated": (scored(rotated), {"iou_threshold": 0.5}),
    "points_in_boxes_all": (in_boxes, {}),
    "points_in_boxes_cpu": (in_boxes, {}),
    "points_in_boxes_part": (in_boxes, {}),
    "points_in_polygons": (lambda n: (rand(n, 2) * 3, quadrilaterals(n)), {}),
    "prroi_pool": (
        lambda n: (maps(2), rois(n, 4).cumsum(1)),
        {"output_size": 2, "spatial_scale": 0.5},
    ),
    "scatter_nd": (lambda n: (torch.randint(2, (n, 2)), randn(n, 4)), {"shape": (2, 2, 4)}),
    "soft_nms": (scored(corners), {"iou_threshold": 0.5}),
    "three_nn": (clouds, {}),
    "voxelization": (
        lambda n: (rand(n, 4),),
        {"voxel_size": [0.5, 0.25, 0.5], "coors_range": [0, 0, 0, 1.0, 1.0, 1.0], "max_points": 2},
    ),
}
# For those whose tensors do not come first.
ADAPTED = {
    "ball_query": partial(cvops.ball_query, 0.1, 0.6, 3),
    "knn": partial(cvops.knn, 2),
    "pyramid_roi_align": lambda x, boxes: cvops.pyramid_roi_align(
        [x, x[..., ::2, ::2]], boxes, 2, spatial_scales=(0.5, 0.25)
    ),
}
# These take modules, return lists or text, are deprecated, or are a slow reference.
WITHOUT_A_CALL = {
    *("fused_sparse_conv", "library_path"),
    *("contour_expand", "nms_match", "pixel_group", "convert_old_dcn_keys", "explain"),
    *("get_compiler_version", "get_compiling_cuda_version", "use_backend", "use_onnx_nodes"),
    *("boxes_iou_bev", "nms_bev", "nms_normal_bev", "multi_scale_deformable_attn_pytorch"),
}
PLAIN_LAYERS = {
    "CornerPool": Call(partial(cvops.CornerPool, "top"), lambda n: (maps(n),), False),
    "CrissCrossAttention": Call(partial(cvops.CrissCrossAttention, 8), lambda n: (maps(n, 8),)),
    "SAConv2d": Call(partial(cvops.SAConv2d, 4, 6, 3, padding=1), lambda n: (maps(n),)),
    "SyncBatchNorm": Call(partial(cvops.SyncBatchNorm, 4), lambda n: (maps(n),)),
    "strided Correlation": Call(
        partial(cvops.Correlation, 1, 4, 4), lambda n: (maps(n, 1), maps(n, 1))
    ),
    "Voxelization of tensors": Call(
        partial(cvops.Voxelization, torch.full((3,), 0.5), torch.tensor([0.0, 0, 0, 1, 1, 1]), 2),
        lambda n: (rand(n, 4),),
        False,
    ),
    "voxelization of tensors": Call(
        partial(Function, cvops.voxelization),
        lambda n: (rand(n, 4), torch.full((3,), 0.25), torch.tensor([0, 0, 0, 1, 0.5, 0.875])),
        False,
    ),
}


def of_record(record):
    """With the tensors of its smooth samples, whose sizes differ."""
    args = record.arguments(record.smooth()[0])
    places = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        return record.function(*[given.get(i, x) for i, x in enumerate(args)])

    def inputs(_):
        return tuple(record.arguments(record.smooth()[0])[i] for i in places)

    return Call(partial(Function, function), inputs, False)  # test_export.py exports these


def every_call():
    for name, (inputs, options) in FUNCTIONS.items():
        function = partial(ADAPTED.get(name, getattr(cvops, name)), **options)
        yield name, Call(partial(Function, function), inputs)
    for record in RECORDS.values():
        if getattr(cvops, getattr(record.function, "__name__", ""), None) is record.function:
            yield record.function.__name__, of_record(record)
    for layer in layer_records():
        name = f"{layer.kind.__module__.rpartition('.')[2]}.{layer.kind.__name__}"
        yield name, Call(partial(layer.kind, *layer.arguments), layer.inputs)
    yield from PLAIN_LAYERS.items()


CALLS = dict(every_call())
