"""Calls that a model writes into its text between `<tool_call>` tags, on a server that does not parse them."""

import re
from typing import Any

from gateway.core.calls import Call, read_arguments
from gateway.core.decoding import repaired
from gateway.core.encoding import json_text
from gateway.core.reply import Delta
from gateway.dialects.cures import without
from gateway.dialects.fields import ToolEntry

_CLOSE = "</tool_call>"
_QUOTES = {"<think>": "</think>", "```": "```"}
"""A call between these is only talked about."""
_START = re.compile(r"<tool_call>\s{0,20}(?=\{|<function=)|<think>|```")
_MAY_GO_ON = re.compile(r"(<tool_call>\s{0,20}(<[a-z]{0,8})?|</?[a-z_]{0,9}|`{1,2})\Z")
_FUNCTION = re.compile(r"<function=([^>\s]{1,200})>")
_PARAMETER = re.compile(r"<parameter=([^>\s]{1,200})>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NAME = re.compile(r'"name"\s*:\s*"([^"]{1,200})"')


class TaggedCalls:
    """Takes a reply's text piece by piece, and lets through all that is not a call."""

    def __init__(self, tools: list[ToolEntry]) -> None:
        self._schemas = {tool.function.name: tool.function.parameters or {} for tool in tools if tool.function}
        self._shown: list[str] = []
        self._bodies: list[list[str]] = []
        self._awaited: str | None = None
        """The mark that ends the call or the quotation that the text is in."""
        self._in_string = self._is_escaped = False
        self._held = ""
        """The end of the text so far, where that may be the start of a tag."""

    @property
    def text(self) -> str:
        return "".join(self._shown)

    def filter(self, delta: Delta) -> Delta:
        if "content" not in delta:
            return delta
        text = self._feed(delta["content"])
        return delta | {"content": text} if text else without(delta, "content", "logprobs")

    def _feed(self, piece: str) -> str:
        """Returns the text to show."""
        text = self._held + piece
        position = 0
        shown_before = len(self._shown)
        while True:
            if self._awaited:
                if (found := text.find(self._awaited, position)) < 0:
                    break
                self._add(text[position:found])
                position = found + len(self._awaited)
                self._end_at(self._awaited)
            elif start := _START.search(text, position):
                self._add(text[position : start.start()])
                position = start.end()
                self._begin_at(start[0])
            else:
                break
        unsure = _MAY_GO_ON.search(text, max(position, len(text) - 50))
        end = unsure.start() if unsure else len(text)
        self._add(text[position:end])
        self._held = text[end:]
        return "".join(self._shown[shown_before:])

    def _begin_at(self, mark: str) -> None:
        if mark in _QUOTES:
            self._add(mark)
        else:
            self._bodies.append([])
        self._awaited = _QUOTES.get(mark, _CLOSE)

    def _end_at(self, mark: str) -> None:
        if mark != _CLOSE or self._in_string:
            self._add(mark)
        if not self._in_string:
            self._awaited = None

    def flush(self) -> str:
        """At the reply's end, what was held back is text after all."""
        held = self._held
        self._held = ""
        self._add(held)
        return "" if self._awaited == _CLOSE else held

    def calls(self) -> list[Call]:
        bodies = ("".join(pieces).strip().removesuffix(_CLOSE) for pieces in self._bodies)
        return [self._from_xml(body) if _FUNCTION.match(body) else _from_json(body) for body in bodies]

    def _add(self, text: str) -> None:
        if self._awaited == _CLOSE:
            self._add_to_call(text)
        elif text and not (self._bodies and text.isspace() and not self._shown):  # such as the line between two calls
            self._shown.append(text)

    def _add_to_call(self, text: str) -> None:
        """A closing tag inside a JSON string is part of an argument, so the quotes are counted."""
        body = self._bodies[-1]
        if text and (body[0] if body else text).startswith("{"):
            for mark in text:
                self._in_string ^= mark == '"' and not self._is_escaped
                self._is_escaped = mark == "\\" and not self._is_escaped
        if text:
            body.append(text)

    def _from_xml(self, body: str) -> Call:
        """Qwen's form: `<function=NAME><parameter=KEY>value</parameter></function>`."""
        opening = _FUNCTION.match(body)
        assert opening
        name = opening[1]
        if not body.endswith("</function>"):
            return Call("", name, body, None)
        _, *pairs = _PARAMETER.split(body[opening.end() :].removesuffix("</function>"))
        arguments = {}
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            text = value.rstrip().removesuffix("</parameter>").removeprefix("\n").removesuffix("\n")
            arguments[key] = self._typed(name, key, text)
        return Call.read("", name, json_text(arguments))

    def _typed(self, tool: str, key: str, text: str) -> Any:
        """XML has only text, so the tool's schema tells the number 7 from the string "7"."""
        properties = self._schemas.get(tool, {}).get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        if _takes_text(schema):
            return text
        wrapped = read_arguments(f'{{"value":{_PYTHON_WORDS.get(text, text)}}}')
        return wrapped["value"] if wrapped else text


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return any(map(_takes_text, options))
    kinds = schema.get("type")
    return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)


def _from_json(body: str) -> Call:
    """Hermes' form: `{"name": ..., "arguments": {...}}`."""
    given = read_arguments(repaired(body))
    if given is None or not isinstance(given.get("name"), str):
        named = _NAME.search(body)
        return Call("", named[1] if named else "unnamed", body, None)
    arguments = given.get("arguments", given.get("parameters"))
    return Call.read("", given["name"], json_text(arguments))
