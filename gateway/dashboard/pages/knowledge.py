"""The knowledge base's documents and progress."""

import asyncio

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page
from retrieval import DocumentInfo, KnowledgeError
from retrieval.loaders import LOADERS

_SHOWN = 100
_PATIENCE_SECONDS = 2


@get("/knowledge")
async def knowledge_page(request: ApiRequest, q: FromQuery[str] = "") -> Response[str]:
    base, redact = request.services.knowledge, request.services.secrets.redact
    if base is None:
        return await page(request, "knowledge_off.html", folder=request.services.config.rag.knowledge_dir)
    status, words = base.status(), q.strip().casefold()
    documents: list[DocumentInfo] | None = None
    problem = status.error
    try:
        if status.state != "starting":
            held = await asyncio.wait_for(base.documents(), _PATIENCE_SECONDS)
            documents = [each for each in held if words in f"{each.doc_id} {each.title}".casefold()]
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
        q=q,
    )
