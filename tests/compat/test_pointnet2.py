"""The descendants of PointNet++'s extension, `chamfer` and knn packages, against brute force."""

import importlib

import pytest
import torch
from support import every_real_device
from torch.testing import assert_close

from cvops.compat import is_stand_in

pytestmark = every_real_device

# The second cloud is empty, and the last has fewer than three points.
COUNTS, CENTRE_COUNTS = [9, 0, 14, 2], [4, 0, 5, 3]


def fill(function, device, *args, outputs=1):
    """Calls a function that writes into its last arguments, and returns those on the CPU."""
    moved = [x.to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in args]
    function(*moved)
    return [x.cpu() for x in moved[-outputs:]] if outputs > 1 else moved[-1].cpu()


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def squares(queries, points):
    return (queries[..., None, :] - points[..., None, :, :]).square().sum(-1)


def farthest(cloud, count):
    picks = [0]
    while len(picks) < count:
        picks.append(int(squares(cloud, cloud[picks]).amin(1).argmax()))
    return picks[:count]


def first_hits(hits, k, if_none=0):
    """Pads a list of hits as the extensions do."""
    hits = hits.nonzero()[:, 0].tolist() if isinstance(hits, torch.Tensor) else hits
    return (hits + hits[:1] * k)[:k] if hits else [if_none] + [0] * (k - 1)


def gradient(result, features, grad):
    return torch.autograd.grad(result, features, grad)[0]


@pytest.fixture
def batch(project):
    return importlib.import_module("pointnet2_batch_cuda")


@pytest.fixture
def stack(project):
    project.write("detector.utils", "from . import pointnet2_stack_cuda")
    return importlib.import_module("detector.utils").pointnet2_stack_cuda


@pytest.mark.parametrize("spelling", ["farthest", "furthest"])
def test_batch_sampling_takes_the_origin(batch, device, spelling):
    points = torch.rand(2, 12, 3) + 3
    points[:, 5] = 0
    function = getattr(batch, f"{spelling}_point_sampling_wrapper")
    picks = fill(function, device, 2, 12, 6, points, torch.empty(2, 12), ints(2, 6))
    assert picks.tolist() == [farthest(cloud, 6) for cloud in points] and picks[0, 1] == 5


def test_batch_searches(batch, device):
    points, centres = torch.rand(2, 12, 3), torch.rand(2, 5, 3)
    centres[0, 0] = 9
    table = squares(centres, points)
    found = fill(batch.ball_query_wrapper, device, 2, 12, 5, 0.5, 3, centres, points, ints(2, 5, 3))
    assert found.tolist() == [[first_hits(row < 0.25, 3) for row in rows] for rows in table]
    args = 2, 5, 12, centres, points, torch.empty(2, 5, 3), ints(2, 5, 3)
    nearest = table.topk(3, largest=False)
    found = fill(batch.three_nn_wrapper, device, *args, outputs=2)
    assert_close(found, [nearest.values, nearest.indices.int()])


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_batch_features(batch, device, name):
    features = torch.randn(2, 4, 7, requires_grad=True)
    indices, weight = torch.randint(7, (2, 5, 3)).int(), torch.rand(2, 5, 3)
    groups = torch.stack([cloud[:, own.long()] for cloud, own in zip(features, indices)])
    expected, args, sizes, backward_sizes = {
        "gather_points": (groups[..., 0], [indices[..., 0]], (7, 5), (7, 5)),
        "group_points": (groups, [indices], (7, 5, 3), (7, 5, 3)),
        "three_interpolate": ((groups * weight[:, None]).sum(3), [indices, weight], (7, 5), (5, 7)),
    }[name]
    forward, backward = getattr(batch, f"{name}_wrapper"), getattr(batch, f"{name}_grad_wrapper")
    out, grad = torch.empty(expected.shape), torch.randn(expected.shape)
    assert_close(fill(forward, device, 2, 4, *sizes, features, *args, out), expected)
    added = fill(backward, device, 2, 4, *backward_sizes, grad, *args, torch.ones(2, 4, 7))
    assert_close(added, 1 + gradient(expected, features, grad))


@pytest.fixture
def clouds():
    """Returns points, centres and their counts, and for each centre its cloud's range of rows."""
    counts, centre_counts = torch.tensor([COUNTS, CENTRE_COUNTS]).int()
    own = [rows for rows, n in zip(torch.arange(25).split(COUNTS), CENTRE_COUNTS) for _ in range(n)]
    return torch.rand(25, 3), counts, torch.rand(12, 3), centre_counts, own


def test_stacked_sampling(stack, device, clouds):
    points, counts, _, pick_counts, _ = clouds
    out = ints(12).to(device)
    args = (x.to(device) for x in (points, torch.empty(25), counts, out, pick_counts))
    stack.stack_farthest_point_sampling_wrapper(*args)
    parts = zip(torch.arange(25).split(COUNTS), CENTRE_COUNTS)
    assert out.tolist() == [rows[i] for rows, n in parts for i in farthest(points[rows], n)]


def test_stacked_searches(stack, device, clouds):
    points, counts, centres, centre_counts, own = clouds
    centres[1] = 9
    table, args = squares(centres, points), (centres, centre_counts, points, counts)
    found = fill(stack.ball_query_wrapper, device, 4, 12, 0.5, 3, *args, ints(12, 3))
    assert found.tolist() == [first_hits(row[rows] < 0.25, 3, -1) for row, rows in zip(table, own)]
    found = fill(stack.three_nn_wrapper, device, *args, torch.empty(12, 3), ints(12, 3), outputs=2)
    for distances, indices, row, rows in zip(*found, table, own):
        values, order = row[rows].sort()
        assert_close(distances, torch.cat([values, torch.tensor([torch.inf])])[:3])
        assert indices.tolist() == [*rows[order], rows[0]][:3]


def test_stacked_grouping(stack, device, clouds):
    _, counts, _, centre_counts, own = clouds
    features, grad = torch.randn(25, 4, requires_grad=True), torch.randn(12, 4, 3)
    indices = torch.stack([torch.randint(len(rows), (3,)) for rows in own])
    expected = torch.stack([features[rows[local]].T for rows, local in zip(own, indices)])
    args = features, counts, indices.int(), centre_counts, torch.empty(12, 4, 3)
    assert_close(fill(stack.group_points_wrapper, device, 4, 12, 4, 3, *args), expected)
    args = grad, indices.int(), centre_counts, counts, torch.ones(25, 4)
    added = fill(stack.group_points_grad_wrapper, device, 4, 12, 4, 25, 3, *args)
    assert_close(added, 1 + gradient(expected, features, grad))


def test_stacked_interpolation(stack, device):
    features, grad = torch.randn(7, 4, requires_grad=True), torch.randn(5, 4)
    indices, weight = torch.randint(7, (5, 3)), torch.rand(5, 3)
    expected, args = (features[indices] * weight[..., None]).sum(1), (indices.int(), weight)
    found = fill(stack.three_interpolate_wrapper, device, features, *args, torch.zeros(5, 4))
    added = fill(stack.three_interpolate_grad_wrapper, device, grad, *args, torch.ones(7, 4))
    assert_close((found, added), (expected, 1 + gradient(expected, features, grad)))


def test_voxel_query(stack, device):
    sites = (torch.rand(2, 3, 5, 6) < 0.3).nonzero()  # These come with x changing fastest.
    table = torch.full((2, 3, 5, 6), -1, dtype=torch.int32)
    table[tuple(sites.T)] = rows = torch.randperm(len(sites)).int()
    points = torch.empty(len(sites), 3).index_put((rows.long(),), sites[:, 1:].flip(1).float())
    cells = torch.stack([torch.randint(side, (20,)) for side in table.shape], 1)
    cells[0, 3] = 50
    centres = cells[:, 1:].flip(1).float()
    args = 20, 3, 5, 6, 4, 2.0, 0, 1, 2, centres, points, cells.int(), table, ints(20, 4)
    found = fill(stack.voxel_query_wrapper, device, *args)
    for hits, cell in zip(found.tolist(), cells):
        steps = sites - cell
        is_near = (steps.abs() <= torch.tensor([0, 0, 1, 2])).all(1) & (steps.square().sum(1) <= 4)
        assert hits == first_hits(rows[is_near].tolist(), 4, -1)


def test_vector_pooling_is_refused_by_name(stack, device):
    with pytest.raises(NotImplementedError, match="vector_pool_wrapper"):
        stack.vector_pool_wrapper(torch.ones(1, device=device))


@pytest.mark.parametrize("has_folder", [False, True])
def test_graspnets_cylinders(project, device, has_folder):
    if has_folder:
        (project.root / "pointnet2").mkdir()
        (project.root / "pointnet2" / "setup.py").touch()
    extension = project.run("import pointnet2._ext as _ext")._ext
    points, centres = torch.rand(2, 30, 3), torch.rand(2, 4, 3)
    centres[1, 1] = 9
    rotations = torch.linalg.qr(torch.randn(2, 4, 3, 3)).Q
    u, v, w = ((points[:, None] - centres[:, :, None]) @ rotations).unbind(3)
    hits = (v * v + w * w < 0.16) & (u > -0.1) & (u < 0.3)
    args = (x.to(device) for x in (centres, points, rotations.flatten(2)))
    found = extension.cylinder_query(*args, 0.4, -0.1, 0.3, 4)
    assert found.dtype == torch.int32
    assert found.tolist() == [[first_hits(row, 4) for row in rows] for rows in hits]


def test_an_unrelated_import_of_pointnet2_still_fails(project, device):
    with pytest.raises(ImportError):
        project.run("import pointnet2")


def test_the_python_half_of_pointnet2_ops(project, device):
    utils = project.run("from pointnet2_ops import pointnet2_utils").pointnet2_utils
    points = torch.rand(1, 12, 3, device=device) + 1
    features = torch.randn(1, 2, 12, device=device, requires_grad=True)
    picks = utils.furthest_point_sample(points, 4)
    assert picks.tolist() == [farthest(points[0], 4)]
    centres = utils.gather_operation(points.mT.contiguous(), picks).mT
    assert_close(centres, points[:, picks[0].long()])

    hits = [first_hits(row < 0.25, 3) for row in squares(centres, points)[0]]
    assert utils.BallQuery.apply(0.5, 3, points, centres).tolist() == [hits]
    hits = torch.tensor(hits)
    groups = torch.cat([points.mT[:, :, hits] - centres.mT[..., None], features[:, :, hits]], 1)
    assert_close(utils.QueryAndGroup(0.5, nsample=3)(points, centres, features), groups)
    assert_close(utils.GroupAll(use_xyz=False)(points, None, features), features[:, :, None])

    distances, indices = utils.three_nn(centres, points)
    assert_close(distances, squares(centres, points).topk(3, largest=False).values.sqrt())
    weight = torch.rand_like(distances, requires_grad=True)
    result = utils.three_interpolate(features, indices, weight)
    assert_close(result, (features[:, :, indices[0].long()] * weight).sum(3))
    result.sum().backward()
    assert features.grad.any() and weight.grad is None


def test_a_clone_of_pointnet2_ops_keeps_its_own_python(project, device):
    project.write("pointnet2_ops.pointnet2_utils", "import pointnet2_ops._ext as _ext")
    utils = importlib.import_module("pointnet2_ops.pointnet2_utils")
    assert not is_stand_in(utils) and is_stand_in(utils._ext)


def test_chamfer(project, device):
    chamfer = project.run("import chamfer\nchamfer.forward").chamfer
    clouds = [torch.rand(2, n, 3, device=device, requires_grad=True) for n in (7, 4)]
    there, back = squares(*clouds).min(2), squares(*clouds).min(1)
    found = chamfer.forward(*clouds)
    assert_close(found, [there.values, back.values, there.indices.int(), back.indices.int()])
    # The gradient of a mean has strides of zero.
    grads = torch.randn_like(there.values), there.values.new_ones(()).expand(2, 4)
    expected = torch.autograd.grad((there.values, back.values), clouds, grads)
    assert_close(chamfer.backward(*clouds, *found[2:], *grads), list(expected))


def test_a_built_chamfer_with_another_interface_keeps_its_calls(project, device):
    project.compile("chamfer", "def forward(*args): return 6\ndef backward(*args): return 8")
    chamfer, x = project.run("import chamfer\nchamfer.forward").chamfer, torch.ones(1, 1, 3)
    assert (chamfer.forward(*[x] * 6), chamfer.backward(*[x] * 8)) == (6, 8)


@pytest.mark.parametrize("name", ["chamfer", "emd", "gridding"])
def test_a_common_name_is_supplied_only_to_its_wrapper(project, device, name):
    with pytest.raises(ImportError):
        project.run(f"import {name}")
    wrapper = project.run(f"import {name} as x\n# {name}.forward, {name}.backward")
    assert is_stand_in(wrapper.x) and callable(wrapper.x.backward)


def test_nearest_neighbours(project, device):
    program = project.run("import knn_cuda\nfrom knn_pytorch import knn_pytorch")
    points = torch.rand(2, 9, 5, device=device, requires_grad=True)
    queries = torch.rand(2, 4, 5, device=device)
    expected = tuple(torch.cdist(queries.double(), points.double()).topk(3, largest=False))
    expected = expected[0].float(), expected[1]
    found = program.knn_cuda.KNN(3, transpose_mode=True)(points.double(), queries.double())
    assert_close(found, expected)
    assert not found[0].requires_grad
    assert_close(program.knn_cuda.KNN(k=3)(points.mT, queries.mT), [x.mT for x in expected])
    assert_close(program.knn_cuda.knn(points[0].T, queries[0].T, 3), [x[0].T for x in expected])
    out = torch.empty(2, 3, 4, dtype=torch.int64)
    assert_close(
        fill(program.knn_pytorch.knn, device, points.mT, queries.mT, out), expected[1].mT.cpu() + 1
    )
