"""Every op, on every backend: autograd and torch.func."""

import pytest
import torch
from support import (
    assert_all_match,
    every_real_backend,
    every_real_device,
    needs_gradients,
    needs_native,
    one_of_each_kind,
    only_if,
    running_on,
    smooth_problem,
    split_inputs,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cvops import BackendError, use_backend
from cvops.testing import assert_matches, record_kernels

pytestmark = needs_gradients


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def python_gradients(function, inputs):
    with use_backend("python"):
        return torch.autograd.grad(loss_of(function)(*inputs), inputs)


@every_real_backend
def test_gradcheck(record, device, backend, request):
    function, inputs = smooth_problem(record, device)
    with running_on(backend):
        is_quick = backend == "python" and not request.config.option.slow
        # The order of PyTorch's own scatter is not fixed on a GPU.
        reordering = 1e-14 * (backend == "python" and device != "cpu")
        assert torch.autograd.gradcheck(
            function, inputs, check_batched_grad=False, fast_mode=is_quick, nondet_tol=reordering
        )


@every_real_backend
def test_gradgradcheck(record, device, backend, request):
    function, inputs = smooth_problem(record, device)
    with use_backend(backend), record_kernels() as calls:
        # Second derivatives come from PyTorch's own scatter, whose order is not fixed on a GPU.
        options = {
            "nondet_tol": 1e-14 * (device != "cpu"),
            "fast_mode": not request.config.option.slow,
        }
        assert torch.autograd.gradgradcheck(function, inputs, **options)
    assert calls[0].backend == backend


@every_real_backend
@only_if(lambda record: len(record.differentiable) > 1)
def test_each_gradient_alone(record, samples, device, backend):
    for sample in samples:
        function, inputs = split_inputs(record, record.arguments(sample, device))
        with running_on(backend):
            together = torch.autograd.grad(loss_of(function)(*inputs), inputs)
            for wanted, expected in zip(inputs, together):
                loss = loss_of(function)(*(x if x is wanted else x.detach() for x in inputs))
                assert_matches(torch.autograd.grad(loss, wanted)[0], expected, sample.name)


@every_real_backend
@one_of_each_kind
def test_func_grad(record, device, backend):
    function, inputs = smooth_problem(record, device, torch.float32)
    with running_on(backend):
        gradients = torch.func.grad(loss_of(function), tuple(range(len(inputs))))(*inputs)
    assert_all_match(gradients, python_gradients(function, inputs))


@every_real_device
@one_of_each_kind
def test_forward_mode_matches_finite_differences(record, device):
    function, inputs = smooth_problem(record, device)
    tangents = tuple(map(torch.randn_like, inputs))
    ahead, behind = (
        function(*(x + h * t for x, t in zip(inputs, tangents))) for h in (1e-6, -1e-6)
    )
    with record_kernels() as calls:
        _, from_func = torch.func.jvp(function, inputs, tangents)
        with forward_ad.dual_level():
            dual = function(*map(forward_ad.make_dual, inputs, tangents))
            assert_matches(forward_ad.unpack_dual(dual).tangent, from_func)
    assert {call.backend for call in calls} == {"python"}
    torch.testing.assert_close(from_func, (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-6)


@needs_native
@one_of_each_kind
def test_forward_mode_does_not_replace_a_forced_backend(record):
    function, inputs = smooth_problem(record, "cpu")
    with use_backend("cpu"), pytest.raises(BackendError, match="forward-mode"):
        torch.func.jvp(function, inputs, inputs)


@every_real_backend
@pytest.mark.parametrize("count", [3, 0])
@only_if(lambda backend, count: count or backend != "python")  # torch's own fail when empty
@one_of_each_kind
def test_vmap_and_per_sample_gradients(record, device, backend, count):
    function, inputs = smooth_problem(record, device, torch.float32)
    for position, x in enumerate(inputs):

        def of_one(item, position=position):
            return function(*inputs[:position], item, *inputs[position + 1 :])

        items = torch.stack([x.detach() * (1 + 1e-3 * i) for i in range(3)], -1)
        for mapped in of_one, torch.func.grad(loss_of(of_one)):
            with running_on(backend):
                actual = torch.vmap(mapped, in_dims=-1)(items[..., :count])
            assert_matches(actual, torch.stack([mapped(item) for item in items.unbind(-1)])[:count])


@every_real_device
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@one_of_each_kind
def test_hessians(record, device, outer, inner):
    function, inputs = smooth_problem(record, device)
    directions = tuple(map(torch.randn_like, inputs))

    def along(steps):
        return loss_of(function)(*(x + s * d for x, s, d in zip(inputs, steps, directions)))

    origin = inputs[0].new_zeros(len(inputs))
    with use_backend("python"):
        expected = torch.autograd.functional.hessian(along, origin)
    assert expected.any()
    assert_matches(outer(inner(along))(origin), expected)


@every_real_device
def test_a_gradient_penalty_with_inputs_made_from_each_other(record, device):
    function, inputs = smooth_problem(record, device)

    def penalty_gradients():
        tied = [x + 1e-4 * inputs[0].mean() for x in inputs[1:]]
        first = torch.autograd.grad(loss_of(function)(inputs[0], *tied), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    with use_backend("python"):
        expected = penalty_gradients()
    with torch.autograd.graph.save_on_cpu():
        assert_all_match(penalty_gradients(), expected)


@every_real_device
@one_of_each_kind
def test_batched_upstream_gradients(record, device):
    function, inputs = smooth_problem(record, device)
    jacobian = torch.autograd.functional.jacobian
    assert_all_match(jacobian(function, inputs, vectorize=True), jacobian(function, inputs))


@every_real_device
@pytest.mark.parametrize(
    "context", [torch.autograd.graph.save_on_cpu, lambda: FlopCounterMode(display=False)]
)
@one_of_each_kind
def test_backward_under_hooks_and_modes(record, device, context):
    function, inputs = smooth_problem(record, device, torch.float32)
    with context():
        gradients = torch.autograd.grad(loss_of(function)(*inputs), inputs)
    assert_all_match(gradients, python_gradients(function, inputs))


@needs_native
@every_real_device
@one_of_each_kind
def test_tensors_that_change_between_the_passes_are_checked_again(record, device):
    function, inputs = smooth_problem(record, device, torch.float32)
    result = function(*inputs)
    with pytest.raises(ValueError, match="grad is"):
        result.grad_fn.apply(result.detach()[None])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x[None], lambda x: x):
        result = function(*inputs)
    if result.grad_fn.saved_tensors:
        with pytest.raises(ValueError, match="expected"):
            result.backward(torch.ones_like(result))


@every_real_device
@one_of_each_kind
def test_activation_checkpointing(record, device):
    function, inputs = smooth_problem(record, device, torch.float32)
    loss = checkpoint(loss_of(function), *inputs, use_reentrant=False)
    assert_all_match(torch.autograd.grad(loss, inputs), python_gradients(function, inputs))
