"""What the tools that read text share: the `encoding` argument, opening a file with it, and its errors."""

import codecs
import io
from typing import BinaryIO, TextIO

from gateway.toolspec import ToolError

ENCODING = {"type": "string"}
"""It needs no description: `not_text` tells the model of it."""


def as_text(file: BinaryIO, encoding: str, newline: str | None = None) -> TextIO:
    """The codecs for UTF-8, `utf-16` and `utf-32` drop a BOM, also after `seek(0)`."""
    try:
        codec = codecs.lookup(encoding).name
        if codec == "utf-8":  # the default, which Excel's and Notepad's "Unicode" overrules
            codec = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            file.seek(0)
        return io.TextIOWrapper(file, codec, newline=newline)
    except (LookupError, ValueError):
        raise ToolError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252, gb18030 or utf-16.") from None


def not_text(path: str, encoding: str) -> ToolError:
    return ToolError(
        f"{path!r} is not {encoding.upper()} text. If it is text, pass `encoding`: "
        "cp1252 (Western Windows), gb18030 (Chinese), shift_jis or another."
    )
