import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend, running_on
from torch import nn

import cvops
from cvops.compat import dcnv2
from cvops.testing import assert_matches

MMCV_PACKS = [cvops.DeformConv2dPack, cvops.ModulatedDeformConv2dPack]
PACKS = [
    *MMCV_PACKS,
    dcnv2.DeformConv2dPack,
    dcnv2.ModulatedDeformConv2dPack,
    dcnv2.DeformConv3dPack,
]
every_pack = pytest.mark.parametrize(
    "kind", PACKS, ids=lambda kind: f"{kind.__module__}.{kind.__name__}"
)


def input_for(layer, images=2):
    return torch.randn(images, layer.in_channels, *(5, 7, 6)[-layer.rank :])


def trained(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2)
    return layer


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (cvops.DeformConv2d, {}),
        (cvops.ModulatedDeformConv2d, {"bias": (6,)}),
        (cvops.DeformConv2dPack, {"conv_offset.weight": (36, 4, 3, 3), "conv_offset.bias": (36,)}),
        (
            cvops.ModulatedDeformConv2dPack,
            {"bias": (6,), "conv_offset.weight": (54, 4, 3, 3), "conv_offset.bias": (54,)},
        ),
        (cvops.DeformConv3d, {"weight": (6, 2, 3, 3, 3)}),
        (dcnv2.DeformConv2d, {"bias": (6,)}),
        (
            dcnv2.ModulatedDeformConv2dPack,
            {
                "bias": (6,),
                "conv_offset_mask.weight": (54, 4, 3, 3),
                "conv_offset_mask.bias": (54,),
            },
        ),
        (
            dcnv2.DeformConv3dPack,
            {
                "weight": (6, 2, 3, 3, 3),
                "bias": (6,),
                "conv_offset.weight": (162, 4, 3, 3, 3),
                "conv_offset.bias": (162,),
            },
        ),
    ],
)
def test_stored_keys(kind, shapes):
    stored = kind(4, 6, 3, 1, 1, 1, 2, 2).state_dict()
    assert {key: x.shape for key, x in stored.items()} == {"weight": (6, 2, 3, 3), **shapes}


@pytest.mark.parametrize(
    ("kind", "bound"),
    [
        (cvops.DeformConv2d, math.sqrt(6 / (9 * 16))),
        (cvops.ModulatedDeformConv2d, 1 / math.sqrt(9 * 32)),
        (dcnv2.DeformConv2d, 1 / math.sqrt(9 * 16)),
    ],
)
def test_initial_weights(kind, bound):
    assert 0.99 * bound < kind(32, 32, 3, 1, 1, groups=2).weight.abs().max() <= bound


def test_attributes_and_the_old_keyword():
    with pytest.warns(DeprecationWarning, match="deformable_groups is now deform_groups"):
        layer = cvops.DeformConv2dPack(4, 6, (1, 3), stride=2, deformable_groups=2)
    assert (layer.kernel_size, layer.stride, layer.padding) == ((1, 3), (2, 2), (0, 0))
    assert (layer.deform_groups, layer.transposed, layer.output_padding) == (2, False, (0,))
    assert "deform_groups=2" in repr(layer)


@pytest.mark.parametrize("error", [AssertionError, ValueError])
def test_the_plain_form_refuses_a_bias(error):
    with pytest.raises(error, match="DeformConv2d: bias is True; expected False"):
        cvops.DeformConv2d(4, 4, 3, bias=True)
    with pytest.raises(error, match="deform_conv2d: bias is a tensor"):
        cvops.deform_conv2d(*[torch.ones(1, 1, 1, 1)] * 3, bias=torch.zeros(2))


@pytest.mark.parametrize("kind", [cvops.DeformConv2d, dcnv2.DeformConv3d])
def test_groups_must_divide_the_channels(kind):
    with pytest.raises(ValueError, match=r"groups is 4; expected .* of out_channels=6"):
        kind(4, 6, 3, 1, 1, groups=4)


@every_pack
def test_a_new_dilated_pack_is_an_ordinary_convolution(kind):
    layer = kind(4, 6, 3, 1, 2, 2, 2, 2)
    input, gain = input_for(layer), 0.5 if "Modulated" in kind.__name__ else 1
    convolve = F.conv2d if layer.rank == 2 else F.conv3d
    assert layer(input).shape[2:] == input.shape[2:]
    assert_matches(layer(input), convolve(input, layer.weight * gain, layer.bias, 1, 2, 2, 2))


@pytest.mark.parametrize("kind", [cvops.ModulatedDeformConv2dPack, dcnv2.ModulatedDeformConv2dPack])
def test_modulated_packs_predict_offsets_in_order_and_then_the_mask(kind):
    layer = trained(kind(4, 6, 3, 2, 1, 1, 1, 2))
    input = input_for(layer)
    offset, logit = next(layer.children())(input).split([36, 18], 1)
    tensors = input, offset, logit.sigmoid(), layer.weight, layer.bias
    assert_matches(layer(input), cvops.modulated_deform_conv2d(*tensors, 2, 1, 1, 1, 2))


def test_packs_reset_their_offset_layers():
    plain, modulated = (trained(kind(4, 4, 3)) for kind in MMCV_PACKS)
    plain.init_offset()
    modulated.init_weights()
    zeroed = [*plain.conv_offset.parameters(), *modulated.conv_offset.parameters(), modulated.bias]
    assert not any(x.any() for x in zeroed)


def test_the_3d_pack_masks_axes_and_takes_its_own_offset_kernel():
    layer = trained(
        dcnv2.DeformConv3dPack(
            2, 2, 3, 1, 1, lr_mult=0.5, dim_mask=(0, 1, 2), offset_kernel_size=(1, 3, 5)
        )
    )
    input = input_for(layer)
    assert (layer.conv_offset.padding, layer.conv_offset.lr_mult) == ((0, 1, 2), 0.5)
    offset = layer.conv_offset(input) * torch.tensor([0, 1, 2]).repeat(27).view(-1, 1, 1, 1)
    plain = cvops.DeformConv3d(2, 2, 3, padding=1, bias=True)
    plain.weight, plain.bias = layer.weight, layer.bias
    assert_matches(layer(input), plain(input, offset))


@pytest.mark.parametrize("kind", PACKS[2:])
def test_a_frozen_bias_starts_at_zero_and_is_always_added(kind):
    layer = kind(2, 3, 3, 1, 1, bias=False)
    assert not layer.bias.any()
    assert not layer.bias.requires_grad
    layer.load_state_dict({**layer.state_dict(), "bias": torch.full((3,), 7.0)})
    assert (layer(input_for(layer) * 0) == 7).all()


@every_real_backend
@every_pack
@pytest.mark.parametrize("images", [2, 0])
def test_packs_train_under_autocast(device, backend, kind, images):
    layer = trained(kind(4, 6, 3, 1, 1)).to(device)
    with running_on(backend), torch.autocast(device, torch.bfloat16):
        result = layer(input_for(layer, images).to(device))
    result.sum().backward()
    assert result.dtype == torch.bfloat16
    assert all(bool(x.grad.any()) == bool(images) for x in layer.parameters())


@every_pack
def test_packs_compile_whole_and_pickle(kind, fresh_compiler):
    layer = trained(kind(4, 6, 3, 1, 1))
    input = input_for(layer)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for same in compiled, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert_matches(same(input), layer(input))


def old_checkpoint(kind):
    model = nn.ModuleDict({"a": nn.ModuleDict({"conv2": trained(kind(2, 2, 3))})})
    new = model.state_dict()
    return model, new, {key.replace(".conv_offset", "_offset"): x for key, x in new.items()}


@pytest.mark.parametrize("kind", MMCV_PACKS)
def test_old_keys_are_converted(kind, recwarn, caplog):
    model, new, old = old_checkpoint(kind)
    converted = cvops.convert_old_dcn_keys(model, old)
    assert "a.conv2_offset.weight" in old
    torch.testing.assert_close(converted, dict(new))
    model.load_state_dict(converted, strict=True)
    assert cvops.convert_old_dcn_keys(model, new)._metadata["a.conv2"]["version"] == 2
    assert not recwarn.list
    assert not caplog.records


@pytest.mark.parametrize("kind", MMCV_PACKS)
def test_old_keys_stay_if_the_new_exist_or_the_version_is_current(kind):
    model, new, old = old_checkpoint(kind)
    assert cvops.convert_old_dcn_keys(model, {**old, **new}).keys() == {**old, **new}.keys()
    new.clear()
    new.update(old)
    assert cvops.convert_old_dcn_keys(model, new).keys() == old.keys()


@pytest.mark.parametrize("kind", MMCV_PACKS)
def test_a_loader_that_shows_a_pack_every_key_needs_no_conversion(kind):
    model, new, old = old_checkpoint(kind)
    missing, unexpected, errors = [], [], []
    for name, module in model.named_modules():  # as mmcv 1's loader does
        prefix = f"{name}.".lstrip(".")
        module._load_from_state_dict(old, prefix, {}, True, missing, unexpected, errors)
    assert missing == unexpected == errors == []
    assert old.keys() == new.keys()


@pytest.mark.parametrize("kind", MMCV_PACKS)
@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_torchs_loader_needs_no_conversion(kind, copied):
    _, new, old = old_checkpoint(kind)
    model = copied(old_checkpoint(kind)[0])
    model.load_state_dict(old, strict=True)
    torch.testing.assert_close(model.state_dict(), new)
    assert "a.conv2_offset.weight" in old


@pytest.mark.parametrize("kind", MMCV_PACKS)
def test_packs_install_no_hook_on_the_process_or_on_their_parent(kind):
    model, _, old = old_checkpoint(kind)
    model.load_state_dict(old)
    assert not nn.modules.module._global_module_registration_hooks
    assert not any(each._load_state_dict_pre_hooks for each in model.modules())


@pytest.mark.parametrize("kind", MMCV_PACKS)
@pytest.mark.parametrize("assign", [False, True])
def test_each_of_several_packs_gets_its_own_old_keys(kind, assign):
    def build():
        inner = nn.Sequential(trained(kind(2, 2, 3)))
        inner.insert(0, trained(kind(2, 2, 3)))
        return nn.Sequential(trained(kind(2, 2, 3)), inner)

    new, model = build().state_dict(), build()
    old = {key.replace(".conv_offset", "_offset"): x for key, x in new.items()}
    result = model.load_state_dict({**old, "stray": torch.zeros(1)}, strict=False, assign=assign)
    assert (result.missing_keys, result.unexpected_keys) == ([], ["stray"])
    torch.testing.assert_close(model.state_dict(), new, rtol=0, atol=0)


def test_old_keys_are_read_as_the_parents_own_hooks_left_them():
    def double(state_dict, prefix, *_):
        state_dict.update({key: 2 * x for key, x in state_dict.items()})

    _, new, old = old_checkpoint(cvops.DeformConv2dPack)
    model = old_checkpoint(cvops.DeformConv2dPack)[0]
    model["a"]._register_load_state_dict_pre_hook(double)
    model.load_state_dict(old)
    torch.testing.assert_close(dict(model.state_dict()), {key: 2 * x for key, x in new.items()})


def test_old_keys_that_a_loader_keeps_out_of_reach_are_an_error():
    def load(pack):
        errors = []
        pack._load_from_state_dict({}, "a.conv2.", {}, True, [], ["a.conv2_offset.bias"], errors)
        return errors

    # This frame has a checkpoint with that key, which the loader was not given.
    model, _, old = old_checkpoint(cvops.DeformConv2dPack)
    assert "a.conv2_offset.bias" in old
    (error,) = load(model["a"]["conv2"])
    assert "convert_old_dcn_keys" in error


def test_a_sibling_with_the_old_name_keeps_its_keys():
    model = nn.ModuleDict(
        {"conv2": cvops.DeformConv2dPack(1, 1, 1), "conv2_offset": nn.Linear(1, 1)}
    )
    stored = {key: x for key, x in model.state_dict().items() if "conv_offset" not in key}
    assert model.load_state_dict(stored, strict=False).missing_keys == [
        "conv2.conv_offset.weight",
        "conv2.conv_offset.bias",
    ]


def test_names_are_in_mmcvs_modules():
    from cvops.deform_conv import DeformConv2dFunction
    from cvops.modulated_deform_conv import ModulatedDeformConv2dFunction

    assert DeformConv2dFunction.apply is cvops.deform_conv2d
    assert ModulatedDeformConv2dFunction.apply is cvops.modulated_deform_conv2d


def test_a_padding_given_by_name_is_refused():
    with pytest.raises(ValueError, match="a size is 'same'; expected an integer"):
        cvops.ModulatedDeformConv2dPack(3, 4, 3, padding="same")
