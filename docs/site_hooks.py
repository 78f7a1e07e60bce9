"""MkDocs hooks that adapt the manual, which is written to be read in the repository, to the built site."""

import json
import posixpath
import re
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
CHANGELOG_PAGE = "changelog.md"
RELATIVE_LINK = re.compile(r"\[([^\]]+)\]\((\.\./[^)#\s]+)(#[^)\s]*)?\)")
DOCSTRINGS_MARKER = re.compile(r"<!-- docstrings: ([\w.]+) -->")
# mkdocstrings options for single names. The backend classes also have members that only the worker uses.
OPTIONS = {
    "Client": {"merge_init_into_class": True},
    "AsyncClient": {"merge_init_into_class": True},
    "ContainerBackend": {
        "inherited_members": True,
        "members": [
            "place",
            "start",
            "execute",
            "destroy",
            "environments",
            "workspaces",
            "remove_workspace",
            "workspace_modified",
        ],
    },
    "Spec": {"members": ["id", "workspace", "profile", "progress"]},
}


def on_files(files, config):
    """Add the changelog, which is outside docs/, as a page."""
    text = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, CHANGELOG_PAGE, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    folder = posixpath.dirname(page.file.src_uri)
    markdown = RELATIVE_LINK.sub(lambda link: _rewrite_link(link, folder), markdown)
    return DOCSTRINGS_MARKER.sub(lambda marker: _docstring_directives(marker[1], markdown), markdown)


def _rewrite_link(link, folder):
    """Turn a link that leaves docs/ into a plain path, because the site does not hold the source files."""
    text, target, anchor = link.groups("")
    path = posixpath.normpath(posixpath.join("docs", folder, target))
    if path == "CHANGELOG.md":
        return f"[{text}]({posixpath.relpath(CHANGELOG_PAGE, folder or '.')}{anchor})"
    if path.startswith("docs/") or not (ROOT / path).exists():
        return link[0]  # MkDocs checks it
    if text.strip("`") in (path, posixpath.basename(path)):
        return f"`{path}`"
    return f"{text} (`{path}`)"


def _docstring_directives(module, markdown):
    """Return a mkdocstrings directive for each name in `__all__`, in the order of the page's tables."""
    names = sorted(import_module(module).__all__, key=lambda name: markdown.index(f"`{name}`"))
    return "\n\n".join(
        f"::: {module}.{name}\n    options: {json.dumps(OPTIONS.get(name, {}))}" for name in names
    )
