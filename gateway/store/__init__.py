"""Where everything that must last is kept.

A `Store` holds records, and changes them in atomic batches. `base` says what it must do. There is one in `memory`, one
in a `sqlite` file and one in `redis`. What a named user causes is written through their `User`.
"""

from gateway.store.base import Change, Record, Store
from gateway.store.memory import MemoryStore
from gateway.store.redis import RedisStore
from gateway.store.sqlite import SqliteStore
from gateway.store.users import User

__all__ = ["Change", "MemoryStore", "Record", "RedisStore", "SqliteStore", "Store", "User"]
