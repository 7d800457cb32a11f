from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops import deform_roi_pool, ps_roi_align, ps_roi_pool, roi_align, roi_align_rotated, roi_pool
from cvops.compat import dcnv2, torchvision
from cvops.ops.roi.deform_psroi_pool import deform_psroi_pool
from cvops.ops.roi.roi_pool import roi_pool_rounded
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Change,
    drawn,
    extremes,
    flag,
    length,
    made_wild,
    mistakes,
    samples,
    uniform,
)


@dataclass(frozen=True)
class Case:
    """Sizes and options, of which each op takes those that it has."""

    map: tuple[int, int, int, int] = (2, 5, 9, 13)
    boxes: int = 6
    size: tuple[int, int] = (3, 2)
    ratio: int = 0
    extents: tuple[float, float] = (0.5, 10)  # in pixels of the map
    aligned: bool = True
    mode: str = "avg"
    channels_last: bool = False
    wild: bool = False
    equal_boxes: bool = False
    groups: int = 1
    classes: int = 1
    parts: int | None = None


_SCALE = 0.5


def _input(case: Case) -> Tensor:
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    return uniform(0, -1, 1, *case.map).contiguous(memory_format=layout)


def _centred_boxes(case: Case) -> Tensor:
    """(image, x, y, width, height, angle), some partly or wholly off the map."""
    images, _, height, width = case.map
    image = uniform(1, 0, images, case.boxes, 1).floor()
    centre = uniform(2, -0.1, 1.1, case.boxes, 2) * torch.tensor([width, height])
    extent = uniform(3, *case.extents, case.boxes, 2)
    boxes = torch.cat(
        [image, centre / _SCALE, extent / _SCALE, uniform(4, -4, 4, case.boxes, 1)], 1
    )
    return boxes[:1].repeat(case.boxes, 1) if case.equal_boxes else boxes


def _made_wild(case: Case, values: Tensor, seed: int) -> Tensor:
    return made_wild(values, seed) if case.wild else values


def _upright_boxes(case: Case) -> Tensor:
    image, centre, extent, _ = _centred_boxes(case).split([1, 2, 2, 1], 1)
    corners = torch.cat([centre - extent / 2, centre + extent / 2], 1)
    return torch.cat([image, _made_wild(case, corners, 5)], 1)


def _offset(case: Case, *shape: int) -> Tensor:
    return _made_wild(case, uniform(6, -2, 2, case.boxes, *shape), 7)


def _align(case: Case) -> tuple[Any, ...]:
    rois = _upright_boxes(case)
    return _input(case), rois, case.size, _SCALE, case.ratio, case.mode, case.aligned


def _rotated(case: Case) -> tuple[Any, ...]:
    rois = _centred_boxes(case)
    if case.wild:
        # An upright box has an exact sine and cosine on every device.
        rois[:, 5] = 0
        rois[:, 1:] = _made_wild(case, rois[:, 1:], 5)
        rois[:, 5] = torch.where(rois[:, 5].isfinite(), 0, rois[:, 5])
    return _input(case), rois, case.size, _SCALE, case.ratio, case.aligned, case.boxes % 2 == 1


def _pool(case: Case) -> tuple[Any, ...]:
    return _input(case), _upright_boxes(case), case.size, _SCALE


def _deformable(case: Case) -> tuple[Any, ...]:
    offset = _offset(case, 2, *case.size)
    return _input(case), _upright_boxes(case), offset, case.size, _SCALE, case.ratio, 0.125


def _position_sensitive(case: Case) -> tuple[Any, ...]:
    side = case.size[0]
    parts, output_dim = case.parts or side, case.map[1] // case.groups**2
    tensors = _input(case), _upright_boxes(case), _offset(case, 2 * case.classes, parts, parts)
    return *tensors, _SCALE, side, output_dim, case.groups, parts, case.ratio or 2, 0.125


def _with_channels_per_bin(case: Case) -> Case:
    """Makes `case.map` count the output's channels, of which each bin needs its own."""
    images, channels, height, width = case.map
    return replace(case, map=(images, channels * case.size[0] * case.size[1], height, width))


def _ps_align(case: Case) -> tuple[Any, ...]:
    return *_pool(_with_channels_per_bin(case)), case.ratio


def _ps_pool(case: Case) -> tuple[Any, ...]:
    return *_pool(_with_channels_per_bin(case)), case.boxes % 2 == 1


_COMMON = {
    "plain": Case(),
    "one of everything": Case((1, 1, 1, 1), 1, (1, 1), extents=(1, 2)),
    "thin map": Case((3, 2, 1, 40), 9, ratio=3),
    "not aligned": Case(aligned=False, extents=(0, 4), boxes=9),
    "inside out": Case(extents=(-6, 3), ratio=2, boxes=12),
    "boxes larger than the map": Case((1, 17, 7, 9), 4, (2, 1), extents=(20, 90)),
    "large bins": Case((1, 20, 37, 41), 3, (1, 2), extents=(30, 40)),
    "samples far apart": Case((2, 18, 40, 50), 2, (2, 2), ratio=2, extents=(15, 40)),
    "many bins": Case((1, 18, 12, 12), 2, (17, 19), ratio=1),
    "detector": Case((2, 40, 21, 35), 14, (7, 7), extents=(2, 16)),
    "channels last": Case((2, 72, 10, 19), 7, channels_last=True),
    "odd channels last": Case((2, 35, 6, 7), ratio=2, channels_last=True),
    "many channels": Case((1, 300, 5, 18), 5, ratio=2),
    "many channels last": Case((1, 264, 5, 6), 3, ratio=1, channels_last=True),
    "few channels, many bins": Case((2, 11, 35, 68), 31, (28, 28), ratio=1, extents=(1, 30)),
    "many boxes": Case((3, 3, 6, 20), 700, (2, 2), extents=(0.5, 5)),
    "many boxes and channels": Case((2, 19, 5, 18), 400, (2, 2), ratio=1, extents=(0.5, 9)),
    "equal boxes": Case(boxes=300, ratio=2, equal_boxes=True),
    "crowded": Case((2, 20, 9, 37), 150, (4, 4), ratio=1, equal_boxes=True),
    "crowded and deep": Case((1, 66, 3, 5), 110, (4, 4), ratio=1, extents=(0.5, 3)),
    "wild": Case((2, 3, 4, 8), 150, (2, 2), wild=True),
    "wild with fixed samples": Case((2, 17, 4, 8), 150, (2, 2), ratio=2, wild=True),
}
# An offset's gradient over these mostly cancels, so the deformable ops take them as extremes.
_HUGE_BINS = {
    "huge bins": Case((1, 2, 130, 140), 3, (1, 2), extents=(130, 260)),
    "huge bins, channels last": Case(
        (1, 16, 90, 100), 2, (1, 1), extents=(90, 200), channels_last=True
    ),
}
_FIXED = _COMMON | _HUGE_BINS
_MAXIMUM = {f"{name}, max": replace(case, mode="max") for name, case in _FIXED.items()}
_GROUPED = {
    "regions": Case((2, 27, 9, 13), size=(3, 3), groups=3),
    "regions on a large map": Case((2, 72, 35, 70), 40, groups=2, extents=(1, 30)),
    "regions of many channels": Case((1, 280, 5, 6), groups=2),
    "crowded regions": Case((1, 12, 9, 13), 300, (4, 4), groups=2, equal_boxes=True),
    "classes": Case((2, 72, 9, 13), classes=2, ratio=4),
    "regions, classes and parts": Case((2, 24, 9, 13), 7, (5, 5), groups=2, classes=3, parts=3),
    "more parts than bins": Case((1, 80, 6, 7), groups=2, parts=4, channels_last=True),
    "classes, channels last": Case((2, 72, 6, 7), classes=4, channels_last=True),
}
# Here the map grows with the number of bins, so the cases with the most bins are scaled down.
_PER_BIN = _FIXED | {
    "many bins": Case((1, 2, 12, 12), 2, (17, 19), ratio=1),
    "detector": Case((2, 10, 21, 35), 14, (7, 7), extents=(2, 16)),
    "few channels, many bins": Case((2, 1, 35, 68), 31, (9, 8), ratio=1, extents=(1, 30)),
    "one bin": Case((2, 5, 9, 13), 7, (1, 1)),
    "huge bins, many boxes": Case((1, 2, 70, 75), 140, (1, 1), extents=(5, 90)),
    "crowded, few planes": Case((1, 3, 9, 13), 1700, (1, 2), ratio=1, equal_boxes=True),
}
_SMOOTH = {
    "small": Case((2, 3, 4, 5), 3, (2, 2), ratio=2, extents=(1.5, 4)),
    "larger": Case((3, 3, 6, 7), 5, (2, 2), ratio=2, extents=(1.5, 4)),
}
_EMPTY = {
    "no boxes": Case(boxes=0),
    "no images": Case((0, 5, 9, 13), 0),
    "no channels": Case((2, 0, 9, 13)),
    "no rows": Case((2, 5, 0, 13)),
    "no columns": Case((2, 40, 9, 0), ratio=2),
}

_TINY = Case((1, 2, 3, 4), 2, (2, 2), ratio=2, extents=(1, 3))
_EXTREME = {
    **_HUGE_BINS,
    "images": replace(_TINY, map=(LONG, 2, 3, 4)),
    "channels": replace(_TINY, map=(1, LONG, 3, 4), boxes=1, size=(1, 1)),
    "channels last": replace(_TINY, map=(1, LONG + 7, 3, 4), channels_last=True, ratio=1),
    "rows": replace(_TINY, map=(1, 2, LONG, 4)),
    "columns": replace(_TINY, map=(1, 2, 3, LONG)),
    "boxes": replace(_TINY, boxes=LONG, size=(1, 1), ratio=1),
    "most channels": replace(_TINY, map=(1, 2**18 - 1, 1, 2), boxes=1, size=(1, 1), ratio=1),
    "beyond the channels": replace(_TINY, map=(1, 2**18, 1, 2), boxes=1, size=(1, 1), ratio=1),
    "most rows": replace(_TINY, map=(1, 1, 2**22, 1)),
    "most columns": replace(_TINY, map=(1, 1, 1, 2**22)),
    "most bins in a row": replace(_TINY, size=(1, 2**14)),
    "most samples": Case((1, 1, 40, 40), 1, (1, 1), ratio=2**10, extents=(20, 30)),
    "a photograph": Case((1, 3, 1000, 1000), 20, (7, 7), ratio=2, extents=(50, 300)),
}
_PER_BIN_EXTREME = _EXTREME | {
    "channels last": replace(_EXTREME["channels last"], size=(1, 2)),
    "most rows": replace(_TINY, map=(1, 1, 2**22, 1), size=(1, 1)),
    "most columns": replace(_TINY, map=(1, 1, 1, 2**22), size=(1, 1)),
    "a photograph": Case((1, 1, 1000, 1000), 20, (2, 2), ratio=2, extents=(50, 300)),
}


def _draw_case(random: Random) -> Case:
    # The Python backend covers the map with the samples of every bin of a huge box.
    wild = flag(random)
    side, bins = (9, 3) if wild else (40, 7)
    reach = random.choice([1, 4, 12])
    return Case(
        (length(random, 3), length(random, 72), length(random, side), length(random, side)),
        length(random, 20, 0),
        (length(random, bins), length(random, bins)),
        random.randint(-1, 3),
        (random.choice([0, -reach]), reach),
        aligned=flag(random),
        mode=random.choice(["avg", "max"]),
        wild=wild,
        equal_boxes=random.randrange(8) == 7,
    )


def _draw_grouped_case(random: Random) -> Case:
    case, groups, classes = _draw_case(random), length(random, 3), length(random, 3)
    images, _, height, width = case.map
    return replace(
        case,
        map=(images, length(random, 18) * classes * groups**2, height, width),
        ratio=length(random, 4),
        groups=groups,
        classes=classes,
        parts=length(random, 8),
    )


def _draw_per_bin_case(random: Random) -> Case:
    case = _draw_case(random)
    images, channels, height, width = case.map
    most = max(1, 300 // (case.size[0] * case.size[1]))
    return replace(case, map=(images, min(channels, most), height, width))


def _record(
    op: str,
    function: Callable[..., Tensor],
    arguments: Callable[[Case], tuple[Any, ...]],
    cases: dict[str, Case],
    own_mistakes: Callable[..., dict[str, Change]],
    draw_case: Callable[[Random], Case] = _draw_case,
    extreme: dict[str, Case] = _EXTREME,
) -> OpRecord:
    def invalid() -> list[Invalid]:
        input, rois, *_ = args = arguments(Case())
        changes: dict[str, Change] = {
            r"input has shape \((5|30), 9, 13\); expected \(N, C, H, W\)": {0: input[0]},
            "input has dtype torch.int64; expected": {0: input.long()},
            "expected H and W up to 4194304": {0: input.new_empty(2, 5, 0, 2**22 + 1)},
            r"rois has shape \(6, [45]\); expected \(K, [56]\)": {1: rois[:, 1:]},
            "rois has dtype torch.int64; expected": {1: rois.long()},
            **own_mistakes(*args),
        }
        return mistakes(args, changes)

    def bad_values() -> list[Invalid]:
        found = []
        for boxes, index in (3, 2), (3, -1), (3, torch.nan), (40, 2), (40, -1e30), (40, torch.nan):
            args = arguments(Case(boxes=boxes))
            args[1][1, 0] = index
            found.append(Invalid(str(index), args, r"rois\[1\] has image index .*; expected .*N=2"))
        return found

    groups = samples(cases, arguments), samples(_SMOOTH, arguments), samples(_EMPTY, arguments)
    draw = drawn(draw_case, arguments)
    return OpRecord(
        op,
        function,
        *groups,
        invalid,
        ("input",),
        bad_values,
        draw,
        ("rois", "offset"),
        extreme=extremes(extreme, arguments),
    )


def _grid_mistakes(first: int, has_ratio: bool = True) -> dict[str, Change]:
    """Of output_size, spatial_scale and sampling_ratio, which follow each other."""
    changes: dict[str, Change] = {
        r"output_size is \(0, 2\); expected": {first: (0, 2)},
        r"output_size is \(1, 1000000000\); expected two sizes from 1 to 16384": {
            first: (1, 10**9)
        },
        r"output_size is \(2, 2, 2\); expected two": {first: (2, 2, 2)},
        "spatial_scale is nan; expected a finite": {first + 1: torch.nan},
    }
    if has_ratio:
        changes["sampling_ratio is 1000000000; expected at most 1024"] = {first + 2: 10**9}
    return changes


def _align_mistakes(*_: Any) -> dict[str, Change]:
    return {**_grid_mistakes(2), "pool_mode is 'mean'; expected 'avg' or 'max'": {5: "mean"}}


def _pool_mistakes(*_: Any) -> dict[str, Change]:
    return _grid_mistakes(2, has_ratio=False)


def _deformable_mistakes(input: Tensor, rois: Tensor, offset: Tensor, *_: Any) -> dict[str, Change]:
    return {
        **_grid_mistakes(3),
        r"offset has shape \(5, 2, 3, 2\); expected \(K=6, 2, ph=3, pw=2\)": {2: offset[1:]},
        r"offset has shape \(6, 2, 2, 3\)": {2: offset.mT},
        r"offset has shape \(6, 1, 3, 2\)": {2: offset[:, :1]},
        "gamma is inf; expected a finite": {6: torch.inf},
    }


def _position_sensitive_mistakes(
    input: Tensor, rois: Tensor, offset: Tensor, *_: Any
) -> dict[str, Change]:
    return {
        r"input has 5 channels; expected output_dim \* group_size\*\*2 = 20": {6: 2},
        "offset has 4 channels; expected .* divides output_dim=5": {2: offset.repeat(1, 2, 1, 1)},
        "offset has 1 channels": {2: offset[:, :1]},
        r"offset has shape \(6, 2, 3, 3\); expected .*T=2, T=2\)": {7: 2},
        "pooled_size is 0; expected 1 to": {4: 0},
        "group_size is 0; expected 1 to": {6: 0},
        "sample_per_part is 1000000000; expected 1 to 1024": {8: 10**9},
        "trans_std is nan": {9: torch.nan},
    }


def _per_bin_mistakes(input: Tensor, *_: Any, has_ratio: bool = True) -> dict[str, Change]:
    message = r"input has 29 channels; expected a multiple of the 6 bins of output_size=\(3, 2\)"
    return {**_grid_mistakes(2, has_ratio), message: {0: input[:, 1:]}}


align = _record("roi_align", roi_align, _align, _FIXED | _MAXIMUM, _align_mistakes)
rotated = _record(
    "roi_align_rotated", roi_align_rotated, _rotated, _FIXED, lambda *_: _grid_mistakes(2)
)
pool = _record("roi_pool", roi_pool, _pool, _FIXED, _pool_mistakes)
rounded_pool = _record("roi_pool_rounded", roi_pool_rounded, _pool, _FIXED, _pool_mistakes)
deformable = _record("deform_roi_pool", deform_roi_pool, _deformable, _COMMON, _deformable_mistakes)
position_sensitive = _record(
    "deform_psroi_pool",
    deform_psroi_pool,
    _position_sensitive,
    _COMMON | _GROUPED,
    _position_sensitive_mistakes,
    _draw_grouped_case,
)
ps_align = _record(
    "ps_roi_align",
    ps_roi_align,
    _ps_align,
    _PER_BIN,
    _per_bin_mistakes,
    _draw_per_bin_case,
    _PER_BIN_EXTREME,
)
ps_pool = _record(
    "ps_roi_pool",
    ps_roi_pool,
    _ps_pool,
    _PER_BIN,
    partial(_per_bin_mistakes, has_ratio=False),
    _draw_per_bin_case,
    _PER_BIN_EXTREME,
)


def _boxes(*offset_shape: int, columns: int = 5) -> Callable[[int], tuple[Any, ...]]:
    def inputs(count: int) -> tuple[Any, ...]:
        rois = torch.tensor([0, 1.2, 1.4, 4.3, 3.1, 0.5])[:columns].repeat(count, 1)
        rois[:, 1:] += torch.rand(count, columns - 1)
        offset = [torch.randn(count, *offset_shape)] if offset_shape else []
        return torch.randn(1, 4, 5, 6), rois, *offset

    return inputs


layers = [
    LayerRecord(cvops.RoIAlign, (2,), _boxes()),
    LayerRecord(cvops.RoIAlignRotated, (2, 1.0), _boxes(columns=6)),
    LayerRecord(cvops.RoIPool, (2,), _boxes()),
    LayerRecord(torchvision.RoIAlign, (2, 1.0, 2), _boxes()),
    LayerRecord(torchvision.RoIPool, (2, 1.0), _boxes()),
    LayerRecord(cvops.PSRoIAlign, (2,), _boxes()),
    LayerRecord(cvops.PSRoIPool, (2,), _boxes()),
    LayerRecord(torchvision.PSRoIAlign, (2, 1.0, 2), _boxes()),
    LayerRecord(torchvision.PSRoIPool, (2, 1.0), _boxes()),
    LayerRecord(cvops.DeformRoIPool, (2,), _boxes(2, 2, 2)),
    LayerRecord(cvops.DeformRoIPoolPack, (2, 4, 8), _boxes()),
    LayerRecord(cvops.ModulatedDeformRoIPoolPack, (2, 4, 8), _boxes()),
    LayerRecord(dcnv2.DeformRoIPooling, (1.0, 2, 4, False, 1, 2, 2, 0.1), _boxes(2, 2, 2)),
    LayerRecord(dcnv2.DeformRoIPoolingPack, (1.0, 2, 4, False, 1, 2, 2, 0.1, 8), _boxes()),
]
