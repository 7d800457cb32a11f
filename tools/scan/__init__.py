"""Say whether a repository will run on cvops, without running any of it."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from cvops.tools import UsageError
from cvops.tools.scan import packages
from cvops.tools.scan.findings import Finding, Findings, examine
from cvops.tools.scan.repository import Repository

_EXIT_STATUS = {"runs": 0, "blocked": 1, "depends": 3}
_MOST_LISTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=".", metavar="FOLDER", help="the repository (default: here)"
    )
    parser.add_argument("--json", action="store_true", help="print everything found, as JSON")
    parser.epilog = (
        "The exit status is 0 if no extension is in the way, 1 if a required one is missing, "
        "3 if that depends on which code runs, and 2 for bad arguments."
    )


def run(options: argparse.Namespace) -> int:
    if not os.path.isdir(options.folder):
        raise UsageError(f"scan: {options.folder} is not a folder")
    repository = Repository(Path(options.folder).resolve())
    if not repository.sources:
        reason = repository.skipped.get(".", "it has no Python files")
        raise UsageError(f"scan: cannot scan {options.folder}: {reason}")
    findings = examine(repository)
    if options.json:
        print(json.dumps(asdict(findings), indent=2))
    else:
        print(*_lines(findings), sep="\n")
    return _EXIT_STATUS[findings.verdict]


def describe_missing(module: str, folder: Path | None) -> str | None:
    """Says where a module that failed to import comes from, if it is surely a compiled one.

    Returns a clause such as "ops/setup.py:12 builds it", or None. Only the setup scripts under
    `folder` are read, and without a folder the name alone decides.
    """
    if name := packages.pip_name(module):
        return f"`pip install {name}` installs it"
    parts = tuple(module.split("."))
    for target in Repository(folder.resolve(), only_builds=True).targets if folder else []:
        if f".{module}".endswith(f".{target.name}") or target.location[-len(parts) :] == parts:
            return f"{target.place} builds it"
    if package := packages.compiled_package(module):
        return f"installing {package} builds it"
    if packages.wrapped_extension(module) == module:
        return f"installing {parts[0]} builds it"
    return None


def _lines(findings: Findings) -> Iterator[str]:
    for each in findings.extensions:
        kind = " (compiled at run time)" if each.jit else ""
        yield f"{each.name}{kind}: {each.need}, {_status(each)}"
        yield from _detail("built at", each.built_at)
        yield from _detail("used at", [] if each.jit else each.used_at)
        yield from _detail("stops", each.required_by if each.status == "missing" else [])
    if not findings.extensions:
        yield "No compiled extension is built or imported."
    yield ""
    if findings.hard_coded_cuda:
        gpu = "" if findings.has_gpu else " This machine has no such GPU."
        yield f"CUDA is hard-coded at {_some(findings.hard_coded_cuda)}.{gpu}"
    if findings.unparsed:
        yield f"Read only for their imports, as they do not parse: {_some([*findings.unparsed])}."
    if findings.skipped:
        yield f"Not read: {_with_reasons(findings.skipped)}."
    yield from _verdict(findings)


def _status(finding: Finding) -> str:
    return {
        "served": f"served by cvops' adapter {finding.adapter!r}",
        "importable": f"not served; cvops' adapter {finding.adapter!r} only lets it be imported",
        "installed": "not served, but installed",
        "installable": f"not served; `pip install {finding.pip}` needs no compiler",
        "missing": "not served",
    }[finding.status]


def _verdict(findings: Findings) -> Iterator[str]:
    def missing(need: str) -> str:
        return _some(
            [x.name for x in findings.extensions if (x.status, x.need) == ("missing", need)]
        )

    if findings.verdict == "blocked":
        yield f"Blocked: it requires {missing('required')}, which cvops does not serve."
        yield "Build or install what is missing, or use only what does not import it. Then run:"
    elif findings.verdict == "depends":
        if names := missing("conditional"):
            yield f"It depends: some code paths need {names}, which cvops does not serve."
        if findings.absent:
            yield f"It depends on code that is not here: {_with_reasons(findings.absent)}."
        yield "To try it, run:"
    elif hollow := [x.name for x in findings.extensions if x.status == "importable"]:
        yield f"Nothing needs to be compiled, unless your model calls {_some(hollow)}. Run:"
    else:
        yield "Nothing needs to be compiled. Run:"
    if not os.path.samefile(findings.folder, os.curdir):
        yield f"    cd {shlex.quote(findings.folder)}"
    yield f"    {findings.command}"


def _detail(label: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"    {label:<8} {_some(items)}"


def _with_reasons(reasons: dict[str, str]) -> str:
    return _some([f"{subject} ({reason})" for subject, reason in reasons.items()])


def _some(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
