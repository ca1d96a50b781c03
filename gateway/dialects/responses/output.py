"""A response's output items, and the events that tell of them."""

from itertools import takewhile
from typing import Any

import msgspec

from gateway.core.calls import read_arguments
from gateway.core.reply import moved_citation, without_separator
from gateway.dialects.asking import SEAL
from gateway.dialects.responses import ids
from gateway.dialects.responses.items import Item, output_text
from gateway.dialects.responses.tools import ClientTool
from gateway.events import ToolCalled
from gateway.executor import CallReport

WireEvent = dict[str, Any]

_OUR_LABEL = "gateway"


class OutputItems:
    """Text goes into the last item, which stays open until something else comes. The gateway's calls stay open until
    they return, several at once."""

    def __init__(self, turn_id: str, seals: bool, *, has_events: bool = True) -> None:
        """`seals`: the client wants `encrypted_content`. Ours is a handle, by which the hidden steps are found."""
        self.events: list[WireEvent] = []
        """Those that have not been sent yet."""
        self._has_events = has_events
        self._turn_id = turn_id
        self._seal = {"encrypted_content": SEAL + turn_id} if seals else {}
        self._items: list[Item] = []
        self._abandoned: set[int] = set()
        self._field: str | None = None
        """The kind of text that the last item is taking: `content`, `refusal` or `reasoning`."""
        self._pieces: list[str] = []
        self._last_words = ""
        """Of the latest message that is finished."""
        self._calls: dict[str, int] = {}

    def items(self) -> list[Item]:
        """As they stand. One that a crash cut short is left out."""
        self._fill_open_part()
        return [item for index, item in enumerate(self._items) if index not in self._abandoned]

    # Text

    def write(self, field: str, text: str) -> None:
        if field != self._field:
            self.close_text()
            self._open_text(field)
            text = without_separator(text, self._last_words) if field == "content" else text
        self._pieces.append(text)
        kind = {"content": "output_text", "refusal": "refusal", "reasoning": "reasoning_summary_text"}[field]
        self._tell_of_part(f"{kind}.delta", delta=text, **({"logprobs": []} if field == "content" else {}))

    def close_text(self, status: str = "completed") -> None:
        if not (part := self._fill_open_part()):
            return
        if self._field == "reasoning":
            self._tell_of_part("reasoning_summary_text.done", text=part["text"])
            self._tell_of_part("reasoning_summary_part.done", part=part)
        else:
            if self._field == "refusal":
                self._tell_of_part("refusal.done", refusal=part["refusal"])
            else:
                for index, annotation in enumerate(part["annotations"]):
                    self._tell_of_part("output_text.annotation.added", annotation_index=index, annotation=annotation)
                self._tell_of_part("output_text.done", text=part["text"], logprobs=[])
                self._last_words = part["text"]
            self._tell_of_part("content_part.done", part=part)
        self._field = None
        self._close(len(self._items) - 1, status)

    def abandon_text(self) -> list[str]:
        """The model is being asked again, so what it has said since its last calls is void. Gives the items' ids."""
        self.close_text("incomplete")
        backwards = reversed(range(len(self._items)))
        texts = takewhile(lambda index: self._items[index]["type"] != "mcp_call", backwards)
        indexes = sorted(set(texts) - self._abandoned)
        self._abandoned.update(indexes)
        messages = [item["content"][0].get("text", "") for item in self.items() if item["type"] == "message"]
        self._last_words = messages[-1] if messages else ""
        return [self._items[index]["id"] for index in indexes]

    def annotate(self, whole_text: str, citations: list[Item]) -> None:
        """Give each message its citations, whose places are those in the text of all steps.

        Events tell only of those in the open message, since the others have been sent.
        """
        if not citations:
            return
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
        self._field, self._pieces = field, []
        if field == "reasoning":
            part = {"type": "summary_text", "text": ""}
            item = self._open("reasoning", summary=[], **self._seal)
            self._tell_of_part("reasoning_summary_part.added", part=dict(part))
            item["summary"] = [part]
        else:
            part = output_text("") if field == "content" else {"type": "refusal", "refusal": ""}
            item = self._open("message", role="assistant", content=[])
            self._tell_of_part("content_part.added", part=dict(part))
            item["content"] = [part]

    def _fill_open_part(self) -> Item | None:
        if not self._field:
            return None
        part: Item = self._items[-1]["summary" if self._field == "reasoning" else "content"][0]
        part["refusal" if self._field == "refusal" else "text"] = "".join(self._pieces)
        return part

    def _tell_of_part(self, kind: str, **fields: Any) -> None:
        if self._has_events:
            place = "summary_index" if self._field == "reasoning" else "content_index"
            self._tell(kind, len(self._items) - 1, **{place: 0}, **fields)

    # The gateway's calls

    def open_call(self, call: ToolCalled) -> None:
        self.close_text()
        if self._seal and not any(item["type"] == "reasoning" for item in self._items):
            self._open("reasoning", summary=[], **self._seal)  # all that Codex sends back of a turn's calls
            self._close(len(self._items) - 1)
        index = self._calls[call.call_id] = len(self._items)
        server, is_mcp, _ = call.tool_name.partition("__")
        label = server if is_mcp else _OUR_LABEL
        item = self._open("mcp_call", server_label=label, name=call.tool_name, arguments="", output=None, error=None)
        item["arguments"] = msgspec.json.encode(call.arguments if isinstance(call.arguments, dict) else {}).decode()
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

    def close_all(self) -> None:
        """The turn has ended before its time."""
        self.close_text("incomplete")
        while self._calls:
            self._close(self._calls.pop(next(iter(self._calls))), "incomplete")

    # The client's calls

    def add_call(self, call: dict[str, Any], tool: ClientTool | None, status: str) -> None:
        index, arguments = len(self._items), call["function"]["arguments"]
        tool = tool or ClientTool(call["function"]["name"], None, is_custom=False)
        named = {"call_id": call["id"], "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.is_custom:
            text = (read_arguments(arguments) or {}).get("input")
            text = text if isinstance(text, str) else arguments
            self._open("custom_tool_call", **named, input="")["input"] = text
            self._tell("custom_tool_call_input.delta", index, delta=text)
            self._tell("custom_tool_call_input.done", index, input=text)
        else:
            self._open("function_call", **named, arguments="")["arguments"] = arguments
            self._tell("function_call_arguments.delta", index, delta=arguments)
            self._tell("function_call_arguments.done", index, name=tool.name, arguments=arguments)
        self._close(index, status)

    # Items

    def _open(self, kind: str, **fields: Any) -> Item:
        index = len(self._items)
        item = {"id": ids.of_output(kind, self._turn_id, index), "type": kind, "status": "in_progress", **fields}
        self._items.append(item)
        self.events.append({"type": "response.output_item.added", "output_index": index, "item": dict(item)})
        return item

    def _close(self, index: int, status: str = "completed") -> None:
        self._items[index]["status"] = status
        self.events.append({"type": "response.output_item.done", "output_index": index, "item": self._items[index]})

    def _tell(self, kind: str, index: int, **fields: Any) -> None:
        place = {"item_id": self._items[index]["id"], "output_index": index}
        self.events.append({"type": f"response.{kind}", **place, **fields})
