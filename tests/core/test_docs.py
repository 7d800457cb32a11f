"""The examples in docstrings and on every page run as printed, and the reference is complete."""

import doctest
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import sympy
import torch
from support import RECORDS, ROOT, needs_torch, some

import cvops
from cvops.backends.bindings.interface import interface_version
from cvops.backends.onnx.nodes import plans
from cvops.registry import operators
from cvops.registry.declaration import as_tuple
from cvops.tools.maintainers.manual import reference
from cvops.tools.maintainers.manual.node_table import formal_outputs
from cvops.tools.maintainers.manual.op_table import op_table
from cvops.tools.maintainers.manual.sources import Sources


def code_blocks(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


API_PAGES = [*reference.family_pages(), *reference.module_pages()]
PUBLIC = {
    f"{page.module.__name__}.{name}": getattr(page.module, name)
    for page in API_PAGES
    for name in page.names
}
# An example of `install` would patch other libraries for the rest of the test run. The interfaces
# for extending cvops have their examples in the guides.
NEED_AN_EXAMPLE = [
    name
    for name in PUBLIC
    if not name.endswith("install") and not name.startswith(("cvops.registry.", "cvops.testing."))
]


@pytest.mark.parametrize("name", NEED_AN_EXAMPLE)
def test_each_public_function_and_class_has_an_example(name):
    assert ">>> " in (PUBLIC[name].__doc__ or "")


def modules_with_examples():
    """A class's documented methods may be defined in the module of a base class."""
    owners = (y for x in PUBLIC.values() if callable(x) for y in getattr(x, "__mro__", [x]))
    names = {each.__module__ for each in owners if each.__module__.startswith("cvops.")}
    names |= {page.module.__name__ for page in API_PAGES}
    return sorted(x for x in names if ">>> " in inspect.getsource(importlib.import_module(x)))


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed


def pages_with_examples():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("backends/**/*.md")]
    # The two guides to extending cvops change the registry, so they have tests of their own below.
    for page in sorted(x for x in pages if code_blocks(x) and "adding-" not in x.name):
        marks = [needs_torch("2.9", "ONNX has no dynamo exporter")] * (page.stem == "exporting")
        yield pytest.param(page, marks=marks, id=page.relative_to(ROOT).as_posix())


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_page(page, tmp_path, monkeypatch, compile_cache, request):
    if not request.config.option.slow:  # Inductor takes half a minute to compile one small model.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks(page)), {"__name__": "__main__"})


def test_no_example_escapes_by_its_fence():
    """Only blocks that are marked `python` are run."""
    for page in some([ROOT / "README.md", *ROOT.glob("docs/**/*.md")]):
        assert not re.search(r"```(py|pycon|python3)\n", page.read_text("utf-8")), page


def test_adding_an_op(run_python):
    run_python("\n".join(some(code_blocks("docs/adding-an-op.md"))))


NATIVE_SCALE_CHECKS = """
from pathlib import Path

import pytest
from cvops.backends.bindings import load_library

built = load_library(Path("scale.so").absolute())
cpu.library = lambda: built
for sample in *record.samples(), *record.empty():
    for dtype in torch.float64, torch.float16:
        check_parity(record, record.arguments(sample, "cpu", dtype), "cpu")
with pytest.raises(ValueError, match="^scale: gain has shape"):
    _forward(*record.invalid()[0].args)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux's c++")
def test_adding_an_ops_kernel_and_plan(run_python, tmp_path):
    """Builds a library of the page's C++ and the two core folders, and runs the op on that."""
    page, backends = "docs/adding-an-op.md", ROOT / "backends"
    (tmp_path / "scale.cpp").write_text("\n".join(some(code_blocks(page, "cpp"))))
    sources = *backends.glob("common/core/*.cpp"), *backends.glob("cpu/core/*.cpp"), "scale.cpp"
    flags = [
        *("-std=c++17", "-shared", "-fPIC", f"-I{backends}"),
        f'-DCVOPS_INTERFACE_VERSION="{interface_version(backends)}"',
        f"-Wl,--version-script={backends}/common/core/exports.map",
    ]
    subprocess.run(["c++", *flags, *sources, "-o", "scale.so"], cwd=tmp_path, check=True)
    run_python("\n".join([*code_blocks(page), NATIVE_SCALE_CHECKS]))


def test_adding_a_backend(run_python, install_plugin):
    page = "docs/adding-a-backend.md"
    source, usage = code_blocks(page)
    group, name, target = re.search(
        r'\."(.+)"]\n(\w+) = "(.+)"', code_blocks(page, "toml")[0]
    ).groups()
    site = install_plugin(source, f"[{group}]\n{name} = {target}\n")
    run_python(usage, path=site)
    assert "backend acme" in run_python(["-m", "cvops", "info"], path=site).stdout
    check = ["-m", "cvops", "check", "--device", "cpu", "--only", "ms_deform_attn", "tin_shift"]
    report = run_python(check, path=site).stdout
    assert re.search(r"acme +float32 +\d+ ok", report)


def test_the_reference_has_every_name_once():
    names = [name for page in reference.family_pages() for name in page.names]
    assert sorted(names) == sorted(cvops.__all__)
    modules = {page.module.__name__ for page in reference.module_pages()}
    assert {"cvops.compat.spconv", "cvops.registry", "cvops.testing"} <= modules


def test_the_table_of_ops_has_a_row_for_each_record():
    """test_export.py holds each op to its record's `has_onnx_form`."""
    rows = [line.strip("| ").split(" | ") for line in op_table().splitlines() if line[:3] == "| `"]
    assert sorted(row[0].strip("`") for row in rows) == sorted(RECORDS)
    for op, _, dtypes, gradients, _, onnx, plan in rows:
        record = RECORDS[op.strip("`")]
        assert dtypes in ("f64, f32, f16, bf16", "integers")
        assert (gradients != "none") == bool(record.differentiable)
        assert (onnx == "standard") == record.has_onnx_form
        assert (plan == "yes") == (record.op in plans())


def test_the_manuals_formulas_give_the_shapes_of_the_nodes_outputs():
    for op in some(plans()):
        check_formulas(RECORDS[op])


def check_formulas(record):
    op, args = record.op, record.arguments(record.smooth()[1])
    values = {}
    for name, arg in zip(operators()[op].argument_names, args):
        items = getattr(arg, "shape", arg)
        is_list = isinstance(items, (tuple, list))
        values |= {f"{name}[{i}]": x for i, x in enumerate(items)} if is_list else {name: arg}
    outputs = as_tuple(getattr(torch.ops.cvops, op)(*args))
    for output, formal in zip(outputs, formal_outputs(op, args), strict=True):
        assert (output.dtype, output.dim()) == (formal.dtype, formal.dim())
        for size, formula in zip(output.shape, map(sympy.sympify, formal.shape)):
            if str(formula) not in ("N", "M"):
                assert formula.subs({x: values[x.name] for x in formula.free_symbols}) == size


def test_links_that_leave_docs_reach_a_copy_in_the_site(tmp_path):
    (tmp_path / "docs/guides").mkdir(parents=True)
    page = tmp_path / "docs/guides/page.md"
    page.write_text("[a](../../NOTES.md#top) [b](../../absent.c) [c](https://example.org/x)")
    (tmp_path / "NOTES.md").write_text("[code](host.c) [back](docs/guides/page.md)")
    (tmp_path / "host.c").write_text("int main;\n")
    sources = Sources(tmp_path / "docs")
    assert sources.linked_from([page]) == [tmp_path / "NOTES.md", tmp_path / "host.c"]
    assert sources.markdown_of(page) == (
        "[a](../source/NOTES.md#top) [b](../../absent.c) [c](https://example.org/x)"
    )
    assert (
        sources.markdown_of(tmp_path / "NOTES.md") == "[code](host.c.md) [back](../guides/page.md)"
    )
    assert "int main;" in sources.markdown_of(tmp_path / "host.c")
