"""The examples in docstrings, README.md and docs/ run as they are printed."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import cvops.ops

ROOT = Path(__file__).parents[1]


def code_blocks(page, language="python"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "name", [m.name for m in pkgutil.iter_modules(cvops.ops.__path__) if m.name[0] != "_"]
)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"cvops.ops.{name}"))
    assert attempted
    assert not failed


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
    report = run_python(["-m", "cvops", "check", "--device", "cpu"], path=site).stdout
    assert re.search(r"acme +float32 +\d+ ok", report)
