"""The tables.

A row's `position` is its time in nanoseconds, made unique in its last three digits. So the primary key gives the order,
the cursors and the ranges of time. Each index also holds the columns that are often asked for with its own, so that a
rare combination is found without reading the rows.
"""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from gateway.records.histograms import BOUNDS

VERSION = 2
"""Format 1 had no `users` or `erasures`, no `approver` among the events' columns, and no totals by role or agent."""

POSITIONS_OF_A_MOMENT = 2000
"""A row's position is among so many from that of its time."""

HOUR = 3600
DAY = 86400
PERIODS = {"15m": (15, 60), "1h": (60, 60), "24h": (1800, 48)}
"""What the charts can show: the seconds in a slot, and the number of slots."""
KEPT_STEP = PERIODS["24h"][0]
"""Its slots are kept as long as the requests, for the longer ranges."""

TOTAL_LABELS = ("step", "slot", "key", "user_id", "model", "role", "agent")
"""`key_totals` repeats the days of `totals` with all users as one, in far fewer rows."""
TOTAL_SUMS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "unpriced_tokens", "usd")
SlotKind = Literal["request", "call", "first_token", "tool", "prefetch"]
"""A prefetch counts under `tool` too."""
SLOT_LABELS = ("step", "kind", "slot", "key", "model", "name")
SLOT_COUNTS = ("total", "failures", "cached", "microseconds", "input_tokens", "output_tokens", "saved")
"""`cached` is a tool's hits, or the input tokens that a provider had cached. `saved` is in billionths of a dollar."""
SLOT_SUMS = (*SLOT_COUNTS, *(f"bucket_{number}" for number in range(len(BOUNDS) + 1)))

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def position_of(moment: datetime) -> int:
    return min(max((moment - _EPOCH) // _MICROSECOND * 1000, 0), 2**63 - 1)


class Words(NamedTuple):
    """Where the two databases differ."""

    position: str
    """The type of that column."""
    keyed: str
    """What keeps a table in the order of its primary key."""
    name: str
    """The type of a text that sorts by its bytes."""
    field: str
    """The field `{}` of a row's record."""
    digest: str
    """`erasing.digest_of` a row's key and user."""
    group: str
    """The first group of the pattern `{pattern}` in `{text}`."""


def tables(words: Words) -> list[str]:
    position = words.position
    keyed = words.keyed
    return [
        f"""CREATE TABLE requests (
            position {position} PRIMARY KEY, id TEXT NOT NULL, key TEXT NOT NULL, user_id TEXT, session_id TEXT,
            model TEXT NOT NULL, failed SMALLINT NOT NULL, failed_upstreams TEXT, record TEXT NOT NULL)""",
        "CREATE INDEX requests_id ON requests (id)",
        "CREATE INDEX requests_key ON requests (key, position, model, failed)",
        "CREATE INDEX requests_model ON requests (model, position, failed)",
        "CREATE INDEX requests_user_id ON requests (user_id, position, key, model, failed) WHERE user_id IS NOT NULL",
        "CREATE INDEX requests_session_id ON requests (session_id, position) WHERE session_id IS NOT NULL",
        "CREATE INDEX requests_failed ON requests (position, key, model, user_id, failed) WHERE failed = 1",
        """CREATE INDEX requests_failed_upstreams ON requests (position, key, model, failed_upstreams)
            WHERE failed_upstreams IS NOT NULL""",
        f"""CREATE TABLE events (
            position {position} PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, key TEXT NOT NULL,
            user_id TEXT, session_id TEXT, tool TEXT, failed SMALLINT NOT NULL, record TEXT NOT NULL, approver TEXT)""",
        "CREATE INDEX events_kind ON events (kind, position, key, failed)",
        "CREATE INDEX events_key ON events (key, position, failed)",
        "CREATE INDEX events_tool ON events (tool, position, key, kind, failed) WHERE tool IS NOT NULL",
        "CREATE INDEX events_user_id ON events (user_id, position, key, tool) WHERE user_id IS NOT NULL",
        "CREATE INDEX events_session_id ON events (session_id, position) WHERE session_id IS NOT NULL",
        "CREATE INDEX events_failed ON events (position, key, tool, kind, failed) WHERE failed = 1",
        _totals("totals", words),
        _totals("key_totals", words),
        f"""CREATE TABLE slots (
            step INTEGER, kind TEXT, slot BIGINT, key TEXT, model TEXT, name TEXT, {_counters(SLOT_SUMS)},
            PRIMARY KEY ({", ".join(SLOT_LABELS)})) {keyed}""",
        f"CREATE TABLE batches (written_at BIGINT, id TEXT, PRIMARY KEY (written_at, id)) {keyed}",
        "CREATE TABLE losses (written_at BIGINT NOT NULL, records BIGINT NOT NULL)",
        *_for_people(words),
    ]


def upgrade_from_1(words: Words) -> list[str]:
    statements = []
    for name in ("totals", "key_totals"):
        statements += [
            _totals(f"{name}_2", words),
            f"INSERT INTO {name}_2 SELECT step, slot, key, user_id, model, '', '', {', '.join(TOTAL_SUMS)} FROM {name}",
            f"DROP TABLE {name}",
            f"ALTER TABLE {name}_2 RENAME TO {name}",
        ]
    in_path = words.group.format(text=words.field.format("action"), pattern="^[A-Z]+ /api/users/(.+)/credentials/")
    named = " UNION ".join(
        f"SELECT key, user_id FROM {table} WHERE user_id <> ''" for table in ("requests", "events", "totals")
    )
    return [
        *statements,
        "ALTER TABLE events ADD COLUMN approver TEXT",
        f"""UPDATE events SET approver = {words.field.format("approver")} WHERE record LIKE '%"approver":"%'""",
        f"UPDATE events SET user_id = {in_path} WHERE kind IN ('admin', 'deletion') AND {in_path} IS NOT NULL",
        *_for_people(words),
        f"INSERT INTO users SELECT {words.digest}, key, user_id FROM ({named}) AS named",
    ]


@lru_cache
def adding(table: str, labels: tuple[str, ...], sums: tuple[str, ...]) -> str:
    """The end of an insert. Only `usd` can be null, and it stays so until something with a price is added."""
    changes = [f"{name} = {table}.{name} + excluded.{name}" for name in sums if name != "usd"]
    if "usd" in sums:
        changes.append(f"usd = coalesce({table}.usd + excluded.usd, {table}.usd, excluded.usd)")
    return f"ON CONFLICT ({', '.join(labels)}) DO UPDATE SET {', '.join(changes)}"


def _totals(name: str, words: Words) -> str:
    return f"""CREATE TABLE {name} (
        step INTEGER, slot BIGINT, key TEXT, user_id TEXT, model TEXT, role TEXT, agent TEXT,
        {_counters(TOTAL_SUMS[:-1])}, usd DOUBLE PRECISION, PRIMARY KEY ({", ".join(TOTAL_LABELS)})) {words.keyed}"""


def _for_people(words: Words) -> list[str]:
    return [
        "CREATE INDEX events_approver ON events (approver, position) WHERE approver IS NOT NULL",
        "CREATE INDEX totals_user_id ON totals (user_id, key) WHERE user_id <> ''",
        f"CREATE TABLE users (digest TEXT PRIMARY KEY, key TEXT NOT NULL, user_id {words.name} NOT NULL) {words.keyed}",
        "CREATE INDEX users_key ON users (key, user_id)",
        f"CREATE TABLE erasures (digest TEXT PRIMARY KEY, position BIGINT NOT NULL, pseudonym TEXT) {words.keyed}",
        "CREATE INDEX erasures_position ON erasures (position)",
    ]


def _counters(names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} BIGINT NOT NULL" for name in names)
