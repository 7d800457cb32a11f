"""The ops that move features by index, against their definitions."""

import pytest
import torch
from support import every_real_backend

import cvops

pytestmark = every_real_backend


def test_stacked_grouping_stays_within_each_cloud(tensor):
    features = tensor([[1.0], [2], [3]]).requires_grad_()
    counts = tensor([1, 0, 2], torch.int32), tensor([1, 1, 1], torch.int32)
    indices = tensor([[0, 1, -1], [0, 0, 0], [1, 1, 2]], torch.int32)
    grouped = cvops.grouping_operation(features, indices, *counts)
    assert grouped.tolist() == [[[1, 0, 0]], [[0, 0, 0]], [[3, 3, 0]]]
    assert torch.autograd.grad(grouped.sum(), features)[0].tolist() == [[1], [0], [2]]
    if features.is_cpu:
        with pytest.raises(ValueError, match=r"features_batch_cnt is \[1, 0, 2\].* add up to 2"):
            cvops.grouping_operation(features[:2], indices, *counts)


def test_a_group_may_be_changed_in_place(tensor):
    features = tensor([[[1.0, 2]]]).requires_grad_()
    grouped = cvops.grouping_operation(features, tensor([[[1, 1]]], torch.int32))
    grouped *= 3
    assert torch.autograd.grad(grouped.sum(), features)[0].tolist() == [[[0, 6]]]


def test_uniform_sampling_draws_from_the_hits(tensor):
    points = tensor([[[9.0], [0], [0.5], [-0.5]]])
    layer = cvops.QueryAndGroup(
        1, 200, uniform_sample=True, return_unique_cnt=True, return_grouped_idx=True
    )
    offsets, count, indices = layer(points, points[:, 1:2])
    assert count.tolist() == [[3]] and indices[0, 0, :3].tolist() == [1, 2, 3]
    assert indices.flatten().bincount()[1:].min() > 40
    assert torch.equal(offsets.flatten(), points.flatten()[indices.flatten().long()])


@pytest.mark.parametrize("aggregate", ["sum", "avg", "max"])
def test_assigning_scores(tensor, aggregate):
    shapes = (2, 3, 4, 5), (2, 6, 5, 7), (2, 6, 5, 7)
    scores, points, centres = inputs = [tensor(torch.randn(x)).requires_grad_() for x in shapes]
    neighbours = tensor(torch.randint(6, (2, 3, 4)), torch.int64)
    clouds = tensor([[[0]], [[1]]], torch.int64)
    differences = points[clouds, neighbours] - centres[clouds, neighbours[..., :1]]
    neighbours = neighbours.clone()
    neighbours[0, 0, 2], neighbours[1, 1, 0] = 6, -1
    is_valid = torch.ones_like(neighbours)
    is_valid[0, 0, 2] = is_valid[1, 1] = 0
    terms = torch.einsum("bnkm,bnkmo,bnk->bonkm", scores, differences, is_valid.float())
    expected = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax}[aggregate](terms, 4)
    actual = cvops.assign_score_withk(*inputs, neighbours, aggregate)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), inputs) for x in (actual, expected))
    )
