"""Runs the recipes for the clones that are given, and prints what came of each."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from cvops.tools.maintainers import projects
from cvops.tools.maintainers.projects.recipes import INSTALLED, RECIPES, Run

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def ops_by_backend(output: str) -> dict[str, set[str]]:
    """Reads the closing report of `cvops run`."""
    found: dict[str, set[str]] = {}
    for line in re.findall(r"^cvops: (.*)", output, re.MULTILINE):
        for ops, backend in re.findall(r"(\w+(?:, \w+)*) ran on the (\w+) backend", line):
            found.setdefault(backend, set()).update(ops.split(", "))
    return found


def shortcomings(run: Run, output: str, backend: str) -> list[str]:
    """What is missing from the output of a run whose commands all succeeded."""
    ran = ops_by_backend(output)
    found = [
        f"{op} did not run on the {backend} backend"
        for op in run.ops
        if op not in ran.get(backend, ())
    ]
    if not re.search(run.last_words, output):
        found.append(f"the output has nothing like {run.last_words!r}")
    return found


def execute(run: Run, folder: Path, device: str) -> list[str]:
    """Runs the commands in `folder`, with their output in its log.txt. Returns what went wrong."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [os.path.abspath(path) for path in (*map(str, run.python_path), *inherited)]
    environment = os.environ | _OFFLINE | run.environment
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
    # On a GPU, the projects run as their authors meant them to, with no redirection.
    redirection = [] if device == "cuda" else ["--device", device]
    log, start = folder / "log.txt", folder / run.subfolder
    for command in run.commands:
        words = [sys.executable, "-m", "cvops", "run", *redirection, *map(str, command)]
        with log.open("a", encoding="utf-8") as file:
            print("$", shlex.join(words), file=file, flush=True)
            status = subprocess.call(words, cwd=start, env=environment, stdout=file, stderr=file)
        if status:
            return [f"a command ended with status {status}"]
    # Only the last command counts, since those before it prepare its input.
    output = log.read_text("utf-8", "replace").rpartition(shlex.join(words))[2]
    for backend, ops in ops_by_backend(output).items():
        print(f"  {backend} backend: {', '.join(sorted(ops))}")
    return shortcomings(run, output, device)


def chosen(runs: Run | list[Run], models: list[str] | None) -> list[Run]:
    """Keeps the runs of the given models, and those that belong to none, such as a preparation."""
    runs = runs if isinstance(runs, list) else [runs]
    known = [run.model for run in runs if run.model]
    if models and known and not set(models) & set(known):
        sys.exit(f"--model names none of this project's models: {', '.join(known)}")
    return [run for run in runs if not (models and run.model) or run.model in models]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m {projects.__name__}",
        description=projects.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("clones", nargs="+", type=Path, metavar="CLONE", help=", ".join(RECIPES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the data and logs there")
    parser.add_argument(
        "--model", action="append", help="of a project with several models, run only this one"
    )
    options = parser.parse_args(arguments)
    clones = [clone.resolve() for clone in options.clones]
    for clone in clones:
        if clone.name not in RECIPES or not (clone.name in INSTALLED or clone.is_dir()):
            parser.error(f"{clone} is not a folder with one of the names {', '.join(RECIPES)}")
        if options.keep and (options.keep / clone.name).exists():
            parser.error(f"{options.keep / clone.name} exists already")
    failures = 0
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as root:
        for clone in clones:
            print(clone.name, flush=True)
            folder = Path(root, clone.name).resolve()
            folder.mkdir(parents=True)
            for run in chosen(RECIPES[clone.name](clone, folder), options.model):
                if faults := execute(run, folder, options.device):
                    failures += 1
                    log = (folder / "log.txt").read_text("utf-8", "replace")
                    print(*log.splitlines()[-30:], sep="\n")
                verdict = f"FAILED: {'; '.join(faults)}" if faults else "passed"
                print(f"  {run.model}: {verdict}" if run.model else f"  {verdict}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
