"""The element's files. `/chat.js` names their version, so a browser keeps them, and never mixes two releases'."""

import gzip
import hashlib
from functools import cache
from pathlib import Path

from litestar import Response, Router, get
from litestar.params import FromPath

from gateway.api.request import ApiRequest
from gateway.errors import NotFoundError

_TYPES = {".js": "text/javascript", ".css": "text/css"}
_WHILE_AWAY = "max-age=300, stale-while-revalidate=604800"
"""A page that is opened during a restart still gets its chat, which then waits for the gateway."""


@get("/chat.js")
async def read_chat_script() -> Response[str]:
    script = f'export * from "./chat/{_version()}/element.js";\n'
    return Response(script, media_type=_TYPES[".js"], headers={"cache-control": _WHILE_AWAY, "vary": "origin"})


@get("/chat/{version:str}/{name:str}")
async def read_chat_file(request: ApiRequest, version: FromPath[str], name: FromPath[str]) -> Response[bytes]:
    """Under an earlier version's name it gives today's file, which is not to be kept."""
    if name not in _files():
        raise NotFoundError("There is no such file.")
    lifetime = "max-age=31536000, immutable" if version == _version() else "no-store"
    headers = {"cache-control": lifetime, "vary": "origin, accept-encoding"}
    content = _files()[name]
    if "gzip" in request.plain_headers.get("accept-encoding", ""):
        content = _compressed(name)
        headers["content-encoding"] = "gzip"
    return Response(content, media_type=_TYPES[Path(name).suffix], headers=headers)


@cache
def _files() -> dict[str, bytes]:
    folder = Path(__file__).parent / "static"
    return {file.name: file.read_bytes() for file in sorted(folder.rglob("*")) if file.suffix in _TYPES}


@cache
def _compressed(name: str) -> bytes:
    return gzip.compress(_files()[name])


@cache
def _version() -> str:
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:12]


router = Router("/", route_handlers=[read_chat_script, read_chat_file], include_in_schema=False)
