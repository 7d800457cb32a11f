"""The RoI layers: their arguments, stored keys, and the gradient checks that users run on them."""

import importlib
import math

import pytest
import torch
from support import every_real_backend, running_on, skip_without
from torch.autograd import gradcheck

import cvops
from cvops import (
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
    RoIAlign,
    RoIAlignRotated,
    RoIPool,
    deform_roi_pool,
    roi_align,
)
from cvops.compat.dcnv2 import DeformRoIPooling, DeformRoIPoolingPack, _DeformRoIPooling
from cvops.testing import assert_matches

ROIS = torch.tensor([[0, 0.4, 0.3, 3.3, 2.6], [1, -1.2, 1.1, 2.5, 5.3]])
PACKS = {
    "plain": lambda: DeformRoIPoolPack((2, 3), 4, 8, 0.5, 2, 0.2),
    "modulated": lambda: ModulatedDeformRoIPoolPack((2, 3), 4, 8, 0.5, 2, 0.2),
    "dcnv2": lambda: DeformRoIPoolingPack(0.5, 2, 4, False, trans_std=0.2, deform_fc_dim=8),
}
every_pack = pytest.mark.parametrize("make", PACKS.values(), ids=PACKS.keys())


def trained(layer):
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


@every_real_backend
@pytest.mark.parametrize("rotated", [False, True])
def test_gradcheck_of_the_aligners(device, backend, rotated):
    skip_without(torch.float64, device)
    layer = (RoIAlignRotated if rotated else RoIAlign)((2, 2), 1.0, 2)
    rois = torch.tensor([[0, 2, 1.5, 3, 2, math.pi / 5], [1, 0, 3, 2, 4, -1]]) if rotated else ROIS
    input = torch.randn(2, 2, 4, 4).double().to(device).requires_grad_()
    with running_on(backend):
        assert gradcheck(layer, (input, rois.double().to(device)), eps=1e-5, atol=1e-5)


@every_real_backend
@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
@pytest.mark.parametrize(
    "make", [lambda: RoIPool((2, 2)), lambda: ModulatedDeformRoIPoolPack((2, 2), 2, 8)]
)
def test_gradcheck_in_float32(device, backend, make):
    apart = torch.randperm(64).view(2, 2, 4, 4) / 10  # so that no step changes a maximum's winner
    with running_on(backend):
        inputs = apart.to(device).requires_grad_(), ROIS.to(device)
        assert gradcheck(make().to(device), inputs, eps=1e-2, atol=1e-2)


@every_real_backend
@pytest.mark.filterwarnings("ignore:Input #. requires gradient and is not a double")
@pytest.mark.parametrize(("trans_std", "dtype"), [(0.0, torch.float32), (0.1, torch.float64)])
def test_gradcheck_of_position_sensitive_pooling(device, backend, trans_std, dtype):
    """A step of 1e-4 moves a sample by only 100 ulps of float32, too few to show its slope."""
    skip_without(dtype, device)
    input = (torch.randn(2, 3, 5, 5) * 0.01).to(device, dtype).requires_grad_()
    rois = torch.tensor([[0.0, -4, 3, 11, 26], [1, 9, 8, 24, 15]], device=device)
    offset = torch.full((2, 2, 3, 3), 0.11, dtype=dtype, device=device, requires_grad=True)
    options = 1 / 4, 3, 3, False, 1, 3, 4, trans_std
    with running_on(backend):
        assert gradcheck(_DeformRoIPooling, (input, rois, offset, *options), eps=1e-4)


def test_layers_pass_every_option_on():
    input, offset = torch.randn(2, 8, 6, 6), torch.randn(2, 2, 3, 3)
    turned = torch.cat([ROIS, torch.ones(2, 1)], 1)
    for layer, function, tensors, options in [
        (RoIAlign, cvops.RoIAlignFunction.apply, [ROIS], ((2, 3), 0.7, 3, "max", False)),
        (RoIAlignRotated, cvops.RoIAlignRotatedFunction.apply, [turned], (2, 0.7, 3, False, True)),
        (RoIPool, cvops.RoIPoolFunction.apply, [ROIS], ([2, 3], 0.7)),
        (DeformRoIPool, cvops.DeformRoIPoolFunction.apply, [ROIS, offset], (3, 0.7, 3, 0.3)),
        (DeformRoIPooling, _DeformRoIPooling, [ROIS, offset], (0.7, 4, 2, False, 2, 3, 3, 0.3)),
    ]:
        assert torch.equal(layer(*options)(input, *tensors), function(input, *tensors, *options))


def test_use_torchvision_keeps_the_pool_mode():
    input, layer = torch.randn(2, 3, 6, 6), RoIAlign(2, pool_mode="max", use_torchvision=True)
    assert torch.equal(layer(input, ROIS), roi_align(input, ROIS, 2, pool_mode="max"))


@pytest.mark.parametrize("layer", [RoIAlign, RoIAlignRotated])
def test_old_keywords(layer):
    with pytest.warns(DeprecationWarning, match="is now"):
        made = layer(out_size=3, spatial_scale=1, sample_num=2)
    assert (made.output_size, made.sampling_ratio) == ((3, 3), 2)
    assert "output_size=(3, 3), spatial_scale=1.0, sampling_ratio=2" in repr(made)
    with pytest.raises(ValueError, match="both out_size and output_size"):
        layer(out_size=3, output_size=3, spatial_scale=1)


@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated", "roi_pool", "deform_roi_pool"])
def test_a_name_is_both_a_function_and_a_module_as_in_mmcv(name):
    assert getattr(importlib.import_module(f"cvops.{name}"), name) is getattr(cvops, name)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("plain", {"offset_fc.0": (8, 24), "offset_fc.2": (8, 8), "offset_fc.4": (12, 8)}),
        (
            "modulated",
            {"offset_fc.0": (8, 24), "offset_fc.2": (8, 8), "offset_fc.4": (12, 8)}
            | {"mask_fc.0": (8, 24), "mask_fc.2": (6, 8)},
        ),
        (
            "dcnv2",
            {"offset_mask_fc.0": (8, 16), "offset_mask_fc.2": (8, 8), "offset_mask_fc.4": (12, 8)},
        ),
    ],
)
def test_stored_keys(kind, weights):
    expected = {f"{name}.weight": shape for name, shape in weights.items()}
    expected |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    assert {key: x.shape for key, x in PACKS[kind]().state_dict().items()} == expected


def test_new_packs_move_nothing():
    input = torch.randn(2, 4, 6, 6)
    aligned = roi_align(input, ROIS, (2, 3), 0.5, 2)
    assert_matches(PACKS["plain"]()(input, ROIS), aligned)
    assert_matches(PACKS["modulated"]()(input, ROIS), aligned / 2)
    unmoved = DeformRoIPoolingPack(0.5, 2, 4, no_trans=True)
    assert not unmoved.state_dict()
    assert_matches(PACKS["dcnv2"]()(input, ROIS), unmoved(input, ROIS) / 2)


def test_trained_packs_pool_predict_and_pool_again():
    input, pack = torch.randn(2, 4, 6, 6), trained(PACKS["modulated"]())
    features = roi_align(input, ROIS, (2, 3), 0.5, 2).flatten(1)
    offset, mask = pack.offset_fc(features).view(2, 2, 2, 3), pack.mask_fc[:3](features).sigmoid()
    expected = deform_roi_pool(input, ROIS, offset, (2, 3), 0.5, 2, 0.2) * mask.view(2, 1, 2, 3)
    assert_matches(pack(input, ROIS), expected)

    pack = trained(PACKS["dcnv2"]())
    features = _DeformRoIPooling(input, ROIS, None, 0.5, 2, 4, True).flatten(1)
    predicted = pack.offset_mask_fc(features).view(2, 3, 2, 2)
    moved = _DeformRoIPooling(input, ROIS, predicted[:, :2], 0.5, 2, 4, False, trans_std=0.2)
    assert_matches(pack(input, ROIS), moved * predicted[:, 2:].sigmoid())


@every_real_backend
@every_pack
def test_with_no_boxes_every_parameter_gets_zeros(device, backend, make):
    pack, input = make().to(device), torch.randn(2, 4, 6, 6, device=device, requires_grad=True)
    with running_on(backend):
        result = pack(input, ROIS[:0].to(device))
        gradients = torch.autograd.grad(result.sum(), [input, *pack.parameters()])
    assert result.shape[:3] == (0, 4, 2)
    assert not any(gradient.any() for gradient in gradients)


@every_real_backend
@every_pack
def test_packs_train_under_autocast(device, backend, make):
    pack, input = trained(make()).to(device), torch.randn(2, 4, 6, 6, device=device)
    with running_on(backend), torch.autocast(device, torch.bfloat16):
        result = pack(input, ROIS.to(device))
    gradients = torch.autograd.grad(result.sum(), list(pack.parameters()))
    assert result.dtype == torch.float32
    assert all(gradient.any() and gradient.isfinite().all() for gradient in gradients)


@every_pack
def test_packs_compile_whole(make, fresh_compiler):
    pack, input = trained(make()), torch.randn(2, 4, 6, 6)
    compiled = torch.compile(pack, backend="aot_eager", fullgraph=True)
    assert_matches(compiled(input, ROIS), pack(input, ROIS))


def test_packs_refuse_sizes_that_do_not_fit():
    with pytest.raises(ValueError, match="input has 5 channels; expected output_channels=4"):
        PACKS["plain"]()(torch.ones(2, 5, 6, 6), ROIS)
    with pytest.raises(ValueError, match="part_size is 3; expected pooled_size=2"):
        DeformRoIPoolingPack(1.0, 2, 4, False, part_size=3)
