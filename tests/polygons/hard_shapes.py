"""Boxes and polygons that are hard for float32, and what a float32 result must be."""

import math

import torch

KINDS = [
    "ordinary",
    "equal",
    "nearly equal",
    "parallel",
    "thin",
    "thin and nearly equal",
    "touching",
    "corner to side",
    "on a lattice",
    "far away",
    "tiny in huge",
    "any scale",
    "any angle",
]
FOOTPRINT = [0, 1, 3, 4, 6]
SQUARE = torch.tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def signed(*shape):
    return torch.rand(shape, dtype=torch.float64) * 2 - 1


def powers(low, high, *shape):
    """Numbers whose base-2 logarithms are uniform."""
    return 2 ** (low + (high - low) * torch.rand(shape, dtype=torch.float64))


def placed(boxes, offsets):
    """Moves offsets (N, K, 2) from each box's own frame, where its sides are 1, to the plane."""
    u, v = (offsets * boxes[:, None, 3:5]).unbind(2)
    cos, sin = boxes[:, 6:].cos(), boxes[:, 6:].sin()
    return boxes[:, None, :2] + torch.stack([u * cos - v * sin, u * sin + v * cos], 2)


def pairs(kind, count):
    """Two sets of 3-D boxes, in float64."""
    first = torch.cat([signed(count, 3), powers(3, 7, count, 3), 4 * signed(count, 1)], 1)
    first[::2, :2] *= 1000
    if "thin" in kind:
        first[:, 3] *= powers(-14, -2, count)
    noise = powers(-24, -3, count, 1) if "nearly" in kind else 0 if kind == "equal" else 0.7
    change, slight = noise * signed(count, 7), signed(count) * powers(-30, -6, count)
    second = first + change
    second[:, 3:6] = first[:, 3:6] * (1 + change[:, 3:6])
    if kind in ("parallel", "touching"):
        second[:, 6] = first[:, 6] + slight + torch.randint(4, (count,)) * (math.pi / 2)
    if kind == "tiny in huge":
        second[:, 3:5] *= powers(-20, -2, count, 1)
    if kind in ("touching", "corner to side"):
        turn = second[:, 6] - first[:, 6]
        reach = second[:, 3] * turn.cos().abs() + second[:, 4] * turn.sin().abs()
        change[:, 0] = (1 + reach / first[:, 3]) / 2 * (1 + slight.flip(0))
    second[:, :2] = placed(first, change[:, None, :2])[:, 0]
    both = torch.stack([first, second])
    if kind == "on a lattice":
        both = torch.randint(1, 6, both.shape).double()
        both[..., 6] = (both[..., 6] - 3).clamp(min=0) * (math.pi / 4)
    elif kind == "far away":
        both[..., :3] += signed(count, 3) * powers(12, 26, count, 3)
    elif kind == "any scale":
        both[..., :6] *= powers(-40, 40, count, 1)
    elif kind == "any angle":
        both[..., 6] *= powers(-30, 14, 2, count)
    both[:, ::3] = both[:, ::3].flip(0)
    return both


def quadrilaterals(boxes):
    """A third have any corners, and may be concave or cross themselves. Half run clockwise."""
    offsets = SQUARE.double().repeat(len(boxes), 1, 1)
    offsets[::3] = signed(*offsets[::3].shape)
    offsets[::2] = offsets[::2].flip(1)
    return placed(boxes, offsets).flatten(1)


def point_sets(boxes):
    """Grids of 3 x 3 points, from regular, where points are collinear, to scattered."""
    axis = torch.tensor([-0.5, 0, 0.5])
    noise = signed(len(boxes), 9, 2) * powers(-26, 0, len(boxes), 1, 1)
    return placed(boxes, torch.cartesian_prod(axis, axis) + noise).flatten(1)


def assert_rounded(actual, expected, scale=1):
    """Allows one rounding to float32, and 2^-25 of the scale before it."""
    assert actual.dtype == torch.float32
    assert ((actual - expected).abs() <= 2**-24 * expected.abs() + 2**-25 * scale).all()


def largest_of_row(values):
    return values.abs().amax(-1, keepdim=True)
