"""A response as text that a model can read.

HTML converters multiply their input (a `colspan`, a long base URL, deep lists), which would undo the cap on size.
This one makes a single pass, and stops at the cap.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urljoin

from lxml import etree  # type: ignore[import-untyped]
from w3lib.encoding import html_to_unicode

from gateway.tools.files.media import bare_type

TEXT_TYPE = re.compile(r"^text/|xml|yaml|toml|javascript|urlencoded|^$")
HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
SKIPPED = {"script", "style", "template", "svg", "iframe", "select"}
PARAGRAPHS = {"p", "pre", "table", "blockquote", "title", "hr", "h1", "h2", "h3", "h4", "h5", "h6"}
LINES = {"div", "br", "li", "tr", "dt", "dd", "ul", "ol", "form", "caption", "figcaption", "summary", "address"}
SECTIONS = {"article", "aside", "footer", "header", "main", "nav", "section"}
BREAKS = dict.fromkeys(LINES, 1) | dict.fromkeys(PARAGRAPHS | SECTIONS, 2)
MARKS = {"li": "- "} | {f"h{level}": "#" * level + " " for level in range(1, 7)}
MAX_LINK_CHARS = 2000
MAX_DEPTH = 512


def is_text(content_type: str) -> bool:
    media_type = bare_type(content_type)
    return "json" in media_type or (bool(TEXT_TYPE.search(media_type)) and "openxmlformats" not in media_type)


def readable(body: bytes, content_type: str, url: str, max_chars: int) -> tuple[str, bool]:
    """The text, and whether that is all of it."""
    media_type = bare_type(content_type)
    if "json" in media_type or not body:
        return body.decode("utf-8-sig", "replace"), True
    if not is_text(media_type):
        return f"[{len(body):,} bytes that are not text]", True
    _, text = html_to_unicode(content_type, body)
    if media_type not in ("text/html", "application/xhtml+xml"):
        return text, True
    page = _Page(url, max_chars)
    try:
        return etree.fromstring(text.encode(), etree.HTMLParser(encoding="utf-8", huge_tree=True, target=page)), True
    except _PastLimitError:
        return page.close(), False


class _PastLimitError(Exception):
    pass


class _Page:
    """A target for lxml's parser. It writes Markdown for headings, lists, links and code, and a line for each row."""

    def __init__(self, url: str, max_chars: int) -> None:
        self._base = url
        self._room = max_chars
        self._parts: list[str] = []
        self._open: list[str | None] = []  # for each open element, where it links to
        self._hidden = 0  # how deep we are in something that a browser would not show
        self._preformatted = 0
        self._first_cell = True
        self._breaks = 0  # these three are owed to the next text, so that an empty element leaves no trace
        self._space = False
        self._marks = ""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        if self._hidden + len(self._open) > MAX_DEPTH:
            raise _PastLimitError
        if self._hidden or tag in SKIPPED or "hidden" in attributes or HIDDEN_STYLE.search(attributes.get("style", "")):
            self._hidden += 1
            return
        link = _absolute(self._base, attributes.get("href", "")) if tag in ("a", "base") else None
        self._open.append(link if tag == "a" else None)
        self._breaks = max(self._breaks, BREAKS.get(tag, 0))
        self._marks += MARKS.get(tag, "")
        match tag:
            case "a" if link:
                self._marks += "["
            case "base" if link:
                self._base = link
            case "img":
                self.data(f" {attributes.get('alt', '')} ")
            case "pre":
                self._preformatted += 1
                self._write("```\n")
            case "tr":
                self._first_cell = True
            case "td" | "th":
                self.data("" if self._first_cell else " | ")
                self._first_cell = False

    def end(self, tag: str) -> None:
        if self._hidden:
            self._hidden -= 1
            return
        if link := self._open.pop():
            if self._marks.endswith("["):
                self._marks = self._marks[:-1]
            else:
                self._append(f"]({link})")
        elif tag == "pre":
            self._preformatted -= 1
            self._write("```" if self._parts[-1].endswith("\n") else "\n```")
        self._marks = self._marks.removesuffix(MARKS.get(tag, ""))
        self._breaks = max(self._breaks, BREAKS.get(tag, 0))

    def data(self, text: str) -> None:
        if self._hidden or not text:
            return
        if self._preformatted:
            self._write(text)
            return
        self._space |= text[0].isspace()
        if words := " ".join(text.split()):
            self._write(words)
            self._space = text[-1].isspace()

    def close(self) -> str:
        return "".join(self._parts)

    def _write(self, text: str) -> None:
        gap = "\n" * self._breaks or " " * self._space
        self._append((gap if self._parts else "") + self._marks + text)
        self._breaks = 0
        self._space = False
        self._marks = ""

    def _append(self, text: str) -> None:
        self._parts.append(text[: self._room])
        if len(text) > self._room:
            raise _PastLimitError
        self._room -= len(text)


def _absolute(base: str, target: str) -> str | None:
    """Where a link leads, unless that is within the page, a script or inline data."""
    target = target.strip()
    with suppress(ValueError):
        if target and not target.startswith("#") and len(base) + len(target) <= MAX_LINK_CHARS:
            link = urljoin(base, target)
            return link if link.startswith(("http:", "https:", "mailto:")) else None
    return None
