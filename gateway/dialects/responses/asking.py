"""A client's request to the Responses API."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.common.patterns import is_glob, matches
from gateway.core.ask import Ask, Storage, first_user
from gateway.core.decoding import convert, decode
from gateway.core.options import GatewayOptions, Patterns, fields_in, read_options
from gateway.dialects.asking import Translation, invalid
from gateway.dialects.cures import without
from gateway.dialects.responses import compaction, ids
from gateway.dialects.responses.items import Item, kind_of, read_items
from gateway.dialects.responses.request import ENCRYPTED_REASONING
from gateway.dialects.responses.tools import RequestTools, echoed

FOUND_TOOLS = "found_tools"
"""A field of a response, from which the next of its chain learns what searches have found."""

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class _Skimmed(Struct, gc=False):
    """As much of an item as tells whether it stands for one that is stored."""

    type: str | None = None
    role: str | None = None
    id: str | None = None
    encrypted_content: str | None = None
    content: Raw = Raw()
    output: Raw = Raw()

    @property
    def is_reference(self) -> bool:
        if self.type == "reasoning":
            return not self.encrypted_content and bytes(self.content) in (b"", b"null", b"[]")
        if self.type == "mcp_call":
            return bytes(self.output) in (b"", b"null") and bool(ids.turn_in(self.id))
        return self.type == "item_reference" or not (self.type or self.role)


class _Named(Struct):
    id: str


class _Checked(Struct):
    """The fields that are checked in every mode."""

    model: str | None = None
    input: str | list[_Skimmed] | None = None
    stream: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    store: bool | None = None
    background: bool | None = None
    previous_response_id: Annotated[str, Meta(max_length=200)] | None = None
    conversation: str | _Named | None = None
    gateway: GatewayOptions | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class _Translated(Struct):
    """The other fields that the gateway can honour."""

    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    metadata: Metadata | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


_CHECKED = msgspec.json.Decoder(_Checked)
_TRANSLATED = frozenset(_Translated.__struct_fields__)
_KNOWN = _TRANSLATED.union(_Checked.__struct_fields__)
_ABOUT_THE_REQUEST = ("additional_tools", "tool_search_output", "configuration_update", compaction.TRIGGER)
"""The items that change its tools or its settings."""
_PASSED_ON = ("temperature", "top_p", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
_NAMES_IN_CHAT = {name: name for name in _PASSED_ON} | {"max_output_tokens": "max_tokens"}


def read_request(body: bytes, headers: Mapping[str, str]) -> Ask:
    checked = decode(body, _CHECKED)
    options, is_side_task = read_options(checked.gateway, headers)
    items = checked.input if isinstance(checked.input, list) else []
    named = [item for item in items if item.id or item.encrypted_content]
    return Ask(
        api="responses",
        fields=fields_in(body),
        is_raw=True,
        needs_translation=bool(named) and any(compaction.is_ours(item.encrypted_content) for item in named),
        options=options,
        is_side_task=is_side_task,
        message_count=len(items),
        model=checked.model,
        user=first_user(checked.user, checked.safety_identifier),
        stream=bool(checked.stream),
        storage=_storage(checked, named),
    )


def as_compaction(ask: Ask) -> Ask:
    """A request to `/responses/compact`, as one that ends with the trigger and is neither streamed nor stored."""
    assert ask.storage
    if not (ask.get("input") or ask.storage.previous or ask.storage.conversation):
        raise invalid("input", "is missing")
    items = [*input_of(ask, {}), {"type": compaction.TRIGGER}]
    return msgspec.structs.replace(
        ask,
        fields=ask.fields | {"input": Raw(msgspec.json.encode(items))},
        needs_translation=True,
        stream=False,
        storage=msgspec.structs.replace(ask.storage, keep=False, background=False),
    )


def _storage(checked: _Checked, named: list[_Skimmed]) -> Storage:
    """`named` are the items that have an id, or something sealed."""
    conversation = checked.conversation.id if isinstance(checked.conversation, _Named) else checked.conversation
    if conversation is not None and checked.previous_response_id:
        raise invalid("conversation", "cannot be given together with previous_response_id")
    if checked.background and checked.store is False:
        raise invalid("store", "cannot be false where background is true")
    references = []
    latest = None
    for item in named:
        latest = ids.turn_in(item.id) or ids.turn_in(item.encrypted_content) or latest
        if item.id and item.is_reference:
            references.append(item.id)
    return Storage(
        keep=checked.store is not False,
        background=bool(checked.background),
        previous=checked.previous_response_id or None,
        conversation=conversation,
        references=references,
        quoted=ids.of_response(latest) if latest else None,
    )


def input_of(ask: Ask, stored: Mapping[str, Item]) -> list[Item]:
    """The request's items, with those that are `stored` in place of references to them."""
    given = ask.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    items: list[Item] = given or []
    return [stored.get(str(item.get("id")), item) for item in items] if stored else items


def missing_reference(items: list[Item]) -> str | None:
    for item in items:
        if kind_of(item) == "item_reference":
            return str(item.get("id"))
    return None


def translate(ask: Ask, items: list[Item]) -> Ask:
    storage = ask.storage
    assert storage
    given = ask.decoded(_TRANSLATED)
    changes = {index: item for index, item in enumerate(items) if item.get("type") in _ABOUT_THE_REQUEST}
    if changes:
        _update_settings(given, changes.values())
    asked = convert(given, _Translated)
    translation = Translation()
    if ask.get("prompt"):
        raise invalid("prompt", "names a template of the provider's, which works only where the request is relayed")
    transcript = read_items(items)
    if not (transcript.messages or asked.instructions or storage.previous or storage.conversation):
        raise invalid("input", "is missing")

    tools = _read_tools(translation, asked, changes)
    _read_settings(translation, asked, given)
    if "user" in ask.fields:
        translation.add(user=ask.get("user"))
    translation.add_unknown(ask, _KNOWN)
    translation.ignored += transcript.ignored
    for_writer = {"echo": _echo(given, storage), "tools": msgspec.to_builtins(tools.theirs), "seals": False}
    for name in asked.include or ():
        if name == ENCRYPTED_REASONING:
            for_writer["seals"] = True
        else:
            translation.ignored.append(f"include.{name[:100]}")
    if tools.server_labels:
        for_writer["labels"] = tools.server_labels
    if changes and (found := _found_tools(changes.values())):
        for_writer["echo"][FOUND_TOOLS] = found
    if changes and any(item["type"] == compaction.TRIGGER for item in changes.values()):
        for_writer["compacts"] = True
        for_writer["kept"] = list(filter(compaction.outlasts_compaction, items))
        _ask_only_for_text(translation)
    return translation.as_ask(
        ask,
        transcript.messages,
        instructions=asked.instructions,
        earlier=transcript.earlier,
        decisions=transcript.decisions,
        options=_narrowed(ask.options, tools.collections),
        max_tool_calls=asked.max_tool_calls,
        max_turn_tokens=asked.max_output_tokens,
        may_be_trimmed=asked.truncation == "auto",
        own_fields={"reasoning": given["reasoning"]} if asked.reasoning else {},
        for_writer=for_writer,
    )


def _narrowed(options: GatewayOptions, collections: list[str] | None) -> GatewayOptions:
    if collections is None:
        return options
    names = convert(collections, Patterns, "tools.vector_store_ids")
    if any(map(is_glob, names)):  # a glob could reach beyond `gateway.collections`
        raise invalid("tools.vector_store_ids", "must be names of collections. Give globs in gateway.collections")
    return msgspec.structs.replace(options, collections=[each for each in names if matches(options.collections, each)])


def _read_tools(translation: Translation, asked: _Translated, changes: dict[int, Item]) -> RequestTools:
    tools = RequestTools(translation)
    tools.declare(asked.tools or [], "tools")
    for index, item in changes.items():
        kind = item["type"]
        if kind in ("additional_tools", "tool_search_output"):
            tools.load(item.get("tools"), f"input[{index}].tools")
        elif kind == "configuration_update" and item.get("tools"):
            tools.update(item["tools"], f"input[{index}].tools")
    if asked.tool_choice is not None:
        tools.choose(asked.tool_choice)
    tools.settle()
    return tools


def _found_tools(items: Iterable[Item]) -> list[dict[str, Any]]:
    found = [tool for item in items if item.get("type") == "tool_search_output" for tool in item["tools"]]
    return list({msgspec.json.encode(tool): echoed(tool) for tool in found}.values())


def found_earlier(response: bytes) -> list[Item]:
    """An item that offers again the tools which searches had found by the time of that response."""
    found = msgspec.json.decode(response).get(FOUND_TOOLS)
    return [{"type": "tool_search_output", "tools": found}] if found else []


def _update_settings(given: dict[str, Any], items: Iterable[Item]) -> None:
    for item in items:
        if item.get("type") != "configuration_update":
            continue
        for name in ("reasoning", "text"):
            earlier = given.get(name) or {}
            if isinstance(item.get(name), dict) and isinstance(earlier, dict):
                given[name] = earlier | item[name]


def _ask_only_for_text(translation: Translation) -> None:
    """The tools stay in the prompt, for its cache."""
    translation.fields.pop("response_format", None)
    translation.fields["tool_choice"] = "none"


def _read_settings(translation: Translation, asked: _Translated, given: Iterable[str]) -> None:
    """`given` are the names of those that the request has."""
    for name in given:
        if name in _NAMES_IN_CHAT and getattr(asked, name) is not None:
            translation.fields[_NAMES_IN_CHAT[name]] = getattr(asked, name)
    if asked.reasoning:
        translation.add(reasoning_effort=asked.reasoning.effort)
    if asked.text:
        _read_text_settings(translation, asked.text)


def _read_text_settings(translation: Translation, text: _Text) -> None:
    translation.add(verbosity=text.verbosity)
    if not text.format or text.format.type == "text":
        return
    wanted: dict[str, Any] = {"type": text.format.type}
    if text.format.type == "json_schema":
        if text.format.schema is None:
            raise invalid("text.format.schema", "is missing")
        described = without(msgspec.structs.asdict(text.format), "type")
        wanted["json_schema"] = {name: value for name, value in described.items() if value is not None}
    translation.add(response_format=wanted)


def _echo(given: dict[str, Any], storage: Storage) -> dict[str, Any]:
    """The request's settings, as its response repeats them."""
    echo = {name: value for name, value in given.items() if value is not None and name != "include"}
    text = {"format": {"type": "text"}}
    if "text" in echo:
        text |= {name: value for name, value in echo["text"].items() if value}
    return echo | {
        "tools": list(map(echoed, echo.get("tools", ()))),
        "text": text,
        "reasoning": {"effort": None, "summary": None} | echo.get("reasoning", {}),
        "store": storage.keep,
        "background": storage.background,
        "previous_response_id": storage.previous,
        "conversation": storage.conversation and {"id": storage.conversation},
    }
