"""Managing keys, as the routes, the dashboard and the command all do it."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from gateway.config import KeySettings
from gateway.errors import UnavailableError
from gateway.identity import Keyring, Meter
from gateway.identity.earlier_spend import count_earlier_spend
from gateway.identity.live_keys import LiveKeys, StoredKey
from gateway.records.ledger import Ledger

Expiry = datetime | float | None


class _New(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    """Its sessions, files and spend go by this name."""
    expires_at: Expiry = None
    """An ISO 8601 time, or seconds since 1970."""
    reuse_name: bool = False
    """Take the name of an earlier key, and with it that key's sessions, files and spend."""


class _Change(Struct, kw_only=True, forbid_unknown_fields=True):
    expires_at: Expiry | UnsetType = UNSET
    """An ISO 8601 time, or seconds since 1970. Null: never."""


class _View(Struct, kw_only=True):
    name: str
    """Its sessions, files and spend go by this name."""
    key: str | UnsetType = UNSET
    """The secret. It is shown only when it is made."""
    source: Literal["file", "api"]
    """A key from the file is read-only here."""
    state: Literal["active", "expired", "revoked"]
    """Only an active key is accepted."""
    created_at: datetime | None = None
    """When it was made. Null for a key from the file."""
    expires_at: datetime | None = None
    """When it stops working. Null: never."""
    revoked_at: datetime | None = None
    """When it was revoked, if it was."""


_SETTINGS = [each for each in msgspec.structs.fields(KeySettings) if each.name not in ("name", "key")]


def _with_settings(name: str, base: type[Struct]) -> Any:
    """The base, plus each setting that a key has in toolway.yaml. One that is not given is UNSET."""
    fields = [(each.name, each.type | UnsetType, UNSET) for each in _SETTINGS]
    return msgspec.defstruct(name, fields, bases=(base,), module="derived", kw_only=True)


if TYPE_CHECKING:
    NewKey = _New
    KeyChange = _Change
    KeyView = _View
else:
    NewKey = _with_settings("NewKey", _New)
    KeyChange = _with_settings("KeyChange", _Change)
    KeyView = _with_settings("KeyView", _View)


@dataclass
class KeyAdmin:
    live: LiveKeys
    keyring: Keyring
    meter: Meter
    ledger: Ledger

    async def list(self, *, revoked: bool = False) -> list[KeyView]:
        stored = [key for key in (await self.live.read()).values() if revoked or not key.revoked_at]
        configured = [_view(key, source="file", state="active") for key in self.keyring.configured.values()]
        return sorted([*configured, *map(_view_of_stored, stored)], key=lambda view: view.name)

    async def create(self, new: NewKey) -> KeyView:
        key, secret = await self.live.create(new.name, _given(new), new.expires_at, reuse_name=new.reuse_name)
        await self._count_earlier_spend(key)
        return _view_of_stored(key, secret)

    async def change(self, name: str, change: KeyChange) -> KeyView:
        expiry = {} if change.expires_at is UNSET else {"expires_at": change.expires_at}
        key = await self.live.change(name, _given(change) | expiry)
        await self._count_earlier_spend(key)
        return _view_of_stored(key)

    async def rotate(self, name: str, overlap_seconds: float) -> KeyView:
        return _view_of_stored(*await self.live.rotate(name, overlap_seconds))

    async def revoke(self, name: str) -> KeyView:
        return _view_of_stored(await self.live.revoke(name))

    async def _count_earlier_spend(self, key: StoredKey) -> None:
        with suppress(UnavailableError):
            await count_earlier_spend([key.with_secret("-")], self.meter, self.ledger.spend_since)


def _given(body: NewKey | KeyChange) -> dict[str, Any]:
    values = {each.name: getattr(body, each.name) for each in _SETTINGS}
    return {name: msgspec.to_builtins(value) for name, value in values.items() if value is not UNSET}


def _view(settings: KeySettings, **facts: Any) -> KeyView:
    return KeyView(name=settings.name, **{each.name: getattr(settings, each.name) for each in _SETTINGS}, **facts)


def _view_of_stored(key: StoredKey, secret: str | UnsetType = UNSET) -> KeyView:
    state = "active"
    if key.revoked_at:
        state = "revoked"
    elif key.expires_at and key.expires_at.timestamp() <= time.time():
        state = "expired"
    return _view(
        key.with_secret("-"),
        key=secret,
        source="api",
        state=state,
        created_at=key.created_at,
        expires_at=key.expires_at,
        revoked_at=key.revoked_at,
    )
