"""Reports the compilers that built the native backends."""

from __future__ import annotations

from cvops.registry import backends

__all__ = ["get_compiler_version", "get_compiling_cuda_version"]


def _fact(backend: str, name: str) -> str:
    try:
        return backends()[backend].describe()[name]
    except ImportError:
        return "not available"


def get_compiler_version() -> str:
    """Returns the C++ compiler that built the CPU backend, or "not available" without one.

    Example:
        >>> isinstance(get_compiler_version(), str)
        True
    """
    return _fact("cpu", "compiler")


def get_compiling_cuda_version() -> str:
    """Returns the CUDA toolkit version that built the CUDA backend, or "not available".

    Example:
        >>> isinstance(get_compiling_cuda_version(), str)
        True
    """
    return _fact("cuda", "toolkit")
