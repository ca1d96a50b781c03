"""`toolway mcp`."""

import asyncio
import signal
from contextlib import suppress
from typing import Annotated

import typer

from gateway.cli.options import ConfigFile, SessionId, Tools, Verbosity, load, tool_names


def mcp(
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Offer only this agent's tools.")] = None,
    tools: Tools = None,
    session: SessionId = None,
    tool_search: Annotated[bool, typer.Option("--tool-search", help="List only search_tools and call_tool.")] = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Be an MCP server on standard input and output, for a client that starts its servers itself.

    It offers what /mcp does, and needs no key and no running gateway.
    """
    from gateway.api.mcp import check_agent
    from gateway.api.mcp_server.stdio import StdioServer, take_standard_streams
    from gateway.assembly import build
    from gateway.core.options import GatewayOptions
    from gateway.identity import Principal

    incoming, outgoing = take_standard_streams()
    options = GatewayOptions(session_id=session, tools=tool_names(tools))

    async def serve() -> None:
        async with await build(load(config, verbose)) as kit:
            if agent is not None:
                check_agent(kit, Principal(), agent)
            server = StdioServer(kit, outgoing, options, agent, tool_search)
            serving = asyncio.create_task(server.serve(incoming))
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
            with suppress(asyncio.CancelledError):
                await serving

    asyncio.run(serve())
