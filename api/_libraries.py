"""Where the libraries for running exported models without Python are installed."""

from __future__ import annotations

from pathlib import Path

from cvops.backends import bindings

RUNTIMES = "torch", "onnxruntime"


def library_path(runtime: str) -> str:
    """Returns the path of the shared library that gives another runtime cvops' ops.

    The library needs no Python. It loads the kernels from the folders `cpu` and `cuda` next to its
    own folder, so copy all three when you deploy it.

    Args:
        runtime: "torch" for libtorch 2.10 or later, where it lets a C++ program run an AOTInductor
            package, or "onnxruntime" for the custom-op library of ONNX Runtime.

    Raises:
        ValueError: if `runtime` is neither.
        FileNotFoundError: if cvops was installed without its native code.

    Example:
        >>> import cvops, pathlib
        >>> pathlib.Path(cvops.library_path("torch")).stem
        'libcvops_torch'
    """
    if runtime not in RUNTIMES:
        raise ValueError(f"library_path: runtime is {runtime!r}; expected one of {RUNTIMES}")
    path = (
        Path(bindings.__file__).resolve().with_name(f"libcvops_{runtime}{bindings.LIBRARY_SUFFIX}")
    )
    if not path.exists():
        raise FileNotFoundError(f"{path} was not built. With a C++ compiler, {bindings.REINSTALL}.")
    return str(path)
