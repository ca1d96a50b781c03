"""The knowledge base: its documents, its progress, and search."""

import asyncio
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import multipart  # type: ignore[import-untyped]
from litestar import Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Meta, Struct

from gateway.api.request import ApiRequest
from gateway.common.patterns import matches
from gateway.core.options import GatewayOptions, Patterns
from gateway.errors import BadRequestError, ForbiddenError, NotFoundError, UnavailableError
from gateway.executor import passage_links
from gateway.identity import Policy
from gateway.knowledge.hooked import Found, through_hooks
from gateway.tools.knowledge import KnowledgeBaseTool, note_on, searchable
from gateway.toolspec import ToolContext
from retrieval import Chunk, Document, DocumentError, DocumentInfo, KnowledgeBase, KnowledgeError, Result, Status
from retrieval.base import MAX_QUERY_CHARS
from retrieval.types import DEFAULT_COLLECTION

Name = FromQuery[str]
_MAX_FILES = 1000


class NewDocuments(Struct, forbid_unknown_fields=True):
    documents: list[Document]
    """The texts to add or replace."""


class AddedDocuments(Struct):
    documents: list[DocumentInfo]
    """Those that can now be found."""
    unreadable: dict[str, str]
    """The cause for each uploaded file that was left out."""


class DocumentList(Struct):
    documents: list[DocumentInfo]
    """One page, in order of collection and id."""
    next: str | None
    """Pass it as `after` for the next page."""


class CollectionList(Struct):
    collections: list[str]
    """The names of those that the caller may search."""


class DocumentChunks(Struct):
    doc_id: str
    """The document's id in its collection."""
    collection: str
    """The collection that holds it."""
    url: str | None
    """Where a person can read the original, if that was given."""
    title: str
    """The document's title."""
    chunks: list[Chunk]
    """Its text, in order, cut at headings and paragraphs."""


class RemovedDocument(Struct):
    doc_id: str
    """The document's id in its collection."""
    deleted: bool = True
    """Always true."""


class DismissedRefusal(Struct):
    name: str
    """The name of the uploaded file."""


class Search(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(pattern=r"\S", max_length=MAX_QUERY_CHARS)]
    """A question, or the words to look for."""
    top_k: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The most documents to return. `rag.top_k` by default."""
    max_chars: Annotated[int, Meta(ge=100, le=2**53)] | None = None
    """A budget for the text of all the results. Without one, documents come back whole."""
    collections: Patterns | None = None
    """Names or globs. Null: all that the caller may search."""
    gateway: GatewayOptions | None = None
    """As in a chat request, for `session_id` and `context`."""


class SearchResults(Struct, omit_defaults=True):
    results: list[Result]
    """The best document first."""
    note: str | None = None
    """Only where nothing matches well, or where documents may be missing because indexing is behind."""


@post("/documents", status_code=200, body=NewDocuments)
async def add_documents(request: ApiRequest, collection: FromQuery[str | None] = None) -> AddedDocuments:
    """Add or replace documents, given as JSON or as the files of a multipart form. Answers once they can be found.

    `collection` is for the files, and for the documents that name none.

    Needs an admin key, or a key with `writable_collections`."""
    managed_by(request, collection)
    with base_of(request) as base:
        kind, options = multipart.parse_options_header(request.plain_headers.get("content-type", ""))
        if kind != "multipart/form-data":
            documents = (await request.parse(NewDocuments, upload=True)).documents
            if collection is not None:
                documents = [_placed_in(collection, document) for document in documents]
            for name in {document.collection for document in documents}:
                managed_by(request, name)
            return AddedDocuments(await base.ingest(documents), {})
        files, in_form = await asyncio.to_thread(_form, await request.read(upload=True), options.get("boundary", ""))
        collection = in_form or collection or DEFAULT_COLLECTION
        managed_by(request, collection)
        added, unreadable = await base.ingest_files(files, collection)
        if not added:
            raise DocumentError("; ".join(f"{name}: {cause}" for name, cause in unreadable.items()))
        return AddedDocuments(added, unreadable)


@get("/documents")
async def list_documents(
    request: ApiRequest,
    collection: FromQuery[str | None] = None,
    after: FromQuery[str] = "",
    limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 1000,
) -> DocumentList:
    """The documents of one collection, or of all that the key manages, in order of collection and id.

    Needs an admin key, or a key with `writable_collections`."""
    is_managed = managed_by(request, collection)
    start = _address_in(after, collection)
    with base_of(request) as base:
        names = [collection] if collection else filter(is_managed, await base.collections())
        rest = await base.documents(names, where=lambda each: (each.collection, each.doc_id) > start, limit=limit + 1)
    if len(rest) <= limit:
        return DocumentList(rest, None)
    return DocumentList(rest[:limit], _cursor(rest[limit - 1], collection))


@get("/documents/{doc_id:path}")
async def read_document(
    request: ApiRequest, doc_id: FromPath[str], collection: Name = DEFAULT_COLLECTION
) -> DocumentChunks:
    """A document as it was cleaned and cut.

    Needs an admin key, or a key with `writable_collections`."""
    managed_by(request, collection)
    doc_id = doc_id.removeprefix("/")
    with base_of(request) as base:
        chunks = await base.chunks(doc_id, collection)
    if not chunks:
        raise _not_found(doc_id)
    return DocumentChunks(doc_id, collection, chunks[0].url, chunks[0].title, chunks)


@delete("/documents/{doc_id:path}", status_code=200)
async def remove_document(
    request: ApiRequest, doc_id: FromPath[str], collection: Name = DEFAULT_COLLECTION
) -> RemovedDocument:
    """Remove a document, or all that the upload of this name brought. To remove a watched one, delete its file.

    Needs an admin key, or a key with `writable_collections`."""
    return await _remove(request, doc_id.removeprefix("/"), collection)


@delete("/documents", status_code=200)
async def remove_document_by_query(
    request: ApiRequest, doc_id: FromQuery[str], collection: Name = DEFAULT_COLLECTION
) -> RemovedDocument:
    """The same, for an id that a path cannot carry, such as a URL.

    Needs an admin key, or a key with `writable_collections`."""
    return await _remove(request, doc_id, collection)


@delete("/refusals", status_code=200)
async def dismiss_refusal(
    request: ApiRequest,
    name: Annotated[str, QueryParameter(description="The name of the uploaded file.")],
    collection: Name = DEFAULT_COLLECTION,
) -> DismissedRefusal:
    """Take an uploaded file that could not be read out of the status. No document changes.

    Needs an admin key, or a key with `writable_collections`."""
    managed_by(request, collection)
    with base_of(request) as base:
        await base.dismiss_refusal(name, collection)
    return DismissedRefusal(name)


@get("/status")
async def read_knowledge_status(request: ApiRequest) -> Status:
    """How far indexing has come, and which files could not be read, in the collections that the key manages.

    Needs an admin key, or a key with `writable_collections`."""
    is_managed = managed_by(request)
    with base_of(request) as base:
        status = base.status(is_managed)
    if not request.principal.admin:  # these would tell of other teams' work
        return msgspec.structs.replace(status, done=0, total=0, progress=0, embedded=0, error=None)
    return msgspec.structs.replace(status, error=status.error and request.services.secrets.redact(status.error))


@get("/collections")
async def list_collections(request: ApiRequest) -> CollectionList:
    """The collections that hold a document, and that the caller may search."""
    request.principal.require_unpinned()
    policy = await request.policy()
    with base_of(request) as base:
        return CollectionList(list(filter(policy.may_search, await base.collections())))


@post("/search", status_code=200, body=Search)
async def search_knowledge(request: ApiRequest) -> SearchResults:
    """The best documents, one result for each. Needs permission for `knowledge_search`, and passes its hooks."""
    request.principal.require_unpinned()
    search = await request.parse(Search)
    name = KnowledgeBaseTool.name
    policy = _permitted(await request.policy(search.gateway))
    listing = request.services.registry.get(name)
    if listing and (listing.approval or listing.confirm) and not request.principal.admin:
        raise ForbiddenError(f"A search needs approval or confirmation, so call /api/tools/{name} instead.")

    async def find(query: str, ctx: ToolContext, collections: list[str] | None) -> Found:
        caveat = await base.caveat()
        names = await searchable(base, ctx, collections)
        if search.collections == []:  # to the tool, that means all
            names = []
        results = await base.asearch(query, search.top_k, collections=names, max_chars=search.max_chars)
        return results, note_on(results, caveat)

    with base_of(request) as base:
        results, note = await through_hooks(request.services.executor, policy, search.query, search.collections, find)
    return SearchResults(results, note)


@get("/passages/{label:str}")
async def read_passage(
    request: ApiRequest, label: FromPath[str], doc_id: FromQuery[str], collection: Name = DEFAULT_COLLECTION
) -> Response[Result]:
    """A cited passage, for whoever may search its collection. A browser that follows a link to it gets plain text."""
    policy = await request.policy()
    pinned_model = policy.session.record.model if policy.session else None
    agents = request.services.engine.agents
    if pinned_model and pinned_model in agents:
        policy.use_agent(pinned_model, agents)
    return await _passage(request, policy, collection, doc_id, label)


@get(passage_links.PATH, tags=["knowledge"])
async def follow_passage_link(request: ApiRequest, ticket: FromQuery[str] = "") -> Response[Result]:
    """A `url` of `gateway.sources`. It needs no key, and gives what the caller that was given it may now read."""
    cited, policy = await passage_links.follow(request.services.links, request.services.access, ticket)
    return await _passage(request, policy, cited.collection, cited.doc_id, cited.label)


async def _passage(request: ApiRequest, policy: Policy, collection: str, doc_id: str, label: str) -> Response[Result]:
    async def find(query: str, ctx: ToolContext, collections: list[str] | None) -> Found:
        may_read = collection in await searchable(base, ctx, collections)
        passage = await base.passage(doc_id, label, collection) if may_read else None
        return [passage] if passage else [], None

    with base_of(request) as base:
        results, _ = await through_hooks(
            request.services.executor, _permitted(policy), label[:100], [collection[:100]], find
        )
    if not results:
        raise NotFoundError(
            "There is no such passage. Its document may have been changed or removed.", code="passage_not_found"
        )
    passage = results[0]
    headers = {"vary": "accept", "cache-control": "private, no-store", "x-content-type-options": "nosniff"}
    if "text/html" not in request.plain_headers.get("accept", ""):
        return Response(passage, headers=headers)
    as_text: Any = f"{passage.place_in(passage.title)}\n\n{passage.content}\n"
    return Response(as_text, media_type="text/plain", headers=headers)


def _permitted(policy: Policy) -> Policy:
    if not policy.allows(KnowledgeBaseTool.name):
        raise ForbiddenError(f"The tool {KnowledgeBaseTool.name!r} is not permitted.")
    return policy


def managed_by(request: ApiRequest, collection: str | None = None) -> Callable[[str], bool]:
    """Tells the collections whose documents the caller may list and change. Refuses if `collection` is not one."""
    request.principal.require_key()
    key = request.principal.key
    if not (key.admin or key.writable_collections):
        raise ForbiddenError("This needs an admin key, or a key with writable_collections.")

    def is_managed(name: str) -> bool:
        return key.may_search(name) and (key.admin or matches(key.writable_collections, name))

    if collection is not None and not is_managed(collection):
        problem = f"This key does not manage the collection {collection[:100]!r}. Set `collection` to one that it does."
        raise ForbiddenError(problem, param="collection")
    return is_managed


def _placed_in(collection: str, document: Document) -> Document:
    if document.collection != DEFAULT_COLLECTION:
        return document
    return msgspec.structs.replace(document, collection=collection)


def _cursor(last: DocumentInfo, only: str | None) -> str:
    """The document's id. In a list of several collections, any but `default` comes first, with a tab."""
    if only or (last.collection == DEFAULT_COLLECTION and "\t" not in last.doc_id):
        return last.doc_id
    return f"{last.collection}\t{last.doc_id}"


def _address_in(cursor: str, only: str | None) -> tuple[str, str]:
    if only or not cursor:
        return only or "", cursor
    collection, separator, doc_id = cursor.partition("\t")
    return (collection, doc_id) if separator else (DEFAULT_COLLECTION, cursor)


@contextmanager
def base_of(request: ApiRequest) -> Iterator[KnowledgeBase]:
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


async def _remove(request: ApiRequest, doc_id: str, collection: str) -> RemovedDocument:
    managed_by(request, collection)
    with base_of(request) as base:
        if not await base.remove(doc_id, collection):
            raise _not_found(doc_id)
    return RemovedDocument(doc_id)


def _not_found(doc_id: str) -> NotFoundError:
    return NotFoundError(f"There is no document {doc_id[:200]!r}.", param="doc_id", code="document_not_found")


def _form(body: bytes, boundary: str) -> tuple[list[tuple[str, bytes]], str | None]:
    """The name and the content of each file, whatever its field is called, and the field `collection`."""
    try:
        parts = multipart.MultipartParser(
            io.BytesIO(body), boundary, part_limit=_MAX_FILES, spool_limit=len(body), memory_limit=len(body)
        )
        files = [(part.filename, part.raw) for part in parts if part.filename]
        collection = next((part.value for part in parts if part.name == "collection" and not part.filename), None)
    except (multipart.MultipartError, UnicodeError) as error:
        raise BadRequestError(f"The body is not a multipart form of up to {_MAX_FILES} files: {error}") from None
    if not files:
        raise BadRequestError("The form has no file. With curl, send one as -F file=@PATH.")
    return files, collection


_DOCUMENTS = [add_documents, list_documents, read_document, remove_document, remove_document_by_query]
_OTHERS = [dismiss_refusal, read_knowledge_status, list_collections, search_knowledge, read_passage]
router = Router("/api/knowledge", route_handlers=[*_DOCUMENTS, *_OTHERS], tags=["knowledge"])
