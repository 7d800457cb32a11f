"""Writes the pages of the API reference, as mkdocstrings directives, from each `__all__`."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys
from collections import defaultdict
from types import ModuleType
from typing import NamedTuple

import cvops
import cvops.compat

# A family that is not listed here takes its folder's name as its title.
TITLES = {
    "bev": "Bird's-eye pooling",
    "boxes3d": "Boxes in 3-D",
    "plain": "Plain PyTorch layers",
    "points": "Point clouds",
    "rearrange": "Rearranging",
    "roi": "RoI operators",
    "segments": "Reductions of groups",
    "selection": "Backends and deployment",
    "sparse": "Sparse convolution",
    "text": "Text detection",
}


class Page(NamedTuple):
    """Some public names of one module. `path` is relative to docs/reference/."""

    path: str
    title: str
    module: ModuleType
    names: list[str]


def title_of(family: str) -> str:
    return TITLES.get(family, family.capitalize())


def family_pages() -> list[Page]:
    """`cvops.__all__`, grouped by the folder of ops/ that defines each name."""
    families = defaultdict(list)
    for name in cvops.__all__:
        _, package, *folders = getattr(cvops, name).__module__.split(".")
        families[folders[0] if package == "ops" else "selection"].append(name)
    in_order = sorted(families, key=lambda family: (family == "selection", family))
    return [Page(f"{x}.md", title_of(x), cvops, families[x]) for x in in_order]


def module_pages() -> list[Page]:
    adapters = sorted(x.name for x in pkgutil.iter_modules(cvops.compat.__path__))
    paths = ["cvops.compat", *(f"cvops.compat.{x}" for x in adapters if not x.startswith("_"))]
    modules = map(importlib.import_module, [*paths, "cvops.registry", "cvops.testing"])
    return [Page(f"{x.__name__}.md", x.__name__, x, x.__all__) for x in modules]


def members_of(cls: type) -> list[str]:
    """`forward`, and the documented methods and properties that the class has from cvops."""
    members = {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("cvops.")
        for name, member in vars(base).items()
        if inspect.isfunction(member) or isinstance(member, (property, classmethod))
    }
    return [
        name
        for name, member in members.items()
        if name == "forward" or (member.__doc__ and (name[0] != "_" or name == "__add__"))
    ]


def entry_of(module: ModuleType, name: str) -> str:
    value, path = getattr(module, name), f"{module.__name__}.{name}"
    original = getattr(value, "__name__", name)
    if original != name and getattr(module, original, None) is value:
        target = f"[`{original}`][{module.__name__}.{original}]"
        return f"## `{name}` {{#{path}}}\n\nThis is another name for {target}.\n"
    members = members_of(value) if isinstance(value, type) else []
    return f"::: {path}\n    options: {{members: {members}, inherited_members: {members}}}\n"


def cited_bases(page: Page) -> list[type]:
    """The base classes that the page's docstrings refer to, and that it does not list itself."""
    classes = [x for name in page.names if isinstance(x := getattr(page.module, name), type)]
    bases = {
        base for cls in classes for base in cls.__mro__ if f"`{base.__name__}`" in str(cls.__doc__)
    }
    own = (x for x in bases if x.__module__.startswith("cvops.") and x.__name__ not in page.names)
    return sorted(own, key=lambda base: base.__name__)


def markdown_of(page: Page) -> str:
    if page.module is cvops:
        opening = "Import these names from `cvops`."
    else:
        opening = inspect.getdoc(page.module) or ""
    entries = [entry_of(page.module, name) for name in sorted(page.names, key=str.lower)]
    entries += [entry_of(sys.modules[x.__module__], x.__name__) for x in cited_bases(page)]
    return "\n".join([f"# {page.title}\n", f"{opening}\n", *entries])


def index_of(pages: list[Page]) -> str:
    """A section for each page, with a link to each of its names."""
    sections = []
    for page in pages:
        names = sorted(page.names, key=str.lower)
        links = ", ".join(f"[`{x}`]({page.path}#{page.module.__name__}.{x})" for x in names)
        sections.append(f"## [{page.title}]({page.path})\n\n{links}\n")
    return "\n".join(sections)
