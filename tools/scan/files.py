"""Finds the files of a repository that can build or import an extension."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

_SUFFIXES = (".py", ".pyx", ".so", ".pyd", "CMakeLists.txt")
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
# A folder holds data if it has no source file, and neither have this many of its subfolders.
_DATA_SAMPLE = 64


@dataclass
class Listing:
    """The files that were found, and why anything else that could hold code was left out."""

    files: list[PurePosixPath] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def list_files(root: Path) -> Listing:
    """Lists the source files and binaries under `root`, by their paths from it."""
    listing = Listing()
    _visit(root, PurePosixPath(), listing)
    return listing


def list_empty_submodules(root: Path) -> list[str]:
    """Lists the git submodules that are not checked out."""
    if not os.path.isfile(root / ".gitmodules"):
        return []
    text = (root / ".gitmodules").read_text(errors="replace")
    paths = re.findall(r"^\s*path\s*=\s*(.*\S)", text, re.MULTILINE)
    return [path for path in paths if next((root / path).glob("*"), None) is None]


def _visit(root: Path, folder: PurePosixPath, listing: Listing) -> None:
    try:
        with os.scandir(root / folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        listing.skipped[str(folder)] = str(error.strerror)
        return
    if folder.parts and any(entry.name in _ENVIRONMENT_MARKERS for entry in entries):
        listing.skipped[str(folder)] = "a Python environment"
        return
    files_before, subfolders = len(listing.files), []
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _NOT_SOURCE:
            continue
        if entry.is_dir(follow_symlinks=False):
            # setuptools leaves copies of the sources in build/lib.PLATFORM.
            if not (folder.name == "build" and entry.name.startswith(("lib.", "temp.", "bdist."))):
                subfolders.append(folder / entry.name)
        elif entry.name.endswith(_SUFFIXES) and os.path.isfile(entry):
            listing.files.append(folder / entry.name)
        elif entry.is_symlink() and _leads_outside(entry, root):
            # No link is followed, so none can loop. A target inside is listed by its own path.
            listing.skipped[str(folder / entry.name)] = "a link to a folder elsewhere"
    for count, subfolder in enumerate(subfolders):
        if count == _DATA_SAMPLE and folder.parts and len(listing.files) == files_before:
            listing.skipped[str(folder)] = f"data: no code in its first {count} folders"
            return
        _visit(root, subfolder, listing)


def _leads_outside(link: os.DirEntry[str], root: Path) -> bool:
    return os.path.isdir(link) and not Path(link).resolve().is_relative_to(root)
