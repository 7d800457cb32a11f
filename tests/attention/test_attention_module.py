import copy
import pickle

import pytest
import torch
from support import every_real_backend, every_real_device, running_on

from cvops import MultiScaleDeformableAttention, multi_scale_deformable_attn_pytorch

SHAPES, STARTS = torch.tensor([[6, 4], [3, 2]]), torch.tensor([0, 24])


def make_layer(**options):
    layer = MultiScaleDeformableAttention(16, 2, 2, 3, dropout=0.0, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def make_inputs(reference_shape=(2, 5, 2, 2), device="cpu"):
    inputs = {
        "query": torch.randn(2, 5, 16),
        "value": torch.randn(2, 30, 16),
        "query_pos": torch.randn(2, 5, 16),
        "key_padding_mask": torch.rand(2, 30) < 0.3,
        "reference_points": torch.rand(reference_shape),
        "spatial_shapes": SHAPES,
        "level_start_index": STARTS,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def by_the_formula(layer, query, value, query_pos, key_padding_mask, reference_points, **_):
    value = layer.value_proj(value) * ~key_padding_mask[..., None]
    offsets = layer.sampling_offsets(query + query_pos).view(2, 5, 2, 2, 3, 2)
    weights = layer.attention_weights(query + query_pos).view(2, 5, 2, 6).softmax(-1)
    references = reference_points[:, :, None, :, None]
    if references.shape[-1] == 2:
        scale = query.new_tensor([[[1 / 4, 1 / 6]], [[1 / 2, 1 / 3]]])
    else:
        scale = references[..., 2:] / 6
    attended = multi_scale_deformable_attn_pytorch(
        value.view(2, 30, 2, -1),
        SHAPES,
        references[..., :2] + offsets * scale,
        weights.view(2, 5, 2, 2, 3),
    )
    return layer.output_proj(attended) + query


@every_real_backend
@pytest.mark.parametrize("reference_shape", [(2, 5, 2, 2), (2, 5, 1, 2), (2, 5, 2, 4)])
@pytest.mark.parametrize("ratio", [1, 0.5])
def test_output_and_gradients(device, backend, reference_shape, ratio):
    layer = make_layer(batch_first=True, value_proj_ratio=ratio).to(device)
    inputs = make_inputs(reference_shape, device)
    leaves = [inputs["reference_points"].requires_grad_(), *layer.parameters()]
    with running_on(backend):
        actual = layer(**inputs)
    expected = by_the_formula(layer, **inputs)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(x.square().mean(), leaves) for x in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_sequence_first_is_the_default():
    layer, inputs = make_layer(), make_inputs()
    swapped = {name: inputs[name].transpose(0, 1) for name in ("query", "value", "query_pos")}
    torch.testing.assert_close(
        layer(**inputs | swapped).transpose(0, 1), by_the_formula(layer, **inputs)
    )


def test_defaults_are_taken_before_the_position_is_added():
    layer = make_layer(batch_first=True)
    query, position = torch.randn(2, 2, 30, 16)
    common = {"reference_points": torch.rand(2, 30, 2, 2), "spatial_shapes": SHAPES}
    assert torch.equal(
        layer(query, key="ignored", query_pos=position, key_pos=position, attn_mask=None, **common),
        layer(query + position, value=query, identity=query, level_start_index=STARTS, **common),
    )


def test_residual_is_a_deprecated_name_of_identity():
    layer, inputs, identity = make_layer(batch_first=True), make_inputs(), torch.randn(2, 5, 16)
    with pytest.warns(DeprecationWarning, match="pass identity"):
        assert torch.equal(layer(**inputs, residual=identity), layer(**inputs, identity=identity))


def test_state_dict_and_initial_weights():
    layer = MultiScaleDeformableAttention(32, 8, 2, 3, value_proj_ratio=0.5)
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "sampling_offsets.weight": (96, 32),
        "sampling_offsets.bias": (96,),
        "attention_weights.weight": (48, 32),
        "attention_weights.bias": (48,),
        "value_proj.weight": (16, 32),
        "value_proj.bias": (16,),
        "output_proj.weight": (32, 16),
        "output_proj.bias": (32,),
    }
    compass = torch.tensor([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    expected = (compass[:, None, None] * torch.tensor([[1.0], [2], [3]])).expand(8, 2, 3, 2)
    torch.testing.assert_close(layer.sampling_offsets.bias.view(8, 2, 3, 2), expected)
    nonzero = {name for name, x in layer.state_dict().items() if x.any()}
    assert nonzero == {"sampling_offsets.bias", "value_proj.weight", "output_proj.weight"}
    assert 0.9 < layer.value_proj.weight.abs().max() / (6 / 48) ** 0.5 <= 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_init_weights_keeps_the_parameters_and_their_dtype(dtype):
    layer = make_layer().to(dtype)
    bias = layer.sampling_offsets.bias
    layer.init_weights()
    assert layer.sampling_offsets.bias is bias
    assert bias.dtype == dtype
    assert bias[0] == 1


def test_one_channel_a_head():
    layer = MultiScaleDeformableAttention(embed_dims=3, num_levels=2, num_heads=3)
    levels = {"spatial_shapes": SHAPES, "level_start_index": STARTS}
    result = layer(
        torch.rand(5, 2, 3),
        value=torch.rand(30, 2, 3),
        reference_points=torch.rand(2, 5, 2, 2),
        **levels,
    )
    assert result.shape == (5, 2, 3)


def test_bad_sizes_at_construction():
    with pytest.raises(ValueError, match=r"embed_dims is 256; expected .* num_heads=7"):
        MultiScaleDeformableAttention(256, 7)
    with pytest.raises(ValueError, match="value_proj_ratio is 76"):
        MultiScaleDeformableAttention(256, 8, value_proj_ratio=0.3)
    with pytest.warns(UserWarning, match="power of 2"):
        MultiScaleDeformableAttention(48, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference_points": torch.rand(2, 5, 2, 3)}, r"\(2, 5, 2, 3\); expected .*2 or 4"),
        ({"reference_points": torch.rand(5, 2, 2, 2)}, "expected .N=2, Q=5"),
        ({"reference_points": None}, "are required"),
        ({"spatial_shapes": SHAPES + 1}, "add up to value's S=30"),
        ({"spatial_shapes": SHAPES[:1]}, "num_levels=2"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(ValueError, match=message):
        make_layer(batch_first=True)(**make_inputs() | change)


@pytest.mark.parametrize(("batch", "queries"), [(0, 5), (2, 0)])
def test_empty_inputs(batch, queries):
    result = make_layer(batch_first=True)(
        torch.zeros(batch, queries, 16),
        value=torch.zeros(batch, 30, 16),
        reference_points=torch.zeros(batch, queries, 2, 2),
        spatial_shapes=SHAPES,
    )
    assert result.shape == (batch, queries, 16)


@every_real_device
def test_a_16_bit_layer_does_not_round_its_locations(device):
    layer = MultiScaleDeformableAttention(1, 1, 1, 1, dropout=0.0, batch_first=True)
    torch.nn.init.ones_(layer.value_proj.weight)
    torch.nn.init.ones_(layer.output_proj.weight)
    impulse = torch.zeros(1, 1024, 1)
    impulse[0, 512:514] = 1
    # The layer looks one pixel right of 0.5, which is no bfloat16.
    result = layer.to(device, torch.bfloat16)(
        torch.zeros(1, 1, 1, dtype=torch.bfloat16, device=device),
        value=impulse.to(device, torch.bfloat16),
        reference_points=torch.full((1, 1, 1, 2), 0.5, dtype=torch.bfloat16, device=device),
        spatial_shapes=torch.tensor([[1, 1024]], device=device),
    )
    assert result.item() == 1


@every_real_device
def test_compiled_under_autocast(device, fresh_compiler):
    layer, inputs = make_layer(batch_first=True).to(device), make_inputs(device=device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(compiled(**inputs), layer(**inputs))


def test_pickle_and_deepcopy():
    layer, inputs = make_layer(batch_first=True), make_inputs()
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert torch.equal(twin(**inputs), layer(**inputs))


def test_arguments_that_it_could_only_ignore_are_refused():
    layer, query = make_layer(batch_first=True), torch.randn(2, 30, 16)
    common = {"reference_points": torch.rand(2, 30, 2, 2), "spatial_shapes": SHAPES}
    for name in "query_position", "attn_mask":
        with pytest.raises(TypeError, match=name):
            layer(query, **common, **{name: query})
    with pytest.raises(ValueError, match="init_cfg"):
        make_layer(init_cfg={"type": "Pretrained"})
