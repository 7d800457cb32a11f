"""A wrapper that the hook leaves alone, as it does an edited one, still finds cvops beneath it."""

import sys
from importlib import import_module

import pytest
import torch
from support import assert_all_match, every_real_device

from cvops.compat import MissingKernel, adapters
from cvops.compat import device as pretended_gpu
from cvops.compat import mmcv as hook
from cvops.testing import record_kernels

pytest.importorskip("mmcv")
pytestmark = every_real_device


def features(*shape):
    return torch.randn(shape).requires_grad_()


def cloud(points):
    return torch.rand(2, points, 3)


def indices(*shape):
    return torch.randint(9, shape, dtype=torch.int32)


def boxes(count, *more_columns):
    corners = torch.rand(count, 2)
    return torch.cat([corners, corners + 1 + torch.rand(count, 2), *more_columns], 1)


def quadrilaterals(count):
    return boxes(count)[:, [0, 1, 2, 1, 2, 3, 0, 3]]


def scenes():
    return cloud(20), torch.rand(2, 3, 7) + torch.tensor([0, 0, -0.5, 0.5, 0.5, 0.5, 0])


def rois(columns=5):
    return torch.tensor([[0, 0.4, 0.3, 6.3, 4.6, 0.3], [1, 3.2, 4.1, 8.5, 9.3, -1]])[:, :columns]


MAPS, BINS, LABELS = (2, 4, 5, 6), ((2, 3), 0.5, 2), torch.arange(12) % 2
# The module and the name of a wrapper in mmcv.ops, and what makes its arguments.
CALLS = [
    ("roi_align.roi_align", lambda: (features(*MAPS), rois(), *BINS, "avg", False)),
    ("roi_align_rotated.roi_align_rotated", lambda: (features(*MAPS), rois(6), *BINS, True, True)),
    ("deform_roi_pool.deform_roi_pool", lambda: (features(*MAPS), rois(), None, *BINS, 0.2)),
    (
        "deform_roi_pool.deform_roi_pool",
        lambda: (features(*MAPS), rois(), features(2, 2, 2, 3), *BINS, 0.2),
    ),
    ("carafe.carafe", lambda: (features(*MAPS), features(2, 18, 10, 12), 3, 2, 2)),
    (
        "focal_loss.softmax_focal_loss",
        lambda: (features(12, 3), LABELS, 2.0, 0.25, torch.rand(3), "mean"),
    ),
    ("nms.SoftNMSop", lambda: (boxes(12), torch.rand(12), 0.3, 0.5, 0.1, 2, 0)),
    ("nms.nms_match", lambda: (boxes(12, torch.rand(12, 1)), 0.5)),
    ("nms.nms_rotated", lambda: (boxes(12, torch.rand(12, 1)), torch.rand(12), 0.4, None, False)),
    ("nms.nms_rotated", lambda: (boxes(12, torch.rand(12, 1)), torch.rand(12), 0.4, LABELS)),
    ("nms.nms_quadri", lambda: (quadrilaterals(12), torch.rand(12), 0.4, LABELS)),
    ("box_iou_quadri.box_iou_quadri", lambda: (quadrilaterals(3), quadrilaterals(4), "iof")),
    ("convex_iou.convex_iou", lambda: (2 * torch.rand(3, 18), quadrilaterals(4))),
    ("convex_iou.convex_giou", lambda: (2 * torch.rand(3, 18), quadrilaterals(3))),
    ("min_area_polygons.min_area_polygons", lambda: (torch.rand(3, 18),)),
    ("points_in_polygons.points_in_polygons", lambda: (2 * torch.rand(9, 2), quadrilaterals(4))),
    *((f"points_in_boxes.points_in_boxes_{x}", scenes) for x in ("all", "cpu", "part")),
    ("furthest_point_sample.furthest_point_sample", lambda: (cloud(9), 4)),
    ("furthest_point_sample.furthest_point_sample_with_dist", lambda: (torch.rand(2, 9, 9), 4)),
    ("ball_query.ball_query", lambda: (0.2, 0.7, 3, cloud(9), cloud(4))),
    ("knn.knn", lambda: (2, cloud(9), cloud(4))),
    ("three_nn.three_nn", lambda: (cloud(4), cloud(9))),
    ("gather_points.gather_points", lambda: (features(2, 5, 9), indices(2, 4))),
    ("group_points.grouping_operation", lambda: (features(2, 5, 9), indices(2, 4, 3))),
    (
        "three_interpolate.three_interpolate",
        lambda: (features(2, 5, 9), indices(2, 4, 3), cloud(4)),
    ),
]


def hooked_and_original(name):
    hook.install()
    stem, _, attribute = f"mmcv.ops.{name}".rpartition(".")
    import_module(stem)
    both = vars(sys.modules[stem])[attribute], adapters()["mmcv"].originals[f"mmcv.ops.{name}"]
    return [getattr(each, "apply", each) for each in both]


def results_and_gradients(function, arguments):
    results = function(*arguments)
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    if leaves := [x for x in arguments if getattr(x, "requires_grad", False)]:
        results += torch.autograd.grad(results[0].square().sum(), leaves)
    return results


@pytest.fixture
def gpu(device):
    """Some of mmcv's wrappers hard-code CUDA."""
    pretended_gpu.install(device)
    yield device
    pretended_gpu.uninstall()


@pytest.mark.filterwarnings("ignore:The torch.cuda.*constructors")
@pytest.mark.parametrize(("name", "make"), CALLS, ids=[name for name, _ in CALLS])
def test_mmcvs_own_wrapper_gives_what_the_hook_gives(gpu, name, make):
    hooked, original = hooked_and_original(name)
    device = "cpu" if name.endswith("_cpu") else gpu
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in make()]
    with record_kernels() as calls:
        results = results_and_gradients(original, arguments)
    assert calls and all(call.backend != "python" for call in calls)
    assert_all_match(results, results_and_gradients(hooked, arguments))


def test_pooling_by_the_maximum_says_why_it_cannot(device):
    _, original = hooked_and_original("roi_align.roi_align")
    with pytest.raises(MissingKernel, match="roi_align_forward when it pools by the maximum"):
        original(features(*MAPS).to(device), rois().to(device), *BINS, "max")
