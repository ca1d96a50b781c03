"""Half of a surrogate pair, which a JavaScript server sends when it cuts text in the middle of an emoji.

The SDK refuses a message that holds one, so it becomes U+FFFD before the SDK reads it.
"""

import codecs
import re
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from gateway.core.decoding import without_half_characters

_UNFINISHED = re.compile(r"(\\ud[89ab][0-9a-f]{2})?(\\(u[0-9a-f]{0,3})?)?\Z", re.IGNORECASE)
_LONGEST_UNFINISHED = len(r"\ud83d\ude0")


class Mender(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._held = ""  # an escape that the next bytes may complete

    def decode(self, input: Any, final: bool = False) -> str:
        text = self._held + self._utf8.decode(input, final)
        ending = text.replace("\\\\", "  ")[-_LONGEST_UNFINISHED:]  # an escaped backslash begins no escape
        unfinished = _UNFINISHED.search(ending)
        self._held = unfinished[0] if unfinished and not final else ""
        return without_half_characters(text.removesuffix(self._held).encode()).decode()


class MendedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        mender = Mender()
        async for chunk in self._stream:
            yield mender.decode(chunk).encode()
        yield mender.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._stream.aclose()
