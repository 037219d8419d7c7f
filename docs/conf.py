"""Sphinx's settings. From the checkout: sphinx-build -W -c docs . build/html"""

import re

from sphinx.application import Sphinx

project = "ucx_md"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
html_theme_options = {"page_width": "1100px"}


def add_contents(app: Sphinx, name: str, source: list[str]) -> None:
    """Make the README's list of pages the table of contents, so that no page needs a directive."""
    if name == root_doc:
        pages = re.findall(r"\]\((\S+)\.md\)", source[0].partition("\n## Manual\n")[2])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
