"""The examples in docstrings, README.md and docs/ run as they are printed."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import cvops
from cvops.compat import dcnv2, stylegan2
from cvops.tools.maintainers import op_table

ROOT = Path(__file__).parents[1]


def code_blocks(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (cvops, dcnv2, stylegan2)
    for name in module.__all__
    if not isinstance(getattr(module, name), type)
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_has_an_example(name):
    assert ">>> " in FUNCTIONS[name].__doc__


@pytest.mark.parametrize("name", sorted({each.__module__ for each in FUNCTIONS.values()}))
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed


def test_the_table_of_ops_is_current():
    assert op_table.table() in (ROOT / "docs/backends.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/backends.md",
        "docs/adding-an-op.md",
        "docs/roi.md",
        "docs/convolution.md",
        "docs/filters.md",
        "docs/losses-and-shifts.md",
        "docs/boxes.md",
        "docs/exporting.md",
    ],
)
def test_page(run_python, page):
    assert code_blocks(page)
    run_python("\n".join(code_blocks(page)))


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
