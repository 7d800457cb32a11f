"""Tells from a program's source whether it has code of its own for a package that is absent.

A `try` around an import does not show that. Many programs catch the error only so that their other
models can be imported, and fail later in the one that needs the package.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from types import FrameType

_CATCH_IMPORT_ERRORS = {"BaseException", "Exception", "ImportError", "ModuleNotFoundError"}
_EXITS = "exit(", "sys.exit("
_IMPORT_MACHINERY = "importlib", "_frozen_importlib", "cvops.compat._import_hook"
_FOR_NOTES = "import logging", "import warnings"
_IMPORTS = ast.Import, ast.ImportFrom


def falls_back(frame: FrameType | None, is_probe: bool) -> bool:
    """Whether the program would go on with other code if the import that `frame` runs failed.

    `is_probe` says that the frame only asks `find_spec` whether the package exists.
    """
    is_nested = False
    while frame:
        tree = _parsed(frame)
        around = [x for x in ast.walk(tree) if _spans(x, frame.f_lineno)]
        if is_probe:
            return not any(_spans(x, frame.f_lineno) for x in _demands(tree))
        if is_nested and not any(isinstance(x, _IMPORTS) for x in around):
            return False
        for node in reversed(around):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                return False
            if guard := _guard(node, frame.f_lineno):
                return _has_other_path(tree, *guard)
        if frame.f_code.co_name != "<module>":
            return False
        # The error would end this module's own import, and its importer may catch that.
        frame, is_nested = _importer_of(frame), True
    return False


def _importer_of(module: FrameType) -> FrameType | None:
    frame = module.f_back
    while frame and frame.f_globals.get("__name__", "").startswith(_IMPORT_MACHINERY):
        frame = frame.f_back
    return frame


def _parsed(frame: FrameType) -> ast.Module:
    """Code whose source cannot be read counts as empty."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if frame.f_code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        source = next((b for a, b in zip(sys.orig_argv, sys.orig_argv[1:]) if a == "-c"), "")
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has changed since it was loaded, or is a notebook's cell.
        return ast.parse("")


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


def _names(*nodes: ast.AST) -> Iterator[ast.Name]:
    return (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))


def _guard(node: ast.AST, line: int) -> tuple[list[ast.stmt], list[ast.stmt]] | None:
    """If the node catches an ImportError of that line, returns what runs without and with one."""

    def catches(errors: ast.AST | None) -> bool:
        return errors is None or any(x.id in _CATCH_IMPORT_ERRORS for x in _names(errors))

    if isinstance(node, ast.With) and any(map(catches, node.items)):  # contextlib.suppress
        return node.body, []
    if isinstance(node, ast.Try) and any(_spans(x, line) for x in node.body):
        for handler in node.handlers:
            if catches(handler.type):
                return node.body + node.orelse, handler.body
    return None


def _stops(statement: ast.AST) -> bool:
    is_exit = isinstance(statement, ast.Expr) and ast.unparse(statement).startswith(_EXITS)
    return is_exit or isinstance(statement, ast.Raise)


def _demands(tree: ast.Module) -> Iterator[ast.expr]:
    """Yields the conditions that stop the program, in an `assert` or an `if`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and any(map(_stops, node.body + node.orelse))
        ):
            yield node.test


def _has_other_path(tree: ast.Module, on_success: list[ast.stmt], on_error: list[ast.stmt]) -> bool:
    actions = (x for x in on_error if not isinstance(x, (ast.FunctionDef, ast.ClassDef)))
    if any(_stops(node) for each in actions for node in ast.walk(each)):
        return False
    imported, assigned = set(), set()
    for each in on_success + on_error:
        if isinstance(each, ast.Assign) and not any(_names(each.value)):
            assigned |= {x.id for x in _names(*each.targets)}
        elif isinstance(each, _IMPORTS) and each in on_success:
            imported |= {x.asname or x.name.partition(".")[0] for x in each.names}
        elif not isinstance(each, (ast.Expr, ast.Pass)) and ast.unparse(each) not in _FOR_NOTES:
            return True  # It defines, imports or computes something in the package's place.

    # The guard has only noted the outcome, so the rest of the file shows what follows from it.
    nodes = list(ast.walk(tree))
    uses = {x.value for x in nodes if isinstance(x, ast.Attribute)}
    uses |= {x.func for x in nodes if isinstance(x, ast.Call)}
    outcomes = {x.id for x in _names(tree) if isinstance(x.ctx, ast.Store)} & (imported | assigned)
    tests = {x for x in _names(tree) if x.id in outcomes and isinstance(x.ctx, ast.Load)} - uses
    is_for_other_files = bool(assigned - imported) and not tests
    return is_for_other_files or bool(tests - set(_names(*_demands(tree))))
