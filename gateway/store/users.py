"""What the store holds of each named user, so that all of it can be found without reading anybody else's.

| owner | record | says |
|---|---|---|
| `users` | `KEY USER` | That the store has had something of this user's |
| `user:DIGEST` | `session:ID UID` | That they have written to this session, or are its `user` |
| | `owner:OWNER HOUR` | That they have records under this owner. It expires after those. |
| `caller:DIGEST` | any | Whatever is theirs and needs no owner of its own |
| `erasure:DIGEST` | `erased` | When they were last erased. No request that began before that can store anything. |
"""

import hashlib
import math
import time
from collections.abc import Iterable

import msgspec

from gateway.config import PEOPLE_KEY
from gateway.errors import GoneError
from gateway.store.base import Change, Store

USERS = "users"
SESSIONS = "session:"
OWNERS = "owner:"
ERASED = "erased"
UNDER_WAY = b"inf"
"""As the time of an erasure that has yet to end."""
SEPARATOR = "\x01"  # it sorts before any character of a name

_HOUR = 3600
_LONGEST_LISTED = 256


class ErasedError(GoneError):
    code = "user_erased"

    def __init__(self) -> None:
        super().__init__("The user of this request has been erased, so it was stopped and nothing of it is kept.")


class User:
    """A named user of one key, for the length of one request."""

    __slots__ = ("_erased", "_store", "began", "digest", "key", "name")

    def __init__(self, store: Store, key: str, name: str) -> None:
        self.key = key
        self.name = name
        self.digest = digest_of(key, name)
        self.began = time.time()
        self._store = store
        self._erased: bytes | None = None
        """Their record `erased`, as last read."""

    @property
    def home(self) -> str:
        """An owner for any record of theirs."""
        return caller_home(self.digest)

    @property
    def is_erased(self) -> bool:
        """Since this request began, as far as this process has heard."""
        return self._store.erased_at.get(self.digest, 0) >= self.began

    async def commit(self, *changes: Change) -> bool:
        """As `Store.commit`. Every owner that it writes to is theirs from now on, and is dropped whole with them.

        A session's home may be shared, so there only the records go whose names have their digest as a part.
        """
        index = Change(index_of(self.digest))
        for change in changes:
            if change.records and change.owner != self.home:
                add_owner(index, change.owner, (record.expires for record in change.records))
        return await self.commit_unless_erased(listing(self.key, self.name), index, *changes)

    async def commit_unless_erased(self, *changes: Change) -> bool:
        """Raises `ErasedError`, and stores nothing, if they have been erased since this request began."""
        owner = erasure_of(self.digest)
        while not await self._store.commit(Change(owner).expect(ERASED, self._erased), *changes):
            erased = await self._store.value(owner, ERASED)
            if erased == self._erased:
                return False
            if erased and float(erased) >= self.began:
                raise ErasedError
            self._erased = erased
        return True


async def commit_for(user: User | None, store: Store, *changes: Change) -> bool:
    """For records that are the user's, if the request has one."""
    return await (user or store).commit(*changes)


def digest_of(key: str, name: str | None) -> str:
    return hashlib.sha256(msgspec.json.encode([key, name])).hexdigest()[:32]


def account_of(key: str, name: str | None) -> str:
    """What this user's sessions and runs go by. A key's users share its name; the issuer's each have their own."""
    return f"{key}:{digest_of(key, name)}" if key == PEOPLE_KEY else key


def key_of(account: str) -> str:
    """The other way round."""
    return PEOPLE_KEY if account.startswith(f"{PEOPLE_KEY}:") else account


def caller_home(digest: str) -> str:
    return f"caller:{digest}"


def index_of(digest: str) -> str:
    return f"user:{digest}"


def erasure_of(digest: str) -> str:
    return f"erasure:{digest}"


def listing(key: str, name: str) -> Change:
    return Change(USERS).put(line_of(key, name), name.encode() if len(name) > _LONGEST_LISTED else b"")


def line_of(key: str, name: str) -> str:
    """A long name is in the line's value."""
    if len(name) > _LONGEST_LISTED:
        name = name[:_LONGEST_LISTED] + digest_of(key, name)
    return key + SEPARATOR + name


def add_owner(index: Change, owner: str, expiries: Iterable[float | None]) -> Change:
    """The hour is part of the name, so that a later record with a shorter life does not shorten this one's."""
    latest = max(expires or math.inf for expires in expiries)
    if latest == math.inf:
        return index.put(f"{OWNERS}{owner}{SEPARATOR}", b"")
    hour = math.ceil(latest / _HOUR)
    return index.put(f"{OWNERS}{owner}{SEPARATOR}{hour}", b"", expires=hour * _HOUR)


def owner_in(name: str) -> str:
    return name.removeprefix(OWNERS).rpartition(SEPARATOR)[0]
