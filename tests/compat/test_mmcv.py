"""mmcv-lite's own layers and functions, with cvops beneath them."""

import ast
import inspect
import shutil
from collections import OrderedDict
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import assert_all_match, every_real_device, slow, some

import cvops
from cvops.compat import fingerprint
from cvops.compat import mmcv as hook
from cvops.compat._adapters.libraries.mmcv.known import KNOWN
from cvops.compat._adapters.libraries.mmcv.ops import BORROWED, REBINDINGS, parts
from cvops.testing import assert_matches, record_kernels

pytestmark = pytest.mark.skipif(not find_spec("mmcv"), reason='needs the "mmdet" extra')


@pytest.fixture
def ops():
    hook.install()
    return import_module("mmcv.ops")


def maps(channels=4, side=6):
    return torch.randn(2, channels, side, side)


def attention_inputs():
    shapes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    return (
        torch.randn(5, 2, 8),
        None,
        torch.randn(16, 2, 8),
        None,
        None,
        None,
        torch.rand(2, 5, 2, 2),
        shapes,
        starts,
    )


def clouds():
    return torch.rand(2, 9, 3), torch.rand(2, 4, 3), torch.randn(2, 5, 9)


GRID = [0.5, 0.5, 0.5], [0, 0, 0, 1, 1, 1]
BOXES = torch.tensor([[[0.5, 0.5, 0, 1, 1, 1, 0.3]]])
ROIS = torch.tensor([[0, 0.4, 0.3, 3.3, 2.6], [1, 1.2, 1.1, 4.5, 5.3]])
# The constructor's arguments, and what makes the forward pass's.
LAYERS = {
    "CARAFE": ((3, 2, 2), lambda: (maps(), maps(18, 12))),
    "CARAFENaive": ((3, 2, 2), lambda: (maps(), maps(18, 12))),
    "CARAFEPack": ((4, 2, 3, 2, 3, 2, 5), lambda: (maps(),)),
    "DeformConv2d": ((4, 6, 3, 1, 1, 1, 2, 2), lambda: (maps(), maps(36))),
    "DeformConv2dPack": ((4, 6, 3, 2, 2, 2, 2, 2), lambda: (maps(),)),
    "DeformRoIPool": ((2, 0.5, 2, 0.2), lambda: (maps(), ROIS, maps(2, 2))),
    "DeformRoIPoolPack": (((2, 3), 4, 8), lambda: (maps(), ROIS)),
    "FusedBiasLeakyReLU": ((4, 0.1, 2), lambda: (maps(),)),
    "DynamicScatter": ((*GRID, True), lambda: (torch.randn(9, 2), torch.randint(2, (9, 3)))),
    "GroupAll": ((), clouds),
    "PointsSampler": (([3], ["FS"], [-1]), lambda: clouds()[::2]),
    "QueryAndGroup": ((0.8, 3), clouds),
    "RoIAwarePool3d": ((2,), lambda: (BOXES[0], torch.rand(9, 3), torch.randn(9, 2))),
    "RoIPointPool3d": ((4,), lambda: (torch.rand(1, 9, 3), torch.randn(1, 9, 2), BOXES)),
    "Voxelization": ((*GRID, 3), lambda: (torch.rand(20, 4),)),
    "MaskedConv2d": ((4, 5, 3, 1, 1), lambda: (maps(), maps()[:, 0])),
    "ModulatedDeformConv2d": ((4, 6, 3, 1, 1), lambda: (maps(), maps(18), maps(9))),
    "ModulatedDeformConv2dPack": ((4, 6, 3, 2, 1, 1, 2, 2), lambda: (maps(),)),
    "ModulatedDeformRoIPoolPack": (((2, 3), 4, 8), lambda: (maps(), ROIS)),
    "MultiScaleDeformableAttention": ((8, 2, 2, 3), attention_inputs),
    "PSAMask": (("distribute", (2, 2)), lambda: (maps(),)),
    "RoIAlign": ((3, 0.5, 2, "max", False), lambda: (maps(), ROIS)),
    "RoIAlignRotated": (
        (3, 0.5, 2, True, True),
        lambda: (maps(), torch.cat([ROIS, ROIS[:, 1:2]], 1)),
    ),
    "RoIPool": ((3, 0.5), lambda: (maps(), ROIS)),
    "SigmoidFocalLoss": (
        (2, 0.25, torch.ones(3)),
        lambda: (torch.randn(2, 3), torch.tensor([3, 1])),
    ),
    "SoftmaxFocalLoss": (
        (2, 0.25, torch.ones(3)),
        lambda: (torch.randn(2, 3), torch.tensor([2, 1])),
    ),
    "BezierAlign": (((2, 3), 0.5, 2), lambda: (maps(), torch.rand(2, 17).cumsum(1))),
    "BorderAlign": ((3,), lambda: (maps(), 5 * torch.rand(2, 36, 4))),
    "Correlation": ((1, 2), lambda: (maps(), maps())),
    "PrRoIPool": (((2, 3), 0.5), lambda: (maps(), ROIS)),
    "RiRoIAlignRotated": ((3, 0.5, 2, 2), lambda: (maps(), torch.cat([ROIS, ROIS[:, 1:2]], 1))),
    "TINShift": ((), lambda: (maps(), torch.tensor([[1, 0], [-1, 2]]).int())),
}


def test_every_name_of_mmcv_is_here_and_layers_take_the_same_arguments(ops):
    assert set(ops.__all__) <= set(cvops.__all__)
    for name in some([x for x in ops.__all__ if x[0].isupper()]):
        theirs, ours = (
            list(inspect.signature(getattr(x, name).__init__).parameters) for x in (ops, cvops)
        )
        added = ["groups"] if name.startswith("SparseInverseConv") else []
        assert theirs + added == ours, name


@pytest.mark.parametrize("name", REBINDINGS)
def test_a_covered_module_has_mmcvs_functions_classes_and_methods(ops, name):
    ours = import_module(f"cvops.{name}")
    source = ast.parse(inspect.getsource(import_module(f"mmcv.ops.{name}")))
    left_out = {"EasyDict", "FusedBiasLeakyReLUFunctionBackward"}
    left_out |= {"calc_square_dist", "get_sampler_cls", "DFPSSampler", "FFPSSampler", "FSSampler"}
    # The steps of its own algorithms.
    left_out |= {"SortVertices", "box_intersection", "box1_in_box2", "box_in_box", "build_vertices"}
    left_out |= {"sort_indices", "calculate_area", "indice_conv", "fused_indice_conv"}
    left_out |= {"indice_conv_backward", "indice_maxpool", "indice_maxpool_backward"}

    def defined_in(node):
        found = (x for x in node.body if isinstance(x, (ast.ClassDef, ast.FunctionDef)))
        return [x for x in found if x.name[0] != "_" and x.name not in left_out]

    for each in some(defined_in(source)):
        twin = getattr(ours, each.name)
        if isinstance(each, ast.ClassDef) and not hasattr(twin, "extra_repr"):
            assert twin.apply  # the rest of an autograd Function is autograd's to call
        elif isinstance(each, ast.ClassDef):
            assert not [x.name for x in defined_in(each) if not hasattr(twin, x.name)]


def test_the_function_forms_of_suppression(ops):
    module = import_module("mmcv.ops.nms")
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]])
    scores = torch.tensor([0.5, 0.9, 0.2])
    assert module.NMSop.apply(boxes, scores, 0.5, 0, 0, -1).tolist() == [1, 2]
    detections, kept = module.SoftNMSop.apply(boxes, scores, 0.5, 0.5, 0.15, 1, 0)
    assert kept.tolist() == [1, 2]
    assert_matches(detections[:, 4], torch.tensor([0.9, 0.2, 0]))


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
@pytest.mark.parametrize("of_mmcv", [False, True])
@pytest.mark.parametrize("loader", ["mmengine", "torch"])
def test_old_keys_load_through_a_parent(ops, name, of_mmcv, loader):
    from mmengine.runner import load_state_dict

    load = load_state_dict if loader == "mmengine" else torch.nn.Module.load_state_dict
    pack = getattr(ops if of_mmcv else cvops, name)(2, 2, 3)
    model = torch.nn.Sequential(torch.nn.ModuleDict({"conv2": pack}))
    stored = {key: torch.randn_like(value) for key, value in model.state_dict().items()}
    old = {key.replace("conv2.conv_offset", "conv2_offset"): x for key, x in stored.items()}
    assert "0.conv2_offset.weight" in old
    load(model, OrderedDict(old), strict=True)
    assert not torch.nn.modules.module._global_module_registration_hooks
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)


@pytest.mark.parametrize("of_mmcv", [False, True])
def test_mmengine_counts_a_deformable_convolution(ops, of_mmcv):
    from mmengine.analysis import FlopAnalyzer

    layer = (ops if of_mmcv else cvops).DeformConv2d(8, 8, 3, padding=1)
    counter = FlopAnalyzer(layer, (maps(8), maps(18)))
    assert counter.total() == 2 * 36 * 9 * 8 * (8 + 4)


@every_real_device
@pytest.mark.parametrize("name", LAYERS)
def test_state_dicts_load_both_ways_with_equal_outputs(ops, device, name):
    arguments, make_inputs = LAYERS[name]
    theirs, ours = (getattr(x, name)(*arguments).to(device).eval() for x in (ops, cvops))
    assert type(theirs).__module__.startswith("mmcv.")
    inputs = [x if x is None else x.to(device) for x in make_inputs()]
    for source, target in (theirs, ours), (ours, theirs):
        for parameter in source.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        target.load_state_dict(source.state_dict(), strict=True)
        with record_kernels() as calls:
            result = theirs(*inputs)
        assert calls or name == "GroupAll"  # which only joins tensors
        assert_all_match(*(x if isinstance(x, tuple) else [x] for x in (result, ours(*inputs))))


@pytest.mark.parametrize(
    "name",
    [
        "ModulatedDeformConv2dPack",
        "RoIAlignRotated",
        "SigmoidFocalLoss",
        "PSAMask",
        "MultiScaleDeformableAttention",
    ],
)
def test_mmcvs_layers_compile_whole(ops, name, fresh_compiler):
    layer, inputs = getattr(ops, name)(*LAYERS[name][0]).eval(), LAYERS[name][1]()
    assert_matches(
        torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), layer(*inputs)
    )


@pytest.mark.parametrize("columns", [2, 4])
def test_the_attention_layer_is_fused_and_gives_mmcvs_results(ops, columns):
    layer, inputs = ops.MultiScaleDeformableAttention(8, 2, 2, 3).eval(), [*attention_inputs()]
    inputs[6] = torch.rand(2, 5, 2, columns)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    with record_kernels() as calls:
        results = layer(*inputs), type(layer).forward.__wrapped__(layer, *inputs)
    assert [call.op for call in calls] == ["fused_ms_deform_attn", "ms_deform_attn"]
    assert_all_match(
        *([x, *torch.autograd.grad(x, layer.parameters(), torch.ones_like(x))] for x in results)
    )


def test_a_batch_and_a_dtype_that_mmcv_refuses(ops):
    layer = ops.DeformConv2dPack(2, 2, 3).bfloat16()
    assert layer(torch.ones(33, 2, 4, 4).bfloat16()).shape == (33, 2, 2, 2)


def test_larger_offsets_are_read_from_the_start_of_each_image(ops):
    input, weight, predicted = maps(4, 3), torch.randn(5, 4, 3, 3), maps(27, 6)
    offset, mask = predicted[:, :18], predicted[:, 18:].sigmoid()
    read = [x.reshape(2, -1)[:, : x.shape[1] * 9].view(2, -1, 3, 3) for x in (offset, mask)]
    expected = cvops.modulated_deform_conv2d(input, *read, weight, padding=1)
    assert_matches(ops.modulated_deform_conv2d(input, offset, mask, weight, None, 1, 1), expected)
    with pytest.raises(ValueError, match="offset has shape"):
        cvops.modulated_deform_conv2d(input, offset, mask, weight, padding=1)
    with pytest.raises(ValueError, match="offset has shape"):
        ops.modulated_deform_conv2d(maps(4, 9), offset, mask, weight, None, 1, 1)


def test_a_raw_kernel_that_cvops_lacks_says_so(ops):
    with pytest.raises(NotImplementedError, match="tin_shift_forward"):
        import_module("mmcv._ext").tin_shift_forward()


def test_versions_and_mmengine(ops):
    from mmengine.utils.dl_utils import mmcv_full_available

    assert cvops.__version__ in ops.get_compiler_version()
    assert ops.get_compiling_cuda_version()
    assert mmcv_full_available()


def test_every_part_of_the_installed_mmcv_is_known(ops):
    for stem in some([*REBINDINGS, *BORROWED]):
        module = import_module(f"mmcv.ops.{stem}")
        for name, definitions in parts(stem).items():
            assert name not in vars(module) or fingerprint(module.__file__, definitions) in KNOWN


@slow
def test_an_edited_copy_keeps_its_edits_and_uninstalling_restores_the_rest(run_python, tmp_path):
    source = Path(find_spec("mmcv").origin).parent
    shutil.copytree(source, tmp_path / "mmcv", ignore=shutil.ignore_patterns("csrc"))
    with (tmp_path / "mmcv/ops/nms.py").open("a") as file:
        file.write("def soft_nms(*_, **__): raise KeyError('the edited one')")
    (tmp_path / "theirs.py").write_text("from mmcv.ops import roi_align")
    (tmp_path / "own.py").write_text("from cvops import roi_align")
    run_python("""
        import pytest, torch, cvops
        cvops.compat.install()
        import mmcv.ops, own, theirs
        boxes = torch.tensor([[0.0, 0, 1, 1]] * 2), torch.ones(2), torch.zeros(2)
        assert mmcv.ops.nms is cvops.nms and theirs.roi_align is cvops.roi_align
        assert mmcv.ops.batched_nms(*boxes, {"iou_threshold": 0.5})[1].tolist() == [0]
        with pytest.raises(KeyError, match="the edited one"):
            mmcv.ops.batched_nms(*boxes, {"type": "soft_nms"})
        cvops.compat.uninstall()
        assert mmcv.ops.nms.__module__ == "mmcv.ops.nms"
        assert mmcv.ops.RoIAlign.forward.__module__ == "mmcv.ops.roi_align"
        assert theirs.roi_align is mmcv.ops.roi_align is not cvops.roi_align is own.roi_align
    """)


def test_the_attention_layer_leaves_unusual_levels_to_mmcvs_code(ops):
    layer, inputs = ops.MultiScaleDeformableAttention(8, 2, 2, 3).eval(), attention_inputs()
    with record_kernels() as calls:
        assert_matches(layer(*inputs[:-1], inputs[-1].tolist()), layer(*inputs))
    assert [call.op for call in calls] == ["ms_deform_attn", "fused_ms_deform_attn"]


def test_a_second_call_does_nothing(ops):
    before = dict(vars(ops))
    assert "mmcv.ops.nms.batched_nms" in hook.install()
    assert vars(ops) == before


def test_importing_cvops_patches_nothing_and_a_late_call_repairs(run_python):
    run_python("""
        import pytest
        import cvops.compat.mmcv
        with pytest.warns(UserWarning, match="Fail to import"):
            from mmcv.cnn.bricks import transformer
        with pytest.raises(ModuleNotFoundError):
            import mmcv.ops
        cvops.compat.mmcv.install()
        layer = transformer.build_attention({"type": "MultiScaleDeformableAttention"})
        assert type(layer) is transformer.MultiScaleDeformableAttention
    """)


def with_an_extension(tmp_path, source):
    """The start of a program in which `mmcv._ext` is a binary's file name with Python inside."""
    (binary := tmp_path / f"_ext{EXTENSION_SUFFIXES[-1]}").write_text(source)
    return f"""
import importlib.machinery, importlib.util, sys, mmcv, torch, cvops.compat.mmcv
class Finder:
    def find_spec(self, name, *_):
        if name == "mmcv._ext":
            loader = importlib.machinery.SourceFileLoader(name, {str(binary)!r})
            return importlib.util.spec_from_loader(name, loader)
sys.meta_path.append(Finder())
"""


def test_a_compiled_mmcv_keeps_the_raw_kernels_that_cvops_lacks(run_python, tmp_path):
    source = """
calls = []
def __getattr__(name):
    if name[0] == "_":
        raise AttributeError
    return lambda *args, **kwargs: calls.append(name)
"""
    program = """
from mmcv.ops import nms, roi_align
cvops.compat.mmcv.install()
assert nms is mmcv.ops.nms is cvops.nms and roi_align is cvops.roi_align
mmcv.ops.RoIAlign(1)(torch.ones(1, 1, 2, 2), torch.zeros(1, 5))
mmcv._ext.tin_shift_forward()
assert mmcv._ext.calls == ["tin_shift_forward"]
assert mmcv.ops.gather_points is cvops.gather_points and mmcv.ops.nms3d is cvops.nms3d
"""
    run_python(with_an_extension(tmp_path, source) + program)


def test_a_compiled_mmcv_that_no_longer_loads_is_replaced(run_python, tmp_path):
    start = with_an_extension(tmp_path, "raise ImportError('undefined symbol: _ZN2at')")
    result = run_python(start + "cvops.compat.mmcv.install(); import mmcv.ops")
    assert "fails to load: undefined symbol" in result.stderr


def test_no_module_of_mmcv_is_left_on_its_own_kernels(ops):
    modules = Path(ops.__path__[0]).glob("*.py")
    compiled = {x.stem for x in modules if "load_ext(" in x.read_text("utf-8")}
    assert set(some(compiled)) <= {*REBINDINGS, *BORROWED, "info"}
