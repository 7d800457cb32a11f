"""The stand-ins for `pointops` and `torch_cluster`."""

import pytest
import torch
from support import every_real_device
from torch.testing import assert_close

import cvops
from cvops.compat import MissingKernel
from cvops.compat._adapters.points.pointops import functions as pointops
from cvops.compat._adapters.points.pointops import searches
from cvops.compat._adapters.points.torch_cluster import functions as cluster


def line(device, *places):
    return torch.tensor([[x, 0.0, 0] for x in places], device=device)


def integers(device, *values):
    return torch.tensor(values, device=device)


def test_the_packages_are_supplied(project):
    program = project.run("""
        import pointops, torch_cluster
        from torch_cluster.knn import knn_graph
        from torch_cluster import graclus_cluster, knn
    """)
    assert program.pointops.knn_query is pointops.knn_query
    assert (program.knn, program.knn_graph) == (cluster.knn, cluster.knn_graph)
    assert "batch_size" in program.knn.__doc__  # This is how torch_geometric tells the version.
    with pytest.raises(MissingKernel, match="graclus_cluster"):
        program.graclus_cluster(None, None)


@every_real_device
def test_pointops_marks_empty_slots(device):
    xyz, offset = line(device, 0, 3, 7), integers(device, 2, 2, 3)
    idx, distances = pointops.knn_query(2, xyz, offset)
    assert (idx.dtype, idx.tolist()) == (torch.int32, [[0, 1], [1, 0], [2, -1]])
    assert distances.tolist() == [[0, 3], [0, 3], [0, 1e5]]
    feat = torch.tensor([[1.0], [2], [4]], device=device, dtype=torch.float16)
    grouped, _ = pointops.knn_query_and_group(feat, xyz, offset, nsample=2, with_xyz=True)
    assert grouped.dtype == torch.float32
    assert grouped[1:, :, ::3].tolist() == [[[0, 2], [-3, 1]], [[0, 4], [0, 0]]]
    picks = pointops.farthest_point_sampling(xyz, offset, integers(device, 3, 3, 5))
    assert (picks.dtype, picks.tolist()) == (torch.int32, [0, 1, 0, 2, 2])


@every_real_device
def test_pointops_interpolates_by_inverse_distance(device):
    xyz, queries = line(device, 0, 4).requires_grad_(), line(device, 1)
    feat = torch.tensor([[8.0], [16]], device=device, requires_grad=True)
    result = pointops.interpolation(xyz, queries, feat, integers(device, 2), integers(device, 1), 2)
    result.backward()
    assert_close([result.item(), *feat.grad[:, 0].tolist()], [10.0, 0.75, 0.25], rtol=1e-6, atol=0)
    assert xyz.grad is None


@every_real_device
def test_pointops_balls(device):
    xyz, ends = line(device, 0.001, *range(9, 0, -1), 5), integers(device, 10, 11)
    clouds = xyz, ends, line(device, 0, 0), integers(device, 1, 2)
    idx, distances = pointops.ball_query(3, 8, 3, *clouds)  # The hits are at 0.001, and 3 to 7.
    assert idx.tolist() == [[0, 6, 4], [10, -1, -1]]
    assert_close(distances.cpu(), torch.tensor([[0.001, 4, 6], [5, 1e5, 1e5]]))
    torch.manual_seed(0)
    order = torch.randperm(10, dtype=torch.int32, device=device).tolist()
    torch.manual_seed(0)
    hits = [row for row in order if row in (0, 3, 4, 5, 6, 7)]
    assert pointops.random_ball_query(3, 8, 3, *clouds)[0].tolist() == [hits[:3], [10, -1, -1]]


@every_real_device
def test_a_crowded_ball_does_not_widen_the_others(device, monkeypatch):
    xyz = line(device, *range(0, 3000, 10), *(5000 + x / 128 for x in range(100)))
    search, sizes = cvops.ragged_ball_query, []
    monkeypatch.setattr(searches, "_MOST_SLOTS", 2000)
    monkeypatch.setattr(
        cvops,
        "ragged_ball_query",
        lambda *args: sizes.append(args[3] * len(args[4])) or search(*args),
    )
    idx, _ = pointops.ball_query(4, 1, 0, xyz, integers(device, 7, 7, 400))
    assert idx[:300].tolist() == [[row, -1, -1, -1] for row in range(300)]
    by_distance = (xyz[300:, 0, None] - xyz[300:, 0]).abs().argsort(dim=1, stable=True)
    assert idx[300:].tolist() == (300 + by_distance[:, ::25]).tolist()
    assert max(sizes) <= 2000


@every_real_device
def test_pointops_samples_only_rows_that_exist(device):
    xyz, ends = line(device, 0, 3), integers(device, 2, 2)
    assert pointops.farthest_point_sampling(xyz, ends, integers(device, 1, 2)).tolist() == [0, 1]
    if device != "cpu":  # Bad offsets raise on the CPU, and must not end a GPU's context.
        picks = pointops.farthest_point_sampling(xyz, ends, integers(device, 9, 3))
        assert picks.tolist() == [0, 1, 0]


@pytest.mark.parametrize("index", [-2, 2])
def test_pointops_refuses_an_index_out_of_range(index):
    xyz = line("cpu", 0, 3)
    with pytest.raises(IndexError, match=f"an index is {index}; expected -1 to 1"):
        pointops.grouping(torch.tensor([[0, index]]), xyz, xyz)


@every_real_device
def test_pointops_dilates_as_far_as_a_cloud_allows(device):
    xyz, ends = line(device, *range(9), *range(5)), integers(device, 9, 14)
    queries, query_ends = line(device, 0, 0), integers(device, 1, 2)
    idx = pointops.query_and_group(3, xyz, queries, xyz, None, ends, query_ends, 2, False)
    assert idx.tolist() == [[0, 3, 6], [9, 11, 13]]
    own = pointops.query_and_group(3, xyz, None, xyz, None, ends, None, 2, False)
    assert own[[0, 9]].tolist() == idx.tolist()
    assert pointops.batch2offset(pointops.offset2batch(ends)).tolist() == [9, 14]


@every_real_device
def test_pointops_sums(device):
    x, y, position, weight = (
        torch.randn(*shape, device=device) for shape in [(5, 4), (5, 4), (5, 3, 4), (5, 3, 2)]
    )
    idx = torch.randint(5, (5, 3), device=device, dtype=torch.int32)
    assert_close(pointops.subtraction(x, y, idx), x[:, None] - y[idx])
    expected = ((x[idx] + position) * weight.repeat(1, 1, 2)).sum(1)
    assert_close(pointops.aggregation(x, position, weight, idx), expected)

    target, refer, scale = idx[:, 0], idx[:, 1], x[0].requires_grad_()
    relation = pointops.attention_relation_step(position, position, scale, target, refer)
    assert_close(relation, torch.einsum("egc,egc,c->eg", position[target], position[refer], scale))
    assert not relation.requires_grad
    is_target = (target[:, None] == torch.arange(5, device=device)).float()
    expected = torch.einsum("en,eg,egc->ngc", is_target, relation, position[refer])
    assert_close(pointops.attention_fusion_step(relation, position, target, refer), expected)


@every_real_device
def test_graphs_have_no_empty_slots(device):
    x, batch = line(device, 0, 1, 3, 9), integers(device, 0, 0, 0, 2)
    assert cluster.knn_graph(x, 1, batch).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert cluster.radius_graph(x, 3.0, batch).tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    edges = cluster.radius_graph(x, 9.0, batch, max_num_neighbors=1, flow="target_to_source")
    assert (edges.dtype, edges.tolist()) == (torch.int64, [[0, 1, 2], [1, 0, 0]])
    assert cluster.nearest(x, x[1:], batch, batch[1:]).tolist() == [0, 0, 1, 2]
    with pytest.raises(ValueError, match="batch_x is not sorted"):
        cluster.knn(x, x, 1, batch.flip(0), batch)


@every_real_device
def test_a_radius_without_a_limit_keeps_every_neighbour(device):
    x = torch.arange(400.0, device=device)
    edges = cluster.radius(x, x[:2], 300.0, max_num_neighbors=10**9)
    assert edges[1].tolist() == [*range(300), *range(301)]


@every_real_device
def test_cosine_ignores_lengths(device):
    x = torch.tensor([[9.0, 1], [1, 1]], device=device)
    assert cluster.knn(x, x.new_tensor([[1, 0]]), 1, cosine=True).tolist() == [[0], [0]]


@every_real_device
def test_fps(device):
    x, batch = line(device, 0, 2, -2, 1, 5, 5, 5), integers(device, 0, 0, 0, 0, 2, 2, 2)
    assert cluster.fps(x, batch, random_start=False).tolist() == [0, 1, 4, 4]
    assert cluster.fps(x, ratio=1.0, random_start=False, ptr=[1, 4]).tolist() == [1, 2, 3]
    torch.manual_seed(0)
    pairs = {tuple(cluster.fps(x, batch)[:2].tolist()) for _ in range(40)}
    assert pairs == {(0, 1), (1, 2), (2, 1), (3, 2)}


@every_real_device
def test_the_grid_counts_the_first_axis_fastest(device):
    pos, size = integers(device, [1.0, 1], [12, 2], [2, 7]), integers(device, 5.0, 5)
    assert cluster.grid_cluster(pos, size).tolist() == [0, 2, 3]
    assert cluster.grid_cluster(pos, size, -size, 4 * size).tolist() == [7, 9, 13]
