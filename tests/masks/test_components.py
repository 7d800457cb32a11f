"""Connected components, against a flood fill."""

import itertools

import pytest
import torch
from support import every_real_backend, on_threads, running_on

from cvops import connected_components

either_connectivity = pytest.mark.parametrize("connectivity", [4, 8])


def flooded(mask, connectivity):
    steps = [x for x in itertools.product((-1, 0, 1), repeat=2) if connectivity == 8 or 0 in x]
    pixels = [tuple(pixel) for pixel in mask.nonzero().tolist()]
    unseen, label = set(pixels), 0
    labels, areas = torch.zeros(2, *mask.shape, dtype=torch.int32)
    for seed in (pixel for pixel in pixels if pixel in unseen):
        unseen.remove(seed)
        members, label = [seed], label + 1
        for y, x in members:
            found = unseen & {(y + dy, x + dx) for dy, dx in steps}
            unseen -= found
            members += found
        place = tuple(torch.tensor(members).T)
        labels[place], areas[place] = label, len(members)
    return labels, areas


def assert_as_flooded(tensor, masks, connectivity):
    labels, areas = connected_components(tensor(masks, torch.bool), connectivity)
    expected = [torch.stack(x) for x in zip(*(flooded(mask, connectivity) for mask in masks))]
    torch.testing.assert_close([labels.cpu(), areas.cpu()], expected)


@every_real_backend
@either_connectivity
def test_noise_of_any_density(tensor, connectivity):
    densities = torch.tensor([0, 0.1, 0.4, 0.6, 0.9, 1, 1])[:, None, None]
    assert_as_flooded(tensor, torch.rand(7, 23, 75) < densities, connectivity)


@every_real_backend
@either_connectivity
def test_every_pattern_across_the_edge_of_a_word(tensor, connectivity):
    masks = torch.zeros(256, 2, 40, dtype=torch.bool)
    masks[..., 30:34] = (torch.arange(256)[:, None] >> torch.arange(8) & 1).view(256, 2, 4)
    assert_as_flooded(tensor, masks, connectivity)


@every_real_backend
def test_a_checkerboard_and_a_serpentine(tensor):
    board = tensor((torch.arange(64)[:, None] + torch.arange(64)) % 2, torch.uint8)
    assert connected_components(board)[1].max() == 2048
    assert connected_components(board, 4)[0][board > 0].tolist() == list(range(1, 2049))
    path = torch.zeros(200, 201, dtype=torch.bool)
    path[:, ::2] = path[0, 1::4] = path[-1, 3::4] = True
    labels, areas = connected_components(tensor(path, torch.bool), 4)
    assert torch.equal(labels.cpu(), path.int()) and areas.max() == path.sum()


@every_real_backend
def test_any_value_but_zero_is_foreground(tensor):
    for dtype, values in (torch.uint8, [128, 255, 1]), (torch.int32, [256, -1, 2**30]):
        areas = connected_components(tensor([[*values, 0] * 3], dtype))[1]
        assert areas.tolist() == [[3, 3, 3, 0] * 3]


@every_real_backend
def test_each_mask_of_a_large_batch_is_labelled_alone(tensor):
    masks = torch.zeros(5, 1000, 1000, dtype=torch.bool)
    for i, mask in enumerate(masks):
        mask[0, 0] = mask[-1, -2 - i :] = True
    labels, areas = connected_components(tensor(masks, torch.bool))
    assert labels[:, -1, -1].eq(2).all() and areas[:, -1, -1].tolist() == [2, 3, 4, 5, 6]


def test_threads_that_share_a_mask_agree_with_one():
    masks = torch.rand(1, 600, 600) < 0.42
    results = []
    for count in 1, 4:
        with on_threads(count), running_on("cpu"):
            results.append(connected_components(masks))
    torch.testing.assert_close(*results)
