"""The adapter type: how one is found, what it may catch, and how it is undone."""

import copy
import functools
import importlib
import pickle
import re
import sys
from typing import NamedTuple

import pytest
import torch
from support import ROOT, needs_torch, slow

from cvops.compat import Adapter, Declined, fingerprint, install
from cvops.tools.cli import main

X = torch.tensor(3.0)
SOURCE = """
    def helper(x): return x + 1
    def step(x, scale=2): return helper(x) * scale
    def unrelated(): ...
"""


@pytest.fixture
def adapter(project):
    adapter = Adapter("acme", "A mock.")
    yield adapter
    adapter.uninstall()


def negate(x, scale=2):
    if scale == 3:
        raise Declined("its scale is 3")
    if scale == 4:
        raise ValueError("a bug")
    return -x


def divert_step(adapter, project):
    known = {fingerprint(project.write("acme", SOURCE), ["step"])}

    @adapter.patch("*.acme")
    def patch(module):
        adapter.require_known(module, ["step"], known)
        adapter.divert(module, "step", negate)


def test_only_declined_goes_to_the_original(adapter, project):
    divert_step(adapter, project)
    adapter.install()
    from acme import step

    assert (step(X), step(X, 3), step(X, scale=3), step(1)) == (-3, 12, 12, 4)
    with pytest.raises(ValueError, match="a bug"):
        step(X, 4)
    assert project.events == [
        ("applied", "acme", "acme", ""),
        ("declined", "acme", "acme.step", "its scale is 3"),
        ("declined", "acme", "acme.step", "its input is not an ordinary tensor"),
    ]
    assert pickle.loads(pickle.dumps(step)) is step


@needs_torch("2.7", "a compilation cannot be told from an export")
def test_a_declined_call_compiles_whole(adapter, project, fresh_compiler):
    divert_step(adapter, project)
    adapter.install()
    from acme import step

    both = torch.compile(lambda x: (step(x), step(x, 3)), backend="eager", fullgraph=True)
    assert both(X) == (-3, 12)


def test_an_error_in_a_patch_is_raised(adapter, project):
    project.write("acme")
    adapter.patch("acme")(lambda module: module.misspelt)
    adapter.install()
    with pytest.raises(AttributeError, match="misspelt"):
        importlib.import_module("acme")


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (
            "step(x, scale=2):",
            'step(x: "T", scale: int = 2) -> int:\n        "Doc."\n       ',
            True,
        ),
        ("x + 1", "(x+1)  # a comment", True),
        ("unrelated()", "unrelated(a)", True),
        ("scale=2", "scale=2.5", False),
        ("x + 1", "x - 1", False),
        ("def step", "@(lambda f: f)\n    def step", False),
        ("def unrelated(): ...", "if True: step = lambda x: x * 8", False),
        ("def unrelated(): ...", "step.__defaults__ = (2,)", False),
    ],
)
def test_a_copy_is_known_by_what_it_computes(adapter, project, old, new, is_same):
    divert_step(adapter, project)
    adapter.install()
    project.write("fork.acme", SOURCE.replace(old, new))
    assert (importlib.import_module("fork.acme").step(X) == -3) == is_same
    unknown = "fork.acme", "cvops does not know this version of step"
    assert project.declined() == ([] if is_same else [unknown])


def test_a_fingerprint_is_the_same_on_every_python(project):
    source = """
    class Layer(Base, kind=1):
        def forward(self, x, /, *rest, scale=0.5, name, **others):
            assert x, f"{x!r:>{scale}} and é"
            return {**others, "a": [y for y in x[1:, ...] if y is not None]}, lambda: b"0"
    """
    assert fingerprint(project.write("acme", source), ["Layer"]) == "39bede35e152"
    assert fingerprint(project.write("other", "import os\nfrom os import path")) == "257d14591c15"


def test_a_misspelt_name_has_no_fingerprint_that_every_file_would_match(adapter, project):
    path = project.write("acme", SOURCE)
    with pytest.raises(ValueError, match=r"defines none of \['stpe'\]"):
        fingerprint(path, ["stpe"])
    with pytest.raises(Declined, match="this version of stpe"):
        adapter.require_known(importlib.import_module("acme"), ["stpe"], {"0123456789ab"})


def test_a_string_is_no_list_of_names(adapter, project):
    with pytest.raises(TypeError, match="names is 'step'; expected a list"):
        fingerprint(project.write("acme", SOURCE), "step")
    with pytest.raises(TypeError, match="if_importer_uses is 'acme_'; expected a list"):
        adapter.extension("_C", contents={}, if_importer_uses="acme_")


def test_a_hook_cannot_be_both_left_out_and_replace_its_package(capsys):
    with pytest.raises(ValueError, match="both without and replace"):
        install(without=["spconv"], replace=["spconv"])
    assert main(["run", "--without", "spconv", "--replace", "spconv", "-m", "pip"]) == 2
    assert "--replace spconv needs the hook" in capsys.readouterr().err


def test_a_model_can_hold_a_diverted_apply(adapter, project):
    source = """
        class Step:
            apply = classmethod(lambda _, x: x)
        step = Step.apply
    """
    project.write("acme", source)
    adapter.install()
    adapter.divert(module := importlib.import_module("acme"), "step", negate)
    assert pickle.loads(pickle.dumps(module.step))(X) == -3


def test_a_compiled_fork_with_other_arguments_keeps_its_calls(adapter, project):
    project.compile("acme", "def negate(*args): return len(args)")
    adapter.extension("acme", contents={"negate": negate})
    adapter.install()
    from acme import negate as served

    assert (served(X), served(X, scale=2), served(X, 2, "more"), served()) == (-3, -3, 3, 0)
    assert project.declined()[0] == ("acme.negate", "it is given 3 arguments")


def test_a_package_with_a_common_name_is_supplied_only_to_its_users(adapter, project):
    adapter.package("acme", contents={"answer": 42}, if_importer_uses=["acme.answer"])
    adapter.install()
    with pytest.raises(ModuleNotFoundError):
        project.run("import acme")
    assert project.run("import acme; found = acme.answer").found == 42


def test_a_model_can_hold_a_stand_ins_function(adapter, project, fresh_compiler):
    adapter.extension("acme", contents={"negate": negate})
    adapter.install()

    class Layer:
        op = importlib.import_module("acme").negate

    assert Layer().op(X) == pickle.loads(pickle.dumps(Layer.op))(X) == -3
    assert copy.deepcopy(Layer.op) is Layer.op
    assert torch.compile(lambda x: Layer.op(x), backend="eager", fullgraph=True)(X) == -3


def test_a_function_that_the_program_has_replaced_stays(adapter, project):
    divert_step(adapter, project)
    importlib.import_module("acme").step = lambda x: x * 7
    adapter.install()
    assert sys.modules["acme"].step(X) == 21
    assert project.declined() == [("acme", "the program has replaced step")]


def test_uninstalling_reaches_every_holder(adapter, project):
    divert_step(adapter, project)
    before = project.run("from acme import step as renamed")
    original = before.renamed
    adapter.install()
    after = project.run("from acme import step")
    held = functools.partial(after.step, X)
    assert before.renamed(X) == after.step(X) == held() == -3
    adapter.uninstall()
    assert before.renamed is after.step is sys.modules["acme"].step is original
    assert held() == 8 and not adapter.originals


def test_uninstalling_removes_what_was_added(adapter, project):
    class Child(dict): ...

    project.write("acme.__init__")
    adapter.extension("acme._C", contents={"answer": 42})
    adapter.install()
    adapter.replace(Child, "get", None)
    adapter.replace(table := {"kept": 1}, "added", 2)
    assert importlib.import_module("acme._C").answer == 42
    adapter.uninstall()
    assert "get" not in vars(Child) and table == {"kept": 1}
    with pytest.raises(ImportError):
        from acme import _C  # noqa: F401


class Step(NamedTuple):
    size: float


def test_a_diverted_method_leaves_scripts_to_the_original(adapter):
    class Layer(torch.nn.Module):
        def forward(self, x: torch.Tensor, step: Step):
            return x + step.size

    adapter.install()
    adapter.divert(Layer, "forward", lambda self, x, step: x * step.size)
    assert Layer()(X, Step(2.0)) == 6
    assert torch.jit.script(Layer())(X, Step(2.0)) == 5


@slow
def test_everything_is_undone(run_python):
    pytest.importorskip("torchvision")
    run_python("""
        import importlib.util, sys, torch, torchvision, cvops.compat
        from torch.utils import cpp_extension
        def state():
            return list(sys.meta_path), cpp_extension.load, dict(vars(torchvision.ops))
        before = state()
        cvops.compat.install()
        import spconv.pytorch, MultiScaleDeformableAttention
        assert all(a != b for a, b in zip(before, state()))
        cvops.compat.uninstall()
        assert state() == before
        assert not any(map(cvops.compat.is_stand_in, sys.modules.values()))
        assert not importlib.util.find_spec("MultiScaleDeformableAttention")
    """)


def test_a_module_that_is_not_served_costs_no_torch(run_python, project):
    names = "upfirdn2d", "op.fused_act", "deform_conv", "torch_utils.ops.bias_act", "util.misc"
    for name in *names, "DCNv3", "mmcv.__init__", "spconv.__init__":
        project.write(name, "def upfirdn2d(): ...\ndef bias_act(): ...\ndef deform_conv(): ...")
    program = f"""
        import importlib.util, sys, {", ".join(names)}, DCNv3, mmcv, spconv
        assert importlib.util.find_spec("MultiScaleDeformableAttention")
        assert not importlib.util.find_spec("_ext")
        assert not {{"torch", "cvops.ops", "importlib.metadata"}} & set(sys.modules)
    """
    run_python(["-m", "cvops", "run", project.write("main", program)])


def test_the_guides_package(run_python, install_plugin, project):
    page = (ROOT / "docs/adding-an-adapter.md").read_text("utf-8")
    source, usage = re.findall("```python\n(.*?)```", page, re.DOTALL)
    group, line = re.search(r'\."(.+)"]\n(.+)', page).groups()
    boxes = project.write("acme.boxes", "def overlaps(boxes, others, kind='iou'): return kind")
    source = source.replace("0123456789ab", fingerprint(boxes, ["overlaps"]))
    site = install_plugin(source, f"[{group}]\n{line.replace(chr(34), '')}\n")
    check = """
        import sys
        assert "torch" not in sys.modules
        import torch
        from acme.boxes import overlaps
        box = torch.tensor([[0.0, 0, 2, 2]])
        assert overlaps(box, box).item() == 1 and overlaps(box, box, "giou") == "giou"
    """
    script = project.write("main", check, usage)
    assert "it asks for giou" in run_python(["-m", "cvops", "run", script], path=site).stderr
    absent = project.write("absent", "import acme_nms_cuda")
    run_python(["-m", "cvops", "run", "--without", "acme", absent], status=1, path=site)


ENTRY_POINT = "[cvops.adapters]\nacme = acme_cvops:adapter\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("adapter = 7", "TypeError: it is 7; expected a cvops.compat.Adapter"),
        ("import cvops.compat as x; adapter = x.Adapter('dcn', '')", "another adapter is named"),
    ],
)
def test_a_broken_package_is_left_out(run_python, install_plugin, project, source, cause):
    script = project.write("main", "import importlib.util as x; print(bool(x.find_spec('DCNv3')))")
    result = run_python(["-m", "cvops", "run", script], path=install_plugin(source, ENTRY_POINT))
    assert result.stdout == "True\n" and "Traceback" not in result.stderr
    assert "of the package acme-cvops failed to load" in result.stderr and cause in result.stderr


@slow
def test_an_adapter_may_keep_the_cvops_that_it_imported(run_python, install_plugin, project):
    source = """
        import cvops.compat
        adapter = cvops.compat.Adapter("acme", "A mock.")
        adapter.extension("acme", contents={"find": lambda: cvops.nms})
    """
    script = project.write(
        "main", "import acme; found = acme.find(); import cvops; print(found is cvops.nms)"
    )
    result = run_python(["-m", "cvops", "run", script], path=install_plugin(source, ENTRY_POINT))
    assert result.stdout == "True\n"
