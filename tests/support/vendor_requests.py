"""The vendors' own fields of a request. The specification leaves them out, but the fuzzer should send them too."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

Object = dict[str, Any]


class Part(Struct):
    type: Literal["text", "image_url", "file", "input_text", "input_image", "output_text", "tool_use", "tool_result"]
    text: str | None = None


class ChatFunction(Struct):
    name: str
    description: str | UnsetType = UNSET
    parameters: Object | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    strict: bool | None = None


class WithFunction(Struct):
    """A tool, a call of one, or the choice of one."""

    type: str
    id: str | UnsetType = UNSET
    function: ChatFunction | UnsetType = UNSET


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    tool_calls: list[WithFunction] | None = None
    tool_call_id: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | UnsetType = UNSET


class Chat(Struct):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: dict[Literal["include_usage"], bool] | None = None
    safety_identifier: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    tools: list[WithFunction] | None = None
    tool_choice: Literal["none", "auto", "required"] | WithFunction | None = None
    response_format: ResponseFormat | None = None


class InputItem(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "mcp_call"] | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | UnsetType = UNSET
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | UnsetType = UNSET
    output: str | list[Part] | None = None


class FlatTool(Struct):
    """Of Responses or of Messages."""

    type: Literal["function", "custom", "namespace", "web_search", "mcp", "web_search_20250305"] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    description: str | None = None
    parameters: Object | None = None
    input_schema: Object | UnsetType = UNSET


class Responses(Struct):
    input: str | list[InputItem]
    instructions: str | None = None
    stream: bool | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    text: Object | None = None
    reasoning: Object | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Part]


class Messages(Struct):
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)]
    system: str | list[Part] | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Object | None = None
    thinking: Object | None = None
    stream: bool | None = None


class Mcp(Struct):
    method: Annotated[str, Meta(examples=["initialize", "tools/list", "tools/call"])]
    id: int | str | UnsetType = UNSET
    params: Object | UnsetType = UNSET


ADDED_TO = {
    "create_chat_completion": Chat,
    "create_response": Responses,
    "count_input_tokens": Responses,
    "create_message": Messages,
    "count_message_tokens": Messages,
    "serve_mcp": Mcp,
}


def with_vendors_fields(document):
    """The served document, in which each of those routes also takes the vendor's fields."""
    ours = document["components"]["schemas"]
    _, theirs = msgspec.json.schema_components(ADDED_TO.values(), ref_template="#/components/schemas/{name}")
    assert not ours.keys() & theirs.keys()
    for item in document["paths"].values():
        for operation in item.values():
            if kind := ADDED_TO.get(operation["operationId"]):
                body = operation["requestBody"]["content"]["application/json"]
                own, added = ours[body["schema"]["$ref"].rpartition("/")[2]], theirs[kind.__name__]
                properties = own["properties"] | added["properties"]
                required = sorted({*own["required"], *added["required"]})
                body["schema"] = {"type": "object", "properties": properties, "required": required}
    ours |= theirs
    return document
