"""`torch_utils.ops`, of NVIDIA's StyleGAN2-ADA and StyleGAN3.

Its loader discards what a build returns, so the plugins' Python callers are replaced instead.
"""

from __future__ import annotations

import math
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import cvops
from cvops.compat._patching import has_arguments, instead_of, rebind
from cvops.ops.core._arguments import Size


def _bias_act(
    original: Any,
    /,
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: Any = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    args = x, b, dim, act, alpha, gain, clamp
    return cvops.bias_act(*args) if impl == "cuda" else original(*args, impl)


def _upfirdn2d(
    original: Any,
    /,
    x: Tensor,
    f: Tensor | None,
    up: Size = 1,
    down: Size = 1,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    args = x, f, up, down, padding, flip_filter, gain
    return cvops.upfirdn2d(*args) if impl == "cuda" else original(*args, impl)


def _filtered_lrelu(
    original: Any,
    /,
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Size = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    args = x, fu, fd, b, up, down, padding, gain, slope, clamp, flip_filter
    return cvops.filtered_lrelu(*args) if impl == "cuda" else original(*args, impl)


def _patch(module: ModuleType) -> None:
    wrappers: list[tuple[str, Any, str]] = [
        ("bias_act", _bias_act, "x b dim act alpha gain clamp impl"),
        ("upfirdn2d", _upfirdn2d, "x f up down padding flip_filter gain impl"),
        (
            "filtered_lrelu",
            _filtered_lrelu,
            "x fu fd b up down padding gain slope clamp flip_filter impl",
        ),
    ]
    for name, ours, arguments in wrappers:
        if has_arguments(vars(module).get(name), arguments):
            theirs = vars(module)[name]
            rebind(module, {name: instead_of(theirs, partial(ours, theirs))})
    # This keeps the original functions, where they still run, from building a plugin.
    if "_init" in vars(module):
        vars(module)["_init"] = lambda: False
