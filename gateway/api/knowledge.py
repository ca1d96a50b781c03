"""The knowledge base: its documents, its progress, and search."""

import asyncio
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
import multipart  # type: ignore[import-untyped]
from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Meta, Struct

from gateway.api.request import ApiRequest, admin_only
from gateway.errors import BadRequestError, ForbiddenError, NotFoundError, UnavailableError
from gateway.tools.knowledge import KnowledgeBaseTool
from retrieval import Chunk, Document, DocumentError, DocumentInfo, KnowledgeBase, KnowledgeError, Result, Status
from retrieval.base import MAX_QUERY_CHARS

_MAX_FILES = 1000


class NewDocuments(Struct, forbid_unknown_fields=True):
    documents: list[Document]


class AddedDocuments(Struct):
    documents: list[DocumentInfo]
    unreadable: dict[str, str]
    """The cause for each uploaded file that was left out."""


class DocumentList(Struct):
    documents: list[DocumentInfo]
    next: str | None
    """Pass it as `after` for the next page."""


class DocumentChunks(Struct):
    doc_id: str
    title: str
    chunks: list[Chunk]


class RemovedDocument(Struct):
    doc_id: str
    deleted: bool = True


class Search(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(pattern=r"\S", max_length=MAX_QUERY_CHARS)]
    top_k: Annotated[int, Meta(ge=1, le=1000)] | None = None
    max_chars: Annotated[int, Meta(ge=100, le=2**53)] | None = None
    """A budget for the text of all the results. Without one, documents come back whole."""


class SearchResults(Struct, omit_defaults=True):
    results: list[Result]
    note: str | None = None
    """Only where documents may be missing, because indexing has failed or has not finished."""


@post("/documents", status_code=200, body=NewDocuments, guards=[admin_only])
async def add_documents(request: ApiRequest) -> AddedDocuments:
    """Add or replace documents, given as JSON or as the files of a multipart form. Answers once they can be found."""
    with _base(request) as base:
        kind, options = multipart.parse_options_header(request.plain_headers.get("content-type", ""))
        if kind != "multipart/form-data":
            return AddedDocuments(await base.ingest((await request.parse(NewDocuments, upload=True)).documents), {})
        files = await asyncio.to_thread(_files, await request.read(upload=True), options.get("boundary", ""))
        added, unreadable = await base.ingest_files(files)
        if not added:
            raise DocumentError("; ".join(f"{name}: {cause}" for name, cause in unreadable.items()))
        return AddedDocuments(added, unreadable)


@get("/documents", guards=[admin_only])
async def list_documents(
    request: ApiRequest, after: FromQuery[str] = "", limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 1000
) -> DocumentList:
    """The documents, in order of id."""
    with _base(request) as base:
        rest = [document for document in await base.documents() if document.doc_id > after]
    return DocumentList(rest[:limit], rest[limit - 1].doc_id if len(rest) > limit else None)


@get("/documents/{doc_id:path}", guards=[admin_only])
async def read_document(request: ApiRequest, doc_id: FromPath[str]) -> DocumentChunks:
    """A document as it was cleaned and cut."""
    doc_id = doc_id.removeprefix("/")
    with _base(request) as base:
        if not (chunks := await base.chunks(doc_id)):
            raise _not_found(doc_id)
    return DocumentChunks(doc_id, chunks[0].title, chunks)


@delete("/documents/{doc_id:path}", status_code=200, guards=[admin_only])
async def remove_document(request: ApiRequest, doc_id: FromPath[str]) -> RemovedDocument:
    """Remove a document. One that comes from the watched folder is removed by deleting its file."""
    return await _remove(request, doc_id.removeprefix("/"))


@delete("/documents", status_code=200, guards=[admin_only])
async def remove_document_by_query(request: ApiRequest, doc_id: FromQuery[str]) -> RemovedDocument:
    """The same, for an id that a path cannot carry, such as a URL."""
    return await _remove(request, doc_id)


@get("/status", guards=[admin_only])
async def read_knowledge_status(request: ApiRequest) -> Status:
    """How far indexing has come, and which files could not be read."""
    with _base(request) as base:
        status = base.status()
    return msgspec.structs.replace(status, error=status.error and request.services.secrets.redact(status.error))


@post("/search", status_code=200, body=Search)
async def search_knowledge(request: ApiRequest) -> SearchResults:
    """The best documents, one result for each. Needs permission for `knowledge_search`."""
    request.caller.require_unpinned()
    search, name = await request.parse(Search), KnowledgeBaseTool.name
    if not (await request.grant()).allows(name):
        raise ForbiddenError(f"The tool {name!r} is not permitted.")
    if (listing := request.services.registry.get(name)) and listing.approval and not request.caller.admin:
        raise ForbiddenError(f"Each search needs approval, so call /api/tools/{name} instead.")
    with _base(request) as base:
        note = await base.caveat()
        results = await base.asearch(search.query, search.top_k, max_chars=search.max_chars)
    masked = request.services.secrets.redact_data(msgspec.to_builtins(results))
    return SearchResults(msgspec.convert(masked, list[Result]), note)


@contextmanager
def _base(request: ApiRequest) -> Iterator[KnowledgeBase]:
    """The base, with its errors translated."""
    if request.services.knowledge is None:
        raise NotFoundError(
            "The knowledge base is off. Make the folder rag.knowledge_dir, or set rag.enabled to true, and restart.",
            code="knowledge_off",
        )
    try:
        yield request.services.knowledge
    except DocumentError as error:
        raise BadRequestError(str(error), code="invalid_document") from None
    except KnowledgeError as error:
        raise UnavailableError(request.services.secrets.redact(str(error))) from None


async def _remove(request: ApiRequest, doc_id: str) -> RemovedDocument:
    with _base(request) as base:
        if not await base.remove(doc_id):
            raise _not_found(doc_id)
    return RemovedDocument(doc_id)


def _not_found(doc_id: str) -> NotFoundError:
    return NotFoundError(f"There is no document {doc_id[:200]!r}.", param="doc_id", code="document_not_found")


def _files(body: bytes, boundary: str) -> list[tuple[str, bytes]]:
    """The name and the content of each file of a form, whatever its field is called."""
    try:
        parts = multipart.MultipartParser(
            io.BytesIO(body), boundary, part_limit=_MAX_FILES, spool_limit=len(body), memory_limit=len(body)
        )
        files = [(part.filename, part.raw) for part in parts if part.filename]
    except (multipart.MultipartError, UnicodeError) as error:
        raise BadRequestError(f"The body is not a multipart form of up to {_MAX_FILES} files: {error}") from None
    if not files:
        raise BadRequestError("The form has no file. With curl, send one as -F file=@PATH.")
    return files


_DOCUMENTS = [add_documents, list_documents, read_document, remove_document, remove_document_by_query]
router = Router(
    "/api/knowledge", route_handlers=[*_DOCUMENTS, read_knowledge_status, search_knowledge], tags=["knowledge"]
)
