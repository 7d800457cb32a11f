"""cvops outlives the loss of any private interface of torch, and keeps them all in one package."""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from small_model import results_on_the_cpu_backend
from support import ROOT, TESTS, slow

from cvops.registry import torch_internals
from cvops.registry.torch_internals import lookup, optional, private_api, public_api

HERE = Path(__file__).parent
# This one is looked for on first use, and all others at import.
LATE = "torch.fx.experimental.symbolic_shapes.statically_known_true"
AT_IMPORT = [name for name in lookup.required if name != LATE]


# ---- With every interface


def test_this_release_of_torch_has_them_all():
    assert torch_internals.is_known(True)
    assert LATE in lookup.required
    assert not torch_internals.missing


def test_a_build_without_cuda_does_not_warn(run_python):
    program = """
        import torch
        from hiding import import_cvops_without

        vars(torch._C).pop("_cuda_getCurrentRawStream", None)
        torch.backends.cuda.is_built = lambda: False
        assert import_cvops_without([]) == []
        from cvops.tools.cli import main

        main(["info"])
    """
    output = run_python(program, path=HERE, CVOPS_PUBLIC_ROUTE="0").stdout
    assert re.search(r"^route +direct", output, re.MULTILINE)


# ---- Without them


@pytest.mark.skipif(sys.platform != "linux", reason="it forks after a backward pass")
def test_without_each_one_alone(run_python, tmp_path):
    torch.save(results_on_the_cpu_backend(), tmp_path / "expected.pt")
    program = f"""
        import warnings
        import torch
        from hiding import import_cvops_and_expect_one_warning, succeeds_in_a_fork

        def check(name):
            import_cvops_and_expect_one_warning([name])
            import small_model
            from cvops.registry import torch_internals

            assert torch_internals.ON_PUBLIC_ROUTE
            warnings.simplefilter("error")
            torch.testing.assert_close(small_model.results_on_the_cpu_backend(), expected)

        expected = torch.load("expected.pt", weights_only=True)
        # torch imports much on the first use of each of these. Here it does so once for all forks.
        torch.testing.assert_close(expected, expected)
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, x)
        failed = [name for name in {AT_IMPORT} if not succeeds_in_a_fork(check, name)]
        assert not failed, failed
    """
    run_python(program, path=HERE, OMP_NUM_THREADS="1")


def run_tests_without_any(run_python, *arguments):
    """Returns what `cvops info` says there."""
    program = f"""
        import sys
        import pytest
        from hiding import import_cvops_and_expect_one_warning

        import_cvops_and_expect_one_warning({AT_IMPORT})
        from cvops.tools.cli import main

        main(["info"])
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *{list(map(str, arguments))}]))
    """
    return run_python(program, path=HERE).stdout


def test_without_any(run_python):
    output = run_tests_without_any(run_python, HERE / "test_either_route.py")
    assert re.search(r"^route +public: .* torch lacks .*_is_tracing", output, re.MULTILINE)


@slow
@pytest.mark.parametrize("subject", ["compile", "derivatives", "errors", "results", "saving"])
def test_every_op_without_any(run_python, subject):
    # These force a native backend under torch.func, which the public route refuses.
    refused = "(func_grad or vmap_and_per_sample) and not python"
    file = TESTS / "generic" / f"test_{subject}.py"
    assert " passed" in run_tests_without_any(run_python, file, "-k", f"not ({refused})")


def test_the_public_route_can_be_asked_for(run_python):
    program = """
        import pytest, torch
        from hiding import import_cvops_without

        assert import_cvops_without([]) == []
        import cvops
        from cvops.tools.cli import main

        with cvops.use_backend("cpu"), pytest.raises(cvops.BackendError, match="public route"):
            torch.vmap(cvops.bias_act)(torch.ones(2, 3))
        main(["info"])
    """
    output = run_python(program, path=HERE, CVOPS_PUBLIC_ROUTE="1").stdout
    assert re.search(r"^route +public: .*CVOPS_PUBLIC_ROUTE", output, re.MULTILINE)


def test_the_one_that_is_looked_for_late_warns_once(monkeypatch):
    monkeypatch.delattr(LATE)
    for name, value in ("required", []), ("missing", []), ("_has_warned", False):
        monkeypatch.setattr(lookup, name, value)
    with pytest.warns(RuntimeWarning, match=LATE) as caught:
        assert not torch_internals.is_known(True)
        assert not torch_internals.is_known(True)
    assert len(caught) == 1


def test_a_tracer_that_cannot_be_paused_is_an_error(monkeypatch):
    def size_outside_the_trace(x):
        with torch_internals.untraced():
            return x * len(x)

    monkeypatch.setattr(optional, "_set_tracer", None)
    assert size_outside_the_trace(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="cannot pause"):
        torch.jit.trace(size_outside_the_trace, torch.ones(2))


def test_the_public_stream_is_the_current_one_of_that_device(monkeypatch):
    streams = {1: SimpleNamespace(cuda_stream=77)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    assert public_api.current_raw_stream(1) == 77


def test_each_quick_answer_has_a_public_counterpart():
    names = re.findall(r"= _api\.(\w+)", inspect.getsource(torch_internals))
    assert "is_observed" in names
    assert all(name in vars(private_api) and name in vars(public_api) for name in names)


# ---- Where they may be used

# These have no underscore, and are no more public for that.
UNMARKED = {"experimental", "to_save", "shape_env", "DispatchKey", "parse_schema", "flop_registry"}
# Subclasses of nn.Module are meant to override this. torch_internals checks that it still exists.
OVERRIDDEN = {"_load_from_state_dict"}


def private_attributes():
    """Those of the torch objects that cvops handles, whichever variable holds one."""
    objects = torch.empty(0), torch.nn.Conv2d(1, 1, 1), torch.ops.aten.add.Tensor
    names = {name for each in objects for name in dir(each) if is_private(name)}
    return (names | {"_metadata", "_dynamo_marked_constant"} | UNMARKED) - OVERRIDDEN


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    nodes, attributes = list(ast.walk(ast.parse(source))), private_attributes()
    from_torch, paths, found = {"torch"}, [], []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
                    paths.append(path)
    # A class may have an attribute of its own with the name of one of a tensor's or an operator's.
    own = {ast.unparse(x) for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)}
    own = {x for x in own if x.startswith("self.") and x[5:] not in vars(torch.nn.Module())}
    own |= {f"{x.name}._version" for x in nodes if isinstance(x, ast.ClassDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            if text.split(".")[0] in from_torch and not text.startswith("torch.ops.cvops."):
                paths.append(text)
            elif node.attr in attributes and text not in own:
                found.append(text)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in attributes or re.fullmatch(r"torch\._[\w.]+|FuncTorch\w+", node.value):
                found.append(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), getattr(node.args[1], "value", "")
            if owner.split(".")[0] in from_torch:
                paths.append(f"{owner}.{name}")
    return found + [x for x in paths if any(is_private(y) or y in UNMARKED for y in x.split("."))]


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._is_tracing()",
        "from torch import _C",
        "import torch._dynamo",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "from torch.autograd import forward_ad as dual; dual._current_level",
        "getattr(torch.compiler, '_is_exporting_flag')",
        "torch.ops.aten._unsafe_view",
        "tensor._version",
        "self._modules = {}",
        "getattr(layer, '_forward_hooks')",
        "ctx.to_save",
        "library.impl(name, kernel, 'FuncTorchBatched')",
    ],
)
def test_the_search_finds_a_private_name(source):
    assert private_uses(source)


def test_only_torch_internals_uses_private_names():
    allowed = {"private_api.py", "optional.py"}
    found = {
        str(path.relative_to(ROOT)): uses
        for folder in ("api", "backends", "ops", "registry", "tools")
        for path in (ROOT / folder).rglob("*.py")
        if not (path.parent.name == "torch_internals" and path.name in allowed)
        and (uses := private_uses(path.read_text("utf-8")))
    }
    # The public route asks whether the compiler has been imported, and is right with either answer.
    assert found == {str(Path("registry/torch_internals/public_api.py")): ["torch._dynamo"]}
