"""A link to a server of the test's own, which the test can cut."""

import asyncio
from contextlib import suppress

from tests.support.background import BackgroundLoop


class Link:
    """Passes connections to `port` on to the server. While it is cut, it closes every one."""

    def __init__(self, servers_port):
        self._servers_port = servers_port
        self._is_cut = False
        self._writers = set()
        self._loop = BackgroundLoop()
        self._server = self._loop.run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]

    def cut(self):
        self._loop.run(self._cut())

    def mend(self):
        self._is_cut = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.run(self._close())
        self._loop.close()

    async def _cut(self):
        self._is_cut = True
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    async def _close(self):
        self._server.close()
        await self._cut()
        await asyncio.sleep(0)

    async def _serve(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            servers_reader, servers_writer = await asyncio.open_connection("127.0.0.1", self._servers_port)
            self._writers |= {writer, servers_writer}
            if self._is_cut:
                await self._cut()
            await asyncio.gather(_pass_on(reader, servers_writer), _pass_on(servers_reader, writer))
        writer.close()


async def _pass_on(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
