"""Where sessions are kept: one interface, and memory, SQLite and Redis behind it."""

from gateway.session.stores.base import Store, even_when_full
from gateway.session.stores.memory import MemoryStore
from gateway.session.stores.redis import RedisStore
from gateway.session.stores.sqlite import SqliteStore

__all__ = ["MemoryStore", "RedisStore", "SqliteStore", "Store", "even_when_full"]
