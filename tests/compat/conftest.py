"""Mock projects, in a process that has the adapters for one test."""

import importlib
import sys
import textwrap
from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader
from importlib.util import spec_from_file_location
from unittest import mock

import pytest

import cvops.compat


class Project:
    """A folder on `sys.path`. `build` is what `cpp_extension.load` does without cvops."""

    def __init__(self, root):
        self.root, self._binaries = root / "project", root / "binaries"
        self.root.mkdir()
        self._binaries.mkdir()
        self.build = mock.Mock(spec=[], side_effect=RuntimeError("no nvcc"))
        self.events, self.trusted = [], []

    def write(self, name, *texts):
        """Writes a module by its full name, with its parent packages, and returns its path."""
        path = self.root.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        for folder in path.relative_to(self.root).parents[:-1]:
            (self.root / folder / "__init__.py").touch()
        path.write_text("".join(map(textwrap.dedent, texts)))
        importlib.invalidate_caches()
        return path

    def run(self, *texts):
        """Imports a new module with this source."""
        name = f"program{len(list(self.root.glob('program*')))}"
        self.write(name, *texts)
        return importlib.import_module(name)

    def compile(self, name, text):
        """Adds a mock of a compiled extension: a file with a binary's name, and Python inside."""
        (self._binaries / f"{name}{EXTENSION_SUFFIXES[-1]}").write_text(textwrap.dedent(text))

    def find_spec(self, name, path, target=None):
        file = self._binaries / f"{name}{EXTENSION_SUFFIXES[-1]}"
        loader = SourceFileLoader(name, str(file))
        return spec_from_file_location(name, file, loader=loader) if file.exists() else None

    def trust(self, known, path, names=None, ignore=()):
        """Adds a mock's fingerprint to an adapter's set, as the tests hold no project's code."""
        known.add(digest := cvops.compat.fingerprint(path, names, ignore))
        self.trusted.append((known, digest))

    def observe(self, event, adapter, subject, reason):
        self.events.append((event, adapter, subject, reason))

    def declined(self):
        return [(subject, why) for event, _, subject, why in self.events if event == "declined"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Only the adapters of repositories are installed. Those of libraries are left as they are."""
    from torch.utils import cpp_extension

    project, libraries = Project(tmp_path), {"flops", "mmcv", "torchvision", "transformers"}
    adapters = cvops.compat.adapters().values()
    used = [x for x in adapters if x.name not in libraries and not x.optional]
    were_installed, imported = [x for x in used if x.is_installed], set(sys.modules)
    for adapter in reversed(used):
        adapter.uninstall()
    with monkeypatch.context() as patches:
        patches.syspath_prepend(project.root)
        patches.setattr(cpp_extension, "load", project.build)
        sys.meta_path.append(project)
        cvops.compat.observers.append(project.observe)
        for adapter in used:
            adapter.install()
        yield project
        for adapter in reversed(used):
            adapter.uninstall()
        cvops.compat.observers.remove(project.observe)
        sys.meta_path.remove(project)
        for known, digest in project.trusted:
            known.discard(digest)
        own = {x.name.partition(".")[0] for x in tmp_path.glob("*/*")} - {"__pycache__"}
        for name in set(sys.modules) - imported:
            if name.partition(".")[0] in own:
                del sys.modules[name]
    for adapter in were_installed:
        adapter.install()
