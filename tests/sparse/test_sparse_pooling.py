"""Average and global pooling, in both forms, against dense pooling."""

import random

import pytest
import torch
import torch.nn.functional as F
from scenes import at, either_form, occupied, on_the_cpu, ops_run, scattered, with_gradients
from support import every_real_backend, needs_torch

import cvops
from cvops.compat import spconv
from cvops.ops.sparse._sum_pool import sparse_sum_pool
from cvops.testing import assert_matches, requires_device


def window_sums(grid, kernel, stride, padding, dilation):
    channels, zeros = grid.shape[1], [0] * len(kernel)
    ones = grid.new_ones(channels, 1, *kernel)
    return torch.convolution(grid, ones, None, stride, padding, dilation, False, zeros, channels)


@every_real_backend
def test_the_op_sums_or_averages_the_rows_that_are_present(tensor):
    features = tensor([[1.0], [2], [6]]).requires_grad_()
    table = tensor([[0, 2, -1], [-1, -1, -1], [1, -1, 2], [2, -2, 0]], torch.int32)
    for mean, values, gradient in (False, [7, 0, 8], [1, 1, 2]), (True, [3.5, 0, 4], [0.5, 0.5, 1]):
        result = sparse_sum_pool(features, table, mean)
        assert result[:3, 0].tolist() == values and result[3].isnan().all()
        assert torch.autograd.grad(result[:3].sum(), features)[0][:, 0].tolist() == gradient


@every_real_backend
@pytest.mark.parametrize("subm", [False, True])
@pytest.mark.parametrize("repeats", [0, 4])
def test_an_average_is_over_the_rows_under_the_window(tensor, subm, repeats):
    draw = random.Random(0)
    for axes, form in zip([1, 2, 3] * 2, [cvops.sparse_pool] * 3 + [spconv] * 3):
        kernel, stride, padding, dilation = (
            [draw.randint(*limits) for _ in range(axes)]
            for limits in [(1, 4), (1, 3), (0, 1), (1, 2)]
        )
        if subm:
            kernel, stride = [k | 1 for k in kernel], [1] * axes
            padding = [k // 2 * d for k, d in zip(kernel, dilation)]
        x = scattered(tensor, spconv, [9] * axes, share=0.5, dtype=torch.float64)
        x.indices[:repeats] = x.indices[-1]
        geometry = kernel, stride, padding, dilation
        y = form.SparseAvgPool(axes, *geometry, subm=subm)(x)
        counts = window_sums(occupied(x), *geometry)
        expected = at(window_sums(x.dense(), *geometry) / counts.clamp(min=1), y)
        sites = x.indices if subm else counts[:, 0].nonzero()
        assert y.indices.tolist() == sites.tolist()
        torch.testing.assert_close(*(with_gradients(z, x.features) for z in (y.features, expected)))


@either_form
def test_on_a_full_grid_it_is_torchs_average(form):
    grid = torch.rand(2, 3, 6, 7, 5) + 1
    x = form.SparseConvTensor.from_dense(grid.movedim(1, -1))
    layer = form.SparseAvgPool3d(3, 2, 1)
    assert_matches(layer(x).dense(), F.avg_pool3d(grid, 3, 2, 1, count_include_pad=False))
    assert ops_run(lambda: layer(x))[-1] == "sparse_sum_pool"


@every_real_backend
def test_a_float16_average_does_not_overflow(tensor):
    for cells in [[0, 0], [0, 1], [0, 2]], [[0, 0], [0, 0], [0, 2]]:
        features = tensor([[6e4]] * 3, torch.float16)
        x = spconv.SparseConvTensor(features, tensor(cells, torch.int32), [3], 1)
        assert spconv.SparseAvgPool1d(3)(x).features.tolist() == [[6e4]]
        assert spconv.SparseGlobalAvgPool()(x).tolist() == [[6e4]]


def test_an_average_can_partner_an_inverse_layer():
    x = scattered(on_the_cpu, spconv)
    y = spconv.SparseAvgPool3d(2, indice_key="a")(x)
    assert y.spatial_shape == [2, 3, 3]
    assert torch.equal(spconv.SparseInverseConv3d(3, 3, 2, "a")(y).indices, x.indices)


@either_form
@every_real_backend
@pytest.mark.parametrize("kind", ["Avg", "Max"])
def test_global_pooling_reduces_each_scene(tensor, form, kind):
    x = scattered(tensor, form, dtype=torch.float64)
    x.indices[:, 0] *= 2  # Scenes 1 and 3 are empty.
    x.batch_size, features = 4, x.features
    x.features = features - 9
    reduce = torch.mean if kind == "Avg" else torch.amax
    first, third = (reduce(x.features[x.indices[:, 0] == scene], 0) for scene in (0, 2))
    expected = torch.stack([first, 0 * first, third, 0 * first])
    result = form.SparseSequential(getattr(form, f"SparseGlobal{kind}Pool")())(x)
    torch.testing.assert_close(*(with_gradients(z, features) for z in (result, expected)))


@either_form
def test_pooling_no_sites(form):
    x = scattered(on_the_cpu, form, share=0)
    assert form.SparseAvgPool3d(2)(x).features.shape == (0, 3)
    for layer in form.SparseGlobalAvgPool(), form.SparseGlobalMaxPool():
        assert layer(x).tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))])
@pytest.mark.parametrize("scene", [-1, 2])
def test_global_pooling_drops_no_row_in_silence(device, scene):
    x = scattered(on_the_cpu).to(device)
    x.indices[0, 0] = scene
    if device == "cuda":
        assert cvops.SparseGlobalMaxPool()(x).isnan().any()
        return
    with pytest.raises(ValueError, match=rf"indices has \[{scene}, "):
        cvops.SparseGlobalMaxPool()(x)


@needs_torch("2.8", "sizes that depend on the data are guarded on")
def test_pooling_and_adding_compile_and_export(fresh_compiler):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down = spconv.SparseSequential(
                spconv.SparseAvgPool3d(3, 2, 1, record_voxel_count=True), spconv.SparseBatchNorm(3)
            )
            self.other, self.pool = spconv.SparseMaxPool3d(1, 2), spconv.SparseGlobalAvgPool()

        def forward(self, features, indices):
            x = spconv.SparseConvTensor(features, indices, [5, 6, 7], 2)
            x._features = 2 * x.features
            return self.pool(spconv.sparse_add(self.down(x), self.other(x)))

    model, x, y = Model().eval(), scattered(on_the_cpu), scattered(on_the_cpu, share=0.1)
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (x.features, x.indices), dynamic_shapes=(rows, rows))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for graph in exported.module(), compiled:
        assert_matches(graph(y.features, y.indices), model(y.features, y.indices))
