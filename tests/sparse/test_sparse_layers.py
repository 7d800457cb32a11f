"""The sparse layers of both forms, against dense convolution and their documented rules."""

import copy
import pickle
import random
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scenes import at, either_form, occupied, on_the_cpu, scattered, summing, with_gradients
from support import every_real_backend, needs_torch, only_if
from torch import nn
from torch.nn.utils import prune

import cvops
from cvops import sparse_functional, sparse_ops
from cvops.compat import spconv
from cvops.testing import assert_matches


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
        is_submanifold, is_transposed = kind == "SubMConv", kind == "SparseConvTranspose"
        geometry = kernel, 1 if is_submanifold else stride, padding, dilation
        layer = cvops.sparse_conv.SparseConvolution(
            axes, 3, 4, *geometry, subm=is_submanifold, transposed=is_transposed
        ).to(x.features)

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

        y, grid = layer(x), densely(x.dense(), layer.weight.movedim((-1, -2), (0, 1)), layer.bias)
        reached = densely(occupied(x), grid.new_ones(1, 1, *kernel))[:, 0].nonzero().int()
        assert torch.equal(y.indices, x.indices if kind == "SubMConv" else reached)
        assert list(y.spatial_shape) == list(grid.shape[2:])
        inputs = x.features, layer.weight, layer.bias
        results = (with_gradients(z, *inputs) for z in (y.features, at(grid, y)))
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
    assert not x.indice_dict
    torch.testing.assert_close(
        z.features, torch.autograd.grad(y.features, x.features, y.features)[0]
    )
    with pytest.raises(ValueError, match=r"indice_key is 'b'.*one of \['a'\]"):
        form.SparseInverseConv3d(4, 3, 3, "b")(y)
    with pytest.raises(ValueError, match="indice_key 'a' has the pairs of"):
        up(z)


@every_real_backend
def test_pooling_gives_the_maximum_or_nan(tensor):
    features = tensor([[2, -1, 1], [2, -3, torch.nan], [-torch.inf, -4, 0]]).requires_grad_()
    indices = tensor([[0, 0, 0], [0, 0, 1], [0, 0, 2]], torch.int32)
    y = cvops.SparseMaxPool2d((1, 2), (1, 2))(cvops.SparseConvTensor(features, indices, [1, 4], 1))
    assert y.features.nan_to_num(9, 8, -8).tolist() == [[2, -1, 9], [-8, -4, 0]]
    (gradient,) = torch.autograd.grad(y.features.sum(), features)
    assert gradient.tolist() == [[1, 1, 0], [1, 0, 1], [0, 1, 1]]


@every_real_backend
@pytest.mark.parametrize("extreme", [torch.inf, -torch.inf, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("channels", [4, 72])
def test_the_largest_floats_come_through_float32_products(tensor, extreme, channels):
    x = scattered(tensor, channels=channels, share=0.05)
    layer = cvops.SubMConv3d(channels, channels, 3, bias=False).to(x.features)
    nn.init.constant_(layer.weight, 0.5)
    features = x.features.detach().index_put((tensor([0], torch.int64),) * 2, tensor(extreme))
    result = layer(x.replace_feature(features.requires_grad_())).features
    assert not result.isnan().any()
    torch.testing.assert_close(result[0], tensor([extreme / 2] * channels))
    (of_weight,) = torch.autograd.grad(
        result, layer.weight, torch.full_like(result, 0.25), retain_graph=True
    )
    torch.testing.assert_close(of_weight[1, 1, 1, 0], tensor([extreme / 4] * channels))
    (of_features,) = torch.autograd.grad(result, features, features.detach())
    torch.testing.assert_close(of_features[0], tensor([extreme / 2] * channels))


@every_real_backend
def test_spconvs_pooling_has_a_floor_and_shares_no_gradient(tensor):
    features = tensor([[2, -1], [2, -3], [1, 0]]).requires_grad_()
    x = spconv.SparseConvTensor(features, tensor([[0, 0], [0, 1], [0, 2]], torch.int64), [4], 1)
    y = spconv.SparseMaxPool1d(2, indice_key="a")(x)
    assert (y.features.tolist(), y.indices.tolist()) == ([[2, 0], [1, 0]], [[0, 0], [0, 1]])
    assert torch.autograd.grad(y.features.sum(), features)[0].tolist() == [[1, 0], [1, 0], [1, 1]]
    assert spconv.SparseInverseConv1d(2, 5, 2, "a").to(features)(y).features.shape == (3, 5)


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
    pooled = spconv.SparseMaxPool(1, subm=True)(x).features
    assert pooled.nan_to_num(-7).flatten().tolist() == [1, -7, -7, -7]
    assert x.dense().nan_to_num(-7).tolist() == [[[-7, 1, -7]]]
    with pytest.raises(
        ValueError, match=r"indices has \[0, 3\] in row 1"
    ):  # it synchronises anyway
        summing(spconv.SparseConv1d, x.features)(x)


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
    assert not any(each.any() for each in torch.autograd.grad(grid.sum(), list(net.parameters())))
    assert all(each.isfinite().all() for each in net.buffers())


@either_form
def test_an_empty_scene_goes_through_every_plain_module(form):
    """Or its channels are wrong, and the other ranks wait in a SyncBatchNorm for ever."""
    net, calls = form.SparseSequential(nn.Linear(3, 5), cvops.SyncBatchNorm(5)), []
    net[1].register_forward_hook(lambda *_: calls.append(1))
    assert net(scattered(on_the_cpu, form, share=0)).features.shape == (0, 5) and calls == [1]


@needs_torch("2.8", "sizes that depend on the data are guarded on")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_block_in_evaluation_takes_any_number_of_sites(strict):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = unet(cvops)

        def forward(self, features, indices):
            return self.net(cvops.SparseConvTensor(features, indices, [5, 6, 7], 2)).dense()

    block, x, rows = Block().eval(), scattered(on_the_cpu), {0: torch.export.Dim.AUTO}
    inputs = x.features.detach(), x.indices
    program = torch.export.export(block, inputs, dynamic_shapes=(rows, rows), strict=strict)
    for picked in [], [0], [0, 0], [0, 1, 2, 1]:
        few = [each[picked] for each in inputs]
        torch.testing.assert_close(program.module()(*few), block(*few))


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
        torch.testing.assert_close(twin(x).features, expected, rtol=1e-4, atol=1e-4)
    assert (len(net), len(net.fused()), x.features is features) == (10, 8, True)


class Doubled(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


@either_form
@pytest.mark.parametrize("change", ["parametrized", "pruned", "hooked", "subclassed"])
def test_fusing_leaves_apart_what_it_cannot_fold(form, change):
    layer, norm = (
        form.SubMConv3d(3, 4, 3),
        (Doubled if change == "subclassed" else nn.BatchNorm1d)(4),
    )
    if change == "parametrized":
        nn.utils.parametrizations.weight_norm(layer)
    if change == "pruned":
        with torch.no_grad():
            prune.l1_unstructured(layer, "weight", 0.5)
    if change == "hooked":
        layer.register_forward_hook(lambda _, __, y: y.replace_feature(y.features.relu()))
    net, x = form.SparseSequential(layer, norm).eval(), scattered(on_the_cpu, form)
    norm.running_var.fill_(9), norm.running_mean.fill_(1)
    torch.testing.assert_close(net.fused()(x).features, net(x).features)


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


@either_form
@pytest.mark.parametrize("shape", [np.array([4, 5]), torch.tensor([4, 5]), (4, 5)], ids=type)
def test_the_spatial_shape_is_a_list_of_ints(form, shape):
    x = form.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 3).int(), shape, torch.tensor(1))
    for each in x, form.SubMConv2d(1, 1, 3)(x):
        assert each.spatial_shape == [4, 5] and {type(x) for x in each.spatial_shape} == {int}


def test_a_dense_side_beyond_2_to_the_24():
    x = cvops.SparseConvTensor(torch.ones(1, 1).half(), torch.tensor([[0, 2**24]]), [2**24 + 1], 1)
    assert x.dense().flatten().nonzero().tolist() == [[2**24]]


def test_options_that_could_only_be_ignored_are_refused():
    base, indices = cvops.sparse_conv.SparseConvolution, torch.zeros(1, 3).int()
    for name, make in {
        "stride": lambda: cvops.SubMConv3d(3, 3, 3, stride=2),
        "stride is .* inverse": lambda: base(2, 3, 3, stride=2, inverse=True),
        "output_padding": lambda: base(2, 3, 3, output_padding=1),
        "at most one": lambda: base(2, 3, 3, subm=True, transposed=True),
        "SparseMaxPool: stride": lambda: cvops.sparse_pool.SparseMaxPool(2, 3, 2, subm=True),
        "pairs: stride": lambda: sparse_ops.get_indice_pairs(indices, 1, [4, 4], 3, 2, subm=True),
    }.items():
        with pytest.raises(ValueError, match=name):
            make()


def test_spconvs_layers_keep_what_its_checkpoints_depend_on():
    x, layer = scattered(on_the_cpu, spconv), spconv.SubMConv3d(3, 4, 3, stride=2)
    assert layer(x).indices is x.indices
    theirs, ours = (form.SparseConvTranspose3d(3, 4, 3, dilation=2) for form in (spconv, cvops))
    ours.load_state_dict(spconv.convert_state_dict(ours, theirs.state_dict()))
    torch.testing.assert_close(theirs(x).dense(), ours(x).dense()[..., :7, :8, :9])


@pytest.mark.parametrize("kind", [partial(spconv.SparseConv3d, 3, 4), spconv.SparseMaxPool3d])
def test_the_voxel_count_is_recorded(kind):
    layer, name = kind(2, record_voxel_count=True), "max_num_voxels_during_training"
    layer.load_state_dict(kind(2).state_dict())
    most = len(layer(scattered(on_the_cpu, spconv, share=0.1)).features)
    layer(scattered(on_the_cpu, spconv, share=0.01))
    assert layer.get_max_num_voxels().tolist() == [most]
    most = len(layer.eval()(scattered(on_the_cpu, spconv, share=1)).features)
    twin = kind(2, record_voxel_count=True)
    twin.load_state_dict(layer.state_dict())
    assert getattr(twin, name).tolist() == [most]


def test_mistakes():
    x = scattered(on_the_cpu)
    with pytest.raises(ValueError, match=r"leave nothing of spatial_shape=\[5, 6, 7\]"):
        cvops.SparseConv3d(3, 3, 6)(x)
    with pytest.raises(ValueError, match=r"SubMConv2d: got .* 2 axes"):
        cvops.SubMConv2d(3, 3, 3)(x)
    with pytest.raises(AssertionError, match="groups is 3; expected a positive divisor"):
        cvops.SubMConv3d(3, 4, 3, groups=3)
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
