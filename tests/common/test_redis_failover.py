"""Two real servers behind one address, as a managed service has them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from gateway.common.redis_link import RedisLink
from gateway.errors import UnavailableError
from tests.support.background import BackgroundLoop, eventually
from tests.support.model import say
from tests.support.redis_servers import RedisServer

pytestmark = pytest.mark.slow


class Service:
    """New connections go to the `primary`. Those that are open stay where they are."""

    def __init__(self, primary, replica, loop):
        self.primary = primary
        self.replica = replica
        primary.client.config_set("repl-diskless-sync-delay", 0)
        replica.client.replicaof("127.0.0.1", primary.port)
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        self.server = loop.run(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def promote(self):
        """Returns the old primary."""
        self.primary.client.set("mark", 1)
        eventually(lambda: self.replica.client.get("mark"))
        self.replica.client.replicaof("NO", "ONE")
        old = self.primary
        self.primary = self.replica
        return old

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.primary.port)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
    finally:
        writer.close()


@pytest.fixture
def service(tmp_path):
    loop = BackgroundLoop()
    with RedisServer(tmp_path / "first") as first, RedisServer(tmp_path / "second") as second:
        started = Service(first, second, loop)
        yield started
        loop.loop.call_soon_threadsafe(started.server.close)
        loop.close()


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_no_turn_fails_after_the_primary_has_become_a_replica(service, serve, model, serves_stale_data):
    gateway = serve(redis_url=service.url)
    model.always(say("Hello."))

    def turns(text):
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda number: gateway.post_chat(text, gateway={"session_id": f"s{number}"}), range(8))
            return [reply.status_code for reply in replies]

    assert turns("Before") == [200] * 8
    old = service.promote()
    old.client.config_set("replica-serve-stale-data", serves_stale_data)
    old.client.replicaof("127.0.0.1", service.primary.port)

    assert turns("After") == [200] * 8
    assert model.last.texts == ["Before", "Hello.", "After"]


@pytest.mark.anyio
async def test_a_primary_that_has_gone_silent_costs_one_wait(service):
    link = RedisLink(service.url)

    def count():
        return asyncio.gather(*(link.command("INCR", "count") for _ in range(20)))

    await count()
    service.promote().pause()

    with pytest.raises(UnavailableError):
        await link.command("PING")
    assert sorted(await count()) == list(range(21, 41))
    await link.close()
