"""The manual's pages, parsed."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.needs import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "examples/README.md",
    ROOT / "benchmarks/README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


class Block(NamedTuple):
    where: str
    text: str


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    fences = [token for token in tokens(page) if token.type == "fence" and token.info.strip() in languages]
    return [Block(f"{name_of(page)}:{token.map[0] + 1}", token.content) for token in fences]


def links(page):
    """Those of Markdown, and those of any HTML."""
    every = [each for token in tokens(page) for each in token.children or [token]]
    html = "".join(each.content for each in every if each.type.startswith("html"))
    marked = [each.attrs.get("href") or each.attrs.get("src") for each in every]
    return [*filter(None, marked), *re.findall(r'(?:href|src|srcset)="([^"]+)"', html)]


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed, found = tokens(page), []
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(each.content for each in parsed[index + 1].children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {f"{each}-{repeat}" if (repeat := found[:at].count(each)) else each for at, each in enumerate(found)}
