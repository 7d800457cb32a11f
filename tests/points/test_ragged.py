"""The searches on ragged batches, and the voxel and cylinder queries, against their definitions."""

import math
from itertools import accumulate, pairwise, product

import pytest
import torch
from support import every_real_backend, only_if

import cvops

pytestmark = every_real_backend
NAN, INF = math.nan, math.inf


def lattice(*shape):
    """Whole coordinates have exact distances, and many ties."""
    return torch.randint(-6, 7, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def offsets_of(*sizes):
    return torch.tensor([0, *accumulate(sizes)])


def padded(values, length, padding=-1):
    return (values + [padding] * length)[:length]


def candidates(points, offsets, queries, query_offsets):
    """Yields for each query the (squared distance, row) of every point of its cloud."""
    for (first, last), (start, end) in zip(pairwise(offsets), pairwise(query_offsets)):
        for query in queries[start:end]:
            squares = (points[first:last] - query).square().sum(1).tolist()
            yield list(zip(squares, range(first, last)))


@pytest.mark.parametrize("columns", [3, 5])
def test_neighbours_stay_in_their_cloud(tensor, columns):
    offsets, query_offsets = offsets_of(0, 300, 2, 0, 150, 40), offsets_of(2, 9, 3, 0, 9, 0)
    clouds = lattice(492, columns), offsets, lattice(23, columns), query_offsets
    points, offsets, *queries = (tensor(x, x.dtype) for x in clouds)
    every = list(candidates(*clouds))

    indices, squares = cvops.ragged_knn(points, offsets, 40, *queries)
    nearest = [padded(sorted(pairs), 40, (INF, -1)) for pairs in every]
    assert [list(zip(*each)) for each in zip(squares.tolist(), indices.tolist())] == nearest

    inside = [padded([row for square, row in pairs if square < 49], 40) for pairs in every]
    assert cvops.ragged_ball_query(points, offsets, 7, 40, *queries).tolist() == inside


@only_if(lambda backend: backend != "python")
def test_many_queries_find_what_few_do(tensor):
    """CUDA scans small clouds for a few queries, and builds a tree only for many."""
    points = lattice(2000, 3)
    points[3::7, 0], points[1::9, 1], points[2::99] = NAN, INF, 1e30
    points, offsets = tensor(points), tensor(offsets_of(90, 0, 1910), torch.int64)
    few = points[:60], tensor(offsets_of(20, 10, 30), torch.int64)
    many = few[0].repeat_interleave(200, 0), few[1] * 200
    for search in (
        lambda queries: cvops.ragged_knn(points, offsets, 40, *queries)[0],
        lambda queries: cvops.ragged_ball_query(points, offsets, 3, 40, *queries),
    ):
        assert torch.equal(search(many), search(few).repeat_interleave(200, 0))


def test_what_is_not_finite_has_and_is_no_neighbour(tensor):
    points, offsets = tensor([[NAN], [1], [INF], [2]]), tensor([0, 4], torch.int32)
    assert cvops.ragged_knn(points, offsets, 3)[0].tolist() == [
        *([-1, -1, -1], [1, 3, -1], [-1, -1, -1], [3, 1, -1])
    ]
    assert cvops.ragged_ball_query(points, offsets, INF, 3)[:2].tolist() == [[-1] * 3, [1, 3, -1]]


def picks_by_definition(points, count, rank):
    picks, nearest = [0], torch.full((len(points),), INF)
    while len(picks) < count:
        nearest = nearest.minimum((points - points[picks[-1]]).square().sum(1))
        if nearest.max() == 0:
            break
        picks.append(min((nearest == nearest.max()).nonzero()[:, 0].tolist(), key=rank))
    return picks[:count]


@pytest.mark.parametrize("lowest_index_wins", [False, True])
@pytest.mark.parametrize("largest", [1500, 90_000])  # A GPU has two kernels for the latter.
def test_sampling(tensor, lowest_index_wins, largest):
    sizes, counts = [0, 5, largest, 300, 7, *[1] * 20], [2, 8, 12, 30, 0, *[1] * 20]
    points, offsets, expected = lattice(sum(sizes), 3), offsets_of(*sizes), []
    rank = int if lowest_index_wins else lambda i: (f"{i % 1024:010b}"[::-1], i)
    for (first, last), count in zip(pairwise(offsets.tolist()), counts):
        picks = picks_by_definition(points[first:last], count, rank) if first < last else []
        expected += padded([first + pick for pick in picks], count)
    both = (tensor(x, torch.int64) for x in (offsets, offsets_of(*counts)))
    found = cvops.ragged_furthest_point_sample(tensor(points), *both, None, lowest_index_wins)
    assert found.tolist() == expected


@pytest.mark.parametrize("size", [6, 700, 1100])
def test_equal_clouds_are_sampled_as_in_a_batch(tensor, size):
    points, steps = tensor(lattice(2, size, 3)), tensor([0, 1, 2], torch.int64)
    ragged = cvops.ragged_furthest_point_sample(points.flatten(0, 1), steps * size, steps * 6)
    expected = cvops.furthest_point_sample(points, 6) + steps[:2, None] * size
    assert ragged.view(2, 6).tolist() == expected.tolist()


LARGE_BATCHES = {
    "medium": [30_000, 45, 20_001],
    "lopsided": [*[70] * 20, 9000, 40_000],
    "large": [70_001, 45, 90_000],
    "huge": [2**20 + 77, 33],
}


@only_if(lambda backend: backend != "python")  # It is such a loop, and would take minutes.
@pytest.mark.parametrize(
    ("batch", "kind"),
    [
        *product(["medium", "large"], ["distinct", "ties", "exhausted", "not finite", "line"]),
        ("lopsided", "distinct"),
        ("huge", "distinct"),
    ],
)
def test_large_clouds_are_sampled_as_one_by_one(tensor, batch, kind):
    """CUDA takes many samples at a time, and may change kernels in the middle of a cloud."""
    sizes, count = LARGE_BATCHES[batch], 3000
    points = torch.rand(sum(sizes), 3, generator=torch.Generator().manual_seed(0))
    if kind in ("ties", "exhausted"):
        points = points.mul(40 if kind == "ties" else 9).round()
    if kind == "not finite":
        points[::7, 0], points[1::9, 1], points[2::999] = NAN, INF, 1e30
    if kind == "line":
        points = torch.arange(len(points))[:, None] * torch.tensor([1.0, 0, 0])
    points, offsets = tensor(points), offsets_of(*sizes)
    both = tensor(offsets, torch.int64), tensor(offsets_of(*[count] * len(sizes)), torch.int64)
    found = cvops.ragged_furthest_point_sample(points, *both).view(-1, count)
    # A fourth coordinate of 0 changes no distance, and makes CUDA take one sample at a time.
    plain = torch.nn.functional.pad(points, (0, 1)) if points.is_cuda else points
    for picks, (first, last) in zip(found.tolist(), pairwise(offsets.tolist())):
        expected = cvops.furthest_point_sample(plain[None, first:last], count)
        assert torch.equal(cvops.furthest_point_sample(points[None, first:last], count), expected)
        _, *rest = expected[0].tolist()
        assert picks == [first, *(first + pick if pick else -1 for pick in rest)]


def test_voxel_query(tensor):
    points, queries, reach = lattice(90, 3), lattice(12, 3), (1, 2, 9)
    table = (lattice(2, 4, 5, 21) * 14).long().clamp(min=-1)
    cells = torch.cat([torch.arange(12)[:, None] % 2, lattice(12, 4)[:, 1:].long() // 2 + 2], 1)
    cells[:, 3] *= 4
    expected = []
    for query, (scene, *middle) in zip(queries, cells.tolist()):
        spans = zip(middle, reach, table.shape[1:])
        voxels = product(*(range(max(x - r, 0), min(x + r + 1, size)) for x, r, size in spans))
        is_near = ((points - query).square().sum(1) <= 49).tolist()
        rows = [int(table[scene][voxel]) for voxel in voxels]
        expected.append(padded([row for row in rows if row >= 0 and is_near[row]], 9))
    given = (tensor(x, x.dtype) for x in (points, table, queries, cells))
    assert cvops.voxel_query(*given, 7, reach, 9).tolist() == expected
    assert {row[-1] < 0 for row in expected} == {False, True}


def test_a_cylinder_lies_along_the_first_column_and_excludes_its_surface(tensor):
    rotation = tensor([[[[0, 1, 0], [0, 0, 1], [1, 0, 0]]]])  # Its axis is z.
    offsets = [[0, 0, 3], [0, 0, 2], [2, 0, 0], [1, 1, 0], [0, 0, -1], [0, NAN, 0], [0, 1, -0.5]]
    points, centre = tensor([offsets]) + 10, tensor([[[10, 10, 10]]])
    assert cvops.cylinder_query(points, centre, rotation, 2, -1, 3, 4).tolist() == [[[1, 3, 6, -1]]]
    assert cvops.cylinder_query(points, centre, rotation, 2, -1, 3, 2).tolist() == [[[1, 3]]]


@pytest.mark.parametrize("slots", [1, 40, 400])
def test_a_few_cylinders_in_a_large_cloud_keep_their_first_points(tensor, slots):
    """CUDA cuts the cloud into parts, and then joins their hits."""
    points, centres = (
        lattice(2, 30_001, 3),
        torch.tensor([[[0.0, 0, 0], [50, 0, 0], [6, 6, 6]]] * 2),
    )
    u, v, w = (points[:, None] - centres[:, :, None]).unbind(3)
    is_inside = (v * v + w * w < 4) & (u.abs() < 2)
    expected = [padded(row.nonzero()[:, 0].tolist(), slots) for row in is_inside.flatten(0, 1)]
    rotations = tensor(torch.eye(3).repeat(2, 3, 1, 1))
    found = cvops.cylinder_query(tensor(points), tensor(centres), rotations, 2, -2, 2, slots)
    assert found.flatten(0, 1).tolist() == expected
