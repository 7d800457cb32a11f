"""A convolution's kernel takes over the steps after it, and the result stays what it was."""

import pytest
import torch
from scenes import either_form, on_the_cpu, ops_run, scattered
from support import every_real_backend
from torch import nn
from torch.autograd import forward_ad

import cvops
from cvops.testing import assert_matches


def trained_norm(channels, kind=nn.BatchNorm1d, **options):
    norm = kind(channels, eps=0.1, **options)
    for tensor in *norm.parameters(), *norm.buffers():
        tensor.data = (torch.rand(tensor.shape) + 0.5).to(tensor)
    return norm.eval()


def network(form):
    return form.SparseSequential(
        *(form.SubMConv3d(3, 40, 3, indice_key="a"), trained_norm(40), nn.ReLU(inplace=True)),
        *(form.SparseConv3d(40, 9, 3, 2, 1, indice_key="b"), trained_norm(9, nn.SyncBatchNorm)),
        *(form.SubMConv3d(9, 9, 3, groups=3), trained_norm(9), nn.ReLU()),
        *(form.SubMConv3d(9, 8, 1), trained_norm(8), nn.ReLU()),
        *(form.SparseInverseConv3d(8, 6, 3, "b", bias=False), nn.LeakyReLU(0.25)),
        *(form.SubMConv3d(6, 5, 3, indice_key="a"), trained_norm(5, affine=False), nn.Tanh()),
    )


@every_real_backend
@either_form
@pytest.mark.parametrize("has_duplicates", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sequential_fuses_by_itself(tensor, device, form, has_duplicates, mode):
    net, x = network(form).to(device), scattered(tensor, form)
    if has_duplicates:
        x.indices[-3:] = x.indices[0]
    assert "sparse_conv_fused" not in ops_run(lambda: net(x))
    expected = net(x).features
    with mode():
        assert ops_run(lambda: net(x)).count("sparse_conv_fused") == 4 - has_duplicates
        assert_matches(net(x).features, expected.detach(), slack=1e-5)


@every_real_backend
@either_form
@pytest.mark.parametrize("activation", [None, torch.relu, nn.LeakyReLU(-2), nn.GELU()])
@pytest.mark.parametrize("training", [False, True])
def test_a_residual_block(tensor, device, form, activation, training):
    conv, norm = form.SubMConv3d(6, 6, 3).to(device), trained_norm(6).to(device).train(training)
    x = scattered(tensor, form, channels=6)
    expected = (activation or nn.Identity())(norm(conv(x).features) + x.features)

    def block():
        return cvops.fused_sparse_conv(conv, x, norm, x.features, activation).features

    assert_matches(
        *(torch.autograd.grad(y.sin().sum(), x.features)[0] for y in (block(), expected))
    )
    with torch.no_grad():
        assert ("sparse_conv_fused" in ops_run(block)) != training
        assert_matches(block(), expected.detach(), slack=1e-5)


@every_real_backend
@torch.no_grad()
def test_a_residual_broadcasts_and_promotes_as_a_sum_does(tensor, device):
    conv, x = cvops.SubMConv3d(3, 3, 3).to(device), scattered(tensor)
    plain = conv(x).features
    assert_matches(cvops.fused_sparse_conv(conv, x, None, plain[0]).features, plain + plain[0])
    with torch.autocast(device, torch.bfloat16):
        assert cvops.fused_sparse_conv(conv, x, None, plain).features.dtype == torch.float32
        assert cvops.fused_sparse_conv(conv, x, None, plain.bfloat16()).features.itemsize == 2
    with pytest.raises(TypeError, match="residual is a SparseConvTensor"):
        cvops.fused_sparse_conv(conv, x, residual=x)


@every_real_backend
@torch.no_grad()
def test_a_relu_keeps_nan_and_clears_minus_infinity(tensor, device):
    sites = tensor([[0, 0, 0], [0, 3, 3], [0, 6, 6]], torch.int32)
    x = cvops.SparseConvTensor(tensor([[torch.nan], [-torch.inf], [torch.inf]]), sites, [7, 7], 1)
    net = cvops.SparseSequential(cvops.SubMConv2d(1, 1, 3), nn.ReLU()).to(device)
    nn.init.ones_(net[0].weight)
    assert net(x).features.nan_to_num(-1, 7).flatten().tolist() == [-1, 0, 7]


@every_real_backend
@either_form
@torch.no_grad()
def test_parameters_that_were_edited_unseen_count(tensor, device, form):
    """A moving average of a model is updated through `data`, which raises no version."""
    net = form.SparseSequential(form.SubMConv3d(3, 4, 3), trained_norm(4)).to(device)
    before = net(x := scattered(tensor, form)).features
    net[0].weight.data.neg_(), net[1].running_var.data.mul_(2)
    after = net(x).features
    assert not torch.allclose(before, after)
    assert_matches(after, net[1](net[0](x).features), slack=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("place", [0, 1, 2, "all"])
def test_hooks_are_still_called(place):
    net, seen = cvops.SparseSequential(cvops.SubMConv3d(3, 4, 3), trained_norm(4), nn.ReLU()), []
    everywhere = nn.modules.module.register_module_forward_hook
    register = everywhere if place == "all" else net[place].register_forward_hook
    with register(lambda module, *_: seen.append(module)):
        net(scattered(on_the_cpu))
    assert seen == ([*net, net] if place == "all" else [net[place]])


@torch.no_grad()
def test_forward_mode_derivatives_are_not_lost():
    net, x = cvops.SparseSequential(cvops.SubMConv3d(3, 4, 3), nn.ReLU()), scattered(on_the_cpu)
    with forward_ad.dual_level():
        x = x.replace_feature(forward_ad.make_dual(x.features, torch.ones_like(x.features)))
        got, expected = net(x).features, net[0](x).features.relu()
        assert_matches(*(forward_ad.unpack_dual(y).tangent for y in (got, expected)))
