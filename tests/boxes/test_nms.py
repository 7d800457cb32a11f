"""Suppression against torchvision, loops written from the definition, and worked examples."""

import math

import numpy as np
import pytest
import torch
import torchvision
from support import every_dtype, every_real_backend, every_real_device, only_if, running_on

from cvops import (
    batched_nms,
    bbox_overlaps,
    box_iou_rotated,
    nms,
    nms_match,
    nms_quadri,
    nms_rotated,
    soft_nms,
)
from cvops.testing import record_kernels, requires_device

on_the_host = pytest.mark.parametrize(("device", "backend"), [("cpu", "cpu"), ("cpu", "python")])
HALF_OVERLAP = [[0, 0, 4, 4], [0, 0, 4, 2]]


def crowd(count, field=60):
    corners = torch.rand(count, 2) * field - field / 2
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * 9], 1), torch.randperm(
        count
    ) / count


def as_rotated(boxes, angle=0):
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    return torch.cat([centres, sides, boxes[:, :1] * angle], 1)


@every_real_backend
@pytest.mark.parametrize(("count", "threshold"), [(200, 0.1), (3000, 0.5), (3000, 0.75)])
def test_matches_torchvision(tensor, count, threshold):
    boxes, scores = crowd(count)
    dets, kept = nms(tensor(boxes), tensor(scores), threshold)
    expected = torchvision.ops.nms(boxes, scores, threshold)
    assert kept.tolist() == expected.tolist()
    assert torch.equal(dets.cpu(), torch.cat([boxes, scores[:, None]], 1)[expected])


@every_real_backend
def test_rotated_is_greedy_on_the_rotated_overlap(tensor):
    boxes, scores = crowd(300)
    boxes, expected = tensor(as_rotated(boxes, 1)), []
    overlaps = box_iou_rotated(boxes, boxes, clockwise=False).cpu()
    for i in scores.argsort(descending=True).tolist():
        if not (overlaps[expected, i] > 0.2).any():
            expected.append(i)
    dets, kept = nms_rotated(boxes, tensor(scores), 0.2, clockwise=False)
    assert kept.tolist() == expected
    assert torch.equal(dets[:, :5], boxes[kept])


@every_real_backend
@every_dtype
def test_an_overlap_at_the_threshold_stays_and_ties_go_to_the_lower_index(tensor, dtype):
    boxes, scores = tensor(HALF_OVERLAP, dtype), tensor([1, 1], dtype)
    for function, given in (nms, boxes), (nms_rotated, as_rotated(boxes)):
        assert [function(given, scores, x)[1].tolist() for x in (0.5, 0.4999)] == [[0, 1], [0]]


@every_real_backend
def test_every_tenth_is_at_its_threshold(tensor):
    for tenths in range(1, 10):
        assert (
            len(nms(tensor([[0, 0, 30, 1], [0, 0, 3 * tenths, 1]]), tensor([2, 1]), tenths / 10)[1])
            == 2
        )


@every_real_backend
def test_a_chain_longer_than_a_chunk(tensor):
    left = torch.arange(1100.0)[:, None]
    boxes = torch.cat([left, left * 0, left + 2, left * 0 + 1], 1)
    assert nms(tensor(boxes), tensor(-left[:, 0]), 0.1)[1].tolist() == list(range(0, 1100, 2))


@every_real_backend
def test_without_an_intersection_nothing_is_suppressed(tensor):
    boxes = tensor(
        [[9, 0, 0, 9], [20, 20, 21, 21], [0, 0, math.nan, 30], [5, 5, 5, 5], [5, 5, 5, 5]]
    )
    assert nms(boxes, tensor([5, 4, math.nan, 2, 1]), 0.1)[1].tolist() == [0, 1, 3, 4, 2]


@every_real_backend
def test_the_score_threshold_and_max_num(tensor):
    boxes, scores = (
        tensor([[9 * i, 0, 9 * i + 1, 1] for i in range(4)]),
        tensor([-1, 0.25, 0.5, 0.75]),
    )
    kept = [
        nms(boxes, scores, 0.5, 0, *x)[1].tolist() for x in ((0, 0), (0.25, -1), (0, 1), (2, 9))
    ]
    assert kept == [[3, 2, 1, 0], [3, 2], [3], []]


@every_real_backend
@every_dtype
@only_if(lambda backend: backend != "python")  # It would compare all pairs.
@pytest.mark.parametrize("count", [1, 35, 1001, 30_001])  # which the GPU sorts in two ways
def test_disjoint_boxes_come_back_in_the_stable_order_of_their_scores(tensor, dtype, count):
    special = torch.tensor([0.0, -0.0, math.nan, -math.inf, math.inf, 1e-40, 0.25, -0.25])
    scores = torch.randn(count, dtype=torch.float64) * 1e-9 + torch.randn(count).round(decimals=1)
    scores = torch.where(torch.rand(count) < 0.3, special[torch.randint(8, (count,))], scores)
    scores, left = scores.to(dtype), torch.arange(count)[:, None] * 2.0
    boxes = torch.cat([left, left * 0, left + 1, left * 0 + 1], 1)
    order = scores.nan_to_num(-math.inf, math.inf, -math.inf).argsort(descending=True, stable=True)
    for threshold, expected in (0, order), (0.25, order[scores[order] > 0.25]):
        kept = nms(tensor(boxes), tensor(scores, dtype), 0.5, score_threshold=threshold)[1]
        assert torch.equal(kept.cpu(), expected)


@every_real_backend
def test_detections_carry_gradients(tensor):
    boxes, scores = tensor(HALF_OVERLAP).requires_grad_(), tensor([1, 2]).requires_grad_()
    nms(boxes, scores, 0.1)[0].sum().backward()
    assert (boxes.grad.tolist(), scores.grad.tolist()) == ([[0] * 4, [1] * 4], [0, 1])


@every_real_backend
@pytest.mark.parametrize(("kind", "columns"), [("nms", 4), ("nms_rotated", 5)])
def test_no_boxes(tensor, kind, columns):
    boxes, scores = tensor(torch.zeros(0, columns)), tensor([])
    function = nms if kind == "nms" else nms_rotated
    batched = batched_nms(boxes, scores, scores.long(), {"type": kind, "iou_threshold": 0.5})
    for dets, kept in function(boxes, scores, 0.5), batched:
        assert (dets.shape, kept.shape, kept.dtype) == ((0, columns + 1), (0,), torch.int64)


def test_numpy_in_numpy_out_and_the_old_keyword():
    boxes, scores = np.array(HALF_OVERLAP, np.float32)[::-1], np.array([0.5, 1], np.float32)
    for function in nms, soft_nms:
        with pytest.warns(DeprecationWarning, match="iou_thr is now iou_threshold"):
            dets, kept = function(boxes, scores, iou_thr=0.9)
        assert (type(dets), dets.dtype, kept.tolist()) == (np.ndarray, np.float32, [1, 0])
    assert [x.tolist() for x in nms_match(dets, 0.5) if isinstance(x, np.ndarray)] == [[0, 1]]


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_labels_keep_rotated_boxes_and_quadrilaterals_apart(tensor, dtype):
    scores, labels = tensor([0.7, 0.9, 0.8]), tensor([0, 1, 1], dtype)
    for suppress, box in (nms_rotated, [1.0] * 5), (nms_quadri, [0, 0, 1, 0, 1, 1, 0, 1]):
        assert suppress(tensor([box] * 3), scores, 0.5, labels)[1].tolist() == [1, 0]


def soft_by_definition(boxes, scores, threshold, sigma, least, method):
    overlaps, items, emitted = (
        bbox_overlaps(boxes, boxes).tolist(),
        list(map(list, enumerate(scores))),
        [],
    )
    while items:
        best = max(range(len(items)), key=lambda i: items[i][1])
        items[0], items[best] = items[best], items[0]
        emitted.append(winner := items.pop(0))
        i = 0
        while i < len(items):
            u = overlaps[winner[0]][items[i][0]]
            hard = 1 if u < threshold else 1 - u if method == "linear" else 0
            items[i][1] *= math.exp(-u * u / sigma) if method == "gaussian" else hard
            if items[i][1] < least:
                items[i] = items[-1]
                items.pop()
            else:
                i += 1
    return emitted


@on_the_host
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
def test_soft_matches_its_definition_with_ties(tensor, method):
    boxes, scores = (x.double() for x in crowd(150))
    boxes, scores = boxes.round(), scores.round(decimals=1)
    dets, kept = soft_nms(boxes, scores, 0.25, 0.4, 0.15, method)
    indices, decayed = zip(*soft_by_definition(boxes, scores.tolist(), 0.25, 0.4, 0.15, method))
    assert kept.tolist() == list(indices)
    assert dets[:, 4].tolist() == pytest.approx(decayed, rel=1e-12)


@on_the_host
def test_soft_edge_cases(tensor):
    points = tensor([[1, 1, 1, 1]] * 2)
    assert soft_nms(points, tensor([1, 0.5]), method="gaussian")[0][:, 4].tolist() == [1, 0.5]
    assert soft_nms(points, tensor([0.1, 0.2]), min_score=0.2)[1].tolist() == [1]
    apart = tensor([[0, 0, 1, 1], [5, 5, 6, 6]])
    assert soft_nms(apart, tensor([0.29, 0.1]), min_score=0.3)[0].shape == (0, 5)
    by_column = tensor(HALF_OVERLAP).T.contiguous().T
    assert soft_nms(by_column, tensor([0.5, 1]), 0.5)[0][:, 4].tolist() == [1, 0.25]
    assert by_column.tolist() == HALF_OVERLAP
    assert soft_nms(points[:0], tensor([]))[0].shape == (0, 5)


@on_the_host
@every_dtype
def test_match_groups_from_the_threshold_on(tensor, dtype):
    dets = tensor([[0, 0, 4, 2, 1], [0, 0, 4, 4, 9], [0, 0, 4, 3, 2], [0, 0, 4, 1, 3]], dtype)
    assert [x.tolist() for x in nms_match(dets, 0.5)] == [[1, 2, 0], [3]]
    assert nms_match(dets[:0], 0.5) == []


@pytest.mark.parametrize("threshold", [0, 0.05, 0.6])
def test_among_thousands_of_any_size_the_first_remover_is_found(threshold):
    """The CPU kernel then files the boxes in a tree."""
    boxes, scores = crowd(2500)
    boxes[::3, 2:] += torch.rand(834, 2) * 100 - 20
    boxes[::50, 1] = torch.tensor([math.nan, math.inf, -1e18, 1e30, 3e9]).repeat(10)
    results = []
    for backend in "cpu", "python":
        with running_on(backend):
            groups = nms_match(torch.cat([boxes, scores[:, None]], 1), threshold)
            results.append([x.tolist() for x in (*groups, nms(boxes, scores, threshold)[1])])
    assert results[0] == results[1]


@every_real_backend
@pytest.mark.parametrize("threshold", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize(("far", "thinness"), [(0, 1), (0, 1e-5), (3e4, 0.1)])
def test_no_quick_test_of_rotated_boxes_misses_a_pair(tensor, threshold, far, thinness):
    boxes, scores = crowd(600)
    boxes = as_rotated(boxes[torch.randint(60, (600,))], 0.3)
    boxes[:, 2:4] *= (1 + 0.2 * torch.rand(600, 2)) * torch.tensor([1, thinness])
    boxes[:, :2] += far + torch.randn(600, 2) * thinness
    boxes[:, 4] += torch.randn(600) * thinness / 4 + torch.randint(2, (600,)) * math.pi
    boxes, waiting, expected = tensor(boxes.tolist()), scores.argsort(descending=True), []
    removes = (box_iou_rotated(boxes, boxes) > threshold).cpu()
    while len(waiting):
        expected.append(int(waiting[0]))
        waiting = waiting[1:][~removes[waiting[0], waiting[1:]]]
    assert nms_rotated(boxes, tensor(scores.tolist()), threshold)[1].tolist() == expected


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize(("offset", "min_score"), [(0, 0.05), (1, -0.1), (0, -math.inf)])
def test_soft_among_many_with_ties_and_negative_scores(method, offset, min_score):
    boxes, scores = crowd(700)
    boxes[::3, 2:] += torch.rand(234, 2) * 60 - 15
    scores, classes = (scores - 0.3).round(decimals=1), torch.randint(2, (700,))
    scores[:6] = torch.tensor([math.nan, math.inf, -math.inf]).repeat(2)
    options = {"type": "soft_nms", "method": method, "offset": offset, "min_score": min_score}
    results = []
    for backend in "cpu", "python":
        with running_on(backend):
            results.append(batched_nms(boxes, scores, classes, options))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@every_real_device
def test_the_sequential_ops_go_to_the_cpu_and_back(device):
    dets = torch.tensor([[0.0, 0, 4, 4, 1], [0, 0, 4, 2, 2]], device=device)
    with running_on("cpu"):
        results = [*soft_nms(dets[:, :4], dets[:, 4]), *nms_match(dets, 0.5)]
    assert {x.device.type for x in results} == {device}


@every_real_backend
@pytest.mark.parametrize("kind", ["nms", "nms_rotated"])
@pytest.mark.parametrize("split_thr", [10, 10**6])
def test_batched_is_one_call_that_equals_a_call_a_class(device, backend, kind, split_thr):
    """Negative coordinates and huge classes would defeat moving each class aside."""
    boxes, scores = (x.to(device) for x in crowd(700))
    boxes, function = (boxes, nms) if kind == "nms" else (as_rotated(boxes, 1), nms_rotated)
    classes = 2**40 + torch.randint(5, (700,), device=device)
    config = {"type": kind, "iou_threshold": 0.3, "split_thr": split_thr, "max_num": 150}
    with running_on(backend) as calls:
        actual = batched_nms(boxes, scores, classes, config)
        assert len(calls) == 1
        expected = batched_nms(
            boxes, scores, classes, {**config, "type": lambda *x, **y: function(*x, **y)}
        )
        agnostic = batched_nms(boxes, scores, classes, {**config, "class_agnostic": True})
        assert torch.equal(agnostic[1], function(boxes, scores, 0.3)[1][:150])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (len(actual[1]), len(config)) == (150, 4)


@every_real_device
@pytest.mark.parametrize("max_num", [-1, 9, 1500])
def test_batched_over_many_chunks_and_classes(device, max_num):
    """Some classes are large, and some are equal modulo 128, which on CUDA share a shelf."""
    boxes, scores = crowd(4000)
    classes = torch.cat([torch.randint(-2, 2, (3000,)) * 128, torch.randint(-99, 200, (1000,))])
    config = {"iou_threshold": 0.4, "max_num": max_num}
    with running_on(device):
        _, kept = batched_nms(boxes.to(device), scores.to(device), classes.to(device), config)
    expected = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, classes, 0.4)
    assert len(expected) > 1500
    assert kept.tolist() == expected[: max_num if max_num > 0 else None].tolist()


@pytest.mark.parametrize("kind", ["soft_nms", soft_nms])
def test_batched_soft(kind):
    boxes, scores = (
        torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2]] * 2),
        torch.tensor([1, 0.9, 0.1, 0.8]),
    )
    config = {"type": kind, "iou_threshold": 0.3, "max_num": 3}
    dets, kept = batched_nms(boxes, scores, torch.tensor([0.0, 0, 1, 1]), config)
    assert (kept.tolist(), dets[:, 4].tolist()) == ([0, 3, 1], pytest.approx([1, 0.8, 0.45]))


def test_batched_without_a_configuration_sorts_and_a_name_is_not_code():
    boxes, scores, classes = torch.ones(3, 4), torch.tensor([1.0, 2, 1]), torch.zeros(3).long()
    with record_kernels() as calls:
        assert batched_nms(boxes, scores, classes, None)[1].tolist() == [1, 0, 2]
    assert not calls
    with pytest.raises(ValueError, match=r"type is 'print\(1\)'; expected nms, soft_nms"):
        batched_nms(boxes, scores, classes, {"type": "print(1)"})


def test_batched_takes_the_old_keyword_and_needs_a_threshold():
    args = torch.tensor(HALF_OVERLAP).float(), torch.ones(2), torch.zeros(2)
    with pytest.warns(DeprecationWarning, match="batched_nms: iou_thr is now"):
        assert batched_nms(*args, {"iou_thr": 0.1})[1].tolist() == [0]
    with pytest.raises(ValueError, match="expected an iou_threshold"):
        batched_nms(*args, {"type": "nms"})


class Head(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.config = {"type": kind, "iou_threshold": 0.3}

    def forward(self, boxes, scores, classes):
        likely = scores > 0.2
        boxes = as_rotated(boxes) if self.config["type"] == "nms_rotated" else boxes
        dets, kept = batched_nms(boxes[likely], scores[likely], classes[likely], self.config)
        return dets * 2, kept


@every_real_device
@pytest.mark.parametrize("kind", ["nms", "nms_rotated", "soft_nms"])
def test_a_head_compiles_whole_and_exports(device, kind, fresh_compiler, request):
    def inputs(count):
        return tuple(x.to(device) for x in (*crowd(count), torch.randint(3, (count,))))

    head, count = Head(kind), {0: torch.export.Dim("count")}
    exported = torch.export.export(head, inputs(30), dynamic_shapes=[count] * 3).module()
    backend = "inductor" if kind == "nms" and request.config.option.slow else "aot_eager"
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend=backend)
    for args in map(inputs, (50, 300)):
        for traced in exported, compiled:
            torch.testing.assert_close(traced(*args), head(*args), rtol=0, atol=0)


@requires_device("cuda")
def test_half_a_million_boxes_in_little_memory():
    boxes, scores = crowd(500_000, 400)
    on_gpu = boxes.cuda(), scores.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with running_on("cuda"):
        kept = nms(*on_gpu, 0.3)[1]
    assert torch.cuda.max_memory_allocated() - before < 2**27
    assert torch.equal(kept.cpu(), nms(boxes, scores, 0.3)[1])
