"""Using the base of a running server, since only one process can open the embedded index."""

from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.tools.knowledge import KnowledgeBaseTool, answer, searching
from gateway.toolspec import Tool, ToolContext
from retrieval import Document, DocumentError, DocumentInfo, KnowledgeError, Result, Status
from retrieval.rewriting import Rewriter, rewrite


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

    async def search(self, query: str, top_k: int | None, max_chars: int | None) -> tuple[list[Result], str | None]:
        """The results, and the server's note if documents may be missing from them."""
        reply = await self._ask("POST", "search", {"query": query, "top_k": top_k, "max_chars": max_chars})
        return msgspec.convert(reply["results"], list[Result]), reply.get("note")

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
        with searching():  # the rest of the budget is for field names and escapes
            return answer(*await self._server.search(query, None, ctx.max_chars * 3 // 4))
