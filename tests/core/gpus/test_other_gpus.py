"""GPUs that are not at hand: smaller ones, partitions of one, and a second one."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import partition
import pytest
import torch
from support import ROOT, slow

from cvops.backends import cuda
from cvops.testing import requires_device

HERE = Path(__file__).parent
CXX_FLAGS = "-std=c++17", f"-I{ROOT / 'backends'}"


def output_of(*command, **environment):
    return subprocess.check_output(list(map(str, command)), env=os.environ | environment, text=True)


@pytest.fixture(scope="module")
def device_guard(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), HERE / "device_guard.cpp"
    (folder / "cuda_runtime.h").touch()
    driver, program = folder / "libcuda.so.1", folder / "device_guard"
    output_of(
        "c++", "-DDRIVER", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver
    )
    output_of("c++", *CXX_FLAGS, f"-I{folder}", source, driver, "-ldl", "-o", program)
    return lambda *arguments: output_of(program, *arguments, LD_LIBRARY_PATH=str(folder))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux's c++")
@pytest.mark.parametrize("before", [-1, 0, 1], ids=["no context", "first", "second"])
@pytest.mark.parametrize("device", [0, 1])
def test_a_call_starts_no_context_on_another_gpu(device_guard, before, device):
    during, after, *has_started = map(int, device_guard(before, device).split())
    assert (during, after) == (device, before)
    assert has_started == [each in (before, device) for each in (0, 1)]


@requires_device("cuda")
def test_a_call_leaves_a_thread_without_a_context_so():
    def contexts_around_a_call():
        before, after = ctypes.c_void_p(), ctypes.c_void_p()
        driver.cuCtxGetCurrent(ctypes.byref(before))
        cuda.library().launch("probe", 1, 0, 0, (), {})
        driver.cuCtxGetCurrent(ctypes.byref(after))
        return before.value, after.value

    driver = ctypes.CDLL("libcuda.so.1")
    torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(contexts_around_a_call).result() == (None, None)
    before, after = contexts_around_a_call()
    assert before == after is not None


@pytest.fixture
def on_a_partition(tmp_path):
    """Runs partition.py with imitated refusals of more than `blocks`, or on a green context."""

    def run(mode, blocks="", green_sms=None):
        if os.environ.get("CVOPS_IMITATE_PARTITION"):
            pytest.skip("needs a whole GPU to compare with")
        if green_sms and not hasattr(ctypes.CDLL("libcuda.so.1"), "cuGreenCtxStreamCreate"):
            pytest.skip("the driver has no green contexts")
        path = tmp_path / "results.pt"
        arguments = [mode, path, green_sms] if green_sms else [mode, path]
        output_of(sys.executable, partition.__file__, *arguments, CVOPS_IMITATE_PARTITION=blocks)
        return torch.load(path)

    return run


@requires_device("cuda")
@pytest.mark.parametrize(
    "limit",
    [{"blocks": "1"}, {"blocks": "3"}, {"green_sms": 4}],
    ids=["all refused", "large ones refused", "green context"],
)
def test_a_partition_gives_the_same_results(on_a_partition, limit):
    results, accepted = on_a_partition("eager", **limit)
    expected, accepted_by_the_whole = partition.eager()
    assert accepted < accepted_by_the_whole
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@requires_device("cuda")
def test_a_graph_can_be_captured_on_a_partition(on_a_partition):
    expected = partition.graph(torch.cuda.Stream())
    torch.testing.assert_close(on_a_partition("graph", green_sms=4), expected, rtol=0, atol=0)


@requires_device("cuda")
def test_info_shows_the_imitation_or_the_mistake_in_it(run_python):
    info = ["-m", "cvops", "info"]
    assert "T4, which has 40 multiprocessors" in run_python(info, CVOPS_IMITATE_GPU="t4").stdout
    assert (
        "unavailable: CVOPS_IMITATE_GPU must be" in run_python(info, CVOPS_IMITATE_GPU="4").stdout
    )


@slow
@requires_device("cuda")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_imitated_gpu_refuses_more_shared_memory_than_it_has(tmp_path):
    if torch.cuda.get_device_capability() not in [(8, 0), (9, 0), (10, 0)]:
        pytest.skip("needs a GPU with more shared memory than those imitated")
    program, common = tmp_path / "shared_memory", ROOT / "backends/common/core"
    sources = HERE / "shared_memory.cu", common / "library.cpp", common / "signature.cpp"
    output_of(
        "nvcc", *CXX_FLAGS, "-arch=native", '-DCVOPS_INTERFACE_VERSION=""', *sources, "-o", program
    )
    gpus = ("t4", 40, 0, 64), ("a100", 108, 1, 163), ("rtx3090", 82, 0, 99), ("rtx5090", 170, 0, 99)
    for gpu, sms, has_fast_tf32, kib in gpus:
        facts = output_of(program, kib * 1024, kib * 1024 + 1, CVOPS_IMITATE_GPU=gpu)
        assert facts == f"{sms} {has_fast_tf32} runs fails"
