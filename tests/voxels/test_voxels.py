"""Voxelization and scatter, against their definitions."""

import math

import pytest
import torch
from support import every_real_backend, only_if

import cvops

pytestmark = every_real_backend
NAN, INF = math.nan, math.inf


def on_the_x_axis(tensor, values):
    return tensor([[x, 0, 0] for x in values])


def test_the_visit_goes_on_when_the_voxels_run_out(tensor):
    points = on_the_x_axis(tensor, [2.5, 0.5, 1.5, NAN, 2.25, -0.5, 2.75, 4]).requires_grad_()
    voxels, cells, counts = cvops.voxelization(points, 1, [0, 0, 0, 4, 1, 1], 2, 2)
    assert voxels[..., 0].tolist() == [[2.5, 2.25], [0.5, 0]]
    assert (cells.tolist(), counts.tolist()) == ([[0, 0, 2], [0, 0, 0]], [2, 1])
    assert torch.autograd.grad(voxels.sum(), points)[0][:, 0].tolist() == [1, 1, 0, 0, 1, 0, 0, 0]


def test_cells_come_from_a_true_division(tensor):
    x, size = (torch.arange(1400).double() / 20).float(), torch.tensor(0.05)
    cells = cvops.voxelization(on_the_x_axis(tensor, x), 0.05, [0, 0, 0, 71, 1, 1], -1)
    assert torch.equal(cells[:, 2].cpu(), (x / size).int())
    assert not torch.equal((x / size).int(), (x * (1 / size)).int())


def test_the_grid_rounds_halves_up(tensor):
    layer = cvops.Voxelization([1, 1, 1], [0, 0, 0, 2.5, 1, 1], -1)
    assert (layer.grid_size.tolist(), layer.pcd_shape) == ([3, 1, 1], [1, 1, 3])
    assert layer(on_the_x_axis(tensor, [2.9, 3, INF])).tolist() == [[0, 0, 2], [-1] * 3, [-1] * 3]


def test_a_grid_of_2_to_the_90_cells(tensor):
    points = tensor([[2**29, 1, 2**28], [1, 2**29, 2**28], [2**29, 1, 2**28]])
    _, cells, counts = cvops.voxelization(points, 1, [0, 0, 0, *[2**30] * 3], 5, 10**12)
    assert (cells.tolist(), counts.tolist()) == (points[:2].flip(1).tolist(), [2, 1])


def test_a_maximum_keeps_nan_and_goes_to_the_first(tensor):
    features = tensor([[9, 3], [-NAN, 1], [NAN, 3], [9, 9], [-1, -INF]]).requires_grad_()
    cells = tensor([[1, 0], [1, 0], [1, 0], [0, -1], [0, 2**40]], torch.int64)
    maxima, distinct = cvops.dynamic_scatter(features, cells)
    assert maxima.nan_to_num(7, INF, -INF).tolist() == [[-1, -INF], [7, 3]]
    assert distinct.tolist() == [[0, 2**40], [1, 0]]
    (gradient,) = torch.autograd.grad(maxima, features, torch.ones_like(maxima))
    assert gradient.tolist() == [[0, 1], [1, 0], [0, 0], [0, 0], [1, 1]]


def test_scatter_takes_clouds_in_any_order(tensor):
    cells, features = torch.randint(3, (200, 4)), torch.randn(200, 5)
    distinct, inverse = cells.unique(dim=0, return_inverse=True)
    means = torch.stack([features[inverse == i].mean(0) for i in range(len(distinct))])
    actual = cvops.DynamicScatter([1] * 3, [0] * 6, True)(
        tensor(features), tensor(cells, torch.int32)
    )
    torch.testing.assert_close([x.cpu() for x in actual], [means, distinct.int()])


def test_scatter_with_no_valid_row(tensor):
    features = tensor(torch.ones(2, 3)).requires_grad_()
    reduced, cells = cvops.dynamic_scatter(features, tensor([[-1], [-1]], torch.int32))
    assert (reduced.shape, cells.shape) == ((0, 3), (0, 1))
    assert not torch.autograd.grad(reduced.sum(), features)[0].any()


@pytest.mark.parametrize("count", [100_000, 250_000, 600_000])
@only_if(lambda backend, count: backend == "cuda" or (backend == "cpu" and count == 100_000))
def test_many_rows_are_sorted(tensor, count):
    """A GPU sorts in one launch as many as it holds at once."""
    keys = torch.randint(2**19, (count,))
    cells = tensor(torch.stack([keys // 1000, keys % 1000], 1), torch.int32)
    sums, distinct = cvops.dynamic_scatter(tensor(torch.ones(count, 1)), cells, "sum")
    expected, counts = keys.unique(return_counts=True)
    assert torch.equal((distinct[:, 0] * 1000 + distinct[:, 1]).cpu(), expected.int())
    assert torch.equal(sums[:, 0].cpu(), counts.float())


@pytest.mark.parametrize("kind", ["max", "sum"])
def test_half_of_the_rows_are_in_one_cell(tensor, kind):
    cells = torch.randint(1, 50, (20_000, 1)) * torch.randint(2, (20_000, 1))
    values = torch.randint(-90, 0, (20_000, 5)).float()
    features = tensor(values).requires_grad_()
    reduced, _ = cvops.dynamic_scatter(features, tensor(cells, torch.int32), kind)
    (gradient,) = torch.autograd.grad(reduced[0].sum(), features)
    inside = values.where(cells == 0, -INF if kind == "max" else 0)
    if kind == "max":
        winners = torch.zeros_like(values).scatter(0, inside.argmax(0, keepdim=True), 1)
        expected = inside.amax(0), winners
    else:
        expected = inside.sum(0), (cells == 0).expand(-1, 5).float()
    torch.testing.assert_close((reduced[0].cpu(), gradient.cpu()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
def test_cells_below_minus_one_are_kept(tensor, dtype):
    least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    rows = [[0, greatest, -3, 0], [1, -1, -1, -1], [0, least, 2, 0], [0, greatest, -3, 0]]
    sums, cells = cvops.dynamic_scatter(tensor([[1], [2], [4], [8]]), tensor(rows, dtype), "sum")
    assert (sums.tolist(), cells.tolist()) == ([[4], [9]], [rows[2], rows[0]])
    with pytest.raises(ValueError, match=r"coors has \[-1, 0\] in row 1.*subtract coors.amin"):
        cvops.dynamic_scatter(tensor([[1], [2]]), tensor([[-2, 0], [-1, 0]], dtype))


def test_a_grid_of_tensors_in_a_graph(tensor, fresh_compiler):
    points, size, limits = (
        tensor(torch.rand(500, 4) * 3 - 1),
        tensor([0.1, 0.2, 0.4]),
        tensor([0, 0, 0, 1, 1, 1]),
    )
    compiled = torch.compile(cvops.voxelization, fullgraph=True, backend="eager")
    for most in 3, -1:
        expected = cvops.voxelization(points, size.tolist(), limits.tolist(), most)
        torch.testing.assert_close(compiled(points, size, limits, most), expected, rtol=0, atol=0)
