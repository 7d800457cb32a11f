"""The import hook, which applies the installed adapters to modules imported earlier or later."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from cvops.compat._events import notify
from cvops.compat._fingerprint import fingerprint
from cvops.compat._rule import Rule
from cvops.compat._stand_in import StandInLoader, answer_builds, is_stand_in, overlay

if TYPE_CHECKING:
    from cvops.compat._adapter import Adapter

_BUILDER = "torch.utils.cpp_extension"
installed: list[Adapter] = []
# Every import is shown to every adapter. A name that contains none of these is dismissed at once.
_keywords: dict[Adapter, set[str]] = {}


def add(adapter: Adapter) -> None:
    _keywords[adapter] = {_BUILDER if x.kind == "build" else x.keyword() for x in adapter.rules}
    installed.append(adapter)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        if _concerns(adapter, name) and isinstance(module, ModuleType):
            if _is_compiled(vars(module).get("__file__")):
                for rule in adapter.rules_for(name, "extension"):
                    overlay(adapter, rule, module)
            _patch(adapter, name, module)


def remove(adapter: Adapter) -> None:
    installed.remove(adapter)
    if not installed and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


def _concerns(adapter: Adapter, name: str) -> bool:
    if not any(map(name.__contains__, _keywords[adapter])) or name.startswith("cvops."):
        return False
    return name == _BUILDER or any(rule.matches(name) for rule in adapter.rules)


def _patch(adapter: Adapter, name: str, module: ModuleType) -> None:
    if name == _BUILDER and any(rule.kind == "build" for rule in adapter.rules):
        answer_builds(adapter, module)
    for patch in dict.fromkeys(rule.patch for rule in adapter.rules_for(name) if rule.patch):
        with adapter.attempt(name):
            patch(module)


class _Finder:
    """A meta path finder. It must not import torch, which calls it while only half imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        concerned = [adapter for adapter in installed if _concerns(adapter, name)]
        if not concerned:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        found = next(filter(None, specs), None)
        stand_ins = (
            _stand_in_spec(adapter, rule, name, found)
            for adapter in concerned
            for rule in adapter.rules_for(name, "extension", "package")
            if _is_due(adapter, rule, found)
        )
        spec: Any = next(stand_ins, found)
        if spec and spec.loader:
            spec.loader = copy.copy(spec.loader)  # One loader may serve many modules.
            spec.loader.exec_module = partial(_run_and_patch, spec.loader.exec_module, name)
        return spec


def _run_and_patch(run: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
    with ExitStack() as stack:
        for rule in (rule for adapter in installed for rule in adapter.rules_for(name)):
            if rule.during:
                stack.enter_context(rule.during(module))
        run(module)
    for adapter in list(installed):
        _patch(adapter, name, module)


def _is_due(adapter: Adapter, rule: Rule, found: ModuleSpec | None) -> bool:
    """Whether the rule applies, given what Python would import without cvops."""
    if rule.if_importer_uses and not _importer_uses(*rule.if_importer_uses):
        return False
    if rule.part_of and not _is_supplied(rule.part_of):
        return False
    origin = (found and found.origin) or ""
    if rule.in_place_of:
        is_source = origin.endswith(".py") and os.path.isfile(origin)
        return is_source and fingerprint(origin) in rule.in_place_of
    if adapter.is_replacing if rule.kind == "package" else _is_compiled(origin):
        return True
    is_absent = found is None or _is_bare_folder(found)
    return is_absent and not _leaves_to_fallback(adapter, rule)


def _leaves_to_fallback(adapter: Adapter, rule: Rule) -> bool:
    if not rule.keeps_fallbacks or adapter.is_added:
        return False
    from cvops.compat._fallbacks import falls_back

    frame, is_probe = _importer()
    importer = frame.f_globals.get("__name__", "") if frame else ""
    if not is_probe and importer.partition(".")[0] in rule.needed_by:
        return False
    if not falls_back(frame, is_probe):
        return False
    reason = f"{importer} can do without it. Pass --add {adapter.name} to supply it anyway"
    notify("declined", adapter.name, rule.pattern, reason)
    return True


def _is_compiled(path: str | None) -> bool:
    return (path or "").endswith(tuple(EXTENSION_SUFFIXES))


def _is_bare_folder(found: ModuleSpec) -> bool:
    """Whether Python found only a folder that is not meant as a package, such as a clone."""
    folders = found.submodule_search_locations
    if found.origin or not folders:
        return False
    listings = [os.listdir(folder) for folder in folders if os.path.isdir(folder)]
    return all("setup.py" in x or not any(name.endswith(".py") for name in x) for x in listings)


def _is_supplied(package: str) -> bool:
    from importlib.util import find_spec

    if package in sys.modules:  # `find_spec` raises for a stub that the program has put there.
        return is_stand_in(sys.modules[package])
    spec = find_spec(package)
    return spec is not None and isinstance(spec.loader, StandInLoader)


def _importer() -> tuple[FrameType | None, bool]:
    """Returns the frame that asked for the module, and whether it only called `find_spec`."""
    frame: FrameType | None = sys._getframe()
    entry = None
    for is_importlib in False, True:  # The finders' frames come first, and then importlib's.
        while frame and _is_importlib(frame) == is_importlib:
            entry, frame = frame, frame.f_back
    return frame, entry is not None and entry.f_code.co_name == "find_spec"


def _importer_uses(*words: str) -> bool:
    """Whether the code that asked for the import in progress contains one of the words."""
    import linecache
    import marshal

    frame, _ = _importer()
    if frame is None:
        return False
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    code = marshal.dumps(frame.f_code)  # `python -c` has no source.
    return any(word in source or word.encode() in code for word in words)


def _is_importlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib"))


def _stand_in_spec(adapter: Adapter, rule: Rule, name: str, found: ModuleSpec | None) -> ModuleSpec:
    if found and rule.kind == "extension" and _is_compiled(found.origin):
        spec: Any = copy.copy(found)
        spec.loader = StandInLoader(adapter, rule, found)
        return spec
    spec = ModuleSpec(name, None, is_package=rule.kind == "package")
    spec.loader = StandInLoader(adapter, rule, None)
    if found and _is_bare_folder(found):  # What lies deeper in the folder stays importable.
        spec.submodule_search_locations = list(found.submodule_search_locations or ())
    return spec


_FINDER = _Finder()
