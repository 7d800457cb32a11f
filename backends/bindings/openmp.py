"""Lending the CPU's kernels the threads of the OpenMP runtime that torch has loaded.

A second runtime would oversubscribe the cores on Linux, and abort the process on macOS.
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


def _scopes() -> Iterator[ctypes.CDLL]:
    """Where the system's loader found torch's OpenMP symbols, in its order."""
    if sys.platform != "darwin":
        yield ctypes.CDLL(None)  # which has a preloaded runtime, if there is one
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        yield ctypes.CDLL(str(path))


@cache
def borrow_threads() -> bool:
    """Returns whether torch has a runtime. Without one, kernels run on the calling thread."""
    for scope in _scopes() if torch.backends.openmp.is_available() else ():
        for symbols in _GNU, _LLVM:
            if all(hasattr(scope, symbol) for symbol in symbols.values()):
                functions = {name: getattr(scope, symbol) for name, symbol in symbols.items()}
                host().borrow_threads(**{name: address_of(x) for name, x in functions.items()})
                _prepare_for_forks(scope)
                return True
    return False


def _prepare_for_forks(runtime: ctypes.CDLL) -> None:
    """A child would wait for ever for its parent's threads."""
    if pause := getattr(runtime, "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))  # they restart when needed
    else:  # as in torch 2.4's wheel
        os.register_at_fork(after_in_child=host().use_one_thread)
