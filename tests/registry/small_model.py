"""A few ops of different kinds in a row, whose numbers must not depend on the route."""

import torch

import cvops
from cvops.testing.spy import record_kernels

BOXES = torch.tensor([[0.0, 0, 4, 4], [0.2, 0, 4, 4], [1, 2, 5, 5.5]])


def inputs(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 2, 6, 6), (1, 18, 6, 6), (2, 2, 3, 3)
    made = (torch.rand(shape, generator=generator, dtype=dtype) for shape in shapes)
    return tuple(each.requires_grad_() for each in made)


def features(image, offset, weight):
    maps = cvops.bias_act(cvops.deform_conv2d(image, offset, weight, 1, 1) - 4, act="tanh")
    rois = torch.nn.functional.pad(BOXES, (1, 0))
    return cvops.roi_align(maps, rois, 2, 1.0, 2)


def loss(*tensors):
    return features(*tensors).sin().sum()


def sparse_features(values):
    """A sparse convolution, which is the one op that autocast lowers."""
    torch.manual_seed(0)
    sites = cvops.SparseConvTensor(values.view(2, 18), torch.eye(3).int()[1:], [4, 4], 1)
    return cvops.SubMConv2d(18, 2, 3)(sites).features


def results_on_the_cpu_backend():
    """Results, first and second derivatives, and a step under autocast."""
    wide, narrow = inputs(), inputs(torch.float32)
    with record_kernels() as calls:
        kept = cvops.nms(BOXES, BOXES[:, 3], 0.5)[1]
        first = torch.autograd.grad(loss(*wide), wide, create_graph=True)
        with torch.autocast("cpu", torch.bfloat16):
            unrounded, lowered = features(*narrow), sparse_features(narrow[2])
        of_narrow = torch.autograd.grad(unrounded.sum() + lowered.sum(), narrow)
    assert (unrounded.dtype, lowered.dtype) == (torch.float32, torch.bfloat16)
    assert {call.backend for call in calls} == {"cpu"}
    for op in "deform_conv", "bias_act", "roi_align":
        assert calls.count((op, "cpu", "forward")) == calls.count((op, "cpu", "backward")) == 2
    second = torch.autograd.grad(sum(each.square().sum() for each in first), wide)
    return [each.detach() for each in (kept, *first, *second, unrounded, lowered, *of_narrow)]
