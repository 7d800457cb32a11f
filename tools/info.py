"""Show versions and backends, and why a backend is missing."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import torch

import cvops
from cvops._libraries import RUNTIMES
from cvops.registry import Backend, backends
from cvops.registry.backend import plugin_errors
from cvops.registry.torch_internals import ON_PUBLIC_ROUTE, missing
from cvops.testing import why_unavailable
from cvops.tools.terminal import present_device_types, print_table

# On Windows, a process that crashes exits with the NTSTATUS code of its fault.
_FIRST_WINDOWS_ERROR, _WINDOWS_ILLEGAL_INSTRUCTION = 0xC0000000, 0xC000001D


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def device_name(device: torch.device) -> str:
    if device.type == "xpu" or (device.type == "cuda" and torch.version.hip):
        return getattr(torch, device.type).get_device_name(device)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    if device.type != "cpu":
        return device.type
    return _processor_name().strip() or platform.machine()


def _processor_name() -> str:
    """Returns the maker's name for the model. Linux on Arm has none."""
    if sys.platform == "win32":
        import winreg

        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0]
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8").splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")


def versions() -> dict[str, str]:
    return {
        "cvops": cvops.__version__,
        "torch": torch.__version__,
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def run(options: argparse.Namespace) -> int:
    facts = versions() | {"route": _route()}
    for device_type in present_device_types():
        count = torch.cuda.device_count() if device_type == "cuda" else 1
        names = [device_name(torch.device(device_type, index)) for index in range(count)]
        facts[f"device {device_type}"] = ", ".join(names)
    facts |= {f"library for {runtime}": _library_for(runtime) for runtime in RUNTIMES}
    facts |= {name: value for name, value in os.environ.items() if name.startswith("CVOPS_")}
    print_table(list(facts.items()))
    for name, backend in backends().items():
        print(f"\nbackend {name}")
        print_table([(f"  {key}", value) for key, value in _describe(backend).items()])
    for name, error in plugin_errors.items():
        print(f"\nbackend {name}\n  status  unavailable: it failed to import: {error}")
    return 0


def _route() -> str:
    if not ON_PUBLIC_ROUTE:
        return "direct: calls may skip torch's dispatcher"
    cause = f"torch lacks {', '.join(missing)}" if missing else "CVOPS_PUBLIC_ROUTE is set"
    return f"public: calls go through torch's dispatcher, because {cause}"


def _library_for(runtime: str) -> str:
    try:
        return cvops.library_path(runtime)
    except FileNotFoundError:
        return "not built"


def _describe(backend: Backend) -> dict[str, str]:
    ops = {"ops": ", ".join(sorted(backend.kernels)) or "none"}
    if crash := _crash_on_loading(backend):
        return {"status": f"unavailable: {crash}", **ops}
    try:
        details, problems = backend.describe(), []
    except Exception as error:
        details, problems = {}, [str(error)]
    kinds = backend.device_types or ()
    present = [each for each in kinds if not why_unavailable(each)]
    if kinds and not present:
        problems = [*problems, "; ".join(str(why_unavailable(each)) for each in kinds)][:1]
    elif errors := [x for each in present if (x := backend.load_error(torch.device(each)))]:
        problems = errors
    status = f"unavailable: {' '.join(problems)}" if problems else "available"
    return {"status": status, **details, **ops}


def _crash_on_loading(backend: Backend) -> str | None:
    """A truncated library kills the process that loads it, so a child process tries it first."""
    package = sys.modules.get(f"cvops.backends.{backend.name}")
    for binary in Path(package.__path__[0]).glob("libcvops_*") if package else ():
        probe = [
            sys.executable,
            "-S",
            "-c",
            "import ctypes, sys; ctypes.CDLL(sys.argv[1])",
            str(binary),
        ]
        if _means_damage(subprocess.run(probe, capture_output=True).returncode):
            return f"{binary} is damaged: loading it crashes. Reinstall cvops."
    return None


def _means_damage(status: int) -> bool:
    """Whether an exit status is that of a crash.

    An illegal instruction means only that the library was built for a newer processor.
    """
    if sys.platform == "win32":
        return status >= _FIRST_WINDOWS_ERROR and status != _WINDOWS_ILLEGAL_INSTRUCTION
    return status < 0 and status != -signal.SIGILL
