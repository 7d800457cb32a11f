import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from support import (
    ROOT,
    every_real_device,
    needs_torch,
)

from cvops.compat import transformers as hook
from cvops.testing import record_kernels
from cvops.testing.devices import backends_for

transformers = pytest.importorskip("transformers")

EXAMPLE = ROOT / "examples" / "deformable_detr.py"
SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 6,
}


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    hook.uninstall()


def backbone(config):
    stages = ["stage2", "stage3", "stage4"]
    return config(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, out_features=stages
    )


def deformable_detr():
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone(transformers.ResNetConfig), **SMALL
    )
    return transformers.DeformableDetrForObjectDetection(config), {}


def rt_detr():
    config = transformers.RTDetrConfig(
        backbone_config=backbone(transformers.RTDetrResNetConfig),
        encoder_in_channels=[16, 16, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        **SMALL,
    )
    return transformers.RTDetrForObjectDetection(config), {}


def grounding_dino():
    swin = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
    )
    text = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.GroundingDinoConfig(backbone_config=swin, text_config=text, **SMALL)
    return transformers.GroundingDinoForObjectDetection(config), {
        "input_ids": torch.tensor([[101, 4937, 1012, 102]] * 2)
    }


def rt_detr_v2(**options):
    sizes = {
        "encoder_in_channels": [16, 16, 32],
        "encoder_hidden_dim": 32,
        "decoder_in_channels": [32] * 3,
    }
    config = transformers.RTDetrV2Config(
        backbone_config=backbone(transformers.RTDetrResNetConfig), **sizes, **SMALL, **options
    )
    return transformers.RTDetrV2ForObjectDetection(config), {}


def d_fine():
    sizes = {
        "encoder_in_channels": [16, 16, 32],
        "encoder_hidden_dim": 32,
        "decoder_in_channels": [32] * 3,
    }
    config = transformers.DFineConfig(
        backbone_config=backbone(transformers.RTDetrResNetConfig),
        decoder_n_points=[3, 6, 2],
        **sizes,
        **SMALL,
    )
    return transformers.DFineForObjectDetection(config), {}


def mask2former():
    stages = [f"stage{i}" for i in range(1, 5)]
    swin = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_features=stages
    )
    widths = dict.fromkeys(
        [
            "feature_size",
            "mask_feature_size",
            "hidden_dim",
            "encoder_feedforward_dim",
            "dim_feedforward",
        ],
        32,
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=swin, encoder_layers=2, decoder_layers=2, num_queries=6, **widths
    )
    return transformers.Mask2FormerModel(config), {}


@every_real_device
@pytest.mark.parametrize(
    "make", [deformable_detr, rt_detr, grounding_dino, rt_detr_v2, d_fine, mask2former]
)
def test_a_built_model_gives_the_same_outputs_and_gradients(make, device, monkeypatch):
    if backends_for(device) == ["python"]:
        pytest.skip("transformers' own code runs where cvops has no native kernel")
    # A later convolution in TF32 would turn a last bit's difference into a thousandth.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = make()
    # Off the pixel centres, where rounding decides which cell's slope a point gets.
    offsets = [p for name, p in model.named_parameters() if "sampling_offsets" in name]
    for parameter in offsets:
        torch.nn.init.normal_(parameter, std=0.3)
    model.to(device).eval()
    inputs = {
        k: v.to(device) for k, v in (inputs | {"pixel_values": torch.randn(2, 3, 64, 96)}).items()
    }

    def run():
        with record_kernels() as calls:
            outputs = model(**inputs)
            hidden = outputs.get(
                "last_hidden_state", outputs.get("pixel_decoder_last_hidden_state")
            )
            gradients = torch.autograd.grad(hidden.sin().mean(), offsets)
        return calls, [hidden, *gradients]

    _, expected = run()
    assert any(type(model).__module__ in name for name in hook.install())
    calls, actual = run()
    assert len(calls) == len(offsets)  # a weight and a bias, a forward and a backward pass
    assert {call.backend for call in calls} == {backends_for(device)[0]}
    torch.testing.assert_close(actual, expected)
    hook.uninstall()
    assert run()[0] == []


def test_discrete_sampling_stays_with_transformers():
    model, images = rt_detr_v2(decoder_method="discrete")[0].eval(), torch.randn(1, 3, 64, 96)
    expected = model(images).logits
    hook.install()
    with record_kernels() as calls:
        assert torch.equal(model(images).logits, expected)
    assert not calls


def test_a_model_that_holds_the_function_still_pickles():
    hook.install()
    model = pickle.loads(pickle.dumps(d_fine()[0].model.decoder.layers[0].encoder_attn))
    assert "_cvops_attend" in model.ms_deformable_attn_core.__code__.co_names


def test_install_before_transformers_is_imported(run_python):
    run_python("""
        import sys
        from cvops.compat.transformers import install
        assert install() == [] and "transformers" not in sys.modules
        from transformers.models.rt_detr import modeling_rt_detr as module
        assert f"{module.__name__}.MultiScaleDeformableAttention.forward" in install()
    """)


def test_every_copy_in_the_installed_transformers_is_known():
    hook.install()
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    pattern = rb"\nclass (MultiScaleDeformableAttention)\(|\ndef (multi_scale_deformable_\w+)"
    copies = [(file, b"".join(x)) for file in files for x in re.findall(pattern, file.read_bytes())]
    assert len(copies) >= 3
    for file, name in copies:
        module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
        assert any(x.startswith(f"{module.__name__}.{name.decode()}") for x in hook.install())


def test_an_edited_class_is_left_alone(tmp_path, monkeypatch):
    module = ModuleType("transformers.models.future.modeling_future")
    module.__file__ = str(tmp_path / "modeling_future.py")
    source = inspect.getsource(deformable_detr_layer().attn.forward.__func__)
    source = "class MultiScaleDeformableAttention:\n" + source.replace('"zeros"', '"border"')
    Path(module.__file__).write_text(source)
    exec(f"from __future__ import annotations\n{source}", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert not any(module.__name__ in name for name in hook.install())


def deformable_detr_layer():
    from transformers.models.deformable_detr import modeling_deformable_detr as module

    config = transformers.DeformableDetrConfig(
        backbone_config=backbone(transformers.ResNetConfig), num_feature_levels=2, **SMALL
    )
    return module.DeformableDetrMultiscaleDeformableAttention(config, 4, 3)


def mask2former_layer():
    from transformers.models.mask2former import modeling_mask2former as module

    return module.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention(32, 4, 2, 3)


def oneformer_layer():
    from transformers.models.oneformer import modeling_oneformer as module

    return module.OneFormerPixelDecoderEncoderMultiscaleDeformableAttention(32, 4, 2, 3)


def layer_arguments(layer, coordinates=2):
    sizes = [(5, 4), (2, 3)]
    arguments = {
        "hidden_states": torch.randn(2, 7, 32),
        "attention_mask": torch.rand(2, 26) < 0.7,
        "encoder_hidden_states": torch.randn(2, 26, 32),
        "position_embeddings": torch.randn(2, 7, 32),
        "reference_points": torch.rand(2, 7, 2 if coordinates == 2 else 1, coordinates),
        "spatial_shapes": torch.tensor(sizes),
        "spatial_shapes_list": sizes,
    }
    return {k: v for k, v in arguments.items() if k in inspect.signature(layer.forward).parameters}


def test_oneformers_layer_needs_no_list_of_sizes():
    arguments = layer_arguments(layer := oneformer_layer())
    expected = layer(**arguments)
    arguments.pop("spatial_shapes_list", None)
    hook.install()
    with record_kernels() as calls:
        torch.testing.assert_close(layer(**arguments), expected)
    hook.uninstall()
    assert [call.op for call in calls] == ["fused_ms_deform_attn"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("coordinates", "learnt"), [(2, False), (4, False), (4, True)])
@pytest.mark.parametrize("make", [deformable_detr_layer, mask2former_layer, oneformer_layer])
def test_a_layer_is_fused_unless_it_learns_its_references(make, coordinates, learnt, autocast):
    layer = make()
    arguments = layer_arguments(layer, coordinates)
    leaves = [*layer.parameters(), *[arguments["reference_points"].requires_grad_(learnt)] * learnt]

    def run():
        with record_kernels() as calls, torch.autocast("cpu", enabled=autocast):
            output, weights = layer(**arguments)
        # In 16 bits the original rounds its locations, some of them into another pixel's slope.
        loss = output.sin().sum() + weights.square().sum()
        return calls, [output, weights, *([] if autocast else torch.autograd.grad(loss, leaves))]

    _, expected = run()
    hook.install()
    calls, actual = run()
    op = "ms_deform_attn" if learnt else "fused_ms_deform_attn"
    assert (calls[0].op, calls[0].backend) == (op, "cpu")
    for ours, theirs in zip(actual, expected):
        tolerance = torch.finfo(theirs.dtype).eps * (4 if autocast else 64) * theirs.abs().max()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance.item())


def test_a_hook_still_sees_the_sampling_locations():
    layer, seen = deformable_detr_layer(), []
    layer.attn.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[4].shape))
    hook.install()
    with record_kernels() as calls:
        layer(**layer_arguments(layer))
    assert (seen, [call.op for call in calls]) == ([(2, 7, 4, 2, 3, 2)], ["ms_deform_attn"])


@pytest.mark.parametrize("make", [deformable_detr_layer, mask2former_layer])
def test_an_exported_layer_needs_no_cvops(make):
    layer = make()
    hook.install()
    graph = str(torch.export.export(layer, (), layer_arguments(layer)).graph)
    assert "grid_sampler" in graph and "cvops" not in graph


@pytest.mark.slow
@pytest.mark.parametrize("make", [deformable_detr_layer, mask2former_layer])
def test_a_compiled_layer_is_fused_in_one_graph(make):
    layer = make()
    arguments = layer_arguments(layer)
    expected = layer(**arguments)
    hook.install()
    with record_kernels() as calls:
        actual = torch.compile(layer, fullgraph=True, backend="aot_eager")(**arguments)
    assert [call.op for call in calls] == ["fused_ms_deform_attn"]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("from_checkpoint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_example(run_python, tmp_path, from_checkpoint):
    arguments = [EXAMPLE, "--size", 96, "--repeats", 1, "--device", "cpu"]
    if from_checkpoint:
        deformable_detr()[0].save_pretrained(tmp_path / "checkpoint")
        arguments += [tmp_path / "checkpoint", "--threshold", 0, "--train"]
    lines = run_python(arguments).stdout.splitlines()
    assert any(line.startswith("training step: ") for line in lines) == from_checkpoint
    assert ("weights are random" in lines[0]) != from_checkpoint
    assert any("(cpu backend)" in line for line in lines)
    differences = [float(line.split()[-1]) for line in lines if "largest difference" in line]
    assert max(differences) < 1e-4
    assert (tmp_path / "detections.png").stat().st_size > 0


@pytest.mark.slow
@needs_torch("2.9", "ONNX has no dynamo exporter")
def test_the_example_in_onnxruntime(run_python, tmp_path):
    pytest.importorskip("onnxruntime")
    deformable_detr()[0].save_pretrained(tmp_path / "checkpoint")
    arguments = [EXAMPLE, tmp_path / "checkpoint", "--size", 96, "--repeats", 1, "--device", "cpu"]
    lines = run_python([*arguments, "--onnx"]).stdout.splitlines()
    differences = [float(line.split()[-1]) for line in lines if line.startswith("onnxruntime")]
    assert len(differences) == 2 and max(differences) < 1e-4
