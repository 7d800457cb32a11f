"""What a source install decides. Shell scripts stand in for the machine's compilers and driver."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT

for package in "setuptools", "pybind11", "ninja":
    pytest.importorskip(package)
if sys.platform != "linux":
    pytest.skip("the stand-ins are for Linux", allow_module_level=True)

sys.path.append(str(ROOT))
from setup_helpers import (  # noqa: E402
    binaries,
    compiling,
    cuda,
    cxx,
    get_requires_for_build_wheel,
    gpus,
)

sys.path.remove(str(ROOT))

KNOWN = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]
SETTINGS = "CXX", "CXXFLAGS", "LDFLAGS", "CUDAHOSTCXX", "CVOPS_BUILD_CUDA", "TORCH_CUDA_ARCH_LIST"
NO_GPU = "sm_80 sm_90 compute_75 compute_80"


class Machine:
    """A machine that has only the programs that a test gives it."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, name, script):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def add_compiler(self, name="c++", **macros):
        macros = macros or {"__GNUC__": 12, "__x86_64__": 1}
        return self.add(name, "\n".join(f"echo '#define {x} {y}'" for x, y in macros.items()))

    def add_gpus(self, *capabilities, driver="580.65.06"):
        lines = f"""printf '%s\\n' {" ".join(capabilities)}"""
        self.add("nvidia-smi", f"case $1 in *compute_cap) {lines};; *) echo {driver};; esac")

    def add_nvcc(self, release, refuses="no compiler"):
        return self.add(
            "nvcc",
            f"""case $* in
                --version) echo 'Cuda compilation tools, release {release}, V{release}.1';;
                --list-gpu-arch) echo {" ".join(f"compute_{n}" for n in KNOWN)};;
                *'{refuses} '*) echo unsupported GNU version >&2; exit 1;;
            esac""",
        )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no toolkit"))
    monkeypatch.setattr(cuda.metadata, "distributions", lambda name: [])
    monkeypatch.chdir(ROOT)
    return Machine(tmp_path)


def fetched():
    return [re.match(r"[\w-]+", each)[0] for each in get_requires_for_build_wheel()]


@pytest.mark.parametrize(
    ("wanted", "in_sight", "expected"),
    [
        ("", [], NO_GPU),
        ("", ["9.0", "9.0"], "sm_90 compute_90"),
        ("", ["6.1"], NO_GPU),
        ("", ["7.0", "8.9"], "sm_89 compute_89"),
        ("", ["13.0"], "compute_121"),
        ("native", ["8.7"], "sm_87 compute_87"),
        ("native", [], NO_GPU),
        ("8.0;9.0", ["7.5"], "sm_80 sm_90 compute_90"),
        ("7.0 7.5+PTX 9.0a", [], "sm_75 sm_90 compute_75 compute_90"),
        ("Pascal;Ampere", [], "sm_80 sm_86 compute_86"),
        ("all", [], "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"),
    ],
)
def test_gpu_targets(machine, wanted, in_sight, expected):
    machine.add_gpus(*in_sight)
    assert " ".join(gpus.gpu_targets(wanted, KNOWN, with_jetsons=False)) == expected


def test_all_gpus_on_arm_include_the_jetsons():
    assert {"sm_87", "sm_110"} < set(gpus.gpu_targets("all", KNOWN, with_jetsons=True))


@pytest.mark.parametrize(("wanted", "message"), [("sm90", "has 'sm90'"), ("Volta", "7.5 or later")])
def test_a_list_of_gpus_that_cannot_be_served(wanted, message):
    with pytest.raises(SystemExit, match=message):
        gpus.gpu_targets(wanted, KNOWN, with_jetsons=False)


@pytest.mark.parametrize(
    ("macros", "expected"),
    [
        (None, ["ziglang"]),
        ({"__GNUC__": 12}, []),
        ({"__GNUC__": 4, "__clang__": 1}, []),
        ({"__GNUC__": 4}, ["ziglang"]),
        ({"__GNUC__": 14, "_WIN32": 1}, ["ziglang"]),
        ({"__STDC__": 1}, ["ziglang"]),
    ],
    ids=["none", "gcc", "clang", "old-gcc", "mingw", "another"],
)
def test_clang_is_fetched_unless_there_is_a_usable_compiler(machine, macros, expected):
    if macros:
        machine.add_compiler(**macros)
    assert fetched() == expected


@pytest.mark.parametrize("variable", ["CXX", "CUDAHOSTCXX"])
def test_a_named_compiler_that_is_missing_is_an_error(machine, monkeypatch, variable):
    machine.add_compiler()
    monkeypatch.setenv(variable, "g++-99")
    with pytest.raises(SystemExit, match=rf"{variable} is set, but g\+\+-99 was not found"):
        fetched()


@pytest.mark.parametrize(
    ("gpu", "driver", "nvcc", "choice", "is_fetched"),
    [
        ("8.6", "580.1", None, "", True),
        ("8.6", "580.1", "11.8", "", True),
        ("8.6", "580.1", "12.1", "1", True),
        ("8.6", "580.1", "12.4", "", False),
        ("8.6", "580.1", None, "0", False),
        ("8.6", "550.1", None, "", False),  # PyPI's toolkit is too new for this driver.
        ("7.0", "580.1", None, "", False),
        (None, None, None, "", False),
        (None, None, "12.4", "pypi", True),
    ],
)
def test_when_nvcc_is_fetched(machine, monkeypatch, gpu, driver, nvcc, choice, is_fetched):
    machine.add_compiler()
    monkeypatch.setenv("CVOPS_BUILD_CUDA", choice)
    if gpu:
        machine.add_gpus(gpu, driver=driver)
    if nvcc:
        machine.add_nvcc(nvcc)
    assert fetched() == ["cuda-toolkit"] * is_fetched


def test_an_old_toolkit_counts_as_absent(machine, monkeypatch, capsys):
    machine.add_compiler()
    machine.add_nvcc("12.0")
    assert cuda.find_toolkit() is None
    assert re.search(r"nvcc is not of CUDA 12\.\d or later", capsys.readouterr().out)
    monkeypatch.setenv("CVOPS_BUILD_CUDA", "1")
    with pytest.raises(SystemExit, match=r"CVOPS_BUILD_CUDA is 1, but .* is not of CUDA 12"):
        cuda.find_toolkit()


def test_a_toolkit_that_refuses_the_compiler(machine, monkeypatch):
    """It is replaced if there is a GPU. Otherwise the cure is to name another host compiler."""
    machine.add_compiler()
    machine.add_nvcc("12.4", refuses="c++")
    with pytest.raises(SystemExit, match=r"(?s)CUDAHOSTCXX.*unsupported GNU version"):
        cuda.find_toolkit()
    machine.add_gpus("8.6")
    assert fetched() == ["cuda-toolkit"]
    monkeypatch.setenv("CUDAHOSTCXX", older := machine.add_compiler("g++-11"))
    assert fetched() == []
    library = binaries.cuda_library(cuda.find_toolkit())
    assert all(older in unit.compiler for unit in library.units)
    assert older in library.linker


def test_nvcc_is_given_the_compiler_without_its_launcher_or_flags(machine, monkeypatch):
    machine.add("ccache", 'exec "$@"')
    compiler, nvcc = machine.add_compiler(), machine.add_nvcc("13.0")
    monkeypatch.setenv("CXX", f"ccache {compiler} -isystem /usr -m64")
    assert cuda.find_toolkit().command == [nvcc, "-ccbin", compiler]


def test_ldflags_reach_every_link(machine, monkeypatch):
    machine.add_compiler()
    machine.add_nvcc("13.0")
    monkeypatch.setenv("LDFLAGS", "-Wl,-z,now '-L/a folder'")
    compiler = cxx.installed_compiler()
    for binary in *binaries.cpu_libraries(compiler), binaries.python_host(compiler):
        assert binary.linker[-2:] == ["-Wl,-z,now", "-L/a folder"]
    linker = binaries.cuda_library(cuda.find_toolkit()).linker
    assert linker[-2:] == [r"-Xcompiler=-Wl\,-z\,now", "-Xcompiler='-L/a folder'"]


def test_an_imitating_build_leaves_the_ordinary_one_alone(machine):
    machine.add_compiler()
    machine.add_nvcc("13.0")
    toolkit = cuda.find_toolkit()
    ordinary = binaries.cuda_library(toolkit)
    imitating = binaries.imitating_cuda_library(toolkit, instructions=86, gpu=90)
    assert ordinary.path == "cuda/libcvops_cuda.so" != imitating.path
    kernels = [unit for unit in imitating.units if unit.source.suffix == ".cu"]
    assert not {unit.name for unit in kernels} & {unit.name for unit in ordinary.units}
    flags = {flag for unit in kernels for flag in unit.compiler if flag.startswith("-gencode")}
    assert flags == {"-gencode=arch=compute_86,code=sm_90"}


def test_another_python_changes_only_the_host(machine, monkeypatch):
    machine.add_compiler(__clang__=1, _WIN32=1, __x86_64__=1)
    compiler = cxx.installed_compiler()
    kernels = binaries.cpu_libraries(compiler)
    monkeypatch.setenv("CVOPS_PYTHON_HEADERS", "/python/include")
    monkeypatch.setenv("SETUPTOOLS_EXT_SUFFIX", ".cp314t-win_amd64.pyd")
    assert binaries.cpu_libraries(compiler) == kernels
    assert [each.path for each in kernels][-1] == "cpu/libcvops_avx512.dll"
    host = binaries.python_host(compiler)
    assert host.path == "bindings/_host.cp314t-win_amd64.pyd"
    assert host.libraries == ("/python/libs/python314t.lib",)
    assert {"-I/python/include", "-DPy_GIL_DISABLED=1"} < set(host.units[0].compiler)


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs c++")
def test_a_build_compiles_only_what_changed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "log"
    Path("limit.h").write_text("constexpr int kLimit = 1;")
    Path("a.cpp").write_text('#include "limit.h"')
    Path("b.cpp").write_text("")

    def compiled(version=12, b_flags=()):
        script = f'[ "$1" = --version ] && exec echo {version}\necho "$@" >> log; exec c++ "$@"'
        compiler = [Machine(tmp_path).add("a compiler", script)]
        log.write_text("")
        units = [
            compiling.Unit("a.o", Path("a.cpp"), compiler),
            compiling.Unit("b.o", Path("b.cpp"), [*compiler, *b_flags]),
        ]
        folder = compiling.build([compiling.Binary("x.so", units, compiler)], [compiler])
        assert (folder / "x.so").exists()
        return sorted(re.findall(r"\w+\.cpp", log.read_text()))

    assert compiled() == ["a.cpp", "b.cpp"]
    assert compiled() == []
    Path("limit.h").write_text("constexpr int kLimit = 2;")
    assert compiled() == ["a.cpp"]
    assert compiled(b_flags=['-DTEXT="$HOME is kept"']) == ["b.cpp"]
    assert "$HOME is kept" in log.read_text()
    assert compiled(version=13) == ["a.cpp", "b.cpp"]
    Path("b.cpp").write_text("no C++")
    with pytest.raises(SystemExit, match="compiling failed"):
        compiled(version=13)
