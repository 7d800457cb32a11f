"""A repository's Python files, and how they import each other."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath

from cvops.tools.scan import packages
from cvops.tools.scan.files import list_files
from cvops.tools.scan.source import Build, Import, Need, Source, read_source

# A module's path from the repository's root, without a suffix or a final "__init__".
Location = tuple[str, ...]
_CMAKE_MODULE = re.compile(rb"^\s*(?:pybind11|nanobind)_add_module\(\s*(\w+)", re.MULTILINE)
_MAIN_NAMES = ("train", "main", "demo", "run", "infer", "predict", "gen_", "eval", "test")
_SETUP_SCRIPT = re.compile(r"(\w*setup\w*|build\w*)\.py")


@dataclass(frozen=True)
class Target:
    """An extension that the repository builds ahead of time."""

    name: str  # as the build spells it
    location: Location  # where a build in place puts it
    place: str  # "file:line"


class Repository:
    """The files under a folder. With `only_builds`, it reads no more than the setup scripts."""

    def __init__(self, root: Path, only_builds: bool = False) -> None:
        listing = list_files(root)
        self.root, self.skipped = root, listing.skipped
        self.sources: dict[Location, Source] = {}
        self.targets: list[Target] = []
        self.binaries: set[Location] = set()
        for path in listing.files:
            if not (only_builds and path.suffix == ".py" and not _SETUP_SCRIPT.match(path.name)):
                self._add(path)
        # A build's own name is better than a guess from the Cython file, so it comes first.
        self.targets.sort(key=lambda target: target.place.endswith(".pyx:1"))
        self._by_ending: dict[Location, list[Location]] = defaultdict(list)
        for location in self.sources:
            for start in range(len(location)):
                self._by_ending[location[start:]].append(location)
        # These are the packages whose names begin absolute imports.
        self._top_packages: set[Location] = set()
        self._link()
        self.needs = self._needs()

    def _add(self, path: PurePosixPath) -> None:
        folder, (stem, _, suffix) = path.parent.parts, path.name.partition(".")
        if path.suffix in (".so", ".pyd"):
            if f".{suffix}" in EXTENSION_SUFFIXES:
                self.binaries.add((*folder, stem))
            return
        if path.suffix == ".pyx":
            self.targets.append(Target(stem, (*folder, stem), f"{path}:1"))
            return
        try:
            content = (self.root / path).read_bytes()
        except OSError as error:
            self.skipped[str(path)] = str(error.strerror)
            return
        if path.suffix == ".py":
            source = read_source(path, content)
            location = folder if path.name == "__init__.py" else (*folder, path.stem)
            # A package hides a file of the same name, which can then run only as a script.
            if location in self.sources:
                hidden = self.sources[location]
                self.sources[hidden.path.parts] = hidden
            self.sources[location], builds = source, source.builds
        else:
            builds = [
                Build(found[1].decode(), content.count(b"\n", 0, found.end()) + 1)
                for found in _CMAKE_MODULE.finditer(content)
            ]
        self.targets += [
            Target(build.name, (*folder, *build.name.split(".")), f"{path}:{build.line}")
            for build in builds
            if build.name and not build.is_jit
        ]

    def is_package(self, location: Location) -> bool:
        return location in self.sources and self.sources[location].path.name == "__init__.py"

    def relative_location(self, importer: Source, module: str) -> Location:
        name, folder = module.lstrip("."), importer.path.parent.parts
        kept = max(len(folder) - (len(module) - len(name) - 1), 0)
        return *folder[:kept], *filter(None, name.split("."))

    def find(self, importer: Source, module: str) -> Location | None:
        """Returns the Python file of the repository that an import most likely means.

        Projects put any of their folders on `sys.path`, so any file whose path ends in the module's
        name will do, and the nearest is taken.
        """
        if module.startswith("."):
            location = self.relative_location(importer, module)
            return location if location in self.sources else None
        parts, folder = tuple(module.split(".")), importer.path.parent.parts
        if parts[0] in sys.stdlib_module_names:
            return None
        found = [x for x in self._by_ending.get(parts, []) if self.sources[x] is not importer]
        if packages.compiled_package(module) or packages.wrapped_extension(module):
            # mmdet3d/ops/spconv, for one, is not what `import spconv` finds.
            bases = {location: location[: -len(parts)] for location in found}
            found = [x for x in found if not bases[x] or not self.is_package(bases[x])]
        return max(found, key=lambda x: (shared_depth(x, folder), -len(x)), default=None)

    def module_name(self, location: Location) -> str:
        """Returns the name under which the repository would import a location."""
        start = len(location) - 1
        while (
            start > 0 and self.is_package(location[:start]) and location[start - 1].isidentifier()
        ):
            start -= 1
        tops = (index for index in range(start) if location[: index + 1] in self._top_packages)
        return ".".join(location[next(tops, start) :])

    def _is_script(self, location: Location) -> bool:
        source = self.sources[location]
        if self.is_package(location) or _is_config(location):
            return False
        if location in self._imported:
            return source.has_main and _is_main(source.path)
        return source.has_main or len(location) == 1 or not self.is_package(location[:-1])

    def scripts_that_import(self, locations: Iterable[Location]) -> list[PurePosixPath]:
        """Returns the scripts that cannot start without one of the files, the likeliest first."""
        reached = set(locations)
        pending = list(reached)
        while pending:
            importers = self._required_by[pending.pop()] - reached
            reached |= importers
            pending += importers
        return sorted((self.sources[each].path for each in reached & self._scripts), key=_rank)

    def main_script(self) -> PurePosixPath | None:
        """Returns the script that a user most likely wants to run, if any has a usual name."""
        scripts = [self.sources[each].path for each in self._scripts]
        likely = scripts if len(scripts) == 1 else filter(_is_main, scripts)
        return min(likely, key=_rank, default=None)

    def _imported_files(self, importer: Source, statement: Import) -> Iterator[Location]:
        location = self.find(importer, statement.module)
        if location is None:
            return
        if statement.module.startswith("."):
            first = len(self.relative_location(importer, re.sub(r"[^.].*", "", statement.module)))
        else:
            first = len(location) - statement.module.count(".") - 1
            self._top_packages.add(location[: first + 1])
        yield location
        yield from filter(self.is_package, (location[:n] for n in range(first + 1, len(location))))

    def _link(self) -> None:
        self._edges = {
            location: [
                (imported, statement.need)
                for statement in source.imports
                for imported in self._imported_files(source, statement)
                if imported != location
            ]
            for location, source in self.sources.items()
        }
        self._required_by: dict[Location, set[Location]] = defaultdict(set)
        for importer, edges in self._edges.items():
            for target in (target for target, need in edges if need is Need.REQUIRED):
                self._required_by[target].add(importer)
        self._ours = [x for x, source in self.sources.items() if not _is_for_developers(source)]
        self._imported = {
            target
            for importer in self._ours
            for target, _ in self._edges[importer]
            if importer[: len(target)] != target  # A package's own modules do not count.
        }
        self._scripts = set(filter(self._is_script, self._ours))

    def _needs(self) -> dict[Location, Need]:
        """Returns how surely each file runs, which is the weakest link on its best import chain."""
        needs: dict[Location, Need] = {}
        for location in self._starts():
            self._spread(needs, location, Need.REQUIRED)
        # Any other file that nothing imports is a side script, is dead, or is imported by a name
        # made at run time. What is left after those is imported only in a cycle.
        for location in [each for each in self._ours if each not in self._imported]:
            self._spread(needs, location, Need.CONDITIONAL)
        for location in [each for each in self._ours if each not in needs]:
            self._spread(needs, location, Need.CONDITIONAL)
        return dict.fromkeys(self.sources, Need.UNUSED) | needs

    def _starts(self) -> Iterator[Location]:
        """Yields the files that ordinary use of the repository runs."""
        main = [each for each in self._scripts if _is_main(self.sources[each].path)]
        # Scripts below those in the root and in tools/ belong to side projects.
        depth = max(min(map(len, main), default=0), 2)
        yield from [each for each in main if len(each) <= depth] or self._scripts
        for location in self._ours:
            if location not in self._imported and len(location) <= 1 + (location[:1] == ("src",)):
                yield location
        # A plugin that most configurations load is the project itself, and not one of many extras.
        configs = [each for each in self._ours if _is_config(each) and "_base_" not in each]
        loaders = [each for each in configs if self.sources[each].loads_plugins]
        plugins = Counter(target for each in loaders for target in dict(self._edges[each]))
        yield from (plugin for plugin, count in plugins.items() if 2 * count > len(configs))

    def _spread(self, needs: dict[Location, Need], start: Location, need: Need) -> None:
        """Raises the needs of a file and of all that it imports."""
        pending = [(start, need)]
        while pending:
            location, need = pending.pop()
            if need > needs.get(location, Need.UNUSED):
                needs[location] = need
                pending += [(target, min(need, link)) for target, link in self._edges[location]]


def shared_depth(first: Location, second: Location) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _is_for_developers(source: Source) -> bool:
    """A file named test.py does not count, since it usually evaluates a model."""
    return (
        source.path.name in ("setup.py", "conftest.py")
        or bool({"tests", "docs"} & set(source.path.parent.parts))
        or any(each.module in ("pytest", "unittest") for each in source.imports)
        or any(not build.is_jit for build in source.builds)
    )


def _is_config(location: Location) -> bool:
    return bool({"config", "configs"} & set(location[:-1]))


def _is_main(script: PurePosixPath) -> bool:
    return script.name.startswith(_MAIN_NAMES)


def _rank(script: PurePosixPath) -> tuple[bool, int, int, int, str]:
    kinds = (index for index, name in enumerate(_MAIN_NAMES) if script.name.startswith(name))
    kind = next(kinds, len(_MAIN_NAMES))
    return kind == len(_MAIN_NAMES), len(script.parts), kind, len(script.name), str(script)
