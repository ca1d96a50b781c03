"""Using the base of a running server, since only one process can open the embedded index."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from gateway.common.patterns import matches
from gateway.formatters import plain
from gateway.tools.knowledge import KnowledgeBaseTool, answer, no_such_collection, searching
from gateway.toolspec import Tool, ToolContext
from retrieval import Document, DocumentError, DocumentInfo, KnowledgeError, Result, Status
from retrieval.rewriting import Rewriter, rewrite
from retrieval.types import DEFAULT_COLLECTION


class RemoteBase:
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

    async def ingest_files(
        self, files: Iterable[tuple[str, bytes]], collection: str = DEFAULT_COLLECTION
    ) -> tuple[list[DocumentInfo], dict[str, str]]:
        """Raises `DocumentError`, which names each file, if none can be read."""
        form = [("file", file) for file in files]
        reply = await self._ask("POST", "documents", form=form, collection=collection)
        return msgspec.convert(reply["documents"], list[DocumentInfo]), reply["unreadable"]

    async def remove(self, doc_id: str, collection: str = DEFAULT_COLLECTION) -> bool:
        return "error" not in await self._ask("DELETE", "documents", doc_id=doc_id, collection=collection)

    async def collections(self) -> list[str]:
        return list((await self._ask("GET", "collections"))["collections"])

    async def documents(self, collections: Iterable[str] | None = None) -> list[DocumentInfo]:
        if collections is None:
            collections = await self.collections()
        found: list[DocumentInfo] = []
        for collection in sorted(collections):
            after = ""
            while after is not None:
                page = await self._ask("GET", "documents", collection=collection, after=after, limit=10_000)
                found += msgspec.convert(page["documents"], list[DocumentInfo])
                after = page["next"]
        return found

    async def search(
        self, query: str, top_k: int | None, max_chars: int | None, collections: list[str] | None, context: Any = None
    ) -> tuple[list[Result], str | None]:
        """The results, and any note of the server's on them. `context` is for its hooks."""
        body = {"query": query, "top_k": top_k, "max_chars": max_chars, "collections": collections}
        reply = await self._ask("POST", "search", body | {"gateway": {"context": plain(context)}})
        return msgspec.convert(reply["results"], list[Result]), reply.get("note")

    async def status(self) -> Status:
        return msgspec.convert(await self._ask("GET", "status"), Status)

    async def _ask(self, method: str, path: str, body: object = None, form: Any = None, **query: str | int) -> Any:
        import httpx

        content = None if body is None else msgspec.json.encode(body)
        headers = {} if form else {"content-type": "application/json"}
        try:
            response = await self._http.request(
                method, path, content=content, files=form, params=query, headers=headers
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
        if response.status_code in (400, 413):
            raise DocumentError(reply["error"]["message"])
        raise KnowledgeError(reply["error"]["message"])


class RemoteSearchTool(Tool):
    """`knowledge_search` for a gateway that runs beside the server. It cannot see the index change, so has no cache."""

    name = KnowledgeBaseTool.name
    description = KnowledgeBaseTool.description
    parameters = KnowledgeBaseTool.parameters
    side_effects = False

    def __init__(self, server: RemoteBase, rewriter: Rewriter | None) -> None:
        self._server = server
        self._rewriter = rewriter

    async def close(self) -> None:
        await self._server.close()

    async def execute(self, query: str, ctx: ToolContext, collections: Sequence[str] | None = None) -> dict[str, Any]:
        if self._rewriter:
            query = await rewrite(query, ctx.messages, self._rewriter)
        with searching():
            permitted = list(filter(ctx.may_search, await self._server.collections()))
            names = [name for name in permitted if matches(collections or None, name)]
            if permitted and not names:
                return answer([], no_such_collection(permitted))
            # The rest of the budget is for field names, labels and escapes.
            return answer(*await self._server.search(query, None, ctx.max_chars * 2 // 3, names, ctx.context))
