"""The knowledge base's documents and progress."""

import asyncio

from litestar import Response, Router, get, post
from litestar.params import FromQuery
from msgspec import Struct

from gateway.api.knowledge import AddedDocuments, base_of, managed_by
from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page
from retrieval import DocumentInfo, KnowledgeError
from retrieval.loaders import LOADERS
from retrieval.types import shown

_SHOWN = 100
_PATIENCE_SECONDS = 2


@get("/knowledge")
async def knowledge_page(request: ApiRequest, q: FromQuery[str] = "") -> Response[str]:
    base = request.services.knowledge
    redact = request.services.secrets.redact
    if base is None:
        return await page(request, "knowledge_off.html", folder=request.services.config.rag.knowledge_dir)
    is_managed = managed_by(request)
    words = q.strip().casefold()
    status = base.status(is_managed)

    def is_sought(document: DocumentInfo) -> bool:
        return words in f"{document.doc_id} {document.title} {document.collection}".casefold()

    documents: list[DocumentInfo] | None = None
    problem = status.error
    try:
        if status.state != "starting":
            listing = base.documents(status.collections, where=is_sought, limit=_SHOWN + 1)
            documents = await asyncio.wait_for(listing, _PATIENCE_SECONDS)
    except TimeoutError:  # the index is being opened; the page asks again
        pass
    except KnowledgeError as error:
        problem = str(error)
    return await page(
        request,
        "knowledge.html",
        status=status,
        problem=problem and redact(problem),
        documents=documents,
        shown=_SHOWN,
        suffixes=list(LOADERS),
        limit=request.services.config.limits.upload_bytes,
        refused={shown(*each): {"collection": each[0], "name": each[1]} for each in base.refusals()},
        q=q,
    )


class ChosenFiles(Struct, forbid_unknown_fields=True):
    collection: str
    names: list[str]


@post("/namesakes", status_code=200)
async def find_namesakes(request: ApiRequest) -> list[dict[str, str]]:
    """Which of these names the other collections have."""
    chosen = await request.parse(ChosenFiles)
    is_managed = managed_by(request, chosen.collection)
    names = set(chosen.names)
    with base_of(request) as base:
        others = [name for name in await base.collections() if name != chosen.collection and is_managed(name)]
        if not others:
            return []
        documents = await base.documents(others, where=lambda each: _file_name(each) in names)
    found = {(_file_name(each), each.collection) for each in documents}
    return [{"name": name, "collection": collection} for name, collection in sorted(found)]


@post("/oversized", status_code=200)
async def note_oversized(request: ApiRequest) -> AddedDocuments:
    """The browser cannot send these, and the status is to list them with the other refusals."""
    chosen = await request.parse(ChosenFiles)
    managed_by(request, chosen.collection)
    limit = request.services.config.limits.upload_bytes
    causes = dict.fromkeys(chosen.names, f"it is too large: an upload may have {limit:,} bytes (limits.upload_bytes)")
    with base_of(request) as base:
        await base.note_refusals(causes, chosen.collection)
    return AddedDocuments([], causes)


def _file_name(document: DocumentInfo) -> str:
    return document.upload or (document.file or document.doc_id).rpartition("/")[2]


uploads_router = Router("/knowledge", route_handlers=[find_namesakes, note_oversized])
