"""Hooks for MkDocs, which fit links that were written for the repository to the site.

The README and the changelog become pages, and so does each other file that a page links to.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# Code comes first, so that what looks like a link inside it is passed over.
LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)(?P<file>[^)#\s]+)", re.DOTALL)


def place_of(path: str) -> str:
    """Where a file of the repository is on the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return PAGES.get(path, f"source/{path.removesuffix('.md')}.md")


def converted(path: str) -> tuple[str, set[str]]:
    """A file as a page, and the files that it links to."""
    text, targets = (ROOT / path).read_text("utf-8"), set()
    if not path.endswith(".md"):
        language = Path(path).suffix[1:].replace("hpp", "cpp") or "text"
        return f"# {path}\n\n````{language}\n{text}````\n", targets

    def moved(link: re.Match[str]) -> str:
        if not link["file"]:  # in a table, GitHub needs a bar escaped even in code
            return link[0] if link[0].startswith("```") else link[0].replace("\\|", "|")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link["file"]))
        targets.add(target)
        return "](" + posixpath.relpath(place_of(target), posixpath.dirname(place_of(path)) or ".")

    return LINK.sub(moved, text), targets


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [*PAGES, *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    for path in waiting:  # which grows
        text, targets = converted(path)
        if (page := files.get_file_from_path(place_of(path))) is not None:
            page.content_string = text
        else:
            level = InclusionLevel.INCLUDED if path in PAGES else InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, place_of(path), content=text, inclusion=level))
        outside = {target for target in targets if not target.startswith("docs/")}
        # MkDocs reports a link to a file that is not there.
        waiting += sorted(file for file in outside - {*waiting} if (ROOT / file).is_file())
    return files
