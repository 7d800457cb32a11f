"""Every op, beyond 2^31 elements. That takes `--slow`, and 20 GiB, or 70 GiB on a GPU."""

import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock  # which torch requires
from support import (
    assert_all_match,
    only_if,
    running_on,
    runs_on,
)

from cvops.registry import operators
from cvops.registry.declaration import as_tuple
from cvops.testing import device_params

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
@pytest.mark.parametrize("device", device_params(["cpu", "cuda"]))
@only_if(lambda record: record.batched)
# Its rows refer to each other, so none can stand alone. sparse_conv runs the same GEMM kernels.
@only_if(lambda record: record.op != "sparse_conv_on_sites")
# The Python backend's float32 intermediates take 40 GiB.
@only_if(lambda record, device: device != "cpu" or runs_on(record, "cpu"))
def test_the_last_item_equals_that_item_alone(record, device, all_the_memory):
    calls = [record.arguments(x, device, torch.half, torch.float32) for x in record.samples()]
    args = max(calls, key=lambda args: elements_an_item(record, args))
    count = LIMIT // elements_an_item(record, args) + 2
    args = up_to_a_nonzero_item(record, args)
    with running_on(device if runs_on(record, device) else "python"):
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
