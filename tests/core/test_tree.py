"""The shape of the source tree."""

from collections import Counter

from support import ROOT, some


def sources(*folders):
    suffixes = ".py", ".h", ".cpp", ".cu", ".cuh", ".md"
    return some(x for folder in folders for x in (ROOT / folder).rglob("*") if x.suffix in suffixes)


def test_no_folder_is_crowded():
    folders = Counter(
        x.parent for x in sources("api", "backends", "ops", "registry", "tools", "tests", "docs")
    )
    assert max(folders.values()) <= 25


def test_every_layer_has_the_same_families():
    def families(folder):
        paths = (x.relative_to(ROOT / folder).parts for x in sources(folder))
        return {parts[0] for parts in paths if len(parts) > 1} - {"core"}

    for folder in "backends/python", "api/testing/records", "tools/workloads":
        assert families(folder) == families("ops") - {"plain"}, folder  # which declares no op
    for folder in "common", "cpu", "cuda", "triton", "onnx":
        assert families(f"backends/{folder}") <= families("ops"), folder
    assert families("ops") <= families("tests")
