"""Sparse tensors and layers for the tests of this folder."""

import pytest
import torch
from torch import nn

import cvops
from cvops.compat import spconv
from cvops.testing import record_kernels

either_form = pytest.mark.parametrize("form", [cvops, spconv], ids=["mmcv", "spconv"])


def scattered(tensor, form=cvops, shape=(5, 6, 7), channels=3, share=0.3, dtype=torch.float32):
    indices = (torch.rand(2, *shape) < share).nonzero()
    indices = tensor(indices[torch.randperm(len(indices))], torch.int32)
    features = tensor(torch.randn(len(indices), channels), dtype).requires_grad_()
    return form.SparseConvTensor(features, indices, shape, 2)


def on_the_cpu(values, dtype):
    return values.to(dtype)


def at(grid, x):
    return grid.movedim(1, -1)[x.indices.long().unbind(1)]


def occupied(x):
    return x.replace_feature(torch.ones_like(x.features[:, :1])).dense()


def ops_run(function):
    with record_kernels() as calls:
        function()
    return [call.op for call in calls]


def summing(kind, like, *options):
    layer = kind(1, 1, 3, *options, bias=False).to(like)
    nn.init.ones_(layer.weight)
    return layer


def afresh(x):
    """The same tensor, with nothing stored."""
    return type(x)(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def with_gradients(result, *inputs):
    return [result, *torch.autograd.grad(result.sin().sum(), inputs)]
