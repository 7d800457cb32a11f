"""CUDA C++, for sm_75 and later."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from cvops.backends.bindings import REINSTALL, Library, load_library
from cvops.registry import Backend

_OLDEST_GPU = (7, 5)


@cache
def library() -> Library:
    if torch.version.hip:
        raise NotImplementedError("it exists only for NVIDIA GPUs, and this torch is for ROCm.")
    if sys.platform != "linux":
        cure = " For the CUDA kernels, run under WSL 2." if sys.platform == "win32" else ""
        raise NotImplementedError(f"it exists only for Linux.{cure}")
    if chosen := os.environ.get("CVOPS_CUDA_LIBRARY"):
        return load_library(Path(chosen).absolute())
    path = Path(__file__).with_name("libcvops_cuda.so")
    if not path.exists():
        raise ImportError(f"cvops was installed without it. {_how_to_build()}")
    return load_library(path)


def imitation() -> str:
    """Says how the library pretends to be on another GPU. For a user it is empty."""
    built, parts = library().constants, []
    if match := re.search(r"imitating_(\d+)", built["architectures"]):
        parts.append(f"only the instructions of compute_{match[1]}")
    if built["imitated_gpu"]:
        parts.append(
            f"the limits of the {built['imitated_gpu'].upper()}, which has {built['imitated_sms']} "
            f"multiprocessors and {built['imitated_shared_bytes'] // 1024} KiB of shared memory"
        )
    if built["imitated_partition"]:
        parts.append(f"a partition with room for {built['imitated_partition']} of a grid's blocks")
    return "; ".join(parts)


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _how_to_build() -> str:
    """PyPI has only CUDA 13's nvcc, and a toolkit's kernels need a driver of its major version."""
    driver = _driver_version()
    if driver is None or driver >= (13, 0):
        return f"Install g++, set CVOPS_BUILD_CUDA=pypi to have nvcc fetched, and {REINSTALL}."
    cure = "Update the NVIDIA driver to release 580 or later"
    if driver >= (12, 0):
        toolkit = "{}.{}".format(*max(driver, (12, 2)))
        cure += f", or install CUDA {toolkit}'s nvcc (from NVIDIA, or conda-forge's cuda-nvcc)"
    return f"{cure}. Then, with g++ installed, {REINSTALL}."


def _load(device: torch.device) -> None:
    if torch.version.cuda is None or sys.platform != "linux" or not torch.cuda.is_available():
        library()  # Its error, if it has one, says more.
        raise RuntimeError("torch sees no NVIDIA GPU.")
    index = torch.cuda.current_device() if device.index is None else device.index
    capability = torch.cuda.get_device_capability(index)
    if capability < _OLDEST_GPU:
        raise RuntimeError(
            "it needs compute capability {}.{} (Turing) or later, and this GPU has {}.{}. No build "
            "of cvops changes that, and other backends serve this GPU. To hide the warning, "
            "filter cvops.BackendWarning.".format(*_OLDEST_GPU, *capability)
        )
    loaded = library()
    try:
        loaded.launch("probe", 1, index, 0, (), {})
    except RuntimeError as error:
        cause = str(error).removeprefix("cvops: ").rstrip(".")
        if cause.startswith("CVOPS_IMITATE_"):
            raise RuntimeError(f"{cause}.") from None
        facts = _describe_build()
        raise RuntimeError(
            f"{cause}. It was built with CUDA "
            f"{facts['toolkit']} for {facts['architectures']}. {_how_to_mend(capability)}"
        ) from None


def _how_to_mend(capability: tuple[int, int]) -> str:
    """For a library that loads, but has no kernels that this driver can run on this GPU."""
    driver = _driver_version()
    if driver and driver[0] < library().constants["toolkit_major"]:
        return _how_to_build()
    # This also mends PTX that is too new for the driver, since the build then has a binary.
    return "Set TORCH_CUDA_ARCH_LIST={}.{}, and {}.".format(*capability, REINSTALL)


def _describe_build() -> dict[str, str]:
    built = library().constants
    targets = (x for x in built["architectures"].split() if not x.startswith("imitating_"))
    names = (x.replace("compute_", "PTX for sm_") for x in targets)
    toolkit = f"{built['toolkit_major']}.{built['toolkit_minor']}"
    return {"toolkit": toolkit, "architectures": ", ".join(names)}


def _has_binary_for(major: int, minor: int) -> bool:
    """One serves the later GPUs of its generation, but for Jetson Orin."""
    minors = [minor] if (major, minor) == (8, 7) else range(minor + 1)
    architectures = library().constants["architectures"].split()
    return any(f"sm_{major}{each}" in architectures for each in minors)


def _describe() -> dict[str, str]:
    facts = _describe_build()
    if imitated := imitation():
        facts = {"IMITATING": f"{imitated}. Times are not those of any real GPU", **facts}
    gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    supported = sorted(gpu for gpu in gpus if gpu >= _OLDEST_GPU)
    if not all(_has_binary_for(*gpu) for gpu in supported):
        wanted = ";".join(f"{major}.{minor}" for major, minor in supported)
        facts["portable build"] = (
            "the driver compiles each family of kernels at its first use, and caches it; the "
            "kernels may lack this GPU's newest instructions"
        )
        facts["for a tuned one"] = (
            f'reinstall with TORCH_CUDA_ARCH_LIST="{wanted}", or with "all" for every GPU'
        )
    return facts


backend = Backend("cuda", ("cuda",), priority=10, load=_load, describe=_describe)
