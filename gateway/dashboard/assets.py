"""The style sheet, the scripts and the icons. They are open, since the sign-in form needs them."""

import hashlib
from functools import cache
from pathlib import Path

from litestar import Response, get
from litestar.params import FromPath

from gateway.api.request import ApiRequest
from gateway.errors import NotFoundError

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@get("/static/{name:str}")
async def static_file(request: ApiRequest, name: FromPath[str]) -> Response[bytes]:
    if name not in _files():
        raise NotFoundError("There is no such file.")
    content = _files()[name]
    headers = {"etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"', "cache-control": "no-cache"}
    if request.plain_headers.get("if-none-match") == headers["etag"]:
        return Response(b"", status_code=304, headers=headers)
    return Response(content, media_type=_TYPES[Path(name).suffix], headers=headers)


@cache
def _files() -> dict[str, bytes]:
    return {
        file.name: file.read_bytes() for file in (Path(__file__).parent / "static").iterdir() if file.suffix in _TYPES
    }
