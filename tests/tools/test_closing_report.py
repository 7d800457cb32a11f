"""What `cvops run` says at the end: what ran, what did not, and why a program failed."""

import argparse
import io
import pickle
import sys
import textwrap

import numpy as np
import pytest
import torch
from support import slow
from torch.utils import cpp_extension

import cvops
from cvops import _usage
from cvops.registry import backends
from cvops.tools.wrapper import report, settings
from cvops.tools.wrapper.failures import diagnose

RUN = ["-m", "cvops", "run"]
LACKS = "it imports torch_sparse, which is compiled code that cvops does not supply"
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def write(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def closing_lines(tmp_path, monkeypatch, capfd):
    """Logs this process as `cvops run` would. Calling the result ends the run."""
    (log := tmp_path / "log").mkdir()
    monkeypatch.setattr(_usage, "FOLDERS", [str(log)])
    monkeypatch.setattr(_usage, "_recorded", {})

    def close():
        report.close(str(log))
        return [line.removeprefix("cvops: ") for line in capfd.readouterr().err.splitlines()]

    return close


# ---- What ran


def test_one_line_when_all_is_well(closing_lines):
    _usage.record("applied", "mmcv._ext", "mmcv", "")
    cvops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    cvops.bias_act(torch.ones(1))
    with cvops.use_backend("python"):
        cvops.upfirdn2d(torch.ones(1, 1, 1, 1), None)
    assert closing_lines() == [
        "bias_act, nms ran on the cpu backend; upfirdn2d ran on the python backend"
    ]


def test_why_ops_fell_to_the_python_backend(closing_lines, monkeypatch):
    monkeypatch.delitem(backends()["cpu"].kernels, "nms")
    cvops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    torch.func.functionalize(cvops.bias_act)(torch.ones(1))
    ran, first, second = closing_lines()
    passed_over = "fell to the python backend, because the cpu backend was passed over"
    assert ran == "bias_act, nms ran on the python backend"
    assert first == f"nms {passed_over}: it has no kernel for nms"
    assert second.startswith(f"bias_act {passed_over}: only the python backend supports")


ADAPTER = """
    from cvops.compat import Adapter, Declined

    adapter = Adapter("acme", "Acme's extension.")
    adapter.extension("acme_ops", contents={}, import_only=["blur"])

    @adapter.patch("acme_layer_*")
    def patch(module):
        raise Declined("it is 'mine'")

    adapter.install()
    import acme_ops
"""


def test_what_the_hooks_served_declined_and_lacked(run_python, write):
    program = """
    for number in range(6):
        __import__(f"acme_layer_{number}")
    try:
        acme_ops.blur()
    except NotImplementedError:
        pass
    """
    write("main.py", ADAPTER + program)
    for number in range(6):
        write(f"acme_layer_{number}.py")
    layers = ", ".join(f"acme_layer_{number}" for number in range(4))
    assert run_python([*RUN, "main.py"]).stderr.splitlines() == [
        "cvops: no op ran, though cvops served acme_ops",
        f"cvops: the acme hook declined {layers} and 2 more: it is 'mine'",
        "cvops: the acme hook has no kernel behind acme_ops.blur",
    ]


def test_reasons_that_quote_sizes_do_not_flood_the_report(closing_lines):
    for size in range(1000):
        _usage.record("declined", "pool", "acme", f"it has {size} boxes")
    assert len(closing_lines()) < 10


def test_a_script_that_runs_several_pythons_ends_with_all_of_their_ops(run_python, write):
    write("op.py", "import sys; from cvops._usage import record; record('ran', sys.argv[1], 'cpu')")
    python = "%1" if sys.platform == "win32" else '"$1"'
    steps = "".join(f"{python} op.py {op}\n" for op in ("nms", "nms", "knn"))
    shell = ["cmd", "/c", "all.bat"] if sys.platform == "win32" else ["sh", "all.sh"]
    write(shell[-1], f"{steps}echo done >&2\n")
    errors = run_python([*RUN, *shell, sys.executable]).stderr
    lines = [line.strip() for line in errors.splitlines()]
    first, both = "cvops: nms ran on the cpu backend", "cvops: knn, nms ran on the cpu backend"
    assert lines == (["done", both] if sys.platform == "win32" else [first, both, "done"])


# ---- Where a failure is found

WORKER = """
    import multiprocessing, sys

    def work():
        import torch_sparse

    if __name__ == "__main__":
        worker = multiprocessing.get_context({!r}).Process(target=work)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("import torch_sparse", id="itself"),
        pytest.param("import sys; sys.excepthook = print; import torch_sparse", id="own hook"),
        pytest.param(WORKER.format("spawn"), id="spawned"),
        pytest.param(
            WORKER.format("fork"),
            id="forked",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="needs fork"),
        ),
        pytest.param(
            """
            import subprocess, sys
            if sys.argv[1:]:
                import torch_sparse
            sys.exit(max(subprocess.call([sys.executable, "main.py", x]) for x in "01"))
            """,
            id="two children",
        ),
    ],
)
def test_a_failure_in_any_process_is_explained_once(run_python, write, program):
    write("main.py", program)
    write("torch_sparse.py", "raise ModuleNotFoundError(\"No module named 'torch_sparse'\")")
    errors = run_python([*RUN, "main.py"], status=1).stderr
    assert errors.splitlines()[-2] == f"cvops: main.py failed because {LACKS}."
    assert errors.count("cvops: ") == 1


@slow
def test_a_failure_under_torchrun(run_python, write):
    write("main.py", "import simple_knn")
    launcher = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=localhost:0"
    options = "--local-addr=localhost --nproc-per-node=2 main.py"
    errors = run_python([*RUN, *launcher.split(), *options.split()], status=1).stderr
    assert errors.splitlines()[-2].startswith("cvops: main.py failed because it imports simple_knn")


def test_an_exception_that_was_handled_is_not_blamed(run_python, write):
    program = """
        import code
        code.InteractiveInterpreter().runsource("import simple_knn")  # It sets sys.last_value.
    """
    write("main.py", program)
    assert run_python([*RUN, "main.py"]).stderr.endswith("\ncvops: no op ran\n")


def diagnosis_of(program, **names):
    with pytest.raises(Exception) as caught:
        exec(textwrap.dedent(program), {"torch": torch, "np": np, **names})
    return " ".join(diagnose(caught.value) or ())


@pytest.mark.parametrize(
    ("handler", "is_blamed"),
    [
        ("raise RuntimeError('see the README') from error", True),
        ("raise RuntimeError('see the README')", True),
        ("1 / 0", False),
        ("fall_back()", False),
    ],
)
def test_a_missing_extension_is_blamed_only_if_the_handler_restates_it(handler, is_blamed):
    def fall_back():
        raise ValueError

    program = f"try:\n import simple_knn\nexcept ImportError as error:\n {handler}"
    assert ("simple_knn" in diagnosis_of(program, fall_back=fall_back)) == is_blamed


def test_a_data_loaders_worker_is_heard():
    program = """
        from torch._utils import ExceptionWrapper
        try:
            np.float
        except AttributeError:
            wrapped = ExceptionWrapper(where="in DataLoader worker process 0")
        wrapped.reraise()
    """
    assert "np.float, which NumPy 1.24 removed" in diagnosis_of(program)


# ---- Causes


@pytest.fixture
def project(write, tmp_path, monkeypatch):
    write("README.md")
    write("my_detector/__init__.py")
    write("setup.py", "[CUDAExtension('blur', ['b.cu']), CppExtension('my_detector._C', ['c.cc'])]")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_detector", None)


def raising(error):
    return f"raise {type(error).__name__}({str(error)!r})"


def missing(module):
    return raising(ModuleNotFoundError(f"No module named {module!r}"))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("import blur", "setup.py:1 builds it"),
        ("from my_detector import _C", "it imports my_detector._C, which is compiled"),
        (missing("xformers"), "`pip install xformers`"),
        (missing("detectron2"), "contains detectron2/ on PYTHONPATH"),
        (missing("mmcv"), "pip install mmcv-lite"),
        (missing("pkg_resources"), 'pip install "setuptools<81"'),
        ("import torch._six", "`math.inf` for inf"),
        ("def make_grid(): ...\nmake_grid(range=(-1, 1))", "`value_range`"),
        ("np.int", "write `int`"),
        (raising(AttributeError("module 'numpy' has no attribute 'long'")), "numpy>=2"),
        (raising(ImportError("/a/b.so: undefined symbol: _ZN3c104cuda")), "b.so was compiled for"),
        (raising(AssertionError("Torch not compiled with CUDA enabled")), "run --device cpu"),
        *(
            pytest.param(program, "cvops run --device cpu", marks=without_a_gpu)
            for program in (
                "torch.ones(1).cuda()",
                "torch.cuda.Stream()",
            )
        ),
    ],
)
def test_a_known_cause(project, program, words):
    assert words in diagnosis_of(program)


@pytest.mark.parametrize(
    "program",
    [
        "import a_package_that_is_not_installed",
        "import my_ext",
        "from my_detector import misspelt",
        "np.flaot",
        "np.integer_",
        missing("xformers.renamed"),
        raising(ValueError("No module named 'pkg_resources'")),
        raising(RuntimeError("CUDA out of memory")),
        raising(ImportError("/a/b.so: undefined symbol: png_read")),
        raising(ImportError("cannot import name 'ModelOfNextYear' from 'transformers'")),
        "import io; torch.load(io.BytesIO(b'version https://git-lfs'), weights_only=True)",
    ],
)
def test_no_cause_is_guessed(project, program):
    assert diagnosis_of(program) == ""


@pytest.mark.parametrize(
    ("package", "version", "program", "cure"),
    [
        ("numpy", "2", "np.float_", "numpy<2"),
        ("numpy", "2", "from numpy import Inf", "numpy<2"),
        ("numpy", "2", "np.ones(1).ptp()", "numpy<2"),
        ("PIL", "10", "import PIL.Image; PIL.Image.ANTIALIAS", "pillow<10"),
        ("transformers", "5", "from transformers import AdamW", "transformers==4.46.3"),
    ],
)
def test_a_name_that_a_package_has_removed(package, version, program, cure):
    pytest.importorskip(package, minversion=version)
    assert f'pip install "{cure}"' in diagnosis_of(program)


def test_an_option_of_the_run_changes_the_cure(monkeypatch):
    monkeypatch.setenv(settings.DEVICE, "mps")
    monkeypatch.setenv(settings.LISTS["without"], "dcn")
    no_gpu = RuntimeError("No CUDA GPUs are available")
    assert "`--device mps` does not cover" in diagnosis_of(raising(no_gpu))
    assert "Leave out `--without dcn`" in diagnosis_of(missing("DCNv3"))


def test_a_build_that_fails(tmp_path):
    program = f"load('blur', ['absent.cu'], build_directory={str(tmp_path)!r})"
    assert "could not build the extension blur" in diagnosis_of(program, load=cpp_extension.load)


def test_a_function_that_a_stand_in_lacks(run_python, write):
    write("main.py", ADAPTER + "    acme_ops.blur()")
    last_lines = run_python([*RUN, "main.py"], status=1).stderr.splitlines()[-2:]
    assert last_lines[0].endswith("because cvops has no kernel behind acme_ops.blur.")


@pytest.mark.skipif(torch.__version__ < "2.6", reason="weights_only is the default from torch 2.6")
@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_the_cure_for_weights_only_works(monkeypatch):
    torch.save(argparse.Namespace(epoch=3), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError) as caught:
        torch.load(io.BytesIO(file.getvalue()))
    cause, cure = diagnose(caught.value)
    assert "holds argparse.Namespace" in cause
    (setting,) = (word.rstrip(",") for word in cure.split() if word.startswith("TORCH"))
    monkeypatch.setenv(*setting.split("="))
    assert torch.load(io.BytesIO(file.getvalue())).epoch == 3


def test_the_run_does_not_apply_that_cure_itself(run_python, write):
    write("main.py", "import os; print([x for x in os.environ if 'WEIGHTS_ONLY' in x])")
    assert run_python([*RUN, "main.py"]).stdout == "[]\n"
