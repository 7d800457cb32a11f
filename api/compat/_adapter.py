"""The adapter type."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from cvops.compat import _import_hook, _rebinding, _stand_in
from cvops.compat._events import Declined, notify
from cvops.compat._fingerprint import fingerprint_if_defined
from cvops.compat._rule import Contents, Kind, Rule, check_not_strings

Patch = TypeVar("Patch", bound=Callable[[ModuleType], None])
Surrounding = TypeVar("Surrounding", bound=Callable[[ModuleType], AbstractContextManager[None]])
_NAMED = ModuleType, type, FunctionType


class Adapter:
    """Serves one foreign interface: it holds the modules' names, the translations, and their undo.

    An adapter is declared by `extension`, `package`, `build`, `patch` and `during`, before it is
    installed. Every Python under `cvops run` runs the declaration as it starts, so that must not
    import torch. A patch then works through `require_known`, `divert` and `replace`.

    In a module's name, `*` stands for any characters, and a leading `*.` for any package or none.

    Args:
        name: the adapter's name in `--without`, `--add` and the closing report.
        summary: what it supplies, in one line.
        optional: whether it is installed only on request, by `--add`.
        replaceable: whether `--replace` makes its packages stand in even for installed ones.

    Example:
        >>> adapter = Adapter("acme", "The extension of Acme's detector.")
        >>> adapter.extension("acme_ops", contents={"answer": lambda: 42})
        >>> adapter.install()
        >>> import acme_ops
        >>> acme_ops.answer()
        42
        >>> adapter.uninstall()
    """

    def __init__(
        self, name: str, summary: str, *, optional: bool = False, replaceable: bool = False
    ) -> None:
        self.name, self.summary = name, summary
        self.optional, self.replaceable = optional, replaceable
        self.rules: list[Rule] = []
        self.is_installed = self.is_replacing = self.is_added = False
        # The original of everything that is replaced in a module or a class, by its full name.
        self.originals: dict[str, Any] = {}
        self._undo: list[Callable[[], object]] = []

    def __repr__(self) -> str:
        return f"Adapter({self.name!r})"

    @property
    def can_be_added(self) -> bool:
        """Whether `--add` would make it supply more than it does by default."""
        return self.optional or any(rule.keeps_fallbacks for rule in self.rules)

    def extension(
        self,
        *names: str,
        contents: Contents,
        if_importer_uses: Collection[str] = (),
        import_only: Collection[str] = (),
    ) -> None:
        """Declares a compiled extension that the adapter serves.

        If the extension is absent or fails to load, a stand-in takes its place. If it loads, those
        of its functions that `contents` has are replaced, and get the calls that ours decline. A
        Python module or folder of that name is someone's own, and is left alone.

        Args:
            *names: the extension's full names.
            contents: its functions. This is the name of a module that lists them in `__all__`, or
                "module:NAME" for a dict in a module, or a dict. The module is imported on demand.
            if_importer_uses: for a common name such as `_ext`, words of which the importing file
                must contain one.
            import_only: functions that must exist for the project to be imported, and that raise
                `MissingKernel` if they are called. These names may contain `*`.
        """
        check_not_strings("extension", if_importer_uses=if_importer_uses, import_only=import_only)
        for name in names:
            rule = Rule("extension", name, contents)
            self.rules.append(
                rule._replace(if_importer_uses=if_importer_uses, import_only=import_only)
            )

    def package(
        self,
        *names: str,
        contents: Contents,
        part_of: str | None = None,
        in_place_of: Collection[str] = (),
        if_importer_uses: Collection[str] = (),
        keeps_fallbacks: bool = False,
        needed_by: Collection[str] = (),
    ) -> None:
        """Declares a Python package or module that the adapter supplies where it is absent.

        Args:
            *names: its full names.
            contents: what it holds, as for `extension`.
            part_of: another package. This one is then supplied only if that one is, so that nothing
                is grafted onto an installed version.
            in_place_of: fingerprints of whole files. The module is then supplied only instead of
                such a file, which is for one that cannot even be imported.
            if_importer_uses: as for `extension`.
            keeps_fallbacks: whether the package stays absent for a program that has code of its
                own to fall back on, unless `--add` asks for the adapter.
            needed_by: top-level packages that get it even though they seem to have such code.
        """
        check_not_strings(
            "package",
            in_place_of=in_place_of,
            if_importer_uses=if_importer_uses,
            needed_by=needed_by,
        )
        for name in names:
            rule = Rule("package", name, contents, part_of=part_of, in_place_of=in_place_of)
            rule = rule._replace(keeps_fallbacks=keeps_fallbacks, needed_by=needed_by)
            self.rules.append(rule._replace(if_importer_uses=if_importer_uses))

    def build(self, *names: str, contents: Contents, importable: bool = False) -> None:
        """Declares an extension that a project builds with `torch.utils.cpp_extension.load`.

        That call returns a stand-in, unless the sources name none of the functions. The build runs
        only when the project needs a function that `contents` lacks, or a call that it declines.

        Args:
            *names: the names that projects give to `load`.
            contents: the functions, as for `extension`.
            importable: whether the project then imports the extension by that name.
        """
        self.rules += [Rule("build", name, contents, importable=importable) for name in names]

    def patch(self, *names: str) -> Callable[[Patch], Patch]:
        """Returns a decorator for a function that changes a module, once the module has run.

        The function is given the module. It may raise `Declined` to go no further, and should
        import torch only after it has recognised the module.

        Args:
            *names: the modules' full names.
        """

        def declare(function: Patch) -> Patch:
            self.rules += [Rule("patch", name, patch=function) for name in names]
            return function

        return declare

    def during(self, *names: str) -> Callable[[Surrounding], Surrounding]:
        """Returns a decorator for a context manager that is entered while a module runs.

        It is for a module whose import would fail. It is given the module, which is still empty.

        Args:
            *names: the modules' full names.
        """

        def declare(function: Surrounding) -> Surrounding:
            self.rules += [Rule("patch", name, during=function) for name in names]
            return function

        return declare

    def rules_for(self, name: str, *kinds: Kind) -> list[Rule]:
        """Returns the declarations for a module's full name, of the given kinds or of all."""
        return [x for x in self.rules if (not kinds or x.kind in kinds) and x.matches(name)]

    def install(self, replace: bool = False, add: bool = False) -> None:
        """Applies the adapter to modules that are imported already, and to those imported later.

        A second call is harmless.

        Args:
            replace: whether its packages stand in even for installed ones.
            add: whether they are supplied even to programs that could do without them.

        Raises:
            RuntimeError: if a package to replace has been imported already.
        """
        if replace and not self.is_replacing:
            for name, module in list(sys.modules.items()):
                if self.rules_for(name, "package") and not _stand_in.is_stand_in(module):
                    raise RuntimeError(
                        f"install: {name} is imported already; replace it before that"
                    )
            self.is_replacing = True
        self.is_added |= add
        if not self.is_installed:
            self.is_installed = True
            _import_hook.add(self)

    def uninstall(self) -> None:
        """Undoes all that the adapter has done, the latest first."""
        if self.is_installed:
            self.is_installed = self.is_replacing = self.is_added = False
            _import_hook.remove(self)
        while self._undo:
            self._undo.pop()()
        self.originals.clear()

    def on_uninstall(self, undo: Callable[[], object]) -> None:
        """Registers the undoing of a change that was not made by `replace` or `divert`."""
        self._undo.append(undo)

    def require_known(
        self,
        module: ModuleType,
        names: Collection[str] | None,
        known: Collection[str],
        ignore: Collection[str] = (),
    ) -> None:
        """Declines unless the module's code is a version that the adapter's author has read.

        Args:
            module: the module.
            names: the definitions that matter, as for `fingerprint`.
            known: the fingerprints of the known versions.
            ignore: as for `fingerprint`.

        Raises:
            Declined: if the definitions differ from every known version, or if the program has
                already put a function of its own in the place of one.
        """
        check_not_strings("require_known", names=names, known=known)
        path, listed = vars(module).get("__file__") or "", " and ".join(names or ["the file"])
        if not (path.endswith(".py") and os.path.isfile(path)):
            raise Declined(f"there is no source by which to recognise {listed}")
        if fingerprint_if_defined(path, names, ignore) not in known:
            raise Declined(f"cvops does not know this version of {listed}")
        for name in names or ():
            _rebinding.require_own(module, name)

    def serves(self, module: object) -> bool:
        """Whether it is a stand-in of this adapter's, or an extension that holds its functions."""
        return _stand_in.server_of(module) == self.name

    def replace(self, owner: Any, name: str, value: Any, *, in_importers: bool = True) -> None:
        """Sets an attribute until the adapter is uninstalled.

        Args:
            owner: a module, a class, any other object, or a dict.
            name: the attribute or the key. It need not exist yet.
            value: its new value.
            in_importers: whether a module's function or class is also replaced in every module that
                has imported it.
        """
        original = _rebinding.stored(owner, name)
        self._undo.append(_rebinding.rebind(owner, name, value, in_importers))
        if original is not _rebinding.ABSENT and isinstance(owner, _NAMED):
            self.originals.setdefault(_full_name(owner, name), original)

    def divert(
        self,
        owner: Any,
        name: str,
        ours: Callable[..., Any],
        *,
        needs_native: bool | str = False,
        exports_nodes: bool = False,
    ) -> None:
        """Sends the calls of a function or a method to `ours`, and keeps the original in reserve.

        The original runs when `ours` raises `Declined`, when the first input is not an ordinary
        tensor, and while the program is scripted, traced or exported, since what is stored must run
        without cvops.

        Args:
            owner: the module or the class.
            name: the function's or the method's name.
            ours: a function with the same arguments and defaults.
            needs_native: whether the original also runs on devices for which cvops has only its
                Python backend. The Triton backend counts only if this is the name of an op that it
                serves.
            exports_nodes: whether `ours` also runs in an ONNX export under `cvops.use_onnx_nodes`.
                It must then keep sizes dynamic under both of torch's exporters.
        """
        from cvops.compat._diverting import diverted

        subject = _full_name(owner, name)
        function = diverted(self, subject, owner, name, ours, needs_native, exports_nodes)
        self.replace(owner, name, function)

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        """A block of a patch that `Declined` ends, so that the patch can go on to its next part.

        Args:
            subject: what the closing report calls the part, which is usually the module's name.
        """
        changes = len(self._undo)
        try:
            yield
        except Declined as declined:
            notify("declined", self.name, subject, declined.reason)
        else:
            if len(self._undo) > changes:
                notify("applied", self.name, subject)


def _full_name(owner: Any, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    return f"{owner.__module__}.{owner.__qualname__}.{name}"
