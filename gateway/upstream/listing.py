"""Asking a provider for its models."""

import asyncio
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import msgspec

from gateway.errors import UpstreamError

if TYPE_CHECKING:
    from gateway.upstream.client import Upstream

LISTING_SECONDS = 3
_MOST_PAGES = 50

Model = dict[str, Any]


class _Page(msgspec.Struct):
    data: list[Model] | None
    has_more: bool | None = None
    last_id: str | None = None


_PAGE = msgspec.json.Decoder(_Page | list[Model])


async def models_of(upstream: "Upstream") -> list[Model]:
    """This also shows whether it is up, and accepts our credentials."""
    try:
        async with asyncio.timeout(LISTING_SECONDS):
            models = await _all_pages(upstream)
    except TimeoutError:
        raise upstream.complete_error(UpstreamError(f"did not list its models within {LISTING_SECONDS} s")) from None
    except msgspec.DecodeError:
        raise upstream.complete_error(UpstreamError("sent something that is not a list of models")) from None
    except UpstreamError as error:
        raise upstream.complete_error(error) from None
    return [model for model in models if isinstance(model.get("id"), str)]


async def _all_pages(upstream: "Upstream") -> list[Model]:
    deadline = time.monotonic() + 2 * LISTING_SECONDS
    models: list[Model] = []
    query = ""
    for _ in range(_MOST_PAGES):
        with await upstream.send(upstream.request_for_path("GET", "models", query, {}, b""), deadline) as response:
            page = _PAGE.decode(await response.read())
        if isinstance(page, list):
            return page
        models += page.data or ()
        if not (page.has_more and page.last_id):
            break
        query = urlencode({"after_id": page.last_id})
    return models
