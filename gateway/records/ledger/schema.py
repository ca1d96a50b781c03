"""The tables.

A row's `position` is its time in nanoseconds, made unique in its last three digits. So the primary key gives the order,
the cursors and the ranges of time. Each index also holds the columns that are often asked for with its own, so that a
rare combination is found without reading the rows.
"""

from datetime import UTC, datetime, timedelta

from gateway.records.histograms import BOUNDS

VERSION = 1

POSITIONS_OF_A_MOMENT = 2000
"""A row's position is among so many from that of its time."""

HOUR, DAY = 3600, 86400
PERIODS = {"15m": (15, 60), "1h": (60, 60), "24h": (1800, 48)}
"""What the charts can show: the seconds in a slot, and the number of slots."""

TOTAL_LABELS = ("step", "slot", "key", "user_id", "model")
"""`key_totals` repeats the days of `totals` with all users as one, in far fewer rows."""
TOTAL_SUMS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "unpriced_tokens", "usd")
SLOT_LABELS = ("step", "kind", "slot", "key", "model", "name")
SLOT_COUNTS = ("total", "failures", "cached", "microseconds", "input_tokens", "output_tokens", "saved")
"""`cached` is a tool's hits, or the input tokens that a provider had cached. `saved` is in billionths of a dollar."""
SLOT_SUMS = (*SLOT_COUNTS, *(f"bucket_{number}" for number in range(len(BOUNDS) + 1)))

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def position_of(moment: datetime) -> int:
    return min(max((moment - _EPOCH) // _MICROSECOND * 1000, 0), 2**63 - 1)


def tables(position: str, keyed: str) -> list[str]:
    """`position` is the type of that column, and `keyed` what keeps a table in the order of its primary key."""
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
            user_id TEXT, session_id TEXT, tool TEXT, failed SMALLINT NOT NULL, record TEXT NOT NULL)""",
        "CREATE INDEX events_kind ON events (kind, position, key, failed)",
        "CREATE INDEX events_key ON events (key, position, failed)",
        "CREATE INDEX events_tool ON events (tool, position, key, kind, failed) WHERE tool IS NOT NULL",
        "CREATE INDEX events_user_id ON events (user_id, position, key, tool) WHERE user_id IS NOT NULL",
        "CREATE INDEX events_session_id ON events (session_id, position) WHERE session_id IS NOT NULL",
        "CREATE INDEX events_failed ON events (position, key, tool, kind, failed) WHERE failed = 1",
        *(
            f"""CREATE TABLE {name} (
            step INTEGER, slot BIGINT, key TEXT, user_id TEXT, model TEXT, {_counters(TOTAL_SUMS[:-1])},
            usd DOUBLE PRECISION, PRIMARY KEY ({", ".join(TOTAL_LABELS)})) {keyed}"""
            for name in ("totals", "key_totals")
        ),
        f"""CREATE TABLE slots (
            step INTEGER, kind TEXT, slot BIGINT, key TEXT, model TEXT, name TEXT, {_counters(SLOT_SUMS)},
            PRIMARY KEY ({", ".join(SLOT_LABELS)})) {keyed}""",
        f"CREATE TABLE batches (written_at BIGINT, id TEXT, PRIMARY KEY (written_at, id)) {keyed}",
        "CREATE TABLE losses (written_at BIGINT NOT NULL, records BIGINT NOT NULL)",
    ]


def _counters(names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} BIGINT NOT NULL" for name in names)
