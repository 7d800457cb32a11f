"""What holds on both routes. test_missing_interfaces.py runs this file on the public one."""

import pytest
import torch
from small_model import BOXES, features, inputs, loss, sparse_features
from support import assert_all_match, lazily_negated, running_on
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import cvops
from cvops.registry import torch_internals
from cvops.testing import assert_matches, record_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def gradients(function, tensors, **options):
    return torch.autograd.grad(function(*tensors), tensors, **options)


def second_derivatives(function, tensors):
    first = gradients(function, tensors, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)


def on_python(derive, function, tensors):
    with running_on("python"):
        return derive(function, tensors)


def slope(tensors):
    """The derivative of the loss along all ones, from the native backward kernels."""
    with running_on("cpu"):
        return sum(each.sum() for each in gradients(loss, tensors))


def dual_slope(function, tensors):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, torch.ones_like(x)) for x in tensors]
        return forward_ad.unpack_dual(function(*duals)).tangent


def func_slope(function, tensors):
    return torch.func.jvp(function, tensors, tuple(map(torch.ones_like, tensors)))[1]


class Loss(nn.Module):
    def forward(self, image, offset, weight):
        return loss(image, offset, weight)


# ---- Derivatives


@pytest.mark.parametrize("derive", [gradients, second_derivatives])
def test_reverse_mode(derive):
    with record_kernels() as calls:
        actual = derive(loss, inputs())
    assert ("roi_align", "cpu", "backward") in calls
    assert_all_match(actual, on_python(derive, loss, inputs()))


@pytest.mark.parametrize("derive", [dual_slope, func_slope])
def test_forward_mode(derive):
    assert_matches(derive(loss, inputs()), slope(inputs()))


@pytest.mark.parametrize("calls_torch_ops", [False, True])
def test_per_sample_gradients(calls_torch_ops):
    through = make_fx(loss, pre_dispatch=True)(*inputs()) if calls_torch_ops else loss
    image, *rest = inputs()
    images = torch.stack([image, image / 2]).detach()
    actual = torch.vmap(torch.func.grad(through), (0, None, None))(images, *rest)
    expected = [gradients(loss, (x.requires_grad_(), *rest))[0] for x in images.clone()]
    assert_matches(actual, torch.stack(expected))


def test_functionalize():
    assert_matches(torch.func.functionalize(features)(*inputs()), features(*inputs()))


def test_an_op_without_gradients_keeps_its_kernel_under_vmap():
    points = torch.rand(2, 1, 9, 3)
    with running_on("cpu"):
        actual = torch.vmap(lambda x: cvops.furthest_point_sample(x, 3))(points)
    assert torch.equal(actual[:, 0], cvops.furthest_point_sample(points[:, 0], 3))


# ---- Graphs


def test_compile():
    with record_kernels() as calls:
        actual = gradients(torch.compile(loss, backend="aot_eager", fullgraph=True), inputs())
    assert {call.backend for call in calls} == {"cpu"}
    assert_all_match(actual, on_python(gradients, loss, inputs()))


def test_a_transform_inside_a_compiled_function():
    derive = torch.compile(torch.func.grad(loss), backend="aot_eager", fullgraph=True)
    assert_matches(derive(*(x.detach() for x in inputs())), gradients(loss, inputs())[0])


@pytest.fixture(scope="module")
def decomposed():
    """A program that calls the opaque operators directly."""
    program = torch.export.export(Loss(), inputs(), strict=False).run_decompositions()
    assert "cvops._roi_align_forward" in program.graph_module.code
    return program.module()


@pytest.mark.parametrize("derive", [gradients, second_derivatives])
def test_an_exported_program_in_reverse_mode(decomposed, derive):
    with record_kernels() as calls:
        actual = derive(decomposed, inputs())
    assert ("roi_align", "cpu", "backward") in calls
    assert_all_match(actual, on_python(derive, loss, inputs()))


@pytest.mark.parametrize("derive", [dual_slope, func_slope])
def test_an_exported_program_never_drops_a_tangent(decomposed, derive):
    tensors = tuple(x.detach() for x in inputs())
    if torch_internals.ON_PUBLIC_ROUTE:
        # Under torch.func, older releases of torch refuse the operator before cvops can.
        with pytest.raises(RuntimeError, match=r"no forward-mode derivatives|with functorch"):
            derive(decomposed, tensors)
    else:
        assert_matches(derive(decomposed, tensors), slope(inputs()))


def test_a_traced_backward_pass_is_differentiable():
    graph = make_fx(lambda *tensors: gradients(loss, tensors))(*inputs())
    actual = gradients(lambda *x: sum(each.square().sum() for each in graph(*x)), inputs())
    assert_all_match(actual, on_python(second_derivatives, loss, inputs()))


def test_a_trace_of_real_tensors_holds_none_of_their_values():
    def pool(image, rois):
        return cvops.roi_align(image, rois, 2)  # The box's size decides the number of samples.

    image, small, large = torch.rand(1, 2, 9, 9), [[0.0, 1, 1, 2, 2]], [[0.0, 0, 0, 8, 8]]
    with running_on("python"):
        graph = make_fx(pool)(image, torch.tensor(small))
    assert_matches(graph(image, torch.tensor(large)), pool(image, torch.tensor(large)))


# ---- Modes and unusual tensors


@pytest.mark.parametrize("backend", ["cpu", "python"])
def test_autocast_lowers_only_what_an_op_declares(backend):
    tensors = inputs(torch.float32)
    with running_on(backend):
        expected = features(*tensors)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(features(*tensors), expected)
            assert sparse_features(tensors[2]).dtype == torch.bfloat16
            assert torch.is_autocast_enabled("cpu")


def test_the_flop_counter():
    with FlopCounterMode(display=False) as counter:
        cvops.deform_conv2d(*inputs(), 1, 1)
    assert counter.get_total_flops() == 2 * 9 * 36 * (2 * 2 + 4 * 2)


def test_a_function_mode_sees_the_public_operator():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watching():
        features(*inputs())
    assert torch.ops.cvops.roi_align.default in seen


def test_tensors_whose_memory_does_not_hold_their_values():
    x = torch.rand(2, 3)
    with running_on("cpu"):
        assert torch.equal(cvops.bias_act(lazily_negated(x)), x)
        assert not cvops.bias_act(torch._efficientzerotensor(2, 3)).any()


def test_bad_values_are_still_refused():
    with pytest.raises(ValueError, match="roi_align"):
        cvops.roi_align(torch.ones(1, 1, 4, 4), torch.cat([torch.full((3, 1), 5), BOXES], 1), 2)


# ---- What has no public counterpart


def test_a_sparse_container_runs_a_repeated_layer_twice_and_can_be_fused():
    layer = cvops.SubMConv2d(2, 2, 3, indice_key="same")
    model = cvops.SparseSequential(layer, nn.BatchNorm1d(2), layer).eval()
    model[1].running_mean += 1
    x = cvops.SparseConvTensor(torch.rand(2, 2), torch.eye(3).int()[1:], [4, 4], 1)
    middle = layer(x)
    middle.features = model[1](middle.features)
    assert len(model) == 3
    for each in model, model.fused():
        assert_matches(each(x).features, layer(middle).features)


def test_a_hook_or_an_edit_is_never_overlooked():
    module, tensor = nn.ReLU(), torch.zeros(1)
    module.register_forward_hook(print)
    assert torch_internals.may_have_forward_hooks(module)
    before = torch_internals.version_of(tensor)
    assert torch_internals.version_of(tensor.add_(1)) != before


def test_a_false_assumption_raises():
    torch_internals.assume(True)
    with pytest.raises(RuntimeError):
        torch_internals.assume(False)
