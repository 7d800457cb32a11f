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
from cvops.registry import Backend, backends
from cvops.registry.backend import plugin_errors
from cvops.registry.torch_internals import ON_PUBLIC_ROUTE, missing
from cvops.testing import why_unavailable
from cvops.tools.terminal import present_device_types, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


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


def _describe(backend: Backend) -> dict[str, str]:
    ops = {"ops": ", ".join(sorted(backend.kernels)) or "none"}
    if crash := _crash_on_loading(backend):
        return {"status": f"unavailable: {crash}", **ops}
    try:
        details, problems = backend.describe(), []
    except Exception as error:
        details, problems = {}, [str(error)]
    if not problems:
        for device_type in backend.device_types or ():
            problem = why_unavailable(device_type) or backend.load_error(torch.device(device_type))
            problems += [problem] if problem else []
    status = f"unavailable: {' '.join(problems)}" if problems else "available"
    return {"status": status, **details, **ops}


def _crash_on_loading(backend: Backend) -> str | None:
    """A truncated library kills the process that loads it, so a child process tries it first."""
    package = sys.modules.get(f"cvops.backends.{backend.name}")
    for binary in Path(package.__path__[0]).glob("libcvops_*.so") if package else ():
        probe = [
            sys.executable,
            "-S",
            "-c",
            "import ctypes, sys; ctypes.CDLL(sys.argv[1])",
            str(binary),
        ]
        status = subprocess.run(probe, capture_output=True).returncode
        # An illegal instruction means only that this library was built for a newer processor.
        if status < 0 and status != -signal.SIGILL:
            return f"{binary} is damaged: loading it crashes. Reinstall cvops."
    return None
