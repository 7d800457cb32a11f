"""Importing, the environment, and binaries that are missing or damaged. Each in a new process."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import slow, some

import cvops
import cvops.tools
from cvops.backends import cpu, cuda
from cvops.backends.bindings import Library

CALL = """
import cvops
from cvops.testing import op_records, record_kernels
record = op_records()["ms_deform_attn"]
with record_kernels() as calls:
    for _ in range(2):
        record.function(*record.arguments(record.smooth()[0]))
print(calls[0].backend)
"""


def test_importing_starts_nothing(run_python):
    run_python("""
        import sys, torch
        before, finders = set(sys.modules), list(sys.meta_path)
        import cvops
        added = set(sys.modules) - before
        assert not torch.cuda.is_initialized()
        assert sys.meta_path == finders
        assert {name.split(".")[0] for name in added} <= {"cvops", *sys.stdlib_module_names}, added
        folders = "python", "cpu", "cuda", "triton", "onnx"
        kernels = tuple(f"cvops.backends.{name}." for name in folders)
        assert not any(name.startswith(kernels) for name in added)
    """)


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [("python", 0, "python\n"), pytest.param("fast", 1, "there is no backend 'fast'", marks=slow)],
)
def test_cvops_backend(run_python, name, status, text):
    result = run_python(CALL, status, CVOPS_BACKEND=name)
    assert text in (result.stderr if status else result.stdout)


def test_cvops_cpu_isa(monkeypatch):
    for isa in some(cpu.instruction_sets()):
        monkeypatch.setenv("CVOPS_CPU_ISA", isa)
        assert cpu.library.__wrapped__().constants["isa"] == isa
    monkeypatch.setenv("CVOPS_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"is 'sse9'; unset it, or choose from \['baseline'"):
        cpu.library.__wrapped__()


@pytest.fixture
def copy_of_cvops(tmp_path):
    target = tmp_path / "site" / "cvops"
    shutil.copytree(cvops.__path__[0], target)
    for package in cvops.backends, cvops.ops, cvops.registry, cvops.tools:
        folder = target / package.__name__.removeprefix("cvops.")
        shutil.copytree(package.__path__[0], folder, dirs_exist_ok=True)
    return target


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "installed without it"),
        pytest.param(lambda path: path.write_text("x" * 99), "_baseline", marks=slow),
    ],
    ids=["missing", "garbage"],
)
def test_a_broken_binary_warns_once_and_python_runs(run_python, copy_of_cvops, damage, cause):
    for binary in copy_of_cvops.glob("backends/cpu/libcvops_*"):
        damage(binary)
    site = copy_of_cvops.parent
    commands = (
        "from cvops.tools.cli import main; main(['info']); exit(main(['check', '--device', 'cpu']))"
    )
    result = run_python(["-W", "always", "-c", CALL + commands], 1, path=site)
    assert result.stdout.startswith("python\n")
    assert result.stderr.count("BackendWarning: cvops: the cpu backend failed to load") == 1
    assert cause in result.stderr
    assert "reinstall cvops" in result.stderr
    info, check = result.stdout.split("backend python")
    assert cause in info
    assert "FAILED to load" in check


@slow
def test_info_survives_a_binary_that_crashes_on_loading(run_python, copy_of_cvops):
    (binary,) = copy_of_cvops.glob("backends/cpu/libcvops_baseline.*")
    binary.write_bytes(binary.read_bytes()[:5000])
    report = run_python(["-m", "cvops", "info"], path=copy_of_cvops.parent).stdout
    # Windows refuses such a file, and does not crash.
    assert (f"{binary}: " if sys.platform == "win32" else f"{binary} is damaged") in report
    assert "backend python" in report


@pytest.fixture
def pretend(monkeypatch):
    """A CUDA library built for some architectures, beside one GPU."""

    def set_up(architectures, capability, launch=None, driver=(13, 0), **constants):
        facts = {"toolkit_major": 13, "toolkit_minor": 0, "architectures": architectures}
        facts |= {"imitated_gpu": "", "imitated_partition": 0} | constants
        monkeypatch.setattr(cuda, "library", lambda: Library(Path(), facts, {}, None, launch))
        monkeypatch.setattr(cuda, "_driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)

    return set_up


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [
        ((8, 6), (13, 0), r"image\. It .* sm_100.* Set TORCH_CUDA_ARCH_LIST=8\.6, and reinstall"),
        ((8, 6), (12, 4), r"driver to release 580 or later, or install CUDA 12\.4's nvcc"),
        ((8, 6), (11, 8), r"driver to release 580 or later\. Then"),
        ((7, 0), (13, 0), r"^it needs compute capability 7\.5 .* has 7\.0\. No build"),
    ],
)
def test_a_gpu_that_the_binary_does_not_cover_gets_the_cure(pretend, capability, driver, message):
    def launch(*_):
        raise RuntimeError("cvops: CUDA error: no kernel image.")

    pretend("sm_100 compute_100", capability, launch, driver)
    with pytest.raises(RuntimeError, match=message):
        cuda.backend.load(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("system", "driver", "message"),
    [
        ("linux", (13, 1), r"without it\. Install g\+\+, set CVOPS_BUILD_CUDA=pypi"),
        ("linux", (12, 8), r"without it\. Update .* or install CUDA 12\.8's nvcc"),
        ("win32", (13, 1), r"only for Linux\..* WSL 2\.$"),
    ],
)
def test_the_cure_for_a_missing_cuda_library_suits_the_system(
    monkeypatch, tmp_path, system, driver, message
):
    monkeypatch.delenv("CVOPS_CUDA_LIBRARY", raising=False)
    monkeypatch.setattr(cuda, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(cuda, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(cuda, "_driver_version", lambda: driver)
    with pytest.raises((ImportError, NotImplementedError), match=message):
        cuda.library.__wrapped__()


@pytest.mark.parametrize(
    ("architectures", "capability", "is_portable"),
    [
        ("compute_75", (9, 0), True),
        ("sm_80 compute_80", (8, 9), False),
        ("sm_80 compute_80", (8, 7), True),
        ("sm_80 sm_90 compute_90", (12, 0), True),
    ],
)
def test_info_says_when_the_driver_must_compile(pretend, architectures, capability, is_portable):
    pretend(architectures, capability)
    advice = cuda.backend.describe().get("for a tuned one", "")
    assert ('TORCH_CUDA_ARCH_LIST="{}.{}"'.format(*capability) in advice) == is_portable


def test_info_says_when_the_gpu_is_imitated(pretend):
    pretend("sm_90 compute_90", (9, 0))
    assert "IMITATING" not in cuda.backend.describe()
    limits = {"imitated_gpu": "t4", "imitated_sms": 40, "imitated_shared_bytes": 65536}
    pretend("sm_90 imitating_75", (9, 0), **limits)
    facts = cuda.backend.describe()
    assert facts["architectures"] == "sm_90"
    assert all(x in facts["IMITATING"] for x in ("compute_75", "T4", "40 multi", "64 KiB"))


def test_rocm_is_not_told_to_install_nvcc(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(NotImplementedError, match=r"and this torch is for ROCm\.$"):
        cuda.library.__wrapped__()


def test_a_plugin_that_fails_to_import_breaks_nothing(run_python, install_plugin):
    site = install_plugin("import acme_driver")
    result = run_python(f"{CALL}from cvops.tools.cli import main; main(['info'])", path=site)
    assert result.stdout.startswith("cpu\n")
    assert "'acme' failed to import" in result.stderr
    assert "No module named 'acme_driver'" in result.stdout
