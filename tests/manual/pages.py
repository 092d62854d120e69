"""The manual's pages, with their blocks, links and anchors."""

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from harness import ROOT
from markdown_it import MarkdownIt

PAGES = [
    "README.md",
    "examples/README.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*.md")),
]


class Block(NamedTuple):
    language: str
    text: str
    line: int


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page):
    """An indented block counts too, as one with no language."""
    found = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [Block(token.info, token.content, token.map[0] + 1) for token in found]


def commands(text):
    """Each command of a console block, with the lines that are shown under it."""
    before, *parts = re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)
    assert not before, "a console block begins with `$ `"
    return [(command, shown) for command, *shown in map(str.splitlines, parts)]


def links(page):
    """Where its links and images lead."""
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for each in inline if (target := each.attrGet("href") or each.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[at + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found
