"""Importing, the environment, and binaries that are missing or damaged. Each in a new process."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cvops
import cvops.tools
from cvops.backends import cpu, cuda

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
        assert not any(name.endswith(("._kernels", "._baseline")) for name in added)
    """)


def test_cvops_backend(run_python):
    assert run_python(CALL, CVOPS_BACKEND="python").stdout == "python\n"
    assert "there is no backend 'fast'" in run_python(CALL, 1, CVOPS_BACKEND="fast").stderr


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_cvops_cpu_isa(run_python, isa):
    if isa not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {isa}")
    program = f"{CALL}print(cvops.backends.cpu.backend.describe()['instruction set'])"
    assert run_python(program, CVOPS_CPU_ISA=isa).stdout.startswith(f"cpu\n{isa} ")


def test_an_unknown_instruction_set(run_python):
    result = run_python(CALL, CVOPS_CPU_ISA="sse9")
    assert "CVOPS_CPU_ISA is 'sse9'; unset it, or choose from ['baseline'" in result.stderr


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
    [(Path.unlink, "installed without it"), (lambda path: path.write_text("x" * 99), "_baseline")],
    ids=["missing", "garbage"],
)
def test_a_broken_binary_warns_once_and_python_runs(run_python, copy_of_cvops, damage, cause):
    for binary in copy_of_cvops.glob("backends/cpu/*.so"):
        damage(binary)
    site = copy_of_cvops.parent
    result = run_python(["-W", "always", "-c", CALL], path=site)
    assert result.stdout == "python\n"
    assert result.stderr.count("BackendWarning: cvops: the cpu backend failed to load") == 1
    assert cause in result.stderr
    assert "reinstall cvops" in result.stderr
    assert cause in run_python(["-m", "cvops", "info"], path=site).stdout
    check = run_python(["-m", "cvops", "check", "--device", "cpu"], 1, path=site)
    assert "FAILED to load" in check.stdout


def test_info_survives_a_binary_that_crashes_on_loading(run_python, copy_of_cvops):
    (binary,) = copy_of_cvops.glob("backends/cpu/_baseline*.so")
    binary.write_bytes(binary.read_bytes()[:5000])
    report = run_python(["-m", "cvops", "info"], path=copy_of_cvops.parent).stdout
    assert f"{binary} is damaged" in report
    assert "backend python" in report


def test_a_gpu_that_the_binary_does_not_cover_gets_the_cure(monkeypatch):
    module = SimpleNamespace(
        device_problem=lambda index: "no kernel image.", toolkit="13.0", architectures="sm_100+PTX"
    )
    monkeypatch.setattr(cuda, "_module", lambda: module)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    with pytest.raises(RuntimeError, match=r"image\. It .* sm_100.*TORCH_CUDA_ARCH_LIST=8\.6"):
        cuda.backend.load(torch.device("cuda", 0))


def test_a_plugin_that_fails_to_import_breaks_nothing(run_python, install_plugin):
    site = install_plugin("import acme_driver")
    result = run_python(CALL, path=site)
    assert result.stdout == "cpu\n"
    assert "'acme' failed to import" in result.stderr
    assert "No module named 'acme_driver'" in run_python(["-m", "cvops", "info"], path=site).stdout
