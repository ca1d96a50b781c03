"""A client's items as Chat messages, and messages as items."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.core.ask import Confirmed, EarlierSteps
from gateway.core.calls import read_arguments, short_id
from gateway.core.decoding import convert
from gateway.core.messages import Message, parts_of, text_of
from gateway.core.reply import joined_texts
from gateway.core.state import PROVIDER_STATE, ProviderState, ReplyPart
from gateway.core.transcript import recap
from gateway.dialects.asking import assistant_message, function_call, in_order, invalid, legal_name, tool_output
from gateway.dialects.parts import FAILED, Part, as_content, left_out, picture, text_in, text_part
from gateway.dialects.responses import compaction, defined_tools, ids
from gateway.dialects.responses.request import input_part
from gateway.dialects.responses.tools import flat_name, names_of

Item = dict[str, Any]

_DEFINED_CALLS = {f"{name}_call": name for name in defined_tools.DEFINED_TOOLS}
_CALLS = {"function_call", "custom_tool_call", *_DEFINED_CALLS}
_RESULTS = {
    *("function_call_output", "custom_tool_call_output", "tool_search_output"),
    *("shell_call_output", "local_shell_call_output", "apply_patch_call_output"),
}
_SETTINGS = {"additional_tools", "configuration_update"}
"""They say nothing to the model, and `asking` reads them."""
_LEFT_OUT = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("computer_call", "computer_call_output", "clock_call", "program", "multi_agent_call"),
    *("video_metadata_call", "video_read_call", "reasoning_deadline"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
}
"""Of a provider's tools, which the model is not offered. They are named in `gateway.ignored`."""
_AS_TEXT = {
    *("clock_call_output", "program_output", "multi_agent_call_output"),
    *("video_metadata_call_output", "video_read_call_output"),
}
"""Read as those are that we do not know."""
PLACED_ITEMS = {
    *("message", "reasoning", "mcp_call", "item_reference", "agent_message", "current_time_reminder"),
    *("compaction", compaction.TRIGGER, *_CALLS, *_RESULTS, *_SETTINGS, *_LEFT_OUT, *_AS_TEXT),
}
"""Every type that has been given a place. A test holds this against OpenAI's SDK."""
_TEXT_PARTS = ("input_text", "output_text", "refusal")
PLACED_PARTS = {*_TEXT_PARTS, "input_image", "input_file", "encrypted_content", "input_audio", "input_video_reference"}
"""The same for the parts of an item's content. Sound and video are left out."""

_RESULT_IS_GONE = "This call ran, but its result is no longer at hand."
_CIPHERTEXT = re.compile(r"gAAAA[\w=-]*|[\w+/=-]{100,}", re.ASCII)

_Content = str | list[Part]


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content
    phase: str | None = None


class _AgentMessage(Struct):
    content: _Content = ""
    author: str = ""


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""


class _Result(Struct):
    call_id: str | None = None
    name: str | None = None
    output: _Content | None = None
    status: str | None = None


class _McpCall(Struct):
    id: str
    name: str
    arguments: str = "{}"
    output: str | None = None
    error: Any = None


class _ApprovalResponse(Struct):
    approval_request_id: str
    approve: bool
    reason: str | None = None


class _Ids(Struct):
    id: str | None = None
    encrypted_content: str | None = None


def kind_of(item: Item) -> str:
    return str(item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"))


def is_of_reply(item: Item) -> bool:
    return item.get("role") == "assistant" or kind_of(item) in ("reasoning", "mcp_call", *_CALLS)


class _Reply(Struct):
    """The items that one response gave, which a Chat client would have seen as one message."""

    turn_id: str | None = None
    pieces: list[str | _McpCall] = []
    """Its texts, and the calls that the gateway ran between them."""
    calls: list[dict[str, Any]] = []
    phase: str | None = None
    """Of its last text."""

    def as_seen(self) -> Message:
        message = _assistant([each for each in self.pieces if isinstance(each, str)], self.calls)
        if self.phase and message["content"]:
            labelled = ReplyPart("text", {"phase": self.phase}, end=len(message["content"]))
            message[PROVIDER_STATE] = msgspec.to_builtins(ProviderState(1, "responses", [labelled]))
        return message

    def as_steps(self) -> list[Message]:
        """What the model saw, as far as the items tell. Empty where that is no more than the client saw."""
        if _McpCall not in map(type, self.pieces):
            return []
        steps: list[Message] = []
        texts: list[str] = []
        for _, group in groupby(self.pieces, key=type):
            row = list(group)
            if ran := [each for each in row if isinstance(each, _McpCall)]:
                calls = [
                    function_call(short_id(each.id), legal_name(each.name), _object(each.arguments)) for each in ran
                ]
                steps += [_assistant(texts, calls), *map(_result_of, ran)]
            texts = [each for each in row if isinstance(each, str)]
        return [*steps, _assistant(texts, self.calls)]


class Transcript(Struct):
    messages: list[Message] = []
    """The opening instructions are one message."""
    earlier: dict[int, EarlierSteps] = {}
    ignored: list[str] = []
    decisions: dict[str, Confirmed] = {}


def read_items(items: list[Item], within: str = "input") -> Transcript:
    """References must have been replaced by their items."""
    reader = _Reader(within)
    summarised = 0
    for index, item in enumerate(items):
        if "encrypted_content" in item and compaction.summary_in(item):
            summarised = index
    for index, item in enumerate(items):
        if index >= summarised or compaction.outlasts_compaction(item):
            reader.read(item, f"{within}[{index}]")
    return reader.transcript()


class _Reader:
    _summary: tuple[int, str] | None = None
    """Its place among what was said, and its text."""
    _answer: Message | None = None
    """The user's message that stands for the latest decisions."""

    def __init__(self, within: str) -> None:
        self._within = within
        self._said: list[Message | _Reply] = []
        self._ignored: list[str] = []
        self._decisions: dict[str, Confirmed] = {}
        """Since the last reply."""

    def read(self, item: Item, param: str) -> None:
        kind = kind_of(item)
        if kind == "message":
            self._read_message(item, param)
        elif kind in _SETTINGS or _is_the_providers_search(item, kind):
            return
        elif kind == "mcp_approval_request" and ids.turn_in(str(item.get("id"))):
            self._read_question(item, param)
        elif kind == "mcp_approval_response" and ids.turn_in(str(item.get("approval_request_id"))):
            self._read_decision(convert(item, _ApprovalResponse, param))
        elif kind in _LEFT_OUT:
            self._ignore(kind)
        elif kind in _RESULTS:
            self._said.append(self._result(item, kind, param))
        elif kind in _CALLS or kind in ("reasoning", "mcp_call"):
            self._read_work(item, kind, param)
        elif kind == "agent_message":
            sent = convert(item, _AgentMessage, param)
            label = text_part(f"[A message from the agent {sent.author[:200]}]")
            self._say("user", as_content([label, *self._parts(sent.content, param)]))
        elif kind == "current_time_reminder":
            self._say("system", f"The time is {text_in(item.get('current_time'))}.")
        elif kind == compaction.TRIGGER:
            self._say("user", compaction.REQUEST)
        elif summary := compaction.summary_in(item):
            self._summary = (len(self._said), summary)
        else:
            self._read_unknown(item, kind, param)

    def transcript(self) -> Transcript:
        said = self._said
        if self._summary:
            place, summary = self._summary
            following = [each for each in said[place : place + 1] if isinstance(each, dict)]
            said[place:place] = recap(summary, following)
        messages = []
        replies = {}
        for each in said:
            if isinstance(each, dict):
                messages.append(each)
            elif each.pieces or each.calls:
                replies[len(messages)] = each
                messages.append(each.as_seen())
        ordered = in_order(messages)
        earlier = {}
        for place, index in enumerate(ordered):
            if index in replies:
                earlier[place] = EarlierSteps(replies[index].turn_id, replies[index].as_steps())
        return Transcript(list(ordered.values()), earlier, self._ignored, self._decisions)

    def _read_message(self, item: Item, param: str) -> None:
        message = convert(item, _Message, param)
        content = message.content
        if message.role != "assistant":
            self._say(message.role, content if isinstance(content, str) else as_content(self._parts(content, param)))
            return
        reply = self._reply_of(item, param)
        reply.pieces.append(content if isinstance(content, str) else text_of({"content": self._parts(content, param)}))
        reply.phase = message.phase

    def _read_work(self, item: Item, kind: str, param: str) -> None:
        """A call, or reasoning, of which only its place matters."""
        reply = self._reply_of(item, param)
        if kind == "mcp_call":
            reply.pieces.append(convert(item, _McpCall, param))
        elif kind in _CALLS:
            reply.calls.append(_call(item, kind, param))

    def _read_question(self, item: Item, param: str) -> None:
        """Vercel's SDK puts each just before its answer, though they were all of one reply."""
        turn_id = ids.turn_in(item["id"])
        if not any(ids.turn_in(answered) == turn_id for answered in self._decisions):
            reply = self._reply_of(item, param)
            if not reply.pieces:
                reply.pieces.append("")

    def _read_decision(self, given: _ApprovalResponse) -> None:
        """The model reads those that come together as one message of the user's."""
        self._decisions.setdefault(given.approval_request_id, Confirmed(given.approve, given.reason))
        words = "Yes, run it." if given.approve else f"No, do not run it. {given.reason or ''}".strip()
        if self._answer and self._said[-1] is self._answer:
            self._answer["content"] += f"\n{words}"
        else:
            self._answer = {"role": "user", "content": words}
            self._said.append(self._answer)

    def _say(self, role: str, content: _Content) -> None:
        self._said.append({"role": role, "content": content})

    def _ignore(self, kind: str) -> None:
        self._ignored.append(f"{self._within}.{kind[:50]}")

    def _read_unknown(self, item: Item, kind: str, param: str) -> None:
        text = text_in(item)
        role = item.get("role")
        if not text:
            self._ignore(kind)
        elif role == "assistant":
            self._read_message({"role": role, "content": text}, param)
        elif kind.endswith(("_call", "_output", "_result")):
            self._said.append(tool_output(f"a tool ({kind})", [text_part(text)]))
        else:
            self._say(role if role in ("system", "developer") else "user", text)

    def _result(self, item: Item, kind: str, param: str) -> Message:
        result = convert(item, _Result, param)
        output = result.output
        if kind == "tool_search_output":
            names = names_of(item.get("tools"), f"{param}.tools")
            output = f"These tools can now be called: {', '.join(names)}" if names else "No tool was found."
        elif kind == "shell_call_output" and isinstance(output, list):
            output = defined_tools.shell_output(output, f"{param}.output")
        elif kind == "apply_patch_call_output" and not output:
            output = "The patch was not applied." if result.status == "failed" else "The patch was applied."
        if output is None:
            raise invalid(f"{param}.output", "is missing")
        parts = self._parts(output, param)
        if result.status in ("failed", "incomplete"):
            parts.insert(0, text_part(FAILED))
        call_id = result.call_id
        if kind == "local_shell_call_output":
            call_id = call_id or convert(item, _Ids, param).id
        if not call_id:
            return tool_output(f"the tool {result.name}" if result.name else "a tool", parts)
        return {"role": "tool", "tool_call_id": call_id, "content": as_content(parts)}

    def _reply_of(self, item: Item, param: str) -> _Reply:
        """The one that the item belongs to, which it may begin."""
        turn_id = None
        if "id" in item or "encrypted_content" in item:
            given = convert(item, _Ids, param)
            turn_id = ids.turn_in(given.id) or ids.turn_in(given.encrypted_content)
        reply = self._said[-1] if self._said else None
        if not isinstance(reply, _Reply) or (turn_id and reply.turn_id not in (None, turn_id) and not reply.calls):
            reply = _Reply()
            self._said.append(reply)
            self._decisions = {}
        reply.turn_id = reply.turn_id or turn_id
        return reply

    def _parts(self, content: _Content, param: str) -> list[Part]:
        if isinstance(content, str):
            return [text_part(content)]
        parts = [part for given in content if (part := self._part(given, param))]
        if content and not parts:
            return [left_out(content[0]["type"])]
        return parts

    def _part(self, given: Part, param: str) -> Part | None:
        kind = given.get("type")
        if not isinstance(kind, str):
            raise invalid(param, "has a part with no type")
        if kind in ("input_image", "input_file", *_TEXT_PARTS):
            return _chat_part(kind, convert(given, _Part, param), param)
        text = text_in(given)
        if kind == "encrypted_content":  # only OpenAI encrypts it. From any other model, Codex passes plain text on.
            text = text_in(given.get(kind))
            if _CIPHERTEXT.fullmatch(text):
                text = ""
        if text:
            return text_part(text)
        self._ignore(kind)
        return None


def _is_the_providers_search(item: Item, kind: str) -> bool:
    """All that matters of it is the tools that it found, and `asking` offers those."""
    return kind in ("tool_search_call", "tool_search_output") and (
        item.get("execution") == "server" or not item.get("call_id")
    )


def _call(item: Item, kind: str, param: str) -> dict[str, Any]:
    if name := _DEFINED_CALLS.get(kind):
        call_id = convert(item.get("call_id") or item.get("id"), str, f"{param}.call_id")
        arguments = defined_tools.arguments_in(item, name)
        return function_call(call_id, name, arguments if isinstance(arguments, dict) else _object(str(arguments)))
    call = convert(item, _Call, param)
    arguments = {"input": call.input} if kind == "custom_tool_call" else _object(call.arguments)
    return function_call(call.call_id, flat_name(call.namespace, call.name), arguments)


def _object(arguments: str) -> str:
    """Some servers fail on any transcript that holds broken arguments."""
    return "{}" if read_arguments(arguments) is None else arguments


def _assistant(texts: list[str], calls: list[dict[str, Any]]) -> Message:
    return assistant_message(joined_texts(texts), calls)


def _result_of(call: _McpCall) -> Message:
    content = call.output
    if content is None:
        error = call.error.get("content") if isinstance(call.error, dict) else call.error
        content = f"Error: {error}" if error else _RESULT_IS_GONE
    return {"role": "tool", "tool_call_id": short_id(call.id), "content": content}


def _chat_part(kind: str, part: _Part, param: str) -> Part:
    if kind == "input_image":
        if not part.image_url:
            raise invalid(param, "has an image with no image_url. A file_id works only where the request is relayed")
        detail = {"detail": part.detail} if part.detail in ("low", "high") else {}
        return picture({"url": part.image_url, **detail})
    if kind == "input_file":
        file = {"file_id": part.file_id, "file_data": part.file_data or part.file_url, "filename": part.filename}
        if not (file["file_id"] or file["file_data"]):
            raise invalid(param, "has a file with no file_data, file_url or file_id")
        return {"type": "file", "file": {name: value for name, value in file.items() if value}}
    if part.text is None and part.refusal is None:
        raise invalid(param, "has a text part with no text")
    return text_part(part.text or part.refusal or "")


def listed(items: Iterable[Item], turn_id: str) -> list[Item]:
    """A client's items, in the full form that a list of them has."""
    full = []
    for index, given in enumerate(items):
        kind = kind_of(given)
        item_id = given.get("id") or ids.of_input(kind, turn_id, index)
        item = {"status": "completed", **given, "type": kind, "id": item_id}
        text = item.get("content")
        if kind == "message" and isinstance(text, str):
            is_output = item.get("role") == "assistant"
            item["content"] = [output_text(text) if is_output else {"type": "input_text", "text": text}]
        full.append(item)
    return full


def output_text(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def items_of(message: Message) -> Iterator[Item]:
    """A message of a tape, as items that have no ids yet."""
    role = message["role"]
    parts = [input_part(part) for part in parts_of(message) if part["type"] in ("text", "image_url", "file")]
    if role == "tool":
        output = message["content"] if isinstance(message["content"], str) else parts
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": parts}
    elif text_of(message) or "tool_calls" not in message:
        yield {"type": "message", "role": role, "content": [output_text(text_of(message))]}
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        name = function.get("name", "")
        arguments = function.get("arguments", "{}")
        yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}
