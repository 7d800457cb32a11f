"""What setup.py decides, and the shape of the tree."""

import runpy
import sys
from collections import Counter

import pytest
from support import ROOT, some

pytest.importorskip("setuptools")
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


def test_torchs_private_interfaces_are_in_one_module():
    files = (x for x in sources(*SETUP["PACKAGE_FOLDERS"].values()) if x.suffix == ".py")
    users = [x.name for x in files if "torch._" in x.read_text("utf-8").replace("torch.__", "")]
    assert users == ["torch_internals.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="its compiler is a shell script")
def test_another_compiler_at_the_same_path_compiles_again(monkeypatch, tmp_path):
    compiler, source = tmp_path / "c++", tmp_path / "unit.cpp"
    source.write_text("")
    names = SETUP["version_of"].__wrapped__.__globals__
    monkeypatch.setitem(names, "OBJECTS", tmp_path)
    monkeypatch.setitem(names, "CXX", [str(compiler)])

    def object_from(version):
        compiler.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} || touch "$4"')
        compiler.chmod(0o755)
        SETUP["version_of"].cache_clear()
        return SETUP["Unit"](source, (str(compiler),)).compile()

    assert object_from(12) == object_from(12) != object_from(13)
