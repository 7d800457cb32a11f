"""Every op, beyond 2^31 elements. That takes `--slow`, and 20 GiB, or 70 GiB on a GPU."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock  # which torch requires
from support import (
    assert_all_match,
    only_if,
    running_on,
    runs_on,
    samples_for,
)

import cvops
from cvops.registry import operators
from cvops.registry.declaration import as_tuple
from cvops.testing import backend_params, device_params

LIMIT = 2**31


@pytest.fixture
def all_the_memory(device):
    """Parallel workers take turns."""
    if device == "cuda" and torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    with FileLock(Path(tempfile.gettempdir()) / "cvops-large-tests.lock"):
        yield
        torch.cuda.empty_cache()


def batched_in(record, args):
    names = operators()[record.op].argument_names
    return [i for i, name in enumerate(names) if name in record.batched and args[i] is not None]


def elements_an_item(record, args):
    """In the tensor that has most; zero unless there are several items.

    An item may have several rows of a result, as a filter has turned copies.
    """
    inputs = [args[i] for i in batched_in(record, args)]
    tensors = *inputs, *as_tuple(record.function(*args))
    if not all(x.dim() for x in tensors) or (items := len(inputs[0])) < 2:
        return 0
    if any(len(x) != items for x in inputs) or any(len(x) % items for x in tensors):
        return 0
    return max(x.numel() // items for x in tensors)


def up_to_a_nonzero_item(record, args):
    """Drops items from the end until the last one's result is not all zeros."""
    batched, result = batched_in(record, args), as_tuple(record.function(*args))[0]
    items = result.reshape(len(args[batched[0]]), -1).ne(0).any(1).nonzero().max().item() + 1
    return [x[:items] if i in batched else x for i, x in enumerate(args)]


def first_repeated_then_last(tensor, count):
    items = tensor[:1].expand(count, *tensor.shape[1:]).clone()
    items[-1] = tensor[-1]
    return items


def last_results(record, args, count):
    """Of a batch of so many items: the last item's result, and its gradients."""
    batched = batched_in(record, args)
    args = [first_repeated_then_last(x, count) if i in batched else x for i, x in enumerate(args)]
    # The Python backend's gradients are torch's own, and need several times the memory.
    graded = record.differentiable if runs_on(record, "cpu") else []
    inputs = [args[i].requires_grad_() for i in batched if i in graded]
    result = record.function(*args)
    gradients = torch.autograd.grad(result, inputs, result.detach()) if inputs else ()
    return [x.detach()[-1].clone() for x in (*as_tuple(result), *gradients)]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "backend"), backend_params(["cpu", "cuda"]))
@only_if(lambda record: record.batched)
@only_if(lambda record, device, backend: backend != "python" or not runs_on(record, device))
# Its rows refer to each other, so none can stand alone. sparse_conv runs the same GEMM kernels.
@only_if(lambda record: record.op not in ("sparse_conv_on_sites", "sparse_conv_fused"))
# The Python backend's float32 intermediates take 40 GiB.
@only_if(lambda record, device: device != "cpu" or runs_on(record, "cpu"))
def test_the_last_item_equals_that_item_alone(record, device, backend, all_the_memory):
    samples = samples_for(record, backend)
    calls = [record.arguments(x, device, torch.half, torch.float32) for x in samples]
    args = max(calls, key=lambda args: elements_an_item(record, args))
    count = LIMIT // elements_an_item(record, args) + 2
    args = up_to_a_nonzero_item(record, args)
    with running_on(backend):
        every, alone = last_results(record, args, count), last_results(record, args, 1)
    assert any(each.any() for each in alone)
    assert_all_match(every, alone, record.slack(args))


@pytest.mark.slow
@pytest.mark.parametrize("device", device_params(["cuda"]))
# Those on the host compare each box with all others, which at this size would not end.
@only_if(lambda record: "nms" in record.op and runs_on(record, "cuda"))
def test_the_best_boxes_are_found_at_the_end(record, device, all_the_memory):
    boxes, scores, *options = record.arguments(record.samples()[0], device)
    filler = LIMIT // boxes.shape[1] + 1
    with running_on(device):
        alone = record.function(boxes, scores, *options)
        options[2] = len(alone)  # max_num
        boxes = torch.cat([boxes[:1].expand(filler, -1), boxes])
        scores = torch.cat([scores.new_full((filler,), -1), scores])
        assert torch.equal(record.function(boxes, scores, *options), alone + filler)


def on_a_large_gpu(test):
    """Marks a test of an op whose items refer to each other, which a record cannot enlarge."""
    marks = pytest.mark.slow, pytest.mark.usefixtures("all_the_memory")
    for mark in (*marks, pytest.mark.parametrize("device", device_params(["cuda"]))):
        test = mark(test)
    return test


@on_a_large_gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_bev_pool_reaches_the_last_pixel_and_cell(device, is_deterministic, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    rows, channels = 2**28, 9
    features = torch.zeros(rows, channels, dtype=torch.half, device=device)
    features[-1] = torch.arange(channels)
    depth = torch.tensor([3.0], device=device, requires_grad=True)
    last = torch.full((2,), rows - 1, device=device)
    with running_on(device):
        pooled = cvops.bev_pool(features.requires_grad_(), depth, last, last * 0, last, rows)
        grad_features, grad_depth = torch.autograd.grad(pooled, (features, depth), features)
    assert pooled[-1].tolist() == grad_features[-1].tolist() == list(range(0, 6 * channels, 6))
    assert not pooled[:-1].any() and not grad_features[:-1].any()
    assert grad_depth.item() == 2 * sum(x * x for x in range(channels))


@on_a_large_gpu
def test_bev_pool_reaches_the_last_point(device):
    zeros = torch.zeros(LIMIT - 2, dtype=torch.int32, device=device)
    cells, one = zeros - 1, torch.ones(1, 1, device=device)
    cells[-300:] = 1
    with running_on(device):
        assert cvops.bev_pool(one, one, zeros, zeros, cells, 2).tolist() == [[0], [300]]


@on_a_large_gpu
def test_aggregation_reaches_the_last_pixel_of_the_largest_image(device):
    side, channels = 2**12, 255
    value = torch.zeros(1, side * side, channels, dtype=torch.half, device=device)
    value[0, -1] = 5
    levels = torch.tensor([[[side, side]]], device=device), torch.tensor([[0]], device=device)
    locations = torch.full((1, 1, 1, 1, 2), 1 - 0.5 / side, device=device)
    weights = torch.ones(1, 1, 1, 1, 1, 1, device=device, requires_grad=True)
    with running_on(device):
        output = cvops.deformable_aggregation(value.requires_grad_(), *levels, locations, weights)
        output.sum().backward()
    assert output.eq(5).all() and weights.grad.item() == 5 * channels
    assert value.grad[0, -1].eq(1).all() and not value.grad[0, :-1].any()


@on_a_large_gpu
def test_searches_fill_the_most_slots(device):
    slots, queries = 2**28, 9
    points, offsets = torch.zeros(queries, 3, device=device), torch.tensor([0, queries]).to(device)
    table = torch.arange(queries, device=device).view(1, 1, 1, -1)
    cells, rotations = points.new_zeros(queries, 4).int(), torch.eye(3).repeat(1, queries, 1, 1)
    for search in (
        lambda: cvops.ragged_knn(points, offsets, slots)[0],
        lambda: cvops.ragged_ball_query(points, offsets, 1, slots),
        lambda: cvops.voxel_query(points, table, points, cells, 1, 512, slots),
        lambda: cvops.cylinder_query(*[points[None]] * 2, rotations.to(device), 1, -1, 1, slots)[0],
        lambda: cvops.ragged_furthest_point_sample(
            points + table.view(-1, 1), offsets, offsets.sign() * slots
        )[None],
    ):
        with running_on(device):
            last = search()[-1].clone()
        assert sorted(last[:queries].tolist()) == list(range(queries))
        assert len(last) == slots and last[queries:].eq(-1).all()


@on_a_large_gpu
def test_searches_reach_the_last_point(device):
    count = LIMIT // 3 + 1000
    points = torch.rand(count, 3, device=device)
    points[-1] = 9
    last, offsets = points[-1:].clone(), torch.tensor([0, count], device=device)
    rotation = torch.eye(3, device=device)[None, None]
    for search in (
        lambda: cvops.ragged_knn(points, offsets, 1, last, offsets.sign())[0],
        lambda: cvops.ragged_ball_query(points, offsets, 1, 1, last, offsets.sign()),
        lambda: cvops.ragged_furthest_point_sample(points, offsets, 2 * offsets.sign())[1],
        lambda: cvops.cylinder_query(points[None], last[None], rotation, 1, -1, 1, 1),
    ):
        with running_on(device):
            assert search().item() == count - 1
    table = torch.full((3, 2**10, 2**10, 2**10), -1, dtype=torch.int32, device=device)
    table[-1, -1, -1, -1] = count - 1
    cell = torch.tensor([table.shape], device=device) - 1
    with running_on(device):
        assert cvops.voxel_query(points, table, last, cell, 1, 4, 1).item() == count - 1


@on_a_large_gpu
@pytest.mark.parametrize("by_offsets", [False, True], ids=["index", "offsets"])
@pytest.mark.parametrize(("rows", "channels"), [(2**25 + 200, 64), (2**30, 1)])
def test_reductions_reach_the_last_row(device, by_offsets, rows, channels):
    """One group has all rows but the last 100, which form groups of ten."""
    small = 100
    groups, options = 1 + small // 10, {"device": device, "dtype": torch.int32}
    input = torch.zeros(rows, channels, device=device, dtype=torch.half if channels > 1 else None)
    input[-small - 1], input[-1] = 2, 5
    if by_offsets:
        grouping = torch.tensor([0, *range(rows - small, rows + 1, 10)], **options)
        reduce, softmax = cvops.segment_reduce, cvops.segment_softmax
    else:
        grouping = torch.zeros(rows, **options)
        grouping[-small:] = 1 + torch.arange(small) // 10
        # Many spare groups make the average group small, which a sum takes as a cue for atomics.
        reduce = partial(cvops.scatter_reduce, num_groups=rows // 1000)
        softmax = cvops.scatter_softmax
    input.requires_grad_()
    with running_on(device):
        for kind, last, slope in ("sum", 5, 1), ("mean", 0.5, 0.1), ("max", 5, 1):
            result = reduce(input, grouping, kind)[:groups]
            assert result[-1].eq(last).all() and (kind == "mean" or result[0].eq(2).all())
            assert torch.autograd.grad(result.sum(), input)[0][-1].eq(slope).all()
        winners = reduce(input.detach(), grouping, "max", return_indices=True)[1]
        assert winners[0].eq(rows - small - 1).all() and winners[groups - 1].eq(rows - 1).all()
        assert_all_match([softmax(input.detach(), grouping)[-10:]], [input[-10:].softmax(0)])


@on_a_large_gpu
def test_reductions_reach_the_last_group(device):
    groups = 2**29
    input = torch.ones(2, 4, dtype=torch.half, device=device, requires_grad=True)
    index = torch.full((2,), groups - 1, device=device)
    for kind, value, slopes in ("sum", 2, [1, 1]), ("mean", 1, [0.5, 0.5]), ("max", 1, [1, 0]):
        with running_on(device):
            result = cvops.scatter_reduce(input, index, kind, groups)
            (grad,) = torch.autograd.grad(result[-1].sum(), input)
        assert result[-1].eq(value).all() and not result[:-1].any()
        assert grad[:, -1].tolist() == slopes


@on_a_large_gpu
@pytest.mark.parametrize(
    "shape", [(1, 46_340, 46_340), (2**11 + 1, 2**10, 2**10), (1, 1, LIMIT - 1)]
)
def test_components_reach_the_last_pixel(device, shape):
    masks = torch.ones(shape, dtype=torch.bool, device=device)
    masks[-1, -2:, -2:] = False
    masks[-1, -1, -1] = True
    with running_on(device):
        labels, areas = cvops.connected_components(masks)
    rest = shape[1] * shape[2] - 2 * min(shape[1], 2)
    assert labels[-1, -1, -3:].tolist() == [1, 0, 2] and areas[-1, -1, -3:].tolist() == [rest, 0, 1]
