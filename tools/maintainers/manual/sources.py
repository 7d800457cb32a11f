"""Brings into the site the files outside docs/ that its pages link to.

On a forge, such a link opens the file. In the site, it opens a copy under source/.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

LINK = re.compile(r"(?<=\]\()[^()\s#:]+(?=[#)])")
LANGUAGES = {".h": "cpp", ".cuh": "cuda", ".cu": "cuda", ".py": "python", "": "bash"}
BINARIES = ".so", ".dylib", ".dll", ".pyd", ".pyc"


class Sources:
    """The repository's files as pages. Every path is absolute, and a URI is relative to docs/."""

    def __init__(self, docs: Path) -> None:
        self.docs, self.root = docs, docs.parent

    def target_of(self, link: str, page: Path) -> Path | None:
        """None for a broken link, which stays as it is so that MkDocs reports it."""
        target = Path(os.path.normpath(page.parent / link))
        return target if target.exists() and target.is_relative_to(self.root) else None

    def uri_of(self, path: Path) -> str:
        if path.is_relative_to(self.docs):
            return path.relative_to(self.docs).as_posix()
        return f"source/{path.relative_to(self.root).as_posix().lstrip('.').removesuffix('.md')}.md"

    def linked_from(self, pages: list[Path]) -> list[Path]:
        """The files and folders outside docs/ that a reader can reach from those pages."""
        found = list(pages)
        for page in found:  # The list grows, because a README can link to further files.
            for link in LINK.findall(page.read_text("utf-8")) if page.suffix == ".md" else []:
                target = self.target_of(link, page)
                if target and target not in found and not target.is_relative_to(self.docs):
                    found.append(target)
        return found[len(pages) :]

    def with_site_links(self, markdown: str, page: Path) -> str:
        folder = Path(self.uri_of(page)).parent

        def rewrite(link: re.Match[str]) -> str:
            target = self.target_of(link[0], page)
            return (
                Path(os.path.relpath(self.uri_of(target), folder)).as_posix() if target else link[0]
            )

        return LINK.sub(rewrite, markdown)

    def markdown_of(self, path: Path) -> str:
        if path.suffix == ".md":
            return self.with_site_links(path.read_text("utf-8"), path)
        title = f"# `{path.relative_to(self.root).as_posix()}`\n"
        if path.is_file():
            return f"{title}\n{_listing(path)}"
        files = sorted(x for x in path.iterdir() if x.is_file() and x.suffix not in BINARIES)
        return "\n".join([title, *(f"## `{x.name}`\n\n{_listing(x)}" for x in files)])


def _listing(file: Path) -> str:
    language = LANGUAGES.get(file.suffix, file.suffix[1:])
    return f"````{language}\n{file.read_text('utf-8')}````\n"
