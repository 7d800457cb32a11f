"""The sparse layers of both forms, against dense convolution and their documented rules."""

import copy
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend, needs_torch, only_if
from torch import nn

import cvops
from cvops import sparse_functional, sparse_ops
from cvops.compat import spconv
from cvops.testing import assert_matches, record_kernels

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


@every_real_backend
@pytest.mark.parametrize("kind", ["SparseConv", "SubMConv", "SparseConvTranspose"])
def test_it_is_dense_convolution_at_its_sites(tensor, kind):
    draw = random.Random(0)
    for axes in [1, 2, 3] * 4:
        kernel, stride, padding, dilation = (
            [draw.randint(*limits) for _ in range(axes)]
            for limits in [(2, 4), (1, 3), (0, 1), (1, 2)]
        )
        x = scattered(
            tensor, spconv, [draw.randint(7, 9) for _ in range(axes)], dtype=torch.float64
        )
        layer = getattr(spconv, f"{kind}{axes}d")(3, 4, kernel, stride, padding, dilation).to(
            x.features
        )

        def densely(grid, weight, bias=None, geometry=(stride, padding, dilation), kernel=kernel):
            stride, padding, dilation = geometry
            if kind == "SparseConvTranspose":
                return torch.convolution(
                    grid, weight.transpose(0, 1), bias, *geometry, True, [0] * len(stride), 1
                )
            if kind == "SubMConv":
                sides = [(k // 2 * d, (k - 1) // 2 * d) for k, d in zip(kernel, dilation)]
                grid, stride, padding = (
                    F.pad(grid, sum(sides[::-1], ())),
                    [1] * len(stride),
                    [0] * len(stride),
                )
            return torch.convolution(
                grid, weight, bias, stride, padding, dilation, False, [0] * len(stride), 1
            )

        y, grid = layer(x), densely(x.dense(), layer.weight.movedim(-1, 1), layer.bias)
        reached = densely(occupied(x), grid.new_ones(1, 1, *kernel))[:, 0].nonzero().int()
        assert torch.equal(y.indices, x.indices if kind == "SubMConv" else reached)
        assert list(y.spatial_shape) == list(grid.shape[2:])
        inputs = x.features, layer.weight, layer.bias
        results = (
            [z, *torch.autograd.grad(z.sin().sum(), inputs)] for z in (y.features, at(grid, y))
        )
        torch.testing.assert_close(*results)


@every_real_backend
@either_form
def test_an_inverse_layer_is_its_partners_adjoint(tensor, form):
    x = scattered(tensor, form, (5, 6, 8))
    down = form.SparseConv3d(3, 4, 3, 2, bias=False, indice_key="a").to(x.features)
    up = form.SparseInverseConv3d(4, 3, 3, "a", bias=False).to(x.features)
    up.weight.data = down.weight.transpose(-1, 0 if form is spconv else -2).contiguous()
    y = down(x)
    z = up(y)
    assert z.indices is x.indices and list(z.spatial_shape) == [5, 6, 8]
    assert ("a" in x.indice_dict) == (form is cvops)
    torch.testing.assert_close(
        z.features, torch.autograd.grad(y.features, x.features, y.features)[0]
    )
    with pytest.raises(ValueError, match=r"indice_key is 'b'.*one of \['a'\]"):
        form.SparseInverseConv3d(4, 3, 3, "b")(y)
    with pytest.raises(ValueError, match="indice_key 'a' has the pairs of"):
        up(z)


@every_real_backend
def test_pooling_has_a_floor_and_shares_no_gradient(tensor):
    features = tensor([[2, -1], [2, -3], [1, 0]]).requires_grad_()
    x = spconv.SparseConvTensor(features, tensor([[0, 0], [0, 1], [0, 2]], torch.int64), [4], 1)
    y = spconv.SparseMaxPool1d(2, indice_key="a")(x)
    assert (y.features.tolist(), y.indices.tolist()) == ([[2, 0], [1, 0]], [[0, 0], [0, 1]])
    assert torch.autograd.grad(y.features.sum(), features)[0].tolist() == [[1, 0], [1, 0], [1, 1]]
    assert spconv.SparseInverseConv1d(2, 5, 2, "a").to(features)(y).features.shape == (3, 5)


def summing(kind, like, *options):
    layer = kind(1, 1, 3, *options, bias=False).to(like)
    nn.init.ones_(layer.weight)
    return layer


@every_real_backend
def test_the_lowest_row_stands_for_a_site(tensor):
    indices = tensor([[0, 1], [0, 0], [0, 1]], torch.int32)
    x = spconv.SparseConvTensor(tensor([[1], [10], [100]]), indices, np.array([3]), torch.tensor(1))
    assert summing(spconv.SubMConv1d, x.features)(x).features.flatten().tolist() == [11, 11, 100]
    assert summing(spconv.SparseConv1d, x.features)(x).features.tolist() == [[11]]
    assert x.dense().tolist() == [[[10, 1, 0]]]


@every_real_backend
def test_a_site_out_of_range(tensor):
    indices = tensor([[0, 1], [0, 3], [0, -(2**40)], [1, 0]], torch.int64)
    x = spconv.SparseConvTensor(tensor([[1], [10], [100], [1000]]), indices, [3], 1)
    layer = summing(spconv.SubMConv1d, x.features)
    if indices.is_cpu:
        with pytest.raises(ValueError, match=r"indices has \[0, 3\] in row 1.*\[1, 3\]"):
            layer(x)
        table = tensor([[-1, 0, -1], [-1, -2, -1]], torch.int32)
        result = torch.ops.cvops.sparse_conv(
            x.features, tensor(torch.ones(3, 1, 1)), None, table, None, False
        )
        assert result.nan_to_num(-7).tolist() == [[1], [-7]]
        return
    assert layer(x).features.nan_to_num(-7).flatten().tolist() == [1, -7, -7, -7]
    assert summing(spconv.SparseConv1d, x.features)(x).features.tolist() == [[1]]
    assert x.dense().tolist() == [[[0, 1, 0]]]


@every_real_backend
def test_a_grid_of_2_to_the_60_cells(tensor):
    x = scattered(tensor, spconv, (4, 4, 4, 4))
    net = spconv.SparseSequential(spconv.SubMConv4d(3, 4, 3), spconv.SparseConv4d(4, 2, 2, 2)).to(
        x.features
    )
    shift = tensor([0, *[2**15 - 4] * 4], torch.int32)
    far = spconv.SparseConvTensor(x.features, x.indices + shift, [2**15] * 4, 2)
    near, far = net(x), net(far)
    assert torch.equal(far.indices, near.indices + shift // 2)
    assert torch.equal(far.features, near.features)


def unet(form):
    return form.SparseSequential(
        form.SubMConv3d(3, 8, 3, indice_key="level"),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        form.SubMConv3d(8, 8, 3, bias=False, indice_key="level"),
        form.SparseConv3d(8, 16, 3, 2, 1, indice_key="down"),
        form.SubMConv3d(16, 6, 1),
        nn.BatchNorm1d(6),
        form.SubMConv3d(6, 16, 3),
        form.SparseInverseConv3d(16, 4, 3, "down"),
        form.SparseConv3d(4, 5, 1, 2),
    )


@every_real_backend
@either_form
def test_no_sites(tensor, form):
    x = scattered(tensor, form, share=0)
    net = unet(form).to(x.features)
    grid = net(x).dense()
    assert grid.shape == (2, 5, 3, 3, 4) and not grid.any()
    weights = [each for name, each in net.named_parameters() if name[0] not in "16"]
    assert not any(each.any() for each in torch.autograd.grad(grid.sum(), weights))


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_autocast(tensor, device, dtype, training):
    x = scattered(tensor, channels=40)
    layer = cvops.SubMConv3d(40, 70, 3).to(device).train(training)
    with torch.autocast(device, dtype):
        result = layer(x).features
    (gradient,) = torch.autograd.grad(result.sum(), layer.weight)
    assert (result.dtype, gradient.dtype) == (dtype, torch.float32)
    rounded = layer.to(dtype).float()(x.replace_feature(x.features.to(dtype).float()))
    assert_matches(result, rounded.features.to(dtype))


@either_form
def test_copies_and_fused_copies_compute_the_same(form):
    x, net = scattered(on_the_cpu, form), unet(form)
    for norm in net[1], net[6]:
        for each in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            nn.init.uniform_(each, 0.001, 1)
    features, expected = x.features, net.eval()(x).features
    for twin in pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net.fused():
        x.indice_dict = {}
        torch.testing.assert_close(twin(x).features, expected, rtol=1e-4, atol=1e-4)
    assert (len(net), len(net.fused()), x.features is features) == (10, 8, True)


def test_converting_between_the_forms():
    x, theirs, ours = scattered(on_the_cpu), unet(cvops), unet(spconv)
    ours.load_state_dict(spconv.convert_state_dict(ours, theirs.state_dict()))
    torch.testing.assert_close(ours(x).features, theirs(x).features)
    torch.testing.assert_close(
        spconv.convert_state_dict(theirs, ours.state_dict()), theirs.state_dict()
    )
    with pytest.raises(
        ValueError, match=r"0.weight has shape \(8, 3, 3, 3, 3\); expected the other"
    ):
        spconv.convert_state_dict(ours, ours.state_dict())


def test_spconvs_pointwise_weights_are_not_transposed():
    x, layer = scattered(on_the_cpu, spconv), spconv.SubMConv3d(3, 5, 1, bias=False)
    torch.testing.assert_close(layer(x).features, x.features @ layer.weight.view(3, 5))


@either_form
def test_weights_start_within_the_fan_ins_bound(form):
    assert 0.95 < form.SubMConv3d(16, 64, 3).weight.abs().max() * (27 * 16) ** 0.5 <= 1


def test_a_key_with_another_kernel():
    x = scattered(on_the_cpu)
    y = cvops.SubMConv3d(3, 3, (1, 3, 3), indice_key="a")(x)
    with pytest.warns(UserWarning, match="its first taps"):
        cvops.SubMConv3d(3, 3, 3, indice_key="a")(y)
    for layer in (
        cvops.SubMConv3d(3, 3, (1, 1, 3), indice_key="a"),
        spconv.SubMConv3d(3, 3, 3, indice_key="a"),
    ):
        with pytest.raises(ValueError, match="indice_key 'a' has the pairs of Geometry"):
            layer(y)
    with pytest.raises(ValueError, match="a key of this layer's own"):
        cvops.SparseConv3d(3, 3, (1, 3, 3), indice_key="a")(y)
    y.features, y.indices = y.features[1:], y.indices[1:]
    with pytest.raises(ValueError, match=f"sites in .*; got {len(y.indices)} in"):
        cvops.SubMConv3d(3, 3, (1, 3, 3), indice_key="a")(y)


def test_layers_with_no_key_share_pairs_until_the_indices_change():
    layer = cvops.SubMConv3d(3, 3, 3)
    y = layer(scattered(on_the_cpu))
    assert ops_run(lambda: layer(y)) == ["sparse_conv"] and not y.indice_dict
    y.indices[:, 1] = 0
    assert ops_run(lambda: layer(y)) == ["sparse_neighbours", "sparse_conv"]
    with torch.inference_mode():
        assert layer(layer(scattered(on_the_cpu))).features.any()


def test_mistakes():
    x = scattered(on_the_cpu)
    with pytest.raises(ValueError, match=r"leave nothing of spatial_shape=\[5, 6, 7\]"):
        cvops.SparseConv3d(3, 3, 6)(x)
    with pytest.raises(ValueError, match=r"SubMConv2d: got .* 2 axes"):
        cvops.SubMConv2d(3, 3, 3)(x)
    with pytest.raises(AssertionError, match="groups is 3"):
        cvops.SubMConv3d(3, 3, 3, groups=3)
    with pytest.raises(ValueError, match=r"stride is \(1, 2\); expected one number, or 3"):
        cvops.SparseConv3d(3, 3, 3, (1, 2))


def test_the_container():
    net = cvops.SparseSequential(OrderedDict(act=nn.ReLU()), dense=cvops.sparse_modules.ToDense())
    net.add(nn.Flatten())
    x = scattered(on_the_cpu)
    assert list(dict(net.named_children())) == ["act", "dense", "2"] and net[-1] is net[2]
    assert torch.equal(net(x), x.dense().relu().flatten(1)) and x.features.min() < 0
    back = spconv.SparseConvTensor.from_dense(x.dense(False))
    assert torch.equal((back + back).dense(), 2 * x.dense()) and back.sparity == x.sparity > 0


def test_the_lists_of_pairs():
    x = scattered(on_the_cpu)
    down, up = (
        cvops.SparseConv3d(3, 4, 3, 2, bias=False, indice_key="a"),
        cvops.SparseInverseConv3d(4, 2, 3, "a", False),
    )
    sites, pairs, counts = sparse_ops.get_indice_pairs(x.indices, 2, x.spatial_shape, 3, 2)
    y = down(x)
    assert torch.equal(sites, y.indices) and pairs.shape == (27, 2, len(x.indices))
    assert torch.equal((pairs >= 0).sum(2), counts[:, None].expand(-1, 2))
    found = [
        sparse_functional.indice_conv(x.features, down.weight, pairs, counts, len(sites)),
        sparse_functional.indice_inverse_conv(y.features, up.weight, pairs, counts, len(x.indices)),
        sparse_functional.indice_maxpool(x.features, pairs, counts, len(sites)),
    ]
    torch.testing.assert_close(
        found, [z.features for z in (y, up(y), cvops.SparseMaxPool3d(3, 2)(x))]
    )


@every_real_backend
@only_if(lambda device, backend: backend == device)
@needs_torch("2.8", "sizes that depend on the data are guarded on")
@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_block_compiles_once_for_any_number_of_sites(
    tensor, device, compiler, training, fresh_compiler
):
    net = unet(spconv).to(device).train(training)

    def block(features, indices):
        return net(spconv.SparseConvTensor(features, indices, [5, 6, 7], 2)).dense()

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    for share in 0.3, 0.1, 0.6:
        x = scattered(tensor, share=share)
        with torch._dynamo.config.patch(error_on_recompile=True):
            grids = compiled(x.features, x.indices), block(x.features, x.indices)
        inputs = x.features, *net.parameters()
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in grids), rtol=1e-4, atol=1e-4
        )
