"""A Griffe extension that adapts cvops' docstrings to what mkdocstrings can render."""

from __future__ import annotations

import re
from typing import Any

import griffe


def adapted(docstring: str) -> str:
    # Griffe renders doctests as code only under the plural heading.
    text = re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)
    # Griffe reads whatever precedes a result's first colon as its type. An empty type there keeps
    # the sentence whole, and makes it use the annotation.
    return re.sub(r"^(Returns|Yields):\n +", r"\g<0>: ", text, flags=re.MULTILINE)


class Sections(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = adapted(obj.docstring.value)
