"""An MCP server with one of everything, under the names that the official conformance suite asks for."""

import asyncio
import base64

from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.subscriptions import ListenHandler, PromptsListChanged, ResourceUpdated, ToolsListChanged
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from tests.tools.mcp.lab import PNG, HttpLab, image

WATCHED = "test://watched-resource"
APP = "ui://showcase/chart"
PAGE = "https://showcase.test/pay?ticket=t1"


def text(value):
    return {"type": "text", "text": value}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded."}}


def form(message, **properties):
    return {"message": message, "requestedSchema": {"type": "object", "properties": properties}}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


STRING = {"type": "string"}
OPTIONS = {"type": "string", "enum": ["option1", "option2", "option3"]}
CONTENT = {
    "test_simple_text": [text("This is a simple text response for testing.")],
    "test_image_content": [image()],
    "test_audio_content": [{"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(b"RIFF").decode()}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [text("Several kinds:"), image(), embedded("test://mixed-content-resource")],
    "test_logging_tool": [text("Nothing is logged.")],
    "link": [{"type": "resource_link", "uri": "test://static-text", "name": "text"}],
}
QUESTIONS = {
    "test_elicitation": {"user": form("Who are you?", username=STRING, email=STRING)},
    "test_streaming_elicitation": {"user": form("Who are you?", name=STRING)},
    "test_elicitation_sep1034_defaults": {
        "defaults": form(
            "Check these.",
            name=STRING | {"default": "John Doe"},
            age={"type": "integer", "default": 30},
            score={"type": "number", "default": 95.5},
            status=STRING | {"enum": ["active", "inactive", "pending"], "default": "active"},
            verified={"type": "boolean", "default": True},
        )
    },
    "test_elicitation_sep1330_enums": {
        "choices": form(
            "Choose.",
            untitledSingle=OPTIONS,
            titledSingle=STRING | {"oneOf": titled("value1", "value2")},
            legacyEnum=STRING | {"enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
            untitledMulti={"type": "array", "items": OPTIONS},
            titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
        )
    },
    "test_input_required_result_elicitation": {"user_name": form("What is your name?", name=STRING)},
    "test_input_required_result_request_state": {"confirm": form("Please confirm", ok={"type": "boolean"})},
    "test_input_required_result_tampered_state": {"confirm": form("Please confirm", ok={"type": "boolean"})},
    "test_input_required_result_multi_round": {
        "step1": form("What is your name?", name=STRING),
        "step2": form("What is your favorite color?", color=STRING),
    },
    "open_page": {"page": {"mode": "url", "message": "Pay here.", "url": PAGE}},
}
DETAILED = {
    "name": "detailed",
    "title": "A detailed tool",
    "inputSchema": {"type": "object", "properties": {}},
    "outputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False},
    "annotations": {"title": "Detailed", "readOnlyHint": False, "destructiveHint": False, "idempotentHint": True},
    "icons": [{"src": "https://showcase.test/icon.png"}],
    "_meta": {"ui": {"resourceUri": APP}, "showcase.test/cost": 3},
}
ADDRESS = {"$anchor": "addressDef", "type": "object", "properties": {"street": STRING, "city": STRING}}
SCHEMAS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": ADDRESS},
        "properties": {
            "name": STRING,
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": STRING | {"enum": ["phone", "email"]},
            "phone": STRING,
            "email": STRING,
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
    "test_header": {"properties": {"region": STRING | {"x-mcp-header": "Region"}}},
}
OTHERS = (
    "test_error_handling",
    "test_tool_with_progress",
    "test_missing_capability",
    "test_trigger_tool_change",
    "test_trigger_prompt_change",
    "touch",
    "needs_page",
)
PROMPTS = {
    "test_simple_prompt": [],
    "test_prompt_with_arguments": ["arg1", "arg2"],
    "test_prompt_with_embedded_resource": ["resourceUri"],
    "test_prompt_with_image": [],
    "test_input_required_result_prompt": [],
}


class Showcase(HttpLab):
    """`calls` has each tool's name and each URI that was read, and `answers` what it was told by users."""

    def __init__(self, legacy=False, label="the showcase"):
        super().__init__(legacy)
        self.label = label
        self.answers = []
        self.subscribed = set()
        self.names = [*CONTENT, *QUESTIONS, *SCHEMAS, *OTHERS]
        self.prompts = dict(PROMPTS)
        self.resources = ["test://static-text", "test://static-binary", WATCHED, APP]
        self.server = Server(
            "showcase",
            on_list_tools=self.list,
            on_call_tool=self.call,
            on_list_resources=self.list_resources,
            on_list_resource_templates=self.list_templates,
            on_read_resource=self.read,
            on_subscribe_resource=self.subscribe,
            on_unsubscribe_resource=self.unsubscribe,
            on_list_prompts=self.list_prompts,
            on_get_prompt=self.get_prompt,
            on_completion=self.complete,
            on_subscriptions_listen=ListenHandler(self.bus),
        )
        options = self.server.create_initialization_options(NotificationOptions(True, True, True))
        self.server.create_initialization_options = lambda: options

    async def list(self, ctx, params):
        tools = [{"name": name, "inputSchema": {"type": "object"} | SCHEMAS.get(name, {})} for name in self.names]
        redraw = {"name": "redraw", "inputSchema": {"type": "object"}, "_meta": {"ui": {"visibility": ["app"]}}}
        described = [{"description": f"Shows {each['name']}."} | each for each in (*tools, DETAILED, redraw)]
        return types.ListToolsResult.model_validate({"tools": described})

    async def call(self, ctx, params):
        name = params.name
        self.calls.append(name)
        result = {"content": CONTENT.get(name, [text("Done.")])}
        match name:
            case _ if name in QUESTIONS:
                if asking := await self.ask(ctx, params, QUESTIONS[name]):
                    return asking
                result = {"content": [text(f"state-ok: {self.answers[-1]}")]}
            case "detailed":
                result = {"content": [text("It is one.")], "structuredContent": {"n": 1}, "_meta": {"trace": "t1"}}
            case "test_error_handling":
                result = {"content": [text("This tool intentionally returns an error for testing")], "isError": True}
            case "test_tool_with_progress":
                for done in (0, 50, 100):
                    await ctx.session.report_progress(done, 100)
                    await asyncio.sleep(0.02)
            case "test_missing_capability":
                missing = {"requiredCapabilities": {"sampling": {}}}
                raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "This needs sampling.", missing)
            case "needs_page":
                page = QUESTIONS["open_page"]["page"] | {"elicitationId": "e1"}
                raise MCPError(types.URL_ELICITATION_REQUIRED, f"Go to {PAGE}", {"elicitations": [page]})
            case "test_trigger_tool_change":
                self.names.append(f"added_{len(self.names)}")
                await self.announce(ctx, ToolsListChanged(), ctx.session.send_tool_list_changed)
            case "test_trigger_prompt_change":
                self.prompts[f"added_{len(self.prompts)}"] = []
                await self.announce(ctx, PromptsListChanged(), ctx.session.send_prompt_list_changed)
            case "touch" if WATCHED in self.subscribed or not self.legacy:
                await self.announce(ctx, ResourceUpdated(WATCHED), lambda: ctx.session.send_resource_updated(WATCHED))
        return types.CallToolResult.model_validate(result)

    async def announce(self, ctx, event, in_the_old_way):
        if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            await self.bus.publish(event)
        else:
            await in_the_old_way()

    async def ask(self, ctx, params, questions):
        """One after another. None once all have been answered."""
        if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            for key, each in questions.items():
                if "url" in each:
                    answer = await ctx.session.elicit_url(each["message"], each["url"], key, ctx.request_id)
                else:
                    answer = await ctx.session.elicit_form(each["message"], each["requestedSchema"], ctx.request_id)
                self.answers.append((answer.action, answer.content))
            return None
        keys = list(questions)
        if params.request_state:
            answer = params.input_responses[params.request_state]
            self.answers.append((answer.action, answer.content))
            keys = keys[keys.index(params.request_state) + 1 :]
        if not keys:
            return None
        asked = {keys[0]: {"method": "elicitation/create", "params": questions[keys[0]]}}
        return types.InputRequiredResult.model_validate({"inputRequests": asked, "requestState": keys[0]})

    async def list_resources(self, ctx, params):
        listed = [types.Resource(uri=uri, name=uri.rpartition("/")[2], description="Listed.") for uri in self.resources]
        return types.ListResourcesResult(resources=listed)

    async def list_templates(self, ctx, params):
        template = types.ResourceTemplate(uri_template="test://template/{id}/data", name="data")
        return types.ListResourceTemplatesResult(resource_templates=[template])

    async def read(self, ctx, params):
        uri = params.uri
        self.calls.append(uri)
        if uri == "test://static-binary":
            content = {"mimeType": "image/png", "blob": base64.b64encode(PNG).decode()}
        elif uri in self.resources or uri.startswith("test://template/"):
            content = {"mimeType": "text/plain", "text": f"{uri} of {self.label}"}
        else:
            raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
        return types.ReadResourceResult.model_validate({"contents": [{"uri": uri, **content}]})

    async def subscribe(self, ctx, params):
        self.subscribed.add(params.uri)
        return types.EmptyResult()

    async def unsubscribe(self, ctx, params):
        self.subscribed.discard(params.uri)
        return types.EmptyResult()

    async def list_prompts(self, ctx, params):
        listed = [
            {
                "name": name,
                "description": "A prompt.",
                "arguments": [{"name": each, "required": True} for each in needs],
            }
            for name, needs in self.prompts.items()
        ]
        return types.ListPromptsResult.model_validate({"prompts": listed})

    async def get_prompt(self, ctx, params):
        given = params.arguments or {}
        blocks = [text(f"Prompt with arguments: {given}")]
        match params.name:
            case "test_prompt_with_embedded_resource":
                blocks.insert(0, embedded(given["resourceUri"]))
            case "test_prompt_with_image":
                blocks.insert(0, image())
            case "test_input_required_result_prompt":
                if asking := await self.ask(ctx, params, {"user_context": form("Which context?", context=STRING)}):
                    return asking
        return types.GetPromptResult.model_validate(
            {"messages": [{"role": "user", "content": each} for each in blocks]}
        )

    async def complete(self, ctx, params):
        subject = getattr(params.ref, "name", None) or params.ref.uri
        return types.CompleteResult(completion=types.Completion(values=[f"{params.argument.value}is", subject]))
