"""A server's questions to the user, in the course of a request. Each goes to the caller whose request caused it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from mcp import Client, types
from pydantic import ValidationError

from gateway.tools.mcp.connection import McpRefusal
from gateway.toolspec import Elicitation, ToolContext, ToolError

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server

MOST_ROUNDS = 10
_PAUSE_SECONDS = 0.2  # after a round with no question, which says only "not yet"


Request = Callable[..., Awaitable[Any]]
"""It is given the SDK's client, and the keywords by which its session sends the answers of a round."""


async def send_asking(server: "Server", tool_name: str, ctx: ToolContext, request: Request) -> Any:
    questions = _Questions(server.name, tool_name, ctx, request)
    try:
        result = await server.send(ctx, questions.in_rounds, questions.ask_meanwhile, tool=tool_name)
        if questions.why_declined and isinstance(result, types.CallToolResult):
            result.content.append(types.TextContent(text=questions.why_declined))
        return result
    except McpRefusal as refusal:
        if refusal.error.code == types.URL_ELICITATION_REQUIRED:
            pages = _pages_in(refusal.error.data)
        elif questions.why_declined:
            raise McpRefusal(f"{refusal}\n\n{questions.why_declined}", refusal.error) from None
        else:
            raise
    finally:
        questions.withdraw()
    # The links are for the user. A model that read one could follow it, or pass it to a stranger.
    problem = f"The MCP server {server.name} needs the user to open a page of its own first"
    actions = {(await questions.ask(page)).action for page in pages}
    if actions == {"accept"}:
        raise ToolError(f"{problem}. They have been sent there. Call again when they have finished.")
    if questions.why_declined:
        raise ToolError(f"{problem}. {questions.why_declined}")
    raise ToolError(f"{problem}, and they declined.")


class _Questions:
    """Of one request."""

    def __init__(self, server: str, tool_name: str, ctx: ToolContext, request: Request) -> None:
        self.why_declined: str | None = None
        """Set once a question could not be put. The server's result would say only that the user declined."""
        self._server = server
        self._tool_name = tool_name
        self._ctx = ctx
        self._request = request
        self._open: list[asyncio.Task[types.ElicitResult]] = []

    async def ask(self, params: types.ElicitRequestParams, key: str | None = None) -> types.ElicitResult:
        question = Elicitation(self._tool_name, self._server, params.message, label=key)
        if isinstance(params, types.ElicitRequestURLParams):
            question.url = params.url
        else:
            question.schema = params.requested_schema
        answer = await self._ctx.host.elicit(question)
        if not answer.was_asked:
            self.why_declined = (
                f"The MCP server {self._server} had a question for the user, which this client cannot show. "
                "The gateway declined it, and the user never saw it. Tell them so. "
                "It can be answered in a background response, or from an MCP client with elicitation."
            )
        return types.ElicitResult(action=answer.action, content=answer.content)

    async def in_rounds(self, client: Client) -> Any:
        """A new server's questions are its result. An old one asks on the connection, and has only one round."""
        answers: dict[str, types.ElicitResult] = {}
        state = None
        for _ in range(MOST_ROUNDS):
            result = await self._request(
                client, input_responses=answers or None, request_state=state, allow_input_required=True
            )
            if not isinstance(result, types.InputRequiredResult):
                return result
            state = result.request_state
            answers = {}
            for key, asked in (result.input_requests or {}).items():
                if not isinstance(asked, types.ElicitRequest):
                    raise ToolError(f"The MCP server {self._server} needs {asked.method}, which is not supported.")
                answers[key] = await self.ask(asked.params, key)
            if not answers:
                await asyncio.sleep(_PAUSE_SECONDS)
        raise ToolError(f"The MCP server {self._server} still had questions after {MOST_ROUNDS} rounds.")

    async def ask_meanwhile(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        """An old server's question comes in a task of the SDK's, which would outlast the request."""
        question = asyncio.create_task(self.ask(params))
        self._open.append(question)
        try:
            await asyncio.wait([question])
        finally:
            question.cancel()
        if question.cancelled():
            return types.ElicitResult(action="cancel")
        return question.result()

    def withdraw(self) -> None:
        while self._open:
            self._open.pop().cancel()


def _pages_in(data: Any) -> list[types.ElicitRequestURLParams]:
    try:
        return types.ElicitationRequiredErrorData.model_validate(data).elicitations[:MOST_ROUNDS]
    except ValidationError:
        return []
