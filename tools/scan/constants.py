"""Works out which strings an expression can be, without running it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

_MOST_STRINGS = 64
_MOST_STEPS = 5000  # Assignments can refer to each other, as in `name = name + "_cuda"`.
_Scope = Mapping[str, ast.expr]


class Constants:
    """The assignments, loops and calls of one file, through which a name reaches its strings."""

    def __init__(self, tree: ast.AST) -> None:
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._steps = 0
        for node in ast.walk(tree):
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=name), *_], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                    | ast.For(target=ast.Name(id=name), iter=value)
                    | ast.comprehension(target=ast.Name(id=name), iter=value)
                ):
                    self._assigned[name].append(value)
                case ast.Call(func=ast.Name(id=name)):
                    self._calls[name].append(node)

    def assigned_to(self, name: str) -> list[ast.expr]:
        return self._assigned.get(name, [])

    def is_called(self, function: ast.FunctionDef) -> bool:
        return function.name in self._calls

    def strings(self, node: ast.expr, function: ast.FunctionDef | None) -> list[str]:
        """Returns what `node` can be. Inside a function, that depends on the function's calls."""
        calls = self._calls.get(function.name, []) if function else []
        scopes = [_arguments(function, call) for call in calls if function] or [{}]
        found: list[str] = []
        for scope in scopes:
            self._steps = 0
            found += islice(self._strings(node, scope, ()), _MOST_STRINGS)
        return list(dict.fromkeys(found))

    def _strings(self, node: ast.expr | None, scope: _Scope, seen: Sequence[str]) -> Iterator[str]:
        """A container counts as any of its items, since an index or a loop then picks one."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return

        def each(parts: Sequence[ast.expr]) -> Iterator[tuple[str, ...]]:
            return product(*(islice(self._strings(x, scope, seen), _MOST_STRINGS) for x in parts))

        match node:
            case ast.Constant(value=str(text)):
                yield text
            case ast.Name(id=name) if name in scope:
                yield from self._strings(scope[name], {}, seen)
            case ast.Name(id=name) if name not in seen:
                for value in self.assigned_to(name):
                    yield from self._strings(value, scope, (*seen, name))
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                for item in items:
                    yield from self._strings(item, scope, seen)
            case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
                yield from self._strings(ast.List([each.value for each in keywords]), scope, seen)
            case ast.IfExp(body=first, orelse=second):
                yield from self._strings(ast.List([first, second]), scope, seen)
            case (
                ast.FormattedValue(value=inner)
                | ast.Subscript(value=inner)
                | ast.Call(func=ast.Attribute(value=inner, attr="get"))
            ):
                yield from self._strings(inner, scope, seen)
            case ast.JoinedStr(values=parts):
                yield from map("".join, each(parts))
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                yield from map("".join, each([left, right]))
            case ast.BinOp(left=template, op=ast.Mod(), right=right):
                parts = right.elts if isinstance(right, ast.Tuple) else [right]
                yield from (_filled("%s", *words) for words in each([template, *parts]))
            case ast.Call(func=ast.Attribute(value=template, attr="format"), args=[_, *_] as parts):
                yield from (_filled(r"\{\d*\}", *words) for words in each([template, *parts]))
            case ast.Call(
                func=ast.Attribute(value=ast.Constant(value=str(separator)), attr="join"),
                args=[ast.List(elts=parts) | ast.Tuple(elts=parts)],
            ):
                yield from map(separator.join, each(parts))


def _filled(blank: str, template: str, *words: str) -> str:
    remaining = iter(words)
    return re.sub(blank, lambda found: next(remaining, found[0]), template)


def _arguments(function: ast.FunctionDef, call: ast.Call) -> _Scope:
    names = [each.arg for each in function.args.posonlyargs + function.args.args]
    defaults = dict(zip(reversed(names), reversed(function.args.defaults)))
    return defaults | dict(zip(names, call.args)) | {x.arg: x.value for x in call.keywords if x.arg}
