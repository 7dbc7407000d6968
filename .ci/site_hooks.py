"""Hooks for MkDocs, so that nothing on the site is written twice and the pages still read well as plain files.

The README and the changelog become pages. Comments in two reference pages are replaced by the docstrings and by the
commands' help. Links to source files, which the site does not hold, become plain text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import warpedit

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
BORROWED = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
LINK = re.compile(r"\[(?P<text>[^]]*)]\((?!\w+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, source in BORROWED.items():
        files.append(File.generated(config, name, abs_src_path=str(source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    markdown = LINK.sub(lambda link: _on_site(link, page.file.src_uri), markdown)
    for comment, generate in {"<!-- docstrings -->": _docstrings, "<!-- help -->": _help}.items():
        if comment in markdown:
            markdown = markdown.replace(comment, generate())
    return markdown


def _on_site(link: re.Match[str], page: str) -> str:
    """The link as the site needs it. One that leads nowhere is left for MkDocs to report."""
    target = (BORROWED.get(page, DOCS / page).parent / link["path"]).resolve()
    if not target.exists():
        return link[0]
    target = {source: DOCS / name for name, source in BORROWED.items()}.get(target, target)
    if not target.is_relative_to(DOCS):
        return link["text"]
    path = Path(os.path.relpath(target, (DOCS / page).parent))
    return f"[{link['text']}]({path.as_posix()}{link['anchor'] or ''})"


def _docstrings() -> str:
    names = [*warpedit.__all__, "sklearn.CatalogueClassifier"]
    return "\n\n".join(f"::: warpedit.{name}" for name in names)


def _help() -> str:
    command = [sys.executable, "-m", "typer", "warpedit.cli", "utils", "docs", "--name", "warpedit"]
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT).stdout
    commands = text[text.index("\n## ") :]
    return commands.replace("\n## ", "\n### ")
