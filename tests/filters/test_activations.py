"""bias_act, and its case fused_bias_leakyrelu."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_match, every_real_backend, running_on, skip_without

from cvops import FusedBiasLeakyReLU, bias_act, fused_bias_leakyrelu, use_backend
from cvops.compat.stylegan2 import FusedLeakyReLU, fused_leaky_relu
from cvops.testing import assert_matches, record_kernels, requires_device

NAN, INF, ROOT_2 = math.nan, math.inf, math.sqrt(2)
SELU_SCALE = 1.0507009873554805


def elu(u, depth=1):
    """Older torch's subtracts 1 from an exponential, and so loses small values."""
    return torch.where(u > 0, u, depth * u.clamp(max=0).expm1())


# With the default gain, and the slope at zero.
ACTIVATIONS = {
    "linear": (lambda u: u, 1, 1),
    "relu": (F.relu, ROOT_2, 0),
    "lrelu": (lambda u: F.leaky_relu(u, 0.2), ROOT_2, 0.2),
    "tanh": (torch.tanh, 1, 1),
    "sigmoid": (torch.sigmoid, 1, 0.25),
    "elu": (elu, 1, 1),
    "selu": (lambda u: SELU_SCALE * elu(u, 1.6732632423543772), 1, SELU_SCALE),
    "softplus": (lambda u: -F.logsigmoid(-u), 1, 0.5),
    "swish": (F.silu, ROOT_2, 0.5),
}
every_activation = pytest.mark.parametrize("act", ACTIVATIONS)


def with_slopes(function, input):
    result = function(input.requires_grad_())
    return result.tolist(), torch.autograd.grad(result.sum(), input)[0].tolist()


@every_real_backend
@every_activation
def test_float32_is_good_to_a_few_ulps_over_its_range(tensor, act):
    function, gain, _ = ACTIVATIONS[act]
    sizes = torch.logspace(-30, math.log10(80), 2000)
    input = torch.cat([-sizes, sizes])
    actual = bias_act(tensor(input), act=act).cpu().double()
    torch.testing.assert_close(actual, function(input.double()) * gain, rtol=6e-7, atol=0)


@every_real_backend
@every_activation
def test_the_slope_at_zero(tensor, act):
    _, gain, slope = ACTIVATIONS[act]
    assert with_slopes(lambda x: bias_act(x, act=act), tensor([0]))[1] == pytest.approx(
        [gain * slope]
    )


@every_real_backend
@every_activation
@pytest.mark.parametrize("clamp", [None, 2])
def test_nan_comes_through(tensor, act, clamp):
    assert bias_act(tensor([NAN, 1]), act=act, clamp=clamp).isnan().tolist() == [True, False]


@every_real_backend
def test_infinities(tensor):
    results = {act: bias_act(tensor([-INF, INF]), act=act, gain=1).tolist() for act in ACTIVATIONS}
    assert results["relu"] == results["softplus"] == [0, INF]
    assert (results["tanh"], results["sigmoid"], results["elu"]) == ([-1, 1], [0, 1], [-1, INF])


@every_real_backend
def test_there_is_no_gradient_on_or_beyond_the_clamp(tensor):
    assert with_slopes(lambda x: bias_act(x, clamp=2), tensor([-3, -2, 1, 2, 3])) == (
        [-2, -2, 1, 2, 2],
        [0, 0, 1, 0, 0],
    )


@every_real_backend
@pytest.mark.parametrize(("slope", "scale"), [(-0.5, 2), (0.5, -2)])
def test_the_branch_is_chosen_by_the_sign_of_the_sum(tensor, slope, scale):
    results = with_slopes(
        lambda x: fused_bias_leakyrelu(x, tensor([-2, 2]), slope, scale), tensor([[1, -1]])
    )
    assert results == ([[-slope * scale, scale]], [[slope * scale, scale]])


@every_real_backend
def test_float64_options_are_not_rounded(tensor):
    result = bias_act(tensor([-1], torch.float64), None, 0, "lrelu", 1 + 2**-40, 1 + 2**-45)
    assert result.item() == -(1 + 2**-40 + 2**-45)


@every_real_backend
@pytest.mark.parametrize("shape", [(2, 3, 1), (2, 3, 1, 1, 1), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_any_rank_a_negative_dim_and_a_bias_of_another_dtype(tensor, shape, dtype):
    result = bias_act(tensor(torch.ones(shape)), tensor([1, 2, 3], dtype), 1 - len(shape))
    assert (result.dtype, result.view(2, 3).tolist()) == (torch.float32, [[2, 3, 4]] * 2)


@every_real_backend
@every_activation
@pytest.mark.parametrize("clamp", [None, 0.7])
def test_gradgradcheck(device, backend, act, clamp):
    skip_without(torch.float64, device)
    values = [[-2.1, 0.3], [-0.4, 1.9], [0.15, -0.25]], [0.02, -0.03]
    inputs = [torch.tensor(x, dtype=torch.float64, device=device).requires_grad_() for x in values]
    with use_backend(backend), record_kernels() as calls:
        assert torch.autograd.gradgradcheck(bias_act, (*inputs, 1, act, None, None, clamp))
    is_straight = act in ("linear", "relu", "lrelu")
    assert {x.backend for x in calls} == {backend, backend if is_straight else "python"}


@every_real_backend
@pytest.mark.filterwarnings("ignore:Input #.* is not a double")
def test_the_layer_passes_gradcheck_in_float32(tensor, device):
    """Rounding the result alone would break this limit from 1.4 on, where its ulp doubles."""
    input = tensor((0.05 + 1.3 * torch.rand(2, 2, 2, 2)) * torch.randn(2, 2, 2, 2).sign())
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(FusedBiasLeakyReLU(2).to(device), input.requires_grad_(), eps=1e-4, atol=1e-3)


def test_a_bias_of_the_wrong_length_and_none():
    with pytest.raises(ValueError, match=r"bias has shape \(2,\); expected \(C=4\)"):
        fused_bias_leakyrelu(torch.ones(1, 4), torch.ones(2))
    assert fused_bias_leakyrelu(-torch.ones(1, 1), None, 0.5, 4).item() == -2


def test_the_fused_form_casts_its_bias():
    input, bias = -torch.ones(1, 1).half(), torch.tensor([1 + 2**-12])
    assert fused_bias_leakyrelu(input, bias, 1, 1).item() == 0
    assert bias_act(input, bias).item() == 2**-12


def test_layers_and_their_keys():
    input = torch.randn(2, 3, 4)
    for layer in FusedBiasLeakyReLU(3, 0.1, 2), FusedLeakyReLU(3, True, 0.1, 2):
        assert {key: x.tolist() for key, x in layer.state_dict().items()} == {"bias": [0, 0, 0]}
        assert_matches(layer(input), F.leaky_relu(input, 0.1) * 2)
    assert not FusedLeakyReLU(3, bias=False).state_dict()
    assert_matches(FusedLeakyReLU(3, bias=False)(input), fused_leaky_relu(input))
    with pytest.raises(ValueError, match=r"bias is 0\.2; expected a bool"):
        FusedLeakyReLU(3, 0.2)


@requires_device("cuda")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_2_to_the_31_elements(layout):
    input = torch.empty(
        130, 256, 256, 256, device="cuda", dtype=torch.half, memory_format=layout
    ).normal_()
    bias, upstream = torch.randn(256, device="cuda", requires_grad=True), torch.zeros_like(input)
    upstream[-1] = 1

    def step(first):
        result = bias_act(leaf := input[first:].requires_grad_(), bias, act="lrelu")
        of_input, of_bias = torch.autograd.grad(result, (leaf, bias), upstream[first:])
        return result[-1], of_input[-1], of_bias

    with running_on("cuda"):
        assert_all_match(step(0), step(-1))
