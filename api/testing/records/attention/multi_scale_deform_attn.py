from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops import ms_deform_attn
from cvops.testing.record import Invalid, LayerRecord, OpRecord, Sample
from cvops.testing.records.core._inputs import (
    LONG,
    drawn,
    extremes,
    flag,
    length,
    made_wild,
    mistakes,
    uniform,
)

LEVELS = ((6, 4), (3, 2))
PYRAMID = ((21, 27), (11, 14), (6, 7), (3, 4))


def make_arguments(
    batch: int = 2,
    levels: Sequence[tuple[int, int]] = LEVELS,
    queries: int | None = 5,
    heads: int = 2,
    channels: int = 8,
    points: int = 3,
    seed: int = 0,
) -> tuple[Tensor, ...]:
    """Random arguments, with some points off the map. `queries=None` gives one for each pixel.

    Points keep 0.05 pixels from any kink, so that rounding never moves one into the next cell.
    """
    random: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(seed),
        "dtype": torch.float64,
    }
    shapes = torch.tensor(levels, dtype=torch.int64).view(-1, 2)
    areas = shapes.prod(1)
    pixels = int(areas.sum())
    size = batch, pixels if queries is None else queries, heads, len(levels), points
    sides = shapes.flip(1).clamp(min=1)[:, None]
    cells = (torch.rand(*size, 2, **random) * (sides + 1.5) - 1.25).floor()
    locations = (cells + 0.05 + 0.9 * torch.rand(*size, 2, **random) + 0.5) / sides
    weights = torch.randn(size, **random) / max(len(levels) * points, 1) ** 0.5
    value = torch.randn(batch, pixels, heads, channels, **random)
    return value, shapes, areas.cumsum(0) - areas, locations, weights


def _changed(**changes: Any) -> tuple[Any, ...]:
    names = "value", "shapes", "starts", "locations", "weights"
    return tuple((dict(zip(names, make_arguments())) | changes).values())


def _wild_locations(queries: int) -> tuple[Tensor, ...]:
    """Non-finite, huge, and exactly on pixel centres and on the limits. Sides are powers of 2."""
    value, shapes, starts, locations, weights = make_arguments(levels=[(4, 8)], queries=queries)
    special = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, *(i / 16 for i in range(-3, 20))]
    choices = torch.randint(
        len(special), locations.shape, generator=torch.Generator().manual_seed(0)
    )
    return value, shapes, starts, locations.new_tensor(special)[choices], weights


def _crowded() -> tuple[Tensor, ...]:
    """Every point of a level in one place."""
    value, shapes, starts, locations, weights = make_arguments(queries=900)
    return value, shapes, starts, torch.full_like(locations, 0.4375), weights


def _samples() -> list[Sample]:
    many_levels = [(1 + i % 3, 1 + i % 4) for i in range(37)]
    sized: dict[str, dict[str, Any]] = {
        **{f"{d} channels": {"channels": d} for d in (1, 3, 8, 16, 24, 30, 32, 48, 64, 71, 200)},
        "one of everything": {
            "batch": 1,
            "levels": [(1, 1)],
            "queries": 1,
            "heads": 1,
            "points": 1,
        },
        "batch of 65": {"batch": 65},
        "many levels": {"levels": many_levels, "points": 9},
        "thin and empty levels": {"levels": [(1, 9), (0, 3), (7, 1), (2, 0), (1, 1)]},
        "few queries": {"levels": PYRAMID, "queries": 7, "heads": 8, "channels": 32, "points": 4},
        "decoder": {"levels": PYRAMID, "queries": 90, "heads": 8, "channels": 32, "points": 4},
        "decoder of many heads": {"batch": 9, "queries": 300, "heads": 16, "points": 1},
        "odd decoder": {"levels": PYRAMID, "queries": 101, "heads": 5, "channels": 7},
        "encoder": {"levels": PYRAMID, "queries": None, "heads": 4, "channels": 32, "points": 4},
        "odd encoder": {"levels": PYRAMID[:3], "queries": None, "heads": 3, "channels": 13},
        "wide encoder": {
            "batch": 1,
            "levels": [(3, 150), (70, 2)],
            "queries": None,
            "channels": 72,
            "points": 5,
        },
    }
    return [
        *(Sample(name, make_arguments(**sizes)) for name, sizes in sized.items()),
        Sample("levels out of order", _changed(starts=torch.tensor([6, 0]))),
        Sample("wild locations", _wild_locations(200)),
        Sample("many wild locations", _wild_locations(1500)),
        Sample("crowded", _crowded()),
    ]


def _draw(random: Random) -> tuple[Tensor, ...]:
    levels = [(length(random, 20, 0), length(random, 20)) for _ in range(length(random, 5))]
    queries = random.choice([length(random, 40, 0), length(random, 400), None])
    sizes = length(random, 4), length(random, 72), length(random, 5), random.randrange(2**30)
    value, shapes, starts, locations, weights = make_arguments(
        length(random, 2), levels, queries, *sizes
    )
    if flag(random):
        half_pixels = 2 * shapes.flip(1).clamp(min=1)[:, None]
        locations = made_wild(locations * half_pixels, 0) / half_pixels
    return value, shapes, starts, locations, weights


def _smooth() -> list[Sample]:
    return [
        Sample("small", make_arguments(2, [(3, 2), (2, 1)], 3, 2, 3, 2)),
        Sample("larger", make_arguments(3, [(3, 3), (2, 2)], 4, 2, 3, 2)),
    ]


def _empty() -> list[Sample]:
    sizes: list[dict[str, Any]] = [
        *({axis: 0} for axis in ("batch", "queries", "heads", "channels", "points")),
        {"levels": []},
        {"levels": [(0, 4)]},
    ]
    return [Sample(str(size), make_arguments(**size)) for size in sizes]


_TINY: dict[str, Any] = {
    "batch": 1,
    "levels": [(2, 2)],
    "queries": 1,
    "heads": 1,
    "channels": 2,
    "points": 1,
}
_EXTREME = {
    **{axis: {axis: LONG} for axis in ("batch", "queries", "heads", "channels", "points")},
    "rows": {"levels": [(LONG, 1)]},
    "columns": {"levels": [(1, LONG)]},
    "sparse queries": {"levels": [(200, 200)], "queries": 20_000},
    "most levels": {"levels": [(1, 2)] * 512},
    "beyond the levels": {"levels": [(1, 2)] * 513},
    "most channels": {"channels": 2**18 - 1},
    "beyond the channels": {"channels": 2**18},
}


def _invalid() -> list[Invalid]:
    value, shapes, starts, locations, weights = make_arguments()
    cases: dict[str, dict[str, Tensor]] = {
        r"value has shape \(2, 30, 16\); expected \(N, S, M, D\)": {"value": value.flatten(2)},
        "value has dtype torch.int32; expected torch.float32 or": {"value": value.int()},
        "value_spatial_shapes has dtype torch.int32; expected torch.int64": {
            "shapes": shapes.int()
        },
        r"value_spatial_shapes has shape \(4,\); expected \(L, 2\)": {"shapes": shapes.flatten()},
        r"value_level_start_index has shape \(1,\); expected \(L=2\)": {"starts": starts[:1]},
        r"sampling_locations has shape \(1, .*expected \(N=2,": {"locations": locations[:1]},
        r"sampling_locations has shape .*, 1\); expected .*, 2\)": {
            "locations": locations[..., :1]
        },
        r"sampling_locations has shape .*expected .*M=1,": {"value": value[:, :, :1]},
        r"attention_weights has shape .*expected .*P=3\)": {"weights": weights[..., :2]},
        "attention_weights has dtype torch.int64": {"weights": weights.long()},
    }
    return [Invalid(message, _changed(**change), message) for message, change in cases.items()]


def _bad_values() -> list[Invalid]:
    shapes = [[[6, 4], [3, 3]], [[6, 4], [1, 2]], [[-6, -4], [3, 2]], [[6, 4], [3, 2**32 + 2]]]
    starts = [[0, 25], [0, 5], [-1, 24], [0, 2**40], [0, 2**32 + 24]]
    changes = [
        *(("value_spatial_shapes", "shapes", table) for table in shapes),
        *(("value_level_start_index", "starts", table) for table in starts),
    ]
    return [
        Invalid(str(table), _changed(**{key: torch.tensor(table)}), f"{argument} is .*; expected")
        for argument, key, table in changes
    ]


record = OpRecord(
    "ms_deform_attn",
    ms_deform_attn,
    samples=_samples,
    smooth=_smooth,
    empty=_empty,
    invalid=_invalid,
    bad_values=_bad_values,
    features=("value",),
    extreme=extremes(_EXTREME, lambda sizes: make_arguments(**_TINY | sizes)),
    draw=drawn(_draw, tuple),
    batched=("value", "sampling_locations", "attention_weights"),
)


def _as_predicted(args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same points, from boxes if a query has an odd number of them. References are powers of
    2, so that points on the pixels stay there."""
    value, shapes, starts, locations, weights = args
    batch, queries, _, levels, points = weights.shape
    references = 2 ** -uniform(0, 1, 3, batch, queries, levels, 2 + 2 * (points % 2)).floor()
    steps = locations - references[:, :, None, :, None, :2]
    if points % 2:
        offsets = steps / references[:, :, None, :, None, 2:] * 2 * points
    else:
        offsets = steps * shapes.flip(1).clamp(1, 2**20)[:, None]
    return value, shapes, starts, offsets, 3 * weights, references


def _predicted(cases: Callable[[], Iterable[Any]]) -> Callable[[], Any]:
    return lambda: [replace(each, args=_as_predicted(each.args)) for each in cases()]


fused = replace(
    record,
    op="fused_ms_deform_attn",
    function=cvops.fused_ms_deform_attn,
    samples=_predicted(_samples),
    smooth=_predicted(_smooth),
    empty=_predicted(_empty),
    invalid=lambda: mistakes(
        _as_predicted(make_arguments()),
        {
            r"attention_logits has shape \(2, 5\); expected": {4: torch.ones(2, 5)},
            r"reference_points has shape \(2, 5, 2, 3\); expected": {5: torch.ones(2, 5, 2, 3)},
        },
    ),
    bad_values=_predicted(_bad_values),
    extreme=_predicted(record.extreme),
    draw=drawn(_draw, _as_predicted),
    batched=("value", "sampling_offsets", "attention_logits", "reference_points"),
)


def _attending(count: int) -> tuple[Any, ...]:
    points, levels = torch.rand(1, count, 1, 2), (torch.tensor([[5, 6]]), torch.tensor([0]))
    query, value = torch.randn(count, 1, 4), torch.randn(30, 1, 4)
    return query, None, value, None, None, None, points, *levels


layer = LayerRecord(
    cvops.MultiScaleDeformableAttention, (4, 2, 1, 2, 64, 0.0), _attending, is_one_fx_node=True
)
