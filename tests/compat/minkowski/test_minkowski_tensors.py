"""The stand-in's tensors, coordinate manager, utilities and modules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend
from torch.testing import assert_close

SITES = [[2, 3, -1], [0, 1, 1], [2, 3, -1], [0, 0, 1], [2, 0, 0]]
VALUES = [[1.0], [2], [5], [4], [8]]


def test_the_ways_that_programs_import_it(me, project):
    program = project.run("""
        import MinkowskiEngine.MinkowskiFunctional as MEF
        import MinkowskiEngine.MinkowskiOps as ops
        from MinkowskiEngine import MinkowskiNetwork, SparseTensor
        from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
        from MinkowskiEngine.modules.senet_block import SEBasicBlock
        from MinkowskiEngineBackend._C import ConvolutionMode
        from MinkowskiSparseTensor import SparseTensor as Bare
    """)
    assert program.Bare is program.ops.SparseTensor is me.SparseTensor
    x = me.SparseTensor(torch.randn(5, 16), torch.tensor(SITES))
    assert torch.equal(program.MEF.relu(x).F, x.F.relu())
    assert program.SEBasicBlock(16, 16, D=2)(x).shape == (4, 16)


@every_real_backend
def test_rows_keep_their_order_and_repeats_are_merged(me, tensor):
    modes = me.SparseTensorQuantizationMode
    for mode, first in (modes(0), 1), (modes.UNWEIGHTED_AVERAGE, 3), (modes.UNWEIGHTED_SUM, 6):
        x = me.SparseTensor(tensor(VALUES), tensor(SITES) + 0.5, quantization_mode=mode)
        assert x.F.tolist() == [[first], [2], [4], [8]]
    assert (x.unique_index.tolist(), x.inverse_mapping.tolist()) == ([0, 1, 3, 4], [0, 1, 0, 2, 3])
    assert x.C.dtype == torch.int32 and x.C[x.inverse_mapping].tolist() == SITES
    sites, features = x.decomposed_coordinates_and_features
    assert [each.tolist() for each in sites] == [[[1, 1], [0, 1]], [], [[3, -1], [0, 0]]]
    assert [each.tolist() for each in features] == [[[2], [4]], [], [[6], [8]]]
    assert x.slice(x).F.tolist() == [[6], [2], [6], [4], [8]]


def test_editing_coordinates_does_not_reach_the_manager(me):
    sites = torch.tensor(SITES, dtype=torch.int32)
    x = me.SparseTensor(torch.tensor(VALUES), sites)
    sites.zero_(), x.C.zero_()
    assert me.MinkowskiSumPooling(3, dimension=2)(x).F.tolist() == [[1], [6], [6], [8]]


def test_a_shared_manager_takes_more_scenes(me):
    me.set_sparse_tensor_operation_mode(me.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        x = me.SparseTensor(torch.tensor(VALUES), torch.tensor(SITES))
        assert me.MinkowskiGlobalSumPooling()(x).F.tolist() == [[6], [9]]
        y = me.SparseTensor(torch.ones(1, 1), torch.tensor([[1, 0, 0]]))
        assert me.MinkowskiGlobalSumPooling()(x + y).F.tolist() == [[6], [1], [9]]
    finally:
        me.set_sparse_tensor_operation_mode(me.SparseTensorOperationMode(0))
        me.clear_global_coordinate_manager()


@every_real_backend
def test_dense_grids(me, tensor):
    grid = tensor(torch.randn(2, 3, 4, 5).relu() * (torch.rand(2, 1, 4, 5) < 0.5))
    x = me.to_sparse(grid)
    assert len(x) == grid.any(1).sum() and torch.equal(x.dense(grid.shape)[0], grid)
    assert torch.equal(me.MinkowskiToDenseTensor()(me.MinkowskiToSparseTensor()(grid)), grid)
    y = me.SparseTensor(tensor([[1], [2]]), tensor([[0, -2], [0, 2]]), tensor_stride=2)
    values, least, stride = y.dense(min_coordinate=torch.IntTensor([-4]))
    assert (values.tolist(), least.tolist(), stride.tolist()) == ([[[0, 1, 0, 2]]], [[-4]], [2])
    assert y.sparse()[0].to_dense().tolist() == [[[1], [0], [2]]]


@every_real_backend
def test_the_managers_maps(me, tensor):
    x = me.SparseTensor(tensor([[1], [2], [3]]), tensor([[0, 1], [0, 0], [0, -1]]))
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(key, 2)
    assert manager.get_coordinates(2).tolist() == [[0, 0], [0, -2]]
    pairs = manager.kernel_map(key, coarse, stride=2, kernel_size=3)
    expected = {0: [[2], [0]], 1: [[1], [0]], 2: [[0, 2], [0, 1]]}
    assert {tap: rows.tolist() for tap, rows in pairs.items()} == expected
    assert [rows.tolist() for rows in manager.stride_map(key, coarse)] == [[0, 1, 2], [0, 0, 1]]


@every_real_backend
def test_a_field_is_quantized_and_sliced(me, tensor):
    points = tensor([[0, 0.2], [0, -0.5], [0, 0.9], [0, 1.5], [1, 0.5]])
    field = me.MinkowskiReLU()(me.TensorField(tensor(VALUES), points))
    x = field.sparse()
    assert (x.C.tolist(), x.F.tolist()) == ([[0, 0], [0, -1], [0, 1], [1, 0]], [[3], [2], [4], [8]])
    y = me.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert y.cat_slice(field).F.tolist() == [[7, 1], [2, 2], [7, 5], [7, 4], [8, 8]]
    modes = me.SparseTensorQuantizationMode
    for mode, first in (modes.MAX_POOL, 5), (modes.RANDOM_SUBSAMPLE, 1):
        assert field.sparse(1, y.coordinate_map_key, mode).F.tolist() == [[first], [2], [8]]
    assert me.MinkowskiGlobalMaxPooling()(field).F.tolist() == [[5], [8]]


@every_real_backend
def test_interpolation_is_grid_sample_and_splatting_is_its_adjoint(me, tensor):
    grid = tensor(torch.randn(1, 3, 5, 5) * (torch.rand(5, 5) < 0.6))
    sparse, points = me.to_sparse(grid), tensor(torch.rand(30, 2) * 12 - 2)
    x = me.SparseTensor(sparse.F, sparse.C * 2, tensor_stride=2)
    expected = F.grid_sample(grid, points.flip(1)[None, None] / 4 - 1, align_corners=True)
    interpolation = me.MinkowskiInterpolation(return_kernel_map=True, return_weights=True)
    values, (sources, targets), weights = interpolation(x, F.pad(points, (1, 0)))
    assert_close(values, expected[0, :, 0].T)
    assert_close(me.spmm(targets, sources, weights, (30, len(x)), x.F), values)
    field = me.TensorField(values, F.pad(points, (1, 0)))
    splat = field.splat()
    assert_close((splat.interpolate(field).F * values).sum(), splat.F.square().sum())


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_quantizing(me, kind):
    points = kind([[0.1, -0.1], [0.3, -0.4], [0.6, 0], [2, 2], [0.7, 0.2], [2.1, 2.1]])
    features, labels = kind([[0], [1], [2], [3], [4], [5]]), kind([7, 7, 1, 3, 1, 4])
    results = me.utils.sparse_quantize(points, features, labels, -1, True, True, False, 0.5)
    assert {type(x) for x in results} == {type(points)}
    assert [x.tolist() for x in results] == [
        [[0, -1], [1, 0], [4, 4]],
        [[0], [2], [3]],
        [7, 1, -1],
        [0, 2, 3],
        [0, 0, 1, 2, 1, 2],
    ]
    cells, kept = me.utils.sparse_quantize(points[:2], features[:2], quantization_size=[1, 2])
    assert cells.dtype == torch.int32 and (cells.tolist(), kept.tolist()) == ([[0, -1]], [[0]])


def test_collating_and_hashing(me):
    scenes = [
        (np.array([[0.5, -0.5]]), np.ones((1, 2)), 3),
        (torch.ones(2, 2), torch.ones(2, 2), 4),
    ]
    sites, features, labels = me.utils.batch_sparse_collate(scenes)
    assert (sites.tolist(), labels) == ([[0, 0, -1], [1, 1, 1], [1, 1, 1]], [3, 4])
    assert sites.dtype == torch.int32 and features.shape == (3, 2)
    assert me.utils.SparseCollation(2)(scenes)[2] == [3]
    # This is the published FNV-1 hash of "ab".
    assert me.utils.fnv_hash_vec(np.array([[97, 98]])).tolist() == [0x08326707B4EB37B8]
    assert me.utils.ravel_hash_vec(np.array([[-1, 2], [1, 0]])).tolist() == [2, 6]


def test_nothing_is_grafted_onto_an_installed_version(project):
    project.write("MinkowskiEngine", "__version__ = 'own'")
    assert project.run("import MinkowskiEngine").MinkowskiEngine.__version__ == "own"
    with pytest.raises(ModuleNotFoundError):
        project.run("import MinkowskiEngineBackend._C")
