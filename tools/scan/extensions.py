"""Finds the compiled extensions that a repository uses, and who would supply each."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, Literal

from cvops.compat import Adapter, adapters
from cvops.tools.scan import packages
from cvops.tools.scan.repository import Location, Repository, Target, shared_depth
from cvops.tools.scan.source import Import, Need, Source

Status = Literal["served", "importable", "installed", "installable", "missing"]


@dataclass(frozen=True)
class Use:
    location: Location
    path: str
    line: int
    need: Need  # within its file
    fallback_for: range


@dataclass
class Extension:
    name: str
    is_jit: bool = False
    status: Status = "missing"
    adapter: Adapter | None = None
    built_at: list[str] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)


@dataclass(frozen=True)
class _Module:
    """A compiled module that an import reaches."""

    name: str
    target: Target | None = None
    location: Location | None = None  # where its binary would be, if in the repository


def find_extensions(repository: Repository) -> list[Extension]:
    return _Finder(repository).find()


class _Finder:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._adapters = list(adapters().values())
        self._found: dict[tuple[str, bool, str | None], Extension] = {}

    def find(self) -> list[Extension]:
        for location, source in self._repository.sources.items():
            self._add_imports(location, source)
            self._add_jit_builds(location, source)
        used = {
            (place, x.name.split(".")[-1]) for x in self._found.values() for place in x.built_at
        }
        places = {target.location for target in self._repository.targets if _key(target) in used}
        for target in self._repository.targets:
            if target.location not in places:
                places.add(target.location)
                self._extension(_Module(target.name, target, target.location), None)
        found = list(self._found.values())
        _drop_needless_fallbacks(found)
        return found

    def _add_imports(self, location: Location, source: Source) -> None:
        found = [(x, module) for x in source.imports if (module := self._compiled(source, x))]
        for each, module in found:
            # In `from ._ext import dcn`, where the build makes `_ext.dcn`, `_ext` is just a folder.
            inner = (y for x, y in found if x.line == each.line and y.target and y is not module)
            if not any(other.name.startswith(f"{module.name}.") for other in inner):
                use = Use(location, str(source.path), each.line, each.need, each.fallback_for)
                self._extension(module, source).uses.append(use)

    def _add_jit_builds(self, location: Location, source: Source) -> None:
        for build in source.builds:
            place = f"{source.path}:{build.line}"
            if not build.is_jit and build.name:
                continue
            name = build.name or f"(the build at {place})"
            adapter = self._adapter(name, source, "build") if build.is_jit else None
            key = name, build.is_jit, adapter.name if adapter else None
            new = Extension(name, build.is_jit, "served" if adapter else "missing", adapter)
            extension = self._found.setdefault(key, new)
            extension.built_at.append(place)
            extension.uses.append(
                Use(location, str(source.path), build.line, build.need, build.fallback_for)
            )

    def _compiled(self, source: Source, statement: Import) -> _Module | None:
        repository, module = self._repository, statement.module
        is_relative = module.startswith(".")
        if module.partition(".")[0] in sys.stdlib_module_names:
            return None
        location = repository.relative_location(source, module) if is_relative else None
        found = repository.find(source, module)
        if target := self._target(source, module, location, found):
            name = repository.module_name(location) if location else module
            return _Module(target.name if target.name.endswith(name) else name, target, location)
        if found:
            return None
        if location:
            module = repository.module_name(location)
        elif parent := repository.find(source, module.rpartition(".")[0] or module):
            location = (*parent, module.rpartition(".")[2])
        if location or any(repository.find(source, each) for each in packages.prefixes(module)):
            # The package is the repository's own, so its sources say what it wraps.
            if not (packages.has_usual_name(module) or self._has_rule(module, "extension")):
                return None
            is_module = not statement.may_be_attribute or self._is_undefined(location)
            return _Module(module, None, location) if is_module else None
        return self._outside_module(statement)

    def _is_undefined(self, location: Location | None) -> bool:
        """Whether `from parent import name` must find a module, since `parent` lacks the name."""
        parent = self._repository.sources.get(location[:-1]) if location else None
        if location is None or parent is None:
            return location is not None and not packages.has_usual_name(".".join(location[-2:-1]))
        may_inherit = "*" in parent.names and not location[-1].startswith("_")
        is_defined = may_inherit or location[-1] in parent.names
        return self._repository.is_package(location[:-1]) and not is_defined

    def _target(
        self, source: Source, module: str, location: Location | None, python_file: Location | None
    ) -> Target | None:
        """Returns the nearest build that makes the module."""
        parts = tuple(module.split("."))
        nearby = (*source.path.parent.parts, *parts)

        def makes_it(target: Target) -> bool:
            if python_file == target.location and self._repository.is_package(python_file):
                return True  # torch.utils.ffi wrote this package around its binary.
            if python_file and (python_file == nearby or target.name != module):
                return False
            if location:
                # The script that builds "a.b.ext" need not be in the folder above "a".
                ending = tuple(target.name.split("."))
                is_ending = len(ending) > 1 and location[-len(ending) :] == ending
                return target.location == location or is_ending
            if target.name == module:
                return not target.place.endswith(".pyx:1") or target.location == nearby
            return (
                len(parts) > 1
                and (
                    target.location[-len(parts) :] == parts
                    # CMake leaves a module in a build folder beside its script.
                    or (
                        "CMakeLists.txt" in target.place
                        and (parts[0], parts[-1]) == target.location[-2:]
                    )
                )
            )

        return max(
            filter(makes_it, self._repository.targets),
            key=lambda target: shared_depth(target.location, nearby),
            default=None,
        )

    def _outside_module(self, statement: Import) -> _Module | None:
        module = statement.module
        names = packages.prefixes(module)
        if self._has_rule(names[0], "package"):
            # A stand-in for a package need not have all of its modules.
            inner = names[1:-1] if statement.may_be_attribute else names[1:]
            lacking = (x for x in inner if not self._has_rule(x, "package", "extension"))
            return _Module(next(lacking, names[0]))
        if name := packages.compiled_package(module) or packages.wrapped_extension(module):
            return _Module(name)
        for name in names:
            is_module = name != module or not statement.may_be_attribute
            if self._has_rule(name, "extension"):
                return _Module(name)
            if is_module and packages.has_usual_name(name):
                return None if (_installed_file(name) or "").endswith(".py") else _Module(name)
        return None

    def _has_rule(self, name: str, *kinds: Any) -> bool:
        return any(each.rules_for(name, *kinds) for each in self._adapters)

    def _adapter(self, name: str, importer: Source | None, *kinds: Any) -> Adapter | None:
        for adapter in sorted(self._adapters, key=lambda each: each.optional):
            for rule in adapter.rules_for(name, *kinds):
                if not rule.if_importer_uses or importer is None:
                    return adapter
                content = (self._repository.root / importer.path).read_bytes()
                if any(word.encode() in content for word in rule.if_importer_uses):
                    return adapter
        return None

    def _extension(self, module: _Module, importer: Source | None) -> Extension:
        adapter = self._adapter(module.name, importer, "extension")
        if adapter is None and not _installed_file(module.name):  # An installed one stays in use.
            adapter = self._adapter(module.name, importer, "package")
        key = module.name, False, adapter.name if adapter else None
        if key not in self._found:
            self._found[key] = Extension(module.name, False, self._status(module, adapter), adapter)
        extension = self._found[key]
        if module.target and module.target.place not in extension.built_at:
            extension.built_at.append(module.target.place)
        return extension

    def _status(self, module: _Module, adapter: Adapter | None) -> Status:
        if adapter:
            rules = adapter.rules_for(module.name, "extension", "package")
            is_hollow = all(rule.import_only and not rule.contents for rule in rules)
            return "importable" if is_hollow else "served"
        locations = {module.location, module.target and module.target.location}
        if locations & self._repository.binaries or _installed_file(module.name):
            return "installed"
        return "installable" if packages.pip_name(module.name) else "missing"


def _key(target: Target) -> tuple[str, str]:
    return target.place, target.location[-1]


def _installed_file(module: str) -> str | None:
    """Looks for a module as `find_spec` does, but without importing its packages."""
    top, *inner = module.split(".")
    spec = find_spec(top) if top.isidentifier() and top != "__main__" else None
    for name in inner:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    # A folder of sources is found too, as a namespace package, which has no origin.
    return spec.origin if spec else None


def _drop_needless_fallbacks(extensions: list[Extension]) -> None:
    """Forgets what an `except` would import or build, where its `try` will succeed."""

    def tried(fallback: Use) -> Iterator[bool]:
        for extension in extensions:
            for use in extension.uses:
                if use.path == fallback.path and use.line in fallback.fallback_for:
                    yield extension.status in ("served", "importable", "installed")

    needless = {
        use
        for extension in extensions
        for use in extension.uses
        if use.fallback_for and set(tried(use)) == {True}
    }
    for extension in extensions:
        extension.uses = [use for use in extension.uses if use not in needless]
