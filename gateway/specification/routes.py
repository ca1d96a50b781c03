"""`/openapi.json` and `/docs`. Each is made on first use, off the event loop."""

from asyncio import to_thread
from urllib.parse import quote

from litestar import Response, Router, get

from gateway.api.request import ApiRequest

_PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}


@get("/openapi.json", media_type="application/json")
async def read_specification(request: ApiRequest) -> bytes:
    return await to_thread(_document, request.scope.get("root_path", ""))


@get("/docs")
async def read_reference(request: ApiRequest) -> Response[str]:
    # A relative link holds behind a proxy that strips a prefix, too, though the gateway never learns of that one.
    slashed = request.scope["raw_path"].partition(b"?")[0].endswith(b"/")
    page = await to_thread(_page, "../" if slashed else "")
    return Response(page, media_type="text/html", headers=_PAGE_HEADERS)


def _document(prefix: str) -> bytes:
    from gateway.specification.document import as_json, describe

    if prefix:
        return as_json(describe() | {"servers": [{"url": quote(prefix)}]})
    return as_json(describe())


def _page(root: str) -> str:
    from gateway.specification.page import render

    return render(root)


router = Router("/", route_handlers=[read_specification, read_reference])
