"""A client's turns, and their content blocks, as Chat messages."""

import base64
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gateway.core.decoding import convert
from gateway.core.encoding import json_text
from gateway.core.messages import Message
from gateway.dialects.asking import assistant_message, function_call, in_order, invalid, legal_name
from gateway.dialects.messages.blocks import THINKING_BLOCKS, Block
from gateway.dialects.parts import FAILED, Part, as_content, left_out, picture, text_in, text_part

_LEFT_OUT = {
    *("server_tool_use", "web_search_tool_result", "web_fetch_tool_result", "advisor_tool_result"),
    *("code_execution_tool_result", "bash_code_execution_tool_result", "text_editor_code_execution_tool_result"),
    *("tool_search_tool_result", "mcp_tool_use", "mcp_tool_result", "mcp_tool_listing", "container_upload", "fallback"),
}
"""What the provider's own tools and features have left. They are named in `gateway.ignored`."""
PLACED_BLOCKS = {
    *("text", "image", "document", "search_result", "tool_use", "tool_result", "browser_state"),
    *("tool_reference", "tool_addition", "tool_removal", "compaction", *THINKING_BLOCKS, *_LEFT_OUT),
}
"""Every type that has been given a place. A test holds this against Anthropic's SDK."""

_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code's first system block. Anthropic throws it away, with anything that is joined to it."""
_AFTER_A_SEARCH = "Tool loaded."
"""Claude Code puts this beside a result with a `tool_reference`. Sent on, it would read as the user breaking in."""


class _Effort(Struct):
    effort: str | None = None


class SentMessage(Struct):
    role: str
    content: str | list[Block] | None = None
    clear_at: str | None = None
    output_config: _Effort | None = None


class ToolChange(NamedTuple):
    """A tool that the conversation brings into the offer, or takes out."""

    name: str
    is_offered: bool = True
    definition: dict[str, Any] | None = None


class _Source(Struct):
    type: Literal["base64", "url", "text", "content"]
    media_type: str = "text/plain"
    data: str = ""
    url: str = ""
    content: str | list[Block] = ""


class _Document(Struct):
    source: Block
    title: str | None = None
    context: str | None = None


class _Use(Struct):
    id: str = ""
    name: str = ""
    input: Any = None


class _Result(Struct):
    tool_use_id: str = ""
    content: str | list[Block] | None = None
    is_error: bool | None = None
    status: str | None = None


class _ChangedTool(Struct):
    name: str = ""
    definition: dict[str, Any] | None = None


class ContentReader:
    effort: str | None = None
    """The latest that a system message has set."""

    def __init__(self, ignored: list[str]) -> None:
        self.tool_changes: list[ToolChange] = []
        self.documents: list[tuple[str, str]] = []
        self._ignored = ignored

    def read(self, system: str | list[Block] | None, turns: list[SentMessage]) -> list[Message]:
        messages = self._said("system", system, "system")
        last_of_the_user = len(turns) - 1
        while last_of_the_user > 0 and turns[last_of_the_user].role != "user":
            last_of_the_user -= 1
        for index, turn in enumerate(turns):
            param = f"messages[{index}].content"
            if turn.content is None and turn.role != "system":
                raise invalid(param, "is missing")
            if turn.role == "assistant":
                messages.append(self._reply(turn.content, param))
                continue
            if turn.output_config:
                self.effort = turn.output_config.effort or self.effort
            said = self._said(turn.role, turn.content, param)
            if not (turn.clear_at == "next_user_message" and index < last_of_the_user):
                messages += said
        return list(in_order(messages).values())

    def _said(self, role: str, content: str | list[Block] | None, param: str) -> list[Message]:
        if isinstance(content, str):
            return [] if content.startswith(_ATTRIBUTION) else [{"role": role, "content": content}]
        messages = []
        rest = []
        for block in _blocks(content, param):
            if block["type"] == "tool_result":
                messages.append(self._result(block, param))
            elif not str(block.get("text")).startswith(_ATTRIBUTION):
                rest.append(block)
        if messages:
            rest = [block for block in rest if block.get("text") != _AFTER_A_SEARCH]
        parts = self._parts(rest, param)
        if rest and not parts and role == "user" and not messages:
            parts = [left_out(rest[0]["type"])]
        if parts:
            messages.append({"role": role, "content": as_content(parts)})
        return messages

    def _reply(self, content: str | list[Block] | None, param: str) -> Message:
        if isinstance(content, str):
            return assistant_message(content, [])
        calls = []
        text = ""
        for block in _blocks(content, param):
            if block["type"] == "tool_use":
                calls.append(self._call(block, param))
            elif block["type"] == "text":
                text += convert(block.get("text") or "", str, param)
            elif block["type"] in ("image", "document"):  # no API takes one from the assistant
                self._ignore(block["type"])
            else:
                text += "".join(f"{part.get('text', '')}\n\n" for part in self._parts_of(block, param))
        return assistant_message(text, calls)

    def _call(self, block: Block, param: str) -> dict[str, Any]:
        use = convert(block, _Use, param)
        if not (use.id and use.name):
            raise invalid(param, "has a tool_use with no id or no name")
        self.tool_changes.append(ToolChange(use.name))
        return function_call(use.id, legal_name(use.name), use.input if isinstance(use.input, dict) else {})

    def _result(self, block: Block, param: str) -> Message:
        result = convert(block, _Result, param)
        if not result.tool_use_id:
            raise invalid(param, "has a tool_result with no tool_use_id")
        blocks = _blocks(result.content or None, param)
        parts = self._parts(blocks, param)
        if blocks and not parts:
            parts = [left_out(blocks[0]["type"])]
        if result.is_error or result.status == "failed":
            parts.insert(0, text_part(FAILED))
        elif result.status == "running":
            parts.append(text_part("[The call is still running.]"))
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": as_content(parts)}

    def _parts(self, blocks: list[Block], param: str) -> list[Part]:
        return [part for block in blocks for part in self._parts_of(block, param)]

    def _parts_of(self, block: Block, param: str) -> list[Part]:
        kind = block["type"]
        if kind == "text":
            return [text_part(convert(block.get("text"), str, f"{param}.text"))]
        if kind in ("image", "document"):
            return self._attachment(block, param)
        if kind == "search_result":
            heading = text_part(f"{block.get('title')} ({block.get('source')})")
            return [heading, *self._parts(_blocks(block.get("content"), param), param)]
        if kind == "tool_reference":
            name = convert(block.get("tool_name"), str, f"{param}.tool_name")
            self.tool_changes.append(ToolChange(name))
            return [text_part(f"The tool {legal_name(name)} can now be called.")]
        if kind in ("tool_addition", "tool_removal"):
            self._change_tools(block, param)
            return []
        if kind == "browser_state":
            return [text_part(json_text(block))]
        if kind in THINKING_BLOCKS:  # the gateway has kept what its provider wants back of these
            return []
        if kind == "compaction":
            for change in _blocks(block.get("tool_changes"), param):
                self._change_tools(change, param)
        elif kind == "tool_search_tool_result" and isinstance(block.get("content"), dict):
            self._parts(_blocks(block["content"].get("tool_references"), param), param)
        if kind not in _LEFT_OUT and (text := text_in(block)):
            return [text_part(text)]
        self._ignore(kind)
        return []

    def _change_tools(self, block: Block, param: str) -> None:
        tool = convert(block.get("tool"), _ChangedTool, f"{param}.tool")
        name = text_in((tool.definition or {}).get("name")) or tool.name
        if name:
            self.tool_changes.append(ToolChange(name, block["type"] == "tool_addition", tool.definition))
        else:
            self._ignore(block["type"])

    def _attachment(self, block: Block, param: str) -> list[Part]:
        given = convert(block, _Document, param)
        kind = given.source.get("type")
        if kind == "file":
            raise invalid(f"{param}.source", "names a file_id, which works only where the request is relayed")
        if isinstance(kind, str) and kind not in ("base64", "url", "text", "content"):
            self._ignore(f"{block['type']}.{kind}")
            return []
        source = convert(given.source, _Source, f"{param}.source")
        about = [text_part(text) for text in (given.title, given.context) if text]
        if source.type == "content":
            return about + self._parts(_blocks(source.content, param), param)
        is_text = block["type"] == "document" and source.type == "base64" and source.media_type.startswith("text/")
        if is_text or source.type == "text":
            text = _decoded(source.data, param) if is_text else source.data
            self.documents.append((given.title or "", text))
            return [*about, text_part(text)]
        url = source.url or f"data:{source.media_type};base64,{source.data}"
        if block["type"] == "image":
            return [picture({"url": url})]
        file = {"type": "file", "file": {"filename": given.title or "document.pdf", "file_data": url}}
        return [text_part(given.context), file] if given.context else [file]

    def _ignore(self, kind: str) -> None:
        self._ignored.append(f"messages.{kind[:50]}")


def _blocks(content: Any, param: str) -> list[Block]:
    if isinstance(content, str):
        return [text_part(content)]
    blocks = convert(content or [], list[Block], param)
    for block in blocks:
        if not isinstance(block.get("type"), str):
            raise invalid(param, "has a block with no type")
    return blocks


def _decoded(data: str, param: str) -> str:
    try:
        return base64.b64decode(data).decode()
    except ValueError:
        raise invalid(param, "has a text document that is not UTF-8 in base64") from None
