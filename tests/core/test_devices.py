"""A test run says which devices are absent, and how many tests did not run without a GPU."""

import textwrap

import pytest
import torch
from support import DEVICES, ROOT, TESTS

from cvops.testing import device_params


@pytest.mark.parametrize("device", device_params())
def test_the_suite_runs_on(device):
    assert device in DEVICES
    assert torch.ones(2, device=device).sum().item() == 2


SMALL_SUITE = """
    import pytest
    from support import every_backend, every_real_device, only_if, slow

    from cvops.testing import requires_device

    @every_backend
    def test_two_backends_serve_a_gpu(device, backend):
        assert device != "cuda"

    @every_real_device
    def test_one_case_for_each_device(device):
        assert device != "cuda"

    @requires_device("cuda")
    @pytest.mark.parametrize("size", [1, 2, 3], ids=["tiny", "middling", "large"])
    @only_if(lambda size: size > 1)
    def test_two_sizes_apply(size):
        assert False

    @requires_device("cuda")
    @slow
    def test_one_long_run():
        assert False

    @requires_device("cuda")
    @pytest.mark.skipif(True, reason="something else is missing too")
    def test_a_gpu_would_not_be_enough():
        assert False

    def test_the_cpu_is_enough():
        assert True
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "5 tests"),
        (["--slow", "-k", "long_run or middling"], "2 tests"),
        (["-k", "cpu_is_enough"], None),
        (["-n", "2", "-k", "not two_sizes"], "3 tests"),
    ],
    ids=["all", "selected", "none", "workers"],
)
def test_the_last_lines_count_the_tests_that_lack_a_gpu(options, expected, run_python, tmp_path):
    if "-n" in options:
        pytest.importorskip("xdist")
    (tmp_path / "test_small.py").write_text(textwrap.dedent(SMALL_SUITE))
    settings = ["-c", ROOT / "pyproject.toml", "--rootdir", tmp_path, "-p", "conftest"]
    command = ["-m", "pytest", *settings, *options, "test_small.py"]
    output = run_python(command, path=TESTS, CUDA_VISIBLE_DEVICES="").stdout
    if expected:
        assert output.splitlines()[-2].startswith(f"{expected} did not run for want of a GPU: ")
    else:
        assert "want of a GPU" not in output
