"""Lending the CPU's kernels the threads of the OpenMP runtime that torch has loaded.

A second runtime would oversubscribe the cores on Linux, and abort the process on macOS and Windows.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch

from cvops.backends.bindings import address_of, host

_OMP_PAUSE_SOFT = 1
# What starts a parallel region: in GNU's runtime, and in LLVM's and Intel's. The keys are the
# arguments of the host's `borrow_threads`.
_GNU = {"gomp_parallel": "GOMP_parallel"}
_LLVM = {
    name: f"__{name}"
    for name in ("kmpc_global_thread_num", "kmpc_push_num_threads", "kmpc_fork_call")
}
# These are the entry points that torch itself calls on each system, the usual one first.
_ENTRY_POINTS = (_GNU, _LLVM) if sys.platform == "linux" else (_LLVM, _GNU)
# torch's runtime on Windows is Intel's. Release 2.4.0 loads that too, but links Microsoft's.
_WINDOWS_RUNTIMES = "libomp140.x86_64.dll", "libiomp5md.dll"


def _scopes() -> Iterator[ctypes.CDLL]:
    """Where the system's loader found torch's OpenMP symbols, in its order. Nothing is loaded."""
    if sys.platform == "win32":
        # A search in a DLL does not reach its dependencies, so the runtime is found by its name.
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        for name in _WINDOWS_RUNTIMES:
            if handle := find_loaded(name):
                yield ctypes.CDLL(name, handle=handle)
    else:
        if sys.platform != "darwin":
            yield ctypes.CDLL(None)  # which has a preloaded runtime, if there is one
        # A search here reaches the library's dependencies, under whatever names a wheel gave them.
        for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
            yield ctypes.CDLL(str(path))


@cache
def borrow_threads() -> bool:
    """Returns whether torch has a runtime. Without one, kernels run on the calling thread."""
    for scope in _scopes() if torch.backends.openmp.is_available() else ():
        for symbols in _ENTRY_POINTS:
            if all(hasattr(scope, symbol) for symbol in symbols.values()):
                functions = {name: getattr(scope, symbol) for name, symbol in symbols.items()}
                host().borrow_threads(**{name: address_of(x) for name, x in functions.items()})
                _prepare_for_forks(scope)
                return True
    return False


def _prepare_for_forks(runtime: ctypes.CDLL) -> None:
    """A child would wait for ever for its parent's threads."""
    if sys.platform == "win32":
        return
    if pause := getattr(runtime, "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))  # they restart when needed
    else:  # as in torch 2.4's wheel
        os.register_at_fork(after_in_child=host().use_one_thread)
