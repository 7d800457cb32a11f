"""Turns a repository's extensions into a verdict and a command. `--json` prints the result."""

from __future__ import annotations

import ctypes
import os
import shlex
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Literal

from cvops.tools.scan import packages
from cvops.tools.scan.extensions import Extension, Status, Use, find_extensions
from cvops.tools.scan.files import list_empty_submodules
from cvops.tools.scan.repository import Repository
from cvops.tools.scan.source import Need

Verdict = Literal["runs", "depends", "blocked"]


@dataclass
class Finding:
    """One extension. docs/scan.md describes the fields, which scripts rely on."""

    name: str
    jit: bool
    need: str
    status: Status
    adapter: str | None
    pip: str | None
    built_at: list[str]
    used_at: list[str]
    required_by: list[str]


@dataclass
class Findings:
    folder: str
    verdict: Verdict
    command: str
    extensions: list[Finding]
    hard_coded_cuda: list[str]
    has_gpu: bool
    unparsed: dict[str, str]
    skipped: dict[str, str]
    absent: dict[str, str]


def examine(repository: Repository) -> Findings:
    extensions = find_extensions(repository)
    found = [_finding(repository, each) for each in extensions]
    found.sort(key=lambda x: (-Need[x.need.upper()], x.status != "missing", x.name))
    missing = {each.need for each in found if each.status == "missing"}
    absent = _absent_code(repository)
    verdict: Verdict = "depends" if "conditional" in missing or absent else "runs"
    sources, needs = repository.sources, repository.needs
    cuda = [
        f"{sources[location].path}:{line}"
        for location in sorted(sources, key=lambda x: (-needs[x], len(x), x))
        if needs[location]
        for line in sorted(sources[location].cuda_lines)
    ]
    has_gpu = has_cuda_gpu()
    options = ["--device", "cpu"] if cuda and not has_gpu else []
    for name in sorted({x.adapter.name for x in extensions if x.adapter and x.adapter.optional}):
        options += ["--add", name]
    script = repository.main_script()
    return Findings(
        folder=str(repository.root),
        verdict="blocked" if "required" in missing else verdict,
        command=shlex.join(["cvops", "run", *options, str(script or "SCRIPT")]),
        extensions=found,
        hard_coded_cuda=cuda,
        has_gpu=has_gpu,
        unparsed={str(each.path): each.error for each in sources.values() if each.error},
        skipped=repository.skipped,
        absent=absent,
    )


def _absent_code(repository: Repository) -> dict[str, str]:
    """Returns the code that the repository requires but lacks, and that may need extensions."""
    imported = {
        statement.module
        for location, source in repository.sources.items()
        for statement in source.imports
        if min(repository.needs[location], statement.need) is Need.REQUIRED
        and not repository.find(source, statement.module)
    }
    words = {word for module in imported for word in module.split(".")}
    absent = {
        path: "a submodule that is not checked out"
        for path in list_empty_submodules(repository.root)
        if (name := PurePosixPath(path).name) in words
        and not (packages.compiled_package(name) or packages.wrapped_extension(name))
    }
    is_vendored = any(location[-1:] == ("mmdet3d",) for location in repository.sources)
    if "mmdet3d" in words and not is_vendored:
        versions = [each.version for each in metadata.distributions(name="mmdet3d")]
        if not versions or versions[0].startswith("0."):
            absent["mmdet3d"] = "before 1.0 it has extensions of its own"
    return absent


def _finding(repository: Repository, extension: Extension) -> Finding:
    def need(use: Use) -> Need:
        if extension.name.startswith("("):  # Without a name, its imports cannot be found.
            return Need.CONDITIONAL
        return min(use.need, repository.needs[use.location])

    uses = sorted(extension.uses, key=lambda x: (-need(x), len(x.location), x.path, x.line))
    hard = (use.location for use in uses if use.need is Need.REQUIRED)
    return Finding(
        name=extension.name,
        jit=extension.is_jit,
        need=max(map(need, uses), default=Need.UNUSED).name.lower(),
        status=extension.status,
        adapter=extension.adapter.name if extension.adapter else None,
        pip=packages.pip_name(extension.name) if extension.status == "installable" else None,
        built_at=extension.built_at,
        used_at=list(dict.fromkeys(f"{use.path}:{use.line}" for use in uses)),
        required_by=[str(each) for each in repository.scripts_that_import(hard)],
    )


def has_cuda_gpu() -> bool:
    """Whether there is a GPU that torch would call "cuda", which is also its name for AMD's."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()
    return driver.cuInit(0) == 0  # It fails where the driver has no device.
