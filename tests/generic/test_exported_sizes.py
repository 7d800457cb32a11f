"""The functions and layers on boxes and points export with sizes that are free, down to none.

AOTInductor and the ONNX exporter start from such a program, so it may hold only ATen's operators,
and ops that have a plan in C++.
"""

from functools import partial

import pytest
import torch
from calls import Function, corners, quadrilaterals, rotated, solids
from models import Model
from onnx_models import as_onnx, by_either_exporter
from support import needs_torch, only_if
from torch import rand, randint

import cvops
from cvops.backends import cpu

GRID = (0.25, 0.25, 0.5), (0, 0, 0, 1, 1, 1)


def cloud(n):
    return rand(n, 3)


def vectors(columns):
    return lambda n: rand(n, columns) * 3


def integers(high, *columns):
    return lambda n: randint(high, (n, *columns))


def batched(function):
    """Gives the tensors a batch axis of one."""
    return lambda *tensors: function(*(x[None] for x in tensors))


def halves(rows):
    """Returns the offsets of two clouds."""
    return torch.arange(3) * rows.shape[0] // 2


def interpolated(target, source):
    distances, indices = cvops.three_nn(target[None], source[None])
    features = torch.nn.functional.pad(source.T[None], (0, 1))  # An empty source gives index 0.
    return cvops.three_interpolate(features, indices, 1 / (1 + distances))


def stacked(xyz, centres):
    counts = [halves(x)[1:] - halves(x)[:-1] for x in (xyz, centres)]
    return cvops.grouping_operation(
        xyz, cvops.ball_query(0, 0.6, 3, xyz, centres, *counts), *counts
    )


def by_class(kind):
    return partial(cvops.batched_nms, nms_cfg={"type": kind, "iou_threshold": 0.3, "max_num": 4})


VOXELS = cvops.Voxelization(*GRID, 2, 5).eval()
SCATTER, DYNAMIC = cvops.DynamicScatter(*GRID, True), cvops.Voxelization(*GRID, -1)
SAMPLER = cvops.PointsSampler([2], ["FS"])
GROUPER, WHOLE = cvops.QueryAndGroup(0.6, 3), cvops.GroupAll()
SCORED = {"iou_threshold": 0.3}
# By name: the function, the makers of its tensors with n rows, and of those with m rows.
CASES = {
    "nms": (partial(cvops.nms, **SCORED), [corners, rand], []),
    "soft_nms": (cvops.soft_nms, [corners, rand], []),
    "nms_rotated": (partial(cvops.nms_rotated, **SCORED), [rotated, rand], []),
    "nms_quadri": (partial(cvops.nms_quadri, **SCORED), [quadrilaterals, rand], []),
    "nms3d": (partial(cvops.nms3d, **SCORED), [solids, rand], []),
    "nms3d_normal": (partial(cvops.nms3d_normal, **SCORED), [solids, rand], []),
    "nms_bev": (lambda *x: cvops.nms_bev(*x, 0.3, post_max_size=2), [rotated, rand], []),
    "batched_nms": (by_class("nms"), [corners, rand, integers(2)], []),
    "batched rotated": (by_class("nms_rotated"), [rotated, rand, integers(2)], []),
    "batched sort": (partial(cvops.batched_nms, nms_cfg=None), [corners, rand, integers(2)], []),
    "bbox_overlaps": (cvops.bbox_overlaps, [corners], [corners]),
    "box_iou_rotated": (cvops.box_iou_rotated, [rotated], [rotated]),
    "box_iou_quadri": (cvops.box_iou_quadri, [quadrilaterals], [quadrilaterals]),
    "boxes_iou3d": (cvops.boxes_iou3d, [solids], [solids]),
    "boxes_overlap_bev": (cvops.boxes_overlap_bev, [solids], [solids]),
    "convex_iou": (cvops.convex_iou, [vectors(18)], [quadrilaterals]),
    "convex_giou": (cvops.convex_giou, [vectors(18), quadrilaterals], []),
    "min_area_polygons": (cvops.min_area_polygons, [vectors(18)], []),
    "points_in_polygons": (cvops.points_in_polygons, [vectors(2)], [quadrilaterals]),
    "diff_iou_rotated_3d": (batched(cvops.diff_iou_rotated_3d), [solids, solids], []),
    "points_in_boxes_all": (batched(cvops.points_in_boxes_all), [vectors(3)], [solids]),
    "RoIPointPool3d": (batched(cvops.RoIPointPool3d(3)), [vectors(3), vectors(2)], [solids]),
    "RoIAwarePool3d": (cvops.RoIAwarePool3d(2), [solids], [vectors(3), vectors(2)]),
    "Voxelization": (VOXELS, [cloud], []),
    "DynamicScatter": (lambda x: SCATTER(x, DYNAMIC(x)), [cloud], []),
    "knn": (batched(partial(cvops.knn, 2)), [cloud], [cloud]),
    "ball_query": (batched(partial(cvops.ball_query, 0, 0.6, 3)), [cloud], [cloud]),
    "stacked grouping": (stacked, [cloud], [cloud]),
    "chamfer_distance": (batched(cvops.chamfer_distance), [cloud], [cloud]),
    "three_interpolate": (interpolated, [cloud], [cloud]),
    "furthest_point_sample": (
        lambda x: cvops.furthest_point_sample(x[None], x.shape[0] + 1),
        [cloud],
        [],
    ),
    "PointsSampler": (lambda x: SAMPLER(x[None], x.T[None]), [cloud], []),
    "QueryAndGroup": (lambda x: GROUPER(x[None], x[None] * 0.9, x.T[None]), [cloud], []),
    "GroupAll": (lambda x: WHOLE(x[None], None, x.T[None]), [cloud], []),
    "ragged_knn": (lambda x: cvops.ragged_knn(x, halves(x), 2), [cloud], []),
    "ragged_ball_query": (lambda x: cvops.ragged_ball_query(x, halves(x), 0.6, 2), [cloud], []),
    "ragged sampling": (
        lambda x: cvops.ragged_furthest_point_sample(x, halves(x), halves(x) // 2),
        [cloud],
        [],
    ),
    "scatter_reduce": (partial(cvops.scatter_reduce, reduce="mean"), [cloud, integers(3)], []),
    "scatter_softmax": (cvops.scatter_softmax, [cloud, integers(3)], []),
    "segment_reduce": (
        lambda x: cvops.segment_reduce(x, torch.arange(x.shape[0] + 1), "max", return_indices=True),
        [cloud],
        [],
    ),
    "segment_softmax": (lambda x: cvops.segment_softmax(x, halves(x)), [cloud], []),
    "bev_pool": (
        lambda x, cells: cvops.bev_pool(x, x, *[torch.arange(x.shape[0])] * 2, cells, x.shape[0]),
        [cloud, integers(3)],
        [],
    ),
}


@needs_torch("2.9", "most views need to know whether a size is 0 or 1")
@pytest.mark.filterwarnings("ignore:nms_bev is deprecated")
@only_if(lambda are_chosen, slow: are_chosen or slow)
@pytest.mark.parametrize("are_chosen", [False, True], ids=["given", "chosen"])
@pytest.mark.parametrize("name", CASES)
def test_any_number_of_rows(name, are_chosen):
    """Rows are chosen if a mask selects them in the program, as a score threshold would."""
    function, first, second = CASES[name]

    def inputs(n, m):
        masks = rand(n) < 0.8, rand(m) < 0.8
        return *masks, *(make(n) for make in first), *(make(m) for make in second)

    def call(masks_and_tensors):
        first_mask, second_mask, *tensors = masks_and_tensors
        if are_chosen:
            rows = [first_mask.nonzero()[:, 0]] * len(first)
            rows += [second_mask.nonzero()[:, 0]] * len(second)
            tensors = [x[each] for x, each in zip(tensors, rows)]
        return function(*tensors)

    n, m = ({0: torch.export.Dim(axis)} for axis in "nm")
    shapes = (n, m, *[n] * len(first), *[m] * len(second))
    program = torch.export.export(Function(call), (inputs(7, 9),), dynamic_shapes=((shapes,),))
    targets = {str(node.target) for node in program.graph.nodes}
    ops = {x.split(".")[1] for x in targets if x.startswith("cvops.")}
    assert ops <= cpu.library().ops.keys()
    exported = program.module()
    for sizes in (23, 6), (1, 1), (0, 5), (5, 0), (0, 0):
        given = inputs(*sizes)
        torch.testing.assert_close(exported(given), call(given), rtol=0, atol=0, equal_nan=True)


@by_either_exporter
@only_if(lambda dynamo, slow: slow or not dynamo)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_any_number_of_rows_in_onnxruntime(name, dynamo, tmp_path):
    function, first, second = CASES[name]

    def inputs(n, m):
        return *(make(n) for make in first), *(make(m) for make in second)

    model = Model(function, inputs(7, 9), ["n"] * len(first) + ["m"] * len(second))
    run = as_onnx(model, dynamo, tmp_path / "model.onnx", has_nodes=None)
    for sizes in (23, 6), (1, 1), (0, 5), (5, 0), (0, 0):
        given = inputs(*sizes)
        torch.testing.assert_close(run(*given), function(*given), equal_nan=True)
