"""What setup.py decides, and the shape of the tree."""

import re
import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, some

for package in "setuptools", "pybind11", "ninja":
    pytest.importorskip(package)
SETUP = runpy.run_path(str(ROOT / "setup.py"))
KNOWN = [75, 80, 86, 87, 89, 90, 100, 103, 120, 121]


def targets(monkeypatch, wanted, in_sight=()):
    monkeypatch.setitem(SETUP["gpu_targets"].__globals__, "gpus_in_sight", lambda: list(in_sight))
    return " ".join(SETUP["gpu_targets"](wanted, KNOWN))


@pytest.mark.parametrize(
    ("wanted", "in_sight", "expected"),
    [
        ("", [], "compute_75"),
        ("", ["9.0", "9.0"], "sm_90 compute_90"),
        ("", ["6.1"], "compute_75"),
        ("", ["13.0"], "compute_121"),
        ("native", ["8.7"], "sm_87 compute_87"),
        ("native", [], "compute_75"),
        ("8.0;9.0", ["7.5"], "sm_80 sm_90 compute_90"),
        ("7.0 7.5+PTX 9.0a", [], "sm_75 sm_90 compute_75 compute_90"),
        ("Pascal;Ampere", [], "sm_80 sm_86 compute_86"),
        ("all", [], "sm_75 sm_80 sm_87 sm_90 sm_100 sm_120 compute_120"),
    ],
)
def test_gpu_targets(monkeypatch, wanted, in_sight, expected):
    assert targets(monkeypatch, wanted, in_sight) == expected


@pytest.mark.parametrize(("wanted", "message"), [("sm90", "has 'sm90'"), ("Volta", "7.5 or later")])
def test_a_list_of_gpus_that_cannot_be_served(monkeypatch, wanted, message):
    with pytest.raises(SystemExit, match=message):
        targets(monkeypatch, wanted)


def test_nvcc_is_given_the_compiler_without_its_launcher_or_flags():
    assert (
        SETUP["program_in"](["env", sys.executable, "-isystem", "/usr", "-m64"]) == sys.executable
    )


def sources(*folders):
    suffixes = ".py", ".h", ".cpp", ".cu", ".cuh", ".md"
    return some(x for folder in folders for x in (ROOT / folder).rglob("*") if x.suffix in suffixes)


def test_no_folder_is_crowded():
    folders = Counter(
        x.parent for x in sources(*SETUP["PACKAGE_FOLDERS"].values(), "tests", "docs")
    )
    assert max(folders.values()) <= 25


def test_every_layer_has_the_same_families():
    def families(folder):
        return {x.parent.name for x in sources(folder) if x.parent != ROOT / folder} - {"core"}

    for folder in "backends/python", "api/testing/records", "tools/workloads":
        assert families(folder) == families("ops") - {"plain"}, folder  # which declares no op
    for folder in "backends/common", "backends/cpu", "backends/cuda", "backends/onnx":
        assert families(folder) <= families("ops"), folder
    assert families("ops") <= families("tests")


@pytest.mark.skipif(
    shutil.which("c++") is None or sys.platform == "win32", reason="needs c++ and sh"
)
def test_a_build_compiles_only_what_changed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    compiler, log = tmp_path / "a compiler", tmp_path / "log"
    names = SETUP["build_with_ninja"].__globals__
    monkeypatch.setitem(names, "CXX", [str(compiler)])
    monkeypatch.setitem(names, "find_nvcc", lambda: None)
    Path("limit.h").write_text("constexpr int kLimit = 1;")
    Path("a.cpp").write_text('#include "limit.h"')
    Path("b.cpp").write_text("")

    def compiled(version=12, b_flags=()):
        compiler.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec echo {version}\n'
            'echo "$@" >> log; exec c++ "$@"'
        )
        compiler.chmod(0o755)
        log.write_text("")
        units = [
            ("a.o", Path("a.cpp"), [str(compiler)]),
            ("b.o", Path("b.cpp"), [str(compiler), *b_flags]),
        ]
        folder = SETUP["build_with_ninja"]({"x.so": SETUP["Binary"]("x", units, [str(compiler)])})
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
