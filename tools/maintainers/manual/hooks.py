"""The MkDocs hooks that add the generated pages to the site. mkdocs.yml names this file."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import cvops
from cvops.tools.maintainers.manual import reference
from cvops.tools.maintainers.manual.node_table import node_table
from cvops.tools.maintainers.manual.op_table import op_table
from cvops.tools.maintainers.manual.sources import Sources

API_PAGES = [*reference.family_pages(), *reference.module_pages()]
# In docs/reference/, the generated text replaces this comment and all that follows it.
MARKER = "<!-- generated -->"
TABLES = {"reference/ops.md": op_table, "reference/nodes.md": node_table}

_copies = tempfile.TemporaryDirectory(prefix="cvops-manual-")


@event_priority(50)  # before mkdocstrings reads its options
def on_config(config: MkDocsConfig) -> None:
    """Points mkdocstrings at the sources, and appends the API's pages to the navigation."""
    _copy_sources(Path(_copies.name))
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_copies.name]
    (section,) = (x["API reference"] for x in config.nav or [] if "API reference" in x)
    section += [{page.title: f"reference/{page.path}"} for page in API_PAGES]


def on_files(files: Files, config: MkDocsConfig) -> None:
    sources = Sources(Path(config.docs_dir))
    pages = [sources.docs / file.src_uri for file in files.documentation_pages()]
    generated = {f"reference/{page.path}": reference.markdown_of(page) for page in API_PAGES}
    generated |= {sources.uri_of(x): sources.markdown_of(x) for x in sources.linked_from(pages)}
    for uri, markdown in generated.items():
        files.append(File.generated(config, uri, content=markdown))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.generated_by:
        return markdown
    sources, uri = Sources(Path(config.docs_dir)), page.file.src_uri
    markdown = sources.with_site_links(markdown, sources.docs / uri)
    if uri == "reference/index.md":
        return markdown[: markdown.index(MARKER)] + reference.index_of(API_PAGES)
    if table := TABLES.get(uri):
        return markdown[: markdown.index(MARKER)] + table(reference.title_of, _link_to_function)
    return markdown


def _copy_sources(folder: Path) -> None:
    """Lays cvops out as an ordinary package, however it is installed.

    mkdocstrings reads source files without importing them. It cannot follow setup.py's mapping of
    folders, and it skips the families' folders because they have no `__init__.py`.
    """
    ignored = shutil.ignore_patterns("__pycache__", "backends", "tools", "records")
    for package in cvops, cvops.ops, cvops.registry:
        target = folder.joinpath(*package.__name__.split("."))
        shutil.copytree(package.__path__[0], target, ignore=ignored, dirs_exist_ok=True)
    for source in list(folder.rglob("*.py")):
        source.with_name("__init__.py").touch()


def _link_to_function(op: str) -> str:
    return f"[`{op}`][cvops.{op}]" if op in cvops.__all__ else f"`{op}`"
