"""Looking for a text in all that a gateway keeps: its files, Redis, and PostgreSQL."""

import asyncio

import asyncpg

_REDIS_READERS = {
    b"string": ("GET",),
    b"hash": ("HGETALL",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"zset": ("ZRANGE", 0, -1),
    b"none": ("EXISTS",),
}


def traces(text, folder, redis=None, postgres_url=None):
    """The places that have it, each with what is around it there."""
    places = {}
    for path in folder.rglob("*"):
        try:
            places[str(path)] = str(path.relative_to(folder)).encode() + (path.read_bytes() if path.is_file() else b"")
        except FileNotFoundError:
            continue
    for name in redis.scan_iter() if redis else ():
        command, *arguments = _REDIS_READERS[redis.type(name)]
        places[repr(name)] = name + repr(redis.execute_command(command, name, *arguments)).encode()
    if postgres_url:
        places |= asyncio.run(_tables(postgres_url))
    found = {place: content.find(text.encode()) for place, content in places.items()}
    return [(place, places[place][max(at - 200, 0) : at + 100]) for place, at in found.items() if at >= 0]


async def _tables(url):
    connection = await asyncpg.connect(url)
    try:
        names = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'toolway'")
        return {name: await _rows(connection, name) for (name,) in names}
    finally:
        await connection.close()


async def _rows(connection, table):
    return "\n".join(row for (row,) in await connection.fetch(f"SELECT t::text FROM toolway.{table} t")).encode()
