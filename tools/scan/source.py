"""Reads what one Python file imports and builds, and where it hard-codes CUDA."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import PurePosixPath

from cvops.tools.scan.constants import Constants


class Need(IntEnum):
    """How surely a program reaches a statement, and fails if the statement does."""

    UNUSED = 0  # only tests and setup scripts reach it
    OPTIONAL = 1  # its failure is caught
    CONDITIONAL = 2  # it is in a function or a branch
    REQUIRED = 3


@dataclass(frozen=True)
class Import:
    """`from a import b` is an import of "a" and a second of "a.b", which may not be a module."""

    module: str  # with its leading dots, if it is relative
    line: int
    need: Need
    may_be_attribute: bool = False
    fallback_for: range = range(0)  # the lines of the `try` in whose handler it is


@dataclass(frozen=True)
class Build:
    name: str | None  # None if only running the file would tell
    line: int
    is_jit: bool = False
    need: Need = Need.UNUSED
    fallback_for: range = range(0)


@dataclass
class Source:
    path: PurePosixPath
    imports: list[Import] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)
    cuda_lines: list[int] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # that it defines or imports, or "*"
    has_main: bool = False
    loads_plugins: bool = False  # It is a configuration of OpenMMLab's that names modules.
    error: str | None = None  # why it does not parse


_BUILDERS = {
    "CUDAExtension",
    "CppExtension",
    "SyclExtension",
    "Pybind11Extension",
    "CMakeExtension",
}
_OTHER_BUILDERS = re.compile(
    r"(setuptools|(numpy\.)?distutils|Cython)\..*Extension|torch\.utils\.ffi\.create_extension"
)
# `get_plugin` is the wrapper of `load` that StyleGAN's descendants share.
_JIT_BUILDERS = re.compile(r".*cpp_extension\.load(_inline)?|.*custom_ops\.get_plugin\w*")
_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
# Most files have none of these words, and visiting their expressions would take most of the time.
_WORTH_A_CLOSER_LOOK = re.compile(
    rb"cuda|[Ee]xtension|get_plugin|load_ext|import_module|__import__"
)
_CUDA_DEVICE = re.compile(r"cuda(:.*)?")


def read_source(path: PurePosixPath, content: bytes) -> Source:
    """Reads a file in any encoding that Python accepts. One that does not parse has an `error`."""
    reader = _Reader(Source(path), content)
    try:
        reader.read(_parse(content, path.name), _Context())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reader = _Reader(Source(path, error=f"{type(error).__name__}: {error}"), b"")
        _read_import_lines(reader, content)
    return reader.source


def _parse(content: bytes, name: str = "") -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old code is full of invalid escape sequences.
        return ast.parse(content, filename=name)


def _read_import_lines(reader: _Reader, content: bytes) -> None:
    """Reads a file for Python 2, or for a newer Python than this, by its import lines alone."""
    for line, text in enumerate(content.splitlines()):
        if re.match(rb"\s*(import|from)\s", text):
            try:
                tree = _parse(re.sub(rb"[(\\]|,\s*$", b" ", text.strip()).strip())
            except (SyntaxError, ValueError):
                continue
            need = Need.CONDITIONAL if text[:1].isspace() else Need.REQUIRED
            reader.read(ast.increment_lineno(tree, line), _Context(need))


@dataclass(frozen=True)
class _Context:
    """What the enclosing statements imply."""

    need: Need = Need.REQUIRED
    function: ast.FunctionDef | None = None
    fallback_for: range = range(0)
    checks_for_gpu: bool = False

    def at_most(self, need: Need) -> _Context:
        return replace(self, need=min(self.need, need))


class _Reader:
    def __init__(self, source: Source, content: bytes) -> None:
        self.source = source
        self._looks_at_expressions = bool(_WORTH_A_CLOSER_LOOK.search(content))
        self._names_a_builder = b"Extension" in content
        self._aliases: dict[str, str] = {}

    def read(self, tree: ast.Module, context: _Context) -> None:
        self._tree = tree
        self._block(tree.body, context)

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self._tree)

    def _block(self, nodes: Iterable[ast.AST], context: _Context) -> None:
        nodes = list(nodes)
        for index, node in enumerate(nodes):
            if isinstance(node, ast.Try):
                self._try(node, nodes[index + 1 :], context)
            elif not isinstance(node, ast.expr):
                self._statement(node, context)
            elif self._looks_at_expressions:
                self._expression(node, context)

    def _statement(self, node: ast.AST, context: _Context) -> None:
        match node:
            case ast.Import():
                for alias in node.names:
                    self._add_import(alias.name, node.lineno, context)
                    if alias.asname:
                        self._aliases[alias.asname] = alias.name
            case ast.ImportFrom():
                module = "." * node.level + (node.module or "")
                self._add_import(module, node.lineno, context)
                for alias in node.names:
                    name = f"{module}.{alias.name}" if node.module else module + alias.name
                    self._aliases[alias.asname or alias.name] = name
                    if node.module:
                        self.source.names.add(alias.asname or alias.name)
                    if alias.name != "*":
                        self._add_import(name, node.lineno, context, may_be_attribute=True)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.source.names.add(node.name)
                function = node if isinstance(node, ast.FunctionDef) else None
                inside = replace(context.at_most(Need.CONDITIONAL), function=function)
                self._block(ast.iter_child_nodes(node), inside)
            case ast.If():
                self._branches(node, context)
            case ast.With(items=items) if any(map(_suppresses_import_errors, items)):
                self._block(node.body, context.at_most(Need.OPTIONAL))
            case ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name)]):
                self._assignment(name, node.value, context)
            case _:
                self._block(ast.iter_child_nodes(node), context)

    def _assignment(self, name: str, value: ast.expr, context: _Context) -> None:
        self.source.names.add(name)
        if name.lower() == "device" and _is_cuda(value):
            self._add_cuda(value.lineno, context)
        elif name in ("plugin_dir", "custom_imports"):
            self.source.loads_plugins = True
            for path in sorted(word for word in _words(value) if isinstance(word, str)):
                self._add_import(path.strip("./").replace("/", "."), value.lineno, context)
        self._block([value], context)

    def _branches(self, node: ast.If, context: _Context) -> None:
        words = _words(node.test)
        branch = context.at_most(Need.CONDITIONAL)
        if _checks_for_gpu(words):
            branch = replace(branch, checks_for_gpu=True)
        if {"__name__", "__main__"} <= words:
            self.source.has_main = True
        if isinstance(node.test, (ast.Name, ast.Attribute)) and "TYPE_CHECKING" in words:
            self._block(node.orelse, context)
        else:
            self._block([*node.body, *node.orelse], branch)

    def _try(self, node: ast.Try, following: list[ast.AST], context: _Context) -> None:
        recovers = _survives_a_failed_import(node, following)
        self._block(node.body, context.at_most(Need.OPTIONAL) if recovers else context)
        tried = range(node.lineno, node.handlers[0].lineno if node.handlers else 0)
        self._block(node.handlers, replace(context.at_most(Need.CONDITIONAL), fallback_for=tried))
        self._block(node.orelse, context.at_most(Need.CONDITIONAL))
        self._block(node.finalbody, context)

    def _expression(self, root: ast.expr, context: _Context) -> None:
        pending: list[ast.AST] = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.IfExp) and _checks_for_gpu(_words(node.test)):
                guarded = replace(context.at_most(Need.CONDITIONAL), checks_for_gpu=True)
                self._block([node.body, node.orelse], guarded)
                continue
            if isinstance(node, ast.Call):
                self._call(node, context)
            if _hard_codes_cuda(node):
                self._add_cuda(node.lineno, context)  # type: ignore[attr-defined]
            pending += ast.iter_child_nodes(node)

    def _call(self, call: ast.Call, context: _Context) -> None:
        callee = self._full_name(call.func)
        keywords = {each.arg: each.value for each in call.keywords}
        first = call.args[0] if call.args else keywords.get("name", keywords.get("module_name"))
        if first is None:
            return
        is_jit = bool(_JIT_BUILDERS.fullmatch(callee))
        if is_jit and context.function and context.function.name.startswith("get_plugin"):
            return  # Its callers name the builds.
        if is_jit or self._is_builder(call.func):
            names = self._constants.strings(first, context.function)
            is_in_helper = context.function and not self._constants.is_called(context.function)
            if is_in_helper and not (names or is_jit):
                return  # Setup scripts that were copied keep a helper that they do not call.
            for name in [".".join(filter(None, each.split("."))) for each in names] or [None]:  # type: ignore[list-item]
                build = Build(name or None, call.lineno, is_jit, context.need, context.fallback_for)
                self.source.builds.append(build)
        elif isinstance(first, ast.Constant) and isinstance(first.value, str):
            if callee in ("importlib.import_module", "__import__") and first.value[:1] != ".":
                self._add_import(first.value, call.lineno, context)
            elif callee.endswith("ext_loader.load_ext"):
                self._add_import(f"mmcv.{first.value}", call.lineno, context)

    def _is_builder(self, callee: ast.expr) -> bool:
        """Setup scripts often choose the class first, as in `extension = CppExtension`."""
        candidates = [callee]
        if isinstance(callee, ast.Name) and self._names_a_builder:
            for value in self._constants.assigned_to(callee.id):
                candidates += [value.body] if isinstance(value, ast.IfExp) else [value]
        return any(
            name.rpartition(".")[2] in _BUILDERS or _OTHER_BUILDERS.fullmatch(name)
            for name in map(self._full_name, candidates)
        )

    def _full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _add_import(
        self, module: str, line: int, context: _Context, may_be_attribute: bool = False
    ) -> None:
        found = Import(module, line, context.need, may_be_attribute, context.fallback_for)
        self.source.imports.append(found)
        if module == "detectron2.config.get_cfg":  # Its MODEL.DEVICE is "cuda".
            self._add_cuda(line, context)

    def _add_cuda(self, line: int, context: _Context) -> None:
        if not context.checks_for_gpu and line not in self.source.cuda_lines:
            self.source.cuda_lines.append(line)


def _words(node: ast.AST) -> set[object]:
    """Returns the names, attributes and constants in an expression."""

    def words() -> Iterator[object]:
        for each in ast.walk(node):
            match each:
                case ast.Name(id=word) | ast.Attribute(attr=word):
                    yield word
                case ast.Constant():
                    yield each.value

    return set(words())


def _checks_for_gpu(words: set[object]) -> bool:
    return "is_cuda" in words or {"cuda", "is_available"} <= words


def _survives_a_failed_import(node: ast.Try, following: list[ast.AST]) -> bool:
    handler = next(filter(_catches_import_errors, node.handlers), None)
    if handler is None or _gives_up(handler.body):
        return False
    tried, retried = _imported(node.body), _imported(handler.body)
    if set(tried.values()) & set(retried.values()):  # It tries again, by a relative path or so.
        return False
    unbound = tried.keys() - retried.keys() - _words(handler)
    plain = (each for each in following if isinstance(each, (ast.Assign, ast.Expr)))
    return not (unbound and any(_evaluates(each.value, unbound) for each in plain))


def _imported(statements: list[ast.stmt]) -> dict[str, tuple[str, str]]:
    """Maps each name that the statements import to its module and its name there."""
    return {
        alias.asname or alias.name: (getattr(each, "module", None) or "", alias.name)
        for each in statements
        if isinstance(each, (ast.Import, ast.ImportFrom))
        for alias in each.names
    }


def _evaluates(node: ast.expr, names: Collection[object]) -> bool:
    """Whether it is `name`, `name.a` or `name.a()`, which fail if that name was not imported."""
    while isinstance(node, (ast.Attribute, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return isinstance(node, ast.Name) and node.id in names


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(_words(handler.type) & _CATCH_IMPORT_ERRORS)


def _suppresses_import_errors(item: ast.withitem) -> bool:
    words = _words(item.context_expr)
    return "suppress" in words and bool(words & _CATCH_IMPORT_ERRORS)


def _gives_up(statements: list[ast.stmt]) -> bool:
    """Whether a handler can raise or exit. Those in a function that it defines do not count."""
    for statement in statements:
        match statement:
            case ast.Raise() | ast.Assert(test=ast.Constant(value=False | 0)):
                return True
            case ast.Expr(value=ast.Call(func=callee)) if _words(callee) & {"exit", "quit"}:
                return True
            case ast.If() if _gives_up(statement.body + statement.orelse):
                return True
    return False


def _is_cuda(node: ast.AST | None) -> bool:
    """Whether it is "cuda", "cuda:1", or a string that is built to look like that."""
    match node:
        case ast.Constant(value=str(text)):
            return bool(_CUDA_DEVICE.fullmatch(text))
        case (
            ast.JoinedStr(values=[first, *_])
            | ast.BinOp(left=first)
            | ast.Call(func=ast.Attribute(value=first, attr="format"))
        ):
            return _is_cuda(first)
    return False


def _hard_codes_cuda(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="cuda")):
            return True
        case ast.Call(func=ast.Attribute(attr="to" | "device"), args=[first, *_]):
            return _is_cuda(first)
        case ast.keyword(arg="device" | "default" | "map_location"):
            return _is_cuda(node.value)
        case ast.Attribute(value=ast.Attribute(attr="cuda"), attr=name):
            return name.endswith("Tensor") or name in ("set_device", "synchronize", "Stream")
    return False
