"""Sampling and neighbours, against their definitions."""

import math

import pytest
import torch
from support import every_real_backend, only_if

import cvops

pytestmark = every_real_backend
NAN, INF = math.nan, math.inf


def squares(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(3)


def test_ties_in_sampling_go_by_reversed_bits(tensor):
    assert cvops.furthest_point_sample(tensor(torch.eye(6)[None]), 8).tolist() == [
        [0, 4, 2, 1, 5, 3, 0, 0]
    ]
    distances = tensor(1 - torch.eye(6)[None])
    assert cvops.furthest_point_sample_with_dist(distances, 6).tolist() == [[0, 4, 2, 1, 5, 3]]


def test_each_pick_is_the_farthest(tensor):
    points = torch.randn(2, 900, 3).mul(8).round()
    picks = cvops.furthest_point_sample(tensor(points), 60).cpu().long()
    nearest = squares(points.take_along_dim(picks[..., None], 1), points).cummin(1)[0][:, :-1]
    assert torch.equal(nearest.gather(2, picks[:, 1:, None])[..., 0], nearest.amax(2))


def test_sampling_passes_over_what_is_not_finite_but_not_what_is_far(tensor):
    points = tensor([[[0.0], [NAN], [2e5], [INF], [1e6], [1e15]]])
    assert cvops.furthest_point_sample(points, 6).tolist() == [[0, 5, 4, 2, 0, 0]]
    assert cvops.furthest_point_sample(points[:, :0], 2).tolist() == [[0, 0]]


def test_sampler_stages(tensor):
    xyz = tensor([[[0.0], [1], [5], [0], [9], [2]]])
    features = tensor([[[0.0, 9, 0, 0, 0, 0]]])
    picks = cvops.PointsSampler([2, 2], ["FS", "D-FPS"], [3, 6])(xyz, features)
    assert picks.tolist() == [[0, 1, 0, 2, 3, 4]]
    with pytest.raises(ValueError, match="only the last may be -1"):
        cvops.PointsSampler([2, 2], ["FS", "FS"], [-1, -1])
    with pytest.raises(KeyError, match="'X-FPS'"):
        cvops.PointsSampler([2], ["X-FPS"])


@pytest.mark.parametrize(("columns", "k"), [(3, 5), (2, 150), (64, 20)])
def test_knn_is_a_stable_sort(tensor, columns, k):
    points, centres = (
        torch.randn(2, 800, columns).mul(2).round(),
        torch.randn(2, 30, columns).round(),
    )
    expected = squares(centres, points).argsort(dim=2, stable=True)[..., :k].mT
    assert torch.equal(
        cvops.knn(k, tensor(points).mT, tensor(centres).mT, True).cpu(), expected.int()
    )


def test_distances_do_not_cancel_far_from_the_origin(tensor):
    source = tensor([[[1e5 + 1, 1e5], [1e5 + 0.25, 1e5], [NAN, 1e5]]])
    distances, indices = cvops.three_nn(tensor([[[1e5, 1e5], [INF, 0]]]), source)
    assert distances.tolist() == [[[0.25, 1, INF], [INF] * 3]]
    assert indices.tolist() == [[[1, 0, 0], [0] * 3]]


def test_a_shell_has_its_inner_edge_and_its_centre(tensor):
    points, centres = tensor([[[2.0], [0.5], [1], [0], [1.5]]]), tensor([[[0.0], [50]]])
    assert cvops.ball_query(1, 2, 4, points, centres).tolist() == [[[2, 3, 4, 2], [0] * 4]]
    counts = tensor([2, 0, 3], torch.int32), tensor([0, 1, 1], torch.int32)
    stacked = cvops.ball_query(1, 2, 3, points[0], centres[0] * 0, *counts)
    assert stacked.tolist() == [[-1, 0, 0], [0, 1, 2]]


def test_a_crowded_ball_keeps_the_first(tensor):
    points = torch.rand(1, 3000, 3)
    expected = (
        (squares(points[:, :20], points) >= 0.25).byte().argsort(dim=2, stable=True)[..., :80]
    )
    actual = cvops.ball_query(0, 0.5, 80, tensor(points), tensor(points[:, :20]))
    assert torch.equal(actual.cpu(), expected.int())


def test_chamfer_distance_of_unequal_sets(tensor):
    sets = [tensor(torch.randn(2, n, 3)).requires_grad_() for n in (7, 12)]
    *distances, there, back = cvops.chamfer_distance(*sets)
    expected = squares(*sets).min(2), squares(*sets).min(1)
    torch.testing.assert_close(
        [*distances, there, back], [*(x[0] for x in expected), *(x[1].int() for x in expected)]
    )
    gradients = (
        torch.autograd.grad(a.sum() + b.sin().sum(), sets)
        for a, b in (distances, [x[0] for x in expected])
    )
    torch.testing.assert_close(*gradients)
    assert cvops.chamfer_distance(sets[0], sets[1][:, :0])[0].eq(INF).all()


@only_if(lambda backend: backend != "python")
@pytest.mark.parametrize("kind", ["distinct", "ties", "exhausted", "not finite", "sorted"])
@pytest.mark.parametrize(
    ("batch", "size"), [(2, 900), (2, 9000), (22, 1500), (35, 2500), (50, 1500)]
)
def test_long_runs_of_samples_are_exact(tensor, kind, batch, size):
    """CUDA takes several samples at a time. An H100 gives these clouds 1, 8, 5, 3 and 2 blocks."""
    points = torch.rand(batch, size, 3, generator=torch.Generator().manual_seed(0))
    if kind in ("ties", "exhausted"):
        points = points.mul(20 if kind == "ties" else 5).round()
    if kind == "not finite":
        points[:, 3::7, 0], points[:, 1::9, 1], points[:, 2::99] = NAN, INF, 1e30
    if kind == "sorted":
        points[..., 0] = points[..., 0].sort(1)[0] * 50
    order = sorted(range(size), key=lambda i: (f"{i % 1024:010b}"[::-1], i))
    cloud, places = points[-1, order], [0]
    nearest = torch.where(cloud.isfinite().all(1), INF, 0)
    for _ in range(299):
        x, y, z = (cloud - cloud[places[-1]]).square().unbind(1)
        nearest = nearest.fmin(x + y + z)
        places.append(int(nearest.argmax()))  # The first in `order` wins a tie.
    picks = cvops.furthest_point_sample(tensor(points), 300)[-1]
    assert picks.tolist() == [order[place] for place in places]
