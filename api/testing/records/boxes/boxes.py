from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from cvops import bbox_overlaps, box_iou_rotated
from cvops.ops.boxes import _nms
from cvops.registry import Operator
from cvops.testing.record import OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    drawn,
    extremes,
    flag,
    length,
    mistakes,
    samples,
    start_with_wild,
    uniform,
)


@dataclass(frozen=True)
class Case:
    """Sizes and options, of which each op takes those that it has."""

    boxes: int = 40
    others: int | None = 23  # None pairs them off
    threshold: float = 0.3
    classes: int = 0
    max_num: int = -1
    option: int = 0  # an offset, or anticlockwise
    mode: str = "iou"
    method: str = "linear"
    least_score: float = 0.0
    whole: bool = False  # which makes ties of scores, and overlaps at the threshold
    wild: bool = False


def _boxes(case: Case, rotated: bool, count: int, seed: int = 0) -> Tensor:
    field = 6 + count**0.5
    corner, sides = (
        uniform(seed, -field / 2, field / 2, count, 2),
        uniform(seed + 1, 0.2, 6, count, 2),
    )
    angle = uniform(seed + 2, -4, 4, count, 1)
    if case.whole:
        corner, sides, angle = corner.round(), sides.round(), angle.round() * torch.pi / 2
    boxes = torch.cat([corner, sides, angle] if rotated else [corner, corner + sides], 1)
    if case.wild:
        start_with_wild(boxes.view(-1)[::9])
        boxes[-4:, 2] = boxes[-4:, 0].clamp(max=0) - 2
        boxes[-2:, 3] = boxes[-2:, 1].clamp(max=0) - 2
    return boxes


def _scores(case: Case) -> Tensor:
    scores = uniform(3, -0.1, 1, case.boxes)
    if case.wild:
        start_with_wild(scores[20:])
    return scores.round(decimals=1) if case.whole else scores


def _candidates(case: Case, rotated: bool = False) -> Args:
    classes = uniform(4, 0, case.classes, case.boxes).long() * 2**33 if case.classes else None
    return _boxes(case, rotated, case.boxes), _scores(case), classes, case.threshold, case.max_num


def _pairs(rotated: bool, case: Case) -> Args:
    others = _boxes(case, rotated, case.boxes if case.others is None else case.others, 5)
    option = not case.option if rotated else case.option
    return _boxes(case, rotated, case.boxes), others, case.mode, case.others is None, option


def _upright(case: Case) -> Args:
    return *_candidates(case), case.option, case.least_score


def _rotated(case: Case) -> Args:
    return *_candidates(case, rotated=True), not case.option


def _soft(case: Case) -> Args:
    """Wild scores are left out, since every comparison of results is relative to the largest."""
    boxes, scores, *rest = _candidates(case)
    scores = torch.where(scores.abs() > 1, -1, scores)
    return boxes, scores, *rest, case.option, 0.4, case.least_score + 0.01, case.method


def _match(case: Case) -> Args:
    return torch.cat([_boxes(case, False, case.boxes), _scores(case)[:, None]], 1), case.threshold


_PAIRS = {
    "all pairs": Case(),
    "of the first box": Case(mode="iof", option=1),
    "aligned": Case(1100, None, option=1),
    "more than a tile": Case(37, 1030),
    "whole numbers": Case(whole=True),
    "wild": Case(wild=True, mode="iof"),
    "wild with the option": Case(wild=True, option=1),
}
_GREEDY = {
    "a few": Case(),
    "one": Case(1),
    "ties": Case(300, whole=True, threshold=0.5),
    "ties with the option": Case(300, whole=True, threshold=0.25, option=1),
    "any overlap": Case(90, threshold=0.0),
    "no overlap": Case(threshold=-1.0, classes=3),
    "full overlap": Case(90, threshold=1.0, whole=True),
    "classes": Case(600, classes=5, least_score=0.3, threshold=0.1),
    "a limit": Case(600, classes=2, max_num=130),
    "wild": Case(wild=True),
    "wild with a least score": Case(wild=True, least_score=0.2, option=1),
}
_CHUNKS = {
    "several chunks": Case(2100, threshold=0.1, classes=2),
    "a limit in a later chunk": Case(2100, threshold=0.2, max_num=520),
}
_SOFT = {
    **{name: case for name, case in _GREEDY.items() if case.boxes < 600},
    "classes and a limit": Case(200, classes=3, max_num=70),
    "gaussian": Case(120, method="gaussian", whole=True, least_score=0.1),
    "naive": Case(120, method="naive", whole=True, classes=2),
}
_SMOOTH = {"small": Case(9, 7, classes=2), "larger": Case(14, 11, classes=2)}
_EMPTY = {"no boxes": Case(0), "none aligned": Case(0, None)}

_MANY_PAIRS = {"rows": Case(LONG, 2), "columns": Case(2, LONG), "aligned": Case(LONG, None)}
_MANY_CANDIDATES = {"boxes": Case(LONG, max_num=9), "classes": Case(LONG, classes=LONG, max_num=9)}


_PAIR_MISTAKES: dict[str, Change] = {
    r"bboxes1 has shape \(9, 3\); expected \(m, [45]\)": {0: torch.ones(9, 3)},
    r"bboxes2 has shape \(7, [45]\); expected \(n=9, [45]\)": {3: True},
    "bboxes2 has dtype torch.int64": {1: torch.ones(7, 4).long()},
    "mode is 'giou'; expected 'iou' or 'iof'": {2: "giou"},
}
_CANDIDATE_MISTAKES: dict[str, Change] = {
    r"boxes has shape \(9, 6\); expected \(n, [45]\)": {0: torch.ones(9, 6)},
    r"scores has shape \(9, 1\); expected \(n=9\)": {1: torch.ones(9, 1)},
    r"classes has shape \(8,\); expected \(n=9\)": {2: torch.ones(8).long()},
    "classes has dtype torch.float32": {2: torch.ones(9)},
    "iou_threshold is nan; expected a number": {3: torch.nan},
}
_OFFSET_MISTAKE = "offset is 2; expected 0 or 1"


def _draw_case(random: Random) -> Case:
    return Case(
        length(random, 200, 0),
        random.choice([length(random, 140, 0), None]),
        random.choice([0.3, -1.0, 0.0, 0.25, 0.5, 1.0]),
        classes=length(random, 9, 0),
        max_num=random.choice([-1, length(random, 70, 0)]),
        option=random.randint(0, 1),
        mode=random.choice(["iou", "iof"]),
        method=random.choice(["linear", "naive", "gaussian"]),
        least_score=random.choice([0.0, 0.2, 0.5]),
        whole=flag(random),
        wild=flag(random),
    )


def _record(
    op: str,
    function: Callable[..., Tensor] | Operator,
    arguments: Callable[[Case], Args],
    cases: dict[str, Case],
    changes: dict[str, Change],
) -> OpRecord:
    overlaps = cases is _PAIRS
    empty = {**_EMPTY, "no others": Case(3, 0)} if overlaps else _EMPTY
    return OpRecord(
        op,
        function,
        samples(cases, arguments),
        samples(_SMOOTH, arguments),
        samples(empty, arguments),
        lambda: mistakes(arguments(_SMOOTH["small"]), changes),
        features=("bboxes1", "boxes", "dets"),
        draw=drawn(_draw_case, arguments),
        batched=("bboxes1",) if overlaps else (),
        # nms_match has no limit on those kept, and the Python backend would take hours.
        extreme=extremes(
            _MANY_PAIRS
            if overlaps
            else {"boxes": Case(2500)}
            if op == "nms_match"
            else _MANY_CANDIDATES,
            arguments,
        ),
        has_onnx_form=op in ("bbox_overlaps", "nms"),
    )


overlaps = _record(
    "bbox_overlaps",
    bbox_overlaps,
    partial(_pairs, False),
    _PAIRS,
    {**_PAIR_MISTAKES, _OFFSET_MISTAKE: {4: 2}},
)
rotated_overlaps = _record(
    "box_iou_rotated", box_iou_rotated, partial(_pairs, True), _PAIRS, _PAIR_MISTAKES
)
upright = _record(
    "nms",
    _nms.upright,
    _upright,
    _GREEDY | _CHUNKS,
    {**_CANDIDATE_MISTAKES, _OFFSET_MISTAKE: {5: 2}},
)
rotated = _record(
    "nms_rotated",
    _nms.rotated,
    _rotated,
    {**_GREEDY, "two chunks": Case(1100, threshold=0.1)},
    _CANDIDATE_MISTAKES,
)
soft = _record(
    "soft_nms",
    _nms.soft,
    _soft,
    _SOFT,
    {
        **_CANDIDATE_MISTAKES,
        "method is 'hard'; expected 'naive'": {8: "hard"},
        "sigma is 0.0; expected a positive": {6: 0.0, 8: "gaussian"},
    },
)
match = _record(
    "nms_match",
    _nms.match,
    _match,
    _GREEDY,
    {r"dets has shape \(9, 4\); expected \(n, 5\)": {0: torch.ones(9, 4)}},
)
