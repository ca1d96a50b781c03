"""Images and documents in tools' results: moving them where Chat takes them, and doing without for a blind model."""

from itertools import groupby
from typing import Any

from gateway.core.messages import Message, attachments_of, text_of
from gateway.core.transcript import REMINDER, join_user_messages
from gateway.dialects.cures import Body, Cure, Remedy

_INTRODUCTION = "[These images are from the tool results above, not from the user.]"
_OF_DOCUMENTS = "[These documents are from the tool results above, not from the user.]"
_NOT_READ = "[A document cannot be shown to you.]"
_NOT_SHOWN = "[An image cannot be shown to you. It is in the workspace, under the path above.]"
_BRIDGE = {"role": "assistant", "content": "(The images of these results follow.)"}
_BEFORE_A_REMINDER = {"role": "assistant", "content": "(I have the results, and will go on.)"}
_IMAGE_PARTS = ("image_url", "input_image", "image")

_BLIND = (
    r"(not|n't) support\w*[^.]{0,40}(image|vision|multi-?modal)"
    r"|(image|vision|multi-?modal)[^.]{0,60}(not|only|un) ?supported"
    r"|not a (multi-?modal|vision|vlm)|unknown variant .?image_url|no endpoints found that support image"
    r"|content.{0,20} must be a string|at most 0 image"
)
_NO_DOCUMENTS = (
    r"(not|n't) support\w*[^.]{0,40}(file|pdf|document)|(file|pdf|document)[^.]{0,60}(not|only|un) ?supported"
    r"|unknown variant .?file|(invalid|unknown|unsupported)[ \w]{0,30}(type|value)\W{1,4}file\b|invalid message format"
    r"|content.{0,20} must be a string"
)
_BAD_IMAGE = (
    r"(invalid|unsupported|could not process|unable to process|not a valid|too many)[ _\w]{0,20}[ _]image"
    r"|image.{0,80}(exceeds?|too large|too small|not valid|valid image|parse_error)"
)


def with_images_after_results(messages: list[Message]) -> list[Message]:
    """In Chat, a tool message holds only text, and nothing may come between the results of a step."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if not are_results:
            moved += group
            continue
        results = list(group)
        attached = [part for result in results for part in attachments_of(result)]
        moved += [result | {"content": text_of(result)} if attachments_of(result) else result for result in results]
        parts = _introduced(_INTRODUCTION, [part for part in attached if part["type"] == "image_url"])
        parts += _introduced(_OF_DOCUMENTS, [part for part in attached if part["type"] != "image_url"])
        if parts:
            moved.append({"role": "user", "content": parts})
    return moved


def _introduced(introduction: str, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": introduction}, *parts] if parts else []


def _holds_moved_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and bool(content) and content[0].get("text") in (_INTRODUCTION, _OF_DOCUMENTS)


def _chat_without(
    body: Body, kind: str = "image_url", introduction: str = _INTRODUCTION, note: str = _NOT_SHOWN
) -> Body:
    kept: list[Message] = []
    for message in body["messages"]:
        if not _holds_moved_parts(message):
            kept.append(message)
            continue
        rest = [part for part in message["content"] if part["type"] != kind and part.get("text") != introduction]
        result = -2 if kept[-1] == _BRIDGE else -1
        if len(rest) < len(message["content"]):
            kept[result] = kept[result] | {"content": f"{text_of(kept[result])}\n{note}"}
        if rest:
            kept.append(message | {"content": rest})
        elif kept[-1] == _BRIDGE:
            kept.pop()
    return body | {"messages": kept}


def _chat_without_documents(body: Body) -> Body:
    return _chat_without(body, "file", _OF_DOCUMENTS, _NOT_READ)


def _chat_bridged(body: Body) -> Body:
    """For what the gateway itself has made a user's message: the parts of results, and later instructions."""
    bridged: list[Message] = []
    for message in body["messages"]:
        if message["role"] == "user" and bridged and bridged[-1]["role"] == "tool":
            bridged.append(_BRIDGE if _holds_moved_parts(message) else _BEFORE_A_REMINDER)
        bridged.append(message)
    if any(message["role"] == "user" and text_of(message).startswith(REMINDER) for message in bridged):
        bridged = join_user_messages(bridged)
    return body | {"messages": bridged}


def _noted(parts: Any, text_type: str) -> Any:
    if not isinstance(parts, list):
        return parts
    return [{"type": text_type, "text": _NOT_SHOWN} if part.get("type") in _IMAGE_PARTS else part for part in parts]


def _responses_without(body: Body) -> Body:
    items = [
        item | {"output": _noted(item["output"], "input_text")} if "output" in item else item for item in body["input"]
    ]
    return body | {"input": items}


def _messages_without(body: Body) -> Body:
    def change(block: dict[str, Any]) -> dict[str, Any]:
        is_result = block["type"] == "tool_result" and "content" in block
        return block | {"content": _noted(block["content"], "text")} if is_result else block

    return body | {"messages": [turn | {"content": list(map(change, turn["content"]))} for turn in body["messages"]]}


def _remedies(without: Any, *, on_history: bool = False) -> list[Remedy]:
    """The user's own images stay, so that a refusal of those still reaches the user."""
    return [
        Remedy(_BLIND, Cure("leaving out the images of tools", without, on_history=on_history)),
        Remedy(_BAD_IMAGE, Cure("leaving out these images of tools", without, lasting=False, on_history=on_history)),
    ]


CHAT_REMEDIES = [
    *_remedies(_chat_without, on_history=True),
    Remedy(_NO_DOCUMENTS, Cure("leaving out the documents of tools", _chat_without_documents, on_history=True)),
    Remedy(  # Mistral, and strict chat templates
        r"role .?user.? after role .?tool|user message.{0,20} after a tool message|roles must alternate",
        Cure("making the roles alternate", _chat_bridged, on_history=True),
    ),
]
RESPONSES_REMEDIES = _remedies(_responses_without)
MESSAGES_REMEDIES = _remedies(_messages_without)
