"""Choosing the GPUs to compile for. A compute capability is a number here, such as 86 for 8.6."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys

OLDEST_GPU = 75
# These get the most from each generation, and every other GPU runs the binary of one of them.
GENERATIONS = [75, 80, 86, 90, 100, 120]
# Jetson Orin and Thor run no binary but their own.
JETSONS = [87, 110]
# Each GPU gets its tensor cores from these, in half the time that every generation takes to
# compile. The driver compiles the PTX for Turing, and for GPUs after Hopper.
WITH_NO_GPU_IN_SIGHT = ["sm_80", "sm_90", "compute_75", "compute_80"]
# As torch reads them. The newest of each also gets PTX.
GPU_NAMES = {
    **dict.fromkeys(["kepler", "kepler+tesla", "maxwell", "maxwell+tegra", "pascal"], "6.0"),
    **dict.fromkeys(["volta", "volta+tegra"], "7.0"),
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 12.0+ptx",
    "blackwell+tegra": "11.0",
}


def _ask_the_driver(field: str) -> list[str]:
    """Returns the value of one of nvidia-smi's numeric fields for each GPU."""
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    return re.findall(r"^[\d.]+$", listed, re.MULTILINE)


def gpus_in_sight() -> list[int]:
    """The GPUs of this machine that the CUDA backend supports."""
    numbers = (int(each.replace(".", "")) for each in _ask_the_driver("compute_cap"))
    return [number for number in numbers if number >= OLDEST_GPU]


def driver_release() -> int:
    """Such as 580, or 0 if there is no driver."""
    return max((int(x.partition(".")[0]) for x in _ask_the_driver("driver_version")), default=0)


def gpu_targets(wanted: str, known: list[int], with_jetsons: bool) -> list[str]:
    """Binaries (sm_90) and PTX (compute_90) for TORCH_CUDA_ARCH_LIST, of those that nvcc knows."""
    every = [n for n in GENERATIONS + (JETSONS if with_jetsons else []) if n in known]
    entries = []
    for word in re.findall(r"[^;,\s]+", wanted.lower()) or ["native"]:
        if word in ("native", "auto"):
            entries += [f"{n / 10:.1f}" for n in gpus_in_sight()]
        elif word in ("all", "common"):
            entries += [f"{n / 10:.1f}" for n in every]
        else:
            entries += GPU_NAMES.get(word, word).split()
    if not entries:
        return WITH_NO_GPU_IN_SIGHT
    binaries, portable = set(), set()
    for entry in entries:
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry)):
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected '8.0;9.0', Ampere, native or all"
            )
        if (number := int(match[1] + match[2])) >= OLDEST_GPU:
            binaries |= {number} & set(known)
            if match[3] or number not in known:
                portable.add(max(n for n in known if n <= number))
    if not (binaries or portable):
        sys.exit(f"TORCH_CUDA_ARCH_LIST is {wanted!r}; expected 7.5 or later, as in '8.0;9.0'")
    portable.add(max(binaries | portable))
    return [*(f"sm_{n}" for n in sorted(binaries)), *(f"compute_{n}" for n in sorted(portable))]
