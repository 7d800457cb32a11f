"""The examples in docstrings, README.md and docs/ run as they are printed."""

import doctest
import importlib
import re

import pytest
from support import (
    ROOT,
    slow,
    some,
)

import cvops
from cvops.compat import dcnv2, stylegan2, torchvision


def code_blocks(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (cvops, dcnv2, stylegan2, torchvision)
    for name in module.__all__
    if not isinstance(getattr(module, name), type) and not name.endswith("install")
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_has_an_example(name):
    assert ">>> " in FUNCTIONS[name].__doc__


@pytest.mark.parametrize("name", sorted({each.__module__ for each in FUNCTIONS.values()}))
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed


# Those two change the registry, so they run in a process of their own.
PAGES = [
    x
    for x in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if code_blocks(x) and "adding-" not in x.name
]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(x, id=x.name, marks=[slow] * (x.stem in ("attention", "exporting")))
        for x in sorted(PAGES)
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks(page)), {"__name__": "__main__"})


def test_adding_an_op(run_python):
    run_python("\n".join(some(code_blocks("docs/adding-an-op.md"))))


@slow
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
