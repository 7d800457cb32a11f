"""The built-in backends. Each module in a backend's folder registers the kernels of one op."""

import importlib
import pkgutil

from cvops.backends import cpu, cuda, onnx, python  # noqa: F401 (onnx registers itself)
from cvops.registry import add_backend

for _package in (python, cpu, cuda):
    add_backend(_package.backend)
    for _module in pkgutil.iter_modules(_package.__path__):
        if not _module.name.startswith("_"):  # the binaries, which load on first use
            importlib.import_module(f"{_package.__name__}.{_module.name}")
