"""examples/deploy: the exported detector finds the boxes of eager PyTorch, outside of it."""

import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT

import cvops
from cvops.testing import requires_device

EXAMPLE = ROOT / "examples/deploy"

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))]
)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Maps each scan's file to its boxes. None has the 1,000 points of the export's example."""
    example, folder = runpy.run_path(str(EXAMPLE / "detector.py")), tmp_path_factory.mktemp("scans")
    detector, street = example["build_detector"](), example["street"]
    clouds = {
        "street": street(60_000, 4),
        "few points": street(300, 4),
        "one point": torch.tensor([[10, 3, -1, 0.5]]),
        "out of range": torch.tensor([[500.0, 0, 0, 0], [0, torch.nan, 0, 0]]),
        "empty": torch.empty(0, 4),
    }
    for name, points in clouds.items():
        points.numpy().tofile(folder / name)
    boxes = {folder / name: detector(points) for name, points in clouds.items()}
    assert [len(each) > 0 for each in boxes.values()] == [True, True, True, False, False]
    return boxes


def assert_same_boxes(printed, expected):
    if not len(expected):
        assert printed == ""
        return
    found = torch.from_numpy(np.loadtxt(io.StringIO(printed), np.float32, ndmin=2))
    assert (found[1:, 5] <= found[:-1, 5]).all()
    # Among hundreds of boxes, rounding can change which of two near ties suppresses the other.
    is_same = torch.cdist(found, expected, p=torch.inf) < 2e-4
    assert (~is_same.any(0)).sum() + (~is_same.any(1)).sum() <= len(expected) // 100


@each_device
def test_in_onnxruntime(device, scans, run_python):
    pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    run_python([EXAMPLE / "export.py", "detector.onnx", "--device", device])
    script = EXAMPLE / "detect_onnx.py", cvops.library_path("onnxruntime"), "detector.onnx"
    for scan, expected in scans.items():
        result = run_python(["-X", "importtime", *script, scan])
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert "onnxruntime" in imported and not imported & {"torch", "cvops"}
        assert_same_boxes(result.stdout, expected)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("there is no cmake")
    folder = tmp_path_factory.mktemp("build")
    settings = (
        f"-DCMAKE_PREFIX_PATH={Path(torch.__file__).parent}",
        f"-DCVOPS_LIBRARY={cvops.library_path('torch')}",
    )
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "detect"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux's loader what was loaded")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="the library needs torch 2.10")
@each_device
def test_from_cpp(device, scans, program, run_python, tmp_path):
    run_python([EXAMPLE / "export.py", "detector.pt2", "--device", device])
    # cuDNN would round the head's operands to TF32, and the expected boxes are the CPU's.
    environment = os.environ | {"LD_DEBUG": "files", "NVIDIA_TF32_OVERRIDE": "0"}
    for scan, expected in scans.items():
        command = [program, tmp_path / "detector.pt2", scan]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
        assert "libcvops_torch" in result.stderr
        assert "libpython" not in result.stderr and "libtorch_python" not in result.stderr
        assert_same_boxes(result.stdout, expected)
