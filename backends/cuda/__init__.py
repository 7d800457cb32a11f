"""CUDA C++, for sm_75 and later."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import torch

from cvops.backends.bindings import Library, load_library
from cvops.registry import Backend


@cache
def library() -> Library:
    if torch.version.hip:
        raise ImportError("this torch is for ROCm, whose GPUs the Python backend serves.")
    toolchain = "GCC and the CUDA toolkit (or set CVOPS_BUILD_CUDA=pypi to have it fetched)"
    return load_library(Path(__file__).with_name("libcvops_cuda.so"), toolchain)


def _load(device: torch.device) -> None:
    facts = _describe_build()
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise RuntimeError("torch sees no NVIDIA GPU.")
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        library().launch("probe", 1, index, 0, (), {})
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(index)
        raise RuntimeError(
            f"{str(error).removeprefix('cvops: ').rstrip('.')}. It was built with CUDA "
            f"{facts['toolkit']} for {facts['architectures']}. Update the driver, or reinstall "
            f"cvops with TORCH_CUDA_ARCH_LIST={major}.{minor} and a toolkit that it supports."
        ) from None


def _describe_build() -> dict[str, str]:
    built = library().constants
    names = (x.replace("compute_", "PTX for sm_") for x in built["architectures"].split())
    toolkit = f"{built['toolkit_major']}.{built['toolkit_minor']}"
    return {"toolkit": toolkit, "architectures": ", ".join(names)}


def _has_binary_for(major: int, minor: int) -> bool:
    """One serves the later GPUs of its generation, but for Jetson Orin."""
    minors = [minor] if (major, minor) == (8, 7) else range(minor + 1)
    architectures = library().constants["architectures"].split()
    return any(f"sm_{major}{each}" in architectures for each in minors)


def _describe() -> dict[str, str]:
    facts = _describe_build()
    gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    has_binaries = "sm_" in library().constants["architectures"]
    if not has_binaries or not all(_has_binary_for(*gpu) for gpu in gpus):
        wanted = ";".join(f"{major}.{minor}" for major, minor in sorted(gpus)) or "9.0"
        facts["portable build"] = (
            "the driver compiles each family of kernels at its first use, and caches it; the "
            "kernels lack the instructions of newer GPUs, so some are slower"
        )
        facts["for a tuned one"] = (
            f'reinstall with TORCH_CUDA_ARCH_LIST="{wanted}", or with "all" for every GPU'
        )
    return facts


backend = Backend("cuda", ("cuda",), priority=10, load=_load, describe=_describe)
