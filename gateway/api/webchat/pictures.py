"""An image as the tape has it. A tool may draw again under the same name, and each answer keeps its own picture."""

import base64
import binascii
from typing import Any

import msgspec
from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.core.messages import attachments_of
from gateway.errors import NotFoundError
from gateway.executor.holders import Holder
from gateway.executor.links import Links
from gateway.identity import Policy, Principal
from gateway.session import Entry
from gateway.tools.files.media import image_type

TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_PATH = "/pictures"
_HEADERS = {"content-security-policy": "sandbox; default-src 'none'", "cache-control": "no-store"}


class _Ticket(msgspec.Struct, array_like=True):
    holder: Holder
    entry_id: int
    index: int
    """Among the message's attachments."""


def link_to(links: Links, policy: Policy, entry_id: int, index: int) -> str:
    ticket = _Ticket(Holder.of(policy).shortened(policy), entry_id, index)
    return links.sealed_url(_PATH, msgspec.json.encode(ticket))


def data_of(part: dict[str, Any]) -> str | None:
    """The base64 of an image that a message holds itself. One that it only points to is never fetched."""
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else None
    if isinstance(url, str) and url.startswith(tuple(f"data:{each};base64," for each in TYPES)):
        return url.partition(",")[2]
    return None


@get(_PATH, include_in_schema=False)
async def follow_picture_link(request: ApiRequest, ticket: FromQuery[str] = "") -> Response[bytes]:
    access = request.services.access
    given = msgspec.json.decode(request.services.links.unseal(_PATH, ticket), type=_Ticket)
    key = given.holder.key(access)
    if await given.holder.has_lost_session(access, key):
        raise NotFoundError("The picture of this link has been deleted, with its session.")
    assert given.holder.session_id
    reader = (await access.session(Principal.of(key), given.holder.session_id)).reader
    image = _image_in(await reader.whole(await reader.entry(given.entry_id)), given.index)
    media_type = image_type(image)
    if media_type is None:
        raise NotFoundError("This link leads to no picture any more.")
    return Response(image, media_type=media_type, headers=dict(_HEADERS))


def _image_in(entry: Entry, index: int) -> bytes:
    message = entry.seen if entry.role == "user" else entry.message
    try:
        return base64.b64decode(data_of(attachments_of(message or {})[index]) or "")
    except (IndexError, binascii.Error):
        return b""
