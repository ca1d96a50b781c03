"""A document whose parts are in other files, put together as one. Only its own folder or origin is read."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from gateway.tools.openapi.document import ApiDocument, Node, UnusableApiError, parsed
from gateway.toolspec import in_thread

MOST_FILES = 10_000
_AT_ONCE = 8
_PLACE = "x-files"
"""Under `components`."""
_MAY_REFER_ELSEWHERE = re.compile(rb"""\$ref["']?\s*:\s*["']?[^#\s"']""")

Read = Callable[[str], Awaitable[bytes]]
"""Given a URL. It raises `UnusableApiError` for one that may not be read, or that is not there."""


async def put_together(content: bytes, url: str, read: Read, most_bytes: int) -> ApiDocument:
    """A file that cannot be used costs only the operations that need it."""
    document = await in_thread(lambda: ApiDocument(content))
    if _MAY_REFER_ELSEWHERE.search(content):
        await _Gathering(document, url, read, most_bytes - len(content)).run()
    return document


class _Gathering:
    def __init__(self, document: ApiDocument, url: str, read: Read, room: int) -> None:
        self._document = document
        self._url = urldefrag(url).url
        self._read = read
        self._room = room
        self._files: Node = {}
        self._pointers = {self._url: "#", self._url.partition("?")[0]: "#"}
        """To where each file is now, by its URL."""
        self._waiting: list[tuple[str, str]] = []

    async def run(self) -> None:
        root = self._document.root
        await in_thread(lambda: self._redirect_references(root, self._url))
        while self._waiting:
            batch = self._waiting[:_AT_ONCE]
            del self._waiting[:_AT_ONCE]
            contents = await asyncio.gather(*(self._read(url) for url, _ in batch), return_exceptions=True)
            for (url, name), content in zip(batch, contents, strict=True):
                await self._add(url, name, content)
        components = root.get("components")
        root["components"] = (components if isinstance(components, dict) else {}) | {_PLACE: self._files}

    async def _add(self, url: str, name: str, content: bytes | BaseException) -> None:
        if isinstance(content, bytes):
            self._room -= len(content)
        if self._room < 0 or len(self._files) > MOST_FILES:
            raise UnusableApiError(f"with the files that it refers to, it is too large, or has over {MOST_FILES:,}")
        try:
            if isinstance(content, BaseException):
                raise content
            if not content.strip():
                raise UnusableApiError("it is empty")
            self._files[name] = await in_thread(lambda: self._redirect_references(parsed(content), url))
        except UnusableApiError as error:
            shown = unquote(url.partition("?")[0].rpartition("/")[2])
            self._document.unread[self._pointers[url]] = f"it refers to the file {shown!r}, but {error}"

    def _redirect_references(self, part: Any, base: str) -> Any:
        for holder in _holders_of_references(part):
            url, fragment = urldefrag(urljoin(base, holder["$ref"]))
            holder["$ref"] = self._pointer_to(url) + fragment
        return part

    def _pointer_to(self, url: str) -> str:
        if url not in self._pointers:
            name = re.sub(r"[^\w-]", "_", PurePosixPath(url).stem)  # the model sees it, as the name of a definition
            if name in self._files:
                name = f"{name}.{len(self._files)}"
            self._files[name] = None
            self._pointers[url] = f"#/components/{_PLACE}/{name}"
            self._waiting.append((url, name))
        return self._pointers[url]


def _holders_of_references(part: Any) -> Iterator[Node]:
    waiting = [part]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
            if isinstance(each.get("$ref"), str):
                yield each
