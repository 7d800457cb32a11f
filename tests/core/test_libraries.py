"""The kernel libraries: what they link, their C interface, and its version."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from support import ROOT, some

import cvops.backends
from cvops.backends import bindings, cpu
from cvops.backends.bindings.interface import interface_version

INSTALLED = Path(cvops.backends.__path__[0])
LIBRARIES = sorted(INSTALLED.glob("c*/libcvops_*"))
RUNTIME_HOSTS = sorted(INSTALLED.glob("bindings/libcvops_*"))


def needs(*programs):
    missing = [each for each in programs if shutil.which(each) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(programs)}")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@needs("nm", "readelf")
@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF files")
@pytest.mark.parametrize("path", LIBRARIES + RUNTIME_HOSTS, ids=lambda path: path.name)
def test_a_library_knows_neither_python_nor_torch_nor_openmp(path):
    needed = some(re.findall(r"NEEDED.*\[(.*?)\.so", output_of("readelf", "--dynamic", path)))
    runtimes = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?)|ld-linux.*"
    assert [each for each in needed if not re.fullmatch(runtimes, each)] == []
    if path in RUNTIME_HOSTS:  # They look their runtime's functions up when they are loaded.
        assert not re.search(r"torch|Ort| _?Py", output_of("nm", "--dynamic", "-u", path))
        return
    symbols = output_of("nm", "--demangle", path)
    assert "cvops::" in symbols
    assert (
        re.findall(r" (?:_?Py[A-Z_]|GOMP_|omp_|__kmpc|c10::|at::|torch|pybind11).*", symbols) == []
    )
    exported = output_of("nm", "--dynamic", "--defined-only", path)
    assert [line.split()[-1] for line in exported.splitlines()] == ["cvops_library"]


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_library_path_names_an_installed_file(runtime):
    assert Path(cvops.library_path(runtime)) in [path.resolve() for path in RUNTIME_HOSTS]


def test_library_path_refuses_another_runtime():
    with pytest.raises(ValueError, match="runtime is 'tensorrt'; expected one of"):
        cvops.library_path("tensorrt")


def test_only_the_host_is_tied_to_a_python():
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    assert [path.name for path in INSTALLED.rglob(f"*{suffix}")] == [f"_host{suffix}"]
    assert cpu.library().path.name in [path.name for path in LIBRARIES]


def test_the_best_instruction_set_of_this_processor_is_chosen(monkeypatch):
    """torch asks the processor for itself. test_results.py compares each variant's results."""
    variants = {"AVX512": ["baseline", "avx2", "avx512"], "AVX2": ["baseline", "avx2"]}
    expected = variants.get(torch.backends.cpu.get_cpu_capability(), ["baseline"])
    available = cpu.instruction_sets()
    assert available[: len(expected)] == expected
    assert [cpu.library_for(isa).constants["isa"] for isa in available] == available
    monkeypatch.delenv("CVOPS_CPU_ISA", raising=False)
    assert cpu.library.__wrapped__().constants["isa"] == available[-1]


@needs("cc")
@pytest.mark.skipif(sys.platform == "win32", reason="the example uses POSIX threads")
def test_a_c_program_runs_ops(tmp_path, monkeypatch):
    # macOS records the library's own name for itself in the program, and not the path given here.
    monkeypatch.setenv("DYLD_LIBRARY_PATH", str(INSTALLED / "cpu"))
    program, source = tmp_path / "host", Path(__file__).with_name("c_host.c")
    flags = "-std=c11", "-pedantic", "-Wall", "-Werror", "-pthread", f"-I{INSTALLED / 'include'}"
    for isa in cpu.instruction_sets():
        output_of("cc", *flags, source, cpu.library_for(isa).path, "-o", program)
        assert output_of(program).splitlines() == [
            "kept 1 2",
            "status 1: nms: there is no option iou_treshold; "
            "expected iou_threshold, max_num, offset, score_threshold",
            "status 1: nms: scores has shape (2); expected (3)",
            "mean IoU 0.25",
            "blocks not released 0, threads used",
            "status 2: there is no memory for an output or for scratch",
        ]


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("cpu/rearrange/tin_shift.cpp", "Arg<kIndex, 2> shift", "Arg<kInt32, 2> shift", True),
        ("cuda/rearrange/tin_shift.cu", "int64_t direction", "int64_t way", True),
        (
            "common/roi/boxes.h",
            "bool aligned, clockwise, rounded, is_level;",
            "bool aligned;",
            True,
        ),
        ("common/points/reduction.h", "sum, mean,", "mean, sum,", True),
        ("include/cvops_kernels.h", "int32_t device;", "int64_t device;", True),
        ("cpu/rearrange/tin_shift.cpp", "std::memcpy", "std::memmove", False),
        ("common/points/reduction.h", "// The CPU always is.", "", False),
    ],
)
def test_the_version_follows_the_declarations_alone(tmp_path, file, old, new, changes):
    for name in {file, "include/cvops_kernels.h"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "backends" / name, tmp_path / name)
    before, text = interface_version(tmp_path), (tmp_path / file).read_text("utf-8")
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new), "utf-8")
    assert (interface_version(tmp_path) != before) == changes


def test_a_library_of_another_version_is_refused(tmp_path):
    version, stale = bindings.host().interface_version.encode(), tmp_path / "libcvops_stale.so"
    stale.write_bytes(cpu.library().path.read_bytes().replace(version, b"0" * len(version)))
    with pytest.raises(ImportError, match=r"stale\.so is from another version.*reinstall cvops"):
        bindings.load_library(stale)


def test_common_code_includes_no_backend():
    for path in some((ROOT / "backends/common").rglob("*.[hc]*")):
        if path.suffix in (".h", ".cpp"):
            assert not re.search(r'#include "(cpu|cuda)/', path.read_text("utf-8")), path


def test_the_host_keeps_the_gil_off(run_python):
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("needs a free-threaded Python")
    run_python("""
        import sys, torch, cvops
        assert not sys._is_gil_enabled()
        cvops.use_backend("cpu")(cvops.bias_act)(torch.ones(3))
        assert not sys._is_gil_enabled()
    """)
