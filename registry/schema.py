"""Reading an op's arguments and results from torch's schema language.

torch has no public parser for it, and a declaration may use only a small part of the language.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_TYPES = (
    *("Tensor", "int", "SymInt", "float", "bool", "str", "complex", "Scalar"),
    *("ScalarType", "Device", "Layout", "MemoryFormat"),
)
_ARGUMENT = re.compile(
    rf"(?P<type>{'|'.join(_TYPES)})\b(?P<alias>\(.*\))?(?P<suffixes>(\?|\[\d*\])*)"
    r"\s*(?P<name>[A-Za-z_]\w*)?\s*(?P<default>=.+)?"
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


class Argument(NamedTuple):
    """An argument or a result.

    Attributes:
        name: empty for a result that has none.
        kind: its type as Python spells it, such as "Optional[Tensor]" or "List[int]".
        is_plain: whether it is positional, has no default, and is neither aliased nor changed.
    """

    name: str
    kind: str
    is_plain: bool


def parse_arguments(text: str) -> list[Argument]:
    """Parses a list such as "Tensor input, SymInt[2] size"."""
    arguments = _parse_list(text)
    if not all(each.name for each in arguments):
        raise ValueError(f"arguments is {text!r}; expected a name for each")
    return arguments


def parse_results(text: str) -> list[Argument]:
    """Parses what follows a schema's arrow, such as "Tensor" or "(Tensor values, Tensor rows)"."""
    text = text.strip()
    if text.startswith("(") and text.endswith(")"):
        return _parse_list(text[1:-1])
    return [_parse_one(text, is_positional=True)]


def _parse_list(text: str) -> list[Argument]:
    items = [each.strip() for each in _COMMA_OUTSIDE_BRACKETS.split(text)] if text.strip() else []
    return [_parse_one(x, "*" not in items[:i]) for i, x in enumerate(items) if x != "*"]


def _parse_one(text: str, is_positional: bool) -> Argument:
    if not (match := _ARGUMENT.fullmatch(text)):
        raise ValueError(f"{text!r} is no type and name; the types are {', '.join(_TYPES)}")
    kind = "int" if match["type"] == "SymInt" else match["type"]
    for suffix in re.findall(r"[?\[]", match["suffixes"]):
        kind = f"Optional[{kind}]" if suffix == "?" else f"List[{kind}]"
    is_plain = is_positional and not match["alias"] and not match["default"]
    return Argument(match["name"] or "", kind, is_plain)
