"""Which module a project gets when it imports or builds its extension, with mocks of projects."""

import importlib
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from unittest import mock

import pytest

import cvops
from cvops.compat import MissingKernel, adapters, is_stand_in


def is_cvops(function):
    return function.__module__.startswith("cvops.")


def test_the_contents_of_every_declaration_load():
    rules = [x for adapter in adapters().values() for x in adapter.rules if x.kind != "patch"]
    assert sum(len(rule.load()) for rule in rules) > len(rules)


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
        ("pointnet2_ops._ext", "ball_query"),
    ],
)
@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_an_absent_extension(project, name, function):
    if "." in name:
        project.write(f"{name.rpartition('.')[0]}.__init__")
    program = project.run(f"import {name} as extension\nfunction = extension.{function}")
    assert is_cvops(program.function) and is_stand_in(program.extension)
    assert ("applied", name) in [(event, subject) for event, _, subject, _ in project.events]
    with pytest.raises(NotImplementedError, match=rf"{name}\.something_else") as raised:
        program.extension.something_else(1)
    assert raised.value.name == f"{name}.something_else"


def test_a_working_extension_keeps_what_cvops_lacks(project):
    project.compile("DCNv3", "def dcnv3_forward(): ...\ndef own(): return 7")
    import DCNv3

    assert is_cvops(DCNv3.dcnv3_forward) and DCNv3.own() == 7
    assert not hasattr(DCNv3, "dcnv3_backward") and not is_stand_in(DCNv3)


def test_an_extension_that_was_imported_earlier_is_served_and_given_back(project):
    project.compile("DCNv3", "def dcnv3_forward(): return 7")
    adapters()["dcn"].uninstall()
    before = project.run("from DCNv3 import dcnv3_forward")
    adapters()["dcn"].install()
    after = project.run("from DCNv3 import dcnv3_forward")
    assert is_cvops(before.dcnv3_forward) and is_cvops(after.dcnv3_forward)
    adapters()["dcn"].uninstall()
    assert before.dcnv3_forward() == after.dcnv3_forward() == 7


def test_a_broken_extension_is_replaced_with_a_warning(project):
    (project.root / f"DCNv3{EXTENSION_SUFFIXES[-1]}").write_text("not a library")
    with pytest.warns(UserWarning, match="stands in for DCNv3, which fails to load"):
        assert is_stand_in(importlib.import_module("DCNv3"))


@pytest.mark.parametrize("file", ["DCNv3", "DCNv3.__init__", "_ext"])
def test_a_python_module_with_an_extensions_name_is_left_alone(project, file):
    project.write(file, "def dcnv3_forward(): return 7\ndcn_v2_forward = dcnv3_forward")
    program = project.run(f"from {file.partition('.')[0]} import dcn_v2_forward, dcnv3_forward")
    assert program.dcn_v2_forward() == program.dcnv3_forward() == 7
    assert not project.events


def test_an_error_in_such_a_module_is_raised(project):
    project.write("DCNv3", "import a_package_that_is_not_installed")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_not_installed"):
        importlib.import_module("DCNv3")


@pytest.mark.parametrize("name", ["DCNv3", "DCNv4", "spconv"])
def test_a_folder_of_modules_with_an_extensions_name_is_left_alone(project, name):
    (project.root / name).mkdir()
    (project.root / name / "layers.py").write_text("owner = 'user'")
    assert importlib.import_module(f"{name}.layers").owner == "user"
    assert not is_stand_in(sys.modules[name])


@pytest.mark.parametrize("files", [[], ["setup.py", "test.py"]], ids=["clone", "sources"])
def test_a_bare_folder_hides_neither_the_package_nor_its_own_modules(project, files):
    (project.root / "DCNv4/tools").mkdir(parents=True)
    for file in "tools/train.py", *files:
        (project.root / "DCNv4" / file).write_text("owner = 'user'")
    from DCNv4 import DCNv4
    from DCNv4.functions import DCNv4Function
    from DCNv4.modules.dcnv4 import DCNv4 as again
    from DCNv4.tools import train

    assert DCNv4 is again and isinstance(DCNv4(16, unknown=1), cvops.DCNv4)
    assert DCNv4Function.apply and train.owner == "user"


@pytest.mark.parametrize(
    "statement",
    [
        "import _ext",
        "from _ext import fast_sum",
        "from DCNv3 import fast_sum",
        "from spconv.utils import VoxelGenerator",
        "import spconv.pytorch.quantization",
    ],
)
@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_an_optional_import_of_something_else_still_falls_back(project, statement):
    assert project.run(f"try:\n    {statement}\nexcept ImportError:\n    fell = True").fell


def test_a_function_that_cvops_lacks_can_be_looked_for(project):
    assert not hasattr(importlib.import_module("MultiScaleDeformableAttention"), "faster_forward")


def test_a_programs_own_stub_brings_no_stand_ins(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "spconv", type(sys)("spconv"))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("cumm")


def test_an_installed_spconv_1_stays_in_use(project):
    project.write("spconv.__init__", "class SubMConv3d: ...")
    for name in "spconv.pytorch", "spconv.utils", "cumm":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
    assert sys.modules["spconv"].SubMConv3d.__module__ == "spconv"


def test_a_file_that_cannot_be_imported_is_replaced_only_if_it_is_the_known_one(project):
    name = "DCNv4.functions.flash_deform_attn_func"
    path = project.write(name, "raise RuntimeError('no GPU')")
    with pytest.raises(RuntimeError, match="no GPU"):
        importlib.import_module(name)
    (known,) = [rule.in_place_of for rule in adapters()["dcn"].rules if rule.in_place_of]
    project.trust(known, path)
    assert is_cvops(importlib.import_module(name).FlashDeformAttnFunction)


@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_internimage_finds_a_version(project):
    pkg_resources = pytest.importorskip("pkg_resources")
    importlib.import_module("DCNv3")
    assert pkg_resources.get_distribution("DCNv3").version == "1.1"


def test_a_build_runs_only_for_what_cvops_lacks_or_declines(project):
    from torch.utils.cpp_extension import load

    fused = load("fused", sources=["fused.cu"])
    assert is_cvops(fused.fused_bias_act)
    project.build.assert_not_called()
    with pytest.raises(RuntimeError, match="no nvcc"):
        fused.own()
    built = mock.Mock(own=lambda: 7, fused_bias_act=lambda *_: "its own activation")
    project.build.side_effect, project.build.return_value = None, built
    assert fused.own() == 7
    assert fused.fused_bias_act(None, None, None, 5, 0, 0.2, 1) == "its own activation"
    assert project.declined() == [
        ("fused.fused_bias_act", "the activation is number 5 and the order 0")
    ]
    assert load(name="another", sources=[]) is built


def test_a_declined_call_of_a_stand_in_says_what_is_lacking(project):
    project.write("basicsr.ops.fused_act.__init__", "from . import fused_act_ext")
    extension = importlib.import_module("basicsr.ops.fused_act").fused_act_ext
    with pytest.raises(MissingKernel, match="fused_bias_act when the activation is number 5"):
        extension.fused_bias_act(None, None, None, 5, 0, 0.2, 1)
    assert project.events[-1][:2] == ("lacking", "stylegan")


def test_a_build_of_other_sources_under_the_same_name_is_the_projects_own(project):
    from torch.utils.cpp_extension import load

    (source := project.root / "fused.cpp").write_text('m.def("fused_softmax", &softmax);')
    with pytest.raises(RuntimeError, match="no nvcc"):
        load("fused", [str(source)])
    source.write_text('m.def("fused_bias_act", &act);')
    assert is_stand_in(load("fused", [str(source)]))


def test_an_adapter_can_be_left_out(project):
    adapters()["dcn"].uninstall()
    cvops.compat.install(without=[name for name, x in adapters().items() if not x.optional])
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("DCNv3")
    with pytest.raises(ValueError, match="without is"):
        cvops.compat.install(without=["dnc"])
