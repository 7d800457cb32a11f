"""A program that works without a package keeps its own code, and any other gets the stand-in."""

import sys
from importlib.machinery import PathFinder

import pytest

import cvops.compat

pytestmark = pytest.mark.skipif(
    any(PathFinder.find_spec(x) for x in ("torch_scatter", "torch_cluster", "pointops")),
    reason="a real package is installed",
)


def guarded(on_error, then="", on_success="pass", errors="ImportError"):
    attempt = f"try:\n  import torch_scatter\n  {on_success}\n"
    return f"{attempt}except {errors}:\n  {on_error}\ndef pool(x):\n  {then or 'pass'}\n"


CALL = "return torch_scatter.scatter(x)"
PROBE = "from importlib.util import find_spec\n"
WITH_FALLBACKS = {
    "a function": guarded("def scatter(x): raise ValueError"),
    "another import": guarded("import math as torch_scatter", errors="(OSError, ImportError)"),
    "a flag": guarded("HAS = False", "return 1 if HAS else 2", "HAS = True"),
    "a flag for other files": guarded("HAS = False", on_success="HAS = True", errors=""),
    "None": guarded("torch_scatter = None", f"if torch_scatter is not None: {CALL}"),
    "suppress": """
        from contextlib import suppress
        scatter = None
        with suppress(ImportError):
            from torch_scatter.scatter import scatter
        pool = scatter or sum
    """,
    "in a function": """
        def pool(x):
            try:
                from torch_scatter import scatter_sum
                return scatter_sum(x)
            except Exception:
                pass
            return sum(x)
        pool([])
    """,
    "find_spec": f"{PROBE}if find_spec('torch_scatter'): import torch_scatter",
    "in the importer": "try:\n  from fast import pool\nexcept ImportError:\n  pool = sum",
}
WITHOUT_FALLBACKS = {
    "no guard": "import torch_scatter",
    "ignored": guarded("pass", CALL, errors="Exception as e"),
    "a warning": guarded("import warnings; warnings.warn('Install it.')", CALL),
    "raised": guarded("raise RuntimeError('Install it.')"),
    "an exit": guarded("import sys; sys.exit(1)"),
    "another error": guarded("pool = sum", errors="KeyError"),
    "None": guarded("torch_scatter = None", CALL),
    "None, asserted": guarded("torch_scatter = None", f"assert torch_scatter is not None; {CALL}"),
    "a flag, demanded": guarded("HAS = False", "if not HAS: raise ImportError", "HAS = True"),
    "find_spec": f"{PROBE}assert find_spec('torch_scatter')\nimport torch_scatter",
    "ignored in the importer": "try:\n  from fast import pool\nexcept ImportError:\n  pass",
    "a guard of the whole program": """
        def main():
            import fast
        try:
            main()
        except Exception as error:
            status = str(error)
    """,
}


@pytest.mark.parametrize("case", WITH_FALLBACKS)
def test_a_program_keeps_its_fallback(project, case):
    project.write("fast", "from torch_scatter import scatter as pool")
    project.run(WITH_FALLBACKS[case])
    assert "torch_scatter" not in sys.modules
    ((subject, reason),) = project.declined()
    assert subject == "torch_scatter" and "--add torch_scatter" in reason


@pytest.mark.parametrize("case", WITHOUT_FALLBACKS)
def test_a_program_without_one_gets_the_stand_in(project, case):
    project.write("fast", "from torch_scatter import scatter as pool")
    project.run(WITHOUT_FALLBACKS[case])
    assert cvops.compat.is_stand_in(sys.modules["torch_scatter"]) and not project.declined()


@pytest.mark.parametrize("package", ["torch_cluster", "pointops", "pointnet2_ops", "knn_cuda"])
def test_the_other_packages_follow_the_same_rule(project, package):
    assert not project.run(WITH_FALLBACKS["a flag"].replace("torch_scatter", package)).HAS


def test_torch_geometric_gets_the_searches_that_it_lacks(project):
    source = WITH_FALLBACKS["a flag for other files"].replace("torch_scatter", "torch_cluster")
    project.write("torch_geometric.typing", source)
    assert project.run("from torch_geometric.typing import HAS").HAS


@pytest.mark.parametrize(("options", "answer"), [([], "2"), (["--add", "torch_scatter"], "1")])
def test_the_command_supplies_it_on_request(run_python, options, answer):
    program = WITH_FALLBACKS["a flag"] + "print(pool(0))"
    result = run_python(["-m", "cvops", "run", *options, "python", "-c", program])
    assert result.stdout.strip() == answer
    assert ("hook declined torch_scatter" in result.stderr) == (not options)
