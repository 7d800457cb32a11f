"""Programs written for spconv, and for mmcv's sparse layers."""

import importlib
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support import ROOT

import cvops
from cvops.compat import is_stand_in
from cvops.testing import requires_device

PROGRAM = """
import numpy as np, pickle, spconv, torch
assert spconv.__version__ >= "2.0.0" and float(spconv.__version__[2:]) >= 2.2
spconv.constants.SPCONV_USE_DIRECT_TABLE = False
import cumm.tensorview as tv
import spconv.pytorch as sp
from spconv.utils import Point2VoxelCPU3d
assert not hasattr(spconv.utils, "VoxelGenerator")
voxelizer = Point2VoxelCPU3d([1, 1, 1], np.array([0, 0, 0, 4, 4, 4]), 4, 9, 2)
voxelizer = pickle.loads(pickle.dumps(voxelizer))
points = np.array([[2.5, 0, 1, 7], [9, 0, 0, 1], [2, 0, 1, 3], [0, 3, 0, 1]], np.float32)
voxels, cells, counts = (x.numpy() for x in voxelizer.point_to_voxel(tv.from_numpy(points)))
assert (cells.tolist(), counts.tolist()) == ([[1, 0, 2], [0, 3, 0]], [2, 1])
indices = torch.nn.functional.pad(torch.from_numpy(cells), (1, 0))
layer = sp.SubMConv3d(4, 5, 3, algo=sp.ConvAlgo.Native)
assert isinstance(layer, sp.conv.SparseConvolution) and sp.modules.is_spconv_module(layer)
assert not sp.modules.is_spconv_module(sp.Identity())
layer(sp.SparseConvTensor(torch.from_numpy(voxels).sum(1), indices, [4, 4, 4], 1)).dense()
"""


def run(run_python, tmp_path, program, *options, **more):
    (tmp_path / "program.py").write_text(program)
    return run_python(["-m", "cvops", "run", *options, "program.py"], **more)


def test_the_stand_in(run_python, tmp_path):
    assert "sparse_conv" in run(run_python, tmp_path, PROGRAM, "--replace", "spconv").stderr


def test_models_and_tensors_that_spconv_pickled(run_python, tmp_path):
    """spconv 2.3.8's CPU build wrote the file, which has its pickles and its results."""
    program = f"""
import io, torch
stored = torch.load({str(ROOT / "tests/data/spconv_pickles.pt")!r}, weights_only=False)
(down, up), middle = (
    torch.load(io.BytesIO(stored[name]), weights_only=False) for name in ("models", "middle")
)
import spconv.pytorch as spconv
assert type(down[0]) is spconv.SubMConv3d and type(middle) is spconv.SparseConvTensor
for model in down, up:
    model.load_state_dict(model.state_dict())
for mode in torch.enable_grad, torch.no_grad:
    with mode():
        ours = down(spconv.SparseConvTensor(*stored["inputs"]))
        for each in ours, middle:
            torch.testing.assert_close(each.dense(), stored["dense"])
            torch.testing.assert_close(up(each), stored["result"])
assert [int(x.get_max_num_voxels()) for x in (down[5], up[3])] == stored["counts"]
"""
    run(run_python, tmp_path, program, "--replace", "spconv")


def stand_in(project, name):
    if not is_stand_in(module := importlib.import_module(name)):
        pytest.skip("spconv is installed")
    return module


def test_the_top_package_has_the_layers_of_version_1(project):
    old = stand_in(project, "spconv")
    assert old.modules.SparseModule is old.SparseModule is old.pytorch.SparseModule
    assert old.conv.SubMConv3d is old.SubMConv3d

    def net(form, **options):
        return form.SparseSequential(
            form.SubMConv3d(3, 4, 3, indice_key="a", **options),
            form.SparseConv3d(4, 5, 2, 2, indice_key="b", **options),
            form.SubMConv3d(5, 6, 1),
            form.SparseInverseConv3d(6, 2, 2, "b"),
        )

    theirs, ours = net(old, use_hash=True), net(cvops)
    theirs.load_state_dict(ours.state_dict())  # mmcv's weights have spconv 1's layout
    indices = (torch.rand(2, 6, 6, 6) < 0.3).nonzero().int()
    sites = torch.randn(len(indices), 3), indices, [6, 6, 6], 2
    expected = ours(cvops.SparseConvTensor(*sites)).features
    torch.testing.assert_close(theirs(old.SparseConvTensor(*sites)).features, expected)


def test_importing_the_quantisation_says_why_it_fails(project):
    stand_in(project, "spconv")
    with pytest.raises(ImportError, match="has no int8"):
        importlib.import_module("spconv.pytorch.quantization.core")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))])
def test_the_voxel_generators_for_cumms_tensors(project, device):
    utils, view = stand_in(project, "spconv.utils"), stand_in(project, "cumm.tensorview")
    points = view.from_numpy(np.array([[2.5, 0, 7], [9, 0, 1], [2, 0, 3]]))
    options = [1, 1], [0, 0, 4, 2], 3, 9, 3
    if device == "cpu":
        results = utils.Point2VoxelCPU2d(*options).point_to_voxel_empty_mean(points)
    else:
        results = utils.Point2VoxelGPU2d(*options).point_to_voxel_hash(points.cuda(), True, True)
    voxels, cells, counts = (each.cpu().numpy().tolist() for each in results)
    assert (voxels, cells, counts) == ([[[2.5, 0, 7], [2, 0, 3], [2.25, 0, 5]]], [[0, 2]], [2])
    assert utils.Point2VoxelCPU2d(*options).grid_size == [2, 4]


def test_the_overlaps_of_boxes_given_by_corners(project):
    utils = stand_in(project, "spconv.utils")
    square = np.array([[[0, 0], [0, 2], [2, 2], [2, 0]]], np.float32)
    others, standup = np.concatenate([square + 1, square * 2, square]), np.array([[1, 1, 0.1]])
    np.testing.assert_allclose(utils.rbbox_iou(square, others, standup, 0.1), [[1 / 7, 1 / 4, 0]])
    np.testing.assert_allclose(utils.rbbox_intersection(square, others, standup, 0.1), [[1, 4, 0]])


def test_an_installed_spconv_stays_unless_it_is_replaced(run_python, tmp_path):
    (tmp_path / "spconv.py").write_text("__version__ = 'own'")
    program = "import spconv; print(spconv.__version__)"
    assert run(run_python, tmp_path, program).stdout.strip() == "own"
    assert run(run_python, tmp_path, program, "--replace", "spconv").stdout.strip() == "2.3.8"


@pytest.mark.skipif(not find_spec("mmcv"), reason='needs the "mmdet" extra')
def test_mmcvs_own_classes(run_python, tmp_path):
    program = """
import cvops, torch
from mmcv import ops
from mmcv.cnn import build_conv_layer
def net(form, first):
    layers = form.SparseConv3d(4, 4, 3, 2, indice_key="a"), form.SparseInverseConv3d(4, 2, 3, "a")
    norm, pool = torch.nn.BatchNorm1d(4), form.SparseMaxPool3d(2)
    return form.SparseSequential(first, norm, *layers, pool).eval()
theirs = net(ops, build_conv_layer({"type": "SubMConv3d"}, 3, 4, 3))
ours = net(cvops, cvops.SubMConv3d(3, 4, 3))
assert type(theirs[0]).__module__ == "mmcv.ops.sparse_conv"
ours.load_state_dict(theirs.state_dict())
indices = torch.randint(5, (60, 4)).int()
sites = torch.randn(60, 3), indices, [5, 5, 5], 5
expected = ours(cvops.SparseConvTensor(*sites)).dense().relu()  # mmcv's maximum starts at 0
for model in theirs, theirs.fused():
    result = model(ops.SparseConvTensor(*sites))
    assert type(result) is ops.SparseConvTensor
    torch.testing.assert_close(result.dense(), expected)
"""
    assert "sparse_max_pool" in run(run_python, tmp_path, program).stderr


@pytest.mark.skipif(not find_spec("spconv"), reason="needs spconv")
def test_spconvs_own_layers_agree(run_python):
    run_python("""
        import spconv.pytorch as real, torch
        from cvops.compat import spconv
        def net(form):
            return form.SparseSequential(
                form.SubMConv3d(3, 8, 3, dilation=2, indice_key="a"),
                form.SparseConv3d(8, 6, (3, 2, 3), 2, 1, indice_key="b"),
                form.SubMConv3d(6, 5, 1),
                form.SparseInverseConv3d(5, 4, (3, 2, 3), "b"),
                form.SparseMaxPool3d(2),
                form.SparseConvTranspose3d(4, 7, 3, 2),
                form.SubMConv3d(7, 2, 5),
            )
        theirs, ours = net(real), net(spconv)
        ours.load_state_dict(theirs.state_dict())
        indices = (torch.rand(2, 9, 10, 11) < 0.1).nonzero().int().contiguous()
        sites = torch.randn(len(indices), 3), indices, [9, 10, 11], 2
        torch.set_num_threads(1)
        expected = theirs(real.SparseConvTensor(*sites)).dense()
        torch.testing.assert_close(ours(spconv.SparseConvTensor(*sites)).dense(), expected)
    """)
