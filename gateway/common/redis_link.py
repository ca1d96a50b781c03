"""The one connection to Redis, single or Cluster, that the cache, the sessions and the limits share."""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from gateway.errors import ConfigError, UnavailableError

if TYPE_CHECKING:
    from redis.asyncio import Redis, RedisCluster

Argument = bytes | memoryview | str | float

DEADLINE_SECONDS = 1.25
"""For a whole call: waiting for a connection, connecting, and the reply."""
MAX_CONNECTIONS = 64
QUIET_SECONDS = 0.01

EVEN_WHEN_FULL = "redis.pcall('LREM', KEYS[1], 1, '') "
"""Begins a script that Redis must run at `maxmemory` too. Once a script has made a write that needs no memory, as
this one, which changes nothing, Redis lets it finish. Any other script must make a write that needs some first."""


class RedisFullError(UnavailableError):
    """It was reached, and has no room."""


class RedisLink:
    """Connects on first use, and again after a failure. Every failure is an `UnavailableError`, and a quick one.

    A command is sent again only if Redis has said that it did not run it. One whose reply was lost may have run.
    """

    def __init__(self, url: str) -> None:
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        self._url = url
        self._options: dict[str, Any] = {
            "protocol": 2,
            "retry": Retry(NoBackoff(), retries=0),
            "socket_timeout": None,  # it would cost a task for each command, and the deadline covers it
            "socket_connect_timeout": DEADLINE_SECONDS / 2,  # leaves time to ask another node of a cluster
            "socket_keepalive": True,
        }
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.fragment:  # a part of the password would be taken for the address
                raise ValueError
            self._single = Redis.from_url(url, **self._options)
        except (ValueError, TypeError):
            raise ConfigError(
                "redis_url is not valid; write redis://[[USER]:PASSWORD@]HOST:PORT[/DB], or rediss:// for TLS, "
                "with any of / ? # @ in the password percent-encoded"
            ) from None
        self._password = unquote(parts.password or "")
        self._client: Redis | RedisCluster | None = None
        self._choosing = asyncio.Lock()
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._digests: dict[str, str] = {}
        self._last_call = 0.0

    @property
    def is_cluster(self) -> bool:
        """It is known once Redis has answered anything."""
        return self._client is not None and self._client is not self._single

    async def command(self, *args: Argument) -> Any:
        """Run one command. The reply is as RESP2 has it: bytes, an integer, None, or a list of those.

        On a cluster, a command with no key, such as PING, may go to every node and have its replies merged.
        """
        return await self._call(args)

    async def script(self, source: str, keys: Sequence[str], args: Sequence[Argument]) -> Any:
        """Run a Lua script. For Cluster, give at least one key, and the same hash tag to all that it touches."""
        digest = self._digests.get(source)
        if digest is None:
            digest = self._digests[source] = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        return await self._call(("EVALSHA", digest, len(keys), *keys, *args), source)

    async def eviction_policies(self) -> set[str]:
        """The `maxmemory-policy` of each node that tells it. Managed services forbid CONFIG, but seldom INFO."""
        policies = set()
        for info in await self._call(("INFO", "memory"), everywhere=True):
            policies.update(re.findall(r"^maxmemory_policy:(\S+)", info.decode(), re.MULTILINE))
        return policies

    async def keys(self, pattern: str) -> AsyncIterator[list[bytes]]:
        """Those that match, page by page and of every node. One may come twice."""
        await self.command("EXISTS", "toolway")  # so that the client is chosen, and knows its nodes
        for target in self._targets(self._client):
            cursor = None
            while cursor != b"0":
                cursor, found = await self._call(("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000), **target)
                yield found

    async def close(self) -> None:
        client = self._client or self._single
        self._client = None
        await client.aclose()

    async def _call(self, args: Sequence[Any], source: str = "", *, everywhere: bool = False, **target: Any) -> Any:
        from redis.exceptions import OutOfMemoryError, RedisClusterException, RedisError, ResponseError

        try:
            async with asyncio.timeout(DEADLINE_SECONDS), self._connections:
                await self._notice_closed_connections()
                client: Any = self._client or await self._choose_client()
                if everywhere:
                    return await self._ask_every_node(client, args)
                if target:
                    return await client.execute_command(*args, **target)
                try:
                    return await _send(client, args, source)
                except ResponseError as error:
                    if not _is_from_a_replica(error):
                        raise
                await self._retire_connections()
                return await _send(client, args, source)
        except TimeoutError:
            await self._retire_connections()
            cause = f"no answer in {DEADLINE_SECONDS} s"
        except OutOfMemoryError:
            raise RedisFullError("Redis is full (maxmemory). Delete some sessions, or give it more memory.") from None
        except (RedisError, RedisClusterException, OSError) as error:
            cause = str(error).replace(self._password, "***") if self._password else str(error)
        raise UnavailableError(f"Redis is unavailable ({cause.rstrip('.')}). Try again shortly.")

    async def _ask_every_node(self, client: Any, args: Sequence[Any]) -> list[bytes]:
        """A node that refuses the command has no reply in the list."""
        from redis.exceptions import ResponseError

        if client is not self._single:
            await client.initialize()
        replies = []
        for target in self._targets(client):
            with suppress(ResponseError):
                replies.append(await client.execute_command(*args, **target))
        return replies

    def _targets(self, client: Any) -> list[dict[str, Any]]:
        """For each primary, the options that send a command to it."""
        if client is self._single:
            return [{}]
        return [{"target_nodes": node} for node in client.get_primaries()]

    async def _retire_connections(self) -> None:
        """After a failover they still lead to the old primary, though its address now leads to the new one.

        Those in use finish their command first. A cluster's client follows a failover by itself.
        """
        from redis.exceptions import RedisError

        pool: Any = self._single.connection_pool
        await pool.update_active_connections_for_reconnect()
        with suppress(RedisError, OSError):
            await pool.disconnect(inuse_connections=False)

    async def _notice_closed_connections(self) -> None:
        """The pool replaces a connection that the server has closed, but only once the event loop has seen that."""
        if time.monotonic() - self._last_call > QUIET_SECONDS:
            await asyncio.sleep(0)  # the loop polls its sockets,
            await asyncio.sleep(0)  # and then handles what it found
        self._last_call = time.monotonic()

    async def _choose_client(self) -> "Redis | RedisCluster":
        from redis.asyncio import RedisCluster
        from redis.exceptions import ResponseError

        async with self._choosing:
            if self._client is None:
                client: Redis | RedisCluster
                try:
                    await self._single.cluster("SLOTS")
                except ResponseError:
                    client = self._single
                else:
                    await self._single.aclose()
                    client = RedisCluster.from_url(self._url, require_full_coverage=False, **self._options)
                    del client.result_callbacks["SCAN"]  # we walk one node at a time
                # Replies stay raw, but for those from which the client learns a cluster's layout.
                for name in list(client.response_callbacks):
                    if not str(name).startswith(("CLUSTER", "COMMAND")):
                        del client.response_callbacks[name]
                self._client = client
            return self._client


async def _send(client: Any, args: Sequence[Any], source: str) -> Any:
    from redis.exceptions import NoScriptError

    try:
        return await client.execute_command(*args)
    except NoScriptError:  # it did not run; EVAL also loads it, on the node that needs it
        return await client.execute_command("EVAL", source, *args[2:])


def _is_from_a_replica(error: Exception) -> bool:
    """A replica has changed nothing. Before Redis 7, a script's error has the code inside its text."""
    from redis.exceptions import MasterDownError, ReadOnlyError

    return isinstance(error, ReadOnlyError | MasterDownError) or "-READONLY " in str(error)
