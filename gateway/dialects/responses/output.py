"""A response's output items, and the events that tell of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import msgspec

from gateway.core.calls import read_arguments
from gateway.core.encoding import json_text
from gateway.core.reply import moved_citation, without_separator
from gateway.dialects.asking import SEAL
from gateway.dialects.growing import rest_of
from gateway.dialects.responses import compaction, defined_tools, ids
from gateway.dialects.responses.items import Item, output_text
from gateway.dialects.responses.tools import ClientTool
from gateway.events import ToolCalled
from gateway.executor import Approval, CallReport

WireEvent = dict[str, Any]
KeptTools = dict[str, Sequence[Any]]
"""The fields of each `ClientTool`, by the name that the model is given."""

_OUR_LABEL = "gateway"
_DELTAS: dict[str, WireEvent] = {
    "content": {"type": "response.output_text.delta", "content_index": 0, "logprobs": []},
    "refusal": {"type": "response.refusal.delta", "content_index": 0},
    "reasoning": {"type": "response.reasoning_summary_text.delta", "summary_index": 0},
}
"""By the kind of text."""
_INPUT_BEGINS = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_INSIDE_A_STRING = re.compile(r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')


@dataclass
class _OpenCall:
    """A call of the client's tool, whose item has been announced."""

    index: int
    is_custom: bool
    arguments: list[str] = field(default_factory=list)
    sent: list[str] = field(default_factory=list)
    _has_input_begun: bool = False
    _has_input_ended: bool = False

    def take(self, piece: str) -> str:
        """Returns what to send for this piece of its arguments."""
        self.arguments.append(piece)
        if not self.is_custom:
            return piece
        if self._has_input_ended:
            return ""
        if not self._has_input_begun:
            so_far = "".join(self.arguments)
            opening = _INPUT_BEGINS.match(so_far)
            if not opening:
                self._has_input_ended = so_far.count('"') > 2  # it has another name, so only its end will tell
                return ""
            self._has_input_begun = True
            piece = so_far[opening.end() :]
        inside = _INSIDE_A_STRING.match(piece)
        assert inside
        self._has_input_ended = inside.end() < len(piece)
        return msgspec.json.decode(f'"{inside[0]}"', type=str)


class OutputItems:
    """Text goes into the last item, which stays open until something else comes. The gateway's calls stay open until
    they return, several at once."""

    _field: str | None = None
    """The kind of text that the last item is taking: `content`, `refusal` or `reasoning`."""
    _part: Item
    """Where that text goes."""
    _pieces: list[str]
    _last_words = ""
    """Of the latest message that is finished."""
    _abandoned: frozenset[int] = frozenset()
    _growing: _OpenCall | None = None
    _holds_calls = False

    def __init__(self, turn_id: str, seals: bool, *, has_events: bool) -> None:
        """`seals`: the client wants `encrypted_content`. Ours is a handle, by which the hidden steps are found."""
        self.events: list[WireEvent] = []
        """Those that have not been sent yet."""
        self._has_events = has_events
        self._turn_id = turn_id
        self._seal = {"encrypted_content": SEAL + turn_id} if seals else {}
        self._items: list[Item] = []
        self._calls: dict[str, int] = {}
        self._theirs: dict[str, _OpenCall] = {}

    def items(self) -> list[Item]:
        """As they stand. One that a crash cut short is left out."""
        if self._field:
            self._fill_open_part()
        if not self._abandoned:
            return list(self._items)
        return [item for index, item in enumerate(self._items) if index not in self._abandoned]

    # Text

    def write(self, field: str, text: str) -> None:
        if field != self._field:
            self.close_text()
            self._open_text(field)
            if field == "content" and self._last_words:
                text = without_separator(text, self._last_words)
        self._pieces.append(text)
        if self._has_events:
            news = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "delta": text}
            self.events.append(_DELTAS[field] | news)

    def close_text(self, status: str = "completed", phase: str | None = None) -> None:
        if not self._field:
            return
        self._fill_open_part()
        if self._field == "content":
            self._last_words = self._part["text"]
            if phase:
                self._items[-1]["phase"] = phase
        if self._has_events:
            self._tell_of_finished_part()
        self._field = None
        self._close(len(self._items) - 1, status)

    def abandon_text(self) -> list[str]:
        """The model is being asked again, so what it has said since its last calls is void. Gives the items' ids."""
        self.close_text("incomplete")
        backwards = reversed(range(len(self._items)))
        texts = takewhile(lambda index: self._items[index]["type"] != "mcp_call", backwards)
        indexes = sorted(set(texts) - self._abandoned)
        self._abandoned = self._abandoned.union(indexes)
        messages = [item["content"][0].get("text", "") for item in self.items() if item["type"] == "message"]
        self._last_words = messages[-1] if messages else ""
        return [self._items[index]["id"] for index in indexes]

    def annotate(self, whole_text: str, citations: list[Item]) -> None:
        """Give each message its citations, whose places are those in the text of all steps.

        Events tell only of those in the open message, since the others have been sent.
        """
        end = 0
        messages = (item for item in self.items() if item["type"] == "message")
        for part in (part for item in messages for part in item["content"] if "text" in part):
            if (start := whole_text.find(part["text"], end)) < 0:
                continue
            end = start + len(part["text"])
            part["annotations"] = [
                {"type": "url_citation", "title": "", **moved_citation(each, -start)}
                for each in citations
                if start <= each.get("start_index", 0) < end
            ]

    def _open_text(self, field: str) -> None:
        self._field = field
        self._pieces = []
        if field == "reasoning":
            self._part = {"type": "summary_text", "text": ""}
            item = self._open("reasoning", summary=[], **self._seal)
            item["summary"] = [self._part]
            event = "reasoning_summary_part.added"
        else:
            self._part = output_text("") if field == "content" else {"type": "refusal", "refusal": ""}
            item = self._open("message", role="assistant", content=[])
            item["content"] = [self._part]
            event = "content_part.added"
        if self._has_events:
            self._tell_of_part(event, part=dict(self._part))

    def _fill_open_part(self) -> None:
        self._part["refusal" if self._field == "refusal" else "text"] = "".join(self._pieces)

    def _tell_of_finished_part(self) -> None:
        part = self._part
        if self._field == "reasoning":
            self._tell_of_part("reasoning_summary_text.done", text=part["text"])
            self._tell_of_part("reasoning_summary_part.done", part=part)
            return
        if self._field == "refusal":
            self._tell_of_part("refusal.done", refusal=part["refusal"])
        else:
            for index, annotation in enumerate(part["annotations"]):
                self._tell_of_part("output_text.annotation.added", annotation_index=index, annotation=annotation)
            self._tell_of_part("output_text.done", text=part["text"], logprobs=[])
        self._tell_of_part("content_part.done", part=part)

    def _tell_of_part(self, kind: str, **fields: Any) -> None:
        place = "summary_index" if self._field == "reasoning" else "content_index"
        self._tell(kind, len(self._items) - 1, **{place: 0}, **fields)

    # The gateway's calls

    def open_call(self, call: ToolCalled) -> None:
        self.close_text(phase="commentary")
        if self._seal and not any(item["type"] == "reasoning" for item in self._items):
            self._open("reasoning", summary=[], **self._seal)  # all that Codex sends back of a turn's calls
            self._close(len(self._items) - 1)
        index = self._calls[call.call_id] = len(self._items)
        label = _label_of(call.tool_name)
        item = self._open("mcp_call", server_label=label, name=call.tool_name, arguments="", output=None, error=None)
        item["arguments"] = json_text(call.arguments) if isinstance(call.arguments, dict) else "{}"
        if call.confirmation_id:
            item["approval_request_id"] = call.confirmation_id
        self._tell("mcp_call.in_progress", index)
        self._tell("mcp_call_arguments.delta", index, delta=item["arguments"])
        self._tell("mcp_call_arguments.done", index, arguments=item["arguments"])

    def close_call(self, report: CallReport) -> None:
        """A call that was refused for being one too many has no item."""
        if (index := self._calls.pop(report.call_id, None)) is None:
            return
        status = "completed" if report.result.success else "failed"
        if report.result.success:
            self._items[index]["output"] = report.formatted
        else:
            self._items[index]["error"] = {"type": "mcp_tool_execution_error", "content": report.result.error}
        self._tell(f"mcp_call.{status}", index)
        self._close(index, status)

    def add_question(self, approval: Approval, declared: Sequence[str]) -> None:
        """The Agents SDK fails on a label that is not among those that its request has `declared`."""
        label = _label_of(approval.tool_name)
        if declared and label not in declared:
            label = declared[0]
        arguments = json_text(approval.arguments)
        index = len(self._items)
        self._open(
            "mcp_approval_request", id=approval.id, server_label=label, name=approval.tool_name, arguments=arguments
        )
        self._close(index)

    def close_all(self) -> None:
        """Whatever the turn's end has left unfinished."""
        self.close_text("incomplete")
        for index in self._calls.values():
            self._close(index, "incomplete")
        self._calls.clear()
        for opened in self._theirs.values():
            # Codex runs even an incomplete call. As broken JSON, half of a custom input cannot pass for all of it.
            self._items[opened.index]["input" if opened.is_custom else "arguments"] = "".join(opened.arguments)
            self._close(opened.index, "incomplete")
        self._theirs.clear()

    # The client's calls

    def grow_call(self, fragment: dict[str, Any], tools: KeptTools) -> None:
        """Its item is finished only with the turn, since a client may run it from then on."""
        if "id" in fragment:
            tool = _tool_of(fragment, tools)
            self._holds_calls |= tool.is_defined  # its item has no deltas, and those after it keep their order
            self._growing = None if self._holds_calls else self._open_their_call(fragment["id"], tool)
        elif self._growing:
            self._send(self._growing, self._growing.take(fragment["function"]["arguments"]))

    def add_call(self, call: dict[str, Any], tools: KeptTools, status: str) -> None:
        tool = _tool_of(call, tools)
        arguments = call["function"]["arguments"]
        if tool.is_defined and (fields := defined_tools.fields_of_call(tool.name, read_arguments(arguments))):
            self._open(f"{tool.name}_call", call_id=call["id"], **fields)
            self._close(len(self._items) - 1, status)
            return
        opened = self._theirs.get(call["id"]) or self._open_their_call(call["id"], tool)
        del self._theirs[call["id"]]
        whole = _input_in(arguments) if tool.is_custom else arguments
        self._send(opened, rest_of(whole, "".join(opened.sent)))
        if tool.is_custom:
            self._items[opened.index]["input"] = whole
            self._tell("custom_tool_call_input.done", opened.index, input=whole)
        else:
            text = "".join(opened.sent)
            self._items[opened.index]["arguments"] = text
            self._tell("function_call_arguments.done", opened.index, name=tool.name, arguments=text)
        self._close(opened.index, status)

    def _open_their_call(self, call_id: str, tool: ClientTool) -> _OpenCall:
        self.close_text(phase="commentary")
        named = {"call_id": call_id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        self._theirs[call_id] = _OpenCall(len(self._items), tool.is_custom)
        if tool.is_custom:
            self._open("custom_tool_call", **named, input="")
        else:
            self._open("function_call", **named, arguments="")
        return self._theirs[call_id]

    def _send(self, opened: _OpenCall, text: str) -> None:
        if text:
            opened.sent.append(text)
            kind = "custom_tool_call_input" if opened.is_custom else "function_call_arguments"
            self._tell(f"{kind}.delta", opened.index, delta=text)

    def add_compaction(self, summary: str) -> None:
        self._open("compaction", encrypted_content=compaction.sealed(summary))
        self._close(len(self._items) - 1)

    # Items

    def _open(self, kind: str, **fields: Any) -> Item:
        index = len(self._items)
        item = {"id": ids.of_output(kind, self._turn_id, index), "type": kind, "status": "in_progress", **fields}
        self._items.append(item)
        if self._has_events:
            self.events.append({"type": "response.output_item.added", "output_index": index, "item": dict(item)})
        return item

    def _close(self, index: int, status: str = "completed") -> None:
        item = self._items[index]
        item["status"] = status
        if self._has_events:
            self.events.append({"type": "response.output_item.done", "output_index": index, "item": item})

    def _tell(self, kind: str, index: int, **fields: Any) -> None:
        if self._has_events:
            item_id = self._items[index]["id"]
            self.events.append({"type": f"response.{kind}", "item_id": item_id, "output_index": index, **fields})


def _label_of(tool_name: str) -> str:
    server, has_server, _ = tool_name.partition("__")
    return server if has_server else _OUR_LABEL


def _tool_of(call: dict[str, Any], tools: KeptTools) -> ClientTool:
    name = call["function"]["name"]
    return ClientTool(*tools[name]) if name in tools else ClientTool(name)


def _input_in(arguments: str) -> str:
    """A custom tool's. Models that know the tool give its one string under a name of their own, such as `patch`."""
    given = read_arguments(arguments) or {}
    text = given.get("input")
    if len(given) == 1:
        [text] = given.values()
    return text if isinstance(text, str) else arguments
