"""What the tools that read text share: the `encoding` argument, its errors, and passing over a BOM."""

from typing import TextIO

from gateway.toolspec import ToolError

ENCODING = {"type": "string", "description": "For text that is not UTF-8, such as cp1252, gb18030 or utf-16"}


def rewound(text: TextIO) -> TextIO:
    """The file at its first character, which a BOM is not."""
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def not_text(path: str, encoding: str) -> ToolError:
    return ToolError(
        f"{path!r} is not {encoding.upper()} text. If it is text, pass `encoding`: "
        "cp1252 (Western Windows), utf-16 (Excel's Unicode text), gb18030 (Chinese), shift_jis or another."
    )


def unknown_encoding(encoding: str) -> ToolError:
    return ToolError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252, gb18030 or utf-16.")
