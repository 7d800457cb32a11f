"""A project's Python around its extension: it is replaced if it is known, and otherwise stays."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_match, every_real_device

from cvops.compat import adapters
from cvops.compat._adapters.images import attention, dcn, detectron2, stylegan
from cvops.testing import assert_matches, record_kernels

IMPORTS = "import torch, torch.nn.functional as F\nfrom torch.utils.cpp_extension import load\n"
BIAS_ACT = """
    activation_funcs = {"relu": {"func": F.relu, "def_alpha": 0, "def_gain": 1}}
    def _init(): raise OSError("no nvcc")
    def bias_act(x, b=None, dim=1, act="linear", alpha=None, gain=None, clamp=None, impl="cuda"):
        return "theirs"
"""
UPFIRDN2D = """
    def upfirdn2d(x, f, up=1, down=1, padding=0, flip_filter=False, gain=1, impl="cuda"):
        return "theirs"
"""
# Each module has its source, the adapter's fingerprints, what they cover, and a call that gives 1.
WRAPPERS = {
    "op.fused_act": (
        """
        fused = load("fused", sources=[])
        def fused_leaky_relu(input, bias=None, negative_slope=0.2, scale=2**0.5): return "theirs"
        """,
        stylegan._ROSINALITYS["fused_leaky_relu"],
        ["fused_leaky_relu"],
        lambda module, x: module.fused_leaky_relu(x, scale=1),
    ),
    "op.upfirdn2d": (
        """
        built = load("upfirdn2d", sources=[])
        def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)): return "theirs"
        """,
        stylegan._ROSINALITYS["upfirdn2d"],
        ["upfirdn2d"],
        lambda module, x: module.upfirdn2d(x, x[0, 0], pad=(0, 0)),
    ),
    "basicsr.ops.dcn.deform_conv": (
        """
        from . import deform_conv_ext
        class Convolve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, input, offset, weight): return "theirs"
        deform_conv = Convolve.apply
        """,
        dcn._KNOWN["deform_conv"],
        ["deform_conv"],
        lambda module, x: module.deform_conv(x, x.new_zeros(1, 2, 1, 1), x),
    ),
    "detectron2.layers.deform_conv": (
        "from detectron2 import _C\ndef modulated_deform_conv(*args): return 'theirs'",
        detectron2._KNOWN_FUNCTIONS["modulated_deform_conv"],
        ["modulated_deform_conv"],
        lambda module, x: module.modulated_deform_conv(x, x.new_zeros(1, 2, 1, 1), x, x),
    ),
    "torch_utils.ops.bias_act": (
        BIAS_ACT,
        stylegan._NVIDIAS["bias_act"],
        ["bias_act", "activation_funcs"],
        lambda module, x: module.bias_act(x=x, b=None, act="relu"),
    ),
    "torch_utils.ops.upfirdn2d": (
        UPFIRDN2D,
        stylegan._NVIDIAS["upfirdn2d"],
        ["upfirdn2d"],
        lambda module, x: module.upfirdn2d(x=x, f=None, impl="cuda"),
    ),
    "groundingdino.models.GroundingDINO.ms_deform_attn": (
        "def multi_scale_deformable_attn_pytorch(*args): return 'theirs'",
        attention._KNOWN,
        ["multi_scale_deformable_attn_pytorch"],
        lambda module, x: module.multi_scale_deformable_attn_pytorch(
            x, torch.tensor([[1, 1]]), x.new_full((1, 1, 1, 1, 1, 2), 0.5), x[None]
        ),
    ),
}


def import_known(project, name):
    text, known, names, _ = WRAPPERS[name]
    project.trust(known, project.write(name, IMPORTS, text), names, ["_init"])
    return importlib.import_module(name)


@every_real_device
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_known_wrapper_that_avoids_its_kernel_gets_cvops(project, device, name):
    module, one = import_known(project, name), torch.ones(1, 1, 1, 1, device=device)
    with record_kernels() as calls:
        assert WRAPPERS[name][-1](module, one).item() == 1
    assert [each.backend for each in calls] == [device]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_that_only_has_the_name_and_the_arguments_stays(project, name):
    text, *_, call = WRAPPERS[name]
    project.write(name, IMPORTS, text)
    assert call(importlib.import_module(name), torch.ones(1, 1, 1, 1)) == "theirs"
    assert name in dict(project.declined())


def test_a_wrappers_own_defaults_survive_over_cvops_kernel(project):
    source = """
        fused = load("fused", sources=[])
        def fused_leaky_relu(input, bias=None, negative_slope=0.1, scale=1.0):
            return fused.fused_bias_act(input, bias, bias[:0], 3, 0, negative_slope, scale)
    """
    project.write("fused_act", IMPORTS, source)
    with record_kernels() as calls:
        found = importlib.import_module("fused_act").fused_leaky_relu(-torch.eye(1), torch.zeros(1))
    assert found.item() == pytest.approx(-0.1) and [call.op for call in calls] == ["bias_act"]


def test_a_wrappers_own_padding_survives_over_cvops_kernel(project):
    source = """
        built = load("upfirdn2d", sources=[])
        def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)):
            padded = F.pad(input, pad * 2, "replicate").movedim(1, -1)
            return built.upfirdn2d(padded, kernel, up, up, down, down, 0, 0, 0, 0).movedim(-1, 1)
    """
    project.write("upfirdn2d", IMPORTS, source)
    upfirdn2d = importlib.import_module("upfirdn2d").upfirdn2d
    with record_kernels() as calls:
        found = upfirdn2d(torch.ones(1, 1, 2, 2), torch.ones(3, 3), pad=(1, 1))
    assert found.unique().tolist() == [9] and [call.op for call in calls] == ["upfirdn2d"]


def test_activations_that_a_program_changes_later_survive(project):
    module, x = import_known(project, "torch_utils.ops.bias_act"), torch.ones(1, 1)
    module.activation_funcs["relu"]["def_gain"] = 5
    assert module.bias_act(x, act="relu").item() == 5
    module.activation_funcs["relu"]["func"] = F.gelu
    module.activation_funcs["tanh"] = module.activation_funcs["gelu"] = {"func": F.gelu}
    assert {module.bias_act(x, act=act) for act in ("relu", "tanh", "gelu")} == {"theirs"}


def test_nvidias_reference_stays_its_own_and_builds_no_plugin(project):
    module = import_known(project, "torch_utils.ops.bias_act")
    assert module.bias_act(torch.ones(1), impl="ref") == "theirs"
    assert module._init() is False


@pytest.mark.parametrize("is_edited", [False, True])
def test_filtered_lrelu_is_fused_only_if_the_functions_that_define_it_are_known(project, is_edited):
    import_known(project, "torch_utils.ops.upfirdn2d")
    if is_edited:
        project.write("torch_utils.ops.bias_act", IMPORTS, BIAS_ACT)
    else:
        import_known(project, "torch_utils.ops.bias_act")
    source = "from . import bias_act, upfirdn2d\ndef filtered_lrelu(x, gain): return -x"
    path = project.write("torch_utils.ops.filtered_lrelu", source)
    project.trust(stylegan._NVIDIAS["filtered_lrelu"], path, ["filtered_lrelu"])
    module = importlib.import_module("torch_utils.ops.filtered_lrelu")
    assert module.filtered_lrelu(torch.ones(1, 1, 1, 1), gain=3).item() == (-1 if is_edited else 3)


def plugin(name):
    """Loads it as NVIDIA does, which discards what the build returns."""
    from torch.utils.cpp_extension import load

    load(name=name, sources=["absent.cpp"])
    return importlib.import_module(name)


@every_real_device
@pytest.mark.parametrize("clamp", [-1, 0.7])
@pytest.mark.parametrize(
    ("number", "function"),
    [(2, F.relu), (3, lambda x: F.leaky_relu(x, 0.3)), (4, torch.tanh), (9, F.silu)],
)
def test_the_activation_plugin_beneath_an_edited_wrapper(project, device, number, function, clamp):
    x, grad, again = torch.randn(3, 2, 4, 5, dtype=torch.float64, device=device)
    bias, none = torch.randn(4).to(x), torch.empty(0)
    leaf = x.clone().requires_grad_()
    result = function(leaf + bias[:, None]) * 1.5
    result = result.clamp(-clamp, clamp) if clamp >= 0 else result
    (first,) = torch.autograd.grad(result, leaf, grad, create_graph=True)
    bias_act, options = plugin("bias_act_plugin").bias_act, (1, number, 0.3, 1.5, clamp)
    saved = (bias, x, none) if number > 3 else (none, none, result.detach())
    assert_matches(bias_act(x, bias, none, none, none, 0, *options), result)
    assert_matches(bias_act(grad, *saved, none, 1, *options), first)
    if number > 3:
        second = torch.autograd.grad(first, leaf, again)
        assert_all_match([bias_act(again, *saved, grad, 2, *options)], second)


def test_the_filter_plugin_beneath_an_edited_wrapper(project):
    x, taps = torch.randn(1, 2, 5, 6), torch.randn(2, 3)
    found = plugin("upfirdn2d_plugin").upfirdn2d(x, taps, 2, 1, 1, 1, 0, 1, 2, 0, True, 3)
    spread = torch.stack([x, torch.zeros_like(x)], -1).flatten(3)
    assert_matches(
        found, F.conv2d(F.pad(spread, (0, 1, 2, 0)), 3 * taps.expand(2, 1, 2, 3), groups=2)
    )


def test_coco_evaluation_without_its_extension(project):
    name = "detectron2.evaluation.fast_eval_api"
    source = """
        from detectron2 import _C
        class COCOeval:
            def evaluate(self): return "pycocotools"
        class COCOeval_opt(COCOeval):
            def evaluate(self): return _C.COCOevalEvaluateImages()
    """
    project.trust(detectron2._KNOWN_EVALUATORS, project.write(name, source), ["COCOeval_opt"])
    assert importlib.import_module(name).COCOeval_opt().evaluate() == "pycocotools"


def test_detectron2s_operators_go_and_return_with_the_adapter(project):
    project.write("detectron2.layers.deform_conv", "from detectron2 import _C")
    importlib.import_module("detectron2.layers.deform_conv")
    adapters()["detectron2"].uninstall()
    assert not hasattr(torch.ops.detectron2, "box_iou_rotated")
    adapters()["detectron2"].install()
    box = torch.tensor([[0.0, 0, 2, 1, 30]])
    assert torch.ops.detectron2.box_iou_rotated(box, box).item() == pytest.approx(1)


def test_detectron2s_pooler_is_fused_and_follows_a_replaced_rule(project):
    layer = """
        class ROIAlign(torch.nn.Module):
            output_size, sampling_ratio, aligned = (1, 1), 1, True
            def forward(self, input, rois): ...
    """
    pooler = """
        from detectron2.layers.roi_align import ROIAlign
        def assign_boxes_to_levels(*_): ...
        class ROIPooler(torch.nn.Module):
            min_level, max_level, canonical_box_size, canonical_level = 0, 1, 4, 1
            level_poolers = ROIAlign(), ROIAlign()
            level_poolers[0].spatial_scale, level_poolers[1].spatial_scale = 1.0, 0.5
            def forward(self, x, box_lists): ...
    """
    path = project.write("detectron2.layers.roi_align", IMPORTS, layer)
    project.trust(detectron2._KNOWN_LAYERS, path, ["ROIAlign.forward"])
    path = project.write("detectron2.modeling.poolers", IMPORTS, pooler)
    project.trust(detectron2._KNOWN_POOLERS, path, ["ROIPooler.forward"])
    module = importlib.import_module("detectron2.modeling.poolers")
    maps = [torch.zeros(1, 1, 8, 8), torch.ones(1, 1, 4, 4)]
    boxes = [SimpleNamespace(tensor=torch.tensor([[1.0, 1, 3, 3], [1, 1, 7, 7]]))]
    assert module.ROIPooler()(maps, boxes).flatten().tolist() == [0, 1]
    module.assign_boxes_to_levels = lambda *_: torch.tensor([1, 0])
    assert module.ROIPooler()(x=maps, box_lists=boxes).flatten().tolist() == [1, 0]
