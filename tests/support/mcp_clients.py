"""Being an MCP client of the gateway."""

import itertools
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

ACCEPT = {"accept": "application/json, text/event-stream"}
MODERN = "2026-07-28"


@asynccontextmanager
async def connected(*gateways, mode="auto", query="", options=None, **headers):
    """The official client, with its `options`. With several gateways it asks each in turn."""
    ports = itertools.cycle(httpx2.URL(each.url).port for each in gateways)

    async def balance(sent):
        sent.url = sent.url.copy_with(port=next(ports))

    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"authorization": f"Bearer {gateways[0].key}"} if gateways[0].key else {}
    settings = {"verify": False, "trust_env": False, "timeout": 120, "event_hooks": {"request": [balance]}}
    async with httpx2.AsyncClient(headers=headers, **settings) as http:
        transport = streamable_http_client(f"{gateways[0].url}/mcp{query}", http_client=http)
        async with Client(transport, mode=mode, **(options or {})) as client:
            yield client


class User:
    """Gives each question the same answer. `options` are those of a client that has this user."""

    def __init__(self, action="accept", **content):
        self.asked = []
        self.answer = types.ElicitResult(action=action, content=content or None)
        self.options = {"elicitation_callback": self._answer}

    async def _answer(self, context, params):
        self.asked.append(params)
        return self.answer


async def names(client):
    return [each.name for each in (await client.list_tools()).tools]


def text(result):
    [block] = result.content
    return block.text


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def modern(method, capabilities=None, **params):
    """A request of the newer protocol, as keywords for `post`."""
    meta = {types.PROTOCOL_VERSION_META_KEY: MODERN, types.CLIENT_CAPABILITIES_META_KEY: capabilities or {}}
    headers = ACCEPT | {"mcp-protocol-version": MODERN, "mcp-method": method, "mcp-name": params.get("name", "")}
    return {"json": rpc(method, _meta=meta, **params), "headers": headers}
