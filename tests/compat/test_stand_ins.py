"""Which module a project gets when it imports or builds its extension, with mocks of projects."""

import importlib
import sys
import textwrap
from types import ModuleType
from unittest import mock

import pytest
import torch
from support import every_real_device

import cvops.compat
from cvops.compat import _import_hook, _table
from cvops.compat._stand_in import is_served, is_stand_in, target_of
from cvops.testing import record_kernels

HOOKS = "attention", "detectron2", "dcn", "stylegan"
MOCKED = (
    "MultiScale",
    "groundingdino",
    "detectron2",
    "basicsr",
    "DCNv",
    "_ext",
    "op",
    "torch_utils",
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes modules by their full names, in a process that has those hooks for one test."""
    from torch.utils import cpp_extension

    def write(name, text=""):
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in path.relative_to(tmp_path).parents[:-1]:
            (tmp_path / folder / "__init__.py").touch()
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    before = set(sys.modules)
    monkeypatch.syspath_prepend(tmp_path)
    write.build = mock.Mock(spec=[], side_effect=RuntimeError("no nvcc"))
    monkeypatch.setattr(cpp_extension, "load", write.build)
    monkeypatch.setattr(_import_hook, "_installed", set())
    cvops.compat.install(without=set(_table.HOOKS) - set(HOOKS))
    yield write
    for name in set(sys.modules) - before:
        if name.startswith(MOCKED):
            del sys.modules[name]


def test_every_row_has_what_its_kind_needs():
    for row in _table.ROWS:
        assert hasattr(target_of(row), "_patch" if row.kind == "patch" else "__all__"), row


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("MultiScaleDeformableAttention", "ms_deform_attn_forward"),
        ("groundingdino._C", "ms_deform_attn_backward"),
        ("_ext", "dcn_v2_forward"),
        ("detectron2._C", "deform_conv_backward_filter"),
        ("basicsr.ops.dcn.deform_conv_ext", "modulated_deform_conv_forward"),
        ("basicsr.ops.fused_act.fused_act_ext", "fused_bias_act"),
        ("basicsr.ops.upfirdn2d.upfirdn2d_ext", "upfirdn2d"),
        ("DCNv3", "dcnv3_forward"),
        ("DCNv4.ext", "dcnv4_forward"),
    ],
)
@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_an_absent_extension(write, name, function):
    if "." in name:
        write(f"{name.rpartition('.')[0]}.__init__")
    module = importlib.import_module(name)
    assert getattr(module, function).__module__.startswith("cvops.")
    unknown = module.something_else
    with pytest.raises(NotImplementedError, match=rf"{name}\.something_else"):
        unknown(1)


def test_a_working_extension_keeps_what_cvops_lacks(write):
    write("DCNv3", "def dcnv3_forward(): ...\ndef own(): return 7")
    import DCNv3

    assert DCNv3.dcnv3_forward.__module__.startswith("cvops.")
    assert DCNv3.own() == 7
    assert not hasattr(DCNv3, "dcnv3_backward")


@pytest.mark.parametrize("file", ["DCNv3.so", "DCNv3.py"])
def test_a_broken_extension_is_replaced_with_a_warning(write, tmp_path, file):
    (tmp_path / file).write_text("raise ImportError('undefined symbol')")
    with pytest.warns(UserWarning, match="stands in for DCNv3, which fails to load"):
        assert is_stand_in(importlib.import_module("DCNv3"))


def test_another_module_called_ext_is_left_alone(write):
    write("_ext", "def dcn_v2_forward(): return 7")
    assert importlib.import_module("_ext").dcn_v2_forward() == 7


def test_the_dcnv4_package_though_its_clone_is_in_sight(write, tmp_path):
    (tmp_path / "DCNv4").mkdir()
    from DCNv4 import DCNv4
    from DCNv4.functions import DCNv4Function
    from DCNv4.modules.dcnv4 import DCNv4 as again

    assert DCNv4 is again and isinstance(DCNv4(16, unknown=1), cvops.DCNv4)
    assert DCNv4Function.apply


def test_internimage_finds_a_version(write):
    pkg_resources = pytest.importorskip("pkg_resources")
    importlib.import_module("DCNv3")
    assert pkg_resources.get_distribution("DCNv3").version == "1.1"


def test_a_build_runs_only_for_what_cvops_lacks(write):
    from torch.utils.cpp_extension import load

    fused = load("fused", sources=["fused.cu"])
    assert fused.fused_bias_act.__module__.startswith("cvops.")
    write.build.assert_not_called()
    with (
        pytest.warns(UserWarning, match="no nvcc"),
        pytest.raises(NotImplementedError, match="own"),
    ):
        fused.own()
    write.build.side_effect, write.build.return_value = None, mock.Mock(own=lambda: 7)
    assert fused.own() == 7
    assert load(name="another", sources=[]) is write.build.return_value


WRAPPERS = {
    "op.fused_act": (
        """
        fused = load("fused", sources=[])
        def fused_leaky_relu(input, bias=None, negative_slope=0.2, scale=2**0.5): return "theirs"
        """,
        lambda module, x: module.fused_leaky_relu(x, scale=1),
    ),
    "op.upfirdn2d": (
        """
        built = load("upfirdn2d", sources=[])
        def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)): return "theirs"
        """,
        lambda module, x: module.upfirdn2d(x, x[0, 0], pad=(0, 0)),
    ),
    "basicsr.ops.dcn.deform_conv": (
        """
        from . import deform_conv_ext
        class Convolve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, input, offset, weight, stride=1, padding=0, dilation=1, groups=1,
                        deformable_groups=1, im2col_step=64):
                raise NotImplementedError
        deform_conv = Convolve.apply
        """,
        lambda module, x: module.deform_conv(x, x.new_zeros(1, 2, 1, 1), x),
    ),
    "torch_utils.ops.bias_act": (
        """
        def bias_act(x, b=None, dim=1, act="linear", alpha=None, gain=None, clamp=None,
                     impl="cuda"):
            return "theirs"
        """,
        lambda module, x: module.bias_act(x=x, b=None, act="relu", gain=1),
    ),
    "torch_utils.ops.upfirdn2d": (
        """
        def upfirdn2d(x, f, up=1, down=1, padding=0, flip_filter=False, gain=1, impl="cuda"):
            return "theirs"
        """,
        lambda module, x: module.upfirdn2d(x=x, f=None, impl="cuda"),
    ),
    "groundingdino.models.GroundingDINO.ms_deform_attn": (
        "def multi_scale_deformable_attn_pytorch(*args): return 'theirs'",
        lambda module, x: module.multi_scale_deformable_attn_pytorch(
            x, torch.tensor([[1, 1]]), x.new_full((1, 1, 1, 1, 1, 2), 0.5), x[None]
        ),
    ),
}
IMPORTS = "import torch\nfrom torch.utils.cpp_extension import load\n"


@every_real_device
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_that_avoids_its_kernel_gets_cvops(write, device, name):
    text, call = WRAPPERS[name]
    write(name, IMPORTS + textwrap.dedent(text))
    module, one = importlib.import_module(name), torch.ones(1, 1, 1, 1, device=device)
    with record_kernels() as calls:
        assert call(module, one).item() == 1
    assert [each.backend for each in calls] == [device]


def test_nvidias_reference_stays_its_own_and_no_plugin_is_built(write):
    name = "torch_utils.ops.bias_act"
    write(name, textwrap.dedent(WRAPPERS[name][0]) + "def _init(): raise OSError")
    module = importlib.import_module(name)
    assert module.bias_act(torch.ones(1), impl="ref") == "theirs"
    assert module._init() is False


@pytest.mark.parametrize(
    "text",
    [
        "def upfirdn2d(input, kernel, up=1, down=1, pad=(0, 0)): return 'theirs'",
        "built = load('upfirdn2d', [])\ndef upfirdn2d(input, kernel, edge=0): return 'theirs'",
    ],
    ids=["no extension", "other arguments"],
)
def test_a_module_that_only_has_the_name_is_left_alone(write, text):
    write("op.upfirdn2d", IMPORTS + text)
    assert importlib.import_module("op.upfirdn2d").upfirdn2d(torch.ones(1), None) == "theirs"


def test_a_hook_that_fails_only_warns(write):
    write("detectron2.evaluation.fast_eval_api", "from detectron2 import _C\nworks = True")
    with pytest.warns(UserWarning, match="could not hook detectron2.evaluation"):
        assert importlib.import_module("detectron2.evaluation.fast_eval_api").works


def test_coco_evaluation_without_its_extension(write):
    name = "detectron2.evaluation.fast_eval_api"
    write(name, "from detectron2 import _C\nclass COCOeval: ...\nclass COCOeval_opt: ...")
    assert importlib.import_module(name).COCOeval_opt.__name__ == "COCOeval"


def test_hooks_can_be_left_out_and_installed_late(write, monkeypatch):
    monkeypatch.setattr(_import_hook, "_installed", set())
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("DCNv3")
    sys.modules["DCNv3"] = compiled = ModuleType("DCNv3")
    cvops.compat.install(without=set(_table.HOOKS) - {"dcn"})
    assert is_served(compiled)
    with pytest.raises(ValueError, match="without is"):
        cvops.compat.install(without=["dnc"])
