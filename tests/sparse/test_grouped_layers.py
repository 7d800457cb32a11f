"""Grouped and depthwise layers, against dense convolution and against one layer for each group."""

import random

import pytest
import torch
import torch.nn.functional as F
from scenes import at, either_form, on_the_cpu, ops_run, scattered, with_gradients
from support import every_real_backend, only_if, running_on
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cvops
from cvops.compat import spconv
from cvops.ops.sparse._grouped import sparse_grouped_conv
from cvops.testing import assert_matches

# Each is the number of groups, and the inputs and outputs of one.
WIDTHS = [
    (5, 1, 1),
    (40, 1, 1),
    (9, 1, 3),
    (32, 4, 2),
    (10, 3, 3),
    (3, 6, 1),
    (2, 16, 24),
    (5, 40, 9),
    (2, 130, 70),
]
KINDS = {"regular": {}, "submanifold": {"subm": True}, "transposed": {"transposed": True}}


def base_of(form):
    return spconv.SparseConvolution if form is spconv else cvops.sparse_conv.SparseConvolution


def dense_weight(layer):
    """Returns the weight as (out, in / groups, *kernel), which is the layout of `nn.Conv3d`."""
    if isinstance(layer, spconv.SparseConvolution):
        return layer.weight.movedim(-1, 1)
    return layer.weight.movedim((-1, -2), (0, 1))


def densely(layer, grid):
    weight, axes, groups = dense_weight(layer), layer.ndim, layer.groups
    stride, padding, dilation = layer.stride, layer.padding, layer.dilation
    if layer.transposed:  # torch's layout is then (in, out / groups, *kernel).
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    if layer.subm:
        sides = [(k // 2 * d, (k - 1) // 2 * d) for k, d in zip(layer.kernel_size, dilation)]
        grid, padding = F.pad(grid, sum(sides[::-1], ())), [0] * axes
    return torch.convolution(
        grid, weight, layer.bias, stride, padding, dilation, layer.transposed, [0] * axes, groups
    )


@every_real_backend
@either_form
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_dense_grouped_convolution_at_its_sites(tensor, form, kind):
    draw = random.Random(0)
    for turn, (groups, inputs, outputs) in enumerate(WIDTHS):
        axes = turn % 3 + 1
        kernel, stride, padding, dilation = (
            [draw.randint(*limits) for _ in range(axes)]
            for limits in [(1, 4), (1, 3), (0, 1), (1, 2)]
        )
        if turn == 3:
            kernel, stride, padding = 1, 1, 0
        if kind == "transposed" and form is spconv:  # It would crop a dilated result.
            dilation = 1
        geometry = kernel, 1 if kind == "submanifold" else stride, padding, dilation
        x = scattered(tensor, form, [7] * axes, groups * inputs, dtype=torch.float64)
        sizes = axes, groups * inputs, groups * outputs, *geometry, groups
        layer = base_of(form)(*sizes, **KINDS[kind]).to(x.features)
        y, leaves = layer(x), (x.features, layer.weight, layer.bias)
        torch.testing.assert_close(
            with_gradients(y.features, *leaves),
            with_gradients(at(densely(layer, x.dense()), y), *leaves),
        )


def group_by_group(layer, x, **options):
    """Computes a layer of cvops' form by ungrouped layers, which share its parameters."""
    parts, groups = [], layer.groups
    pieces = x.features.chunk(groups, 1), layer.weight.chunk(groups, -1), layer.bias.chunk(groups)
    for features, weight, bias in zip(*pieces):
        plain = type(layer)(layer.ndim, *weight.shape[-2:], layer.kernel_size, **options)
        parameters = {"weight": weight, "bias": bias}
        parts.append(torch.func.functional_call(plain, parameters, x.replace_feature(features)))
    return torch.cat([part.features for part in parts], 1)


@every_real_backend
@pytest.mark.parametrize("kind", [*KINDS, "inverse"])
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_shared_sites_are_treated_as_ungrouped_layers_treat_them(tensor, kind, axes):
    draw, base = random.Random(axes), base_of(cvops)
    for groups, inputs, outputs in (3, 1, 1), (8, 1, 2), (2, 16, 8):
        kernel, shape = [draw.randint(2, 3) for _ in range(axes)], [round(60 ** (1 / axes))] * axes
        indices = tensor(torch.randint(shape[0], (90, 1 + axes)), torch.int32)
        indices[:, 0] %= 2
        features = tensor(torch.randn(90, groups * inputs)).requires_grad_()
        x = cvops.SparseConvTensor(features, indices, shape, 2)
        options = KINDS.get(kind, {"inverse": True, "indice_key": "down"})
        if kind == "inverse":
            x = base(axes, *[groups * inputs] * 2, kernel, 2, 1, indice_key="down").to(features)(x)
        layer = base(axes, groups * inputs, groups * outputs, kernel, groups=groups, **options)
        leaves = x.features, *layer.to(features).parameters()
        actual = with_gradients(layer(x).features, *leaves)
        for pair in zip(actual, with_gradients(group_by_group(layer, x, **options), *leaves)):
            assert_matches(*pair)


@every_real_backend
@pytest.mark.parametrize("kernel", [2, 3])
def test_second_derivatives_with_shared_sites(tensor, kernel):
    indices = tensor([[0, 1], [0, 2], [0, 1], [0, 3], [0, 2], [0, 1]], torch.int32)
    features = tensor(torch.randn(6, 3), torch.float64).requires_grad_()
    layer = base_of(cvops)(1, 3, 3, kernel, groups=3, subm=True).to(features)

    def convolve(features, weight, bias):
        x = cvops.SparseConvTensor(features, indices, [5], 1)
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x).features

    assert torch.autograd.gradgradcheck(convolve, (features, *layer.parameters()), nondet_tol=1e-12)


@every_real_backend
@either_form
def test_an_inverse_layer_takes_groups(tensor, device, form):
    x = scattered(tensor, form)
    y = form.SparseConv3d(3, 6, 3, 2, groups=3, indice_key="down").to(device)(x)
    up = form.SparseInverseConv3d(6, 4, 3, "down", groups=2).to(device)
    weight = dense_weight(up).unflatten(0, (2, 2)).transpose(1, 2).flatten(0, 1)
    grid = F.conv_transpose3d(
        y.dense().double(), weight.double(), up.bias.double(), 2, 0, (0, 1, 0), 2
    )
    assert_matches(up(y).features, at(grid, x).float())


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_a_value_that_is_not_finite_stays_in_its_group(tensor, dtype, widths):
    groups, inputs, outputs = widths
    x = scattered(tensor, channels=groups * inputs, dtype=dtype)
    layer = cvops.SubMConv3d(groups * inputs, groups * outputs, 3, groups=groups).to(x.features)
    upstream = tensor(torch.randn(len(x.indices), groups * outputs), dtype)

    def other_groups():
        result = layer(x).features
        grad_features, grad_weight = torch.autograd.grad(
            result, (x.features, layer.weight), upstream
        )
        return result[:, outputs:], grad_features[:, inputs:], grad_weight[..., outputs:]

    expected = other_groups()
    x.features.data[0, 0], x.features.data[1, inputs - 1] = torch.inf, torch.nan
    upstream[2, 0], upstream[3, outputs - 1] = -torch.inf, torch.nan
    assert layer(x).features[1, :outputs].isnan().all()
    for pair in zip(other_groups(), expected):
        assert_matches(*pair)


@every_real_backend
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_bad_sites_and_stale_rulebooks_give_nan(tensor, widths):
    groups, inputs, outputs = widths
    features, weight = (
        tensor(torch.ones(3, groups * inputs)),
        tensor(torch.ones(3, inputs, groups * outputs)),
    )
    table = tensor([[-1, 0, 1], [0, 1, -1], [-1, -2, -1]], torch.int32)
    indices = tensor([[0, 0], [0, 1], [0, 9]], torch.int32)
    operands = features, weight, None, table, groups, True, None, indices
    result = sparse_grouped_conv(*operands, indices.long())
    assert (result[:2] == 2 * inputs).all() and result[2].isnan().all()
    assert sparse_grouped_conv(*operands, indices.flip(0)).isnan().all()


@every_real_backend
@only_if(lambda backend: backend != "python")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "widths"),
    [(3, (24, 1, 1)), (3, (72, 2, 1)), (5, (40, 1, 2)), (3, (12, 12, 20))],
    ids=str,
)
def test_many_rows_give_the_same_right_gradients_each_time(device, backend, dtype, kernel, widths):
    """On a GPU there are rows enough that the kernels sort them."""
    (groups, inputs, outputs), side = widths, 8 if device == "cpu" else 50
    x = scattered(on_the_cpu, shape=[side] * 3, channels=groups * inputs, share=0.2).to(
        device, dtype
    )
    layer = cvops.SubMConv3d(groups * inputs, groups * outputs, kernel, groups=groups).to(
        x.features
    )
    upstream = torch.randn(len(x.indices), groups * outputs).to(x.features)

    def step():
        result = layer(x).features
        return result, *torch.autograd.grad(result, (x.features, *layer.parameters()), upstream)

    with running_on(backend):
        first = step()
        assert all(map(torch.equal, first, step()))
    x = x.replace_feature(x.features.double())
    layer, upstream = layer.double(), upstream.double()
    with cvops.use_backend("python"):
        for actual, expected in zip(first, step()):
            assert_matches(actual, expected.to(dtype))


@either_form
@pytest.mark.parametrize("kernel", [1, 3])
def test_a_batch_norm_folds_into_it(form, kernel):
    norm, x = nn.BatchNorm1d(6), scattered(on_the_cpu, form, channels=4)
    norm.running_var.uniform_(1, 9), norm.running_mean.normal_()
    net = form.SparseSequential(form.SubMConv3d(4, 6, kernel, groups=2), norm).eval()
    assert len(net.fused()) == 1
    torch.testing.assert_close(net.fused()(x).features, net(x).features)


@pytest.mark.parametrize("kernel", [1, 3])
def test_converting_between_the_forms(kernel):
    x = scattered(on_the_cpu, channels=4)
    theirs, ours = (form.SubMConv3d(4, 6, kernel, groups=2) for form in (cvops, spconv))
    ours.load_state_dict(spconv.convert_state_dict(ours, theirs.state_dict()))
    torch.testing.assert_close(ours(x).features, theirs(x).features)
    torch.testing.assert_close(
        spconv.convert_state_dict(theirs, ours.state_dict()), theirs.state_dict()
    )


@either_form
def test_its_weights_description_and_cost(form):
    layer, x = form.SubMConv3d(16, 64, 3, groups=8), scattered(on_the_cpu, form, channels=16)
    assert dense_weight(layer).shape == nn.Conv3d(16, 64, 3, groups=8).weight.shape
    assert 0.95 < layer.weight.abs().max() * (27 * 2) ** 0.5 <= 1
    assert "groups=8" in repr(layer) and "groups" not in repr(form.SubMConv3d(16, 64, 3))
    assert "sparse_grouped_conv" in ops_run(lambda: layer(x))
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * len(x.indices) * 27 * 2 * 64


@pytest.mark.parametrize("kernel", [1, 3])
def test_mistakes(kernel):
    for groups in 0, -2, 3, 4:
        with pytest.raises(ValueError, match=f"groups is {groups}; expected a positive divisor"):
            cvops.SubMConv3d(4, 6, kernel, groups=groups)
    with pytest.raises(ValueError, match=r"features has shape \(\d+, 8\); expected \(N=\d+, I=4\)"):
        cvops.SubMConv3d(4, 8, kernel, groups=4)(scattered(on_the_cpu, channels=8))
