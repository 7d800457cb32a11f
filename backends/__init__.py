"""The built-in backends. Each module in one of their family folders registers kernels."""

from cvops.backends import cpu, cuda, python, triton
from cvops.registry import add_backend
from cvops.registry.backend import kernel_loaders
from cvops.registry.families import import_families


def _load_kernels() -> None:
    for folder in "python", "common", "cpu", "cuda", "triton", "onnx":
        import_families(f"{__name__}.{folder}")


for _package in python, cpu, cuda, triton:
    add_backend(_package.backend)
kernel_loaders.append(_load_kernels)
