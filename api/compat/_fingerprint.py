"""Recognises Python code, so that an adapter replaces only what its author has read."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cvops.compat._rule import check_not_strings

if TYPE_CHECKING:
    import ast

# These fields of a syntax tree do not affect what it computes.
_IGNORED_FIELDS = {"annotation", "ctx", "kind", "returns", "simple", "type_comment", "type_ignores"}


def fingerprint(
    path: str | os.PathLike[str], names: Collection[str] | None = None, ignore: Collection[str] = ()
) -> str:
    """Returns a short digest of some definitions in a Python file, without running the file.

    The digest covers every statement that binds one of the names, and the functions and classes of
    the same file that those statements use. Comments, docstrings, annotations, formatting and the
    version of Python do not affect it. Default arguments and decorators do.

    Args:
        path: the file.
        names: top-level names, or methods as "Class.method". None stands for the whole file.
        ignore: functions and classes to leave out, though the others use them.

    Returns:
        Twelve hexadecimal digits.

    Raises:
        ValueError: if the file defines none of the names, since any other file would then match.

    Example:
        >>> import textwrap
        >>> len(fingerprint(textwrap.__file__, ["dedent", "TextWrapper.wrap"]))
        12
    """
    if (digest := fingerprint_if_defined(path, names, ignore)) is None:
        raise ValueError(f"fingerprint: {path} defines none of {names}")
    return digest


def fingerprint_if_defined(
    path: str | os.PathLike[str], names: Collection[str] | None, ignore: Collection[str] = ()
) -> str | None:
    import hashlib

    check_not_strings("fingerprint", names=names, ignore=ignore)
    with open(path, "rb") as file:
        tree, bindings = _parsed(file.read())
    parts = [tree] if names is None else _definitions(bindings, names, ignore)
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:12] if parts else None


@lru_cache(maxsize=1)  # An adapter often asks for several definitions of one file in a row.
def _parsed(source: bytes) -> tuple[ast.Module, dict[str, list[ast.stmt]]]:
    import ast
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the file has already warned of its escapes.
        tree = ast.parse(source)
    bindings: dict[str, list[ast.stmt]] = {}
    for name, statement in _bindings(tree.body):
        bindings.setdefault(name, []).append(statement)
    return tree, bindings


def _bindings(body: list[Any], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yields each name that a statement of the body binds or alters, with that statement."""
    import ast

    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield prefix + node.name, node
            if isinstance(node, ast.ClassDef):
                yield from _bindings(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    if isinstance(part, (ast.Name, ast.Attribute)):
                        yield prefix + ast.unparse(part), node
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from ((prefix + (x.asname or x.name), node) for x in node.names)
        else:
            for field in "body", "handlers", "orelse", "finalbody":
                yield from _bindings(getattr(node, field, []), prefix)


def _definitions(
    bindings: dict[str, list[ast.stmt]], names: Collection[str], ignore: Collection[str]
) -> list[Any]:
    import ast

    wanted = list(dict.fromkeys(names))
    for name in wanted:  # The list grows as the loop finds what each definition uses.
        for statement in bindings.get(name, ()):
            used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            wanted += [
                each
                for each in used.difference(wanted, ignore)
                if any(
                    isinstance(x, (ast.FunctionDef, ast.ClassDef)) for x in bindings.get(each, ())
                )
            ]
    return [statement for name in sorted(wanted) for statement in bindings.get(name, ())]


def _canonical(node: Any) -> str:
    """Like `ast.dump`, whose text differs between versions of Python by their empty fields."""
    if isinstance(node, list):
        return f"[{','.join(_canonical(each) for each in node if not _is_docstring(each))}]"
    if not hasattr(node, "_fields"):
        return ascii(node)
    if type(node).__name__ == "JoinedStr":  # Python 3.12 leaves empty pieces in some f-strings.
        node = type(node)([each for each in node.values if getattr(each, "value", None) != ""])
    # Python 3.15 gives every import the field `is_lazy`, which is 0 for an ordinary one.
    ignored = _IGNORED_FIELDS if getattr(node, "is_lazy", 0) else _IGNORED_FIELDS | {"is_lazy"}
    fields = ((x, getattr(node, x, None)) for x in sorted(node._fields) if x not in ignored)
    given = (f"{name}={_canonical(value)}" for name, value in fields if value not in (None, []))
    return f"{type(node).__name__}({','.join(given)})"


def _is_docstring(node: Any) -> bool:
    return type(node).__name__ == "Expr" and type(node.value).__name__ == "Constant"
