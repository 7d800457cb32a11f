"""The CPU's kernels run on the threads of torch's own OpenMP runtime. Each in a new process."""

import sys
from ctypes.util import find_library

import pytest
import torch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(),
    reason="it reads /proc, of a torch that has OpenMP",
)

# `work` calls no parallel kernel of torch's, so any thread that it starts is for cvops' kernel.
PRELUDE = """
import os, re, torch, cvops
from cvops.backends import bindings, cpu

def threads():
    return len(os.listdir("/proc/self/task"))

def runtimes():
    return set(re.findall(r"/\\S*lib[gi]?omp[^/\\s]*", open("/proc/self/maps").read()))

torch.set_num_threads(1)
maps, rois = torch.rand(1, 32, 32, 32), torch.tensor([[0.0, 2, 2, 30, 30]] * 100)

def work():
    with cvops.use_backend("cpu"):
        return cvops.roi_align(maps, rois, 7).numpy().tobytes()
"""


def test_kernels_use_as_many_threads_as_torch_is_set_to_and_share_them(run_python):
    run_python(f"""{PRELUDE}
loaded, alone = runtimes(), work()
assert len(loaded) == 1
for count in 2, 5:
    torch.set_num_threads(count)
    started = threads() - (count > 2)  # the second round keeps the first one's extra thread
    assert work() == alone
    assert threads() == started + count - 1, (count, started, threads())
    torch.ones(2**22).exp_()
    assert threads() == started + count - 1  # torch found its team ready
assert runtimes() == loaded
""")


def test_a_forked_child_of_a_parent_with_threads_runs_kernels(run_python):
    run_python(f"""{PRELUDE}
import signal
torch.set_num_threads(2)
expected = work()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(work() != expected)
assert os.waitpid(child, 0)[1] == 0
assert work() == expected
""")


def test_without_a_runtime_kernels_run_on_the_calling_thread(run_python):
    run_python(f"""{PRELUDE}
torch.backends.openmp.is_available = lambda: False
alone = work()
torch.set_num_threads(3)
started = threads()
assert work() == alone and threads() == started
assert cpu.backend.describe()["threads"] == "1 (torch has no OpenMP)"
""")


def test_the_entry_points_of_llvms_runtime(run_python):
    """torch has that one on macOS. Here it is loaded beside torch's, which then stays idle."""
    if not (path := find_library("omp") or find_library("iomp5")):
        pytest.skip("needs LLVM's or Intel's OpenMP runtime")
    run_python(f"""{PRELUDE}
import ctypes
from cvops.backends.bindings import openmp
openmp._scopes, openmp._GNU = lambda: [ctypes.CDLL({path!r})], {{"gomp_parallel": "absent"}}
alone = work()
torch.set_num_threads(3)
started = threads()
assert work() == alone and threads() == started + 2
""")
