"""Using the base of a running server, since only one process can open the embedded index.

The server keeps its URL in a file under `data_dir`, and a lock on that file. The lock ends with the process, however
that ends, so a key is never sent to a port that the server has left.
"""

import fcntl
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from gateway.config import Config
from gateway.errors import ConfigError
from gateway.tools.knowledge import KnowledgeBaseTool, cited
from gateway.toolspec import Tool, ToolContext, ToolError
from retrieval import Document, DocumentError, DocumentInfo, KnowledgeError, Result, Status
from retrieval.rewriting import Rewriter, rewrite

_FILE = "knowledge-server.json"


class _Address(msgspec.Struct):
    url: str
    pid: int
    version: int = 1


@contextmanager
def announced(config: Config, listener: socket.socket) -> Iterator[None]:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    try:
        config.data_dir.mkdir(parents=True, exist_ok=True)
        file = (config.data_dir / _FILE).open("ab", buffering=0)
    except OSError as error:
        raise ConfigError(f"data_dir {config.data_dir} cannot be written: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another server is using the knowledge base in {config.data_dir}, and only one process can open the "
                "embedded index. Replicas need rag.qdrant_url."
            ) from None
        file.truncate(0)
        file.write(msgspec.json.encode(_Address(url, os.getpid())))
        yield


def find(config: Config) -> "Server | None":
    """The other process, if any, that is serving this configuration's embedded index."""
    if config.rag.qdrant_url:
        return None
    try:
        with (config.data_dir / _FILE).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return None
            except BlockingIOError:
                address = msgspec.json.decode(file.read(), type=_Address)
    except (OSError, msgspec.DecodeError):
        return None
    key = max(config.keys, key=lambda key: key.admin, default=None)
    return None if address.pid == os.getpid() else Server(address.url, key.key if key else None)


class Server:
    """The `/api/knowledge` routes, under the names of `KnowledgeBase`'s methods."""

    def __init__(self, url: str, key: str | None) -> None:
        import httpx

        self.url = url
        self._http = httpx.AsyncClient(
            base_url=f"{url}/api/knowledge",
            headers={b"authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx.Timeout(None, connect=10),  # indexing takes as long as it takes
            trust_env=False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def ingest(self, documents: Iterable[Document]) -> list[DocumentInfo]:
        reply = await self._ask("POST", "documents", {"documents": list(documents)})
        return msgspec.convert(reply["documents"], list[DocumentInfo])

    async def remove(self, doc_id: str) -> bool:
        return "error" not in await self._ask("DELETE", "documents", doc_id=doc_id)

    async def documents(self) -> list[DocumentInfo]:
        found, after = list[DocumentInfo](), ""
        while after is not None:
            page = await self._ask("GET", "documents", after=after, limit=10_000)
            found, after = found + msgspec.convert(page["documents"], list[DocumentInfo]), page["next"]
        return found

    async def asearch(self, query: str, top_k: int | None = None, *, max_chars: int | None = None) -> list[Result]:
        reply = await self._ask("POST", "search", {"query": query, "top_k": top_k, "max_chars": max_chars})
        return msgspec.convert(reply["results"], list[Result])

    async def status(self) -> Status:
        return msgspec.convert(await self._ask("GET", "status"), Status)

    async def _ask(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        import httpx

        content = None if body is None else msgspec.json.encode(body)
        try:
            response = await self._http.request(
                method, path, content=content, params=query, headers={"content-type": "application/json"}
            )
            reply = response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise KnowledgeError(f"The server at {self.url} holds the index, and did not answer: {error!r}") from None
        if response.is_success or reply["error"]["code"] == "document_not_found":
            return reply
        if response.status_code in (401, 403):
            raise KnowledgeError(
                f"The server at {self.url} holds the index, and needs an admin key. "
                "Set TOOLWAY_API_KEY, or pass --config, as you did for the server."
            )
        raise (DocumentError if response.status_code in (400, 413) else KnowledgeError)(reply["error"]["message"])


class ServerTool(Tool):
    """`knowledge_search` for a gateway that runs beside the server. It cannot see the index change, so has no cache."""

    name = KnowledgeBaseTool.name
    description = KnowledgeBaseTool.description
    parameters = KnowledgeBaseTool.parameters
    side_effects = False

    def __init__(self, server: Server, rewriter: Rewriter | None) -> None:
        self._server = server
        self._rewriter = rewriter

    async def close(self) -> None:
        await self._server.close()

    async def execute(self, query: str, ctx: ToolContext) -> dict[str, Any]:
        if self._rewriter:
            query = await rewrite(query, ctx.messages, self._rewriter)
        try:  # the rest of the budget is for field names and escapes
            results = await self._server.asearch(query, max_chars=ctx.max_chars * 3 // 4)
        except KnowledgeError as error:
            raise ToolError(f"The knowledge base cannot be searched. {error}") from error
        return {"results": [cited(result) for result in results]}
