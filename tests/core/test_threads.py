"""The CPU's kernels run on the threads of torch's own OpenMP runtime. Each in a new process."""

import sys
from ctypes.util import find_library

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not torch.backends.openmp.is_available(), reason="needs a torch that has OpenMP"
)
counts_threads = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")

# `work` calls no parallel kernel of torch's, so any thread that it starts is for cvops' kernel.
PRELUDE = """
import os, time, torch, cvops
from cvops.backends import cpu

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
maps, rois = torch.rand(1, 32, 32, 32), torch.tensor([[0.0, 2, 2, 30, 30]] * 100)

def work():
    with cvops.use_backend("cpu"):
        return cvops.roi_align(maps, rois, 7).numpy().tobytes()

def share_of_other_threads():
    # This is a share of processor time, to which a thread that waits asleep adds nothing.
    process, caller = time.process_time(), time.thread_time()
    many_rois = rois.repeat(40, 1)
    while (spent := time.process_time() - process) < 1:
        with cvops.use_backend("cpu"):
            cvops.roi_align(maps, many_rois, 2, 1.0, 16)
    return 1 - (time.thread_time() - caller) / spent
"""
FORK = """
import signal
torch.set_num_threads(2)
expected = work()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(work() != expected)
assert os.waitpid(child, 0)[1] == 0
assert work() == expected
"""
ASLEEP_WHEN_IDLE = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0", "GOMP_SPINCOUNT": "0"}


def test_a_second_thread_does_its_share_of_the_work(run_python):
    program = f"""{PRELUDE}
alone = work()
assert (share := share_of_other_threads()) < 0.1, share
torch.set_num_threads(2)
assert work() == alone
assert cpu.backend.describe()["threads"] == "2"
assert (share := share_of_other_threads()) > 0.2, share
"""
    # NumPy's own threads would spin for a while after they start.
    run_python(program, **ASLEEP_WHEN_IDLE, OPENBLAS_NUM_THREADS="1")


def test_the_process_has_one_openmp_runtime(run_python):
    pytest.importorskip("threadpoolctl")
    run_python(f"""
import threadpoolctl, torch

def runtimes():
    # torch for Windows also loads Intel's stubs, which start no threads.
    pools = [x for x in threadpoolctl.threadpool_info() if "stubs" not in x["filepath"]]
    return [x["filepath"] for x in pools if x["user_api"] == "openmp"]

loaded_by_torch = runtimes()
{PRELUDE}
torch.set_num_threads(2)
for isa in cpu.instruction_sets():
    cpu.library_for(isa)
work()
torch.ones(2**22).exp_()
assert runtimes() == loaded_by_torch and len(loaded_by_torch) == 1, runtimes()
""")


@counts_threads
def test_kernels_use_as_many_threads_as_torch_is_set_to_and_share_them(run_python):
    run_python(f"""{PRELUDE}
alone = work()
for count in 2, 5:
    torch.set_num_threads(count)
    started = threads() - (count > 2)  # the second round keeps the first one's extra thread
    assert work() == alone
    assert threads() == started + count - 1, (count, started, threads())
    torch.ones(2**22).exp_()
    assert threads() == started + count - 1  # torch found its team ready
""")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_forked_child_of_a_parent_with_threads_runs_kernels(run_python):
    run_python(PRELUDE + FORK)


@counts_threads
def test_without_a_runtime_kernels_run_on_the_calling_thread(run_python):
    run_python(f"""{PRELUDE}
torch.backends.openmp.is_available = lambda: False
alone = work()
torch.set_num_threads(3)
started = threads()
assert work() == alone and threads() == started
assert cpu.backend.describe()["threads"] == "1 (torch has no OpenMP)"
""")


@counts_threads
def test_the_entry_points_of_llvms_runtime(run_python):
    """torch has it on macOS and Windows. Here it is loaded beside torch's, which stays idle."""
    if not (path := find_library("omp") or find_library("iomp5")):
        pytest.skip("needs LLVM's or Intel's OpenMP runtime")
    run_python(f"""{PRELUDE}
import ctypes
from cvops.backends.bindings import openmp
openmp._scopes, openmp._ENTRY_POINTS = lambda: [ctypes.CDLL({path!r})], [openmp._LLVM]
alone = work()
torch.set_num_threads(3)
started = threads()
assert work() == alone and threads() == started + 2
{FORK}
""")
