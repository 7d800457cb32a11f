"""What a project's skipped build step would have supplied, with mocks of the projects."""

import importlib
import math
from pathlib import Path

import numpy as np
import pytest

from cvops.compat._adapters.images import detectron2
from cvops.compat._adapters.points import kitti
from cvops.testing import record_kernels

MISREADING = """
    import torchvision
    def is_old(): return float(torchvision.__version__[:3]) < 0.7
    if is_old(): raise ImportError("it takes torchvision for an old one")
"""


def test_deformable_detr_alone_gets_a_version_that_it_can_read(project):
    torchvision = pytest.importorskip("torchvision")
    version = torchvision.__version__
    project.write("util.misc", MISREADING)
    module = importlib.import_module("util.misc")
    assert not module.is_old()
    assert module.torchvision.__version__ == version and module.torchvision.ops is torchvision.ops
    assert torchvision.__version__ is version


def test_the_true_version_returns_after_a_failed_import(project):
    torchvision = pytest.importorskip("torchvision")
    project.write("util.misc", MISREADING, "raise KeyError")
    with pytest.raises(KeyError):
        importlib.import_module("util.misc")
    assert type(torchvision.__version__) is str


def test_another_util_misc_sees_the_real_torchvision(project):
    torchvision = pytest.importorskip("torchvision")
    project.write("util.misc", "import torchvision\nstart = torchvision.__version__[:3]")
    module = importlib.import_module("util.misc")
    assert module.torchvision is torchvision and module.start == torchvision.__version__[:3]


@pytest.mark.parametrize("is_built", [False, True])
def test_detectron2s_zoo_finds_the_clones_configurations(project, is_built):
    name = "detectron2.model_zoo.model_zoo"
    path = project.write(name, "def get_config_file(config_path): return 'in the package'")
    project.trust(detectron2._KNOWN_LOOKUPS, path, ["get_config_file"])
    configuration = project.write("configs.common.optim").resolve()
    if is_built:
        (path.parent / "configs").mkdir()
    look_up = importlib.import_module(name).get_config_file
    assert Path(look_up("common/optim.py")) == (
        Path("in the package") if is_built else configuration
    )
    assert look_up("absent.yaml") == "in the package"


@pytest.fixture
def rotate_iou(project):
    name = "mmdet3d.evaluation.functional.kitti_utils.rotate_iou"
    project.trust(kitti._KNOWN, project.write(name, "raise OSError('numba finds no CUDA')"))
    return importlib.import_module(name).rotate_iou_gpu_eval


@pytest.mark.parametrize(("criterion", "overlap"), [(-1, 2 / 12), (0, 2 / 8), (1, 2 / 6), (2, 2)])
def test_kittis_criteria(rotate_iou, criterion, overlap):
    boxes = np.array([[0.0, 0, 3, 2, 0]])
    queries = np.array([[2.5, 0, 2, 4, math.pi / 2], [-1000, -1000, -1, -1, -10]])
    with record_kernels() as calls:
        found = rotate_iou(boxes, queries, criterion)
    assert found.dtype == np.float32 and [call.backend for call in calls] == ["cpu"]
    np.testing.assert_allclose(found, [[overlap, 0]], rtol=1e-5)


def test_kittis_angles_turn_from_x_towards_minus_y(rotate_iou):
    diagonal = np.array([[0.0, 0, 10, 1, math.pi / 4]])
    dots = np.array([[2, -2, 0.5, 0.5, 0], [2, 2, 0.5, 0.5, 0]])
    np.testing.assert_allclose(rotate_iou(diagonal, dots, 0), [[1, 0]], rtol=1e-5)
    assert rotate_iou(dots[:0], dots).shape == (0, 2) and rotate_iou(dots, dots[:0]).shape == (2, 0)


def test_an_edited_kitti_metric_stays(project):
    name = "mmdet3d.evaluation.functional.kitti_utils.rotate_iou"
    project.write(name, "def rotate_iou_gpu_eval(): return 'theirs'")
    assert importlib.import_module(name).rotate_iou_gpu_eval() == "theirs"
