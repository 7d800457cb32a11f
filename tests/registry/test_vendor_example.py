"""examples/vendor_backend, in child processes: a process can set up PrivateUse1 only once."""

import re
import shutil

import pytest
import torch
from support import (
    TESTS,
    slow,
)

EXAMPLE = TESTS.parent / "examples" / "vendor_backend"

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this torch cannot set up a device from Python"
)


@pytest.fixture
def run_with_toy(install_plugin, run_python):
    metadata = (EXAMPLE / "pyproject.toml").read_text("utf-8")
    declared = re.search(r'\."(.+)"]\n(\w+) = "(.+)"', metadata)
    site = install_plugin("", "[{}]\n{} = {}\n".format(*declared.groups()))
    for module in EXAMPLE.glob("*.py"):
        shutil.copy(module, site)
    # torch has one accelerator at a time.
    return lambda program: run_python(program, path=site, CUDA_VISIBLE_DEVICES="").stdout


def test_it_serves_one_op_and_the_python_backend_the_rest(run_with_toy):
    program = """
        import cvops, torch_toy
        from cvops.testing import op_records, record_kernels, results_of
        from cvops.tools.cli import main

        for op, record in op_records().items():
            with record_kernels() as calls:
                results = results_of(record, record.arguments(record.smooth()[0], "toy"))
            assert {call.backend for call in calls} == {"toy" if op == "tin_shift" else "python"}
            assert {each.device.type for each in results.values()} == {"toy"}
        assert main(["info"]) == 0
    """
    assert re.search(r"backend toy\b[\s\S]*driver +simulated", run_with_toy(program))


@slow
def test_its_op_passes_the_generic_tests(run_with_toy):
    generic = [TESTS / "generic"]
    options = "--slow", "-k", "toy and tin_shift", "-p", "no:cacheprovider"
    report = run_with_toy(["-m", "pytest", *generic, *options])
    assert int(re.search(r"(\d+) passed", report)[1]) > 50
