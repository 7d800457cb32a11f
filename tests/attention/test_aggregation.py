"""Deformable aggregation against `grid_sample`, and at the edges of an image."""

import torch
import torch.nn.functional as F
from support import assert_all_match, every_real_backend, running_on

from cvops import deformable_aggregation
from cvops.testing import op_records


def by_grid_sample(value, shapes, starts, locations, weights):
    total = 0
    for camera, level in torch.cartesian_prod(*map(torch.arange, starts.shape)).tolist():
        (height, width), start = shapes[camera, level].tolist(), starts[camera, level].item()
        image = value[:, start : start + height * width].mT.unflatten(2, (height, width))
        places = locations[:, :, :, camera]
        samples = F.grid_sample(image, 2 * places - 1, align_corners=False).permute(0, 2, 3, 1)
        factors = weights[:, :, :, camera, level] * ((places > 0) & (places < 1)).all(-1, True)
        repeats = value.shape[2] // weights.shape[5]
        total = total + (samples * factors.repeat_interleave(repeats, -1)).sum(2)
    return total


@every_real_backend
def test_it_equals_grid_sample(device, backend):
    record = op_records()["deformable_aggregation"]
    sample = next(each for each in record.samples() if each.name == "six cameras")
    args = record.arguments(sample, device)
    inputs = [args[i].requires_grad_() for i in record.differentiable]
    expected = by_grid_sample(*args)
    upstream = torch.randn_like(expected)
    with running_on(backend):
        actual = deformable_aggregation(*args)
        gradients = torch.autograd.grad(actual, inputs, upstream)
    assert_all_match(
        [actual, *gradients], [expected, *torch.autograd.grad(expected, inputs, upstream)]
    )


@every_real_backend
def test_a_point_on_or_beyond_the_edge_adds_nothing(device, backend):
    x = torch.tensor([-0.125, 0, 0.125, 0.875, 1, 1.125, torch.nan], device=device)
    locations = torch.stack([x, torch.full_like(x, 0.5)], 1).view(1, 7, 1, 1, 2)
    weights = torch.where((x > 0) & (x < 1), 1, torch.nan).view(1, 7, 1, 1, 1, 1)
    value = torch.tensor([[[4.0], [8.0]]], device=device)
    table = torch.tensor([[[1, 2]]], device=device), torch.tensor([[0]], device=device)
    with running_on(backend):
        result = deformable_aggregation(value, *table, locations, weights)
    assert result.flatten().tolist() == [0, 0, 3, 6, 0, 0, 0]
