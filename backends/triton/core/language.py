"""What the kernels of all families share. Importing this module imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

import triton
import triton.language as tl

_RUN_TIME_TYPES = ("tl.tensor", "tl.int32", "tl.int64", "tl.float32")


def kernel(function: Callable[..., None]) -> Any:
    """Declares a kernel that a launcher starts. Functions that kernels call use `triton.jit`.

    Each parameter is annotated as a `tl.tensor` (a pointer, or None), a `tl.int32`, a `tl.int64`, a
    `tl.float32` or a `tl.constexpr`. Triton would compile a kernel again whenever an integer became
    1 or a multiple of 16, so that is turned off. A count of images, pixels, boxes or points is
    never a constexpr. What a layer fixes, such as its channels, may be one.
    """
    types = {name: each.annotation for name, each in signature(function).parameters.items()}
    for name, kind in types.items():
        if kind not in (*_RUN_TIME_TYPES, "tl.constexpr"):
            raise TypeError(f"{function.__name__}: {name} is annotated as {kind!r}")
    integers = [name for name, kind in types.items() if kind.startswith("tl.int")]
    return triton.jit(function, do_not_specialize=integers)


@kernel
def probe() -> None:
    """Does nothing in one program, but compiles only for a GPU that has the atomics in use here."""
    nowhere = tl.full((), 0, tl.int64).to(tl.pointer_type(tl.float32))
    tl.atomic_add(nowhere, 1.0, tl.program_id(0) > 0, sem="relaxed")
