"""The parts of a client's message that are read alike in every API, those of a type that we do not know included."""

import re
from typing import Any

Part = dict[str, Any]

FAILED = "The call failed."
"""Opens a result that the client has marked so. Chat has no field for that."""

_TEXT_FIELDS = ("text", "content", "output", "result", "summary", "message", "transcript")
_PDF = re.compile(r"data:application/pdf[;,]|https?://[^/?#]+/[^?#]*\.pdf(?:[?#]|\Z)", re.IGNORECASE)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def picture(image: dict[str, Any]) -> Part:
    """From Chat's `image_url` object. Some clients give a PDF that way."""
    if is_pdf(image["url"]):
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": image["url"]}}
    return {"type": "image_url", "image_url": image}


def is_pdf(url: str) -> bool:
    return bool(_PDF.match(url))


def as_content(parts: list[Part]) -> str | list[Part]:
    """Text alone becomes a string, which is the one form that every provider takes."""
    texts = []
    for part in parts:
        if part["type"] != "text":
            return parts
        texts.append(part["text"])
    return "\n\n".join(texts)


def text_in(value: Any) -> str:
    """The words of a block or an item whose type is new to us, from the fields in which the known ones have theirs."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = [value.get(name) for name in _TEXT_FIELDS]
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(text_in, value)))
    return ""


def left_out(kind: str) -> Part:
    """For a message that would otherwise be empty."""
    return text_part(f"[Content of the type {kind[:50]} was left out.]")
