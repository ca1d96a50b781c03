"""How a session lies in the store. All that is its has one owner, its *home*, so it goes in one change.

| record in the home | holds |
|---|---|
| `settings` | The `SessionRecord`, as of its last change of settings |
| `session` | What changes with every turn. A write expects the value that it has read. It is due at expiry. |
| `uid` | Tells it from another session of the same id. Writes that leave the tape alone expect this. |
| `entry:UID:NUMBER`, `value:DIGEST` | The tape, and its large values |
| `spend` | What it has spent of its `max_usd`, in billionths of a dollar |
| `hold:RUN` | A run that has not ended, and so keeps the session from expiring |
| `by:TIME` | Where it has no `user`: the named user who made a write, and the entries that it added |
| `unattributed` | From an earlier format: the last of the entries whose users were not noted |

Two more owners list the sessions by key and id: the living, and the restricted ones that have been deleted. Each
user's index lists theirs.
"""

import hashlib
from collections.abc import Iterable

import msgspec

from gateway.session.records import SessionRecord
from gateway.store import Change, Store, users
from gateway.store.users import SEPARATOR

SETTINGS = "settings"
STATE = "session"
UID = "uid"
SPEND = "spend"
HOLDS = "hold:"
WRITES = "by:"
UNATTRIBUTED = "unattributed"
HOMES = "session:"
LIVING = "sessions"
GONE = "deleted-sessions"
UNLISTED = b"unlisted"
MARKED = b"marked"
"""With `UNLISTED`, what a user's index may say of a session."""

_NOBODY = "nobody"
_SETTINGS = msgspec.json.Decoder(SessionRecord)
_STATE = msgspec.json.Decoder(tuple[str, int, float, int, str | None])


class Write(msgspec.Struct, array_like=True):
    user: str
    at: float
    after: int
    last: int
    """It added the entries after the one, up to the other."""

    def add_to(self, change: Change) -> None:
        change.put(f"{WRITES}{self.at:018.6f}:{self.last}", msgspec.json.encode(self))


def address(key: str, session_id: str) -> str:
    """A name for a session that is safe in a path."""
    return hashlib.sha256(f"{key}\0{session_id}".encode()).hexdigest()[:32]


def home_of(key: str, session_id: str) -> str:
    return f"{HOMES}{address(key, session_id)}"


def entries_of(record: SessionRecord) -> str:
    return f"entry:{record.uid}:"


def entry_name(record: SessionRecord, entry_id: int) -> str:
    return f"entry:{record.uid}:{entry_id:010}"


def value_name(digest: str) -> str:
    return f"value:{digest}"


def state_of(record: SessionRecord) -> bytes:
    state = record.stamp, record.last_entry, float(record.last_active), record.tokens_spent, record.response_id or None
    return msgspec.json.encode(state)


def decode(settings: bytes | None, state: bytes | None) -> SessionRecord | None:
    if settings is None or state is None:
        return None
    record = _SETTINGS.decode(settings)
    record.stamp, record.last_entry, record.last_active, record.tokens_spent, response_id = _STATE.decode(state)
    record.response_id = response_id or msgspec.UNSET
    return record


async def load(store: Store, home: str) -> SessionRecord | None:
    return decode(*await store.get(home, SETTINGS, STATE))


def put_state(change: Change, record: SessionRecord) -> Change:
    return change.put(STATE, state_of(record), due=record.expires_at)


def put_whole(change: Change, record: SessionRecord) -> Change:
    change.put(SETTINGS, msgspec.json.encode(record))
    change.put(UID, record.uid.encode())
    return put_state(change, record)


# The lists. A session is listed before it exists and taken off after, so readers skip what is stale.


def listing(record: SessionRecord) -> Change:
    return Change(_list_of(record), even_when_full=record.gone).put(_line_of(record), b"")


def unlisting(record: SessionRecord) -> Change:
    return Change(_list_of(record)).delete(_line_of(record))


def linking(record: SessionRecord, names: Iterable[str], *, is_listed: bool = True) -> list[Change]:
    """Enter it in these users' indexes."""
    changes = []
    for name in names:
        index = Change(users.index_of(users.digest_of(users.key_of(record.key), name)))
        changes += [
            users.listing(users.key_of(record.key), name),
            index.put(link_of(record), b"" if is_listed else UNLISTED),
        ]
    return changes


def unlinking(record: SessionRecord, *, leaves_marker: bool = False) -> list[Change]:
    """A marker has the session's id, so its users' indexes still lead to it."""
    digests = [users.digest_of(users.key_of(record.key), name) for name in record.everybody]
    changes = [Change(users.index_of(digest), even_when_full=True) for digest in digests]
    if leaves_marker:
        return [change.put(link_of(record), MARKED) for change in changes]
    return [change.delete(link_of(record)) for change in changes]


async def unlist_if_empty(store: Store, key: str, name: str) -> None:
    """A user's name goes with the last thing of theirs. It is put back if they have stored another meanwhile."""
    digest = users.digest_of(key, name)
    if await _has_anything(store, digest):
        return
    # Dropping an owner, even one that is empty, also clears the store's files of the name.
    await store.commit(Change(users.USERS).delete(users.line_of(key, name)), Change(_NOBODY).drop_all())
    if await _has_anything(store, digest):
        await store.commit(users.listing(key, name))


async def _has_anything(store: Store, digest: str) -> bool:
    """What the index has only until it expires, such as the digest of a request, does not count."""
    last = ""
    while page := await store.scan(users.index_of(digest), "", last, 20):
        if any(each.value != MARKED and each.expires is None for each in page):
            return True
        last = page[-1].name
    return bool(await store.scan(users.caller_home(digest), "", limit=1))


def link_of(record: SessionRecord) -> str:
    return f"{users.SESSIONS}{record.session_id}{SEPARATOR}{record.uid}"


def link_after(session_id: str) -> str:
    return f"{users.SESSIONS}{session_id}\x02"


def read_link(link: str) -> tuple[str, str]:
    """An id and a uid."""
    session_id, uid = link.removeprefix(users.SESSIONS).split(SEPARATOR)
    return session_id, uid


def lines_of_key(key: str | None) -> str:
    """What the lines of a key's sessions begin with."""
    return "" if key is None else key + SEPARATOR


def line_after(key: str, session_id: str) -> str:
    """It sorts after that session's line, and before the next session's."""
    return f"{key}{SEPARATOR}{session_id}\x02"


def read_line(line: str) -> tuple[str, str, str]:
    """A key, an id and a uid."""
    key, session_id, uid = line.rsplit(SEPARATOR, 2)
    return key, session_id, uid


def _list_of(record: SessionRecord) -> str:
    return GONE if record.gone else LIVING


def _line_of(record: SessionRecord) -> str:
    return SEPARATOR.join((record.key, record.session_id, record.uid))
