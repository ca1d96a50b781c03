"""Making, changing, rotating and revoking keys."""

from typing import Annotated

import msgspec
from litestar import Router, delete, get, patch, post
from litestar.datastructures import CacheControlHeader
from litestar.params import PathParameter, QueryParameter
from msgspec import Meta, Struct

from gateway.api.key_admin import KeyAdmin, KeyChange, KeyView, NewKey
from gateway.api.request import ApiRequest, admin_only
from gateway.api.services import Services

Name = Annotated[str, PathParameter(description="The key's name.")]


class KeyList(Struct):
    keys: list[KeyView]
    """Those of the configuration and those made since, without their secrets."""


class Rotation(Struct, forbid_unknown_fields=True):
    overlap_seconds: Annotated[float, Meta(ge=0, le=1e8)] = 0
    """Seconds for which the old secret, and its tokens, go on working."""


@get("/")
async def list_keys(
    request: ApiRequest, revoked: Annotated[bool, QueryParameter(description="Include revoked keys.")] = False
) -> KeyList:
    """The keys, by name, with no secrets. Those of the configuration are among them."""
    return KeyList(await key_admin(request.services).list(revoked=revoked))


@post("/", status_code=200, body=NewKey)
async def create_key(request: ApiRequest) -> KeyView:
    """Make a key with the settings of one in toolway.yaml, and show its secret once. The first must be an admin's."""
    new = await request.parse(NewKey)
    request.activity.change = msgspec.to_builtins(new)
    return await key_admin(request.services).create(new)


@patch("/{name:str}", body=KeyChange)
async def change_key(request: ApiRequest, name: Name) -> KeyView:
    """Change the settings that are given. Null puts back the default, which lifts any limit but `collections`."""
    change = await request.parse(KeyChange)
    request.activity.change = msgspec.to_builtins(change)
    return await key_admin(request.services).change(name, change)


@post("/{name:str}/rotate", status_code=200, body=Rotation)
async def rotate_key(request: ApiRequest, name: Name) -> KeyView:
    """Give the key a new secret. It keeps its sessions, settings and spend."""
    rotation = await request.parse(Rotation)
    request.activity.change = msgspec.to_builtins(rotation)
    return await key_admin(request.services).rotate(name, rotation.overlap_seconds)


@delete("/{name:str}", status_code=200)
async def revoke_key(request: ApiRequest, name: Name) -> KeyView:
    """End the key, its tokens and its running turns, on every replica within a second. Its sessions stay."""
    return await key_admin(request.services).revoke(name)


def key_admin(services: Services) -> KeyAdmin:
    access = services.access
    return KeyAdmin(access.live_keys, access.keyring, access.meter, services.ledger)


router = Router(
    "/api/keys",
    route_handlers=[list_keys, create_key, change_key, rotate_key, revoke_key],
    guards=[admin_only],
    cache_control=CacheControlHeader(no_store=True),
    tags=["keys"],
)
