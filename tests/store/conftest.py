from tests.support.stores import place, redis_store, store  # noqa: F401
