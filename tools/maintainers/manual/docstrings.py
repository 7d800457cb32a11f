"""A Griffe extension that adapts cvops' docstrings to what mkdocstrings can render."""

from __future__ import annotations

import re
from typing import Any

import griffe

# Griffe treats a section that it does not know as prose, and would run its lines together.
_ITEM_SECTIONS = re.compile(r"^(Shape|State dict):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_ITEM = re.compile(r"^ {4}(?=[^\s:-][^:\n]{0,40}:\s)", re.MULTILINE)


def _as_list(section: re.Match[str]) -> str:
    """Puts a bullet before each line of the form `name: description`."""
    return f"{section[1]}:\n" + _ITEM.sub("\n    - ", section[2]).lstrip("\n")


def adapted(docstring: str) -> str:
    # Griffe renders doctests as code only under the plural heading.
    text = re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)
    return _ITEM_SECTIONS.sub(_as_list, f"{text}\n").rstrip()


class Sections(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = adapted(obj.docstring.value)
