"""Every op keeps for its backward pass only what that reads."""

import pytest
import torch
from support import (
    assert_all_match,
    every_real_backend,
    needs_gradients,
    only_if,
    running_on,
    split_inputs,
)

from cvops import use_backend

pytestmark = [needs_gradients, only_if(lambda backend: backend != "python")]


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(*inputs), saved


def first_gradient(function, input, *others):
    result = function(input, *others)
    return torch.autograd.grad(
        result, input, torch.ones_like(result).flatten().cumsum(0).sin().view_as(result)
    )[0]


@every_real_backend
@pytest.mark.usefixtures("deterministic")  # so that equal gradients are equal bit for bit
def test_an_input_that_does_not_matter_is_not_saved_and_may_be_changed(record, device, backend):
    function, (input, *others) = split_inputs(record, record.arguments(record.smooth()[0], device))
    others = [x.detach() for x in others]
    with use_backend("python"):
        expected = first_gradient(function, input, *others)
        matters = not torch.equal(
            expected, first_gradient(function, torch.randn_like(input).requires_grad_(), *others)
        )
    with running_on(backend):
        copy = input.clone()
        _, saved = saved_by(function, copy, *others)
        assert any(x.data_ptr() == copy.data_ptr() for x in saved) == matters

        def changed_afterwards(input, *others):
            result = function(copy := input.clone(), *others)
            if not matters:
                copy.fill_(torch.nan)
            return result

        assert_all_match([first_gradient(changed_afterwards, input, *others)], [expected])
